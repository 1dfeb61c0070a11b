"""Errors as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from planner.errors import ShardwrightError

MEDIA_TYPE = "application/problem+json"
MAX_DETAIL_CHARS = 20_000


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="What went wrong, and what to change.")
    error: str | None = Field(None, description="The Python error that a local call raises, such as DoesNotFitError.")

    @classmethod
    def of(cls, status: int, detail: str, error: str | None = None) -> "Problem":
        # A message may quote a file name or a request, which need not be valid Unicode.
        detail = detail[:MAX_DETAIL_CHARS].encode(errors="replace").decode()
        return cls(title=HTTPStatus(status).phrase, status=status, detail=detail, error=error)

    @classmethod
    def refusal(cls, error: ShardwrightError) -> "Problem":
        return cls.of(422, str(error), type(error).__name__)

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return Response(self.model_dump_json(), self.status, headers, MEDIA_TYPE)


def not_found(kind: str, name: str) -> HTTPException:
    return HTTPException(404, f"There is no {kind} {name[:100]!r}. Check the id; it may also have been deleted.")
