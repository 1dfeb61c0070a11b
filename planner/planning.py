"""From a request to a plan."""

from planner.plan import Plan
from planner.progress import Progress, no_progress
from planner.request import Request


def make_plan(request: Request, progress: Progress = no_progress) -> Plan:
    from planner.search.planning import run

    return run(request, progress)
