"""Ops that make tensors, random ones included."""

from typing import Any

import torch

from planner.errors import CaptureError
from planner.frontends.builder import Number, Value
from planner.frontends.constants import from_array
from planner.frontends.pytorch.aten.registry import Call, translates

Operand = Value | Number


@translates("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided")
@translates("ones ones_like new_ones")
def filled(call: Call, *args: Any, **options: Any) -> Value:
    return call.builder.full(call.shape, "ones" in call.name, call.dtype)


@translates("full full_like new_full fill scalar_tensor")
def full(call: Call, *args: Any, **options: Any) -> Value:
    return call.builder.expand(call.tensor(args[-1]), call.shape)


@translates("arange")
def arange(call: Call, *bounds: Number, dtype: Any = None) -> Value:
    attrs: dict[str, Any] = {"start": bounds[0]} if len(bounds) > 1 and bounds[0] != 0 else {}
    attrs |= {"step": bounds[2]} if len(bounds) > 2 and bounds[2] != 1 else {}
    return call.op("arange", length=call.shape[0], **attrs, **({} if call.dtype == "int64" else {"dtype": call.dtype}))


@translates("linspace")
def linspace(call: Call, start: Operand, end: Operand, steps: int, *, dtype: Any = None) -> Value:
    if not call.results[0].is_float:
        # Which side of a whole number a point falls on depends on how PyTorch rounds.
        if isinstance(start, Value) or isinstance(end, Value):
            raise CaptureError("linspace of whole numbers needs numbers as its ends. Make floats and convert them.")
        return from_array(call.builder, torch.linspace(start, end, steps, dtype=dtype).numpy(), call.dtype)
    if isinstance(start, Value) or isinstance(end, Value):
        builder = call.builder
        first, last = (builder.cast(builder.detach(x), "float64") if isinstance(x, Value) else x for x in (start, end))
        step = call.op("div", builder.binary("sub", last, first), scalar=max(steps - 1, 1))
        return _scaled(call, call.op("arange", length=steps, dtype="float64"), step, first)
    return call.op("arange", length=steps, start=start, step=(end - start) / max(steps - 1, 1), dtype="float64")


@translates("eye")
def eye(call: Call, *sizes: int, dtype: Any = None) -> Value:
    return call.op("eq", call.builder.arange(call.shape[0], 0, 2), call.builder.arange(call.shape[1], 1, 2))


def _draw(call: Call, distribution: str = "uniform") -> Value:
    # Draws are made in at least float32, since 16-bit uniform numbers are too coarse for small rates.
    dtype = "float64" if call.dtype == "float64" else "float32"
    return call.op("random", shape=call.shape, distribution=distribution, dtype=dtype)


def _scaled(call: Call, draw: Value, scale: Operand, offset: Operand) -> Value:
    return call.builder.binary("add", call.builder.binary("mul", draw, scale), offset)


@translates("rand rand_like randn randn_like")
def random(call: Call, *args: Any, **options: Any) -> Value:
    distribution = "normal" if call.name.startswith("randn") else "uniform"
    return call.op("random", shape=call.shape, distribution=distribution, dtype=call.dtype)


@translates("uniform_")
def uniform(call: Call, x: Value, low: float = 0.0, high: float = 1.0) -> Value:
    return _scaled(call, _draw(call), high - low, low)


@translates("normal_ normal")
def normal(call: Call, *args: Any, **options: Any) -> Value:
    given = args[1:] if call.name == "normal_" else args[:2]
    mean, deviation = given[0] if given else 0.0, given[1] if len(given) > 1 else 1.0
    return call.builder.detach(_scaled(call, _draw(call, "normal"), deviation, mean))


@translates("bernoulli_ bernoulli")
def bernoulli(call: Call, x: Value, p: Operand | None = None) -> Value:
    return call.builder.binary("lt", _draw(call), p if p is not None else x if call.name == "bernoulli" else 0.5)


@translates("exponential_")
def exponential(call: Call, x: Value, rate: float = 1.0) -> Value:
    positive = call.op("clamp", _draw(call), min=2.0**-126)
    return call.op("div", call.op("log", positive), scalar=-rate)


@translates("randint randint_like")
def randint(call: Call, *args: Any, **options: Any) -> Value:
    bounds = [arg for arg in args if isinstance(arg, int)]
    low, high = bounds if len(bounds) == 2 else (0, bounds[0])
    return call.op("floor", _scaled(call, call.op("random", shape=call.shape, dtype="float64"), high - low, low))


@translates("multinomial")
def multinomial(call: Call, weights: Value, count: int, replacement: bool = False) -> Value:
    """Each class races to an exponential time at the rate of its weight, and the first to arrive are drawn."""
    if replacement:
        rates = call.builder.reshape(weights, (*weights.shape[:-1], 1, weights.shape[-1]))
        weights, count = call.builder.expand(rates, (*call.shape, weights.shape[-1])), 1
    logarithm = call.op("log", call.op("clamp", call.op("random", shape=weights.shape), min=2.0**-126))
    first = call.op("top_indices", call.op("div", call.builder.detach(weights), call.op("neg", logarithm)), k=count)
    return call.builder.reshape(first, call.shape)


@translates("randperm")
def randperm(call: Call, length: int, **options: Any) -> Value:
    return call.op("top_indices", call.op("random", shape=call.shape, dtype="float64"), k=length)
