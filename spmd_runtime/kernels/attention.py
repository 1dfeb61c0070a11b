"""Attention for any tile of the queries, against all keys.

The queries are handled in blocks, each against only the keys that it can see. Plain causal blocks need no mask. Those
with a mask or a sliding window get one of at most `MASKED_BLOCK_ROWS` rows.
"""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from planner.pricing.kernels import has_fused_attention
from planner.rules import OUTPUT
from spmd_runtime.kernels.draws import Draws
from spmd_runtime.kernels.recording import Recording
from spmd_runtime.kernels.registry import Gradients, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site, widened
from spmd_runtime.kernels.views import reframe
from spmd_runtime.tiles import Spans

MASKED_BLOCK_ROWS = 2048
NO_DRAWS = Draws(0, 0, "", dropout=False)


class Block(NamedTuple):
    rows: slice
    """In the tile of the queries."""
    queries: tuple[int, int]
    keys: tuple[int, int]
    masked: bool
    """It needs a mask tensor."""


class Attention:
    def __init__(self, site: Site, causal: bool, window: int | None, scale: float | None, dropout: float) -> None:
        self.site, self.causal, self.dropout = site, causal, dropout
        self.key_count, self.dtype = site.rule.sizes["k"], site.dtype(OUTPUT)
        self.window = window if window is not None and window < site.rule.sizes["q"] else None
        self.scale = 1 / math.sqrt(max(site.rule.sizes["d"], 1)) if scale is None else scale
        self.has_mask, on_gpu = len(site.wanted) == 4, site.device.type == "cuda"
        has_kernel = has_fused_attention(site.rule, site.wanted, on_host=not on_gpu)
        self.fused = site.options.fused_attention and has_kernel and dropout < 1
        self.blocks = self._blocks(offset_needs_mask=not on_gpu)

        group = site.rule.operands[0].shape[1] // site.rule.operands[1].shape[1]
        heads = site.positions(0, 1).cpu() // group - site.spans[1][1][0][0]
        regular = bool((torch.bincount(heads) * site.shape(1)[1] == len(heads)).all())
        # On a GPU only the 16-bit kernels without a mask share key heads.
        shares = regular and not (on_gpu and (self.dtype.itemsize > 2 or any(block.masked for block in self.blocks)))
        self.key_heads = None if site.shape(1)[1] == len(heads) or shares else heads.to(site.device)

    def _blocks(self, offset_needs_mask: bool) -> list[Block]:
        blocks, row = [], 0
        for start, stop in self.site.spans[0][2]:
            offset = start > 0 and (offset_needs_mask or stop > self.key_count)
            masked = self.has_mask or (self.causal and (self.window is not None or offset))
            step = MASKED_BLOCK_ROWS if masked and self.causal else max(stop - start, 1)
            for first in range(start, stop, step):
                end = min(first + step, stop)
                last_key = min(end, self.key_count) if self.causal else self.key_count
                first_key = max(min(first - self.window + 1, last_key - 1), 0) if self.window else 0
                blocks.append(Block(slice(row, row + end - first), (first, end), (first_key, last_key), masked))
                row += end - first
        return blocks

    def _visible(self, block: Block) -> Tensor:
        queries, keys = (torch.arange(*span, device=self.site.device) for span in (block.queries, block.keys))
        visible = keys <= queries[:, None]
        return visible if self.window is None else visible & (keys > queries[:, None] - self.window)

    def _mask_part(self, block: Block, mask: Tensor) -> Tensor:
        mask = mask[(None,) * (4 - mask.dim())]
        rows, keys = (factor is not None for factor in (None, None, *self.site.rule.dims[3])[-2:])
        return mask[:, :, block.rows if rows else slice(None), slice(*block.keys) if keys else slice(None)]

    def _bias(self, block: Block, mask: Tensor | None) -> Tensor:
        """What is added to the scores."""
        zero = torch.zeros((1, 1, 1, 1), dtype=self.dtype, device=self.site.device)
        bias = zero if mask is None else self._mask_part(block, mask)
        bias = torch.where(bias, zero, -math.inf) if bias.dtype == torch.bool else bias.to(self.dtype)
        if self.causal:
            return torch.where(self._visible(block), bias, -math.inf)
        bias = bias.expand(-1, -1, -1, block.keys[1] - block.keys[0])
        return bias if bias.stride(-1) == 1 else bias.contiguous()

    def _operands(self, block: Block, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Tensor]:
        shared = [tensor[:, :, slice(*block.keys)] for tensor in (key, value)]
        if self.key_heads is not None:
            shared = [tensor.index_select(1, self.key_heads) for tensor in shared]
        dense = [x if x.stride(-1) == 1 else x.contiguous() for x in (query[:, :, block.rows], *shared)]
        return [*dense, self._bias(block, mask)] if block.masked else dense

    def _score_spans(self, block: Block) -> Spans:
        return (*self.site.spans[OUTPUT][:2], (block.queries,), (block.keys,))

    def _is_fused(self, draws: Draws) -> bool:
        return self.fused and not (self.dropout and draws.dropout and draws.exact)

    def _fused(
        self, draws: Draws, block: Block, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        dropout, is_causal = self.dropout if draws.dropout else 0.0, self.causal and bias is None
        if is_causal and block.queries[0] > 0:
            bias, is_causal = _causal_from_the_end(query.shape[2], key.shape[2]), False
        with draws.as_default(self._score_spans(block), query.device) if dropout else nullcontext():
            return scaled_dot_product_attention(
                query, key, value, bias, dropout, is_causal, scale=self.scale, enable_gqa=key.shape[1] != query.shape[1]
            )

    def _probabilities(self, block: Block, query: Tensor, key: Tensor, _: Tensor, bias: Tensor | None = None) -> Tensor:
        scores = (query * self.scale) @ _for_each_head(key, query).mT
        if bias is None:
            return (scores.masked_fill_(~self._visible(block), -math.inf) if self.causal else scores).softmax(-1)
        # As in PyTorch, a query that sees no key gives zeros.
        blind = bias.detach().isneginf().all(-1, keepdim=True)
        scores = scores.add_(bias.masked_fill(blind, 0)).softmax(-1)
        return scores.masked_fill(blind, 0)

    def _dropped(self, draws: Draws, block: Block, scores: Tensor) -> Tensor:
        shape = tuple(self.site.rule.sizes[factor] for factor in "bhqk")
        return draws.drop(scores, self.dropout, shape, self._score_spans(block))

    def _unfused_gradients(
        self, draws: Draws, block: Block, upstream: Tensor, operands: list[Tensor], probabilities: Tensor
    ) -> Gradients:
        query, key, value, *bias = operands

        def by_key_head(gradient: Tensor) -> Tensor:
            return torch.unflatten(gradient, 1, (key.shape[1], -1)).sum(2)

        of_value = by_key_head(self._dropped(draws, block, probabilities).mT @ upstream)
        slope = self._dropped(draws, block, upstream @ _for_each_head(value, query).mT)
        slope = torch.ops.aten._softmax_backward_data.default(slope, probabilities, -1, self.dtype)
        of_query, of_key = slope @ _for_each_head(key, query), by_key_head(slope.mT @ query)
        of_bias = slope.sum_to_size(bias[0].shape) if any(self.site.wanted[3:]) else None
        return of_query.mul_(self.scale), of_key.mul_(self.scale), of_value, of_bias

    def forward(
        self, draws: Draws, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, list[Any]]:
        """Where PyTorch has no fused kernel, the backward computes the scores again, unless the plan keeps them."""
        results, tapes = [], list[Any]()
        for block in self.blocks:
            operands = self._operands(block, query, key, value, mask)
            if not self._is_fused(draws):
                probabilities = self._probabilities(block, *operands)
                results.append(self._dropped(draws, block, probabilities) @ _for_each_head(operands[2], query))
                tapes.append(None if self.site.options.fused_attention else probabilities)
            elif any(self.site.wanted):
                wanted = (*self.site.wanted, False)[: len(operands)]
                tapes.append(Recording(partial(self._fused, draws, block), operands, wanted))
                results.append(tapes[-1].take_result())
            else:
                results.append(self._fused(draws, block, *operands))
        return results[0] if len(results) == 1 else torch.cat(results, 2), tapes

    def backward(self, draws: Draws, upstream: Tensor, saved: Saved, tapes: list[Any]) -> Gradients:
        totals: list[Tensor | None] = [None] * len(self.site.wanted)
        gradients: Gradients
        for block, tape in zip(self.blocks, tapes, strict=True):
            operands = self._operands(block, saved[0], saved[1], saved[2], saved[3] if self.has_mask else None)
            if isinstance(tape, Recording):
                gradients = tape.gradients(upstream[:, :, block.rows], [*operands, saved[OUTPUT][:, :, block.rows]])
            else:
                probabilities = self._probabilities(block, *operands) if tape is None else tape
                gradients = self._unfused_gradients(draws, block, upstream[:, :, block.rows], operands, probabilities)
            for position, (gradient, wanted) in enumerate(zip(gradients, self.site.wanted, strict=False)):
                if wanted and gradient is not None:
                    totals[position] = self._add(totals[position], position, block, gradient)
        return totals

    def _add(self, total: Tensor | None, position: int, block: Block, gradient: Tensor) -> Tensor:
        """Adds the gradient of a block's operand to that of the tile."""
        shape = self.site.shape(position)
        if position in (1, 2) and self.key_heads is not None:
            summed = gradient.new_zeros((shape[0], shape[1], *gradient.shape[2:]), dtype=widened(self.dtype))
            gradient = summed.index_add_(1, self.key_heads, gradient.to(summed.dtype)).to(self.dtype)
        if position == 3:
            total = self.site.zeros(3) if total is None else total
            part = self._mask_part(block, total)
            part += (gradient * self._visible(block) if self.causal else gradient).sum_to_size(part.shape)
            return total
        start = block.rows.start if position == 0 else block.keys[0]
        if total is None:
            return reframe(gradient, {2: (start, shape[2])})
        total.narrow(2, start, gradient.shape[2]).add_(gradient)
        return total

    def reference(self, draws: Draws, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        block = Block(slice(None), (0, query.shape[2]), (0, self.key_count), self.has_mask or self.window is not None)
        bias = self._bias(block, mask) if block.masked else None
        key, value = _for_each_head(key, query), _for_each_head(value, query)
        if self.dropout and draws.dropout:
            return self._dropped(draws, block, self._probabilities(block, query, key, value, bias)) @ value
        is_causal = self.causal and bias is None
        return scaled_dot_product_attention(query, key, value, bias, is_causal=is_causal, scale=self.scale)


def _causal_from_the_end(queries: int, keys: int) -> Tensor:
    """Tells the GPU kernels that the last query sees the last key."""
    # It imports the whole compiler stack, which would slow every rank's start.
    from torch.nn.attention.bias import causal_lower_right

    # Given the sizes, the constructor would allocate an unused [2, queries, keys] tensor on the host.
    marker = causal_lower_right(0, 0)
    marker.seq_len_q, marker.seq_len_kv = queries, keys
    return marker


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    repeats = query.shape[1] // shared.shape[1]
    return shared.repeat_interleave(repeats, 1) if repeats > 1 else shared


@kernel("attention")
def attention(site: Site, *, causal: bool, window: int | None, scale: float | None, dropout: float) -> Passes:
    state = Attention(site, causal, window, scale, dropout)
    if site.rule.random:
        return Passes(state.forward, state.backward, state.reference, fresh=True)
    forward, backward, reference = (partial(run, NO_DRAWS) for run in (state.forward, state.backward, state.reference))
    return Passes(forward, backward, reference, fresh=True)
