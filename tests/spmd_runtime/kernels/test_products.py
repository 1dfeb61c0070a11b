import pytest
import torch

from spmd_runtime.kernels import products

LAYOUTS = {
    "contiguous": lambda rows, columns: torch.randn(rows, columns),
    "transposed": lambda rows, columns: torch.randn(columns, rows).t(),
    "sliced": lambda rows, columns: torch.randn(rows + 3, 2 * columns)[3:, ::2],
    "offset": lambda rows, columns: torch.randn(rows + 3, columns)[3:],
    "expanded": lambda rows, columns: torch.randn(1, columns).expand(rows, columns),
}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("left", LAYOUTS)
def test_onednn_gives_the_product_for_any_strides(left, right, monkeypatch):
    monkeypatch.setattr(products, "_prefers_onednn", lambda: True)
    torch.manual_seed(0)
    a, b, bias = LAYOUTS[left](601, 515), LAYOUTS[right](515, 67), torch.randn(2 * 67)[::2]
    expected, total = (a.double() @ b.double()).float(), torch.ones(601, 67)
    products.add_product(total, a, b)
    found = [products.product(a, b), products.product(a, b, bias) - bias, total - 1]
    torch.testing.assert_close(found, [expected] * 3, atol=5e-4, rtol=0)
    assert products.takes_onednn(a, b) == (right not in ("sliced", "expanded"))
