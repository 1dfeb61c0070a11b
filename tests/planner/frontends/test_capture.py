"""Names, state, gradient control and refusals."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from planner.errors import CaptureError
from planner.frontends.pytorch import capture
from planner.graph.typed import infer_types
from spmd_runtime.reference import evaluate
from tests.models.eager import assert_matches, captured, run_eagerly, tensors_of
from tests.models.zoo import Case
from tests.planner.frontends.comparing import Function, check, floats, kinds


def matches_eager(model, tolerance=1e-4, **batch):
    case = Case(model, batch, lambda result: result.float().square().mean())
    graph = captured(case)
    assert_matches(evaluate(graph, tensors_of(case)), run_eagerly(case), tolerance)
    return graph


def names(sources):
    return [source.name for source in sources]


@dataclass
class Result:
    scores: torch.Tensor
    loss: torch.Tensor | None


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))

    def forward(self, x, scale=1.0, labels=None, extras=None):
        scores = self.layers(x + extras["shift"] if extras else x) * scale
        return Result(scores, None if labels is None else F.cross_entropy(scores, labels))


X, LABELS = torch.randn(5, 4), torch.tensor([0, 1, 2, 0, 1])


def test_names_follow_forward_and_the_modules():
    graph = capture(Classifier(), (X,), {"extras": {"shift": X}, "labels": LABELS, "scale": 2.0})
    assert names(graph.inputs) == ["x", "labels", "extras.shift"]
    assert names(graph.ops) == [
        "add",
        "layers.0",
        "layers.0.add",
        "layers.1",
        "layers.2",
        "layers.2.add",
        "mul",
        "loss",
    ]
    assert graph.outputs == ("loss",)


def test_outputs_are_kept_without_a_loss_or_when_asked_for():
    assert capture(Classifier(), X).outputs == ("scores",)
    assert capture(Classifier(), (X, 1.0, LABELS), outputs=["scores"]).outputs == ("loss", "scores")
    assert capture(Function(lambda x: (x, x + 1, x + 1)), X).outputs == ("output.0", "output.1", "output.2")
    with pytest.raises(CaptureError, match="Did you mean 'scores'"):
        capture(Classifier(), X, outputs=["score"])


@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss(label_smoothing=0.1)])
def test_a_loss_function_takes_the_arguments_that_forward_does_not(loss):
    model = Classifier().layers
    graph = capture(model, (X, LABELS), loss=loss)
    assert names(graph.inputs) == ["input", "target"]
    assert graph == capture(model, X, {"target": LABELS}, loss=loss)
    found = evaluate(graph, {"input": X, "target": LABELS, **model.state_dict()})
    torch.testing.assert_close(found["loss"], loss(model(X), LABELS))


def test_meta_and_real_weights_give_one_graph():
    with torch.device("meta"):
        on_meta = capture(Classifier(), (torch.empty(5, 4), 1.0, torch.empty(5, dtype=torch.long)))
    assert on_meta == capture(Classifier(), (X, 1.0, LABELS))


def test_tied_weights_are_one_parameter():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    (parameter,) = matches_eager(model, input=LABELS).parameters
    assert (parameter.name, parameter.aliases) == ("0.weight", ("1.weight",))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(4, 6).requires_grad_(False)
        self.down, self.up = nn.Linear(4, 2, bias=False), nn.Linear(2, 6, bias=False)

    def forward(self, x):
        gate, up = (self.base(x) + 2 * self.up(self.down(x))).chunk(2, -1)
        return gate * up


def test_frozen_parameters_get_no_gradient():
    graph = matches_eager(Adapted(), x=X)
    assert [parameter.name for parameter in graph.parameters if parameter.requires_grad] == ["down.weight", "up.weight"]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.calls, self.cache = nn.Linear(4, 4), nn.BatchNorm1d(4), [], None
        self.average, self.last = nn.Buffer(torch.ones(4)), nn.Buffer(torch.zeros(2, 4), persistent=False)
        self.table = torch.tensor([1.0, 3.0, -2.0, 0.5])

    def forward(self, x):
        self.calls.append(1)
        self.cache = hidden = self.norm(self.linear(x)) * self.table + self.average.clone()
        self.average = 0.9 * self.average + 0.1 * hidden.detach().mean(0)
        with torch.no_grad():
            self.last[1] = hidden[0]
        return hidden.tanh() * self.average


def test_buffer_updates_are_in_the_graph_and_the_model_is_unchanged():
    model = Stateful()
    before, weight = copy.deepcopy(model.state_dict()), model.linear.weight
    assert all(buffer.update for buffer in matches_eager(model, x=X).buffers)
    torch.testing.assert_close(model.state_dict(), before)
    assert (model.calls, model.cache, model.linear._forward_hooks) == ([], None, {})
    assert model.linear.weight is weight


def test_a_frozen_config_is_left_alone():
    class Frozen(dict):
        def update(self, *args, **kwargs):
            raise TypeError("frozen")

    model = Stateful()
    model.settings = Frozen(width=4)
    capture(model, (X,))
    assert model.settings == {"width": 4}


class ComplexRotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.turns = nn.Linear(4, 4), nn.Buffer(torch.polar(torch.ones(9, 2), torch.randn(9, 2)))
        self.phase = torch.tensor([1j, 2 + 1j])

    def forward(self, x):
        pairs = torch.view_as_complex(self.linear(x).view(5, 2, 2))
        return torch.view_as_real(pairs * self.turns[:5] + pairs.conj() * self.phase).flatten(1) * x


def test_complex_rotation_runs_on_real_pairs():
    assert matches_eager(ComplexRotary(), x=X).buffers[0].shape == (9, 2, 2)


def test_detach_and_no_grad_stop_gradients():
    def function(x):
        with torch.no_grad():
            target = x.exp()
            with torch.enable_grad():
                kept = x.sin()
        unseen, clipped = x * 2, x * 3
        with torch.no_grad():
            unseen.mul_(3)
        clipped.data.clamp_(-1, 1)
        return x * x.detach(), x * target, kept, x.data * x, unseen, clipped, (x * 5).detach_() * x

    check(function, *floats((3, 4)))


class MixedPrecision(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = torch.einsum("bi,ij->bj", self.first(x), self.first.weight)
            with torch.autocast("cpu", enabled=False):
                return self.second(hidden.float())


def test_autocast_becomes_casts():
    types = infer_types(matches_eager(MixedPrecision(), 0.03, x=X)).types
    assert [types[name].dtype for name in ("first", "matmul", "second")] == ["bfloat16", "bfloat16", "float32"]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, upstream):
        return -context.strength * upstream, None


class Binarise(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, upstream):
        gradient = upstream.clone()
        gradient[context.saved_tensors[0].abs() > 1] = 0
        return gradient


class FeedbackAlignment(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        return x @ weight.T + bias, x.argmax(-1)

    @staticmethod
    def backward(context, upstream, _):
        x, weight = context.saved_tensors
        return upstream @ weight.sign(), upstream.T @ x, upstream.sum(0)


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, upstream):
        return upstream.clamp(-1, 1)


def test_a_custom_backward_is_kept():
    reverse = Reverse.apply
    check(lambda x: (reverse(x.sin(), 0.5).exp(), Binarise.apply(x) * x), *floats((3, 4)))
    check(FeedbackAlignment.apply, *floats((3, 4), (5, 4), (5,)))


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, upstream):
        return 3 * upstream


def test_an_apply_that_was_bound_before_capture_keeps_its_backward_and_the_grad_mode():
    reverse, binarise, double = Reverse.apply, Binarise.apply, DoubleInPlace.apply

    def function(x):
        with torch.no_grad():
            unseen = reverse(x, 2.0)
        return binarise(x) * unseen, double(x.sin()).exp(), DoubleInPlace.apply(x.cos())

    check(function, *floats((3, 4)))


def test_an_apply_that_was_bound_during_capture_works_afterwards():
    kept = {}
    check(lambda x: kept.setdefault("apply", Reverse.apply)(x, 0.5), *floats((3, 4)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_left_to_the_planner(reentrant):
    graph = capture(Function(lambda x: checkpoint(torch.tanh, x, use_reentrant=reentrant)), floats((3, 4)))
    assert kinds(graph) == ["tanh"]


def test_branches_on_constants_and_numbers_from_data_work():
    def function(x):
        lengths = torch.arange(4) * 2
        return x[:, : int(lengths.max()) // 2] * x.max().item() if (lengths >= 0).all() else None

    check(function, *floats((3, 4)))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_branch_that_is_not_taken_leaves_no_trace(sign):
    def function(x):
        x = sign * x.abs()
        return torch.cond(x.sum() > 0, lambda x: x.sqrt().mT, lambda x: (-x).log().mT, (x,))

    check(function, *floats((3, 4)))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_are_unrolled(layer):
    case = Case(layer(4, 3, bidirectional=True), {"input": X[:, None]}, lambda result: result[0].square().sum())
    assert_matches(evaluate(captured(case), tensors_of(case)), run_eagerly(case))


def test_an_exported_program_can_be_captured():
    model = Classifier().layers
    exported = torch.export.export(model, (X,)).module()
    found = evaluate(capture(exported, X), {"args.0": X, "input": X, **model.state_dict()}, train=False)
    torch.testing.assert_close(found["output"], model(X))


def test_equal_random_ops_stay_independent():
    graph = capture(Function(lambda x: F.dropout(x) + F.dropout(x) + torch.rand_like(x) - torch.rand_like(x)), X)
    assert (kinds(graph).count("dropout"), kinds(graph).count("random")) == (2, 2)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: torch.empty_like(x).uniform_(1, 3), 2, 3**-0.5),
        (lambda x: torch.normal(x, 2.0), 1, 2),
        (lambda x: x.new_empty(x.shape).bernoulli_(0.2), 0.2, 0.4),
        (lambda x: torch.bernoulli(0.2 * x), 0.2, 0.4),
        (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.5),
        (lambda x: torch.randint(3, 5, x.shape).float(), 3.5, 0.5),
        (lambda x: torch.multinomial(x[:, 0] * torch.tensor([1.0, 3.0]), 100, True).float(), 0.75, 0.433),
        (lambda x: F.dropout1d(x, 0.5), 1, 1),
    ],
)
def test_random_ops_keep_their_distribution(draw, mean, deviation):
    ones = torch.ones(200, 100, 1)
    drawn = evaluate(capture(Function(draw), ones), {"tensors.0": ones}, train=False)["output"]
    assert (float(drawn.mean()), float(drawn.std())) == pytest.approx((mean, deviation), abs=0.05)


STRAY = torch.ones(4, requires_grad=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"test_capture.py:\d+.*depends on the data"),
        (lambda x: x[x > 0], "shape of nonzero's result depends on the data"),
        (ClipGradient.apply, "backward of ClipGradient cannot be kept: it applies clamp"),
        (lambda x: x.register_hook(torch.neg), "gradient hook"),
        (lambda x: x * STRAY, "no input, parameter or buffer"),
        (lambda x: torch.linalg.eig(x[:, :3])[0].real, "aten::linalg_eig has no rule"),
        (lambda x: x * random.random(), "Python's or NumPy's random numbers"),
        (lambda x: x + torch.from_numpy(np.random.rand(4)), "Python's or NumPy's random numbers"),
        (lambda x: x if torch.rand([]) < 0.5 else -x, "layerdrop"),
        (lambda x: x @ x, "RuntimeError"),
        (lambda x: None, "returns no tensor"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(function, message):
    with pytest.raises(CaptureError, match=message):
        capture(nn.Sequential(Function(function)), floats((3, 4)))
    assert not torch.compiler.is_exporting()


def test_state_outside_buffers_is_refused():
    model = Function(lambda x: x * model.steps.add_(1))
    model.steps = torch.zeros(())
    with pytest.raises(CaptureError, match="changes steps, which is no buffer"):
        capture(model, X)
    assert model.steps == 0


def test_a_parameter_that_forward_changes_is_refused():
    model = nn.Linear(4, 4)
    model.register_forward_pre_hook(lambda module, _: module.weight.data.clamp_(-1, 1) is None or None)
    with pytest.raises(CaptureError, match="changes the parameter weight"):
        capture(model, X)
