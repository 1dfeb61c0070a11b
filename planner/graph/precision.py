"""Runs a float32 graph's heavy ops in 16 bits, as autocast does."""

from planner.graph.schema import Parameter
from planner.graph.simplify import Editor
from planner.graph.typed import TypedGraph

_FLOAT32_OPS = frozenset(
    {"softmax", "log_softmax", "layer_norm", "sum", "mean", "var", "mse_loss", "exp", "log", "cumsum"}
)


def in_precision(graph: TypedGraph, dtype: str) -> TypedGraph:
    """Parameters that only heavy ops and views read get the 16-bit type themselves, so that their gathers move half the
    bytes. Outputs and buffer updates keep their dtypes."""
    editor = Editor(graph)
    casts: dict[tuple[str, str], str] = {}

    def cast(name: str, target: str) -> str:
        if not editor.types[name].is_float or editor.types[name].dtype in (target, "float64"):
            return name
        if (name, target) not in casts:
            casts[name, target] = editor.add(editor.fresh(f"{name}.{target}"), "cast", (name,), {"dtype": target})
        return casts[name, target]

    leaving = {*graph.outputs, *graph.updates.values()}
    only_heavy: dict[str, bool] = {}
    for name in reversed(graph.types):
        rules = [(graph.nodes[reader].rule, reader) for reader, _ in graph.readers[name]]
        heavy = (rule.products or rule.scores or (rule.is_view and only_heavy[reader]) for rule, reader in rules)
        only_heavy[name] = name not in leaving and all(heavy)
    for name, source in graph.sources.items():
        if isinstance(source, Parameter) and source.dtype == "float32" and only_heavy[name]:
            editor.declare(name, source.model_copy(update={"dtype": dtype}))
    for name, inputs, rule in graph.nodes.values():
        attrs = dict(rule.attrs)
        if rule.products or rule.scores:
            inputs = tuple(cast(each, dtype) for each in inputs)
        elif rule.op == "add" and len(inputs) == 2 and _is_bias(graph, *inputs):
            inputs = (inputs[0], cast(inputs[1], editor.types[inputs[0]].dtype))
        elif rule.op == "cross_entropy":
            attrs["dtype"] = rule.result.dtype
        elif rule.op in _FLOAT32_OPS or rule.family == "opaque":
            inputs = tuple(cast(each, operand.dtype) for each, operand in zip(inputs, rule.operands, strict=True))
        editor.add(name, rule.op, inputs, attrs)
        if name in leaving and editor.types[name] != rule.result:
            narrow = editor.keep(editor.nodes.pop(name)._replace(name=editor.fresh(f"{name}.{dtype}")))
            editor.add(name, "cast", (narrow,), {"dtype": rule.result.dtype})
    return editor.finish()


def _is_bias(graph: TypedGraph, product: str, term: str) -> bool:
    """A float32 bias would otherwise turn every activation after it back to float32."""
    while term in graph.nodes and graph.nodes[term].rule.is_view:
        term = graph.nodes[term].inputs[0]
    is_product = product in graph.nodes and bool(graph.nodes[product].rule.products)
    return is_product and isinstance(graph.sources.get(term), Parameter)
