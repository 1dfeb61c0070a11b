"""Matches example arguments to `forward` and to a loss function, and names the tensors that go in and come out."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from planner.errors import CaptureError, suggestion

Parameter = inspect.Parameter
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    if isinstance(function, torch.nn.Module):
        function = getattr(function, "_orig_mod", function).forward
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


def _names(parameters: Sequence[Parameter], count: int) -> list[str]:
    """The names of as many of `count` positional arguments as there is a place for."""
    names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL][:count]
    for parameter in parameters:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}.{index}" for index in range(count - len(names))]
    return names


def map_tensors(function: Callable[[str, torch.Tensor], Any], name: str, item: Any) -> Any:
    """Replaces the tensors in nested containers, which are named by their dotted path."""

    def inner(key: object, part: Any) -> Any:
        return map_tensors(function, f"{name}.{key}".lstrip("."), part)

    if isinstance(item, torch.Tensor):
        return function(name, item)
    if isinstance(item, Mapping):
        parts = {key: inner(key, part) for key, part in item.items()}
        return type(item)(**parts) if dataclasses.is_dataclass(item) else parts
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        fields = (field.name for field in dataclasses.fields(item) if field.init)
        return dataclasses.replace(item, **{field: inner(field, getattr(item, field)) for field in fields})
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)(*map(inner, item._fields, item))
    if type(item) in (list, tuple):
        return type(item)(inner(index, part) for index, part in enumerate(item))
    return item


class Invocation:
    """One call of a model and its loss, with every argument known by name."""

    def __init__(
        self, model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any], loss: Callable[..., Any] | None
    ) -> None:
        args = tuple(args) if isinstance(args, list | tuple) else (args,)
        forward, further = _parameters(model), _parameters(loss)[1:] if loss else []
        self._model, self._loss = model, loss
        self._positional = _names(forward, len(args))
        unfilled = [parameter for parameter in further if parameter.name not in self._positional]
        spare = _names(unfilled, len(args) - len(self._positional))
        if len(self._positional) + len(spare) < len(args):
            raise CaptureError(f"{len(args)} arguments are too many: there is a place for {self._positional + spare}.")
        given = dict(zip(self._positional + spare, args, strict=True))
        if twice := given.keys() & kwargs.keys():
            raise CaptureError(f"{min(twice)} is given both by position and by name.")
        given |= kwargs
        declared = [parameter.name for parameter in forward]
        self._loss_positional = [name for name in spare if "." in name]
        self._loss_keywords = [parameter.name for parameter in further if parameter.name in given]
        only_for_loss = {*spare, *self._loss_keywords} - set(declared)
        self._keywords = [name for name in kwargs if name not in only_for_loss]
        order = dict.fromkeys([*self._positional, *declared, *spare, *given])
        self._arguments = {name: given[name] for name in order if name in given}

    def replace_tensors(self, function: Callable[[str, torch.Tensor], Any]) -> None:
        self._arguments = {name: map_tensors(function, name, item) for name, item in self._arguments.items()}

    def run(self) -> tuple[Any, torch.Tensor | None]:
        """The model's result, and the loss if a function for it was given."""
        given = self._arguments
        result = self._model(
            *(given[name] for name in self._positional), **{name: given[name] for name in self._keywords}
        )
        if not self._loss:
            return result, None
        loss = self._loss(
            result,
            *(given[name] for name in self._loss_positional),
            **{name: given[name] for name in self._loss_keywords},
        )
        if not _is_loss(loss):
            found = f"{loss.dtype} {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise CaptureError(f"the loss function must return one floating-point number as a tensor, not {found}.")
        return result, loss


def _is_loss(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.numel() == 1 and item.is_floating_point()


def named_outputs(result: Any, loss: torch.Tensor | None, wanted: Sequence[str]) -> dict[str, torch.Tensor]:
    """The graph's outputs by name, the loss first."""
    found: dict[str, torch.Tensor] = {}
    has_names = isinstance(result, Mapping) or dataclasses.is_dataclass(result) or hasattr(result, "_fields")
    map_tensors(found.setdefault, "" if has_names else "output", result)
    if loss is None and _is_loss(found.get("loss")):
        loss = found["loss"]
    if loss is None and not has_names:
        scalars = [name for name, tensor in found.items() if _is_loss(tensor) and tensor.ndim == 0]
        loss = found[scalars[0]] if scalars else None
    for name in wanted:
        if name not in found:
            raise CaptureError(f"it has no output {name!r}, only {list(found)[:20]}.{suggestion(name, found)}")
    kept = {name: found[name] for name in wanted}
    if loss is not None:
        return {"loss": loss.reshape(())} | {name: tensor for name, tensor in kept.items() if name != "loss"}
    if not found:
        raise CaptureError("forward returns no tensor.")
    return kept or found
