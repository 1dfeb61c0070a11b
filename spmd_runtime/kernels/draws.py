"""Random numbers that depend only on where they are used, so that repeats and recomputation draw the same ones."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from spmd_runtime.tiles import Spans, cut, shape_of


def seed_from(*parts: object) -> int:
    """The same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


class Draws(NamedTuple):
    """The random numbers of one op in one micro-batch."""

    seed: int
    step: int
    op: str
    exact: bool = False
    """Every device draws for the whole global batch and keeps its part, so the numbers do not depend on the split."""
    dropout: bool = True
    """False in evaluation."""
    batch_dim: int | None = None
    micro_batch: int = 0
    micro_batches: int = 1

    def sample(self, draw: Callable[..., Tensor], shape: tuple[int, ...], spans: Spans, device: torch.device) -> Tensor:
        """A tile of `torch.rand` or `torch.randn`, in float32. `shape` is global, for one micro-batch."""
        if not self.exact:
            generator = torch.Generator(device).manual_seed(self._tile_seed(spans))
            return draw(shape_of(spans), generator=generator, device=device, dtype=torch.float32)
        generator = torch.Generator().manual_seed(seed_from(self.seed, self.step, self.op))
        full = [size * self.micro_batches if dim == self.batch_dim else size for dim, size in enumerate(shape)]
        whole = draw(full, generator=generator, device="cpu", dtype=torch.float32)
        if self.batch_dim is not None:
            whole = whole.narrow(self.batch_dim, self.micro_batch * shape[self.batch_dim], shape[self.batch_dim])
        return cut(whole, spans).to(device)

    def drop(self, x: Tensor, probability: float, shape: tuple[int, ...], spans: Spans) -> Tensor:
        if not (probability and self.dropout):
            return x
        kept = self.sample(torch.rand, shape, spans, x.device) >= probability
        return (x * kept).mul_(1 / (1 - probability) if probability < 1 else 0)

    @contextmanager
    def as_default(self, spans: Spans, device: torch.device) -> Iterator[None]:
        """Seeds the default generator for a while, for kernels that take no other."""
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[
                torch.cuda.current_device() if device.index is None else device.index
            ]
        state = generator.get_state()
        generator.manual_seed(self._tile_seed(spans))
        try:
            yield
        finally:
            generator.set_state(state)

    def _tile_seed(self, spans: Spans) -> int:
        return seed_from(self.seed, self.step, self.op, 0 if self.batch_dim is None else self.micro_batch, spans)
