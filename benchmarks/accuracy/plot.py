"""Predicted against measured."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from benchmarks.accuracy.report import GIB, WITH_COMPARABLE_PEAKS, Result, grouped, timed


def plot(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    times, peaks = figure.subplots(1, 2)
    for number, (dataset, members) in enumerate(grouped(timed(results), "dataset").items()):
        color = f"C{number}"
        times.plot([], [], "o", color=color, label=dataset)
        for result in members:
            style = {"color": color, "markersize": 4, "markerfacecolor": color if result.is_held_out else "none"}
            times.plot(result.row["step_time_s"], result.step_time_s, "o", **style)
            if dataset in WITH_COMPARABLE_PEAKS and result.row.get("peak_mem_gib"):
                peaks.plot(result.row["peak_mem_gib"], result.peak_memory_bytes / GIB, "o", **style)
    times.set(xscale="log", yscale="log")
    _frame(times, "Step time", "s", 0.2)
    _frame(peaks, "Peak memory", "GiB", 0.05)
    times.legend(title="Filled: held out", frameon=False)
    figure.savefig(path, dpi=90)


def _frame(axes: Axes, title: str, unit: str, band: float) -> None:
    low, high = ends = axes.get_xlim()
    axes.fill_between(ends, [low * (1 - band), high * (1 - band)], [low * (1 + band), high * (1 + band)], color="0.9")
    axes.plot(ends, ends, color="0.5", linewidth=0.5, zorder=1)
    axes.set(xlim=ends, ylim=ends, xlabel=f"Measured ({unit})", ylabel=f"Predicted ({unit})")
    axes.set_title(f"{title}, with a band of ±{band:.0%}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FormatStrFormatter("%g"))
