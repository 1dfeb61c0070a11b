"""Made-up output in the layouts of nccl-tests."""

from cost_models import Group, collective_s
from cost_models.collectives import recv_bytes_of


def nccl_log(cluster, kind="all_reduce", *, old=False, gpu="NVIDIA H100 80GB HBM3", largest_power=32):
    """What the test would print on `cluster`. Old versions name neither the test, nor groups, nor a root."""
    size = cluster.device_count
    program = {"all_to_all": "alltoall", "send_recv": "sendrecv"}.get(kind, kind) + "_perf"
    reduction = ("" if old else "none") if kind in ("all_gather", "all_to_all") else "sum"
    group, root_title, root = ("", "", "") if old else ("Group  0 ", "root", "-1")
    lines = [] if old else [f"# Collective test starting: {program}"]
    lines += ["# nThread 1 nGpus 1 minBytes 8 maxBytes 4294967296 step: 2(factor)", "#", "# Using devices"]
    for rank in range(size):
        node, device = divmod(rank, cluster.devices_per_node)
        lines.append(f"#  Rank {rank:2} {group}Pid {100 + rank:6} on  node-{node} device {device:2} [0x1b] {gpu}")
    lines.append(f"#   size  count  type  redop  {root_title}" + "  time  algbw  busbw #wrong" * 2)
    lines.append("#    (B)  (elements)" + "  (us)  (GB/s)  (GB/s)" * 2)
    lines.append(f"       0      0  float  {reduction}  {root}" + "  0.15  0.00  0.00  0" * 2)
    for power in range(10, largest_power + 1, 2):
        received = recv_bytes_of(kind, size, 2**power)
        seconds = collective_s(cluster, kind, Group(size, cluster.devices_per_node), received)
        figures = f"  {seconds * 1e6:.2f}  {2**power / seconds / 1e9:.2f}  {received / seconds / 1e9:.2f}  0"
        lines.append(f"  {2**power}  {2**power // 4}  float  {reduction}  {root}{figures}{figures}")
        lines.append("node-0:100:100 [0] NCCL INFO Connected all rings")
    lines += ["# Out of bounds values : 0 OK", "" if old else f"# Collective test concluded: {program}", ""]
    return "\n".join(lines)
