"""Captures a transformers model from its config alone, with the usual inputs and loss of its task."""

import dataclasses
import difflib
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import huggingface_hub.constants
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.models.auto import modeling_auto
from transformers.utils.import_utils import is_kernels_available

from planner.errors import CaptureError, InvalidInputError, ShardwrightError, suggestion
from planner.frontends.hub import read_config
from planner.frontends.pytorch.capturing import ONE_AT_A_TIME, capture
from planner.frontends.untrusted_config import checked_config
from planner.graph.schema import Graph
from planner.request import ModelSpec

MAX_MODULES = 100_000
_TASKS = {
    "causal_lm": "CAUSAL_LM",
    "seq2seq_lm": "SEQ_TO_SEQ_CAUSAL_LM",
    "speech_seq2seq": "SPEECH_SEQ_2_SEQ",
    "masked_lm": "MASKED_LM",
    "image_classification": "IMAGE_CLASSIFICATION",
    "sequence_classification": "SEQUENCE_CLASSIFICATION",
    "token_classification": "TOKEN_CLASSIFICATION",
    "question_answering": "QUESTION_ANSWERING",
    "audio_classification": "AUDIO_CLASSIFICATION",
}
_MISSPELT_RATIO = 0.73
"""The least likeness of two keys; that of `num_layers` and `num_hidden_layers` is 0.74."""
_ANSWER_SPAN = ("start_positions", "end_positions")


class _Example(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.int64
    seq_dim: int | None = None


def capture_spec(spec: ModelSpec, train: bool = True) -> Graph:
    """With `train` the graph gives the loss. Otherwise the model is in eval mode, takes no labels and gives logits."""
    settings = checked_config(read_config(spec.name) if spec.name else dict(spec.hf_config or {}))
    with ONE_AT_A_TIME, _sealed():
        model, task = _build(settings, spec.task, spec.dtype)
        examples = _inputs(model, task, spec)
        if train:
            examples |= _labels(model, task, spec, examples)
        elif model.config.is_encoder_decoder and task in ("seq2seq_lm", "speech_seq2seq"):
            examples["decoder_input_ids"] = _labels(model, task, spec, examples)["labels"]
        kwargs = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype, _) in examples.items()}
        logits = ("start_logits", "end_logits") if task == "question_answering" else ("logits",)
        graph = capture(model.train(train), kwargs=kwargs, outputs=() if train else logits)
    if train and graph.outputs[0] != "loss":
        raise CaptureError(f"{graph.name} computes no loss. Use shardwright.capture with a loss function.")
    inputs = (
        source.model_copy(update={"batch_dim": 0, "seq_dim": examples[source.name].seq_dim}) for source in graph.inputs
    )
    return graph.model_copy(update={"inputs": tuple(inputs), "name": (spec.name or graph.name or "")[-200:]})


