"""From a request to a plan."""

import time

from planner.assembly import assemble
from planner.collecting import collecting_rarely
from planner.errors import SearchError, needing_extra
from planner.graph.analysis import analyse
from planner.graph.schema import Graph
from planner.graph.typed import infer_types
from planner.layouts.links import links_of
from planner.pins.resolve import resolve_pins
from planner.plan import Plan, Search
from planner.pricing.estimate import PricedProgram
from planner.progress import Progress, no_progress
from planner.request import Recipe, Request
from planner.search.attempt import Effort, Outcome
from planner.search.baselines import Priced, price_baselines
from planner.search.context import Context
from planner.search.driver import Driver, Result
from planner.search.leanest import leanest
from planner.search.pipeline import Workload
from planner.search.refusal import does_not_fit
from planner.search.space import Space, build_space

OPTIMAL_GAP = 0.01
NEAR_TIE = 1.0095
"""A standard recipe this close to the search's lower bound is the plan, being simpler."""
SEARCH_SHARE_OF_TIME = 0.8
CLOSING_ANALYSES = 5.0
USED_SHARE = 0.9
"""Of a time limit. The rest is for the step that is under way when time runs out."""
LEAN_TRIES = 6


@collecting_rarely()
def make_plan(request: Request, progress: Progress = no_progress) -> Plan:
    graph = graph_of(request, progress)
    start = time.monotonic()

    progress("Analysing the graph", 0.05)
    context = prepare(request, graph)
    space = build_space(context.workload, request.recipe, request.mesh)
    _ = context.saved
    # The passes that follow the search take as long as a few analyses, on any graph and machine.
    closing_s = CLOSING_ANALYSES * (time.monotonic() - start)

    def deadline(share: float) -> float | None:
        return None if request.time_limit_s is None else start + share * (USED_SHARE * request.time_limit_s - closing_s)

    effort = Effort(deadline(SEARCH_SHARE_OF_TIME))
    result = Driver(context, space, effort, lambda status, done: progress(status, 0.1 + 0.7 * min(done, 1))).run()
    best = _best_or_leanest(result, context, space, effort)
    progress("Pricing the baselines", 0.8)
    effort.deadline = deadline(1.0)
    is_free = not context.pins and request.mesh is None and request.recipe == Recipe()
    baselines = price_baselines(context, effort) if best.priced.fits or is_free else []
    best = _simplest(best, baselines, result) if is_free else best
    if not best.priced.fits:
        raise does_not_fit(request, context, best, effort)
    progress("Writing the plan", 0.95)
    search = _search_report(result, best, context, space, effort)
    return assemble(graph, context.analysis, best.decisions, best.priced, search, [each.listed for each in baselines])


@collecting_rarely()
def price_recipe(request: Request) -> PricedProgram:
    """The program that `make_plan` finds for a recipe, without baselines. If none fits, the leanest."""
    context = prepare(request, graph_of(request))
    space, effort = build_space(context.workload, request.recipe, request.mesh), Effort()
    return _best_or_leanest(Driver(context, space, effort).run(), context, space, effort).priced


def _best_or_leanest(result: Result, context: Context, space: Space, effort: Effort) -> Outcome:
    best = result.best or leanest(context, space, effort, LEAN_TRIES)
    if best is None:
        raise SearchError("The search found no way to run the graph. Remove some pins, or raise time_limit_s.")
    return best


def graph_of(request: Request, progress: Progress = no_progress) -> Graph:
    if request.graph is not None:
        return request.graph
    assert request.model is not None
    progress("Capturing the model", 0.0)
    with needing_extra("hf"):
        from planner.frontends.pytorch.huggingface import capture_spec
    return capture_spec(request.model, train=request.mode == "train")


def prepare(request: Request, graph: Graph) -> Context:
    typed = infer_types(graph)
    pins = resolve_pins(typed, request.strategies, request.cluster.device_count // (request.recipe.pp or 1))
    return Context(Workload(analyse(typed, pins, request.mode, request.training), links_of(request.cluster)), pins)


def _simplest(searched: Outcome, baselines: list[Priced], result: Result) -> Outcome:
    fitting = [outcome for outcome in (*(each.outcome for each in baselines), searched) if outcome.priced.fits]
    fastest_s = min((outcome.step_time_s for outcome in fitting), default=0.0)
    margin = (
        max(NEAR_TIE * min(result.lower_bound_s / result.objective_s, 1), 1)
        if result.best and result.objective_s
        else 1
    )
    return next((outcome for outcome in fitting if outcome.step_time_s <= margin * fastest_s), searched)


def _search_report(result: Result, best: Outcome, context: Context, space: Space, effort: Effort) -> Search:
    objective_s = min(best.objective_s, result.objective_s)
    if result.best and best.step_time_s > result.best.step_time_s:
        # What a simpler plan gives away counts towards the gap.
        objective_s *= best.step_time_s / result.best.step_time_s
    # Where only the leanest plan fits, the solver's bounds speak of plans that do not; perfect scaling still holds.
    ideal_s = float(context.workload.before_s[-1]) / context.links.cluster.device_count
    bound_s = min(result.lower_bound_s, objective_s if result.best else ideal_s)
    folded = ", with one strategy for the copies of an op in repeated blocks" if context.analysis.folding.runs else ""
    gap = max(objective_s / bound_s - 1, 0.0) if bound_s > 0 else 0.0
    return Search(
        status="optimal" if gap <= OPTIMAL_GAP else "feasible",
        gap=gap,
        space=f"Strategies, ZeRO, recomputation and micro-batches on {space.description}{folded}, in the solver's "
        "additive model of time and memory.",
        objective_s=objective_s,
        lower_bound_s=bound_s,
        time_limit_reached=effort.interrupted,
        problems_solved=effort.problems,
    )
