"""Reads request bodies within the size limits."""

import hashlib
import zlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import IO, Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from api.documents import parse_json
from api.service import get_service
from api.settings import MIB
from planner.errors import InvalidInputError


def new_router(tag: str) -> APIRouter:
    """A router whose declared bodies are held to the limits on size and nesting, and may be gzipped."""
    return APIRouter(tags=[tag], route_class=_BoundedRoute)


async def copy_body(request: Request, file: IO[bytes], limit_bytes: float) -> tuple[str, int]:
    """Returns the body's hash and its size in bytes."""
    digest, size_bytes = hashlib.sha256(), 0
    async for chunk in _chunks(request, limit_bytes):
        digest.update(chunk)
        size_bytes += file.write(chunk)
    file.flush()
    return digest.hexdigest()[:32], size_bytes


def require_json(request: Request) -> None:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise HTTPException(415, "The body must be JSON. Send it with the header `Content-Type: application/json`.")


async def _chunks(request: Request, limit_bytes: float) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise HTTPException(415, f"The content encoding {encoding[:50]!r} is not supported. Use gzip or none.")
    _check_size(int(request.headers.get("content-length", 0)), limit_bytes)
    chunks = _limited(request.stream(), limit_bytes)
    async for chunk in _limited(_inflated(chunks), limit_bytes) if encoding == "gzip" else chunks:
        yield chunk


async def _limited(chunks: AsyncIterator[bytes], limit_bytes: float) -> AsyncIterator[bytes]:
    size_bytes = 0
    async for chunk in chunks:
        size_bytes += len(chunk)
        _check_size(size_bytes, limit_bytes)
        yield chunk


def _check_size(size_bytes: int, limit_bytes: float) -> None:
    if size_bytes > limit_bytes:
        raise HTTPException(
            413,
            f"The body is larger than the limit of {limit_bytes / MIB:,g} MiB, counted after decompression. "
            "Send less, or raise SHARDWRIGHT_MAX_BODY_MIB (for tensors, SHARDWRIGHT_MAX_TENSORS_GIB).",
        )


async def _inflated(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    try:
        async for chunk in chunks:
            while chunk and not inflater.eof:
                yield await run_in_threadpool(inflater.decompress, chunk, MIB)
                chunk = inflater.unconsumed_tail
            if chunk or inflater.unused_data:
                raise zlib.error("more data follows its end")
        if not inflater.eof:
            raise zlib.error("it ends early")
    except zlib.error as error:
        raise HTTPException(400, f"The body is not one gzip stream: {error}.") from None


class _BoundedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            limit_bytes = (await get_service(self)).settings.max_body_mib * MIB
            self._body = b"".join([chunk async for chunk in _chunks(self, limit_bytes)])
            if self._body:
                require_json(self)
        return self._body

    async def json(self) -> Any:
        return await run_in_threadpool(parse_json, await self.body())


class _BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            try:
                return await handle(_BoundedRequest(request.scope, request.receive))
            except HTTPException as error:
                # FastAPI hides what went wrong in parsing behind a bare 400.
                if isinstance(error.__cause__, InvalidInputError):
                    raise error.__cause__ from None
                raise

        return handle_bounded
