"""Makes a Hugging Face config from anyone safe to build: an architecture of sane size, and nothing else."""

import re
from typing import Any

from planner.errors import InvalidInputError

FLOAT_TAG = "__float__"
"""transformers saves infinity, as in Mamba 2's `time_step_limit`, as {"__float__": "Infinity"}."""
MAX_DEPTH = 8
MAX_LIST_LENGTH = 100_000
_LIMITS = (
    (re.compile(r"(layer|block|depth|stage|level|codebook|quantizer|loop|recurrence)s?$"), 1024),
    (re.compile(r"(expert|head|group|label)s$"), 1 << 17),
    (re.compile(r"size|dim|len|position|embd|^[nd]_|^num_|channel|width|height|rank"), 1 << 26),
)
_ABOUT_LOADING = re.compile(r"^_|_implementation$|^auto_map$|^custom_pipelines$|^use_kernels$|^kernel_config$")
_ABOUT_OUTPUTS = ("output_attentions", "output_hidden_states", "return_dict", "torchscript", "use_cache")


def checked_config(config: dict[str, Any], path: str = "hf_config", depth: int = 0) -> dict[str, Any]:
    """A copy without the keys that choose code to load or results to keep."""
    if config.get("quantization_config"):
        raise InvalidInputError(
            f"{path}.quantization_config: quantized weights cannot be planned. Remove the key to plan without it."
        )
    uses_timm = config.get("use_timm_backbone") or str(config.get("model_type")).startswith("timm_")
    if uses_timm or isinstance(config.get("backbone"), str):
        raise InvalidInputError(
            f"{path} names a backbone that would be looked up elsewhere. Spell it out as `backbone_config`, "
            "or build the model yourself and use shardwright.capture."
        )
    return {
        key: _checked(item, key, f"{path}.{key}", depth)
        for key, item in config.items()
        if not _ABOUT_LOADING.search(key) and key not in _ABOUT_OUTPUTS
    }


def _checked(item: Any, key: str, path: str, depth: int) -> Any:
    if depth > MAX_DEPTH or (isinstance(item, list) and len(item) > MAX_LIST_LENGTH):
        raise InvalidInputError(f"{path:.200} nests deeper than {MAX_DEPTH} or has over {MAX_LIST_LENGTH} entries.")
    if key in ("id2label", "label2id"):
        return item
    if isinstance(item, dict) and item.get(FLOAT_TAG) in ("Infinity", "-Infinity", "NaN"):
        item = float(item[FLOAT_TAG])
    if isinstance(item, dict):
        return checked_config(item, path, depth + 1)
    if isinstance(item, list):
        return [_checked(part, key, path, depth + 1) for part in item]
    limit = next((limit for pattern, limit in _LIMITS if pattern.search(key)), None)
    if limit and isinstance(item, int | float) and abs(item) > limit:
        raise InvalidInputError(f"{path:.200} is {item}; the limit is {limit}.")
    return item
