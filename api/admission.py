"""Turns a posted body into a plan job: checks it, and shares the job of an identical request."""

import hashlib
import json
import threading
from importlib.metadata import version
from typing import IO

import anyio
from cachetools import LRUCache, cached

import cost_models
from api.documents import parse_json
from api.messages import Job
from api.settings import MIB
from api.store.jobs import JobStore
from planner.errors import InvalidInputError
from planner.plan import FORMAT_VERSION, PLANNER_VERSION
from planner.request import Request
from planner.schema import validate

RELEASE = f"{version('shardwright')} format {FORMAT_VERSION} planner {PLANNER_VERSION} costs {cost_models.VERSION}"
MAX_CONFIG_BYTES = 4 * MIB
SMALL_BODY_BYTES = MIB // 4
_KEYS_REMEMBERED = 10_000


class Admission:
    def __init__(self, job_store: JobStore) -> None:
        self._jobs = job_store
        # A parsed body takes many times its size, so large ones take turns, and small ones do not wait for them.
        self._large_bodies = anyio.CapacityLimiter(1)
        self._small_bodies = anyio.CapacityLimiter(2)
        keys: LRUCache[object, str] = LRUCache(_KEYS_REMEMBERED)
        remember = cached(keys, key=lambda digest, body: digest, condition=threading.Condition())
        self._key = remember(lambda digest, body: request_key(read_request(_read(body))))

    async def submit(self, body: IO[bytes], digest: str, size_bytes: int) -> Job:
        limiter = self._small_bodies if size_bytes <= SMALL_BODY_BYTES else self._large_bodies
        return await anyio.to_thread.run_sync(self._submit, body, digest, limiter=limiter)

    def _submit(self, body: IO[bytes], digest: str) -> Job:
        key = self._key(digest, body)
        return self._jobs.find(key) or self._jobs.submit("plan", _read(body), key, release=RELEASE)


def read_request(body: bytes) -> Request:
    request = validate(Request, parse_json(body))
    if request.model and request.model.name is not None:
        raise InvalidInputError(
            "model.name: the service reads no folder and no hub. Send the content of the model's config.json as "
            "`model.hf_config`, as `shardwright.Client` and `shardwright plan --url` do."
        )
    if request.model and len(json.dumps(request.model.hf_config)) > MAX_CONFIG_BYTES:
        raise InvalidInputError(f"model.hf_config is larger than the limit of {MAX_CONFIG_BYTES // MIB} MiB.")
    return request


def request_key(request: Request) -> str:
    """Equal for requests that differ only in spelling: the order of keys, spacing, and defaults written out."""
    content = [RELEASE, request.model_dump(), request.cluster.spec.model_dump()]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read(body: IO[bytes]) -> bytes:
    body.seek(0)
    return body.read()
