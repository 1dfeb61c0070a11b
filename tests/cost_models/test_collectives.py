import numpy as np
import pytest

from cost_models import COLLECTIVE_KINDS, Cluster, Group, collective_s, collective_terms, preset_names

H100 = Cluster.parse("h100-sxm:2048x8")


def gb_per_s(cluster, kind, size, in_node):
    return 1e-9 / collective_terms(cluster, kind, Group(size, in_node))[1]


@pytest.mark.parametrize("kind", COLLECTIVE_KINDS)
def test_time_is_affine_in_bytes_and_nothing_for_one_device(kind):
    sizes = np.array([0, 1e3, 1e9])
    latency_s, seconds_per_byte = collective_terms(H100, kind, Group(16, 8))
    assert list(collective_s(H100, kind, Group(16, 8), sizes)) == list(latency_s + sizes * seconds_per_byte)
    assert list(collective_s(H100, kind, Group(1, 1), sizes)) == [0, 0, 0]


@pytest.mark.parametrize("name", preset_names())
def test_latency_grows_with_the_group(name):
    cluster = Cluster(device=name, nodes=2048, devices_per_node=8)
    for kind in COLLECTIVE_KINDS:
        terms = np.array([collective_terms(cluster, kind, Group(2**n, min(2**n, 8))) for n in range(1, 15)])
        assert np.all(terms > 0)
        assert np.all(np.diff(terms[:, 0]) >= 0)


def test_latency_stays_realistic_on_16384_devices():
    assert 1e-4 < collective_terms(H100, "all_reduce", Group(16384, 8))[0] < 1e-3
    assert 5e-4 < collective_terms(H100, "all_gather", Group(16384, 8))[0] < 5e-3


def test_a_group_has_only_its_own_members_network_cards():
    one_card = gb_per_s(H100, "all_gather", 16, 1)
    assert 40 < one_card < 50
    assert gb_per_s(H100, "all_gather", 16, 4) == pytest.approx(4 * one_card)
    assert gb_per_s(H100, "send_recv", 16, 8) == pytest.approx(one_card)
    assert gb_per_s(H100, "all_to_all", 1024, 8) == pytest.approx(one_card, rel=0.01)


def test_an_all_reduce_on_two_nodes_sends_each_sum_across_once():
    slow = Cluster(device="a100-80gb", nodes=2, devices_per_node=8, inter_node_gb_per_s=6.25)
    assert gb_per_s(slow, "all_reduce", 16, 8) == pytest.approx(15 / 8 * gb_per_s(slow, "all_gather", 16, 8))


def test_a_pair_of_mi300x_has_one_link_of_seven():
    cluster = Cluster.parse("mi300x:8")
    assert 40 < gb_per_s(cluster, "all_reduce", 2, 2) < 50
    assert 300 < gb_per_s(cluster, "all_reduce", 8, 8) < 330
    assert gb_per_s(cluster, "send_recv", 8, 8) < 50


def test_all_to_all_crowds_the_root_of_a_pcie_tree():
    cluster = Cluster.parse("l40s:8")
    assert 2 * gb_per_s(cluster, "all_to_all", 8, 8) < gb_per_s(cluster, "all_gather", 8, 8) < 32


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="all_reduce, all_gather"):
        collective_s(H100, "allreduce", Group(2, 2), 1)
