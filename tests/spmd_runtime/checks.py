"""Checks that give the same answer on any communicator: in one process, or on each of several real ranks."""

import math
import random
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist

from cost_models import Cluster
from planner.layouts.exchange import pieces
from planner.layouts.layout import COPY, PARTIAL, Cut, Layout
from planner.layouts.links import Links
from planner.layouts.mesh import Mesh
from planner.layouts.routes import route
from planner.tensors import TensorType
from spmd_runtime.communication import distributed
from spmd_runtime.communication.communicator import converse
from spmd_runtime.communication.distributed import Distributed
from spmd_runtime.communication.moves import Reshard, device_groups, local_move, transfer
from spmd_runtime.execution.wiring import group_by_device
from spmd_runtime.executor import Executor
from spmd_runtime.generation import generate_tensors
from spmd_runtime.reference import evaluate
from spmd_runtime.tiles import port_tile, slices
from spmd_runtime.training.group import local_device
from tests.support import cluster_of


def random_layout(draw, shape, devices):
    first = draw.choice([size for size in range(1, devices + 1) if devices % size == 0])
    order = tuple(draw.sample(range(devices), devices)) if draw.random() < 0.15 else None
    mesh = Mesh((first, devices // first), order)
    layout = Layout.from_states(mesh, len(shape), [draw.choice([COPY, PARTIAL, *range(len(shape))]) for _ in range(2)])
    cuts = list(layout.cuts)
    for dim, (size, count) in enumerate(zip(shape, layout.counts, strict=True)):
        if count > 1 and size % (2 * count) == 0 and draw.random() < 0.2:
            cuts[dim] = Cut(cuts[dim].axes, mirrored=True)
    return Layout(mesh, tuple(cuts), layout.partial)


def with_halo(layout, shape):
    count = layout.counts[0]
    spans = [Cut(layout.cuts[0].axes).spans(shape[0], count, tile)[0] for tile in range(count)]
    tiles = [(max(start - 2, 0), min(stop + 1, shape[0])) for start, stop in spans]
    return Layout(layout.mesh, (Cut.with_tiles(layout.cuts[0].axes, tiles, shape[0]), *layout.cuts[1:]), layout.partial)


def check_moves(communicator, device, count):
    """Every hop of random routes, alone and in a bucket, against `pieces`. Returns how many of each kind ran."""
    draw, devices, kinds = random.Random(0), communicator.world_size, Counter()
    links = Links(Cluster.model_validate(cluster_of(devices)))
    for _ in range(count):
        shape = draw.choice([(24, 12), (7, 5), (1, 9), (12, 2, 12), (5,)])
        source = random_layout(draw, shape, devices)
        ends = [source, with_halo(source, shape) if draw.random() < 0.2 else random_layout(draw, shape, devices)]
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.int16])
        for hop in route(TensorType(shape, "float32"), *draw.sample(ends, 2), links):
            reshards = [Reshard(shape, hop.source, hop.target)] * draw.choice([1, 2])
            if hop.kind in ("all_reduce", "all_gather", "reduce_scatter") and draw.random() < 0.5:
                reshards.insert(0, Reshard((*shape, 3), *(_with_dim(layout) for layout in (hop.source, hop.target))))
            _check_move(communicator, device, hop, reshards, dtype)
            kinds[hop.kind] += 1
    return kinds


def _with_dim(layout):
    return Layout(layout.mesh, (*layout.cuts, Cut()), layout.partial)


def _tile(reshard, number, device, dtype):
    """Small integers, whose sums are exact. Copies are equal."""
    layout = reshard.source
    place = int(layout.mesh.index((*layout.cut_axes, *layout.partial))[device])
    generator = torch.Generator().manual_seed(100 * number + place)
    return torch.randint(9, layout.local_shape(reshard.shape, device), generator=generator).to(dtype)


def _check_move(communicator, device, hop, reshards, dtype):
    ranks = communicator.ranks
    tiles = {rank: [_tile(each, at, rank, dtype).to(device) for at, each in enumerate(reshards)] for rank in ranks}
    if hop.kind == "local":
        found = [
            [local_move(each, rank)(tile) for each, tile in zip(reshards, tiles[rank], strict=True)] for rank in ranks
        ]
    else:
        communicator.connect(device_groups(hop.source.mesh, hop.axes), [], device)
        groups = group_by_device(hop.source.mesh, hop.axes)
        talks = [transfer(hop.kind, reshards, rank, groups[rank])(tiles[rank], False) for rank in ranks]
        found = converse(communicator.collective(ranks, [groups[rank] for rank in ranks]), talks)
    for rank, results in zip(ranks, found, strict=True):
        for number, (reshard, result) in enumerate(zip(reshards, results, strict=True)):
            expected = torch.zeros(reshard.target.local_shape(reshard.shape, rank), dtype=dtype)
            for piece in pieces(*reshard, rank):
                if piece.receiver == rank:
                    expected[slices(piece.target)] += _tile(reshard, number, piece.sender, dtype)[slices(piece.source)]
            assert result.dtype == dtype and torch.equal(result.cpu(), expected), hop
            assert torch.equal(tiles[rank][number].cpu(), _tile(reshard, number, rank, dtype)), "it changed its input"


def check_plan(communicator, device, plan):
    """Two steps and a forward-only run on one executor, each rank's tiles against the reference."""
    program, tensors, is_training = plan.program, generate_tensors(plan.graph), plan.mode == "train"
    executor = Executor(plan, communicator, device, seed=5, exact_random=True)
    state = executor.shard(tensors)
    tolerance = 0.1 if any(value.dtype == "bfloat16" for value in program.values) else 1e-4

    def assert_close(found, expected, whole):
        assert found.shape == expected.shape
        assert not found.numel() or (found.cpu() - expected).abs().max() <= tolerance * whole.abs().max()

    for step, backward in ((0, True), (1, False), (2, True)):
        expected = evaluate(plan.graph, tensors, is_training, seed=5, step=step)
        results = executor.run(state, executor.feed(tensors), step=step, backward=backward)
        for name, output in executor.outputs(results).items():
            assert_close(output, expected[name], expected[name])
        for rank, found in results.items():
            if is_training:
                assert math.isclose(found.loss, expected["loss"], rel_tol=tolerance)
            held = [port for port in program.parameters if executor.holds(port, rank) and backward and is_training]
            assert set(found.gradients) == {port.name for port in held}
            for port in held:
                whole = expected[f"grad.{port.name}"]
                assert_close(found.gradients[port.name], port_tile(program, port, whole, rank), whole)


def on_real_rank(plans, moves, progress):
    """For `run_on_local_ranks`."""
    device, torch.backends.cudnn.allow_tf32 = local_device(), False
    kinds = check_moves(Distributed(), device, moves)
    # Gloo also has the calls that we make on NCCL, so their arguments are tested among several ranks without GPUs.
    with mock.patch.object(distributed, "start_on_gloo", distributed.start_on_nccl):
        check_moves(Distributed(), device, moves // 3)
    for plan in plans:
        check_plan(Distributed(), device, plan)
        if plan.program.pipeline_ranks > 1:
            with mock.patch.object(Distributed, "receives_early", True):
                check_plan(Distributed(), device, plan)
    return kinds, dist.get_backend(), device.type
