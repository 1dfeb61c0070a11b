"""Local kernels, one module per rule family. `registry` states the contract."""

from spmd_runtime.kernels import (
    attention,
    experts,
    indexing,
    losses,
    matmul,
    norms,
    opaque,
    pointwise,
    reductions,
    routing,
    sources,
    views,
    windows,
)
from spmd_runtime.kernels.registry import KERNELS, Passes, kernel, passes_for
from spmd_runtime.kernels.site import Site

__all__ = [
    "KERNELS",
    "Passes",
    "Site",
    "attention",
    "experts",
    "indexing",
    "kernel",
    "losses",
    "matmul",
    "norms",
    "opaque",
    "passes_for",
    "pointwise",
    "reductions",
    "routing",
    "sources",
    "views",
    "windows",
]
