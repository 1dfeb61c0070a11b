"""Random pins, and the slices that they mean."""

import math

import numpy as np

DEVICE_COUNTS = (2, 4, 6, 8, 12, 24)


def random_mesh(random, devices):
    sizes = []
    while devices > 1 and len(sizes) < 2:
        sizes.append(int(random.choice([each for each in range(2, devices + 1) if devices % each == 0])))
        devices //= sizes[-1]
    return [int(size) for size in random.permutation([*sizes, *[devices] * (devices > 1)])]


def random_shape(random):
    return tuple(int(random.choice([1, 3, 4, 6, 7, 10, 12, 24])) for _ in range(random.integers(1, 4)))


def random_pin(random, shape, devices, partial=False):
    """In any notation, with any order of devices."""
    kind, mesh = (
        random.choice(["hlo", "mapping", "placements", "owner"], p=[0.3, 0.3, 0.3, 0.1]),
        random_mesh(random, devices),
    )
    if kind == "owner":
        return f"{{maximal device={random.integers(devices)}}}"
    states = random.integers(-1 - partial, len(shape), len(mesh)).tolist()
    order = random.permutation(devices).tolist() if random.random() < 0.3 else list(range(devices))
    axes = {
        state: [axis for axis in random.permutation(len(mesh)).tolist() if states[axis] == state]
        for state in range(-2, len(shape))
    }
    if kind == "placements":
        names = [{-1: "Replicate()", -2: "Partial()"}.get(state, f"Shard({state})") for state in states]
        return {"mesh": mesh, "process_ids": order, "placements": names}
    if kind == "mapping":
        mapping = [axes[dim] or -1 for dim in range(len(shape))]
        return {"mesh": mesh, "process_ids": order, "dims_mapping": mapping, "partial_dims": axes[-2]}
    groups = [axes[state] for state in (*range(len(shape)), -2, -1)]
    tiles = [math.prod(mesh[axis] for axis in group) for group in groups]
    ids = np.reshape(order, mesh).transpose([axis for group in groups for axis in group]).ravel().tolist()
    return f"{{devices={tiles}{str(ids)[1:-1]} last_tile_dims={{unreduced, replicated}}}}"


def lower_bound_elements(shape, source, target):
    """The largest part of a target tile that its device does not hold."""

    def lacking(device):
        held, wanted = source.box(shape, device), target.box(shape, device)
        shared = (max(min(b, d) - max(a, c), 0) for (a, b), (c, d) in zip(held, wanted, strict=True))
        return math.prod(stop - start for start, stop in wanted) - math.prod(shared)

    return max(map(lacking, range(source.mesh.size)))
