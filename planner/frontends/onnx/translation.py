"""Walks an ONNX graph. Every shape is known, so shape arithmetic folds to constants on the way."""

import os
import re
from collections import ChainMap, Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import defs, helper

from planner.errors import CaptureError, InvalidInputError
from planner.frontends.builder import Builder, Value, ancestry
from planner.frontends.constants import Array, array_of, from_array
from planner.frontends.finish import finish
from planner.frontends.onnx.dims import bound_inputs
from planner.frontends.onnx.files import STANDARD_DOMAINS, graphs_in, read_model, read_tensor, stored_tensors
from planner.frontends.onnx.idioms import IDIOMS
from planner.frontends.onnx.operators import OPERATORS, Node, keywords_of
from planner.frontends.onnx.stored import MAX_SHAPE_ELEMENTS, stored_value
from planner.graph.schema import Graph

OLDEST_OPSET = 7
"""Before it, ops broadcast by other rules."""
MAX_OPS_NAMED = 12
Values = ChainMap[str, Any]
"""By name: a `Value`, or a list of them for a sequence. A branch sees the names around it."""


def load_onnx(
    path: str | os.PathLike[str],
    dims: Mapping[str, int] | None = None,
    batch: int | None = None,
    seq: int | None = None,
) -> Graph:
    """The model as a graph for `infer` mode. It reads no external weights.

    `dims` gives symbolic dims their sizes. `batch` and `seq` stand for the dims that are evidently those.
    """
    model = read_model(path := Path(path))
    walk = _Walk(path, _opset(model))
    _refuse_unknown_ops(model)
    stored = stored_tensors(model.graph)
    declared = bound_inputs([each for each in model.graph.input if each.name not in stored], dims or {}, batch, seq)
    inputs = {source.name: walk.builder.source(source) for source in declared}
    results = walk.run(model.graph, ChainMap(dict(inputs)))
    outputs = dict(zip((each.name for each in model.graph.output), results, strict=True))
    for name, result in outputs.items():
        if not isinstance(result, Value):
            raise CaptureError(f"The output {name} is a sequence. Export the model with tensors as outputs.")
    weights = (value for value in ancestry(results) if value.source and value.source.name not in inputs)
    enclosing = {scope[: dot.start()] for scope in walk.scopes for dot in re.finditer(r"\.", scope)}
    return finish([*inputs.values(), *weights], outputs, name=path.stem[:200], modules=sorted(enclosing))


def _opset(model: onnx.ModelProto) -> int:
    opset = max((each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS), default=0)
    if not OLDEST_OPSET <= opset <= defs.onnx_opset_version():
        raise CaptureError(
            f"The model has opset {opset}, and this onnx package reads {OLDEST_OPSET} to {defs.onnx_opset_version()}. "
            "Export it with one of those."
        )
    return opset


def _refuse_unknown_ops(model: onnx.ModelProto) -> None:
    unknown = Counter(
        node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for graph in graphs_in(model.graph)
        for node in graph.node
        if node.domain not in STANDARD_DOMAINS or node.op_type not in (*OPERATORS, "If")
    )
    if unknown:
        listed = ", ".join(f"{name} (x{count})" for name, count in unknown.most_common(MAX_OPS_NAMED))
        raise CaptureError(
            f"The model has ONNX ops that are not supported: {listed}. Export it without quantisation or a runtime's "
            "fusions, or give the PyTorch module to `shardwright.capture`."
        )


def _scope(node: onnx.NodeProto) -> str:
    """The module's path, where one of PyTorch's exporters recorded it, else the node's own name."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return str(["", "", *re.findall(r"'([^']*)'", entry.value)][-2])
    if not node.name.startswith("/"):
        return node.name or node.output[0]
    parts: list[str] = []
    for part in node.name.split("/")[1:-1]:
        # The members of a Sequential repeat its name, as in /layer1/layer1.0/conv1/Conv.
        parts.append(part.removeprefix(f"{parts[-1].rpartition('.')[2]}.") if parts else part)
    return ".".join(parts)


class _Walk:
    def __init__(self, path: Path, opset: int) -> None:
        self.path, self.opset, self.builder = path, opset, Builder(IDIOMS)
        self.scopes: set[str] = set()
        self._tensors: dict[str, onnx.TensorProto] = {}

    def run(self, graph: onnx.GraphProto, values: Values) -> list[Any]:
        stored, initializers = stored_tensors(graph), {tensor.name for tensor in graph.initializer}
        outputs = {output.name for output in graph.output}
        self._tensors |= stored
        for name, tensor in stored.items():
            try:
                values[name] = stored_value(self.builder, name, tensor, self.path, name in initializers)
            except CaptureError as error:
                raise CaptureError(f"The tensor {name}: {error}") from None
        for node in graph.node:
            if not node.output or node.output[0] in stored:
                continue
            # An op outside any scope can bear the name of the output that it gives.
            self.builder.scope = "" if (scope := _scope(node)[:900]) in outputs else scope
            self.scopes.add(self.builder.scope)
            try:
                values.update(self._results(node, values))
            except (InvalidInputError, ArithmeticError, LookupError, AttributeError, TypeError, ValueError) as error:
                # Translators trust a node to follow its op's specification, so a malformed one fails anywhere in them.
                cause = error if isinstance(error, InvalidInputError) else f"it is malformed ({error})."
                raise CaptureError(f"{node.name or node.output[0]} ({node.op_type}): {cause}") from None
        return [_named(values, output.name) for output in graph.output]

    def _results(self, proto: onnx.NodeProto, values: Values) -> dict[str, Any]:
        if not defs.has(proto.op_type, self.opset):
            raise CaptureError(f"opset {self.opset} has no such op.")
        schema = defs.get_schema(proto.op_type, self.opset)
        node = Node(self.builder, proto.op_type, schema.since_version, len(proto.output), self._array)
        inputs = [_named(values, name) if name else None for name in proto.input]
        given = {each.name: _attribute(each) for each in proto.attribute}
        if proto.op_type == "If":
            results = self.run(given["then_branch" if node.number(inputs[0]) else "else_branch"], values.new_child())
        else:
            translate = OPERATORS[proto.op_type]
            defaults = {name: _attribute(each.default_value) for name, each in schema.attributes.items()}
            attrs = {name: attr for name, attr in (defaults | given).items() if attr is not None}
            for name in sorted(attrs.keys() - keywords_of(translate)):
                if (attr := attrs.pop(name)) != defaults.get(name):
                    raise CaptureError(f"the attribute {name} = {attr!r:.60} is not supported.")
            found = translate(node, *inputs, **attrs)
            results = list(found) if isinstance(found, tuple) else [self._folded(found)]
        # An optional result that has no translation is refused only if something reads it.
        return dict(zip(proto.output, results, strict=False))

    def _folded(self, result: Any) -> Any:
        """A scale that is computed from a shape must be a plain number for attention to take it in."""
        is_number = isinstance(result, Value) and result.constant and result.size == 1
        array = array_of(result) if is_number else None
        return result if array is None else from_array(self.builder, array, result.dtype)

    def _array(self, value: Value) -> Array | None:
        if value.source and value.size <= MAX_SHAPE_ELEMENTS and (name := value.source.name) in self._tensors:
            return read_tensor(name, self._tensors[name], self.path)
        return array_of(value)


def _named(values: Values, name: str) -> Any:
    if name not in values:
        raise CaptureError(f"{name!r} is made by no earlier node, or is an optional result that is not supported.")
    return values[name]


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute) if attribute.type else None
    return value.decode() if isinstance(value, bytes) else value
