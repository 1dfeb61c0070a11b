"""Runs a PyTorch op by name on a device's tiles. Autograd gives its backward."""

from typing import Any

import torch
from torch import Tensor

from planner.errors import InvalidInputError, RunError
from planner.frontends.user_rules import USER_RULES
from planner.rules import OUTPUT
from spmd_runtime.kernels.registry import Passes, kernel
from spmd_runtime.kernels.site import Site
from spmd_runtime.tiles import DTYPES


def _decoded(item: Any, inputs: tuple[Tensor, ...]) -> Any:
    match item:
        case list() | tuple():
            return [_decoded(part, inputs) for part in item]
        case {"tensor": int(position)}:
            return inputs[position]
        case {"complex": pairs}:
            return torch.view_as_complex(_decoded(pairs, inputs).contiguous())
        case {"dtype": str(name)}:
            return DTYPES[name]
        case {"float": str(text)}:
            return float(text)
    return item


@kernel("aten", "custom")
def by_name(
    site: Site, *, name: str, args: Any, kwargs: dict[str, Any] | None, output: int | None, **rule: Any
) -> Passes:
    qualified, overload = name.split(".")
    if site.rule.op == "custom" and qualified not in USER_RULES:
        raise RunError(
            f"The plan uses {qualified}. Import it and call shardwright.register_rule for it in this process."
        )
    namespace, packet = qualified.split("::")
    op = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        raise InvalidInputError(f"{name} is not a pure op that this PyTorch has.")

    def forward(*inputs: Tensor) -> Tensor:
        result = op(*_decoded(args, inputs), **{key: _decoded(item, inputs) for key, item in (kwargs or {}).items()})
        picked: Tensor = result if output is None else result[output]
        return torch.view_as_real(picked.resolve_conj()) if picked.is_complex() else picked

    # A trial without elements shows a wrong rule, or arguments that would fill the memory, before anything runs.
    operands = range(len(site.rule.operands))
    try:
        trial = forward(*(torch.empty(site.shape(at), dtype=site.dtype(at), device="meta") for at in operands))
        found = tuple(trial.shape), trial.dtype
    except Exception as error:
        raise InvalidInputError(f"{name} does not accept its arguments: {error}") from None
    if found != (site.shape(OUTPUT), site.dtype(OUTPUT)):
        raise InvalidInputError(
            f"{name} gives {found[1]} {list(found[0])}, but its rule {rule['notation']!r} expects "
            f"{site.dtype(OUTPUT)} {list(site.shape(OUTPUT))}. Correct the rule."
        )
    # A real kernel may give a scalar where the meta kernel gives a vector of one.
    return Passes(lambda *inputs: forward(*inputs).reshape(found[0]))


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, carrier: Tensor) -> Tensor:
        return value.expand(torch.broadcast_shapes(value.shape, carrier.shape)).clone()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream[0]


@kernel("straight_through")
def straight_through(site: Site) -> Passes:
    return Passes(
        lambda value, carrier: value.expand(site.shape(OUTPUT)).clone(),
        lambda upstream, saved, tape: (None, site.fit(1, upstream)),
        _StraightThrough.apply,
    )
