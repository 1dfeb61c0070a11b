"""Translations of ONNX's operators, by family. Importing a family registers it."""

from planner.frontends.onnx.operators import contractions, indexing, pointwise, reductions, resizing, views, windows
from planner.frontends.onnx.operators.registry import OPERATORS, Node, keywords_of

__all__ = [
    "OPERATORS",
    "Node",
    "contractions",
    "indexing",
    "keywords_of",
    "pointwise",
    "reductions",
    "resizing",
    "views",
    "windows",
]
