"""Times elementwise kernels, matmuls and attention, as eager PyTorch runs them in training."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import TypeVar

import torch
from torch.nn import functional

from cost_models.timings import AttentionTiming, MatmulTiming, StreamTiming, Timing
from spmd_runtime.calibration.stopwatch import Stopwatch
from spmd_runtime.kernels.products import product

Size = TypeVar("Size")

_CHAIN_LINKS = 4
# One link of the chain: add, GELU and multiply forward, and the gradients of the last two.
_KERNELS_PER_LINK = 5
_TENSORS_MOVED_PER_LINK = 3 + 2 + 3 + 3 + 3
_COLD_TENSORS = 4
_MAX_COPIES = 256
# Long enough for a GPU's power controller to restore the clock.
_REST_S = 0.05


@dataclass(frozen=True)
class KernelProbes:
    """Each probe climbs a ladder of sizes until a kernel takes `longest_s`, so a slow device takes no longer."""

    stopwatch: Stopwatch
    dtype: str
    longest_s: float
    largest_tensor_bytes: int

    def streams(self) -> Iterator[Timing]:
        ladder = [2**power for power in range(10, 31) if 2**power <= self.largest_tensor_bytes]
        return self._climb(ladder, lambda tensor_bytes: [self._stream(tensor_bytes)], self.longest_s / 4)

    def matmuls(self) -> Iterator[Timing]:
        """Squares, a layer's usual proportions, a short contraction, and few rows."""
        for m, n, k in ((1, 1, 1), (2, 2, 0.5), (4, 1, 1), (2, 2, 1 / 16), (1 / 8, 2, 2)):
            yield from self._matmul_ladder(self.dtype, m, n, k, first_side=64)

    def other_dtypes(self) -> Iterator[Timing]:
        for dtype in ("bfloat16", "float16", "float32", "float64"):
            if dtype != self.dtype:
                # Only the rate is fitted, so only the longest kernels count.
                yield from list(self._matmul_ladder(dtype, 1, 1, 1, first_side=32))[-2:]

    def attentions(self) -> Iterator[Timing]:
        many_heads = 64 if self.stopwatch.device.type == "cuda" else 16
        for heads, head_dim in ((many_heads, 128), (many_heads, 64), (many_heads // 4, 128)):
            ladder = [2**power for power in range(6, 15) if self._fits(heads * 2**power * head_dim)]
            yield from self._climb(ladder, partial(self._attention, heads, head_dim), self.longest_s)

    def sustained_share(self, duration_s: float) -> float:
        """How much of a rested device's matmul rate is left after working without a break."""
        operands = self._random(self.dtype, 4096, 4096), self._random(self.dtype, 4096, 4096)
        work = partial(product, *operands)
        rested_s = self._time_s(work)
        repeats = max(1, round(duration_s / 2 / rested_s))
        self.stopwatch.batch_time_s(work, repeats)
        return min(1.0, rested_s / self.stopwatch.slowest(self.stopwatch.batch_time_s(work, repeats)))

    def _climb(
        self, ladder: Iterable[Size], probe: Callable[[Size], list[Timing]], longest_s: float
    ) -> Iterator[Timing]:
        for size in ladder:
            timings = probe(size)
            yield from timings
            if timings[-1].measured_s > longest_s:
                return

    def _stream(self, tensor_bytes: int) -> StreamTiming:
        # Through autograd and with fresh results, because a step pays for both.
        count = tensor_bytes // getattr(torch, self.dtype).itemsize
        start, other = self._random(self.dtype, count).requires_grad_(), self._random(self.dtype, count)

        def chain() -> None:
            value = start
            for _ in range(_CHAIN_LINKS):
                value = functional.gelu(value + other) * other
            torch.autograd.grad(value, start, other)

        bytes_per_kernel = tensor_bytes * _TENSORS_MOVED_PER_LINK / _KERNELS_PER_LINK
        return StreamTiming(bytes_per_kernel, self._time_s(chain) / (_CHAIN_LINKS * _KERNELS_PER_LINK))

    def _matmul_ladder(self, dtype: str, m: float, n: float, k: float, first_side: int) -> Iterator[Timing]:
        sides = [first_side * 2**power for power in range(9)]
        shapes = [(int(m * side), int(n * side), int(k * side)) for side in sides if side <= 8192]
        ladder = [shape for shape in shapes if self._fits(max(shape) * sorted(shape)[1], dtype)]
        # The next rung takes eight times as long.
        return self._climb(ladder, lambda shape: [self._matmul(dtype, *shape)], self.longest_s / 4)

    def _matmul(self, dtype: str, m: int, n: int, k: int) -> MatmulTiming:
        left = self._random(dtype, m, k)
        # A step finds its weights and saved activations in memory, not in a cache, so they come from a ring of copies.
        shapes = ((n, k), (k, n), (k, m))
        copies = _COLD_TENSORS * self.largest_tensor_bytes // (left.itemsize * k * (2 * n + m))
        stacks = [self._random(dtype, *shape).repeat(min(max(copies, 1), _MAX_COPIES), 1, 1) for shape in shapes]
        ring = cycle([(weight.T, plain, saved.T) for weight, plain, saved in zip(*stacks, strict=True)])

        def three_layouts() -> None:
            # A linear layer's forward and its two gradients each read their operands in another order.
            right_transposed, right, left_transposed = next(ring)
            product(left, right_transposed)
            product(left, right)
            product(left_transposed, right)

        return MatmulTiming(dtype, 1, m, n, k, self._time_s(three_layouts) / 3)

    def _attention(self, heads: int, head_dim: int, sequence: int) -> list[Timing]:
        inputs = [self._random(self.dtype, 1, heads, sequence, head_dim).requires_grad_() for _ in range(3)]
        query, key, value = inputs
        forward = partial(functional.scaled_dot_product_attention, query, key, value, is_causal=True)
        result = forward()
        backward = partial(torch.autograd.grad, result, inputs, torch.randn_like(result), retain_graph=True)
        return [
            AttentionTiming(self.dtype, heads, sequence, head_dim, False, self._time_s(forward)),
            AttentionTiming(self.dtype, heads, sequence, head_dim, True, self._time_s(backward)),
        ]

    def _time_s(self, work: Callable[[], object]) -> float:
        if self.stopwatch.device.type == "cuda":
            time.sleep(_REST_S)
        return self.stopwatch.time_s(work)

    def _fits(self, elements: int, dtype: str | None = None) -> bool:
        item_bytes: int = getattr(torch, dtype or self.dtype).itemsize
        return elements * item_bytes <= self.largest_tensor_bytes

    def _random(self, dtype: str, *shape: int) -> torch.Tensor:
        # Not zeros: they draw less power, and a GPU multiplies them faster.
        return torch.randn(shape, dtype=getattr(torch, dtype), device=self.stopwatch.device)
