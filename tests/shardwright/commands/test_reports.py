import json
import sys

import pytest

from shardwright.cli import main
from tests.planner.reports.plans import HOSTILE, hostile, mlp


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    hostile(0).save("a.json")
    (tmp_path / "b.json").write_bytes(
        b"\xef\xbb\xbf" + json.dumps(hostile(1).to_dict(), indent=1).replace("\n", "\r\n").encode()
    )
    (tmp_path / "graph.json").write_text(json.dumps(mlp()))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardwright", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "arguments",
    [("explain", "a.json"), ("explain", "b.json", "--op", HOSTILE[3]), ("compare", "a.json", "b.json", "--all")],
)
def test_names_stay_text_in_the_terminal(run, arguments):
    status, out, _ = run(*arguments)
    assert status == 0
    assert "[bold]" in out
    assert "<script>" in out
    assert "\\x1b[2J" in out
    assert out.replace("\n", "").isprintable()


def test_explain_writes_a_page_but_never_over_its_plan(run, tmp_path):
    status, out, _ = run("explain", "a.json", "--html", "a.html", "--json", "--cluster", "h200")
    assert (status, json.loads(out)["figures"]["cluster"]) == (0, "h200:1x4")
    assert "h200:1x4" in (tmp_path / "a.html").read_text()
    before = (tmp_path / "a.json").read_bytes()
    status, _, err = run("explain", "a.json", "--html", "./a.json")
    assert (status, (tmp_path / "a.json").read_bytes()) == (2, before)
    assert "would overwrite" in err


def test_compare_prints_json_and_csv(run):
    assert json.loads(run("compare", "a.json", "b.json", "--json", "--html", "c.html")[1])["labels"] == [
        "a.json",
        "b.json",
    ]
    assert run("compare", "a.json", "b.json", "--csv")[1].splitlines()[2].startswith(f"b.json,{hostile(1).id},'=1+1")


def test_export_keeps_stdout_for_the_strategies(run):
    status, out, err = run("export", "a.json", "--to", "dtensor")
    assert (status, list(json.loads(out))) == (0, list(HOSTILE[1:3]))
    assert "is not expressed" in err


def test_sweep_doubles_through_a_range_and_fails_if_nothing_fits(run):
    status, out, _ = run("sweep", "graph.json", "--cluster", "cpu:2", "--devices", "1..2", "--json", "--html", "s.html")
    assert (status, [point["devices"] for point in json.loads(out)["points"]]) == (0, [1, 2])
    status, out, _ = run("sweep", "graph.json", "--cluster", "cpu:1", "--memory-gib", "1e-6")
    assert status == 1
    assert "None of the swept clusters has a plan" in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("explain", "graph.json"), "not a plan"),
        (("explain", "missing.json"), "Cannot read"),
        (("explain", "a.json", "--op", "hiden"), "Did you mean 'hidden'"),
        (("explain", "a.json", "--cluster", "h900"), "h900"),
        (("compare", "a.json"), "2 to 26"),
        (("compare", "a.json", "b.json", "--json", "--csv"), "either"),
        (("export", "a.json", "--to", "jax"), "mindspore"),
        (("sweep", "graph.json", "--cluster", "cpu:2", "--devices", "0..8"), "--devices: cannot read"),
    ],
)
def test_bad_input_exits_with_2(run, arguments, words):
    status, _, err = run(*arguments)
    assert status == 2
    assert words in err
