"""Kernels without inputs. Each makes only its own tile."""

import torch
from torch import Tensor

from planner.rules import OUTPUT
from planner.rules.pointwise import Scalar
from spmd_runtime.kernels.draws import Draws
from spmd_runtime.kernels.registry import Passes, kernel
from spmd_runtime.kernels.site import Site
from spmd_runtime.tiles import cut


@kernel("full")
def full(site: Site, *, value: Scalar, **_: object) -> Passes:
    return Passes(lambda: torch.full(site.shape(OUTPUT), value, dtype=site.dtype(OUTPUT), device=site.device))


@kernel("arange")
def arange(site: Site, *, start: float, step: float, **_: object) -> Passes:
    exact = torch.int64 if isinstance(start + step, int) else torch.float64
    tile = (site.positions(OUTPUT, 0).to(exact) * step + start).to(site.dtype(OUTPUT))
    return Passes(lambda: tile)


@kernel("constant")
def constant(site: Site, *, shape: tuple[int, ...], values: tuple[Scalar, ...], **_: object) -> Passes:
    whole = torch.tensor(values, dtype=site.dtype(OUTPUT), device=site.device).reshape(shape)
    tile = cut(whole, site.spans[OUTPUT]).clone()
    return Passes(lambda: tile)


@kernel("random")
def random(site: Site, *, shape: tuple[int, ...], distribution: str, **_: object) -> Passes:
    dtype = site.dtype(OUTPUT)

    def forward(draws: Draws) -> Tensor:
        if distribution == "normal":
            return draws.sample(torch.randn, shape, site.spans[OUTPUT], site.device).to(dtype)
        tile = draws.sample(torch.rand, shape, site.spans[OUTPUT], site.device).to(dtype)
        # Rounding to 16 bits could reach 1.
        return tile.clamp_(max=1 - torch.finfo(dtype).eps / 2) if dtype.is_floating_point else tile

    return Passes(forward)
