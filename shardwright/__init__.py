"""Shardwright plans how to shard a model over a cluster, and runs the plan with PyTorch.

Each name is imported on first use, so that importing the package loads neither PyTorch nor the solver.
"""

from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

from planner.errors import (
    CaptureError,
    DoesNotFitError,
    InvalidInputError,
    MissingExtraError,
    RunError,
    SearchError,
    ShardwrightError,
    StrategyError,
    needing_extra,
)

if TYPE_CHECKING:
    from spmd_runtime.simulation import simulate as simulate
    from spmd_runtime.verification import verify as verify

    from cost_models import Cluster as Cluster
    from cost_models import Device as Device
    from planner.frontends.pytorch import capture as capture
    from planner.graph.schema import Graph as Graph
    from planner.loading import load_plan as load_plan
    from planner.plan import Plan as Plan
    from planner.request import ModelSpec as ModelSpec
    from planner.request import Recipe as Recipe
    from planner.request import Request as Request
    from planner.request import Training as Training
    from shardwright.client import Client as Client
    from shardwright.local import plan as plan

# Each name's module, and the extra that it needs.
_HOMES = {
    "Client": ("shardwright.client", None),
    "Cluster": ("cost_models", None),
    "Device": ("cost_models", None),
    "Graph": ("planner.graph.schema", None),
    "ModelSpec": ("planner.request", None),
    "Plan": ("planner.plan", None),
    "Recipe": ("planner.request", None),
    "Request": ("planner.request", None),
    "Training": ("planner.request", None),
    "capture": ("planner.frontends.pytorch", "torch"),
    "load_plan": ("planner.loading", None),
    "plan": ("shardwright.local", None),
    "simulate": ("spmd_runtime.simulation", "torch"),
    "verify": ("spmd_runtime.verification", "torch"),
}

__all__ = [
    "CaptureError",
    "DoesNotFitError",
    "InvalidInputError",
    "MissingExtraError",
    "RunError",
    "SearchError",
    "ShardwrightError",
    "StrategyError",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwright' has no attribute {name!r}")
    module, extra = _HOMES[name]
    with needing_extra(extra) if extra else nullcontext():
        globals()[name] = getattr(import_module(module), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *_HOMES})
