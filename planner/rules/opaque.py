"""Ops that PyTorch runs as they are. Their rule travels in their attrs as notation, so a plan stays self-contained.

Notation names each dim, as in `... rows _ -> ... rows`. A dim that is `_`, or that the result lacks and `summed` does
not list, stays whole.
"""

import itertools
from dataclasses import replace
from typing import Annotated

from pydantic import Field, JsonValue

from planner.rules.pointwise import pointwise
from planner.rules.registry import rule
from planner.rules.rule import OUTPUT, Rule, require
from planner.tensors import DType, Shape, TensorType

ELEMENTWISE = frozenset(
    """acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor __and__ __or__ __xor__ __lshift__ __rshift__ celu copysign cosh digamma erfc erfinv exp2 expm1 fmax fmin
    fmod frac gcd hardshrink heaviside hypot i0 lcm lgamma log10 log2 logaddexp logaddexp2 logit nextafter polygamma
    round signbit sinc sinh softshrink special_entr special_erfcx special_log_ndtr special_ndtri special_xlog1py tan
    trunc xlogy binary_cross_entropy special_i0e special_i1 special_i1e
    igamma igammac special_zeta angle ldexp frexp special_airy_ai special_spherical_bessel_j0
    clamp clamp_min clamp_max""".split()  # noqa: SIM905
) | {
    *(f"special_bessel_{kind}{order}" for kind in "jy" for order in "01"),
    *(
        f"special_{kind}{order}"
        for kind in ("modified_bessel_i", "modified_bessel_k", "scaled_modified_bessel_k")
        for order in "01"
    ),
}
ALONG_DIM = frozenset(
    """sort cummax cummin cumprod logcumsumexp prod median nanmedian kthvalue mode scatter scatter_add
    scatter_reduce""".split()  # noqa: SIM905
)
"""Ops that treat the lines along their argument `dim` independently."""
OVER_LAST_DIMS = {
    **dict.fromkeys(("upsample_linear1d", "upsample_nearest1d", "_upsample_nearest_exact1d"), 1),
    **dict.fromkeys(
        ("upsample_bilinear2d", "upsample_bicubic2d", "upsample_nearest2d", "_upsample_nearest_exact2d"), 2
    ),
    **dict.fromkeys(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), 2),
    **dict.fromkeys(("upsample_trilinear3d", "upsample_nearest3d", "_upsample_nearest_exact3d"), 3),
    **{f"{kind}_pad{count}d": count for kind in ("reflection", "replication") for count in (1, 2, 3)},
    **{f"{kind}_pool{count}d": count for kind in ("adaptive_avg", "adaptive_max", "avg") for count in (1, 2, 3)},
    **{f"max_pool{count}d_with_indices": count for count in (1, 2, 3)},
    "im2col": 3,
    "col2im": 2,
    "grid_sampler_2d": 3,
    "grid_sampler_3d": 4,
    **dict.fromkeys(("linalg_inv", "linalg_cholesky", "linalg_det", "linalg_slogdet", "linalg_matrix_exp"), 2),
    **dict.fromkeys(("linalg_solve_triangular", "linalg_eigh", "linalg_svd", "linalg_qr", "cdist"), 2),
    **dict.fromkeys(("cholesky_inverse", "cholesky_solve", "linalg_cholesky_ex", "linalg_inv_ex"), 2),
    **dict.fromkeys(("linalg_eigvalsh", "linalg_svdvals", "linalg_lu", "triangular_solve"), 2),
}
"""Ops that are independent along all but this many last dims."""
FOURIER = frozenset(
    ("stft", *(f"fft_{kind}{dims}" for kind in ("fft", "ifft", "rfft", "irfft") for dims in ("", "2", "n")))
)
_OTHERS = frozenset(
    """index_add index_copy index_fill index_put index_reduce masked_scatter histc searchsorted bucketize isin diagonal
    diag_embed take trace renorm linalg_cross linalg_solve linalg_pinv nansum quantile ctc_loss embedding_bag
    nanquantile multi_margin_loss multilabel_margin_loss pdist put linalg_solve_ex linalg_matrix_rank
    linalg_householder_product""".split()  # noqa: SIM905
)
PURE_ATEN_OPS = ELEMENTWISE | ALONG_DIM | OVER_LAST_DIMS.keys() | FOURIER | _OTHERS
"""All that the op `aten` may name: no state, randomness, files or unchecked memory access."""


