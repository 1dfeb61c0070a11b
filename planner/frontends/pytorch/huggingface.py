"""Captures a transformers model from its config alone."""

import torch
import transformers

from planner.frontends.hub import read_config
from planner.frontends.pytorch.capturing import capture
from planner.graph.schema import Graph
from planner.request import ModelSpec


def capture_spec(spec: ModelSpec) -> Graph:
    config = transformers.AutoConfig.for_model(**(spec.hf_config or read_config(spec.name)) | {"use_cache": False})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
    tokens = torch.empty(spec.batch, spec.seq, dtype=torch.int64, device="meta")
    graph = capture(model, kwargs={"input_ids": tokens, "labels": tokens})
    inputs = tuple(source.model_copy(update={"batch_dim": 0, "seq_dim": 1}) for source in graph.inputs)
    return graph.model_copy(update={"inputs": inputs})
