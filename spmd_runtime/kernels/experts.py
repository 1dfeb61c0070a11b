"""The mixture-of-experts block. Tokens travel to their experts in ragged all-to-alls, so none is dropped."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from planner.rules import OUTPUT
from spmd_runtime.kernels.pointwise import UNARY
from spmd_runtime.kernels.registry import Gradients, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site
from spmd_runtime.messages import AllToAll, Talk
from spmd_runtime.tiles import positions


class Routes(NamedTuple):
    """Where the (token, choice) pairs go."""

    order: Tensor
    """The pairs in the order in which they are sent."""
    sent: list[int]
    received: list[int]
    by_expert: Tensor | None
    """Sorts the rows that arrive by expert, if they come from several devices."""
    rows: list[slice]
    """Of each local expert, after that."""

    def there(self, pairs_in_order: Tensor) -> Talk[Tensor]:
        arrived = yield AllToAll(pairs_in_order, self.sent, self.received)
        return arrived if self.by_expert is None else arrived.index_select(0, self.by_expert)

    def back(self, rows: Tensor) -> Talk[Tensor]:
        rows = rows if self.by_expert is None else _unsorted(rows, self.by_expert)
        return _unsorted((yield AllToAll(rows, self.received, self.sent)), self.order)


def _unsorted(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy_(0, order, rows)


def _router(site: Site) -> Callable[[Tensor], Talk[Routes]]:
    experts, local = site.rule.sizes["expert"], site.shape(3)[0]
    spans = site.experts or ((0, experts),)
    held = [stop - start for start, stop in spans]
    place_of_expert = positions(spans, site.device).argsort()

    def route(choices: Tensor) -> Talk[Routes]:
        site.check_indices(choices, experts, "a chosen expert")
        places = place_of_expert[choices.reshape(-1).long()]
        counts = torch.bincount(places, minlength=experts)
        arriving = (yield AllToAll(counts, held, [local] * len(held))).view(len(held), local)
        leaving, table = counts.cpu(), arriving.cpu()
        by_expert = None
        if len(held) > 1:
            owners = torch.arange(local, device=site.device).repeat(len(held))
            by_expert = owners.repeat_interleave(arriving.flatten(), output_size=int(table.sum())).argsort(stable=True)
        rows = [slice(*pair) for pair in pairwise(accumulate(table.sum(0).tolist(), initial=0))]
        sent = [int(part.sum()) for part in leaving.split(held)]
        return Routes(places.argsort(stable=True), sent, table.sum(1).tolist(), by_expert, rows)

    return route


def _grouped(rows: Tensor, weights: Tensor, routes: Routes) -> Tensor:
    """Multiplies each expert's rows by its matrix."""
    result = rows.new_empty((len(rows), weights.shape[2]))
    for weight, part in zip(weights, routes.rows, strict=True):
        torch.mm(rows[part], weight, out=result[part])
    return result


def _weight_gradient(upstream: Tensor, rows: Tensor, routes: Routes) -> Tensor:
    result = rows.new_empty((len(routes.rows), upstream.shape[1], rows.shape[1]))
    for gradient, part in zip(result, routes.rows, strict=True):
        torch.mm(upstream[part].t(), rows[part], out=gradient)
    return result


@kernel("moe")
def mixture_of_experts(site: Site, *, activation: str) -> Passes:
    options = {"approximate": "tanh"} if activation == "gelu_tanh" else {}
    function, derivative = UNARY[activation.removesuffix("_tanh")]
    assert derivative is not None
    activate, route = partial(function, **options), _router(site)
    hidden, k, inner = site.shape(0)[-1], site.shape(1)[-1], site.shape(3)[2]
    pairs_shape, dtype = (*site.shape(1), hidden), site.dtype(OUTPUT)

    def forward(x: Tensor, choices: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor) -> Talk[tuple[Tensor, Saved]]:
        routes = yield from route(choices)
        rows = yield from routes.there(x.flatten(0, -2).index_select(0, routes.order // k))
        projected = _grouped(rows, gate_up.flatten(1, 2).mT, routes)
        results = _grouped(activate(projected[:, :inner]).mul_(projected[:, inner:]), down.mT, routes)
        results = (yield from routes.back(results)).view(pairs_shape)
        return (results * gates.unsqueeze(-1)).sum(-2).to(dtype), (routes, rows, projected, results)

    def backward(upstream: Tensor, saved: Saved, tape: Saved) -> Talk[Gradients]:
        (routes, rows, projected, results), (_, _, gates, gate_up, down, _) = tape, saved
        upstream, (wants_x, _, wants_gates, wants_gate_up, wants_down) = upstream.unsqueeze(-2), site.wanted
        of_gates = (results * upstream).sum(-1).to(gates.dtype) if wants_gates else None
        of_rows = yield from routes.there((upstream * gates.unsqueeze(-1)).to(dtype).flatten(0, -2)[routes.order])
        gate, up = projected[:, :inner], projected[:, inner:]
        active = activate(gate)
        of_down = _weight_gradient(of_rows, active * up, routes) if wants_down else None
        of_rows = _grouped(of_rows, down, routes)
        of_rows = torch.cat((derivative(of_rows * up, gate, **options), active.mul_(of_rows)), 1)
        of_gate_up = _weight_gradient(of_rows, rows, routes).view(site.shape(3)) if wants_gate_up else None
        of_x = None
        if wants_x:
            of_x = (yield from routes.back(_grouped(of_rows, gate_up.flatten(1, 2), routes))).view(pairs_shape).sum(-2)
        return of_x, None, of_gates, of_gate_up, of_down

    def reference(x: Tensor, choices: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        site.check_indices(choices, len(down), "a chosen expert")
        tokens, choices, gates = x.flatten(0, -2), choices.flatten(0, -2), gates.flatten(0, -2)
        result = torch.zeros_like(tokens)
        for expert, ((gate, up), out) in enumerate(zip(gate_up, down, strict=True)):
            token, choice = torch.where(choices == expert)
            rows = (activate(tokens[token] @ gate.T) * (tokens[token] @ up.T)) @ out.T
            result = result.index_add(0, token, (rows * gates[token, choice, None]).to(dtype))
        return result.view(x.shape)

    return Passes(forward, backward, reference, fresh=True)
