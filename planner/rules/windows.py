"""Convolution and pooling in 1 to 3 dimensions. A spatial factor counts output positions; its input dim has a halo.

The kernel always gets `strides`, `dilation` and `padding` spelled out per spatial dim, and both formats.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from planner.rules.contractions import require_one_dtype
from planner.rules.registry import rule
from planner.rules.rule import OUTPUT, Extra, Product, Rule, Window, require
from planner.tensors import TensorType

Positive = Annotated[int, Field(ge=1)]
PerDim = Positive | tuple[Positive, ...]
Padding = int | tuple[int | tuple[int, int], ...] | Literal["same", "valid", "SAME", "VALID"]
Pairs = tuple[tuple[int, int], ...]


def _spatial_letters(x: TensorType, data_format: str | None) -> tuple[str, str]:
    """The data format and its spatial letters."""
    require(3 <= x.rank <= 5, "the input must have a batch dim, a channel dim and 1 to 3 spatial dims.")
    letters = (data_format or "NC" + "DHW"[5 - x.rank :]).upper()
    spatial = letters.replace("N", "", 1).replace("C", "", 1)
    valid = len(letters) == len(set(letters)) == x.rank and len(spatial) == x.rank - 2 and not set(spatial) & set("OI")
    require(valid, f"data_format {letters!r} must have N, C and {x.rank - 2} other letters, as in NCHW.")
    return letters, spatial


def _per_dim(name: str, value: int | Sequence[Any], count: int) -> tuple[Any, ...]:
    require(isinstance(value, int) or len(value) == count, f"{name} needs one entry for each of {count} spatial dims.")
    return (value,) * count if isinstance(value, int) else tuple(value)


def _pairs(padding: Padding, sizes: Sequence[int], extents: Sequence[int], strides: Sequence[int]) -> Pairs:
    if not isinstance(padding, str):
        return tuple((pad, pad) if isinstance(pad, int) else pad for pad in _per_dim("padding", padding, len(sizes)))
    totals = [
        max((-(-size // stride) - 1) * stride + extent - size, 0) if padding.lower() == "same" else 0
        for size, extent, stride in zip(sizes, extents, strides, strict=True)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def _slide(
    x: TensorType,
    letters: str,
    spatial: str,
    extents: Sequence[int],
    strides: Sequence[int],
    padding: Pairs,
    spacing: Sequence[int],
) -> tuple[dict[str, int], dict[tuple[int, int], Window]]:
    """The output sizes and the input's windows, with `spacing - 1` zeros between the input's elements."""
    sizes, windows = {}, {}
    for letter, extent, stride, (before, after), gap in zip(spatial, extents, strides, padding, spacing, strict=True):
        dim = letters.index(letter)
        padded = (x.shape[dim] - 1) * gap + 1 + before + after
        require(padded >= extent > 0, f"the window of {extent} is larger than the padded dim {letter} of {padded}.")
        sizes[letter] = (padded - extent) // stride + 1
        windows[0, dim] = Window(stride, gap - 1 - before, extent - 1 - before, gap)
    return sizes, windows


def _kernel(
    weight: TensorType, kernel_format: str, spatial: str, dilation: Sequence[int]
) -> tuple[dict[str, int], list[int]]:
    """The weight's size by letter, and the extents of its dilated window."""
    valid = sorted(kernel_format) == sorted("OI" + spatial) and weight.rank == len(kernel_format)
    require(
        valid, f"the weight must have the dims O, I and {spatial}, in the order of kernel_format {kernel_format!r}."
    )
    sizes = dict(zip(kernel_format, weight.shape, strict=True))
    return sizes, [(sizes[letter] - 1) * step + 1 for letter, step in zip(spatial, dilation, strict=True)]


