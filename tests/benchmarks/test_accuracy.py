import json

import pytest

from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.fit import fit_group
from benchmarks.accuracy.report import Result, ranking_loss
from benchmarks.accuracy.runs import Run, for_fitting

# Made up, in the form of the published rows.
ROW = {
    "dataset": "torchtitan",
    "layers": 4,
    "hidden": 2048,
    "heads": 16,
    "ffn": 8192,
    "vocab": 32000,
    "gated_mlp": True,
    "seq_len": 2048,
    "global_batch": 16,
    "micro_batch": 2,
    "gpu": "H100",
    "n_gpus": 8,
    "fsdp": 8,
}


def predictions(tmp_path, rows, *options, status=0):
    (tmp_path / "runs.json").write_text(json.dumps(rows), encoding="utf-8-sig")
    assert main([str(tmp_path / "runs.json"), "--predictions", str(tmp_path / "out.json"), *options]) == status
    return json.loads((tmp_path / "out.json").read_text())


def test_predictions_ignore_what_was_measured(tmp_path, capsys):
    [blind] = predictions(tmp_path, [ROW])
    assert list(blind) == ["step_time_s", "peak_memory_bytes", "fits"]
    assert not capsys.readouterr().out.strip()
    measured = {"step_time_s": blind["step_time_s"] / 1.1, "peak_mem_gib": blind["peak_memory_bytes"] / 2**30}
    assert predictions(tmp_path, [ROW | measured, ROW | {"out_of_memory": True}]) == [blind, blind]
    printed = capsys.readouterr().out
    assert "| torchtitan | 0 |  |  |  | 1 | 10.0% | 10.0% | 100% |" in printed
    assert "| all | 2 | 0 | 1 | 50.0% |" in printed


def test_unusual_rows_are_priced_and_a_broken_one_keeps_its_place(tmp_path):
    rows = [
        ROW | {"dataset": "unheard of", "gpu": "NVIDIA L40S", "recompute": "every layer", "precision": "amp_fp16"},
        ROW | {"fsdp": 2, "tp": 2, "pp": 2, "schedule": "Interleaved 1F1B", "micro_batch": 3, "recompute": None},
        ROW | {"dataset": "bigscience", "gated_mlp": False, "fsdp": 1, "gpu": "A100-40GB", "global_batch": 15},
        {"dataset": "nanotron"},
        ROW | {"gpu": "H100-1GB"},
    ]
    found = predictions(tmp_path, rows, status=1)
    assert [each["fits"] for each in found] == [True, True, True, None, False]
    assert all(found[row]["step_time_s"] > 0 for row in (0, 1, 2, 4))


def test_a_gpus_name_gives_its_memory_and_bandwidth():
    device = Run.of(ROW | {"gpu": "H100-96GB-HBM2e-2.4TBps-500W"}).cluster({}).spec
    assert (device.name, round(device.memory_gib), device.memory_gb_per_s) == ("h100-sxm", 95, 2400)


def test_the_fit_recovers_a_constant():
    rows = [ROW, ROW | {"micro_batch": 1}]
    rows = [row | {"step_time_s": Run.of(row).predict({"matmul_efficiency": 0.5}).step_time_s} for row in rows]
    assert fit_group(rows) == {"matmul_efficiency": pytest.approx(0.5, rel=0.01)}


def test_every_second_row_of_each_dataset_is_held_out():
    assert for_fitting([{"dataset": name} for name in "aababb"]) == [True, False, True, True, False, True]


def test_ranking_is_by_samples_per_second_among_what_fits():
    def result(batch, measured_s, predicted_s, fits=True):
        return Result({"global_batch": batch, "step_time_s": measured_s}, True, predicted_s, 0, fits)

    sweep = [result(1, 1.0, 1.0), result(4, 4.4, 3.6), result(4, 9.0, 1.0, fits=False)]
    assert ranking_loss(sweep) == pytest.approx(0.1)
