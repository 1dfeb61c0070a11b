"""Keeps the backward of custom autograd functions.

A graph is forward only, and its backward is derived. A custom backward is linear in the gradient, so it is traced and
transposed: the transposed map of the inputs has exactly that backward, and `straight_through` gives its gradient to
the forward's result.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd.function import Function, FunctionMeta
from torch.utils import checkpoint

from planner.errors import CaptureError
from planner.frontends.builder import Value
from planner.frontends.linear_maps import transposed
from planner.frontends.pytorch.traced import Traced
from planner.frontends.pytorch.tracer import Tracer


class _Context(torch.autograd.function.FunctionCtx):
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.to_save, self.non_differentiable, self.dirty_tensors = (), (), ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


class _Probe(Function):
    @staticmethod
    def forward(context: Any) -> bool:
        return isinstance(context, _Context)


_is_followed: Callable[[], bool] = _Probe.apply


@contextmanager
def following_custom_functions(tracer: Tracer) -> Iterator[None]:
    """Checkpointed functions simply run, since the planner decides what to recompute.

    An `apply` that was bound before capture began goes straight to C++. That asks the class for `_backward_cls`, turns
    gradients off and asks for `forward`, so the call is caught there.
    """
    thread, grad_modes = threading.current_thread(), dict[type, bool]()

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A module that is imported during capture may keep this, and call it afterwards."""
        is_capturing = vars(FunctionMeta).get("__getattribute__") is attribute and threading.current_thread() is thread
        return _apply(tracer, function, *args, **kwargs) if is_capturing else function.apply(*args, **kwargs)

    def attribute(function: Any, name: str) -> Any:
        if threading.current_thread() is thread:
            if name == "apply" and next(each for each in function.__mro__ if name in vars(each)) is Function:
                return partial(apply, function)
            if name == "_backward_cls":
                grad_modes[function] = torch.is_grad_enabled()
            if name == "forward" and function in grad_modes:
                return partial(_in_place_of_forward, tracer, function, grad_modes.pop(function))
        return type.__getattribute__(function, name)

    def no_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    generators: dict[str, Any] = {
        name: no_checkpoint for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant_generator")
    }
    with (
        patch.object(FunctionMeta, "__getattribute__", attribute, create=True),
        patch.multiple(checkpoint, **generators),
    ):
        if not _is_followed():
            raise CaptureError(
                f"PyTorch {torch.__version__} would hide custom backward functions from capture. Use 2.11 to 2.14."
            )
        yield


def _takes_context(function: Any) -> bool:
    return function.setup_context is Function.setup_context


def _in_place_of_forward(tracer: Tracer, function: Any, grad_mode: bool, /, *args: Any, **kwargs: Any) -> Any:
    def apart(item: Any) -> Any:
        """C++ would detach a result that is also an argument."""
        return Traced(item.contents, item.stride(), item.device) if isinstance(item, Traced) else item

    with torch.set_grad_enabled(grad_mode):
        result = _apply(tracer, function, *args[_takes_context(function) :], **kwargs)
    return tuple(map(apart, result)) if isinstance(result, tuple) else apart(result)


def _apply(tracer: Tracer, function: Any, /, *given: Any, **kwargs: Any) -> Any:
    if function is checkpoint.CheckpointFunction:
        return given[0](*given[2:])
    takes_context = _takes_context(function)
    if kwargs or not takes_context:
        bound = inspect.signature(function.forward).bind(*[None] * takes_context, *given, **kwargs)
        bound.apply_defaults()
        given = bound.args[takes_context:]
    args = [tracer.traced(item) for item in given]
    needs = tuple(torch.is_grad_enabled() and isinstance(item, torch.Tensor) and item.requires_grad for item in args)
    inputs = {position: tracer.value_of(args[position]) for position, needed in enumerate(needs) if needed}
    context = _Context(needs)
    with torch.no_grad():
        if takes_context:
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
