"""What the runtime's kernels cost beyond the device model where the device is the host's own processor.

There, issuing a call does not hide behind the previous kernel, a kernel of several calls pays for each, and
exponentials are slower than memory. The figures are rounded from the runtime's steps on an AMD EPYC.
"""

from typing import Any, NamedTuple

from cost_models import Device
from planner.rules import Rule


class _Surcharge(NamedTuple):
    launches: tuple[int, int] = (1, 1)
    """Forward and backward, in units of `launch_us`."""
    slowdown: tuple[float, float] = (1.0, 1.0)


_SURCHARGES = {
    "attention": _Surcharge((30, 36)),
    "cross_entropy": _Surcharge((36, 15), (1.8, 1.5)),
    "embedding": _Surcharge((8, 10)),
    "gelu": _Surcharge(slowdown=(3.0, 2.5)),
    "gelu_tanh": _Surcharge(slowdown=(6.0, 4.0)),
    "matmul": _Surcharge((3, 4)),
    "rms_norm": _Surcharge((5, 8), (3.0, 4.0)),
    "rope": _Surcharge((4, 5)),
    "silu": _Surcharge((2, 3), (1.3, 1.3)),
}


def on_host(rule: Rule, seconds: tuple[Any, Any], device: Device) -> tuple[Any, Any]:
    """The forward's and the backward's times, from those of the device model."""
    surcharge = _SURCHARGES.get("gelu_tanh" if rule.attrs.get("approximate") == "tanh" else rule.op, _Surcharge())
    forward, backward = (
        kernel_s * slowdown + launches * device.launch_us * 1e-6
        for kernel_s, launches, slowdown in zip(seconds, *surcharge, strict=True)
    )
    return forward, backward
