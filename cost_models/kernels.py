"""Seconds that one kernel takes within a training step.

Sizes are numbers or arrays that broadcast. Every formula is a norm or a maximum of terms that are affine or concave in
each size. So a time never falls as a size grows, and two halves never cost less than the whole: the search cannot gain
by cutting work finer. That is why tile and wave effects appear as their averages and not as steps.
"""

from typing import Any

import numpy as np

from cost_models.device import Device

# A number or an ndarray; the result is a number only if all sizes are. Spelling that out would need an overload for
# each mix of arguments.
Sizes = Any
Seconds = Any

_ITEM_BYTES = {
    **dict.fromkeys(["bool", "int8", "uint8"], 1),
    **dict.fromkeys(["bfloat16", "float16", "int16", "uint16"], 2),
    **dict.fromkeys(["float64", "int64", "uint64", "complex64"], 8),
    "complex128": 16,
}
_QUERY_TILE_ROWS = 128
_TENSOR_CORE_ALIGNMENT = 8
# Passes over the scores between the matmuls of unfused attention. Forward, masking and softmax each read and write
# them. Backward, softmax reads two and writes one, and masking reads and writes.
_SCORE_PASSES_FORWARD = (2, 2)
_SCORE_PASSES_BACKWARD = (3, 2)


def item_bytes(dtype: str) -> float:
    """A float, so that products that start with it cannot overflow in integer arrays."""
    return 1.0 if dtype.startswith("float8") else float(_ITEM_BYTES.get(dtype, 4))


def stream_s(device: Device, bytes_moved: Sizes) -> Seconds:
    """A memory-bound kernel; `bytes_moved` counts reads and writes."""
    return _launched_s(device, _memory_s(device, bytes_moved))


def matmul_s(device: Device, dtype: str, batch: Sizes, m: Sizes, n: Sizes, k: Sizes) -> Seconds:
    """`batch` products of [m, k] and [k, n], in one kernel."""
    flops_per_s = device.peak_flops(dtype) * device.matmul_efficiency * device.sustained_share
    outputs = 1.0 * m * n
    arithmetic_s = (2 / flops_per_s) * batch * outputs * (k + device.matmul_ramp_depth)
    bytes_moved = item_bytes(dtype) * batch * (outputs + (1.0 * m + n) * k)
    return _roofline_s(device, arithmetic_s, bytes_moved)


def attention_s(
    device: Device,
    dtype: str,
    batch_heads: Sizes,
    queries: Sizes,
    keys: Sizes,
    head_dim: Sizes,
    visible: Sizes,
    *,
    fused: bool,
    backward: bool,
) -> Seconds:
    """Attention's forward pass or, with `backward`, its backward pass alone.

    `visible` is the share of query-key pairs that are not masked, 0.5 if causal. Only a fused kernel skips the others.
    """
    if not fused:
        return _unfused_attention_s(device, dtype, batch_heads, queries, keys, head_dim, backward)
    flops_per_s = device.peak_flops(dtype) * device.attention_efficiency * device.sustained_share
    rows = 1.0 * batch_heads * queries + device.attention_tail_tiles * _QUERY_TILE_ROWS
    computed_keys = np.minimum(keys, keys * visible + device.attention_diagonal_keys) + device.attention_ramp_keys
    arithmetic_s = (4 / flops_per_s) * rows * head_dim * computed_keys
    bytes_moved = 2 * item_bytes(dtype) * batch_heads * head_dim * (1.0 * queries + keys)
    forward_s = _roofline_s(device, arithmetic_s, bytes_moved)
    return forward_s * device.attention_backward_ratio if backward else forward_s


def _unfused_attention_s(
    device: Device, dtype: str, batch_heads: Sizes, queries: Sizes, keys: Sizes, head_dim: Sizes, backward: bool
) -> Seconds:
    score_bytes = item_bytes(dtype) * batch_heads * queries * keys
    passes = _SCORE_PASSES_BACKWARD if backward else _SCORE_PASSES_FORWARD
    products_s = matmul_s(device, dtype, batch_heads, queries, keys, head_dim)
    products_s = products_s + matmul_s(device, dtype, batch_heads, queries, head_dim, keys)
    if backward:
        # Two products of the forward shapes give the gradients of scores and queries; these give keys' and values'.
        products_s = products_s + 2 * matmul_s(device, dtype, batch_heads, keys, head_dim, queries)
    if item_bytes(dtype) == 2:
        # Rows that are not aligned keep a batched product off the tensor cores.
        flops = (8.0 if backward else 4.0) * batch_heads * queries * keys * head_dim
        is_misaligned = head_dim % _TENSOR_CORE_ALIGNMENT > 0
        slow_s = flops / (device.peak_flops("float32") * device.matmul_efficiency)
        products_s = products_s + is_misaligned * slow_s
    return products_s + sum(stream_s(device, count * score_bytes) for count in passes)


def _memory_s(device: Device, bytes_moved: Sizes) -> Seconds:
    return bytes_moved / (device.memory_gb_per_s * 1e9 * device.memory_efficiency)


def _roofline_s(device: Device, arithmetic_s: Seconds, bytes_moved: Sizes) -> Seconds:
    """The longer of arithmetic and traffic, with a rounded corner: where they are equal, neither hides wholly."""
    return _launched_s(device, (arithmetic_s**4 + _memory_s(device, bytes_moved) ** 4) ** 0.25)


def _launched_s(device: Device, work_s: Seconds) -> Seconds:
    busy_s = work_s + device.kernel_latency_us * 1e-6
    launch_s = device.launch_us * 1e-6
    return np.maximum(busy_s, launch_s) if isinstance(busy_s, np.ndarray) else max(float(busy_s), launch_s)
