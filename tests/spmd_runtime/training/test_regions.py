import itertools
import math
import random

import torch

from spmd_runtime.tiles import slices
from spmd_runtime.training.regions import regions

SHAPES = [(24,), (2, 12), (6, 4), (4, 6), (3, 2, 4), (1, 24, 1), (2, 3, 2, 2), (2, 1, 12)]


def test_regions_cover_a_tile_with_boxes_of_the_other_shape():
    draw = random.Random(0)
    pairs = [*itertools.product(SHAPES, repeat=2), ((), ()), ((1,), ()), ((), (1, 1))]
    for shape, view_shape in pairs * 5:
        whole = torch.arange(math.prod(shape)).view(shape)
        box = tuple(tuple(sorted(draw.sample(range(size + 1), 2))) for size in view_shape)
        expected = whole.view(view_shape)[slices(box)]
        tile = torch.full(expected.shape, -1)
        for region in (found := regions(shape, view_shape, box)):
            region.of(tile).copy_(whole[slices(region.box)])
        assert torch.equal(tile, expected)
        assert sum(math.prod(region.shape) for region in found) == tile.numel()


def test_a_fused_projection_cut_by_heads_is_three_boxes():
    found = regions((12, 5), (3, 4, 5), ((0, 3), (2, 4), (0, 5)))
    assert [region.box for region in found] == [((2, 4), (0, 5)), ((6, 8), (0, 5)), ((10, 12), (0, 5))]
    assert regions((4,), (4,), ((4, 4),)) == []
