"""Bad graphs and requests get errors that name the thing and the cause."""

import pytest

import shardwright
from planner.graph.schema import Graph
from planner.graph.typed import infer_types
from tests.support import graph_of

X = {"x": [4, 8]}
W = {"w": [8, 3]}


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (
            [("y", "matmul", ["w", "x"])],
            r"y = matmul\(w: float32\[8, 3\], x: float32\[4, 8\]\): dim 0 of input 1 is 4, but dim 1 .* needs 3",
        ),
        ([("y", "matmull", ["x", "w"])], "unknown op 'matmull'. Did you mean 'matmul'"),
        ([("y", "relu", ["x", "w"])], "it takes 1 inputs, not 2"),
        ([("y", "softmax", ["x"], {"axes": 0})], "unknown key 'axes'. Did you mean 'axis'"),
        ([("y", "softmax", ["x"], {"axis": 2})], "axis 2 does not name distinct dims"),
        ([("y", "reshape", ["x"], {"shape": [5, -1]})], "32 elements do not fill"),
        ([("y", "relu", ["xx"])], "y: there is no tensor or op named 'xx'. Did you mean 'x'"),
        ([("x", "relu", ["w"])], "'x' is used twice"),
        ([("a", "relu", ["b"]), ("b", "relu", ["a"])], "no cycle"),
        ([("y", "expand", ["x"], {"shape": [1 << 40, 1 << 40, 4, 8]})], r"2\^56 elements"),
        ([("y", "matmul", ["x", "w"])], r"first output must be a scalar loss, but y is float32\[4, 3\]"),
    ],
)
def test_bad_graphs(ops, message):
    with pytest.raises(shardwright.InvalidInputError, match=message):
        shardwright.plan(graph=graph_of(X, W, ops), cluster="h100:2")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stratgies": {}}, "unknown key 'stratgies'. Did you mean 'strategies'"),
        ({"cluster": {"device": "h100", "node": 2}}, "unknown key 'node'. Did you mean 'nodes'"),
        ({"mesh": [2, 2]}, r"mesh \[2, 2\] has 4 devices, but the cluster has 2"),
        ({"recipe": {"tp": 4}}, "is 4, but the cluster has 2"),
        ({"recipe": {"tp": 2, "ep": 2}}, "ep 2 must divide"),
        ({"recipe": {"pp": 2}}, "2 stages are too many"),
        ({"recipe": {"cp": 2}}, "cp needs a sequence dim"),
        ({"training": {"optimizer": "adam"}}, "training.optimizer"),
    ],
)
def test_bad_requests(fields, message):
    graph = graph_of(X, W, [("y", "matmul", ["x", "w"]), ("loss", "sum", ["y"])])
    with pytest.raises(shardwright.InvalidInputError, match=message):
        shardwright.plan({"graph": graph, "cluster": "h100:2", **fields})


def test_ops_may_be_listed_in_any_order_and_dtypes_spelled_as_usual():
    graph = graph_of({"x": {"shape": [4], "dtype": "BF16"}}, {}, [("z", "exp", ["y"]), ("y", "relu", ["x"])], ["z"])
    typed = infer_types(Graph.model_validate(graph))
    assert (list(typed.nodes), str(typed.types["z"])) == (["y", "z"], "bfloat16[4]")


def test_sixteen_bit_precision_keeps_float32_masters_and_results():
    ops = [("h", "matmul", ["x", "w"]), ("y", "add", ["h", "b"]), ("p", "softmax", ["y"])]
    graph = graph_of(X, W | {"b": [3]}, [*ops, ("loss", "mean", ["p"])], ["loss", "y"])
    plan = shardwright.plan(graph=graph, cluster="h100:2", training={"precision": "bf16"})
    dtypes = {kernel.op: kernel.rule.result.dtype for kernel in plan.program.kernels}
    assert (dtypes["matmul"], dtypes["add"], dtypes["softmax"]) == ("bfloat16", "bfloat16", "float32")
    assert {plan.program.values[port.value].dtype for port in (*plan.program.parameters, *plan.program.outputs)} == {
        "float32"
    }
