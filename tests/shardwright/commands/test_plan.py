"""`shardwright plan` and `solve`, on files as people save them."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
import yaml

import shardwright
from shardwright.cli import main
from tests.support import graph_of

OPS = [("层", "matmul", ["вход", "w"]), ("scaled", "mul", ["层"], {"scalar": 1e-5}), ("loss", "sum", ["scaled"])]
GRAPH = graph_of({"вход": [1000, 64]}, {"w": {"shape": [64, 64], "dtype": "float32"}}, OPS)
REQUEST = {"graph": GRAPH, "cluster": {"device": "h100-sxm", "devices_per_node": 2, "intra_node_gb_per_s": 100}}
AS_JSON, AS_YAML = json.dumps(REQUEST, indent=1, ensure_ascii=False), yaml.safe_dump(REQUEST, allow_unicode=True)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, content, *options, command="plan"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        monkeypatch.setattr(sys, "argv", ["shardwright", command, name, *options])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.json", AS_JSON.replace("\n", "\r\n").encode("utf-8-sig")),
        ("powershell.JSON", AS_JSON.encode("utf-16")),
        ("spelled.json", AS_JSON.replace("1000", "1e3").replace("h100-sxm", "H100").replace("float32", "fp32")),
        ("floats.json", AS_JSON.replace('_node": 2', '_node": 2.0')),
        ("bom.yaml", AS_YAML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("numbers.yml", AS_YAML.replace("1.0e-05", "1e-5").replace("- 1000", "- 1e3").replace(": 100\n", ": 1e2\n")),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_way_of_saving_a_request_gives_one_plan(run, name, content):
    status, output = run(name, content)
    assert (status, "Wrote plan.json" in output) == (0, True), output
    assert shardwright.load_plan("plan.json").id == shardwright.plan(REQUEST).id


def test_options_complete_a_graph(run):
    pin = "strategies.w={devices=[1,2]<=[2]}"
    assert (
        run("graph.json", json.dumps(GRAPH), "--cluster", "cpu:2", "--set", pin, "--set", "training.optimizer=sgd")[0]
        == 0
    )
    plan = shardwright.load_plan("plan.json")
    assert (plan.tensors["w"].layout.cuts, plan.training.optimizer) == ((1, 2), "sgd")


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "content", "options", "status", "message"),
    [
        ("a.json", AS_JSON[:-5], [], 2, "Cannot parse a.json"),
        ("a.json", "[" * 100_000, [], 2, "nested too deeply"),
        ("a.json", '{"mode": "train", "mode": "infer"}', [], 2, "'mode' is given twice"),
        ("a.yaml", AS_YAML + "cluster: cpu", [], 2, "'cluster' is given twice"),
        ("a.yaml", ALIASES, [], 2, "aliases"),
        ("a.json", '{"hidden_size": 8}', ["--batch", "4"], 2, "`model_type` (a config)"),
        ("a.yaml", "", [], 2, "must hold an object"),
        ("a.json", json.dumps(GRAPH), [], 2, "--cluster h100-sxm:8x8"),
        ("a.json", AS_JSON, ["--cluster", "h101:2"], 2, "h100-sxm"),
        ("a.json", AS_JSON, ["--batch", "4"], 2, "shapes are fixed"),
        ("a.json", '{"model_type": "llama"}', ["--cluster", "cpu:2"], 2, "--batch"),
        ("a.json", AS_JSON, ["-o", "missing/plan.json"], 2, "Cannot write"),
        ("a.json", AS_JSON, ["--set", "cluster.memory_gib=0.00001"], 1, "No plan fits"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_refusals(run, name, content, options, status, message):
    found, output = run(name, content, *options)
    assert (found, message in output) == (status, True), output


def test_solve(run, tmp_path):
    nodes = {"intervals": [[0, 2], [1, 3]], "costs": [[1, 5], [1, 4]], "usages": [[8, 2], [8, 1]]}
    problem = {"problem": {"nodes": nodes, "edges": {"nodes": [[0, 1]], "costs": [[0, 0, 0, 0]]}, "usage_limit": 10}}
    assert run("problem.json", json.dumps(problem), "--time-limit", "20", command="solve")[0] == 0
    assert json.loads((tmp_path / "solution.json").read_text()) == {"choices": [0, 1], "cost": 5, "lower_bound": 5}


def test_planning_needs_neither_torch_nor_the_service_and_ignores_a_users_api_folder(tmp_path):
    (tmp_path / "api").mkdir()
    (tmp_path / "api" / "__init__.py").write_text("raise RuntimeError('not ours')")
    script = f"""
import sys
sys.modules["torch"] = sys.modules["fastapi"] = None
import inspect, shardwright
assert "plan" in dict(inspect.getmembers(shardwright))
shardwright.explain(shardwright.plan({REQUEST!r}))
try:
    shardwright.simulate
except shardwright.MissingExtraError as error:
    print(error)
"""
    assert "pip install '.[torch]'" in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)


def test_version(run):
    assert run("unused", "", command="--version") == (0, f"{version('shardwright')}\n")


def test_python_takes_a_cluster_file_and_explains_a_module_given_as_model(tmp_path):
    (path := tmp_path / "cluster.json").write_text(json.dumps(REQUEST["cluster"]))
    plans = [shardwright.plan(graph=GRAPH, cluster=cluster) for cluster in (path, str(path), REQUEST["cluster"])]
    assert len({plan.id for plan in plans}) == 1
    with pytest.raises(shardwright.InvalidInputError, match=r"graph=shardwright\.capture"):
        shardwright.plan(model=object(), cluster="cpu:2")
