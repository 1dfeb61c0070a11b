"""HLO shardings, reshards and partitioned convolutions."""

from statistics import geometric_mean

from benchmarks.conformance.plain import Json
from benchmarks.conformance.plans import checked_plan, held, op, received_bytes, request, with_loss, without_empty
from benchmarks.conformance.report import DifferenceError, ExplainedError, Report, expect

MAX_MEAN_OVER_BOUND = 1.05
SLOW_LINKS = {"intra_node_gb_per_s": 0.01, "inter_node_gb_per_s": 0.01}


def check_strings(cases: list[Json], report: Report) -> None:
    for case in cases:
        with report.case(f"{case['id']} {case['sharding']}"):
            size, wanted = (case["tensor_shape"], case["num_devices"]), without_empty(case["device_slices"])
            found, printed = held(case["sharding"], *size)
            expect("the slices", found, wanted)
            expect(f"the slices of the printed {printed.hlo}", held(printed.hlo, *size)[0], wanted)


def check_reshards(cases: list[Json], report: Report) -> None:
    ours, theirs = [], []
    for case in cases:
        with report.case(case["id"]):
            devices, shape = len(case["lower_bound_bytes_per_device"]), case["tensor_shape"]
            pins = {"x": case["src_hlo"], "y": case["dst_hlo"]}
            given = request(devices, {"x": shape}, [op("y", "identity", "x")], pins)
            moved, bound = received_bytes(checked_plan(given)), case["lower_bound_bytes"]
            checked_plan(with_loss(given, shape))
            if bound:
                ours.append(moved / bound)
                theirs.append(case["xla_max_recv_bytes"] / bound)
            if not bound <= moved <= case["xla_max_recv_bytes"]:
                raise DifferenceError(
                    f"{moved} bytes, against a bound of {bound} and XLA's {case['xla_max_recv_bytes']}"
                )
    if ours:
        mean = geometric_mean(ours)
        report.target(
            f"bytes over the lower bound: geometric mean {mean:.3f} (XLA {geometric_mean(theirs):.3f}), "
            f"worst {max(ours):.3f} (XLA {max(theirs):.3f})",
            mean <= MAX_MEAN_OVER_BOUND,
        )


def _convolution(case: Json) -> Json:
    """With only the tensors pinned."""
    data, kernel = case["dim_labels"].split("->")[0].translate(str.maketrans("bf012io", "NCHWDIO")).split("_")
    conv = op(
        "conv",
        "conv",
        "lhs",
        "rhs",
        data_format=data,
        kernel_format=kernel,
        strides=case["strides"],
        padding=case["padding"],
        dilation=case["rhs_dilation"],
        input_dilation=case["lhs_dilation"],
        groups=case["feature_group_count"],
    )
    pins = {"lhs": case["lhs_sharding"], "rhs": case["rhs_sharding"], "conv": case["out_sharding"]}
    return request(
        case["num_devices"], {"lhs": case["lhs_shape"], "rhs": case["rhs_shape"]}, [conv], pins, **SLOW_LINKS
    )


def check_convolutions(cases: list[Json], report: Report) -> None:
    ratios = []
    for case in cases:
        with report.case(case["name"]):
            if case["batch_group_count"] > 1:
                raise ExplainedError("`conv` has no batch groups, which XLA uses only for the gradients of weights")
            given, xla_bytes = _convolution(case), max(case["xla_recv_bytes_per_device"])
            moved = received_bytes(checked_plan(given))
            checked_plan(with_loss(given, case["out_shape"]))
            if not case["matches_unsharded"]:
                continue
            if moved != xla_bytes:
                report.figures.append(f"{case['name']}: {moved:,} bytes (XLA {xla_bytes:,})")
            if moved and not xla_bytes:
                raise DifferenceError(f"it moves {moved:,} bytes, and XLA none")
            if moved:
                ratios.append(moved / xla_bytes)
    if ratios:
        mean = geometric_mean(ratios)
        report.target(f"bytes over XLA's, where both move some: geometric mean {mean:.3f}", mean <= 1)
