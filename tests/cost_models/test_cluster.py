import pytest
from pydantic import ValidationError

from cost_models import Cluster, Device, preset, preset_names


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("H100", "h100-sxm"),
        ("h100_sxm", "h100-sxm"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("A100-80GB", "a100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("AMD Instinct MI300X", "mi300x"),
        (" CPU ", "cpu"),
    ],
)
def test_usual_spellings_give_one_cluster(spelling, name):
    assert Cluster(device=spelling) == Cluster(device=name)
    assert Cluster(device=spelling).spec.name == name


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("a100", "a100-40gb or a100-80gb"),
        ("h100-smx", "Did you mean 'h100-sxm'"),
        ("H100 PCIe", "Unknown"),
        ("", "l40s"),
    ],
)
def test_an_unclear_name_lists_the_choices(spelling, message):
    with pytest.raises(ValueError, match=message):
        Cluster(device=spelling)


@pytest.mark.parametrize(
    ("text", "name"),
    [("h100-sxm:8x8", "h100-sxm:8x8"), ("cpu:2", "cpu:1x2"), ("H200", "h200:1x1"), ("b200:2X4", "b200:2x4")],
)
def test_short_form(text, name):
    assert Cluster.parse(text).name == name


@pytest.mark.parametrize("text", ["", "h100:", "h100:0x8", "h100:2x2x2", "h100:-1", "h100:1025x1024", ":8"])
def test_bad_short_form(text):
    with pytest.raises(ValueError, match="cluster"):
        Cluster.parse(text)


@pytest.mark.parametrize(
    "fields",
    [
        {"nodes": 0},
        {"nodes": True},
        {"nodes": 1025, "devices_per_node": 1024},
        {"memory_gib": 0},
        {"memory_gib": float("nan")},
        {"inter_node_gb_per_s": float("inf")},
        {"gpus": 8},
        {"device": 3},
        {"device": {"base": "nothing"}},
        {"device": {"base": "h100", "matmul_efficiency": 1.5}},
        {"device": {"base": "h100", "name": "a\x1b[2J"}},
    ],
)
def test_bad_values_give_one_error(fields):
    with pytest.raises(ValidationError) as refusal:
        Cluster(**{"device": "h100", **fields})
    assert refusal.value.error_count() == 1


def test_an_inline_device_overrides_its_base():
    spec = Cluster(device={"base": "H100", "memory_gib": 94}, inter_node_gb_per_s=12.5).spec
    assert spec == preset("h100").replace(memory_gib=94, inter_node_gb_per_s=12.5)


def test_six_figures_define_a_device():
    links = {"intra_node_gb_per_s": 100, "inter_node_gb_per_s": 10}
    device = Device(memory_gib=32, memory_gb_per_s=900, bfloat16_tflops=100, float32_tflops=16, **links)
    peaks = [device.peak_flops(dtype) / 1e12 for dtype in ("float16", "float8_e4m3fn", "float32", "int64", "float64")]
    assert peaks == [100, 100, 16, 16, 8]


@pytest.mark.parametrize("name", preset_names())
def test_a_resolved_cluster_survives_json(name):
    cluster = Cluster(device=name, nodes=2, devices_per_node=4, memory_gib=10)
    loaded = Cluster.model_validate_json(cluster.resolved().model_dump_json())
    assert isinstance(loaded.device, Device)
    assert (loaded.name, loaded.spec, loaded.usable_bytes) == (cluster.name, cluster.spec, cluster.usable_bytes)
    assert hash(loaded) == hash(cluster.resolved())


def test_a_changed_copy_does_not_keep_the_old_spec():
    cluster = Cluster(device="h100")
    assert cluster.memory_bytes > 79 * 2**30
    assert cluster.model_copy(update={"memory_gib": 1}).memory_bytes == 2**30


@pytest.mark.parametrize("memory_gib", [0.001, 0.5, 80, 1000])
def test_the_reserve_scales_with_memory(memory_gib):
    cluster = Cluster(device="h100", memory_gib=memory_gib)
    assert 0.03 <= cluster.reserve_bytes / cluster.memory_bytes <= 0.0801
    assert cluster.usable_bytes + cluster.reserve_bytes == cluster.memory_bytes