def aten_name(name: str) -> str:
    """`sort` for `aten::sort.stable`."""
    return name.removeprefix("aten::").partition(".")[0]


@rule("custom")
def custom(
    *operands: TensorType,
    name: Annotated[str, Field(max_length=300, pattern=r"^\w+::\w+\.\w+$")],
    notation: Annotated[str, Field(max_length=10_000)],
    dtype: DType,
    args: tuple[JsonValue, ...] = (),
    kwargs: dict[str, JsonValue] | None = None,
    output: Annotated[int, Field(ge=0)] | None = None,
    sizes: Shape = (),
    summed: tuple[str, ...] = (),
) -> Rule:
    """A `torch.library` op. It runs only in a process that has itself called `register_rule` for it.

    In `args` and `kwargs`, `{"tensor": i}` is input i, and `{"dtype": name}` and `{"float": text}` are what they say.
    `{"complex": {"tensor": i}}` reads pairs as complex numbers, and a complex result is given as pairs.
    `output` picks one of several results. `sizes` gives the result's dims that no input has.
    """
    require(operands, "it needs an input.")
    fresh = (f"_{number}" for number in itertools.count())
    spaced = notation.replace(",", " , ").replace("->", " -> ").split()
    words = [next(fresh) if word == "_" else word for word in spaced]
    require(words.count("->") == 1, f"the rule {notation!r} needs one '->'.")
    inputs, result = words[: words.index("->")], words[words.index("->") + 1 :]
    new = [word for word in result if word != "..." and word not in inputs]
    require(len(set(result)) == len(result), f"the rule {notation!r} names a dim of the result twice.")
    require(len(new) == len(sizes), f"`sizes` must give the {len(new)} dims of the result that no input has.")
    require(set(summed) <= set(inputs) - set(result), "`summed` must name dims that an input has and the result lacks.")
    found = Rule.parse(
        " ".join(words), operands, "opaque", dtype=dtype, sizes=dict(zip(new, sizes, strict=True)), summed=summed
    )
    diagonal = {factor for dims in found.dims for factor in dims if factor and dims.count(factor) > 1}
    return replace(found, whole=frozenset((found.sizes.keys() - {*found.dims[OUTPUT], *summed}) | {*new, *diagonal}))


@rule("aten")
def aten(
    *operands: TensorType,
    name: Annotated[str, Field(max_length=300, pattern=r"^aten::\w+\.\w+$")],
    notation: Annotated[str, Field(max_length=10_000)],
    dtype: DType,
    args: tuple[JsonValue, ...] = (),
    kwargs: dict[str, JsonValue] | None = None,
    output: Annotated[int, Field(ge=0)] | None = None,
    sizes: Shape = (),
    summed: tuple[str, ...] = (),
) -> Rule:
    """One of `PURE_ATEN_OPS`, with the attrs of `custom`."""
    require(aten_name(name) in PURE_ATEN_OPS, f"{name} is not among the pure ATen ops that a plan may name.")
    return custom(*operands, name=name, notation=notation, dtype=dtype, sizes=sizes, summed=summed)


@rule("straight_through")
def straight_through(value: TensorType, carrier: TensorType) -> Rule:
    """The elements of `value`, whose gradient goes to `carrier`. Custom backward functions are kept this way."""
    require(value.dtype == carrier.dtype, "the value and the carrier must have one dtype.")
    return pointwise(value, carrier, saves={1: ()}, passes=(1, 0))
