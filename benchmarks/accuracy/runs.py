"""Turns a published run into an ordinary request."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import cycle
from typing import Any, NamedTuple

from benchmarks.accuracy.sources import Source, source_of
from cost_models import Cluster, Device, preset
from planner.frontends.pytorch.huggingface import capture_spec
from planner.graph.schema import Graph
from planner.planning import price_recipe
from planner.pricing.estimate import PricedProgram
from planner.request import ModelSpec, Recipe, Request, Training
from planner.stack import Stack

Row = Mapping[str, Any]
MEASURED_KEYS = ("step_time_s", "peak_mem_gib", "peak_mem_kind", "out_of_memory")
_PRESETS = {"a100": "a100-80gb", "h100": "h100-sxm", "h800": "h100-sxm"}
_USABLE_GIB_PER_STATED_GB = 0.99
ASYNC_TP_OVERLAP = 0.5
"""Assumed: of each collective that is cut into chunks, the share that hides behind its matmul."""


class Prediction(NamedTuple):
    step_time_s: float
    peak_memory_bytes: int
    fits: bool


def for_fitting(rows: Sequence[Row]) -> list[bool]:
    """The first, third and further odd rows of each dataset. The others are held out."""
    turns: dict[str, Iterator[bool]] = defaultdict(lambda: cycle((True, False)))
    return [next(turns[row.get("dataset", "")]) for row in rows]


@dataclass(frozen=True)
class Run:
    """A row without what was measured, and with what its source leaves out."""

    row: Row
    source: Source

    @classmethod
    def of(cls, row: Row) -> "Run":
        source = source_of(row.get("dataset", ""))
        given = {key: value for key, value in row.items() if key not in MEASURED_KEYS and value is not None}
        guessed = {key: value for key, value in source.inferred.items() if key in given.get("inferred", ())}
        return cls({**source.row, **given, **guessed}, source)

    @cached_property
    def chip(self) -> str:
        found = re.search(r"[a-z]{1,2}\d{2,3}[sx]?", self.row["gpu"].lower())
        return found[0] if found else str(self.row["gpu"])

    @property
    def group(self) -> str:
        """The runs of a group share their fitted constants."""
        return f"{self.source.site}/{self.chip}"

    def price(self, constants: Mapping[str, float]) -> PricedProgram:
        recipe = self.recipe()
        graph = _captured(json.dumps(self.hf_config()), self.batch(recipe), self.row["seq_len"])
        cluster, training = self.cluster(constants), self.training(constants)
        return price_recipe(Request(graph=graph, cluster=cluster, recipe=recipe, training=training))

    def predict(self, constants: Mapping[str, float]) -> Prediction:
        priced = self.price(constants)
        estimate, cluster = priced.estimate, priced.cluster
        unused_bytes = cluster.spec.fragmentation_share * cluster.memory_bytes * self.source.logs_reserved_memory
        return Prediction(estimate.step_time_s, estimate.peak_memory_bytes + int(unused_bytes), estimate.fits)

    def hf_config(self) -> dict[str, Any]:
        """Llama, or else BioGPT, which is GPT-2 with separate projections for queries, keys and values."""
        row, is_gated = self.row, self.row.get("gated_mlp", False)
        config = {
            "dtype": "float16" if re.search(r"fp16|(?<!b)float16|half", row.get("precision", "")) else "bfloat16",
            "num_hidden_layers": row["layers"],
            "hidden_size": row["hidden"],
            "intermediate_size": row.get("ffn", 4 * row["hidden"]),
            "num_attention_heads": row["heads"],
            "vocab_size": row.get("vocab", 50_257),
            "max_position_embeddings": row["seq_len"],
            "tie_word_embeddings": row.get("tied_embeddings", not is_gated),
        }
        if is_gated:
            key_heads = row.get("kv_heads", row["heads"])
            return config | {"model_type": "llama", "num_key_value_heads": key_heads}
        dropouts = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), row.get("dropout", 0.0))
        return config | dropouts | {"model_type": "biogpt", "scale_embedding": False}

    def recipe(self) -> Recipe:
        row = self.row
        degrees = {key: row.get(key, 1) for key in ("fsdp", "tp", "pp", "cp")}
        degrees["dp"] = row["n_gpus"] // math.prod(degrees.values())
        per_replica = math.ceil(row["global_batch"] / (degrees["dp"] * degrees["fsdp"]))
        # A last, smaller micro-batch is spread over the others.
        most = min(row.get("micro_batch", 1), per_replica)
        micro_batch = next(size for size in range(most, 0, -1) if per_replica % size == 0)
        chunks = row.get("vpp", 2 if "interleav" in row.get("schedule", "").lower() else 1)
        can_interleave = degrees["pp"] > 1 and per_replica // micro_batch % degrees["pp"] == 0
        return Recipe(
            **degrees,
            zero=row.get("zero_stage", 3 if degrees["fsdp"] > 1 else 0),
            sequence_parallel=row.get("sequence_parallel", False),
            micro_batch=micro_batch,
            virtual_stages=max(min(chunks, row["layers"] // degrees["pp"]), 1) if can_interleave else 1,
            recompute="selective" if "select" in self._recompute else "full" if self._recomputes else "none",
        )

    @property
    def _recompute(self) -> str:
        return str(self.row.get("recompute", "none")).lower()

    @property
    def _recomputes(self) -> bool:
        return self._recompute not in ("none", "no", "off", "false", "0", "")

    def batch(self, recipe: Recipe) -> int:
        replicas = (recipe.dp or 1) * (recipe.fsdp or 1)
        return int(math.ceil(self.row["global_batch"] / replicas) * replicas)

    def cluster(self, constants: Mapping[str, float]) -> Cluster:
        row, gpu = self.row, self.row["gpu"].lower()
        stated_gb, bandwidth = re.search(r"(\d+)\s*gb(?!ps)", gpu), re.search(r"([\d.]+)\s*tbps", gpu)
        is_small_a100 = self.chip == "a100" and stated_gb is not None and int(stated_gb[1]) == 40
        base = preset("a100-40gb" if is_small_a100 else _PRESETS.get(self.chip, self.chip))
        fields = self.source.device | {key: value for key, value in constants.items() if key in Device.model_fields}
        if stated_gb and not math.isclose(int(stated_gb[1]), base.memory_gib, rel_tol=0.05):
            fields["memory_gib"] = int(stated_gb[1]) * _USABLE_GIB_PER_STATED_GB
        if bandwidth:
            fields["memory_gb_per_s"] = 1000 * float(bandwidth[1])
        per_node = math.gcd(row.get("gpus_per_node", 8), row["n_gpus"])
        return Cluster(device=base.replace(**fields), nodes=row["n_gpus"] // per_node, devices_per_node=per_node)

    def training(self, constants: Mapping[str, float]) -> Training:
        row, settings = self.row, dict(self.source.training)
        stack = settings.get("stack", {}) | {
            key: value for key, value in constants.items() if key in Stack.model_fields
        }
        if row.get("compiled"):
            settings["compile"], stack["fusion"] = True, "full"
        if row.get("async_tp"):
            stack["activation_overlap"] = ASYNC_TP_OVERLAP
        if "comm_overlap" in row:
            settings["overlap"] = row["comm_overlap"]
        if row.get("mp_mode", "PURE") != "PURE":
            settings["gradient_reduction"] = "float32"
        settings["selective"] = "alternate_matmuls" if "op" in self._recompute else "attention"
        if settings["selective"] == "alternate_matmuls":
            # PyTorch's eager policy keeps even the last matmul's result. The compiler sees that nothing needs it.
            settings["recompute_whole_blocks"] = not row.get("compiled")
        return Training.model_validate(settings | {"stack": stack})


@lru_cache(maxsize=16)
def _captured(hf_config: str, batch: int, seq: int) -> Graph:
    return capture_spec(ModelSpec(hf_config=json.loads(hf_config), batch=batch, seq=seq))
