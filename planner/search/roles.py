"""Which roles an op may give an axis. A recipe such as Megatron's is only a narrower choice of roles."""

import math
from typing import Literal, NamedTuple

from planner.graph.analysis import Analysis
from planner.rules import Rule
from planner.strategy import Role, roles_of

AxisKind = Literal["free", "data", "expert", "context", "tensor"]
MAX_OPTIONS = 512


class Traits(NamedTuple):
    """Where an op has the graph's batch, sequence and hidden dims."""

    batch: frozenset[str]
    seq: frozenset[str]
    hidden: frozenset[str]
    is_differentiated: bool
    is_table: bool


def traits_of(analysis: Analysis, name: str) -> Traits:
    dims, node = analysis.batching.dims, analysis.graph.nodes[name]
    batch, seq, hidden = (frozenset(dim.factors(node)) for dim in (dims.batch, dims.seq, dims.hidden))
    return Traits(batch, seq, hidden, any(analysis.wanted[name]), name in analysis.tables)


def allowed_roles(rule: Rule, traits: Traits, kind: AxisKind, sequence_parallel: bool | None) -> tuple[Role, ...]:
    """Splitting the batch comes first, and so wins ties."""
    roles = roles_of(rule, traits.is_differentiated)
    unsplit = [role for role in roles if role.repeats or (role.carry and not rule.products and _carries(rule, role))]
    splits = [role for role in roles if role.split]
    by_batch = [role for role in splits if role.split[0] in traits.batch]
    if kind in ("data", "expert"):
        dispatching = [role for role in by_batch if len(role.split) == 2 and kind == "expert"]
        return tuple(dispatching or [role for role in by_batch if len(role.split) == 1] or unsplit)
    if traits.is_table:
        # Every reader can slice a copy for free, so the blocks need not agree on a layout for it.
        return (*(by_batch if kind == "free" else ()), *(role for role in unsplit if role.repeats))
    if kind == "free":
        return (*by_batch, *(role for role in splits if role not in by_batch), *unsplit)
    splits = [role for role in splits if len(role.split) == 1 and role not in by_batch]
    by_seq = [role for role in splits if role.split[0] in traits.seq]
    others = [role for role in splits if role not in by_seq and role.split[0] not in traits.hidden]
    if kind == "context":
        # Attention either gathers the keys, or trades the sequence for heads.
        return tuple(by_seq + (others if rule.scores else []) or unsplit)
    if rule.family == "window":
        others = [role for role in others if role.split[0] in ("I", "O", "C", "group")]
    if rule.products or rule.scores or (rule.op == "embedding" and traits.is_differentiated and traits.batch):
        return tuple(others or unsplit)
    if sequence_parallel and by_seq and traits.hidden & rule.stat:
        return tuple(by_seq)
    return (*others, *(by_seq if sequence_parallel is not False and traits.hidden else ()), *unsplit)


def within_limit(rule: Rule, traits: Traits, allowed: list[tuple[Role, ...]]) -> tuple[tuple[Role, ...], ...]:
    """An op with many dims on many axes does without splitting its smallest ones, as tables grow with the square."""

    def worth(role: Role) -> tuple[bool, float]:
        return not role.split or role.split[0] in traits.batch, rule.sizes[role.split[0]] if role.split else math.inf

    while math.prod(map(len, allowed)) > MAX_OPTIONS:
        axis = max(range(len(allowed)), key=lambda each: len(allowed[each]))
        least = min(reversed(allowed[axis]), key=worth)
        allowed[axis] = tuple(role for role in allowed[axis] if role != least)
    return tuple(allowed)


def _carries(rule: Rule, role: Role) -> bool:
    """Carrying one factor of a product of two tensors hardly ever pays, and would double the options."""
    return rule.op != "mul" or len(rule.operands) == 1 or not rule.operands[1 - role.carry[0]].shape
