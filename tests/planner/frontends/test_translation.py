"""Each kind of ATen call gives eager PyTorch's value and gradients."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from planner.errors import CaptureError
from tests.planner.frontends.comparing import check, floats, kinds

X, IMAGES = (3, 4, 6), (2, 4, 7, 6)
INDICES = torch.tensor([[2, 0], [1, 1], [0, 3]])
LABELS = torch.tensor([[0, 3, 1, -100, 2, 2], [1, 1, 0, 3, -100, 0], [2, 0, 1, 1, 3, 3]])


def call(function, *shapes):
    return pytest.param(function, shapes or (X,), id=f"line{function.__code__.co_firstlineno}")


def assign(x, index, new):
    x = x.clone()
    x[index] = new
    return x


CALLS = [
    call(
        lambda x: (
            2 - x,
            2 / x,
            2**x,
            x.detach() // 0.3,
            x % 0.7,
            torch.add(x, x[0], alpha=3),
            torch.rsub(x, x[1], alpha=2),
        )
    ),
    call(lambda x: (torch.div(x.detach(), 0.3, rounding_mode="trunc") + x, x.square(), x.round(decimals=1), x.sgn())),
    call(
        lambda x: (
            x.clamp(-0.5, 0.5),
            x.clamp(min=x[0, 0] / 2),
            x.clamp_max(0.1),
            torch.max(x, x[:1]),
            x.lerp(x[0], 0.3),
        )
    ),
    call(lambda x: (F.relu6(9 * x), F.hardtanh(x), F.selu(x), F.celu(x), F.softplus(x, 2, 1), F.glu(x), F.softsign(x))),
    call(lambda x, w: (F.prelu(x, w), F.threshold(x, 0.1, 2.0), F.tanhshrink(x), F.logsigmoid(x)), X, (4,)),
    call(lambda x: (x.masked_fill((x > 0) & ~(x > 1) | (x < -1), 2.0), torch.where(x > 0, x, 0.5), (x > 0) + (x > 1))),
    call(lambda x: (x.tril(1), x.triu(), x.isfinite(), (x + math.inf * (x[0] > 9)).nan_to_num(3.0), x.addcmul(x, x))),
    call(lambda x: (x.atan2(x[0]), x.expm1(), x.sinh(), x.abs().log2(), torch.xlogy(x, x.abs()))),
    call(
        lambda x: (
            x * torch.linspace(0, 1, 6, dtype=x.dtype)
            + torch.eye(4, 6)
            + x.new_full((6,), 2)
            + torch.tensor([1, 5, 2, 2, 0, 1])
        )
    ),
    call(
        lambda x: (x.sum(), x.mean((0, 2)), x.amax(1), x.min(), *x.max(1), x.argmin(), (x > 1).any(1), (x > -2).all())
    ),
    call(
        lambda x: (x.var(), x.var(1, unbiased=False), x.std((1, 2), keepdim=True), *torch.var_mean(x, 0), x.var(False))
    ),
    call(
        lambda x: (x.norm(), x.norm(1, 1), F.normalize(x.relu(), dim=0), x.logsumexp(1), F.cosine_similarity(x, x[:1]))
    ),
    call(lambda x: (x.softmax(1), x.log_softmax(0), x.cumsum(1), x.cumprod(2), x.prod(1), *x.sort(1), x.argsort(-1))),
    call(lambda x: (*x.topk(2, 1), x.median(1)[0], x.logcumsumexp(0), x.diff(dim=1), x.diagonal(0, 0, 1))),
    call(
        lambda x: (
            x.flatten(1),
            x.unflatten(2, (2, 3)),
            x.movedim(0, 2),
            x.mT,
            x[1],
            x[:, 1::2, -2:],
            x.narrow(1, 1, 2),
        )
    ),
    call(lambda x: (*x.chunk(3, 1), *x.split([1, 5], 2), *x.unbind(), torch.stack([x, -x], -1), *x.tensor_split(4, 2))),
    call(lambda x: (x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1), x.roll((1, -2), (1, 2)), x.roll(5), x.flip(0, 2))),
    call(
        lambda x: (x.unfold(2, 3, 1), x.unfold(1, 2, 2), F.pad(x, (1, -2, 0, 1), value=3), F.pad(x, (2, 1), "reflect"))
    ),
    call(lambda x: (F.pad(x, (2, 1), "circular"), F.pad(x, (1, 2), "replicate"), F.pad(x, (2, 2))[..., 3:9])),
    call(lambda x: (x[:, INDICES], x[INDICES[:, 0], :, INDICES[:, 1]], x[torch.arange(3), x[..., 0].argmax(1)])),
    call(lambda x: (x[torch.arange(3)[:, None], x[..., 0].topk(2).indices - 4], x[:, [0, -1], [1, 2]], x[..., [4]])),
    call(
        lambda x: (
            x[:, torch.tensor([True, False, True, True])],
            x.index_select(1, INDICES[2]),
            x[0].gather(1, INDICES),
        )
    ),
    call(lambda x: (x[:, torch.arange(4), torch.arange(4)], x[torch.arange(3), torch.arange(3)], x[:, :1][:, [0]])),
    call(lambda x: (assign(x, x > 0, 1.0), assign(x, (slice(None), slice(0, 4, 2)), x[:, :2] * 2), assign(x, 1, 5))),
    call(lambda x: (assign(x, [0, 2], x[1]), assign(x, ([2, 0], [1, 3]), x[0, :2]), assign(x, x[..., 0] > 0, x[0, 0]))),
    call(
        lambda x: (
            x[0].scatter(1, INDICES, x[1, :3, :2]),
            x.index_add(1, INDICES[1], x[:, :2]),
            x[..., 0] * F.one_hot(INDICES[:, 0], 4),
        )
    ),
    call(lambda x: torch.zeros_like(x).scatter_add_(1, x.argsort(1), x) + x.masked_scatter(x > 0, 2 * x)),
    call(lambda x: (x.as_strided((3, 3, 2, 6), (24, 6, 6, 1)), x.mT.as_strided((2, 3), (3, 1)))),
    call(lambda x: (torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x[0])), torch.fft.fft2(x).abs())),
    call(lambda x: (x[:, *torch.triu_indices(4, 4, 1)], x.repeat_interleave(torch.tensor([1, 2, 0, 3]), 1))),
    call(lambda x: (F.embedding_bag(INDICES, x[0]), F.embedding_bag(INDICES.flatten(), x[0], torch.tensor([0, 1, 4])))),
    call(lambda x: (x[0].clone().fill_diagonal_(2), (y := x * 2).diagonal(0, 1, 2).mul_(3), y)),
    call(lambda x, w: F.bilinear(x, x, w), X, (2, 6, 6)),
    call(lambda x: x.as_strided((3, 7, 6), (24, 3, 1))),
    call(lambda x: F.embedding(INDICES, x[0], padding_idx=1)),
    call(
        lambda x, w, b: (F.linear(x, w, b), torch.addmm(b, x[0], w.T, alpha=2), x @ w[0], w[0] @ x.mT, b.outer(b)),
        X,
        (5, 6),
        (5,),
    ),
    call(
        lambda x, w: (
            torch.einsum("bsh,nhd->bnsd", x, w),
            torch.einsum("...s,btu", x, w),
            torch.einsum("bsh,bth->bst", x, x),
        ),
        X,
        (2, 6, 5),
    ),
    call(
        lambda x: (
            torch.einsum("abc,abd,ad->dc", x, x, x[:, 0]),
            torch.einsum("ii->i", x[0, :, :4]),
            torch.tensordot(x, x, ([1], [1])),
        )
    ),
    call(
        lambda x: (
            F.scaled_dot_product_attention(x, x, x, x[..., :4]),
            F.scaled_dot_product_attention(x[0], x[1], x[2], is_causal=True),
        )
    ),
    call(lambda x, w: (F.layer_norm(x, (4, 6)), F.layer_norm(x, (6,), None, w), F.rms_norm(x, (6,), w)), X, (6,)),
    call(
        lambda x, w: (
            F.group_norm(x, 2, w, w),
            F.instance_norm(x, weight=w),
            F.batch_norm(x, w.detach(), w.detach() ** 2, w, w),
        ),
        IMAGES,
        (4,),
    ),
    call(
        lambda x, w: (F.conv2d(x, w, w[:, 0, 0, 0], 2, 1, 1, 2), F.conv2d(x[0, :2], w, padding="same", dilation=2)),
        IMAGES,
        (6, 2, 3, 3),
    ),
    call(lambda x, w: (F.conv_transpose1d(x, w, None, 2, 1, 1, 2), F.conv1d(x[:, :3], w, stride=2)), X, (4, 3, 3)),
    call(
        lambda x: (
            F.max_pool2d(x, 3, 2, ceil_mode=True),
            F.avg_pool2d(x, 2, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, True),
        ),
        IMAGES,
    ),
    call(
        lambda x: (
            F.adaptive_avg_pool2d(x, (1, 3)),
            F.adaptive_avg_pool2d(x, 4),
            F.adaptive_max_pool2d(x, 2),
            F.unfold(x, 2),
        ),
        IMAGES,
    ),
    call(
        lambda x: [F.interpolate(x, (14, 9), mode=mode) for mode in ("nearest", "bilinear", "bicubic", "area")], IMAGES
    ),
    call(
        lambda x: (
            F.interpolate(x, scale_factor=3),
            F.pixel_unshuffle(F.pixel_shuffle(x, 2) * 2, 2),
            F.max_pool1d(x[0], 2),
        ),
        IMAGES,
    ),
    call(lambda x: (F.grid_sample(x, x[..., :2].tanh(), align_corners=False), torch.linalg.inv(x[:, :, :6])), IMAGES),
    call(
        lambda x: (F.cross_entropy(x, LABELS, label_smoothing=0.1), F.cross_entropy(x, x.softmax(1), reduction="sum"))
    ),
    call(
        lambda x, w: (
            F.cross_entropy(x, LABELS, w.detach().abs()),
            F.nll_loss(x, LABELS),
            F.nll_loss(x.log_softmax(1), LABELS),
        ),
        X,
        (4,),
    ),
    call(
        lambda x, y: (
            F.mse_loss(x, y),
            F.l1_loss(x, y),
            F.smooth_l1_loss(x, y, beta=0.5),
            F.huber_loss(x, y, delta=0.5),
        ),
        X,
        X,
    ),
    call(
        lambda x, y: (
            F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y[0, 0].detach()),
            F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
        ),
        X,
        X,
    ),
    call(
        lambda x, y: (
            F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
            F.triplet_margin_loss(x[0], x[1], y[0]),
        ),
        X,
        X,
    ),
]


@pytest.mark.parametrize(("function", "shapes"), CALLS)
def test_call_matches_eager(function, shapes):
    check(function, *floats(*shapes), tolerance=1e-7)


KINKS = torch.tensor([[0.0, 0, 0, 0], [2, 2, 2, 2], [0, 6, -1, 6]], dtype=torch.float64)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.std(1),
        lambda x: torch.std_mean(x, 1),
        lambda x: [torch.linalg.vector_norm(x, order, 1) for order in (-2, 0.5, 1.5, 2)],
        lambda x: F.relu6(x),
        lambda x: x.clamp(x[1], x[1].flip(0)),
        lambda x: F.embedding_bag(torch.tensor([[2, 0], [0, 2]]), x, mode="max"),
        lambda x: torch.view_as_real(torch.polar(x.abs() + x, x + 1)),
        lambda x: torch._safe_softmax(x + torch.tensor([[-math.inf], [0], [0]]), 1),
        lambda x: [x[2, 1].softmax(0), x[2, 1].cumsum(-1), x[2, 1].max(0).values, x[2, 1].topk(1).values],
        lambda x: [x.as_strided((2, 3), (2, 1), 5), torch.diagonal_scatter(x, x[2, :3], 1), torch.dist(x, x.flip(0))],
        lambda x: x * torch.linspace(4.3, 0, 4, dtype=torch.int64) * (x > 0).isfinite(),
    ],
    ids=lambda function: f"line{function.__code__.co_firstlineno}",
)
def test_gradients_at_zeros_and_ties_are_pytorchs(function):
    check(function, KINKS.clone().requires_grad_())


def test_a_fused_kernels_statistics_are_not_replaced_by_something_else():
    with pytest.raises(CaptureError, match="flash_attention"):
        check(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, *floats(*[(1, 2, 4, 4)] * 3))


def test_an_offset_into_the_storage_of_a_slice_is_refused():
    with pytest.raises(CaptureError, match="as_strided"):
        check(lambda x: x[1:].as_strided((2,), (1,), 1), *floats(X))


def test_a_write_reaches_every_view_of_its_tensor():
    def function(x):
        base = x * 1
        row, flat, copy = base[1], base.view(-1), base.mT.contiguous()
        base.mT[:, 2:4].mul_(3)
        row += 1
        flat[::5] = 0
        torch.add(x[2].detach(), 1, out=(spare := torch.empty_like(x[2].detach())))
        return base, row, flat, copy, spare, (x * 2).unsqueeze_(1).transpose_(0, 2)

    check(function, *floats(X))


@pytest.mark.parametrize(
    "function",
    [lambda x, last: x[torch.arange(3), last], lambda x, last: assign(x, (torch.arange(3), last), 2 * x[:, 0])],
)
def test_one_token_per_sample_is_read_or_written_without_indexing_the_batch(function):
    graph = check(function, *floats(X), torch.tensor([3, -1, 0]))
    assert "aten" not in kinds(graph)
    assert not any(op.op == "arange" and op.attrs["length"] == 3 for op in graph.ops)


def random_step(draw, x, other):
    dim = draw.randrange(x.ndim)
    factors = [factor for size in x.shape for factor in ([2, size // 2] if size % 2 == 0 else [size])]
    cut = draw.randrange(len(factors) + 1)
    steps = [
        lambda: x.permute(draw.sample(range(x.ndim), x.ndim)),
        lambda: x.reshape(math.prod(factors[:cut]), *factors[cut:][:4], -1),
        lambda: x.flatten(0, dim),
        lambda: x.flatten(dim),
        lambda: x.unsqueeze(dim),
        lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
        lambda: x.squeeze(dim) if x.ndim > 1 else x,
        lambda: x.narrow(dim, x.shape[dim] // 3, (x.shape[dim] + 1) // 2),
        lambda: torch.cat([x, x.tanh()], dim),
        lambda: F.pad(x, (1, 2)),
        lambda: x * other.flatten()[0] + torch.ones_like(x),
        lambda: x + x.sum(dim, keepdim=True),
        lambda: x.mean(dim, keepdim=True),
        lambda: x.softmax(dim),
        lambda: x.cumsum(dim),
        lambda: x.gather(dim, torch.zeros_like(x, dtype=torch.long)),
        lambda: x.index_select(dim, torch.arange(0, x.shape[dim], 2)),
        lambda: x @ other.flatten()[:2].expand(x.shape[-1], 2),
        lambda: x @ x.mT if x.ndim > 1 else x,
        lambda: torch.where(torch.arange(x.shape[-1]) >= 1, x, 0.5),
        lambda: assign(x, (..., slice(0, 1)), 2.0),
    ]
    return draw.choice(steps)() if x.ndim < 7 and x.numel() < 3000 else x.flatten()[:24]


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_rewrites_keep_random_programs_right(first_seed):
    for seed in range(first_seed, first_seed + 100):

        def program(x, other, seed=seed):
            draw = random.Random(seed)
            for _ in range(9):
                x = random_step(draw, x, other)
            return x

        check(program, *floats([(2, 3, 4), (1, 4, 6), (4, 1, 2, 3)][seed % 3], (3,)), tolerance=1e-7)
