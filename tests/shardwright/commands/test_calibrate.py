import pytest
import typer
from typer.testing import CliRunner

from cost_models import Cluster
from planner.errors import InvalidInputError
from shardwright.commands.calibrate import calibrate
from tests.cost_models.nccl_logs import nccl_log

NODES = Cluster(device="h100", nodes=2, devices_per_node=8, inter_node_gb_per_s=10)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test.log").write_text(nccl_log(NODES))
    (tmp_path / "other.log").write_text(nccl_log(NODES, gpu="NVIDIA H20"))
    (tmp_path / "empty.json").write_text("{}")
    app = typer.Typer()
    app.command()(calibrate)

    def run(arguments):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
        return Cluster.model_validate_json((tmp_path / "cluster.json").read_bytes())

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_becomes_a_cluster_file(run, tmp_path, encoding):
    (tmp_path / "test.log").write_text(nccl_log(NODES), encoding=encoding, newline="\r\n")
    cluster = run("-o cluster.json --nccl-tests test.log")
    assert cluster.name == "h100-sxm:2x8"
    assert cluster.spec.inter_node_gb_per_s == pytest.approx(10, rel=0.02)


def test_kernels_come_from_a_preset_or_an_earlier_file(run):
    assert run("--nccl-tests other.log --device h200").spec.memory_gb_per_s == 4800
    assert run("--nccl-tests test.log --device cluster.json").spec.memory_gb_per_s == 4800


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o nowhere/cluster.json", "folder that exists"),
        ("-o test.log/cluster.json", "folder that exists"),
        ("-o test.log --nccl-tests test.log", "also an input"),
        ("--nccl-tests absent.log", "Cannot read absent.log"),
        ("--nccl-tests empty.json", "Cannot use empty.json"),
        ("--nccl-tests other.log", "Give --device"),
        ("--nccl-tests other.log --nccl-tests test.log", "different GPUs"),
        ("--nccl-tests test.log --device empty.json", "not a cluster file"),
        ("--device h100", "Leave it out"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run, tmp_path, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        run(arguments)
    assert not (tmp_path / "cluster.json").exists()
    assert (tmp_path / "test.log").read_text() == nccl_log(NODES)
