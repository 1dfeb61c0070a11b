"""The one request schema, for HTTP, files and Python."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from cost_models import Cluster, Device
from planner.errors import InvalidInputError
from planner.files import DOCUMENT_SUFFIXES, read_document
from planner.frontends.untrusted_config import FLOAT_TAG
from planner.graph.schema import Graph, Name, to_json_numbers
from planner.schema import Schema, refuse_unknown_keys, validate
from planner.stack import Stack
from planner.tensors import spell_dtype

MAX_MESH_AXES = 4
Degree = Annotated[int, Field(ge=1, le=1 << 20)]
Task = Literal[
    "causal_lm",
    "masked_lm",
    "seq2seq_lm",
    "speech_seq2seq",
    "sequence_classification",
    "token_classification",
    "question_answering",
    "image_classification",
    "audio_classification",
]


class ModelSpec(Schema):
    """A Hugging Face model with its usual loss."""

    hf_config: dict[str, JsonValue] | None = None
    name: Name | None = Field(None, description="A folder or a hub name. It is read where the request is written.")
    batch: Annotated[int, Field(ge=1, le=1 << 24)] = Field(description="The global batch of one optimizer step.")
    seq: Annotated[int, Field(ge=1, le=1 << 22)] | None = None
    target_seq: Degree | None = Field(None, description="The decoder's length in an encoder-decoder; by default `seq`.")
    image_size: Degree | tuple[Degree, Degree] | None = Field(None, description="By default the config's, or 224.")
    padded: bool = Field(False, description="Batches come with an `attention_mask`.")
    task: Task | None = Field(None, description="By default that of the config's `architectures`, or the usual one.")
    dtype: Annotated[Literal["float32", "bfloat16", "float16"] | None, BeforeValidator(spell_dtype)] = Field(
        None, description="That of the weights; by default the config's."
    )

    @field_validator("hf_config", mode="before")
    @classmethod
    def _as_saved(cls, config: Any) -> Any:
        """Strict JSON, as transformers writes it: `id2label` has text as keys, and infinity is tagged."""
        try:
            text = config.to_json_string() if hasattr(config, "to_json_string") else json.dumps(config)
            return json.loads(text, parse_constant=lambda name: {FLOAT_TAG: name})
        except (TypeError, RecursionError) as error:
            raise ValueError(f"this is not the content of a config.json: {error}") from None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.hf_config is None) == (self.name is None):
            raise ValueError("give either `hf_config` or `name`.")
        return self


class Recipe(Schema):
    """A hand-written layout. If any degree is given, the others are 1. Other keys that are not given are searched."""

    dp: Degree | None = None
    fsdp: Degree | None = None
    tp: Degree | None = None
    pp: Degree | None = None
    cp: Degree | None = None
    ep: Degree | None = None
    zero: Literal[0, 1, 2, 3] | None = None
    sequence_parallel: bool | None = None
    micro_batch: Degree | None = Field(None, description="Samples per data-parallel replica and micro-batch.")
    virtual_stages: Annotated[int, Field(ge=1, le=256)] | None = None
    recompute: Literal["none", "selective", "full"] | None = None

    @property
    def has_degrees(self) -> bool:
        return any((self.dp, self.fsdp, self.tp, self.pp, self.cp, self.ep))


class Training(Schema):
    precision: Annotated[Literal["graph", "bfloat16", "float16"], BeforeValidator(spell_dtype)] = Field(
        "graph", description="A 16-bit type runs float32 matmuls, attention and convolutions in that type."
    )
    master_weights: bool = Field(True, description="The optimizer updates float32 copies of 16-bit weights.")
    gradient_reduction: Literal["float32", "compute"] = Field(
        "compute",
        description="The dtype in which gradients of 16-bit weights travel. They accumulate as the masters do.",
    )
    optimizer: Literal["adamw", "sgd", "sgd_momentum"] = "adamw"
    attention: Literal["fused", "unfused"] = "fused"
    compile: bool = Field(False, description="Each fusion group runs, and is priced, as one kernel.")
    overlap: bool = Field(True, description="Parameter gathers and gradient reductions run beside computation.")
    selective: Literal["cheap", "attention", "alternate_matmuls"] = Field(
        "cheap",
        description="What a recipe's `selective` recomputes: all that needs no matmul, only the scores of unfused "
        "attention, or all but attention and the first, third and further odd matmuls of a block.",
    )
    recompute_whole_blocks: bool = Field(
        False, description="Recomputation also repeats a block's last ops, whose results no gradient needs."
    )
    stage_split: Literal["balanced", "equal"] = Field(
        "balanced", description="Pipeline stages take equal times, or equal numbers of blocks."
    )
    stack: Stack = Field(Stack(), description="For pricing a plan that other software will run.")


class Request(Schema):
    graph: Graph | None = None
    model: ModelSpec | None = None
    cluster: Cluster
    mode: Literal["train", "infer"] = "train"
    strategies: dict[Name, JsonValue] = Field(default_factory=dict, description="Pins, by name or glob.")
    mesh: Annotated[tuple[Degree, ...], Field(min_length=1, max_length=MAX_MESH_AXES)] | None = None
    recipe: Recipe = Recipe()
    training: Training = Training()
    time_limit_s: Annotated[float, Field(gt=0)] | None = None

    @field_validator("model", mode="before")
    @classmethod
    def _explain_model(cls, model: Any) -> Any:
        if not isinstance(model, Mapping | ModelSpec):
            raise ValueError(
                'write {"name": "owner/name", "batch": 8, "seq": 128}. For a PyTorch module, give '
                "graph=shardwright.capture(module, ...) in place of `model`."
            )
        return model

    @field_validator("cluster", mode="before")
    @classmethod
    def _parse_cluster(cls, cluster: Any) -> Any:
        if isinstance(cluster, Mapping):
            refuse_unknown_keys(cluster.get("device"), Device)
        return Cluster.parse(cluster) if isinstance(cluster, str) else refuse_unknown_keys(cluster, Cluster)

    @field_validator("strategies", mode="before")
    @classmethod
    def _tuples_are_lists(cls, strategies: Any) -> Any:
        return to_json_numbers(strategies)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        devices, recipe = self.cluster.device_count, self.recipe
        if (self.graph is None) == (self.model is None):
            raise ValueError("give either `graph` or `model`.")
        if self.mesh and math.prod(self.mesh) != devices:
            raise ValueError(
                f"mesh {list(self.mesh)} has {math.prod(self.mesh)} devices, but the cluster has {devices}."
            )
        if recipe.has_degrees:
            if self.mesh:
                raise ValueError("give either `mesh` or the degrees of a `recipe`.")
            used = math.prod(degree or 1 for degree in (recipe.dp, recipe.fsdp, recipe.tp, recipe.pp, recipe.cp))
            if used != devices:
                raise ValueError(f"recipe: dp*fsdp*tp*pp*cp is {used}, but the cluster has {devices} devices.")
            if (recipe.dp or 1) * (recipe.fsdp or 1) % (recipe.ep or 1):
                raise ValueError(f"recipe: ep {recipe.ep} must divide dp*fsdp.")
        return self


def request_from(request: Request | Mapping[str, Any] | None, fields: Mapping[str, Any]) -> Request:
    """A request from an object or a mapping, with `fields` added to it. It reads a cluster file, unlike the service."""
    if request is not None and not isinstance(request, Request | Mapping):
        raise InvalidInputError(
            f"A request is a dict or a Request, not a {type(request).__name__}. Write plan(graph=..., cluster=...)."
        )
    merged = {**dict(request or {}), **fields}
    if isinstance(cluster := merged.get("cluster"), str | Path) and Path(cluster).suffix.lower() in DOCUMENT_SUFFIXES:
        merged["cluster"] = read_document(Path(cluster))
    return validate(Request, merged)
