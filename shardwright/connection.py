"""Calls to a Shardwright service, with retries, and its problems as Python errors."""

import gzip
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import tenacity

from planner import errors
from planner.errors import InvalidInputError, ShardwrightError

LONG_POLL_S = 10
_READ_TIMEOUT_S = 300
_COMPRESS_ABOVE_BYTES = 64 * 1024
_PASSING_STATUSES = (429, 502, 503, 504)


class ServiceError(ShardwrightError):
    """The service cannot be reached, or refuses for a reason that a local call would not have."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in _PASSING_STATUSES


class Connection:
    """Every call of the service can be repeated safely, so each is retried for up to `retry_s` seconds."""

    def __init__(self, url: str, token: str | None, retry_s: float) -> None:
        token = (token or os.environ.get("SHARDWRIGHT_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidInputError("The token has characters other than printable ASCII. Copy it again.")
        base_url = _parse_url(url)
        self.url = str(base_url.copy_with(userinfo=b""))
        self._http = httpx.Client(
            base_url=base_url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(_READ_TIMEOUT_S, connect=10),
            # A proxy from the environment cannot reach this machine's loopback, and must not see its token.
            mounts={f"all://{host}": None for host in ("localhost", "127.0.0.1", "[::1]")},
        )
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, ServiceError) and error.may_pass),
            # Random waits keep the ranks of one launch from coming back all at once.
            wait=tenacity.wait_random_exponential(multiplier=0.2, max=3),
            stop=tenacity.stop_after_delay(retry_s),
            reraise=True,
        )

    def call(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None, **query: float
    ) -> httpx.Response:
        headers, content = dict(headers or {}), None
        if body is not None:
            content = json.dumps(body, separators=(",", ":")).encode()
            headers["Content-Type"] = "application/json"
            if len(content) > _COMPRESS_ABOVE_BYTES:
                content = gzip.compress(content, compresslevel=1)
                headers["Content-Encoding"] = "gzip"
        return self._retrying(lambda: self._send(method, path, content=content, headers=headers, params=query or None))

    def upload(self, path: str, source: Path) -> httpx.Response:
        def send() -> httpx.Response:
            with source.open("rb") as file:
                return self._send("POST", path, content=file, headers={"Content-Type": "application/octet-stream"})

        try:
            return self._retrying(send)
        except OSError as error:
            raise InvalidInputError(f"Cannot read {source}: {error.strerror}.") from None

    def download(self, path: str, target: Path) -> None:
        """A failure leaves an older file at `target` whole."""
        partial = target.with_name(f".{target.name}.{os.getpid()}.part")

        def receive() -> None:
            with partial.open("wb") as file, self._stream("GET", path) as response:
                file.writelines(response.iter_bytes())

        try:
            self._retrying(receive)
            partial.replace(target)
        except OSError as error:
            raise InvalidInputError(f"Cannot write {target}: {error.strerror}.") from None
        finally:
            partial.unlink(missing_ok=True)

    def close(self) -> None:
        self._http.close()

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._stream(method, path, **options) as response:
            response.read()
        if response.content and response.headers.get("content-type") != "application/json":
            raise ServiceError(f"{self.url} does not answer as a Shardwright service. Check the URL.", 200)
        return response

    @contextmanager
    def _stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._error_of(response)
                yield response
        except httpx.RequestError as error:
            raise ServiceError(
                f"Cannot reach {self.url}: {error}. Check the URL, and that `shardwright serve` runs there."
            ) from None

    def _error_of(self, response: httpx.Response) -> ShardwrightError:
        if response.headers.get("content-type") == "application/problem+json":
            return error_from_problem(response.json())
        return ServiceError(
            f"{self.url} answered {response.status_code} {response.reason_phrase}.", response.status_code
        )


def error_from_problem(problem: dict[str, Any]) -> ShardwrightError:
    kind = vars(errors).get(problem.get("error") or "")
    if isinstance(kind, type) and issubclass(kind, ShardwrightError):
        return kind(problem["detail"])
    return ServiceError(problem.get("detail", "The service refused without a reason."), problem.get("status", 500))


def _parse_url(text: str) -> httpx.URL:
    problem = InvalidInputError("The service's URL must start with http:// or https://, as in http://localhost:8000.")
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        raise problem from None
    if url.scheme not in ("http", "https") or not url.host:
        raise problem
    return url
