"""Complex tensors as pairs of real ones. That covers rotary embeddings and filters between Fourier transforms."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload

from planner.errors import CaptureError

MAKERS = ("view_as_complex", "polar", "complex")
_PART_BY_PART = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "transpose", "permute", "slice"),
    *("select", "narrow", "index", "index_select", "gather", "repeat", "contiguous", "clone", "detach", "alias"),
    *("lift_fresh", "resolve_conj", "neg", "sum", "mean"),
)


class Pair(torch.Tensor):
    parts: tuple[torch.Tensor, torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, real: torch.Tensor, imaginary: torch.Tensor) -> "Pair":
        pair = torch.Tensor._make_wrapper_subclass(cls, real.shape, dtype=real.dtype.to_complex(), device=real.device)
        pair.parts = real, imaginary
        return pair

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise CaptureError("A tensor from a finished capture was used. The model kept it outside its modules.")


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, complex):
        return item.real, item.imag
    return item.parts if isinstance(item, Pair) else (item, None)


def _product(left: Any, right: Any) -> Pair:
    (a, b), (c, d) = _parts(left), _parts(right)
    if b is None or d is None:
        return Pair(a * c, a * d if b is None else b * c)
    return Pair(a * c - b * d, a * d + b * c)


def _polar(size: torch.Tensor, angle: torch.Tensor) -> Pair:
    # PyTorch gives a zero size no gradient.
    size = torch.where(size == 0, size.detach(), size) if size.requires_grad else size
    return Pair(size * angle.cos(), size * angle.sin())


def _converted(x: Pair, *args: Any, **kwargs: Any) -> Pair:
    if any(isinstance(item, torch.dtype) and item != x.dtype for item in (*args, *kwargs.values())):
        raise CaptureError("it converts a complex tensor to another dtype. Convert its view_as_real.")
    return x


_FORMULAS: dict[str, Callable[..., Any]] = {
    "view_as_complex": lambda x: Pair(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: torch.stack(x.parts, -1),
    "complex": lambda real, imaginary: Pair(*torch.broadcast_tensors(real, imaginary)),
    "polar": _polar,
    "real": lambda x: x.parts[0],
    "imag": lambda x: x.parts[1],
    **dict.fromkeys(("conj", "_conj"), lambda x: Pair(x.parts[0], -x.parts[1])),
    "abs": lambda x: torch.linalg.vector_norm(torch.stack(x.parts, -1), dim=-1),
    "angle": lambda x: torch.atan2(x.parts[1], x.parts[0]),
    "exp": lambda x: torch.polar(x.parts[0].exp(), x.parts[1]),
    "mul": _product,
    "to": _converted,
}


def on_parts(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if func._opname in _FORMULAS:
        return _FORMULAS[func._opname](*args, **kwargs)
    if func._opname in _PART_BY_PART:
        return Pair(*(func(part, *args[1:], **kwargs) for part in args[0].parts))
    if func._opname in ("add", "sub") and all(isinstance(item, Pair) for item in args):
        return Pair(*(func(*parts, **kwargs) for parts in zip(args[0].parts, args[1].parts, strict=True)))
    raise CaptureError(f"{func._opname} on complex tensors is not supported. Write it on real and imaginary parts.")
