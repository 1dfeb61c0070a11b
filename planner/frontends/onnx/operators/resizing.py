"""Nearest and linear resizing, one dim at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from planner.frontends.builder import Value
from planner.frontends.constants import Array
from planner.frontends.onnx.operators.registry import Node, Static, supported, translates
from planner.frontends.onnx.operators.views import take
from planner.rules.rule import checked_axes

MAX_RESIZED_LENGTH = 1 << 20
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}


@translates("Upsample")
def upsample(node: Node, x: Value, scales: Static, *, mode: str) -> Value:
    return resize(node, x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@translates("Resize")
def resize(
    node: Node,
    x: Value,
    roi: Value | None = None,
    scales: Static | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str | None = None,
    nearest_mode: str = "",
    axes: Sequence[int] = (),
    cubic_coeff_a: float = 0.0,
) -> Value:
    if coordinate_transformation_mode is None:
        # In opset 10, the second input holds the scales.
        supported(node.array(roi).min() >= 1, "shrinking in opset 10")
        return upsample(node, x, node.array(roi).tolist(), mode=mode)
    supported(mode in ("nearest", "linear"), f"the mode {mode}")
    dims = checked_axes(axes or None, x.rank)
    old = np.array([x.shape[dim] for dim in dims], np.float32)
    # Runtimes work out the positions in float32, and rounding to the nearest element shows it.
    factors = (
        np.array(node.ints(sizes), np.float32) / old if node.ints(sizes) else node.array(scales).astype(np.float32)
    )
    lengths = node.ints(sizes) or (old * factors).astype(int).tolist()
    for dim, length, factor in zip(dims, lengths, factors, strict=True):
        if factor != 1:
            supported(length <= MAX_RESIZED_LENGTH, f"a length of {length}")
            positions = _positions(coordinate_transformation_mode, x.shape[dim], length, factor)
            positions = positions.clip(0, x.shape[dim] - 1)
            x = (
                _linear(node, x, dim, positions)
                if mode == "linear"
                else _nearest(node, x, dim, _ROUNDINGS[nearest_mode](positions))
            )
    return x


def _positions(mode: str, old: int, new: int, factor: np.float32) -> Array:
    """Where each new element lies among the old ones."""
    places = np.arange(new, dtype=np.float32)
    if mode == "asymmetric":
        return places / factor
    if mode == "align_corners":
        return places * (old - 1) / max(new - 1, 1)
    supported(mode in ("half_pixel", "pytorch_half_pixel"), f"the coordinate transformation {mode}")
    return (places + 0.5) / factor - 0.5 if new > 1 or mode == "half_pixel" else places


def _nearest(node: Node, x: Value, dim: int, indices: Array) -> Value:
    repeats = len(indices) // x.shape[dim]
    if np.array_equal(indices, np.arange(x.shape[dim]).repeat(repeats)):
        return node.op("repeat_elements", x, repeats=[repeats if each == dim else 1 for each in range(x.rank)])
    return take(node, x, dim, indices)


def _linear(node: Node, x: Value, dim: int, positions: Array) -> Value:
    supported(x.type.is_float, "linear resizing of integers")
    low, high = (take(node, x, dim, rounded(positions)) for rounded in (np.floor, np.ceil))
    share = node.constant((positions % 1).reshape(-1, *[1] * (x.rank - dim - 1)), x.dtype)
    return node.op("add", low, node.op("mul", node.op("sub", high, low), share))
