"""Makes a request from what a user names on the command line."""

import copy
from pathlib import Path
from typing import Any

import yaml

from planner.errors import InvalidInputError, needing_extra
from planner.files import DOCUMENT_SUFFIXES, read_document
from planner.request import Request, request_from


def read_request(
    source: str,
    cluster: str | None,
    batch: int | None,
    seq: int | None,
    settings: list[str],
    dims: list[str],
    time_limit_s: float | None,
) -> Request:
    """Options win over what a request file says."""
    sizes = {name: size for name, size in (("batch", batch), ("seq", seq)) if size is not None}
    path = Path(source)
    if path.suffix.lower() == ".onnx":
        with needing_extra("onnx"):
            from planner.frontends.onnx import load_onnx
        request: dict[str, Any] = {"graph": load_onnx(path, dict(map(_assignment, dims)), **sizes), "mode": "infer"}
    else:
        request = _from_document(source, path)
        if isinstance(request.get("model"), dict):
            request["model"] |= sizes
            if "batch" not in request["model"]:
                raise InvalidInputError("Give the global batch with --batch, and the sequence length with --seq.")
        elif sizes or dims:
            raise InvalidInputError(
                f"{source} holds a graph, whose shapes are fixed. Leave out --batch, --seq and --dim."
            )
    if cluster is not None:
        request["cluster"] = read_cluster(cluster)
    if time_limit_s is not None:
        request["time_limit_s"] = time_limit_s
    for key, value in map(_assignment, settings):
        _set(request, key, value)
    if "cluster" not in request:
        raise InvalidInputError("Give the cluster with --cluster, as in --cluster h100-sxm:8x8.")
    return request_from(request, {})


def read_cluster(text: str) -> Any:
    from cost_models import Cluster

    if Path(text).suffix.lower() in DOCUMENT_SUFFIXES or Path(text).is_file():
        return read_document(Path(text))
    try:
        return Cluster.parse(text).model_dump(exclude_none=True)
    except ValueError as error:
        raise InvalidInputError(f"--cluster: {error}") from None


def _from_document(source: str, path: Path) -> dict[str, Any]:
    if path.is_dir() or not (path.exists() or path.suffix.lower() in DOCUMENT_SUFFIXES):
        return {"model": {"name": source}}
    document = read_document(path)
    if not isinstance(document, dict):
        raise InvalidInputError(f"{source} must hold an object: a request, a graph or a Hugging Face config.")
    if "format_version" in document:
        raise InvalidInputError(f"{source} is a plan already. See `shardwright explain`.")
    if "model_type" in document:
        return {"model": {"hf_config": document}}
    if document.keys().isdisjoint(("ops", "graph", "model", "cluster")):
        raise InvalidInputError(
            f"{source} has none of `graph` or `model` (a request), `ops` (a graph) and `model_type` (a config)."
        )
    return {"graph": document} if "ops" in document else document


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    try:
        if equals:
            # An HLO sharding looks like a YAML mapping, but is text.
            is_hlo = value.lstrip().startswith("{") and ":" not in value
            return key.strip(), value if is_hlo else yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise InvalidInputError(f"Cannot read {text!r}. Write KEY=VALUE, with the value as in JSON.")


def _set(request: dict[str, Any], key: str, value: Any) -> None:
    """The name of a pin may have dots of its own."""
    *parents, last = key.split(".", 1 if key.startswith("strategies.") else -1)
    for parent in parents:
        request[parent] = request = copy.copy(request.get(parent) or {})
        if not isinstance(request, dict):
            raise InvalidInputError(f"--set {key}: {parent} has no keys to set.")
    request[last] = value
