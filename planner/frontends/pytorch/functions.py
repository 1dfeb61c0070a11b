"""Keeps the backward of custom autograd functions.

A graph is forward only, and its backward is derived. A custom backward is linear in the gradient, so it is traced and
transposed: the transposed map of the inputs has exactly that backward, and `straight_through` gives its gradient to
the forward's result.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from planner.errors import CaptureError
from planner.frontends.builder import Value
from planner.frontends.linear_maps import transposed
from planner.frontends.pytorch.tracer import Tracer


class _Context(torch.autograd.function.FunctionCtx):
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.to_save, self.non_differentiable, self.dirty_tensors = (), (), ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


@contextmanager
def following_custom_functions(tracer: Tracer) -> Iterator[None]:
    """Checkpointed functions simply run, since the planner decides what to recompute."""
    thread = threading.current_thread()

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread:
            return super(_SingleLevelFunction, function).apply(*args, **kwargs)
        if function is CheckpointFunction:
            return args[0](*args[2:])
        if kwargs:
            bound = inspect.signature(function.forward).bind(None, *args, **kwargs)
            args = bound.args[1:]
        return _apply(tracer, function, [tracer.traced(item) for item in args])

    # Patching the base also catches `apply` methods that were bound before capture began.
    with (
        patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True),
        patch("torch.utils.checkpoint._checkpoint_without_reentrant_generator", lambda *args, **kwargs: iter([None])),
    ):
        yield


def _apply(tracer: Tracer, function: Any, args: list[Any]) -> Any:
    needs = tuple(torch.is_grad_enabled() and isinstance(item, torch.Tensor) and item.requires_grad for item in args)
    inputs = {position: tracer.value_of(args[position]) for position, needed in enumerate(needs) if needed}
    context = _Context(needs)
    with torch.no_grad():
        if function.setup_context is _SingleLevelFunction.setup_context:
            result = function.forward(context, *args)
        else:
            result = function.forward(*args)
            function.setup_context(context, tuple(args), result)
    if not inputs:
        return result

    builder = tracer.builder
    outputs = [tracer.traced(item) for item in (result if isinstance(result, tuple) else [result])]
    seeds = {
        position: Value("source", tracer.value_of(output).type)
        for position, output in enumerate(outputs)
        if isinstance(output, torch.Tensor)
    }
    try:
        with torch.no_grad():
            gradients = function.backward(
                context, *(tracer.wrap(seeds[at]) if at in seeds else None for at in range(len(outputs)))
            )
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        pairs = [
            (tracer.traced(gradients[at]).contents.read(), x) for at, x in inputs.items() if gradients[at] is not None
        ]
        carriers = transposed(builder, pairs, list(seeds.values()))
    except Exception as error:
        raise CaptureError(
            f"the backward of {function.__qualname__} cannot be kept: {error} Write the function with ordinary ops."
        ) from error
    for position, seed in seeds.items():
        output = outputs[position]
        value = builder.detach(output.contents.read())
        if seed in carriers and seed.type.is_float and not any(output is other for other in context.non_differentiable):
            value = builder.op("straight_through", value, carriers[seed])
        if any(output is other for other in context.dirty_tensors):
            output.contents.write(value)
        else:
            outputs[position] = tracer.wrap(value)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]
