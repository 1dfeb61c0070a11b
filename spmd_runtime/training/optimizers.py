"""Builds an optimizer over a rank's tiles, if that gives what it would over whole tensors."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from planner.errors import InvalidInputError, suggestion
from spmd_runtime.training.placements import Placement

Factory = Callable[..., Optimizer]
_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_PROBE_SHAPE, _PROBE_STEPS, _PROBE_CUT = (96, 80), 3, 33


def named_groups(
    groups: Iterable[Any] | None, placed: Mapping[str, Placement], name_of: Callable[[Tensor], str | None]
) -> list[dict[str, Any]]:
    """Parameter groups with the graph's names under "params", the same on every rank."""
    groups = "*" if groups is None else groups
    listed: list[Any] = [groups] if isinstance(groups, str | Tensor | Mapping) else list(groups)
    if not listed or not isinstance(listed[0], Mapping):
        listed = [{"params": listed}]
    canonical = {alias: name for name, placement in placed.items() for alias in placement.names}
    seen: set[str] = set()
    result = []
    for group in listed:
        entries = [group["params"]] if isinstance(group["params"], str | Tensor) else group["params"]
        names: dict[str, None] = {}
        for entry in entries:
            entry = entry[1] if isinstance(entry, tuple) else entry
            pattern = name_of(entry) if isinstance(entry, Tensor) else entry
            if pattern is None:
                raise InvalidInputError("A tensor given to the optimizer is not a parameter of the parallelized model.")
            matches = [pattern] if pattern in canonical else [name for name in canonical if fnmatchcase(name, pattern)]
            if not matches:
                raise InvalidInputError(f"{pattern!r} matches no parameter.{suggestion(pattern, canonical)}")
            # A glob takes what earlier groups left, so that "*" can close the list.
            taken = seen if pattern not in canonical else set()
            names |= {canonical[name]: None for name in matches if canonical[name] not in taken}
        if twice := seen & names.keys():
            raise InvalidInputError(f"{min(twice)} is in two parameter groups. Put it in one.")
        seen |= names.keys()
        result.append({**group, "params": [name for name in names if placed[name].is_trained]})
    return result


def build_optimizer(
    factory: Factory,
    groups: list[dict[str, Any]],
    options: dict[str, Any],
    placed: Mapping[str, Placement],
    parameters: Mapping[str, nn.Parameter],
    is_pipelined: bool,
) -> Optimizer:
    cut = [name for group in groups for name in group["params"] if not placed[name].is_whole]
    if factory in _FUSED and not options.keys() & {"fused", "foreach", "differentiable"}:
        # One pass over each tensor and no temporaries, which is what the plan's time and memory assume.
        options = {**options, "fused": True}
    if factory not in _FUSED and (cut or is_pipelined):
        for group in groups:
            if group["params"] and not _is_elementwise(factory, group, options, cut=bool(cut)):
                name = getattr(factory, "__name__", "This optimizer")
                why = f"cuts {cut[0]}" if cut else "spreads the parameters over pipeline stages"
                raise InvalidInputError(
                    f"{name} does not update each element on its own, and the plan {why}, so the result would differ "
                    "from one device's. Use one such as AdamW or SGD, or plan with recipe={'dp': N, 'zero': 0}."
                )
    local = [
        {**group, "params": [parameters[name] for name in group["params"] if name in parameters]} for group in groups
    ]
    return factory(local, **options)


def _is_elementwise(factory: Factory, group: dict[str, Any], options: dict[str, Any], cut: bool) -> bool:
    """Tries it on two small matrices, together and apart. This needs no list of optimizers, so it covers any."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = (torch.logspace(-1, 1, size) for size in _PROBE_SHAPE)
    start, *gradients = torch.randn(1 + _PROBE_STEPS, 2, *_PROBE_SHAPE, generator=generator) * rows[:, None] * columns
    everything, first, rest = slice(None), slice(_PROBE_CUT), slice(_PROBE_CUT, None)
    pieces = [(0, first, everything), (0, rest, everything), (1, everything, first), (1, everything, rest)]

    def changes(indices: list[Any]) -> list[Tensor] | None:
        tensors = [nn.Parameter(start[index].clone(memory_format=torch.contiguous_format)) for index in indices]
        optimizer = factory([{**group, "params": tensors}], **options)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            return None
        for each in optimizer.param_groups:
            # A warm-up may start from a rate too small to show anything, and the probe runs on the CPU.
            each.update(
                {key: value for key, value in (("lr", 0.1), ("capturable", False)) if each.get(key) is not None}
            )
        for gradient in gradients:
            for tensor, index in zip(tensors, indices, strict=True):
                tensor.grad = gradient[index].clone(memory_format=torch.contiguous_format)
            optimizer.step()
        return [tensor.detach() - start[index] for tensor, index in zip(tensors, indices, strict=True)]

    with torch.random.fork_rng([]):
        if (together := changes([0, 1])) is None:
            return False
        expected = torch.stack(together)
        return all(
            torch.allclose((changes([piece]) or [])[0], expected[piece], rtol=1e-3, atol=1e-5)
            for piece in (pieces if cut else [(0,), (1,)])
        )