@contextmanager
def _sealed() -> Iterator[None]:
    """Nothing that a config names is read or fetched, and no hub kernel is loaded."""

    def refuse(source: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidInputError(f"The model refers to {source!r:.100}, which is not read. Spell it out in the config.")

    built = itertools.count()

    def count(module: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
        if next(built) > MAX_MODULES:
            raise InvalidInputError(f"The config makes more than {MAX_MODULES:,} modules, which is the limit.")

    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        stack.enter_context(patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True))
        stack.enter_context(patch.object(transformers.PreTrainedConfig, "get_config_dict", staticmethod(refuse)))
        if is_kernels_available():
            # Merely importing some models loads a kernel from the hub's cache.
            stack.enter_context(patch.object(hub_kernels, "get_kernel_hub", refuse))
            stack.enter_context(patch("kernels.get_kernel", refuse))
        stack.enter_context(torch.nn.modules.module.register_module_module_registration_hook(count))
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        yield


def _class_names(task: str, model_type: str) -> tuple[str, ...]:
    names = getattr(modeling_auto, f"MODEL_FOR_{_TASKS[task]}_MAPPING_NAMES").get(model_type, ())
    return (names,) if isinstance(names, str) else tuple(names)


def _choose_task(config: Any, model_type: str, wanted: str | None) -> str:
    offered = [task for task in _TASKS if _class_names(task, model_type)]
    if not offered or (wanted and wanted not in offered):
        lack = f"no task {wanted}, only {offered}" if offered else "no task with known inputs"
        raise InvalidInputError(f"A {model_type} model has {lack}. Build it yourself and use shardwright.capture.")
    saved = [task for task in offered if set(_class_names(task, model_type)) & set(config.architectures or ())]
    # Encoders and encoder-decoders also have a decoder-only class, which is rarely what their config means.
    if len(offered) > 1 and {"masked_lm", "seq2seq_lm", "speech_seq2seq"} & set(offered):
        offered = [task for task in offered if task != "causal_lm" or getattr(config, "is_decoder", False)]
    return wanted or (saved or offered)[0]


def _refuse_misspelt_sizes(settings: dict[str, Any], config_class: Any) -> None:
    """transformers ignores an unknown key, so a config written by hand would silently get the default size."""
    if settings.keys() & {"transformers_version", "architectures"}:
        return
    aliases = config_class.attribute_map
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    given = {aliases.get(key, key) for key in settings}
    left = [name for name, value in defaults.items() if type(value) is int and aliases.get(name, name) not in given]
    known = {*defaults, *aliases, *aliases.values(), *dir(config_class)}
    for key in (key for key, value in settings.items() if type(value) is int and key not in known):
        if near := difflib.get_close_matches(key[:100], left, n=1, cutoff=_MISSPELT_RATIO):
            raise InvalidInputError(
                f"A {config_class.model_type} config has no {key!r:.100}, so {near[0]} would keep its default of "
                f"{defaults[near[0]]}. Did you mean {near[0]!r}?"
            )


def _build(settings: dict[str, Any], wanted_task: str | None, dtype: str | None) -> tuple[Any, str]:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise InvalidInputError(
            f"transformers {transformers.__version__} has no model_type {model_type!r:.100}, "
            "and remote code is never run."
            f"{suggestion(str(model_type)[:100], transformers.CONFIG_MAPPING.keys())} "
            "For your own class, use shardwright.capture."
        )
    try:
        _refuse_misspelt_sizes(settings, transformers.CONFIG_MAPPING[model_type])
        config = transformers.AutoConfig.for_model(**settings)
        task = _choose_task(config, model_type, wanted_task)
        names = _class_names(task, model_type)
        model_class = getattr(
            transformers, next((name for name in names if name in (config.architectures or ())), names[0])
        )
        if not isinstance(config, model_class.config_class):
            config = config.get_text_config()
        config.get_text_config().use_cache = False
        with torch.device("meta"):
            return model_class._from_config(config, dtype=dtype or config.dtype), task
    except ShardwrightError:
        raise
    except Exception as error:
        raise InvalidInputError(f"The config does not make a {model_type} model: {error!s:.500}") from error


def _tokens(spec: ModelSpec, length: int | None) -> _Example:
    if length is None:
        raise InvalidInputError("This model needs a sequence length. Give `seq` (--seq on the command line).")
    return _Example((spec.batch, length), seq_dim=1)


def _inputs(model: Any, task: str, spec: ModelSpec) -> dict[str, _Example]:
    config, name = model.config, model.main_input_name
    if task == "image_classification":
        vision = getattr(config, "vision_config", config)
        size = spec.image_size or getattr(vision, "image_size", None) or 224
        sides = (size, size) if isinstance(size, int) else tuple(size)
        return {"pixel_values": _Example((spec.batch, getattr(vision, "num_channels", 3), *sides), model.dtype)}
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return {name: _Example((spec.batch, config.num_mel_bins, 2 * config.max_source_positions), model.dtype)}
    if name not in ("input_ids", "input_values"):
        raise InvalidInputError(
            f"The shape of this model's {name} is not known. Use shardwright.capture with an example."
        )
    tokens = _tokens(spec, spec.seq)
    first = tokens._replace(dtype=model.dtype) if name == "input_values" else tokens
    return {name: first} | ({"attention_mask": tokens} if spec.padded else {})


def _labels(model: Any, task: str, spec: ModelSpec, inputs: dict[str, _Example]) -> dict[str, _Example]:
    if task in ("seq2seq_lm", "speech_seq2seq"):
        return {"labels": _tokens(spec, spec.target_seq or spec.seq)}
    if task in ("causal_lm", "masked_lm", "token_classification"):
        return {"labels": _tokens(spec, spec.seq)}
    if task == "question_answering":
        return dict.fromkeys(_ANSWER_SPAN, _Example((spec.batch,)))
    if getattr(model.config, "problem_type", None) in ("regression", "multi_label_classification"):
        return {"labels": _Example((spec.batch, model.config.num_labels), model.dtype)}
    return {"labels": _Example((spec.batch,), model.dtype if model.config.num_labels == 1 else torch.int64)}
