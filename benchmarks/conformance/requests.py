"""A request file: its pins must be intact, and its values PyTorch's."""

import time
import timeit
from collections import Counter
from statistics import median

import shardwright
from benchmarks.conformance.plain import Json
from benchmarks.conformance.plans import checked_plan, held, received_bytes, slices
from benchmarks.conformance.report import Report, expect


def check_request(given: Json, report: Report) -> None:
    with report.case("the request"):
        plan, pins = checked_plan(given), given.get("strategies", {})
        warm_ms = 1e3 * median(timeit.repeat(lambda: shardwright.plan(given), timer=time.process_time, number=1))
        for name, pin in pins.items():
            if isinstance(pin, list):
                expect(f"the strategy of {name}", list(map(list, plan.ops[name].strategy)), pin)
            elif tensor := plan.tensors.get(name):
                wanted, _ = held(pin, tensor.shape, plan.program.devices)
                expect(f"the slices of {name}", slices(plan, tensor.layout, tensor.shape), wanted)
        counts = Counter(f"{each.phase} {each.kind}" for each in plan.collectives)
        report.figures += [
            f"planned again in {warm_ms:.0f} ms of CPU time (median of 5, without garbage collection)",
            "repeat: " + ", ".join(f"{name} {each.repeat}" for name, each in plan.ops.items() if name in pins),
            "collectives: " + ", ".join(f"{count} {kind}" for kind, count in counts.items()),
        ]
        if both := {name: pin["output"] for name, pin in pins.items() if isinstance(pin, dict) and "output" in pin}:
            searched = checked_plan({**given, "strategies": pins | both})
            for words, each in (("as pinned", plan), ("with only the tensors pinned", searched)):
                moves = ", ".join(f"{c.kind} of {c.tensor} {c.max_recv_bytes:,}" for c in each.collectives)
                report.figures.append(
                    f"{words}: {each.estimate.step_time_s * 1e6:.0f} us, {received_bytes(each):,} bytes ({moves}), "
                    f"local result {[list(each.ops[name].local_shape) for name in both]}"
                )
