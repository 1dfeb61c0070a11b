"""Gives the inputs' symbolic dims the user's sizes."""

import re
from collections.abc import Mapping, Sequence

import onnx

from planner.errors import CaptureError, InvalidInputError, suggestion
from planner.frontends.onnx.files import dtype_of
from planner.graph.schema import Input
from planner.schema import validate

_NAMES = {
    "batch": re.compile(r"batch.*|bs|[bn]", re.IGNORECASE),
    "seq": re.compile(r"seq.*|length|(num_)?tokens", re.IGNORECASE),
}
Dims = list[int | str]


def bound_inputs(
    inputs: Sequence[onnx.ValueInfoProto], dims: Mapping[str, int], batch: int | None, seq: int | None
) -> list[Input]:
    shapes = {each.name: _declared_shape(each) for each in inputs}
    symbols = list(dict.fromkeys(dim for shape in shapes.values() for dim in shape if isinstance(dim, str)))
    listed = f"The symbolic dims are {', '.join(symbols)}." if symbols else "Its shapes are all fixed."
    for name in dims:
        if name not in symbols:
            raise InvalidInputError(f"The model has no dim {name!r}.{suggestion(str(name), symbols)} {listed}")
    sizes: dict[str, int] = {}
    for option, axis, size in (("batch", 0, batch), ("seq", 1, seq)):
        if size is not None:
            placed = {shape[axis] for shape in shapes.values() if len(shape) > axis}
            meant = _meant(option, symbols, placed)
            if not meant and placed != {size}:
                raise InvalidInputError(f"No dim is evidently the one for --{option}. {listed}")
            sizes |= dict.fromkeys(meant, size)
    sizes |= dims
    for name, size in sizes.items():
        if type(size) is not int or size < 0:
            raise InvalidInputError(f"The size of the dim {name} must be a whole number, not {size!r}.")
    if unbound := [name for name in symbols if name not in sizes]:
        options = " ".join(f"--dim {name}=SIZE" for name in unbound)
        raise InvalidInputError(f"The model's inputs have dims without a size: {', '.join(unbound)}. Give {options}.")
    return [_input(each, [sizes[dim] if isinstance(dim, str) else dim for dim in shapes[each.name]]) for each in inputs]


def _declared_shape(declared: onnx.ValueInfoProto) -> Dims:
    """A dim without size or name is called after its place, as in `pixels:0`."""
    if not declared.type.tensor_type.HasField("shape"):
        raise CaptureError(f"The input {declared.name} is not a tensor of known rank. Export the model with its shape.")
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or f"{declared.name}:{axis}"
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim)
    ]


def _meant(option: str, symbols: list[str], placed: set[int | str]) -> list[str]:
    """By name, or else the one symbol that stands in the usual place and has no other evident meaning."""
    named = [name for name in symbols if _NAMES[option].fullmatch(name)]
    unnamed = [name for name in symbols if name in placed and not any(each.fullmatch(name) for each in _NAMES.values())]
    return named or (unnamed if len(unnamed) == 1 else [])


def _input(declared: onnx.ValueInfoProto, shape: list[int]) -> Input:
    try:
        dtype = dtype_of(declared.type.tensor_type.elem_type)
        return validate(Input, {"name": declared.name, "shape": shape, "dtype": dtype})
    except InvalidInputError as error:
        raise CaptureError(f"The input {declared.name}: {error}") from None
