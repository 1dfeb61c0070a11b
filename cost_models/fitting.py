"""Fits a device's constants to measured times. Presets, calibration and nccl-tests files all go through here.

The fit minimises a robust loss of log(predicted / measured) over the logarithms of the constants, so that microseconds
and seconds count alike. A weak pull towards the starting device keeps what the timings say nothing about.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from cost_models.device import Device
from cost_models.timings import AttentionTiming, CollectiveTiming, MatmulTiming, StreamTiming, Timing

Vector = NDArray[np.float64]

# Errors beyond about this much count by their size, not their square: a disturbed timing must not drag the fit.
_OUTLIER_LOG_ERROR = 0.1
_PULL_TO_START = 0.05
_MAX_ITERATIONS = 60
_DIFFERENCE_STEP = 1e-5


def relative_errors(device: Device, timings: Sequence[Timing]) -> Vector:
    return np.array([timing.predicted_s(device) / timing.measured_s - 1 for timing in timings])


def fit(start: Device, timings: Sequence[Timing], constants: Sequence[str], *, favour_long: bool = False) -> Device:
    """`start` with the named constants fitted to the timings. A constant that is zero does not apply, and stays so.

    `favour_long` weighs each timing by the root of its expected length: by the measured one, a disturbed timing would
    count for more.
    """
    constants = [name for name in constants if getattr(start, name) > 0]
    if not timings:
        return start
    weights = np.array([timing.predicted_s(start) for timing in timings]) ** (0.5 if favour_long else 0)
    weights /= np.median(weights)

    def ratios(values: Sequence[float]) -> list[float]:
        trial = start.model_copy(update=dict(zip(constants, values, strict=True)))
        return [timing.predicted_s(trial) / timing.measured_s for timing in timings]

    bounds = [bounds_of(Device, name) for name in constants]
    fitted = fit_ratios(ratios, [getattr(start, name) for name in constants], bounds, weights)
    return start.replace(**dict(zip(constants, fitted, strict=True)))


def fit_ratios(
    ratios: Callable[[Sequence[float]], Sequence[float] | Vector],
    start: Sequence[float],
    bounds: Sequence[tuple[float, float]],
    weights: Vector | float = 1.0,
) -> list[float]:
    """The positive constants that bring `ratios`, each predicted over measured, nearest to one."""
    (lowest, highest), origin = np.log(bounds).T, np.log(start)

    def log_errors(point: Vector) -> Vector:
        return np.log(ratios(np.exp(point).tolist()))

    def loss(point: Vector) -> float:
        robust = _OUTLIER_LOG_ERROR * (weights * np.hypot(log_errors(point), _OUTLIER_LOG_ERROR)).sum()
        return float(robust + np.square(_PULL_TO_START * (point - origin)).sum() / 2)

    point = origin
    for _ in range(_MAX_ITERATIONS):
        # One Gauss-Newton step of reweighted least squares.
        errors = log_errors(point)
        nudges = np.eye(len(point)) * _DIFFERENCE_STEP
        slopes = np.array([log_errors(point + nudge) - errors for nudge in nudges]) / _DIFFERENCE_STEP
        weighted = slopes * weights * (_OUTLIER_LOG_ERROR / np.hypot(errors, _OUTLIER_LOG_ERROR))
        gradient = weighted @ errors + _PULL_TO_START**2 * (point - origin)
        free = ~(((point >= highest) & (gradient < 0)) | ((point <= lowest) & (gradient > 0)))
        curvature = (weighted @ slopes.T) * np.outer(free, free) + _PULL_TO_START**2 * np.eye(len(point))
        step = -np.linalg.solve(curvature, gradient * free)
        step /= max(1, np.abs(step).max())
        best = min((np.clip(point + share * step, lowest, highest) for share in (0, 0.1, 0.5, 1, 2)), key=loss)
        settled = np.abs(best - point).max() < 1e-3
        point = best
        if settled:
            break
    return [rounded(value) for value in np.exp(point)]


def rounded(value: float) -> float:
    """Four digits: more than any timing supports, and few enough to read in a cluster file."""
    return float(f"{value:.4g}")


def fit_kernels(start: Device, timings: Sequence[Timing], dtype: str, *, peak_is_known: bool) -> Device:
    """Fits the kernel constants, for a device that mainly trains in `dtype`.

    With `peak_is_known` the data sheet's figures stay and the shares reached move; otherwise it is the other way round.
    The peaks of the other dtypes are always set to what gives their measured rate.
    """
    matmuls = [timing for timing in timings if isinstance(timing, MatmulTiming)]
    streams = [timing for timing in timings if isinstance(timing, StreamTiming)]
    attentions = [timing for timing in timings if isinstance(timing, AttentionTiming)]
    main_matmuls = [timing for timing in matmuls if timing.dtype == dtype]

    memory = ["memory_efficiency" if peak_is_known else "memory_gb_per_s", "launch_us", "kernel_latency_us"]
    arithmetic = ["matmul_efficiency" if peak_is_known else f"{dtype}_tflops", "matmul_ramp_depth"]
    if streams:
        device = fit(fit(start, streams, memory), main_matmuls, arithmetic)
    else:
        device = fit(start, main_matmuls, memory + arithmetic)
    for other in sorted({timing.dtype for timing in matmuls} - {dtype}):
        device = device.replace(**{f"{other}_tflops": device.peak_flops(other) / 1e12})
        device = fit(device, [timing for timing in matmuls if timing.dtype == other], [f"{other}_tflops"])
    attention = ["attention_efficiency", "attention_backward_ratio", "attention_ramp_keys", "attention_tail_tiles"]
    return fit(device, attentions, attention)


def fit_links(start: Device, timings: Sequence[CollectiveTiming]) -> Device:
    """Fits the links inside a node to groups within one, then those between nodes to the groups that span them.

    The bandwidths move and the efficiencies stay, since the nominal speed of someone's network is not known. No
    straight line follows a collective at every size, so the long ones, where a step's time goes, count for more.
    """
    inside = [timing for timing in timings if not timing.spans_nodes]
    constants = ["intra_node_gb_per_s", "collective_latency_us", "intra_node_hop_us", "own_shard_cost"]
    if start.switch_reduction_gain > 1:
        constants.append("switch_reduction_gain")
    device = fit(start, inside, [*constants, "host_reduction_cost"], favour_long=True)

    across = [timing for timing in timings if timing.spans_nodes]
    if not across:
        return device
    # A network that is faster than the links inside a node hides behind them, and a fit that starts there sees no
    # slope. So start from the least bandwidth that explains the timings.
    slow = device.replace(inter_node_gb_per_s=_least_network_gb_per_s(device, across), inter_node_hop_us=10)
    return fit(slow, across, ["inter_node_gb_per_s", "inter_node_hop_us"], favour_long=True)


def _least_network_gb_per_s(device: Device, timings: Sequence[CollectiveTiming]) -> float:
    latencies = dict.fromkeys(["collective_latency_us", "intra_node_hop_us", "inter_node_hop_us"], 0)
    bare_network = device.replace(intra_node_gb_per_s=1e9, inter_node_gb_per_s=1, **latencies)
    needed = max(timing.predicted_s(bare_network) / timing.measured_s for timing in timings)
    return float(np.clip(needed, *bounds_of(Device, "inter_node_gb_per_s")))


def bounds_of(model: type[BaseModel], name: str) -> tuple[float, float]:
    limits = model.model_fields[name].metadata
    lowest = max([1e-9, *(limit.ge for limit in limits if hasattr(limit, "ge"))])
    return lowest, min([1e9, *(limit.le for limit in limits if hasattr(limit, "le"))])
