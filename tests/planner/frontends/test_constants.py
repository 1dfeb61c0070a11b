import numpy as np
import pytest

from planner.frontends.constants import progression

LOW, HIGH = -(2**63), 2**63 - 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ([5, 3, 1], (0, 5, -2)),
        ([HIGH - 1, HIGH], (0, HIGH - 1, 1)),
        ([0, 1, 1, 3], None),
        ([LOW, HIGH], None),
        ([HIGH - 1, HIGH, LOW], None),
    ],
)
def test_a_progression_never_wraps_around(line, expected):
    assert progression(np.array(line, np.int64)) == expected
