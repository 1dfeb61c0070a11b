"""What collectives along a mesh's axes cost on a cluster."""

from functools import lru_cache

import numpy as np

from cost_models import Cluster, Group, collective_terms
from cost_models.kernels import Sizes
from planner.layouts.mesh import Mesh


class Links:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.device = cluster.spec
        self._terms: dict[tuple[str, Mesh, tuple[int, ...]], tuple[float, float]] = {}

    def terms(self, kind: str, mesh: Mesh, axes: tuple[int, ...]) -> tuple[float, float]:
        """The latency, and the seconds per byte received."""
        key = (kind, mesh, axes)
        if key not in self._terms:
            group = _group(mesh, tuple(sorted(axes)), self.cluster.devices_per_node)
            self._terms[key] = collective_terms(self.cluster, kind, group)
        return self._terms[key]

    def seconds(self, kind: str, mesh: Mesh, axes: tuple[int, ...], recv_bytes: float) -> float:
        latency_s, per_byte_s = self.terms(kind, mesh, axes)
        return latency_s + recv_bytes * per_byte_s

    def between_stages(self, devices: int) -> tuple[float, float]:
        """The terms of a message to the same device of the next pipeline rank."""
        in_node = 2 if devices < self.cluster.devices_per_node and self.cluster.nodes == 1 else 1
        return collective_terms(self.cluster, "send_recv", Group(2, in_node))

    def tie_seconds(self, devices: int, recv_bytes: Sizes) -> Sizes:
        """An all-reduce among the pipeline ranks that share a weight."""
        latency_s, per_byte_s = self.between_stages(devices)
        return 2 * latency_s + recv_bytes * per_byte_s


@lru_cache(maxsize=64)
def links_of(cluster: Cluster) -> Links:
    return Links(cluster)


@lru_cache(maxsize=16_384)
def _group(mesh: Mesh, axes: tuple[int, ...], devices_per_node: int) -> Group:
    """Judged by the group that spans the most nodes, since the others wait for it."""
    nodes = np.sort(mesh.groups(axes) // devices_per_node, axis=1)
    spanned = 1 + int((nodes[:, 1:] != nodes[:, :-1]).sum(1).max())
    size = nodes.shape[1]
    return Group(size, size // spanned)
