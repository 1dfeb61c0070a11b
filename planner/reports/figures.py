"""A plan's headline figures, which explanations, comparisons and sweeps share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from planner.plan import Baseline, Plan, Search
from planner.reports.tables import Block, Table, amount, bar, change, counted, share
from planner.units import format_bytes, format_seconds

NOT_SEARCHED = "Nothing: the plan was re-priced. The bound is the model's arithmetic at the peak rate."
TIME_PARTS = {
    "compute_s": "compute",
    "recompute_s": "recomputation",
    "communication_s": "exposed communication",
    "pipeline_bubble_s": "pipeline bubble",
    "optimizer_s": "optimizer",
}
MEMORY_PARTS = {
    "parameters_bytes": "parameters",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "activations_bytes": "activations",
    "transient_bytes": "transient",
}


@dataclass(frozen=True)
class Figures:
    """Flat, so that it is one row of a spreadsheet."""

    plan_id: str
    model: str
    parameters: int
    mode: str
    batch: int | None
    seq: int | None
    cluster: str
    devices: int
    strategy: str
    cost_model_version: str
    step_time_s: float
    samples_per_s: float | None
    tokens_per_s: float | None
    mfu: float
    gpu_hours_per_1000_steps: float
    gpu_hours_per_billion_tokens: float | None
    peak_memory_bytes: int
    usable_memory_bytes: int
    fits: bool
    compute_s: float
    recompute_s: float
    communication_s: float
    pipeline_bubble_s: float
    optimizer_s: float
    repeated_compute_s: float
    hidden_communication_s: float
    parameters_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    transient_bytes: int
    measured_step_time_s: float | None
    """Of the latest run."""
    measured_peak_memory_bytes: int | None
    measured_on: str | None

    @property
    def throughput(self) -> tuple[float, str]:
        """Per second, in the finest unit that the graph has."""
        if self.tokens_per_s:
            return self.tokens_per_s, "tokens"
        return (self.samples_per_s, "samples") if self.samples_per_s else (1 / (self.step_time_s or math.inf), "steps")

    @property
    def throughput_text(self) -> str:
        return f"{amount(self.throughput[0])} {self.throughput[1]}/s"

    @property
    def batch_text(self) -> str:
        return " x ".join(f"{size:,}" for size in (self.batch, self.seq) if size) if self.batch else ""

    @property
    def description(self) -> str:
        batch = f", batch {self.batch_text}" if self.batch else ""
        doing = "training" if self.mode == "train" else "inference"
        cluster = f"{self.cluster} ({counted(self.devices, 'device')})"
        return f"{_parameter_count(self.parameters)}, {doing}{batch}, on {cluster}"


def figures_of(plan: Plan) -> Figures:
    estimate, cluster, batch, seq = plan.estimate, plan.cluster, plan.parallelism.batch, plan.parallelism.seq
    step_s, run = estimate.step_time_s, plan.measurements[-1] if plan.measurements else None
    tokens, gpu_hours = batch * seq if batch and seq else None, step_s * cluster.device_count / 3600
    return Figures(
        plan_id=plan.id,
        model=plan.graph.name or "graph",
        parameters=sum(math.prod(parameter.shape) for parameter in plan.graph.parameters),
        mode=plan.mode,
        batch=batch,
        seq=seq,
        cluster=cluster.name,
        devices=cluster.device_count,
        strategy=plan.parallelism.summary,
        cost_model_version=plan.cost_model_version,
        step_time_s=step_s,
        samples_per_s=batch / step_s if batch and step_s else None,
        tokens_per_s=tokens / step_s if tokens and step_s else None,
        mfu=estimate.mfu,
        gpu_hours_per_1000_steps=1000 * gpu_hours,
        gpu_hours_per_billion_tokens=1e9 * gpu_hours / tokens if tokens else None,
        peak_memory_bytes=estimate.peak_memory_bytes,
        usable_memory_bytes=cluster.memory_bytes - estimate.reserve_bytes,
        fits=estimate.fits,
        repeated_compute_s=estimate.repeated_compute_s,
        hidden_communication_s=estimate.hidden_communication_s,
        measured_step_time_s=run.step_time_s if run else None,
        measured_peak_memory_bytes=run.peak_memory_bytes if run else None,
        measured_on=f"{run.device}, {run.backend}" if run else None,
        **{key: getattr(estimate.time, key) for key in TIME_PARTS},
        **{key: getattr(estimate.memory, key) for key in MEMORY_PARTS},
    )


def _parameter_count(count: int) -> str:
    for letter, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.4g} {letter} parameters"
    return counted(count, "parameter")


def summary_blocks(
    figures: Figures,
    search: Search,
    baselines: Sequence[Baseline],
    warnings: Sequence[str],
    details: Sequence[Block] = (),
) -> list[Block]:
    """What was decided and what it costs, then any details, then the baselines and warnings."""
    headline = [
        f"{figures.model}: {figures.description}",
        f"Plan    {figures.strategy}",
        f"Step    {format_seconds(figures.step_time_s)}, {figures.throughput_text}, MFU {figures.mfu:.1%} (estimated)",
        f"Memory  {memory_text(figures)}",
        f"Search  {search_text(search)}",
        *([f"Run     {run_text(figures)}"] if figures.measured_on else []),
    ]
    tables = [_breakdown_table(figures), *details, baselines_table(baselines, figures)]
    return [headline, *tables, [f"Warning: {warning}" for warning in warnings]]


def memory_text(figures: Figures) -> str:
    text = f"{format_bytes(figures.peak_memory_bytes)} of {format_bytes(figures.usable_memory_bytes)} usable"
    return f"{text} on the fullest device" if figures.fits else f"{text}: it does not fit"


def search_text(search: Search) -> str:
    if search.space == NOT_SEARCHED:
        return "none: the plan was made for another cluster or cost model, and re-priced"
    late = "; stopped by the time limit" if search.time_limit_reached else ""
    return f"{search.status}, at most {search.gap:.1%} above the lower bound{late}"


def run_text(figures: Figures) -> str:
    step_s, peak = figures.measured_step_time_s or 0.0, figures.measured_peak_memory_bytes
    memory = f", {format_bytes(peak)} ({change(peak, figures.peak_memory_bytes)})" if peak else ""
    return (
        f"{format_seconds(step_s)} ({change(step_s, figures.step_time_s)}){memory}, measured on {figures.measured_on}"
    )


def overheads_text(figures: Figures) -> str:
    repeated_s, hidden_s = figures.repeated_compute_s, figures.hidden_communication_s
    repeated = f"{format_seconds(repeated_s)} ({share(repeated_s, figures.step_time_s)})" if repeated_s else "nothing"
    hidden = f" Computation hides another {format_seconds(hidden_s)} of communication." if hidden_s > 1e-9 else ""
    return f"Repeated calculation costs {repeated}.{hidden}"


def _breakdown_table(figures: Figures) -> Table:
    rows = []
    for (time_key, time_name), (memory_key, memory_name) in zip(TIME_PARTS.items(), MEMORY_PARTS.items(), strict=True):
        seconds, size = (getattr(figures, time_key), figures.step_time_s), getattr(figures, memory_key)
        time = [time_name, seconds_text(seconds[0]), share(*seconds), bar(*seconds)]
        rows.append([*time, memory_name, bytes_text(size), bar(size, figures.peak_memory_bytes)])
    return Table(["Time", ">", ">", "", "Memory at the peak", ">", ""], rows, overheads_text(figures))


def baselines_table(baselines: Sequence[Baseline], figures: Figures) -> Table:
    rows = [
        [
            each.name,
            format_seconds(each.step_time_s),
            change(each.step_time_s, figures.step_time_s),
            format_bytes(each.peak_memory_bytes),
            "yes" if each.fits else "no",
            " ".join(f"{key}={value}" for key, value in each.recipe.model_dump(exclude_none=True).items()),
        ]
        for each in baselines
    ]
    return Table(["Baselines", ">step", ">vs plan", ">memory", "fits", "recipe"], rows)


def seconds_text(seconds: float) -> str:
    return format_seconds(seconds) if abs(seconds) > 1e-12 else "-"


def bytes_text(size: float) -> str:
    return format_bytes(size) if size else "-"