@rule("conv")
def conv(
    x: TensorType,
    weight: TensorType,
    *,
    data_format: str | None = None,
    kernel_format: str | None = None,
    strides: PerDim = 1,
    padding: Padding = 0,
    dilation: PerDim = 1,
    input_dilation: PerDim = 1,
    groups: Positive = 1,
) -> Rule:
    """Cross-correlation, as in PyTorch and XLA.

    With groups, a device reads all input channels of the groups that its output features belong to.
    """
    require_one_dtype(x, weight)
    letters, spatial = _spatial_letters(x, data_format)
    kernel_format = (kernel_format or "OI" + spatial).upper()
    given = {"strides": strides, "dilation": dilation, "input_dilation": input_dilation}
    attrs = {name: _per_dim(name, value, len(spatial)) for name, value in given.items()}
    kernel, extents = _kernel(weight, kernel_format, spatial, attrs["dilation"])
    channel = letters.index("C")
    require(
        x.shape[channel] == kernel["I"] * groups and kernel["O"] % groups == 0 and kernel["O"] > 0,
        f"{x.shape[channel]} input channels, {kernel['I']} per group and {kernel['O']} outputs do not make "
        f"{groups} groups.",
    )
    spaced = [
        (x.shape[letters.index(s)] - 1) * gap + 1 for s, gap in zip(spatial, attrs["input_dilation"], strict=True)
    ]
    pairs = _pairs(padding, spaced, extents, attrs["strides"])
    sizes, windows = _slide(x, letters, spatial, extents, attrs["strides"], pairs, attrs["input_dilation"])
    if groups > 1:
        windows[0, channel] = Window(divisor=kernel["O"] // groups, unit=kernel["I"])
    taps = tuple(f"kernel {letter}" for letter in spatial)
    return Rule.of(
        [letters.replace("C", "O" if groups > 1 else "I"), [s if s in "OI" else f"kernel {s}" for s in kernel_format]],
        letters.replace("C", "O"),
        (x, weight),
        "window",
        sizes=sizes,
        windows=windows,
        summed=("I", *taps),
        saves={0: (1,), 1: (0,)},
        products=(Product((), ("N", *spatial), ("O",), ("I", *taps)),),
        attrs={**attrs, "padding": pairs, "data_format": letters, "kernel_format": kernel_format},
    )


@rule("conv_transpose")
def conv_transpose(
    x: TensorType,
    weight: TensorType,
    *,
    data_format: str | None = None,
    kernel_format: str | None = None,
    strides: PerDim = 1,
    padding: int | tuple[int | tuple[int, int], ...] = 0,
    output_padding: int | tuple[int, ...] = 0,
    dilation: PerDim = 1,
    groups: Positive = 1,
) -> Rule:
    """PyTorch's transposed convolution. The weight is IOHW by default, with O counting one group's outputs."""
    require_one_dtype(x, weight)
    letters, spatial = _spatial_letters(x, data_format)
    kernel_format = (kernel_format or "IO" + spatial).upper()
    given = {"strides": strides, "dilation": dilation, "output_padding": output_padding}
    attrs = {name: _per_dim(name, value, len(spatial)) for name, value in given.items()}
    kernel, extents = _kernel(weight, kernel_format, spatial, attrs["dilation"])
    channel = letters.index("C")
    valid = x.shape[channel] == kernel["I"] and kernel["I"] % groups == 0
    require(valid, f"{x.shape[channel]} input channels do not match the weight's {kernel['I']} in {groups} groups.")
    pairs = _pairs(padding, extents, extents, attrs["strides"])
    as_conv = tuple(
        (extent - 1 - before, extent - 1 - after + more)
        for extent, (before, after), more in zip(extents, pairs, attrs["output_padding"], strict=True)
    )
    sizes, windows = _slide(x, letters, spatial, extents, [1] * len(spatial), as_conv, attrs["strides"])
    taps = tuple(f"kernel {letter}" for letter in spatial)
    names = {"I": "I", "O": "O"}
    if groups > 1:
        names["I"], sizes["group"], sizes["I"] = "group", groups, kernel["I"] // groups
        windows[0, channel] = windows[1, kernel_format.index("I")] = Window(unit=sizes["I"])
        windows[OUTPUT, channel] = Window(unit=kernel["O"])
    inputs, outputs = (
        [factor if s == "C" else s for s in letters] for factor in (names["I"], "group" if groups > 1 else "O")
    )
    share = 1.0
    for stride in attrs["strides"]:
        share /= stride
    return Rule.of(
        [inputs, [names.get(s, f"kernel {s}") for s in kernel_format]],
        outputs,
        (x, weight),
        "window",
        sizes=sizes,
        windows=windows,
        summed=["I"],
        whole=(*taps, *("IO" if groups > 1 else "")),
        saves={0: (1,), 1: (0,)},
        products=(Product(("group",) if groups > 1 else (), ("N", *spatial), ("O",), ("I", *taps), share=share),),
        attrs={**attrs, "padding": pairs, "data_format": letters, "kernel_format": kernel_format},
    )


def _pool(
    x: TensorType,
    data_format: str | None,
    kernel_size: PerDim,
    strides: PerDim | None,
    padding: Padding,
    dilation: PerDim | None,
) -> Rule:
    require(x.is_float, "the input must be floating point.")
    letters, spatial = _spatial_letters(x, data_format)
    given = {
        "kernel_size": kernel_size,
        "strides": strides or kernel_size,
        **({"dilation": dilation} if dilation else {}),
    }
    attrs = {name: _per_dim(name, value, len(spatial)) for name, value in given.items()}
    ones = [1] * len(spatial)
    extents = [
        (size - 1) * step + 1 for size, step in zip(attrs["kernel_size"], attrs.get("dilation", ones), strict=True)
    ]
    pairs = _pairs(padding, [x.shape[letters.index(letter)] for letter in spatial], extents, attrs["strides"])
    sizes, windows = _slide(x, letters, spatial, extents, attrs["strides"], pairs, ones)
    return Rule.of(
        [letters],
        letters,
        [x],
        "window",
        sizes=sizes,
        windows=windows,
        saves={0: ()},
        kept=(Extra(tuple(letters), 8),) if dilation else (),
        attrs={**attrs, "padding": pairs, "data_format": letters},
    )


@rule("max_pool")
def max_pool(
    x: TensorType,
    *,
    kernel_size: PerDim,
    strides: PerDim | None = None,
    padding: Padding = 0,
    dilation: PerDim = 1,
    data_format: str | None = None,
) -> Rule:
    return _pool(x, data_format, kernel_size, strides, padding, dilation)


@rule("avg_pool")
def avg_pool(
    x: TensorType,
    *,
    kernel_size: PerDim,
    strides: PerDim | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    data_format: str | None = None,
) -> Rule:
    return _pool(x, data_format, kernel_size, strides, padding, None)


@rule("repeat_elements")
def repeat_elements(x: TensorType, *, repeats: tuple[Positive, ...]) -> Rule:
    """Repeats each element in place along every dim, as nearest-neighbour upsampling does."""
    require(len(repeats) == x.rank, f"repeats needs one entry for each of {x.rank} dims.")
    dims = tuple(f"d{dim}" for dim in range(x.rank))
    sizes = {factor: size * count for factor, size, count in zip(dims, x.shape, repeats, strict=True)}
    windows = {(0, dim): Window(divisor=count) for dim, count in enumerate(repeats) if count > 1}
    return Rule.of([dims], dims, [x], "window", sizes=sizes, windows=windows, saves={0: ()})
