"""Opens stored plans, and refuses damaged ones."""

import os
from pathlib import Path

from planner.collecting import collecting_rarely
from planner.consistency import check_consistent
from planner.errors import InvalidInputError
from planner.files import read_document
from planner.plan import FORMAT_VERSION, Plan
from planner.schema import validate


@collecting_rarely()
def load_plan(path: str | os.PathLike[str]) -> Plan:
    document = read_document(Path(path), unique_keys=False)
    try:
        return plan_from_dict(document)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None


def plan_from_dict(document: object) -> Plan:
    if not isinstance(document, dict) or "format_version" not in document:
        raise InvalidInputError("this is not a plan: it has no `format_version`. Make one with `shardwright plan`.")
    if document["format_version"] != FORMAT_VERSION:
        raise InvalidInputError(
            f"the plan has format version {document['format_version']!r:.20}, and this release reads {FORMAT_VERSION}. "
            "Upgrade Shardwright."
        )
    plan = validate(Plan, document)
    if plan.id != plan.content_id():
        raise InvalidInputError("the plan does not match its id, so it was edited or damaged. Plan again.")
    check_consistent(plan)
    return plan
