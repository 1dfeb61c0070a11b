"""Reads a model, and the tensors that it stores in itself or in files beside it."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, inliner, numpy_helper

from planner.errors import CaptureError, InvalidInputError
from planner.frontends.constants import Array
from planner.tensors import ITEM_BYTES, spell_dtype

MAX_FILE_BYTES = 2**31
"""Protocol buffers' own limit. Larger models keep their weights in other files."""
STANDARD_DOMAINS = ("", "ai.onnx")


def read_model(path: Path) -> onnx.ModelProto:
    """Without external data, and with the model's own functions written out."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidInputError(f"{path} is not a file of at most 2 GiB, as every ONNX model is.")
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise InvalidInputError(f"{path} is not an ONNX model. It may be cut short, or be a Git LFS pointer.")
    try:
        return inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise CaptureError(f"The functions in {path} cannot be inlined: {error}") from None


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and its branches."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def stored_tensors(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    """The initializers and the values of `Constant` nodes, without those of branches."""
    constants = (node for node in graph.node if node.op_type == "Constant" and node.output)
    found = {node.output[0]: each.t for node in constants for each in node.attribute if each.name == "value"}
    return {tensor.name: tensor for tensor in graph.initializer} | found


def dtype_of(element_type: int) -> str:
    known = element_type in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(element_type).lower() if known else str(element_type)
    if (dtype := str(spell_dtype(name))) not in ITEM_BYTES:
        raise CaptureError(f"the element type {name} is not supported. The types are {', '.join(ITEM_BYTES)}.")
    return dtype


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def read_tensor(name: str, tensor: TensorProto, model_path: Path) -> Array:
    """bfloat16, which PyTorch does not take from NumPy, comes as float32."""
    try:
        array = _read_external(tensor, model_path) if is_external(tensor) else numpy_helper.to_array(tensor)
    except (InvalidInputError, OSError, ValueError, TypeError, KeyError) as error:
        raise InvalidInputError(f"Cannot read the tensor {name!r} of {model_path}: {error}") from None
    return array.astype(np.float32) if tensor.data_type == TensorProto.BFLOAT16 else array


def _read_external(tensor: TensorProto, model_path: Path) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    file = (model_path.parent / location).resolve()
    # In the Hugging Face cache, the model and its data are both links into one other folder.
    if not file.is_relative_to(model_path.parent.resolve()) and (
        file.parent != model_path.resolve().parent or Path(location).name != location
    ):
        raise InvalidInputError(f"its data, {location!r}, lies outside the model's folder. Copy it beside the model.")
    if not file.is_file():
        raise InvalidInputError(f"its data, {location!r}, is missing. Put that file beside the model.")
    count, offset = math.prod(tensor.dims), int(entries.get("offset", 0))
    if count < 0 or not 0 <= offset <= file.stat().st_size - count * ITEM_BYTES[dtype_of(tensor.data_type)]:
        raise InvalidInputError(f"{location!r} is too short for it. Download or export the model again.")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.fromfile(file, dtype, count, offset=offset).reshape(tensor.dims)


def load_onnx_weights(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The file's tensors, by the names that the graph of `load_onnx` gives them."""
    graphs = graphs_in(read_model(path := Path(path)).graph)
    return {name: read_tensor(name, tensor, path) for graph in graphs for name, tensor in stored_tensors(graph).items()}
