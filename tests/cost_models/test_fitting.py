import itertools

import numpy as np
import pytest

from cost_models import Group, preset
from cost_models.fitting import fit_kernels, fit_links, relative_errors
from cost_models.timings import AttentionTiming, CollectiveTiming, MatmulTiming, StreamTiming, median_timings


def timed_on(device, probes):
    return [probe._replace(measured_s=probe.predicted_s(device)) for probe in probes]


def disturbed(timings):
    """3% of noise, and every seventh timing five times too long."""
    random = np.random.default_rng(0)
    return [
        timing._replace(measured_s=timing.measured_s * random.lognormal(0, 0.03) * (5 if index % 7 == 3 else 1))
        for index, timing in enumerate(timings)
    ]


def collectives(*groups):
    cases = itertools.product(["all_reduce", "all_gather", "send_recv"], groups, range(10, 31, 2))
    return [CollectiveTiming(kind, group, 2**power, 0) for kind, group, power in cases]


def test_kernels_of_a_very_different_device_are_recovered():
    probes = [StreamTiming(2**power, 0) for power in range(10, 31)]
    for dtype, side, depth in itertools.product(["bfloat16", "float32"], [256, 1024, 4096, 8192], [64, 1024, 8192]):
        probes.append(MatmulTiming(dtype, 1, side, side, depth, 0))
    for heads, power, backward in itertools.product([8, 64], range(8, 15), [False, True]):
        probes.append(AttentionTiming("bfloat16", heads, 2**power, 128, backward, 0))
    truth = timed_on(preset("b200"), probes)
    fitted = fit_kernels(preset("l40s"), disturbed(truth), "bfloat16", peak_is_known=False)
    assert np.abs(relative_errors(fitted, truth)).max() < 0.15


@pytest.mark.parametrize("network_gb_per_s", [1, 12.5, 100])
def test_links_inside_and_between_nodes_are_told_apart(network_gb_per_s):
    real = preset("h100").replace(intra_node_gb_per_s=200, inter_node_gb_per_s=network_gb_per_s, inter_node_hop_us=60)
    timings = timed_on(real, collectives(Group(2, 2), Group(8, 8), Group(4, 1), Group(32, 8)))
    fitted = fit_links(preset("h100"), disturbed(timings))
    for constant in ("intra_node_gb_per_s", "inter_node_gb_per_s", "inter_node_hop_us"):
        assert getattr(fitted, constant) == pytest.approx(getattr(real, constant), rel=0.08)


def test_links_that_were_not_timed_are_kept():
    fitted = fit_links(preset("h100"), timed_on(preset("a100-80gb"), collectives(Group(8, 8))))
    assert fitted.inter_node_gb_per_s == 50
    assert fitted.switch_reduction_gain == pytest.approx(1, abs=0.03)


def test_repeats_count_by_their_median():
    timings = [StreamTiming(1, 9.0), StreamTiming(2, 5.0), StreamTiming(1, 1.0), StreamTiming(1, 2.0)]
    assert median_timings(timings) == [StreamTiming(1, 2.0), StreamTiming(2, 5.0)]
