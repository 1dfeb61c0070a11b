"""Runs a module once on tensors without elements, and turns what it did into a graph."""

import operator
import random
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from planner.errors import CaptureError
from planner.frontends.builder import Value, ancestry
from planner.frontends.finish import finish
from planner.frontends.pytorch.calling import Invocation, named_outputs
from planner.frontends.pytorch.functions import following_custom_functions
from planner.frontends.pytorch.traced import Traced, type_of
from planner.frontends.pytorch.tracer import Tracer
from planner.graph.schema import Buffer, Graph, Input, Parameter

RANDOM_RETRIES = 8
ONE_AT_A_TIME = threading.RLock()
"""Capture changes settings that hold for the whole process."""


def capture(
    model: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[..., torch.Tensor] | None = None,
    outputs: Sequence[str] = (),
) -> Graph:
    """The graph of `model(*args, **kwargs)` in its current train or eval mode. Weights and inputs may be on `meta`.

    `loss` gets the model's result, then any arguments that `forward` has no place for and any that it names itself, as
    in `capture(model, (images, labels), loss=F.cross_entropy)`. Without it, a scalar result or a result's `loss` is the
    loss. A graph with a loss has no other outputs, except those named in `outputs`.
    """
    if not isinstance(model, torch.nn.Module):
        raise CaptureError(f"capture needs a torch.nn.Module, not {type(model).__name__}.")

    def run() -> Graph:
        return _capture_once(model, Invocation(model, args, kwargs or {}, loss), outputs)

    before, graph = _host_random_state(), run()
    if _host_random_state() != before and any(run() != graph for _ in range(RANDOM_RETRIES)):
        raise CaptureError(
            f"{graph.name} depends on Python's or NumPy's random numbers, and a plan would repeat one draw for ever. "
            "Draw with torch, pass the draw as an input, or turn it off."
        )
    return graph


def _host_random_state() -> object:
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]


def _capture_once(model: torch.nn.Module, invocation: Invocation, outputs: Sequence[str]) -> Graph:
    devices = (tensor.device for tensor in model.parameters() if not tensor.is_meta)
    tracer = Tracer(next(devices, torch.device("cpu")))
    sources: list[Value] = []

    def declare_input(name: str, tensor: torch.Tensor) -> torch.Tensor:
        shape, dtype = type_of(tensor)
        source = Input(name=name, shape=shape, dtype=dtype, requires_grad=tensor.requires_grad)
        sources.append(tracer.builder.source(source))
        return tracer.like(tensor, sources[-1])

    with ONE_AT_A_TIME, _restoring(model), _below_autograd(), _as_in_export():
        invocation.replace_tensors(declare_input)
        state = _replace_state(model, tracer)
        _follow_scopes(model, tracer)
        _choose_plain_kernels(model)
        attributes = _tensor_attributes(model)
        try:
            with tracer, following_custom_functions(tracer):
                result, loss_value = invocation.run()
                found = named_outputs(result, loss_value, outputs)
                results = {name: tracer.value_of(tensor) for name, tensor in found.items()}
        except Exception as error:
            raise _explained(error, model, tracer.builder.scope) from error
        _refuse_hidden_state(tracer, attributes, _tensor_attributes(model))
        updates = _updates(model, tracer, state, results)
    enclosing = [name for name, module in model.named_modules() if next(module.children(), None) is not None]
    return finish([*sources, *state], results, updates, type(model).__name__[:200], enclosing)


@contextmanager
def _restoring(model: torch.nn.Module) -> Iterator[None]:
    """Whatever capture or `forward` sets on the modules is undone. Other containers may be frozen, so they are left."""
    tables = [vars(holder) for holder in (*model.modules(), *_configs(model))]
    containers = [
        *tables,
        *(item for table in tables for item in table.values() if isinstance(item, dict | list | set)),
    ]
    saved = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in containers]
    try:
        yield
    finally:
        for current, old in saved:
            if len(current) != len(old) or any(map(operator.is_not, _members(current), _members(old))):
                current.clear()
                (current.extend if isinstance(current, list) else current.update)(old)


