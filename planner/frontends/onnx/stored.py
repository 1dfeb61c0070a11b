"""Decides which of a file's tensors are weights, and which are constants that belong in the graph."""

import math
from pathlib import Path

import numpy as np
from onnx import TensorProto

from planner.frontends.builder import Builder, Value
from planner.frontends.constants import Array, from_array
from planner.frontends.onnx.files import dtype_of, is_external, read_tensor
from planner.frontends.rewrites.masks import HIDING_SCORE
from planner.graph.schema import Buffer, Parameter
from planner.schema import validate
from planner.tensors import FLOATS

MAX_LISTED_ELEMENTS = 1 << 14
"""Of a constant that the graph spells out. A larger one is a buffer."""
MAX_SHAPE_ELEMENTS = 64
"""Integers this few are a shape and no weight, so they are read even from external data."""


def stored_value(builder: Builder, name: str, tensor: TensorProto, path: Path, is_initializer: bool) -> Value:
    dtype, size = dtype_of(tensor.data_type), math.prod(tensor.dims)
    is_weight = is_initializer and dtype in FLOATS and size > 1
    may_be_mask = len(tensor.dims) > 2 and math.prod(tensor.dims[1:-2]) == 1
    is_shape = dtype not in FLOATS and size <= MAX_SHAPE_ELEMENTS
    if is_shape if is_external(tensor) else may_be_mask or not is_weight:
        array = read_tensor(name, tensor, path)
        if mask := _causal_mask(builder, array, dtype):
            return mask
        if not is_weight and size <= MAX_LISTED_ELEMENTS:
            # The bounds of an open slice are the extremes of int64.
            with np.errstate(over="ignore"):
                return from_array(builder, array, dtype)
        # Rewrites take it that a parameter hides no score.
        is_weight = is_weight and not array.min() <= HIDING_SCORE
    fields = {"name": name, "shape": list(tensor.dims), "dtype": dtype}
    return builder.source(
        validate(Parameter, {**fields, "requires_grad": False}) if is_weight else validate(Buffer, fields)
    )


def _causal_mask(builder: Builder, array: Array, dtype: str) -> Value | None:
    """Exporters store the mask of a fixed length. As a comparison of positions, attention can take it in."""
    if array.ndim < 2 or min(array.shape[-2:]) < 2 or not array.size:
        return None
    seen, hidden = array.flat[0].item(), array.flat[1].item()
    if (seen, hidden) not in ((1, 0), (0, 1)) and not (seen == 0 and hidden <= HIDING_SCORE):
        return None
    rows, columns = array.shape[-2:]
    if not (array == np.where(np.tri(rows, columns, dtype=bool), seen, hidden)).all():
        return None
    visible = builder.op("ge", builder.arange(rows, -2, array.ndim), builder.arange(columns, -1, array.ndim))
    mask = builder.op("where", visible, builder.full((), seen, dtype), builder.full((), hidden, dtype))
    return builder.expand(mask, array.shape)
