import re

import pytest

from cost_models import Cluster, Group, preset
from cost_models.nccl_tests import cluster_from_nccl_tests, read_nccl_tests
from tests.cost_models.nccl_logs import nccl_log

NODE = Cluster(device="h100", devices_per_node=8, intra_node_gb_per_s=300)
NODES = Cluster(device="h100", nodes=4, devices_per_node=8, intra_node_gb_per_s=300, inter_node_gb_per_s=10)


def test_links_are_recovered_from_one_log_of_several_tests():
    log = "".join(nccl_log(cluster, kind) for cluster in (NODE, NODES) for kind in ("all_reduce", "all_to_all"))
    cluster = cluster_from_nccl_tests(preset("h100"), read_nccl_tests(log))
    assert cluster.name == "h100-sxm:4x8"
    assert cluster.spec.intra_node_gb_per_s == pytest.approx(300, rel=0.02)
    assert cluster.spec.inter_node_gb_per_s == pytest.approx(10, rel=0.02)


def test_the_note_says_which_links_were_not_tested():
    cluster = cluster_from_nccl_tests(preset("h100"), read_nccl_tests(nccl_log(NODE)))
    assert "No test ran between nodes" in cluster.spec.note


@pytest.mark.parametrize(
    ("kind", "file_name"),
    [("all_reduce", ""), ("reduce_scatter", ""), ("send_recv", ""), ("all_gather", "AllGather_8.log")],
)
def test_old_versions_are_known_by_their_columns_or_file_name(kind, file_name):
    assert read_nccl_tests(nccl_log(NODES, kind, old=True), file_name) == read_nccl_tests(nccl_log(NODES, kind))


@pytest.mark.parametrize("prefix", ["[1,0]<stdout>:", " 0: ", "    "])
def test_launchers_prefixes_and_crlf(prefix):
    log = nccl_log(NODES)
    assert read_nccl_tests("".join(f"{prefix}{line}\r\n" for line in log.splitlines())) == read_nccl_tests(log)


def test_split_communicators_count_one_group():
    log = re.sub(r"Rank +(\d+) Group  0", lambda rank: f"Rank {rank[1]} Group {int(rank[1]) % 8}", nccl_log(NODES))
    (test,) = read_nccl_tests(log)
    assert (test.timings[0].group, test.nodes, test.devices_per_node) == (Group(4, 1), 4, 8)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("hello", "no nccl-tests results"),
        (nccl_log(NODE, "all_gather", old=True), "Name the file"),
        (nccl_log(NODE).replace("all_reduce", "broadcast"), "do not use broadcast"),
        (nccl_log(NODE).replace("Rank", ""), "lacks"),
        (nccl_log(NODE).replace("Rank  3", ""), "missing"),
        (re.sub("Rank  [1-7]", "", nccl_log(NODE)), "one GPU"),
        (nccl_log(NODE).replace(" time", " cputime"), "-C 1"),
        (nccl_log(NODE, largest_power=16), "too small"),
    ],
    ids=lambda value: value[:20],
)
def test_unusable_logs_say_why(log, message):
    with pytest.raises(ValueError, match=message):
        cluster_from_nccl_tests(preset("h100"), read_nccl_tests(log))
