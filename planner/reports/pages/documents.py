"""The pages: one plan's report, a comparison and a sweep."""

import cost_models
from planner.consistency import require_plan
from planner.plan import Plan
from planner.reports import figures as words
from planner.reports.comparison import Comparison, letter
from planner.reports.explanation import traffic_table
from planner.reports.figures import MEMORY_PARTS, TIME_PARTS, figures_of
from planner.reports.layers import Ledger, traffic_of
from planner.reports.pages import slices
from planner.reports.pages.charts import stacked
from planner.reports.pages.graph import rail_of
from planner.reports.pages.rendering import render
from planner.reports.pages.schedule import Schedule
from planner.reports.pages.trends import sweep_plots
from planner.reports.reading import Reading
from planner.reports.sweeps import Sweep

_PARTS = {"time_parts": TIME_PARTS, "memory_parts": MEMORY_PARTS, "stacked": stacked}


def report(subject: Plan | Comparison | Sweep) -> str:
    """One HTML page that needs no network."""
    if isinstance(subject, Comparison):
        return render("comparison.html", comparison=subject, letter=letter, **_PARTS)
    if isinstance(subject, Sweep):
        return render("sweep.html", sweep=subject, **sweep_plots(subject))
    return _plan_report(subject)


def _plan_report(plan: Plan) -> str:
    require_plan(plan)
    figures, rail, tensors = figures_of(plan), rail_of(Ledger(Reading(plan))), slices.held_tensors(plan)
    warnings = list(plan.warnings)
    if plan.cost_model_version != cost_models.VERSION:
        warnings.append(
            f"The figures are by version {plan.cost_model_version} of the cost model, but the charts over time are by "
            f"version {cost_models.VERSION}."
        )
    listed = tensors[: slices.MAX_TENSORS]
    return render(
        "plan.html",
        plan=plan,
        figures=figures,
        words=words,
        warnings=warnings,
        rail=rail,
        schedule=Schedule(plan),
        traffic=traffic_table(traffic_of(plan)),
        tensors=listed,
        tensors_left_out=len(tensors) - len(listed),
        pictured=slices.pictured(tensors),
        lookup=slices.lookup_of(listed),
        **_PARTS,
    )
