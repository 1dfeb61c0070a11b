"""Finds an op's kernel. Adding an op takes one rule in `planner.rules` and one kernel here:

    @kernel("cumsum")
    def cumsum(site: Site, *, axis: int) -> Passes:
        return Passes(lambda x: x.cumsum(axis))

The decorated function runs once per device and strategy, with the rule's attrs as keywords, and does all the geometry.
Its module must be imported in this package's `__init__`. The passes that it returns run in every step:

    forward(*inputs)                 the result's tile, in the rule's dtype; `(tile, tape)` if the rule has `kept`
    backward(upstream, saved, tape)  for each input, a gradient of the tile's shape and dtype where `site.wanted`
    reference(*inputs)               the op on whole tensors in plain differentiable PyTorch, as the oracle

`saved` is the inputs and then the result, with None for those that `Rule.saves` does not list. A tape holds no operand.
Without a `backward`, autograd differentiates `forward` run again, with zeros for inputs that were not saved. Without a
`reference`, `forward` serves.

No pass changes its arguments. A result may be a view of an input, and a gradient a view of `upstream`. Tiles may be
uneven and have any strides. A pass that communicates is a generator of `spmd_runtime.messages`, which run along the
strategy's stat or dispatch axes. Only such a pass sees an empty result or an empty share of a summed factor. Every
pass of a `random` rule gets `Draws` as its first argument.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from planner.errors import RunError
from planner.rules import OUTPUT
from spmd_runtime.kernels.site import Site
from spmd_runtime.messages import alone

Saved = Sequence[Any]
Gradients = Sequence[Tensor | None]
Pass = Callable[..., Any]


class Passes(NamedTuple):
    forward: Pass
    backward: Pass | None = None
    reference: Pass | None = None
    fresh: bool = False
    """The result and each gradient are newly allocated, so their last reader may overwrite them."""


Builder = TypeVar("Builder", bound=Callable[..., Passes])
KERNELS: dict[str, Callable[..., Passes]] = {}


def kernel(*ops: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        KERNELS.update(dict.fromkeys(ops, builder))
        return builder

    return register


def _build(site: Site) -> Passes:
    if site.rule.op not in KERNELS:
        raise RunError(f"The op {site.rule.op!r} has a rule but no kernel. Import the module that registers it.")
    return KERNELS[site.rule.op](site, **site.rule.attrs)


def passes_for(site: Site) -> Passes:
    """A device's passes, with a backward. They are generators if and only if the site communicates."""
    if site.is_idle and not site.communicates:
        return _idle(site)
    passes = _build(site)
    if site.communicates:
        return passes
    forward = _on_one_device(passes.forward)
    backward = _on_one_device(passes.backward) if passes.backward else by_autograd(site, _without_tape(site, forward))
    return passes._replace(forward=forward, backward=backward)


def reference_for(site: Site) -> Pass:
    passes = _build(site)
    return passes.reference or _without_tape(site, _on_one_device(passes.forward))


def _on_one_device(run: Pass) -> Pass:
    return (lambda *arguments: alone(run(*arguments))) if inspect.isgeneratorfunction(run) else run


def _without_tape(site: Site, forward: Pass) -> Pass:
    return (lambda *arguments: forward(*arguments)[0]) if site.rule.kept else forward


def _idle(site: Site) -> Passes:
    def forward(*_: Any) -> Any:
        return (site.zeros(OUTPUT), None) if site.rule.kept else site.zeros(OUTPUT)

    def backward(*_: Any) -> Gradients:
        return [site.zeros(position) if wanted else None for position, wanted in enumerate(site.wanted)]

    return Passes(forward, backward, fresh=True)


def by_autograd(site: Site, forward: Pass) -> Pass:
    """A backward that runs `forward` again, so that nothing is held between the two passes."""

    def operand(position: int, saved: Tensor | None) -> Tensor:
        if saved is None:
            saved = torch.zeros((), dtype=site.dtype(position), device=site.device).expand(site.shape(position))
        return saved.detach().requires_grad_() if site.wanted[position] else saved

    def backward(*arguments: Any) -> Gradients:
        *draws, upstream, saved, _ = arguments
        inputs = [operand(position, tensor) for position, tensor in enumerate(saved[:OUTPUT])]
        varying = [tensor for tensor, wanted in zip(inputs, site.wanted, strict=True) if wanted]
        with torch.enable_grad():
            result = forward(*draws, *inputs)
        if result.requires_grad:
            found = iter(torch.autograd.grad(result, varying, upstream, allow_unused=True, materialize_grads=True))
        else:
            found = map(torch.zeros_like, varying)
        return [next(found) if wanted else None for wanted in site.wanted]

    return backward
