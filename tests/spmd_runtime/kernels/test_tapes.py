import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import scaled_dot_product_attention

from spmd_runtime.kernels import Site, passes_for
from spmd_runtime.kernels.attention import _causal_from_the_end
from spmd_runtime.kernels.site import Options
from tests.spmd_runtime.op_cases import CASES
from tests.spmd_runtime.strategies import DRAWS


@pytest.mark.parametrize("case", [case for case in CASES if case.rule().kept], ids=repr)
def test_a_tape_keeps_no_operand_alive(case):
    rule, inputs = case.rule(), case.tensors()
    whole = Site.whole(rule, Options(torch.device("cpu")))
    site = Site(rule, whole.spans, tuple(at in rule.saves and at < 3 for at in range(len(inputs))), whole.options)
    with torch.no_grad():
        result, tape = passes_for(site).forward(*([DRAWS] if rule.random else []), *inputs)
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (*inputs, result)]
    del inputs, result
    assert tape is not None and all(storage.expired() for storage in storages)


def test_the_causal_marker_for_cut_queries_has_no_elements():
    query, key = torch.randn(1, 1, 2, 8), torch.randn(1, 1, 5, 8)
    marker, mask = _causal_from_the_end(2, 5), torch.ones(2, 5, dtype=torch.bool).tril(3)
    assert marker.numel() == 0
    torch.testing.assert_close(*(scaled_dot_product_attention(query, key, key, each) for each in (marker, mask)))
