"""Planning in this process."""

from collections.abc import Mapping
from typing import Any

from planner.plan import Plan
from planner.planning import make_plan
from planner.progress import Progress, no_progress
from planner.request import Request, request_from


def plan(
    request: Request | Mapping[str, Any] | None = None, /, *, progress: Progress = no_progress, **fields: Any
) -> Plan:
    """The fastest plan that fits. Keywords add to the request, or stand for it."""
    return make_plan(request_from(request, fields), progress)
