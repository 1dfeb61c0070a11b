"""Runs one kernel on all devices of a mesh under a strategy, and compares it with the reference."""

from itertools import product

import torch

from planner.layouts.mesh import Mesh
from planner.program import Kernel
from planner.rules import OUTPUT
from planner.strategy import REPEAT, Strategy, place, roles_of
from spmd_runtime.communication.communicator import converse
from spmd_runtime.communication.in_process import InProcess
from spmd_runtime.execution.steps import sites_of
from spmd_runtime.execution.wiring import group_by_device
from spmd_runtime.kernels import Site, passes_for
from spmd_runtime.kernels.draws import Draws
from spmd_runtime.kernels.registry import reference_for
from spmd_runtime.kernels.site import Options
from spmd_runtime.tiles import cut, positions

DRAWS = Draws(0, 0, "op", exact=True)


def every_strategy(rule, mesh):
    found = [Strategy(Mesh(mesh), roles) for roles in product(roles_of(rule, False), repeat=len(mesh))]
    return [Strategy(Mesh((1,)), (REPEAT,)), *(each for each in found if set(each.roles) != {REPEAT})]


def tiles_of(whole, layout):
    """Every term of a partial sum is an equal share."""
    terms = layout.mesh.count(layout.partial)
    if terms > 1 and not whole.is_floating_point():
        firsts = layout.mesh.index(layout.partial) == 0
        return [cut(whole, layout.spans(whole.shape, device)) * int(first) for device, first in enumerate(firsts)]
    share = whole / terms if terms > 1 else whole
    return [cut(share, layout.spans(whole.shape, device)).clone() for device in range(layout.mesh.size)]


def assert_tiles_make(tiles, layout, expected, tolerance, what):
    """Each line of copies must sum to the whole."""
    copy_index = layout.mesh.index(layout.copy_axes)
    wholes = [torch.zeros(expected.shape, dtype=torch.float64) for _ in range(copy_index.max() + 1)]
    for device, tile in enumerate(tiles):
        spans = layout.spans(expected.shape, device)
        assert (tile.shape, tile.dtype) == (layout.local_shape(expected.shape, device), expected.dtype), what
        index = torch.meshgrid([positions(parts, "cpu") for parts in spans], indexing="ij") if spans else ()
        wholes[copy_index[device]][index] += tile.cpu()
    scale = max(float(expected.double().abs().max()), 1)
    for whole in wholes:
        assert (whole - expected.cpu().double()).abs().max() <= tolerance * scale, what


def check_every_strategy(case, mesh=(2, 3), floats="float64", device="cpu", tolerance=1e-6, fused=True):
    rule, options = case.rule(floats), Options(torch.device(device), fused)
    wanted = tuple(position in rule.saves for position in range(len(rule.operands)))
    inputs, draws = case.tensors(floats, device), [DRAWS] if rule.random else []
    leaves = [tensor.clone().requires_grad_(wants) for tensor, wants in zip(inputs, wanted, strict=True)]
    result = reference_for(Site.whole(rule, options))(*draws, *leaves)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    if result.requires_grad:
        result.backward(upstream)
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    for strategy in every_strategy(rule, mesh):
        with torch.no_grad():
            _check(rule, strategy, options, draws, wanted, inputs, result.detach(), upstream, gradients, tolerance)


def _check(rule, strategy, options, draws, wanted, inputs, result, upstream, gradients, tolerance):
    _, layouts, stat_axes, dispatch_axes = place(rule, strategy)
    count, devices = len(inputs), range(strategy.mesh.size)
    kernel = Kernel(rule.op, dict(rule.attrs), rule.operands, tuple(range(count)), count, stat_axes, dispatch_axes)
    sites = sites_of(kernel, layouts, devices, wanted, options)
    groups, messages = group_by_device(strategy.mesh, stat_axes or dispatch_axes), []
    collective = InProcess(len(devices)).collective(devices, [groups[device] for device in devices])

    def finish(results):
        messages.clear()
        counted = lambda sent, overlap: messages.append(sent) or collective(sent, overlap)  # noqa: E731
        return converse(counted, results) if sites[0].communicates else results

    def assert_declared(phase):
        if stat_axes:
            assert len(messages) == sum(statistic.phase == phase for statistic in rule.statistics)

    passes, operands = list(map(passes_for, sites)), list(map(tiles_of, inputs, layouts))
    found = finish([passes[device].forward(*draws, *(tiles[device] for tiles in operands)) for device in devices])
    outputs, tapes = zip(*found, strict=True) if rule.kept else (found, [None] * len(found))
    assert_tiles_make(outputs, layouts[OUTPUT], result, tolerance, f"the result under {strategy.roles}")
    assert_declared("forward")
    if any(wanted):
        # The backward gets copies, as after recomputation, and nothing that the rule does not list.
        read = {operand % (count + 1) for listed in rule.saves.values() for operand in listed}
        saved = [
            [tiles[device].clone() if at in read else None for at, tiles in enumerate((*operands, outputs))]
            for device in devices
        ]
        upstreams = tiles_of(upstream, layouts[OUTPUT].dual())
        found = finish([passes[at].backward(*draws, upstreams[at], saved[at], tapes[at]) for at in devices])
        assert_declared("backward")
        for position in rule.saves:
            what = f"the gradient of input {position} under {strategy.roles}"
            assert_tiles_make(
                [each[position] for each in found], layouts[position].dual(), gradients[position], tolerance, what
            )
        assert all(map(torch.equal, upstreams, tiles_of(upstream, layouts[OUTPUT].dual()))), "it changed the upstream"
    for tiles, whole, layout in zip(operands, inputs, layouts, strict=False):
        assert all(map(torch.equal, tiles, tiles_of(whole, layout))), "it changed an input"
