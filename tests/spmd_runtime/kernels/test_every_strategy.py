import pytest

from planner.rules import RULES
from spmd_runtime.kernels import KERNELS, attention, losses
from tests.spmd_runtime.op_cases import CASES
from tests.spmd_runtime.strategies import check_every_strategy

FROM_FRONT_ENDS = {"aten", "custom", "straight_through"}


def cases_of(op):
    return [case for case in CASES if case.op == op]


def test_every_rule_has_a_kernel_and_a_case():
    assert set(RULES) == set(KERNELS)
    assert set(RULES) - {case.op for case in CASES} <= FROM_FRONT_ENDS


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_sharded_equals_unsharded(case):
    check_every_strategy(case)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_bfloat16_keeps_the_rules_dtypes(case):
    check_every_strategy(case, (2,), "bfloat16", tolerance=0.04)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("case", cases_of("attention"), ids=repr)
def test_attention_in_several_blocks(case, fused, monkeypatch):
    monkeypatch.setattr(attention, "MASKED_BLOCK_ROWS", 5)
    check_every_strategy(case, (2,), fused=fused)


@pytest.mark.parametrize("case", cases_of("cross_entropy"), ids=repr)
def test_cross_entropy_in_several_blocks(case, monkeypatch):
    monkeypatch.setattr(losses, "CPU_BLOCK_ELEMENTS", 7)
    check_every_strategy(case, (2,))
