"""Clusters, and the time that kernels and collectives take on them. Numbers in, numbers out, vectorised."""

from cost_models.cluster import MAX_DEVICES, Cluster
from cost_models.collectives import COLLECTIVE_KINDS, Group, collective_s, collective_terms
from cost_models.device import Device, preset
from cost_models.kernels import attention_s, matmul_s, stream_s
from cost_models.preset_files import preset_names

# Part of every plan's id: raise it whenever a formula changes.
VERSION = "1"

__all__ = [
    "COLLECTIVE_KINDS",
    "MAX_DEVICES",
    "VERSION",
    "Cluster",
    "Device",
    "Group",
    "attention_s",
    "collective_s",
    "collective_terms",
    "matmul_s",
    "preset",
    "preset_names",
    "stream_s",
]
