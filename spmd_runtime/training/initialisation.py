"""Gives values to a meta model's tensors, one module at a time, so that no rank holds the whole model."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from planner.errors import InvalidInputError
from spmd_runtime.kernels.draws import seed_from

Initialiser = Callable[[nn.Module], object]
_UNSET_BYTE = 0xAB


def initial_value(model: nn.Module, name: str, seed: int, init: Initialiser | None) -> Tensor:
    """The whole tensor. It depends on the seed and the name, and not on the plan or the rank.

    Its module and then each enclosing one is initialised, as `Module.apply` would, while only this tensor is real.
    """
    *path, attribute = name.split(".")
    chain = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    owner = chain[-1]
    table: dict[str, Any] = owner._parameters if attribute in owner._parameters else owner._buffers
    placeholder = getattr(owner, attribute)
    # Whatever else is real in these modules must not be initialised again.
    tables: list[dict[str, Any]] = [
        each for module in model.modules() for each in (module._parameters, module._buffers)
    ]
    saved = [dict(each) for each in tables]
    try:
        for each in tables:
            each.update({key: _like(real, real.to("meta")) for key, real in each.items() if _is_real(real)})
        table[attribute] = _like(placeholder, _unset(placeholder))
        with torch.random.fork_rng([]), torch.no_grad(), torch.device("cpu"):
            torch.default_generator.manual_seed(seed_from(seed, name))
            for depth in reversed(range(len(chain))):
                _reset(chain[: depth + 1])
            if not _reset_adapter(chain, name) and not init:
                raise InvalidInputError(
                    f"{name} belongs to a PEFT adapter on the meta device, and only plain LoRA is initialised there. "
                    "Pass `init=` to parallelize, or create the model on the CPU."
                )
            if init:
                for module in reversed(chain):
                    init(module)
        value: Tensor = getattr(owner, attribute).detach()
    finally:
        for each, old in zip(tables, saved, strict=True):
            each.update(old)
    if value.is_meta or _is_unset(value):
        raise InvalidInputError(
            f"{name} is on the meta device, and nothing gives it a value. Give {type(owner).__name__} a "
            "`reset_parameters` method, pass `init=` or `weights=` to parallelize, or create it on the CPU."
        )
    return value


def _reset(chain: list[nn.Module]) -> None:
    """Initialises the last module as its constructor does, and then by the nearest `_init_weights` around it."""
    for method in ("reset_parameters", "_reset_parameters"):
        if hasattr(chain[-1], method):
            getattr(chain[-1], method)()
    for module in reversed(chain):
        if callable(hook := getattr(module, "_init_weights", None)):
            if inspect.signature(hook).parameters:
                hook(chain[-1])
            elif module is chain[-1]:
                hook()
            return


def _reset_adapter(chain: list[Any], name: str) -> bool:
    """PEFT starts an adapter as no change, unlike the linear layers inside it. False if that cannot be repeated."""
    parts = name.split(".")
    for layer, child, adapter in zip(chain, parts, parts[1:], strict=False):
        if child in getattr(layer, "adapter_layer_names", ()):
            config = next((each.peft_config[adapter] for each in chain if hasattr(each, "peft_config")), None)
            kind = getattr(config, "init_lora_weights", None)
            if kind not in (True, False, "gaussian") or getattr(config, "use_dora", False):
                return False
            layer.reset_lora_parameters(adapter, kind)
    return True


def _is_real(tensor: Tensor | None) -> bool:
    return tensor is not None and not tensor.is_meta


def _like(original: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values


def _unset(placeholder: Tensor) -> Tensor:
    tensor = torch.empty(placeholder.shape, dtype=placeholder.dtype, device="cpu")
    if tensor.is_floating_point():
        return tensor.fill_(torch.nan)
    tensor.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    return tensor


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor.reshape(-1).view(torch.uint8) == _UNSET_BYTE).all())
