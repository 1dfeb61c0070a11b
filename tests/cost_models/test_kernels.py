from functools import partial

import numpy as np
import pytest

from cost_models import attention_s, matmul_s, preset, preset_names, stream_s

H100 = preset("h100-sxm")


def attention(device, *sizes, dtype="bfloat16", visible=0.5, fused=True, backward=False):
    return attention_s(device, dtype, *sizes, visible, fused=fused, backward=backward)


KERNELS = {
    "stream": (stream_s, 1),
    "matmul": (lambda device, *sizes: matmul_s(device, "bfloat16", *sizes), 4),
    "fused": (attention, 4),
    "fused backward": (partial(attention, backward=True), 4),
    "unfused": (lambda device, *sizes: attention(device, *sizes, 64, fused=False), 3),
    "unfused backward": (lambda device, *sizes: attention(device, *sizes, 64, fused=False, backward=True), 3),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_more_work_never_costs_less_and_cutting_it_never_gains(kernel):
    time_s, count = KERNELS[kernel]
    random = np.random.default_rng(0)
    for device in map(preset, preset_names()):
        sizes = list((2 ** random.uniform(-1, 16 if count > 1 else 34, (count, 500))).astype(np.int64))
        whole_s = time_s(device, *sizes)
        assert np.all(np.isfinite(whole_s) & (whole_s > 0))
        for index, size in enumerate(sizes):
            part = random.integers(0, size + 1)
            first_s, second_s = (
                time_s(device, *sizes[:index], cut, *sizes[index + 1 :]) for cut in (part, size - part)
            )
            assert np.all(first_s <= whole_s * (1 + 1e-12))
            assert np.all(first_s + second_s >= whole_s)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("size", [0, 3, 2**40])
def test_numbers_and_arrays_agree(kernel, size):
    time_s, count = KERNELS[kernel]
    scalar_s = time_s(H100, *[size] * count)
    assert type(scalar_s) is float
    assert time_s(H100, *[np.full(2, size)] * count) == pytest.approx([scalar_s] * 2)


def test_a_tiny_kernel_costs_its_launch():
    assert stream_s(H100, 64) == matmul_s(H100, "float32", 1, 4, 4, 4) == pytest.approx(H100.launch_us * 1e-6)


@pytest.mark.parametrize(("dtype", "least", "most"), [("bfloat16", 650, 750), ("float32", 40, 55)])
def test_a_large_matmul_reaches_the_sustained_rate_without_tf32(dtype, least, most):
    assert least < 2 * 8192**3 / matmul_s(H100, dtype, 1, 8192, 8192, 8192) / 1e12 < most


def test_a_matrix_vector_product_is_bound_by_memory():
    assert matmul_s(H100, "bfloat16", 1, 1, 16384, 16384) == pytest.approx(stream_s(H100, 2 * 16384**2), rel=0.01)


def test_unfused_attention_is_slower_with_a_misaligned_head():
    assert attention(H100, 64, 2048, 2048, 108, fused=False) > 1.5 * attention(H100, 64, 2048, 2048, 112, fused=False)


def test_cutting_short_queries_is_no_cheaper_than_cutting_the_batch():
    device = preset("h100-sxm")
    by_batch, by_queries = (
        attention_s(device, "float32", *sizes, 128, 64, 1.0, fused=True, backward=False)
        for sizes in ((32, 128), (128, 32))
    )
    assert by_queries >= by_batch


def test_only_fused_attention_skips_masked_pairs():
    long = partial(attention, H100, 64, 32768, 32768, 128)
    assert long() / long(visible=1) == pytest.approx(0.5, abs=0.02)
    assert long(fused=False) == long(fused=False, visible=1) > 4 * long()
    assert 2.5 <= long(backward=True) / long() < 3.5
