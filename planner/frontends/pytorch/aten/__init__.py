"""Translates ATen calls into graph ops, one module per family. `registry` states the contract."""

from planner.frontends.pytorch.aten import contractions, indexing, pointwise, reductions, sources, views, windows
from planner.frontends.pytorch.aten.registry import TRANSLATORS, Call

__all__ = ["TRANSLATORS", "Call", "contractions", "indexing", "pointwise", "reductions", "sources", "views", "windows"]
