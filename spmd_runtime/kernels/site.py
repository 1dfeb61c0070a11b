"""Where a kernel runs: its rule, and the part of each operand that this device holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from planner.errors import InvalidInputError
from planner.layouts.layout import Span
from planner.rules import OUTPUT, Rule
from spmd_runtime.tiles import DTYPES, Spans, positions, shape_of


class Options(NamedTuple):
    device: torch.device
    fused_attention: bool = True
    checked: bool = False
    """Indices are checked on the host even if that stalls a GPU, so that a bad one gets a clear error."""


@dataclass(frozen=True)
class Site:
    """Operands are numbered as in the rule, with `OUTPUT` for the result."""

    rule: Rule
    spans: tuple[Spans, ...]
    wanted: tuple[bool, ...]
    """For each input, whether its gradient is needed."""
    options: Options
    stat_devices: int = 1
    """How many devices reduce their statistics together."""
    experts: tuple[Span, ...] = ()
    """For each member of the dispatch group, the experts that it holds."""

    @classmethod
    def whole(cls, rule: Rule, options: Options) -> "Site":
        spans = tuple(tuple(((0, size),) for size in tensor.shape) for tensor in (*rule.operands, rule.result))
        return cls(rule, spans, (False,) * len(rule.operands), options)

    @property
    def device(self) -> torch.device:
        return self.options.device

    @property
    def communicates(self) -> bool:
        return self.stat_devices > 1 or len(self.experts) > 1

    @property
    def is_idle(self) -> bool:
        """The result's tile is empty, or a sum of no terms."""
        return 0 in self.shape(OUTPUT) or any(
            size == 0 and factor in self.rule.summed and self.rule.sizes[factor] > 0
            for operand, factors in enumerate(self.rule.dims[:OUTPUT])
            for factor, size in zip(factors, self.shape(operand), strict=True)
        )

    @cached_property
    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(map(shape_of, self.spans))

    def shape(self, operand: int) -> tuple[int, ...]:
        return self._shapes[operand]

    def dtype(self, operand: int) -> torch.dtype:
        return DTYPES[self.rule.type_of(operand).dtype]

    def span(self, operand: int, dim: int) -> Span:
        """For a dim that is never mirrored: one with a window, or of a summed or stat factor."""
        (span,) = self.spans[operand][dim]
        return span

    def positions(self, operand: int, dim: int) -> Tensor:
        """The global index of each local element along a dim."""
        return positions(self.spans[operand][dim], self.device)

    def zeros(self, operand: int) -> Tensor:
        return torch.zeros(self.shape(operand), dtype=self.dtype(operand), device=self.device)

    def fit(self, operand: int, gradient: Tensor) -> Tensor:
        """Sums a gradient over the dims along which its operand was broadcast, and gives it the operand's dtype."""
        return gradient.sum_to_size(self.shape(operand)).to(self.dtype(operand))

    def check_indices(self, indices: Tensor, size: int, what: str) -> None:
        """A split table gives zeros for the indices that it lacks, which would hide one that no device has."""
        if not indices.numel():
            return
        lowest, highest = torch.aminmax(indices)
        if indices.is_cuda and not self.options.checked:
            torch._assert_async((lowest >= 0) & (highest < size), f"{what} is out of range")
        elif int(lowest) < 0 or int(highest) >= size:
            found = int(lowest if lowest < 0 else highest)
            raise InvalidInputError(f"{what} is {found}, but must be from 0 to {size - 1}. Check the input data.")


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which statistics are computed."""
    return torch.promote_types(dtype, torch.float32)
