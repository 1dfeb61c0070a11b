"""Ops without a rule, and rules that users give."""

import json

import pytest
import torch

import shardwright
from planner.errors import CaptureError, InvalidInputError, RunError
from planner.frontends.pytorch import capture
from planner.frontends.user_rules import USER_RULES, register_rule
from planner.graph.typed import infer_types
from planner.loading import plan_from_dict
from planner.rules import rule_for
from planner.rules.opaque import PURE_ATEN_OPS
from planner.tensors import TensorType
from spmd_runtime.reference import evaluate
from tests.planner.frontends.comparing import Function, check, floats, weighted_sum
from tests.support import cluster_of, graph_of, random_plan


@torch.library.custom_op("shardwright_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
    return scale * x @ weight


project.register_fake(lambda x, weight, scale: x.new_empty(*x.shape[:-1], weight.shape[1]))
project.register_autograd(
    lambda ctx, upstream: (ctx.scale * upstream @ ctx.weight.T, ctx.scale * ctx.x.T @ upstream, None),
    setup_context=lambda ctx, inputs, output: vars(ctx).update(zip(("x", "weight", "scale"), inputs, strict=True)),
)


@pytest.fixture(autouse=True)
def no_rules_left():
    yield
    USER_RULES.clear()


def assert_plans_match(function, *tensors, seeds=range(4)):
    graph = capture(Function(function), tensors, loss=weighted_sum)
    given = {f"tensors.{index}": tensor for index, tensor in enumerate(tensors)}
    plans = [random_plan(graph, (2, 3), seed) for seed in seeds]
    for plan in plans:
        restored = plan_from_dict(json.loads(json.dumps(plan.to_dict())))
        torch.testing.assert_close(shardwright.simulate(restored, given), evaluate(graph, given))
    return plans


def test_an_op_without_a_rule_runs_repeated_with_a_warning():
    (plan,) = assert_plans_match(lambda x: torch.renorm(x.tanh(), 2, 0, 0.5), *floats((5, 4)), seeds=[0])
    assert plan.ops["renorm"].repeat == 6
    assert any("aten::renorm" in warning and "repeated" in warning for warning in plan.warnings)


def test_ops_of_a_known_kind_are_split_without_a_warning():
    def function(x):
        return x.sort(1).values, x.prod(0), x.atan2(x[0]), torch.nn.functional.interpolate(x, 5, mode="linear")

    plans = assert_plans_match(function, *floats((5, 4, 3)))
    assert not any(plan.warnings for plan in plans)


def test_one_line_gives_a_custom_op_its_rule():
    tensors = floats((5, 4), (4, 7))
    with pytest.raises(CaptureError, match=r"shardwright_tests::project has no rule.*register_rule"):
        capture(Function(lambda x, weight: project(x, weight, 2.0)), tensors)
    register_rule(project, "... k, k n -> ... n", summed="k")
    check(lambda x, weight: project(x, weight, 2.0), *tensors)
    plans = assert_plans_match(lambda x, weight: project(x, weight, 2.0), *tensors, seeds=range(8))
    assert any(plan.ops["project"].strategy[1][0] > 1 for plan in plans)

    USER_RULES.clear()
    with pytest.raises(RunError, match="register_rule"):
        shardwright.simulate(plans[0], {"tensors.0": tensors[0], "tensors.1": tensors[1]})


def test_a_rule_lets_an_aten_op_be_split():
    register_rule(torch.ops.aten.renorm, "rows _ -> rows _")
    graph = check(lambda x: torch.renorm(x, 2, 0, 0.5), *floats((5, 4)))
    assert infer_types(graph).nodes["output"].rule.splittable == ("rows",)


@pytest.mark.parametrize("notation", ["m k -> m n", "m k, k n -> n m", "m k, m n -> m n"])
def test_a_rule_that_does_not_fit_is_refused(notation):
    register_rule("shardwright_tests::project", notation)
    with pytest.raises(CaptureError, match="the rule"):
        capture(Function(lambda x, weight: project(x, weight, 2.0)), floats((5, 4), (4, 7)))


def test_a_custom_backward_survives_sharding():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, upstream: -upstream)

    assert_plans_match(lambda x: Reverse.apply(x @ x.T), *floats((5, 4)))


@pytest.mark.parametrize(
    "name", ["aten::from_file.default", "aten::as_strided.default", "aten::sort_.default", "os::system.default"]
)
def test_a_request_can_name_only_listed_ops(name):
    with pytest.raises(InvalidInputError):
        rule_for("aten", (TensorType((3,), "float32"),), {"name": name, "notation": "n -> n", "dtype": "float32"})


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("aten::tan.out", [{"tensor": 0}], "not a pure op"),
        ("aten::diag_embed.default", [{"tensor": 0}, 10**6], "its rule 'n -> n' expects"),
        ("aten::tan.default", [{"tensor": 7}], "does not accept its arguments"),
    ],
)
def test_wrong_arguments_are_refused_before_they_run(name, args, message):
    attrs = {"name": name, "args": args, "notation": "n -> n", "dtype": "float32"}
    graph = graph_of({"x": [3]}, {}, [("y", "aten", ["x"], attrs)])
    plan = shardwright.plan({"graph": graph, "cluster": cluster_of(1), "mode": "infer"})
    with pytest.raises(InvalidInputError, match=message):
        shardwright.simulate(plan, {"x": torch.ones(3)})


def test_every_listed_op_exists_and_is_not_random():
    for name in PURE_ATEN_OPS:
        packet = getattr(torch.ops.aten, name)
        assert not any(torch.Tag.nondeterministic_seeded in getattr(packet, each).tags for each in packet.overloads())
