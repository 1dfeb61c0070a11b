"""Shardwright plans how to shard a model over a cluster, and runs the plan with PyTorch.

Each name is imported on first use, so that importing the package loads neither PyTorch nor the solver.
"""

from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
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
    from cost_models import Cluster as Cluster
    from cost_models import Device as Device
    from planner.frontends.onnx import load_onnx as load_onnx
    from planner.frontends.onnx import load_onnx_weights as load_onnx_weights
    from planner.frontends.pytorch import capture as capture
    from planner.frontends.user_rules import register_rule as register_rule
    from planner.graph.schema import Graph as Graph
    from planner.loading import load_plan as load_plan
    from planner.plan import Plan as Plan
    from planner.reports.alternatives import alternatives as alternatives
    from planner.reports.comparison import compare as compare
    from planner.reports.explanation import explain as explain
    from planner.reports.exporting import export as export
    from planner.reports.pages.documents import report as report
    from planner.reports.repricing import reprice as reprice
    from planner.request import ModelSpec as ModelSpec
    from planner.request import Recipe as Recipe
    from planner.request import Request as Request
    from planner.request import Training as Training
    from shardwright.client import Client as Client
    from shardwright.connection import ServiceError as ServiceError
    from shardwright.local import plan as plan
    from shardwright.sweeping import sweep as sweep
    from spmd_runtime.simulation import simulate as simulate
    from spmd_runtime.training.export import export_weights as export_weights
    from spmd_runtime.training.parallelizing import parallelize as parallelize
    from spmd_runtime.training.trainer import Trainer as Trainer
    from spmd_runtime.verification import verify as verify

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
    "ServiceError": ("shardwright.connection", None),
    "Trainer": ("spmd_runtime.training.trainer", "torch"),
    "Training": ("planner.request", None),
    "alternatives": ("planner.reports.alternatives", None),
    "capture": ("planner.frontends.pytorch", "torch"),
    "compare": ("planner.reports.comparison", None),
    "explain": ("planner.reports.explanation", None),
    "export": ("planner.reports.exporting", None),
    "export_weights": ("spmd_runtime.training.export", "torch"),
    "load_onnx": ("planner.frontends.onnx", "onnx"),
    "load_onnx_weights": ("planner.frontends.onnx", "onnx"),
    "load_plan": ("planner.loading", None),
    "parallelize": ("spmd_runtime.training.parallelizing", "torch"),
    "plan": ("shardwright.local", None),
    "report": ("planner.reports.pages.documents", None),
    "reprice": ("planner.reports.repricing", None),
    "register_rule": ("planner.frontends.user_rules", None),
    "simulate": ("spmd_runtime.simulation", "torch"),
    "sweep": ("shardwright.sweeping", None),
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
    """Only what can be imported, since `help` reads every name. These extras bear the name of their module."""
    return sorted({*__all__, *(name for name, (_, extra) in _HOMES.items() if not extra or find_spec(extra))})