def _members(container: dict[Any, Any] | list[Any] | set[Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _configs(model: torch.nn.Module) -> list[Any]:
    """The transformers configs of the model's parts."""
    configs = {id(config): config for module in model.modules() if (config := vars(module).get("config")) is not None}
    return [config for config in configs.values() if hasattr(config, "_attn_implementation")]


def _choose_plain_kernels(model: torch.nn.Module) -> None:
    """transformers offers equal implementations of attention and experts. These two are written in ordinary ops."""
    for config in _configs(model):
        config._experts_implementation_internal = "batched_mm"
        if config._attn_implementation not in (None, "eager"):
            config._attn_implementation_internal = "sdpa"


@contextmanager
def _below_autograd() -> Iterator[None]:
    """Without autograd's dispatch keys, coarse ops such as `linear` arrive whole. Grad mode still shows `no_grad`."""
    view_tracking = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    with torch.inference_mode(), torch.enable_grad(), torch._C._ExcludeDispatchKeyGuard(view_tracking):
        yield


@contextmanager
def _as_in_export() -> Iterator[None]:
    """Models skip checks of their data and fused kernels when they are being exported."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.compiler, "_is_compiling_flag", True))
        stack.enter_context(patch.object(torch.compiler, "_is_exporting_flag", True))
        stack.enter_context(patch.object(torch.backends.mha, "_is_fastpath_enabled", False))
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for check in ("_check_with", "_check_tensor_all_with"):
            stack.enter_context(patch.object(torch, check, _unless_traced(getattr(torch, check))))
        yield


def _unless_traced(check: Callable[..., None]) -> Callable[..., None]:
    return lambda error, holds, *message: None if isinstance(holds, Traced) else check(error, holds, *message)


def _replace_state(model: torch.nn.Module, tracer: Tracer) -> dict[Value, torch.Tensor]:
    """Puts a stand-in in the place of every parameter and buffer. Tied ones share theirs."""
    state = {}
    for kind, named in ((Parameter, model.named_parameters), (Buffer, model.named_buffers)):
        names: dict[torch.Tensor, list[str]] = {}
        for name, tensor in named(remove_duplicate=False):
            names.setdefault(tensor, []).append(name)
        for tensor, (name, *aliases) in names.items():
            if kind is Parameter and tensor.is_complex():
                raise CaptureError(f"{name} is a complex parameter. Store its view_as_real.")
            if torch.nn.parameter.is_lazy(tensor):
                raise CaptureError(f"{name} belongs to a lazy module and has no shape yet. Run the model once first.")
            trained = {"requires_grad": tensor.requires_grad} if kind is Parameter else {}
            value = tracer.builder.source(kind(name=name, aliases=aliases, **type_of(tensor)._asdict(), **trained))
            state[value] = tracer.stand_in(tensor, value)
            state[value]._is_param = kind is Parameter
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({key: tracer.traced(tensor) for key, tensor in table.items()})
    return state


def _follow_scopes(model: torch.nn.Module, tracer: Tracer) -> None:
    paths = {module: path for path, module in model.named_modules()}
    callers: list[str] = []

    def enter(module: torch.nn.Module, args: Any) -> None:
        callers.append(tracer.builder.scope)
        tracer.builder.scope = paths[module]

    def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
        tracer.builder.scope = callers.pop()

    for module, path in paths.items():
        if module._backward_hooks or module._backward_pre_hooks:
            raise CaptureError(f"{path or 'The model'} has a backward hook, which a plan would not run. Remove it.")
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(enter, prepend=True)
            module.register_forward_hook(leave)


def _updates(
    model: torch.nn.Module, tracer: Tracer, state: Mapping[Value, torch.Tensor], results: Mapping[str, Value]
) -> dict[str, Value]:
    """The new values of the buffers that `forward` changed in place or assigned."""
    updates = {}
    now = dict(model.named_buffers(remove_duplicate=False))
    for value, stand_in in state.items():
        assert value.source
        name = value.source.name
        if stand_in.is_complex() and now.get(name) is stand_in:
            continue
        new = tracer.value_of(now.get(name, stand_in))
        if new is value:
            continue
        if isinstance(value.source, Parameter):
            raise CaptureError(f"forward changes the parameter {name}. Make it a buffer, or change it between steps.")
        if new.type != value.type:
            raise CaptureError(
                f"forward turns the buffer {name} from {value.type} into {new.type}. Keep its type fixed."
            )
        with tracer.builder.inside(name.rpartition(".")[0]):
            updates[name] = tracer.builder.op("detach", new)
    if not updates:
        return updates
    # A cache that forward fills afresh and no checkpoint holds is no state, and would rule out micro-batches.
    read = {value.source.name for value in ancestry([*results.values(), *updates.values()]) if value.source}
    saved = model.state_dict(keep_vars=True)
    return {name: new for name, new in updates.items() if name in read or name in saved or _reads_data(new)}


def _tensor_attributes(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{key}".lstrip("."): item
        for path, module in model.named_modules()
        for key, item in vars(module).items()
        if isinstance(item, torch.Tensor) and not item.is_complex()
    }


def _refuse_hidden_state(tracer: Tracer, before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor]) -> None:
    """A plain attribute is a constant in the graph, so one that carries over to the next step would be reset."""
    for name, tensor in before.items():
        first = tracer.first_values.get(id(tensor))
        if first and first.constant and name in after and tracer.value_of(after[name]) is not first:
            raise CaptureError(f"forward reads and changes {name}, which is no buffer. Register it as one.")


def _reads_data(value: Value) -> bool:
    return any(isinstance(each.source, Input | Parameter) for each in ancestry([value]))


def _explained(error: Exception, model: torch.nn.Module, scope: str) -> CaptureError:
    """Names the module and the line of the model's own code."""
    ours = (
        str(Path(torch.__file__).parent),
        str(Path(__file__).parents[2]),
        f"{sysconfig.get_path('stdlib')}/contextlib",
    )
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    line = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    cause = str(error) if isinstance(error, CaptureError) else f"{type(error).__name__}: {error}"
    return CaptureError(f"Cannot capture {scope or type(model).__name__}{line}: {cause}")
