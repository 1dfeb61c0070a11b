import gzip
import json

import pytest

from planner.errors import DoesNotFitError, InvalidInputError, SearchError
from planner.solver import iopddl
from planner.solver.iopddl import read, solve_file

FORBIDDEN = 10**18


def document(limit=10, **changes):
    """Nodes 0 and 1 are live together, so only one of them can take its cheap strategy."""
    nodes = {"costs": [[1, 5], [1, 7], [2]], "usages": [[8, 1], [8, 1], [9]], "intervals": [[0, 2], [1, 3], [3, 4]]}
    edges = {"nodes": [[0, 1], [1, 2], [1, 2]], "costs": [[0, 1, 1, FORBIDDEN], [3, 0], [0, 4]]}
    for name, value in changes.items():
        group, key = name.split("_")
        {"nodes": nodes, "edges": edges}[group][key] = value
    return {
        "problem": {"name": "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]", "nodes": nodes, "edges": edges, "usage_limit": limit}
    }


def saved(tmp_path, content, name="problem.json"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.json", lambda text: text.encode()),
        ("a.json", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.json", lambda text: text.encode("utf-16")),
        ("a.json.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_solves_files_as_they_are_saved(tmp_path, name, encode):
    path = saved(tmp_path, encode(json.dumps(document(), indent=2)), name)
    assert solve_file(path, 60) == {"choices": [1, 0, 0], "cost": 12, "lower_bound": 12}


def test_no_limit(tmp_path):
    assert solve_file(saved(tmp_path, document(limit=None)), 60)["choices"] == [0, 0, 0]


def test_cost_is_exact_beyond_floats_and_64_bits(tmp_path):
    nodes = {"costs": [[FORBIDDEN - 1]] * 20, "usages": [[0]] * 20, "intervals": [[0, 0]] * 20}
    answer = solve_file(saved(tmp_path, {"problem": {"nodes": nodes, "edges": {"nodes": [], "costs": []}}}), 60)
    assert answer["cost"] == 20 * (FORBIDDEN - 1)
    assert 0.999 * answer["cost"] < answer["lower_bound"] <= answer["cost"]


def test_equal_tables_are_stored_once(tmp_path):
    edges = read(saved(tmp_path, document(edges_costs=[[0] * 4, [3, 0], [3, 0]]))).problem.edges
    assert edges[1].costs is edges[2].costs


def test_nothing_fits(tmp_path):
    with pytest.raises(DoesNotFitError, match="usage_limit"):
        solve_file(saved(tmp_path, document(limit=8)), 60)


def test_stopped_before_any_answer(tmp_path):
    with pytest.raises(SearchError, match="more time"):
        solve_file(saved(tmp_path, document()), 60, should_stop=lambda: True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1 column 1"),
        (b"\xff\xff\xff", "not an IOPDDL problem"),
        (b"[" * 100_000, "not an IOPDDL problem"),
        ([], "problem.nodes.costs"),
        (document(limit="10"), "usage_limit"),
        (document(nodes_usages=[[1, 1]]), "nodes.usages has 1 entries, but nodes.costs has 3"),
        (document(nodes_usages=[[8], [8, 1], [9]]), r"nodes.usages\[0\] must be a list of 2"),
        (document(nodes_costs=[[1, 5], [1, 7], []]), r"nodes.costs\[2\]"),
        (document(nodes_costs=[[1, -5], [1, 7], [2]]), "whole numbers"),
        (document(nodes_costs=[[1, "5"], [1, 7], [2]]), "whole numbers"),
        (document(nodes_intervals=[[0, 2], [1], [3, 4]]), r"nodes.intervals\[1\]"),
        (document(edges_nodes=[[0, 1], [1, 2], [1, 3]]), "names node 3"),
        (document(edges_costs=[[0, 1, 1], [3, 0], [0, 4]]), r"edges.costs\[0\] must be a list of 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(tmp_path, content, message):
    with pytest.raises(InvalidInputError, match=message):
        read(saved(tmp_path, content))


def test_unreadable_files_are_refused(tmp_path, monkeypatch):
    packed = gzip.compress(json.dumps(document()).encode())
    for path in (tmp_path / "missing.json", tmp_path, saved(tmp_path, packed[:-20], "cut.json.gz")):
        with pytest.raises(InvalidInputError, match="Cannot read"):
            read(path)
    monkeypatch.setattr(iopddl, "LARGEST_FILE_BYTES", 100)
    with pytest.raises(InvalidInputError, match="the most allowed"):
        read(saved(tmp_path, packed, "large.json.gz"))


@pytest.mark.parametrize("limit_s", [0, -1, float("nan")])
def test_time_limit_must_be_positive(tmp_path, limit_s):
    with pytest.raises(InvalidInputError, match="time limit"):
        solve_file(saved(tmp_path, document()), limit_s)
