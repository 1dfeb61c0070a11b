"""Finds a transformers model's tensors in files that name or arrange them as an earlier release did."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from spmd_runtime.tiles import slices
from spmd_runtime.training.regions import Box
from spmd_runtime.training.tensor_files import Stored


class Converted(NamedTuple):
    """A tensor that is put together from several stored ones, as a layer's experts are."""

    model: Any
    name: str
    shape: tuple[int, ...]
    converter: Any
    parts: Mapping[str, list[Stored]]
    """By the converter's source pattern."""

    def read(self, box: Box | None = None) -> Tensor:
        converter = self.converter
        patterns = [pattern for pattern in converter.source_patterns if pattern in self.parts]
        tensors = {pattern: [part.read() for part in self.parts[pattern]] for pattern in patterns}
        for operation in converter.operations:
            tensors = operation.convert(
                tensors,
                source_patterns=converter.source_patterns,
                target_patterns=converter.target_patterns,
                full_layer_name=self.name,
                model=self.model,
                config=self.model.config,
            )
        result: Any = next(found for target, found in tensors.items() if target in self.name)
        whole: Tensor = result[0] if isinstance(result, list) else result
        return whole[slices(box or ())]


def under_model_names(model: nn.Module, stored: Mapping[str, Stored]) -> dict[str, Stored | Converted]:
    """The files may be those of the first transformers model inside `model`, before PEFT wrapped its layers."""
    inner = next(((path, each) for path, each in model.named_modules() if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        return dict(stored)
    prefix, state = f"{inner[0]}.".lstrip("."), inner[1].state_dict()
    names = {name.replace(".base_layer.", "."): name for name in state}
    found = _converted(inner[1], {plain: state[name] for plain, name in names.items()}, stored)
    return {prefix + names[name] if name in names else name: tensor for name, tensor in found.items()}


def _converted(model: Any, state: dict[str, Tensor], stored: Mapping[str, Stored]) -> dict[str, Stored | Converted]:
    """Follows the table of conversions that `from_pretrained` uses."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    found: dict[str, Stored | Converted] = {}
    parts: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=_naturally):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            found[key] = stored[key]
        elif pattern is None:
            found[name] = stored[key]
        else:
            parts[name][pattern].append(stored[key])
    for first, sources in parts.items():
        converter = next(each for each in converters if next(iter(sources)) in each.source_patterns)
        for target in converter.target_patterns:
            if (name := first.replace(converter.target_patterns[0], target)) in state:
                found[name] = Converted(model, name, tuple(state[name].shape), converter, sources)
    return found


def _naturally(key: str) -> str:
    """Expert 10 comes after expert 9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), key)
