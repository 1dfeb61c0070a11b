"""Element types and tensor types."""

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

ITEM_BYTES = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}
"""In order of promotion."""
FLOATS = ("float16", "bfloat16", "float32", "float64")
MAX_RANK = 12
MAX_ELEMENTS = 2**56

_SPELLINGS = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("i64", "s64", "long"), "int64"),
    **dict.fromkeys(("i32", "s32"), "int32"),
    "bf16": "bfloat16",
}


def spell_dtype(value: object) -> object:
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(name, name)


DType = Annotated[
    Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"],
    BeforeValidator(spell_dtype),
]
Shape = Annotated[tuple[Annotated[int, Field(ge=0, le=MAX_ELEMENTS)], ...], Field(max_length=MAX_RANK)]


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def promote(*types: TensorType) -> str:
    """PyTorch's result type: floats over integers over booleans, and within those, scalars yield to tensors."""

    def priority(tensor: TensorType) -> tuple[bool, bool, bool]:
        return tensor.is_float, tensor.dtype != "bool", tensor.rank > 0

    top = max(map(priority, types))
    dtypes = {tensor.dtype for tensor in types if priority(tensor) == top}
    if dtypes == {"float16", "bfloat16"}:
        return "float32"
    if dtypes == {"uint8", "int8"}:
        return "int16"
    return max(dtypes, key=list(ITEM_BYTES).index)
