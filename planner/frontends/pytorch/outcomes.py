"""Asks PyTorch's meta kernels for the types of a call's results, and for which of them are views."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from planner.errors import CaptureError
from planner.frontends.pytorch.traced import type_of
from planner.rules.opaque import FOURIER
from planner.tensors import TensorType


class Outcome(NamedTuple):
    """What PyTorch gives for one result of a call."""

    type: TensorType
    strides: tuple[int, ...] | None
    """None for a complex result."""
    is_view: bool
    is_same: bool


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    return tuple(mapped(function, part) for part in item) if isinstance(item, list | tuple) else function(item)


def _signature(item: Any) -> Any:
    return (item.shape, item.stride(), item.dtype) if isinstance(item, torch.Tensor) else (type(item), item)


def _on_meta(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="meta")
    return torch.device("meta") if isinstance(item, torch.device) else item


class Outcomes:
    """Remembers each distinct call, since meta kernels are slow and layers repeat."""

    def __init__(self) -> None:
        self._known: dict[Any, Outcome | list[Outcome]] = {}

    def of(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Outcome | list[Outcome]:
        key = (func, mapped(_signature, args), tuple(kwargs), mapped(_signature, tuple(kwargs.values())))
        if key not in self._known:
            self._known[key] = _run_on_meta(func, args, kwargs)
        return self._known[key]


def _run_on_meta(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Outcome | list[Outcome]:
    args = mapped(_on_meta, args)
    kwargs = {key: mapped(_on_meta, item) for key, item in kwargs.items() if key != "generator"}
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs |= {"device": torch.device("meta"), "pin_memory": None}
    first = args[0] if args and isinstance(args[0], torch.Tensor) and not func._schema.is_mutable else None
    # A real kernel may leave other strides than the meta kernel, so a view that works there must not fail here.
    is_view = func is torch.ops.aten.view.default
    results = torch.ops.aten.reshape.default(*args) if is_view else func(*args, **kwargs)

    def outcome(result: torch.Tensor) -> Outcome:
        aliased = first is not None and (is_view or result.untyped_storage() is first.untyped_storage())
        if result.is_complex():
            if func._opname not in FOURIER:
                raise CaptureError(f"{func._opname} gives complex numbers, which is not supported. Use real pairs.")
            return Outcome(type_of(result), None, False, False)
        return Outcome(type_of(result), result.stride(), aliased, result is first)

    return outcome(results) if isinstance(results, torch.Tensor) else [outcome(result) for result in results]
