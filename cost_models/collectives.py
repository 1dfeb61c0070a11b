"""Seconds that a collective takes: a latency plus a time per byte, both set by the group and the topology.

All other devices are taken to run the same collective in sibling groups at the same time, so a group has only its own
members' network cards.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from cost_models.cluster import Cluster
from cost_models.device import Device
from cost_models.kernels import Seconds, Sizes

COLLECTIVE_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "exchange", "halo", "send_recv")

# Messages to several peers are posted together, so each further peer costs only a part of a hop.
_HOPS_PER_FURTHER_PEER = 0.25
# NCCL lets the switch do the sums only in groups that are large enough to gain from it.
_LARGEST_GROUP_WITHOUT_SWITCH_REDUCTION = 4


class Group(NamedTuple):
    """The members of a collective, and how many of them share one node."""

    size: int
    in_node: int


def collective_s(cluster: Cluster, kind: str, group: Group, recv_bytes: Sizes) -> Seconds:
    """`recv_bytes` is the most that a member receives: 2(g-1)B/g in an all-reduce of B bytes among g, and so on."""
    latency_s, seconds_per_byte = collective_terms(cluster, kind, group)
    return latency_s + recv_bytes * seconds_per_byte


@lru_cache(maxsize=16384)
def collective_terms(cluster: Cluster, kind: str, group: Group) -> tuple[float, float]:
    """The latency in seconds, and the seconds per byte received."""
    return device_collective_terms(cluster.spec, kind, group)


def device_collective_terms(device: Device, kind: str, group: Group) -> tuple[float, float]:
    """`collective_terms` without its cache, for fitting, which tries many devices once each."""
    if kind not in COLLECTIVE_KINDS:
        raise ValueError(f"Unknown collective {kind!r}. The kinds are {', '.join(COLLECTIVE_KINDS)}.")
    size = int(group.size)
    if size <= 1:
        return 0.0, 0.0
    in_node = min(max(int(group.in_node), 1), size)
    # Transfers inside and between nodes are pipelined, so the slower of the two sets the pace.
    seconds_per_byte = max(_intra_node_rate(device, kind, size, in_node), _inter_node_rate(device, kind, size, in_node))
    return _latency_us(device, kind, size, in_node) * 1e-6, seconds_per_byte


def recv_bytes_of(kind: str, size: int, buffer_bytes: float) -> float:
    """What a member receives, given the size that nccl-tests states: the largest buffer on one device."""
    if kind in ("exchange", "halo", "send_recv"):
        return buffer_bytes
    return (2 if kind == "all_reduce" else 1) * buffer_bytes * (size - 1) / size


def _latency_us(device: Device, kind: str, size: int, in_node: int) -> float:
    nodes = math.ceil(size / in_node)
    tree_depth = math.ceil(math.log2(nodes))
    if kind == "all_reduce":
        # A ring inside each node and a tree between nodes, there and back.
        local_hops, network_hops = 2.0 * (in_node - 1), 2 * tree_depth
    elif kind in ("all_gather", "reduce_scatter"):
        # A tree bounds the wait for the network, but each further node's shard is still a message to handle.
        local_hops, network_hops = (in_node - 1) + max(nodes - 2, 0), tree_depth
    else:
        further_peers = size - 2 if kind in ("all_to_all", "exchange") else 0
        network_hops = min(tree_depth, 1)
        local_hops = 1 - network_hops + _HOPS_PER_FURTHER_PEER * further_peers
    return (
        device.collective_latency_us + local_hops * device.intra_node_hop_us + network_hops * device.inter_node_hop_us
    )


def _intra_node_rate(device: Device, kind: str, size: int, in_node: int) -> float:
    if in_node == 1:
        return 0.0
    rate = 1 / (device.intra_node_gb_per_s * 1e9 * device.intra_node_efficiency)
    if device.topology == "pairwise":
        peers = min(in_node - 1, {"send_recv": 1, "halo": 2}.get(kind, in_node))
        rate *= max(device.pairwise_links / peers, 1)
    if kind in ("send_recv", "halo"):
        return rate
    shards_received = (size - 1) * (2 if kind == "all_reduce" else 1)
    rate *= 1 + device.own_shard_cost / shards_received
    if kind in ("all_reduce", "reduce_scatter"):
        rate *= 1 + device.host_reduction_cost
    if kind == "all_reduce" and in_node > _LARGEST_GROUP_WITHOUT_SWITCH_REDUCTION:
        rate /= device.switch_reduction_gain
    if kind in ("all_to_all", "exchange"):
        # A ring crosses the root of a PCIe tree once each way; here every pair on opposite sides does.
        shards_on_busiest_link = in_node**2 // 4 if device.topology == "bus" else in_node - 1
        rate *= shards_on_busiest_link / (size - 1)
    return rate


def _inter_node_rate(device: Device, kind: str, size: int, in_node: int) -> float:
    if in_node == size:
        return 0.0
    rate = 1 / (device.inter_node_gb_per_s * 1e9 * device.inter_node_efficiency)
    remote_share = (size - in_node) / (size - 1)
    if kind == "all_reduce":
        # Each node sums first, and each of its members then sends only its own part across.
        return rate * remote_share / in_node
    if kind in ("all_gather", "reduce_scatter"):
        # One ring for each member's card; every shard passes through every node.
        return rate / in_node
    if kind == "all_to_all":
        return rate * remote_share
    # The worst-placed member may get all its bytes from another node.
    return rate
