"""Op rules, one module per family. A rule says how an op can be split; it mentions no mesh and no cost."""

from planner.rules import contractions, indexing, opaque, pointwise, reductions, routing, sources, views, windows
from planner.rules.registry import RULES, rule_for
from planner.rules.rule import OUTPUT, Rule

__all__ = [
    "OUTPUT",
    "RULES",
    "Rule",
    "contractions",
    "indexing",
    "opaque",
    "pointwise",
    "reductions",
    "routing",
    "rule_for",
    "sources",
    "views",
    "windows",
]
