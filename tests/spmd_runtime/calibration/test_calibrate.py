from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from cost_models import Group, preset
from cost_models.timings import CollectiveTiming, StreamTiming
from planner.errors import InvalidInputError
from spmd_runtime.calibration import calibrate
from spmd_runtime.calibration.link_probes import groups_to_time, sibling_ranks
from spmd_runtime.calibration.measure import EFFORTS, Measurements, StartingPoint, fit_device

QUICK = replace(EFFORTS["cpu"], passes=1, batch_s=1e-4, batches=1, largest_tensor_bytes=2**19, overlap_matmul_side=128)


def test_two_local_ranks_measure_kernels_and_their_link(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    reports = []
    cluster = calibrate(progress=lambda stage, fraction: reports.append(fraction), effort=QUICK)
    assert cluster.name == "cpu (calibrated):1x2"
    assert cluster.spec.float32_tflops != preset("cpu").float32_tflops
    assert cluster.spec.collective_latency_us != preset("cpu").collective_latency_us
    assert "inside a node were not" not in cluster.spec.note
    assert "between nodes were not measured" in cluster.spec.note
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == (0, 1)


def test_an_existing_group_is_adopted_and_left_as_it_was():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(InvalidInputError, match="launcher started 1"):
            calibrate(2)
        random_state = torch.get_rng_state()
        spec = calibrate(effort=QUICK).spec
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert spec.intra_node_gb_per_s == preset("cpu").intra_node_gb_per_s
    assert "inside a node were not measured: they are the cpu preset's" in spec.note


@pytest.mark.parametrize("count", [0, 10_000])
def test_impossible_rank_counts(count):
    with pytest.raises(InvalidInputError, match="between 1 and"):
        calibrate(count)


def test_groups_cover_both_kinds_of_link():
    assert groups_to_time(1, 1) == []
    assert groups_to_time(2, 4) == [Group(2, 2), Group(4, 4), Group(2, 1), Group(8, 4)]
    assert sibling_ranks(Group(2, 2), 8, 4) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert sibling_ranks(Group(2, 1), 8, 4) == [[0, 4], [1, 5], [2, 6], [3, 7]]


def test_a_known_gpu_keeps_its_data_sheet_and_a_busy_machine_is_named():
    kernels = [StreamTiming(size, 4e-6 + size / 2e12) for size in (1e7, 1e8, 1e9)]
    links = [CollectiveTiming("send_recv", Group(2, 1), size, 3e-5 + size / 8.5e9) for size in (1e3, 1e6, 1e9)]
    measured = Measurements(kernels, links, sustained_share=0.8, overlap_cost=0.1, stolen_share=0.4)
    device = fit_device(StartingPoint("h100-sxm", 2**36, "h100-sxm", peak_is_known=True), measured, "bfloat16")
    assert (device.memory_gb_per_s, device.memory_gib, device.sustained_share) == (3350, 64, 0.8)
    assert device.memory_efficiency == pytest.approx(2000 / 3350, rel=0.02)
    assert device.inter_node_gb_per_s == pytest.approx(10, rel=0.02)
    assert "lost 40% of their time" in device.note
