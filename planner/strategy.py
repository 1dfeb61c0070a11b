"""A strategy gives each mesh axis one role in an op. Every layout of the op follows from the roles and the rule."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from planner.layouts.layout import COPY, PARTIAL, SHARED, WHOLE, Cut, Layout
from planner.layouts.mesh import Mesh
from planner.rules import OUTPUT, Rule


class Role(NamedTuple):
    """Split a factor, carry a partial sum through a linear op, or (with neither) repeat the calculation."""

    split: tuple[str, ...] = ()
    """One factor, or a token factor and the experts to which the tokens are dispatched."""
    carry: tuple[int, ...] = ()
    """The inputs that are partial sums."""
    shared: bool = False
    """The repeating devices each get a term of the gradient (R) instead of all of it (I)."""

    @property
    def repeats(self) -> bool:
        return not (self.split or self.carry)

    def state(self, rule: Rule, operand: int) -> int:
        dims = rule.dims[operand]
        for factor in self.split:
            if factor in dims:
                return dims.index(factor)
        if self.split:
            return SHARED if operand != OUTPUT else PARTIAL if self.split[0] in rule.summed else COPY
        if self.carry:
            return PARTIAL if operand == OUTPUT or operand in self.carry else SHARED
        return SHARED if self.shared else COPY


REPEAT, REPEAT_SHARED = Role(), Role(shared=True)


def roles_of(rule: Rule, differentiated: bool) -> list[Role]:
    """Every role that an axis can have in an op."""
    experts, tokens = rule.dispatch or (None, ())
    roles = [Role((factor,)) for factor in rule.splittable if factor != experts]
    if experts is not None and experts in rule.splittable:
        roles += [Role((factor, experts)) for factor in tokens if factor in rule.splittable]
    roles += [REPEAT, REPEAT_SHARED] if differentiated else [REPEAT]
    return roles + [Role(carry=inputs) for inputs in rule.linear if rule.result.dtype != "bool"]


@dataclass(frozen=True, slots=True)
class Strategy:
    mesh: Mesh
    roles: tuple[Role, ...]
    cuts: tuple[tuple[str, Cut], ...] = ()
    """Factors whose axes are not in the mesh's order, or whose tiles are irregular. Only pins lead to these."""
    given: tuple[tuple[int, Layout], ...] = ()
    """Inputs that a pin delivers in a layout that the kernel cannot use as it is."""

    def axes_splitting(self, factors: Iterable[str]) -> tuple[int, ...]:
        wanted = set(factors)
        return tuple(axis for axis, role in enumerate(self.roles) if wanted.intersection(role.split))

    def cut_of(self, factor: str) -> Cut:
        return dict(self.cuts).get(factor) or Cut(self.axes_splitting([factor]))

    @property
    def repeat(self) -> int:
        return self.mesh.count(axis for axis, role in enumerate(self.roles) if role.repeats)

    def with_shared_repeats(self) -> "Strategy":
        return replace(self, roles=tuple(REPEAT_SHARED if role.repeats else role for role in self.roles))


class Placement(NamedTuple):
    """The layouts of an op, each for the inputs and then the result."""

    outer: tuple[Layout, ...]
    """What its neighbours see."""
    inner: tuple[Layout, ...]
    """What its kernel sees, with halos and balanced tiles."""
    stat_axes: tuple[int, ...]
    dispatch_axes: tuple[int, ...]


@lru_cache(maxsize=65_536)
def place(rule: Rule, strategy: Strategy) -> Placement:
    mesh, given = strategy.mesh, dict(strategy.given)
    cuts = {factor: strategy.cut_of(factor) for factor in rule.sizes}
    balanced = {
        factor: replace(cut, mirrored=True)
        for factor, cut in cuts.items()
        if cut.is_plain and is_balanced(rule, factor, mesh.count(cut.axes))
    }
    outer, inner = [], []
    for operand in (*range(len(rule.operands)), OUTPUT):
        shape = rule.type_of(operand).shape
        states = Layout.from_states(mesh, len(shape), [role.state(rule, operand) for role in strategy.roles])
        seen, read = [], []
        for dim, factor in enumerate(rule.dims[operand]):
            cut = cuts[factor] if factor else WHOLE
            window = rule.windows.get((operand, dim))
            if factor and window:
                count = mesh.count(cut.axes)
                spans = (cut.spans(rule.sizes[factor], count, tile)[0] for tile in range(count))
                seen.append(Cut(cut.axes))
                tiles = (window.span(*span, shape[dim]) for span in spans)
                read.append(Cut.with_tiles(cut.axes, tiles, shape[dim]) if count > 1 else Cut(cut.axes))
            else:
                seen.append(cut)
                read.append(balanced.get(factor or "", cut))
        outer.append(given.get(operand) or replace(states, cuts=tuple(seen)))
        inner.append(replace(states, cuts=tuple(read)))
    dispatch = cuts[rule.dispatch[0]].axes if rule.dispatch else ()
    return Placement(tuple(outer), tuple(inner), strategy.axes_splitting(rule.stat), dispatch)


def is_balanced(rule: Rule, factor: str, count: int) -> bool:
    """Whether causal attention gives each device an early and a late chunk of the queries, and so equal work."""
    scores = rule.scores
    return bool(
        scores and scores.causal and factor == scores.queries and count > 1 and rule.sizes[factor] % (2 * count) == 0
    )


def following(rule: Rule, operand: int, layout: Layout) -> Strategy | None:
    """The strategy that takes an input, or gives the result, in a layout, as far as the op allows."""
    roles = [REPEAT] * len(layout.mesh.shape)
    cuts = []
    for dim, (factor, cut) in enumerate(zip(rule.dims[operand], layout.cuts, strict=True)):
        if factor and cut.axes and factor not in (*rule.whole, *(rule.dispatch or ())[:1]):
            for axis in cut.axes:
                roles[axis] = Role((factor,))
            cuts.append((factor, Cut(cut.axes) if (operand, dim) in rule.windows else cut))
    carry = next((inputs for inputs in rule.linear if operand in (*inputs, OUTPUT)), None)
    for axis in layout.partial if carry and not rule.products else ():
        roles[axis] = Role(carry=carry or ())
    return Strategy(layout.mesh, tuple(roles), tuple(cuts)) if any(role != REPEAT for role in roles) else None
