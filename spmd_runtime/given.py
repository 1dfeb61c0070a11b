"""Checks the whole tensors that a user gives for a graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from planner.errors import InvalidInputError, suggestion
from planner.graph.schema import Graph, Source
from planner.graph.typed import infer_types
from spmd_runtime.tiles import DTYPES


def checked_tensors(graph: Graph, tensors: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
    """A tensor for each source, in its dtype. Other names are ignored, and unused sources may be absent."""
    if not isinstance(tensors, Mapping):
        raise InvalidInputError(f"The tensors must be a dict by name, not a {type(tensors).__name__}.")
    checked, missing = {}, []
    for source in graph.sources:
        names = [name for name in (source.name, *getattr(source, "aliases", ())) if name in tensors]
        if not names:
            missing.append(source)
            continue
        first, *others = (checked_tensor(source, tensors[name], name).to(device) for name in names)
        for name, other in zip(names[1:], others, strict=True):
            if not (other.is_set_to(first) or torch.equal(first, other)):
                raise InvalidInputError(
                    f"{names[0]} and {name} are one tied weight, but differ. Give just one of them."
                )
        checked[source.name] = first
    if missing:
        typed = infer_types(graph)
        used = typed.ancestors([*graph.outputs, *typed.updates.values()])
        if needed := [source for source in missing if source.name in used]:
            hint = suggestion(needed[0].name, (name for name in map(str, tensors) if name not in checked))
            more = f", and {len(needed) - 1} more" if len(needed) > 1 else ""
            raise InvalidInputError(f"The tensor {needed[0].name!r} ({needed[0].type}) is missing{more}.{hint}")
        for source in missing:
            checked[source.name] = torch.zeros(source.shape, dtype=DTYPES[source.dtype], device=device)
    return checked


def checked_tensor(source: Source, given: Any, name: str) -> Tensor:
    """Floats are rounded to the graph's float type. Any other conversion must keep every value."""
    if isinstance(given, np.ndarray) and given.dtype.name == "bfloat16":
        given = given.astype(np.float32)
    try:
        tensor = given.detach() if isinstance(given, Tensor) else torch.from_numpy(np.array(given, order="C"))
    except (TypeError, ValueError):
        raise InvalidInputError(f"{name} must be a tensor or an array of numbers, not {given!r:.60}.") from None
    if tensor.is_meta:
        raise InvalidInputError(f"{name} is on the meta device, so it has no values. Give a real tensor.")
    if tensor.is_complex() and (*tensor.shape, 2) == source.shape:
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tuple(tensor.shape) != source.shape:
        raise InvalidInputError(
            f"{name} has the shape {list(tensor.shape)}, but the plan is for {list(source.shape)}. "
            "Give that shape, or plan again for this one."
        )
    dtype = DTYPES[source.dtype]
    if tensor.dtype == dtype or (tensor.is_floating_point() and dtype.is_floating_point):
        return tensor.to(dtype)
    if tensor.is_floating_point() or tensor.is_complex() or not torch.equal(tensor.to(dtype).to(tensor.dtype), tensor):
        kind = str(tensor.dtype).removeprefix("torch.")
        raise InvalidInputError(f"{name} is {kind}, but the plan is for {source.dtype}. Convert it first.")
    return tensor.to(dtype)
