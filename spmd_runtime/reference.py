"""The unsharded graph under plain PyTorch autograd: the oracle that sharded runs are compared with."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from planner.errors import InvalidInputError
from planner.graph.schema import Graph, Input, Parameter
from planner.graph.typed import infer_types
from spmd_runtime.given import checked_tensors
from spmd_runtime.kernels.draws import Draws
from spmd_runtime.kernels.registry import reference_for
from spmd_runtime.kernels.site import Options, Site


def trainable(graph: Graph) -> list[Input | Parameter]:
    sources: tuple[Input | Parameter, ...] = (*graph.inputs, *graph.parameters)
    return [source for source in sources if source.requires_grad and source.type.is_float]


def evaluate(
    graph: Graph,
    tensors: Mapping[str, Any],
    train: bool = True,
    *,
    seed: int = 0,
    step: int = 0,
    device: torch.device | str | None = None,
) -> dict[str, Tensor]:
    """Each output by name, `update.<name>` for each buffer that changes and, with `train`, `grad.<name>`.

    Random ops draw what an executor with `exact_random` draws for the same seed and step.
    """
    typed, options = infer_types(graph), Options(torch.device(device or "cpu"), checked=True)
    values = checked_tensors(graph, tensors, options.device)
    leaves = {source.name: values[source.name].clone().requires_grad_() for source in trainable(graph) if train}
    values |= leaves
    results = {name: name for name in graph.outputs} | {f"update.{name}": new for name, new in typed.updates.items()}
    needed = typed.ancestors(results.values())
    nodes = [node for node in typed.nodes.values() if node.name in needed]
    uses = Counter([*results.values(), *(name for node in nodes for name in node.inputs)])
    with torch.set_grad_enabled(train):
        for node in nodes:
            draws = [Draws(seed, step, node.name, exact=True)] if node.rule.random else []
            try:
                run = reference_for(Site.whole(node.rule, options))
                values[node.name] = run(*draws, *(values[name] for name in node.inputs))
            except InvalidInputError as error:
                raise InvalidInputError(f"{node.name}: {error}") from None
            uses.subtract(node.inputs)
            for name in node.inputs:
                if not uses[name]:
                    values.pop(name, None)
    found = {key: values[name].detach() for key, name in results.items()}
    if (loss := values[graph.outputs[0]]).requires_grad:
        loss.backward(torch.ones_like(loss))
    return found | {
        f"grad.{name}": torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()
    }
