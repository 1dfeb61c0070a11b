"""What FastAPI cannot infer for the OpenAPI document: the plan request, its examples, errors and the token."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from api.access import OPEN_PATHS
from api.problems import MEDIA_TYPE, Problem
from planner.request import Request

_REFERENCE = "#/components/schemas/{model}"

GRAPH_EXAMPLE = {
    "graph": {
        "inputs": [{"name": "x", "shape": [64, 256]}, {"name": "target", "shape": [64, 256]}],
        "parameters": [{"name": "w1", "shape": [256, 1024]}, {"name": "w2", "shape": [1024, 256]}],
        "ops": [
            {"name": "up", "op": "matmul", "inputs": ["x", "w1"]},
            {"name": "hidden", "op": "gelu", "inputs": ["up"]},
            {"name": "down", "op": "matmul", "inputs": ["hidden", "w2"]},
            {"name": "loss", "op": "mse_loss", "inputs": ["down", "target"]},
        ],
        "outputs": ["loss"],
    },
    "cluster": {"device": "cpu", "nodes": 1, "devices_per_node": 2},
    "strategies": {"up": [[1, 1], [1, 2]]},
}
MODEL_EXAMPLE = {
    "model": {"hf_config": {"model_type": "gpt2", "n_layer": 2}, "batch": 16, "seq": 512},
    "cluster": {"device": "h100-sxm", "nodes": 1, "devices_per_node": 4},
}

PLAN_REQUEST_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {
                "schema": {"$ref": _REFERENCE.format(model="Request")},
                "examples": {
                    "graph": {"summary": "A two-layer MLP with one pin", "value": GRAPH_EXAMPLE},
                    "model": {"summary": "A Hugging Face config; needs the hf extra", "value": MODEL_EXAMPLE},
                },
            }
        },
    }
}

_PROBLEM = {"content": {MEDIA_TYPE: {"schema": {"$ref": _REFERENCE.format(model="Problem")}}}}
PROBLEM_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The call is refused, and `detail` says what to change.", **_PROBLEM},
    "5XX": {"description": "The service failed. After a 503, try again.", **_PROBLEM},
}


def describe_api(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    _, ours = models_json_schema([(Request, "validation"), (Problem, "serialization")], ref_template=_REFERENCE)
    components = document["components"]
    components["schemas"] = {**ours["$defs"], **components["schemas"]}
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    if app.state.service.settings.token:
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in OPEN_PATHS else [{"token": []}]
    return document
