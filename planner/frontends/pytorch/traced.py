"""The tensors that a model sees during capture. They have no elements, only a value in the graph.

The graph has no mutation. A view therefore remembers the ops that lead to it from its parent: reading it replays them
if the parent has changed, and writing to it undoes them to give the parent a new value.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, get_args

import torch

from planner.errors import CaptureError
from planner.frontends.builder import Builder, Value, ancestry
from planner.frontends.constants import array_of
from planner.frontends.picking import scattered
from planner.frontends.rewrites.views import inverse
from planner.tensors import DType, TensorType

DTYPE_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in get_args(get_args(DType)[0])}


def type_of(tensor: torch.Tensor) -> TensorType:
    """A complex tensor has the type of its `view_as_real`."""
    if tensor.is_complex():
        return TensorType((*tensor.shape, 2), DTYPE_NAMES[tensor.dtype.to_real()])
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
        raise CaptureError(
            f"{tensor.dtype} tensors with layout {tensor.layout} are not supported; use dense real ones."
        )
    return TensorType(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype])


class Contents:
    """What a tensor holds now."""

    def __init__(self, builder: Builder, value: Value, parent: "Contents | None" = None) -> None:
        self._builder, self._value, self._parent = builder, value, parent
        self._seen = parent.read() if parent else None

    def _steps(self) -> list[Value]:
        """The view ops from the parent to this tensor, last first."""
        steps, value = [], self._value
        while value is not self._seen:
            steps.append(value)
            value = value.input
        return steps

    def read(self) -> Value:
        if self._parent and (current := self._parent.read()) is not self._seen:
            value = current
            for step in reversed(self._steps()):
                value = self._builder.like(step, value, *step.inputs[1:])
            self._value, self._seen = value, current
        return self._value

    def write(self, new: Value) -> None:
        if not self._parent:
            self._value = new
            return
        self.read()
        for step in self._steps():
            new = _written_back(self._builder, step, new)
        self._parent.write(new)


def _written_back(builder: Builder, view: Value, new: Value) -> Value:
    """The input of a view op, after its result was overwritten."""
    old = view.input
    if view.op == "reshape" or (view.op == "expand" and old.size == view.size):
        return builder.reshape(new, old.shape)
    if view.op == "transpose":
        return builder.transpose(new, inverse(view["perm"]))
    if view.op == "detach":
        return keeping_gradient(builder, new, old)
    if view.op == "slice":
        return overwrite_slice(builder, old, new, view["axis"], view["start"], view["step"])
    if view.op not in ("embedding", "gather", "aten"):
        raise CaptureError("it writes in place to an expanded view. Write to a clone.")
    # The same view of the elements' numbers tells where each new element belongs.
    numbers = builder.reshape(builder.arange(old.size), old.shape)
    places = builder.like(view, numbers, *view.inputs[1:], **({"dtype": "int64"} if view.op == "aten" else {}))
    flat = (builder.reshape(x, (x.size,)) for x in (old, places, new))
    written = scattered(builder, "scatter.src", [{"tensor": 0}, 0, {"tensor": 1}, {"tensor": 2}], *flat)
    return builder.reshape(written, old.shape)


def keeping_gradient(builder: Builder, new: Value, old: Value) -> Value:
    """A write that autograd does not see changes the elements and leaves the gradient's path."""
    return builder.op("straight_through", builder.detach(new), old) if old.varying else builder.detach(new)


def overwrite_slice(builder: Builder, old: Value, new: Value, axis: int, start: int, step: int) -> Value:
    length = new.shape[axis]
    if step == 1:
        return builder.concat(
            [builder.slice(old, axis, 0, start), new, builder.slice(old, axis, start + length, None)], axis
        )
    offsets = builder.binary("sub", builder.op("arange", length=old.shape[axis]), start)
    nearest = builder.op("clamp", builder.binary("floor_divide", offsets, step), min=0, max=length - 1)
    taken = builder.op("eq", builder.binary("mul", nearest, step), offsets)
    taken = builder.reshape(taken, (old.shape[axis],) + (1,) * (old.rank - 1 - axis))
    return builder.op("where", taken, builder.op("embedding", new, nearest, axis=axis), old)


class Traced(torch.Tensor):
    contents: Contents
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, contents: Contents, strides: Sequence[int] | None, device: torch.device) -> "Traced":
        shape, dtype = contents.read().type
        traced = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=getattr(torch, dtype), device=device)
        traced.contents = contents
        return traced

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise CaptureError("A tensor from a finished capture was used. The model kept it outside its modules.")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Traced({self.contents.read().type})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    @property
    def requires_grad(self) -> bool:
        return self.contents.read().varying

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        return self if requires_grad or not self.requires_grad else self.detach_()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        self.detach().copy_(new)

    def register_hook(self, hook: Any) -> NoReturn:
        raise CaptureError("it registers a gradient hook, which a plan would not run. Use an autograd.Function.")

    def numpy(self, *, force: bool = False) -> Any:
        if (array := array_of(self.contents.read())) is None:
            if not any(value.source for value in ancestry([self.contents.read()])):
                raise CaptureError(
                    "Python code reads a tensor that is random, or too large to work out, and a graph has no branches. "
                    "If the model skips layers at random, set that rate (`layerdrop`) to 0."
                )
            raise CaptureError(
                "Python code reads the elements of a tensor that depends on the data, and a graph has no branches. "
                "Use tensor ops such as torch.where, or skip the code under torch.compiler.is_exporting()."
            )
        return array.copy()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        """A number that depends on the data stays a tensor, which serves as well in arithmetic."""
        return self.numpy().item() if array_of(self.contents.read()) is not None else self.detach().reshape(())
