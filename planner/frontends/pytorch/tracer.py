"""Records the ATen ops of one forward pass, below autocast and before PyTorch decomposes them.

`torch.export` is not used, because it loses custom backward functions and spends a quarter of a second on each layer.
Here PyTorch's meta kernels give each distinct call's result type once, so a repeated layer costs only its Python.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from planner.errors import CaptureError
from planner.frontends.builder import Builder, Value
from planner.frontends.constants import array_of, from_array
from planner.frontends.pytorch import complex_numbers, opaque
from planner.frontends.pytorch.aten import TRANSLATORS, Call
from planner.frontends.pytorch.complex_numbers import Pair
from planner.frontends.pytorch.formulas import FORMULAS
from planner.frontends.pytorch.outcomes import Outcome, Outcomes, mapped
from planner.frontends.pytorch.traced import Contents, Traced, keeping_gradient, type_of
from planner.rules.opaque import FOURIER
from planner.rules.sources import MAX_CONSTANT_ELEMENTS

MAX_CALLS = 400_000
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "generator")
_CHECKS = ("_assert_async", "_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range_for_size", "_print")
_DATA_DEPENDENT = ("nonzero", "masked_select", "unique_consecutive", "_unique2", "unique_dim", "bincount", "argwhere")
_ALONG_DIM = (
    *("argmax", "argmin", "cumsum", "gather", "index_select", "topk", "unfold"),
    *("softmax", "log_softmax", "_softmax", "_log_softmax"),
)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """That of the CPU's fused attention gives the probabilities in place of their log-sum-exp."""
    found = core_aten_decompositions().items()
    return {func: formula for func, formula in found if "flash_attention" not in func.name()}


def _selects_by_mask(name: str, args: Any) -> bool:
    return name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])


def _repeats_by_counts(name: str, args: Any) -> bool:
    return name == "repeat_interleave" and (len(args) == 1 or isinstance(args[1], torch.Tensor))


def _are_known(args: Any) -> bool:
    return all(array_of(item.contents.read()) is not None for item in tree_leaves(args) if isinstance(item, Traced))


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder = Builder()
        self.device = device
        self.first_values: dict[int, Value] = {}
        """By the id of a real tensor, what it held when the model first read it."""
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._outcomes = Outcomes()
        self._calls = 0
        self._guards: list[Value] = []

    def wrap(self, value: Value, strides: tuple[int, ...] | None = None, parent: Contents | None = None) -> Traced:
        return Traced(Contents(self.builder, value, parent), strides, self.device)

    def stand_in(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        """Makes `value` take the place of a real tensor, by whatever route the model reaches it."""
        self.first_values[id(tensor)] = value
        self._stand_ins[id(tensor)] = tensor, self.like(tensor, value)
        return self._stand_ins[id(tensor)][1]

    def like(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        return self._as_complex(self.wrap(value)) if tensor.is_complex() else self.wrap(value)

    def _as_complex(self, pairs: Traced) -> torch.Tensor:
        with self:
            return torch.view_as_complex(pairs)

    def traced(self, item: Any) -> Any:
        """Real tensors that are neither inputs nor the model's state are constants."""
        if not isinstance(item, torch.Tensor) or isinstance(item, Traced | Pair):
            return item
        if id(item) in self._stand_ins:
            return self._stand_ins[id(item)][1]
        kind = type_of(item)
        if item.requires_grad or (item.is_meta and item.numel()) or item.numel() > MAX_CONSTANT_ELEMENTS:
            reason = "needs a gradient" if item.requires_grad else "has no elements" if item.is_meta else "is large"
            raise CaptureError(
                f"it uses a {kind} tensor that {reason}, but is no input, parameter or buffer. Register it as one."
            )
        with torch.utils._python_dispatch._disable_current_modes():
            real = torch.empty(item.shape) if item.is_meta else item.cpu()
            real = torch.view_as_real(real) if real.is_complex() else real
            array = (real.double() if real.is_floating_point() else real).numpy()
        return self.stand_in(item, from_array(self.builder, array, kind.dtype))

    def value_of(self, tensor: torch.Tensor) -> Value:
        with self:
            traced: Traced = self.traced(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        return traced.contents.read()

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise CaptureError(f"it runs more than {MAX_CALLS:,} ops, which is the limit. Shorten its Python loops.")
        if isinstance(func, HigherOrderOperator):
            if func.__name__ != "cond":
                raise CaptureError(f"{func.__name__} takes a function, which a graph cannot hold. Use ordinary ops.")
            return self._both_branches(*args)
        name = func._opname
        if name in _CHECKS:
            return None
        if func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        given = args
        args = mapped(self.traced, args)
        kwargs = {key: mapped(self.traced, item) for key, item in (kwargs or {}).items()}
        if name in complex_numbers.MAKERS or (any(isinstance(item, Pair) for item in args) and name not in FOURIER):
            with self:
                return complex_numbers.on_parts(func, args, kwargs)
        if name in ("item", "_local_scalar_dense", "is_nonzero"):
            return bool(args[0].numpy().item()) if name == "is_nonzero" else args[0].numpy().item()
        if name == "equal":
            return args[0].shape == args[1].shape and bool((args[0].numpy() == args[1].numpy()).all())
        if name in _DATA_DEPENDENT or _selects_by_mask(name, args) or _repeats_by_counts(name, args):
            return self._on_constants(func, args, kwargs)
        if not func._schema.is_mutable or (name in TRANSLATORS and "out" not in kwargs):
            return self._call(func, args, kwargs)
        return self._mutate(func, args, kwargs, given)

    def _both_branches(self, holds: Any, chosen: Any, other: Any, operands: Any) -> Any:
        """`torch.cond`: both branches run, and `where` keeps the value and the gradient of one."""
        condition = self.builder.reshape(self.builder.cast(self.value_of(holds), "bool"), ())
        results = []
        for branch, taken in ((chosen, condition), (other, self.builder.op("logical_not", condition))):
            self._guards.append(self.builder.op("cast", taken, dtype="bool"))
            with self:
                results.append(branch(*operands))
            self._guards.pop()
        with self:
            return tree_map(lambda first, second: torch.where(self.wrap(condition), first, second), *results)

    def _read(self, item: Any) -> Any:
        if not isinstance(item, Traced | Pair):
            return item
        value = item.contents.read() if isinstance(item, Traced) else self.value_of(item)
        value = value if torch.is_grad_enabled() else self.builder.detach(value)
        for guard in self._guards:
            if value.varying and value.serial < guard.serial:
                # A branch that is not taken may give NaN, which must not reach the gradients of what it read.
                value = self.builder.op("where", guard, value, self.builder.detach(value))
        return value if isinstance(item, Traced) else opaque.Complex(value)

    def _on_constants(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an op whose result's shape depends on elements, which must therefore be known."""
        if func._opname == "index":
            with self:
                parts = [
                    index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]
                    for index in args[1]
                ]
                return func(args[0], [index for part in parts for index in part])
        if func._opname == "repeat_interleave" and len(args) > 1:
            x, counts, *given = args
            with self:
                x, dim = (x, given[0]) if given and given[0] is not None else (x.flatten(), 0)
                return x.index_select(dim, torch.repeat_interleave(counts.expand(x.shape[dim])))
        if not _are_known(args):
            raise CaptureError(
                f"the shape of {func._opname}'s result depends on the data, and a plan needs fixed shapes. "
                "Keep the shape and mask with torch.where."
            )
        return self._run_for_real(func, args, kwargs)

    def _run_for_real(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        real = mapped(lambda item: torch.from_numpy(item.numpy()) if isinstance(item, Traced) else item, args)
        return mapped(self.traced, func(*real, **{key: item for key, item in kwargs.items() if key != "device"}))

    def _mutate(self, func: OpOverload, args: Any, kwargs: dict[str, Any], given: Any) -> Any:
        name = func._opname
        if has_out := "out" in kwargs:
            target = kwargs.pop("out")
        else:
            target, name = args[0], f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        functional = getattr(torch.ops.aten, name, None) if func.namespace == "aten" else None
        if functional is None or not isinstance(target, Traced) or (name == func._opname and not has_out):
            raise CaptureError(f"{func.name()} changes its arguments in a way that cannot be followed. Use a pure op.")
        with self:
            result = functional(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            with torch._C._DisableTorchDispatch():
                target.as_strided_(result.shape, result.stride())
            target.contents = result.contents
        else:
            self._write(target, result.contents.read())
        return given[0] if target is args[0] else target

    def _write(self, target: Traced, new: Value) -> None:
        old = target.contents.read()
        new = self.builder.expand(self.builder.cast(new, old.dtype), old.shape)
        target.contents.write(new if torch.is_grad_enabled() else keeping_gradient(self.builder, new, old))

    def _call(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func._opname
        translator = None if opaque.has_user_rule(func) or func.namespace != "aten" else TRANSLATORS.get(name)
        if name in ("einsum", "tensordot"):
            # On the CPU, autocast acts on the products inside these ops rather than on the ops themselves.
            with torch.overrides.enable_reentrant_dispatch():
                if torch.is_autocast_enabled("cpu"):
                    return self._decomposed(func, args, kwargs)
        if translator and name in _ALONG_DIM and args[0].ndim == 0:
            return self._on_scalar(func, args, kwargs)
        if not translator and not opaque.can_run(func):
            return self._decomposed(func, args, kwargs)
        outcomes = self._outcomes.of(func, args, kwargs)
        if isinstance(outcomes, Outcome) and outcomes.is_same and not func._schema.is_mutable and name != "detach":
            return args[0]
        several = not isinstance(outcomes, Outcome)
        listed = [outcomes] if isinstance(outcomes, Outcome) else outcomes
        strides = args[0].stride() if args and isinstance(args[0], Traced) else ()
        call = Call(self.builder, [outcome.type for outcome in listed], name, func._overloadname, strides)
        values = mapped(self._read, args)
        options = {key: mapped(self._read, item) for key, item in kwargs.items() if key not in _PLACEMENT}
        results = translator(call, *values, **options) if translator else None
        if results is None:
            if not opaque.can_run(func):
                return self._decomposed(func, args, kwargs)
            results = opaque.translate(call, func, values, options)
        for position, new in call.writes.items():
            self._write(args[position], new)
        wrapped = []
        for outcome, value in zip(listed, [results] if isinstance(results, Value) else results, strict=True):
            assert value.shape == outcome.type.shape, f"{func.name()} gives {outcome.type}, not {value.type}"
            parent = args[0].contents if outcome.is_view and not self._guards else None
            result = self.wrap(self.builder.cast(value, outcome.type.dtype), outcome.strides, parent)
            wrapped.append(self._as_complex(result) if outcome.strides is None else result)
        if func._schema.is_mutable:
            self._write(args[0], self.value_of(wrapped[0]))
            return args[0]
        return (wrapped if len(func._schema.returns) == 1 else tuple(wrapped)) if several else wrapped[0]

    def _on_scalar(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch lets ops that take a dim treat a scalar as a vector of one."""
        outcomes = self._outcomes.of(func, args, kwargs)
        with self:
            results = func(*(torch.atleast_1d(x) if isinstance(x, Traced) else x for x in args), **kwargs)
            if isinstance(outcomes, Outcome):
                return results.reshape(outcomes.type.shape)
            return tuple(result.reshape(each.type.shape) for result, each in zip(results, outcomes, strict=True))

    def _decomposed(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            formula = FORMULAS.get(func._opname) if func.namespace in ("aten", "torch_nn") else None
            result = (formula or func.decompose)(*args, **kwargs)
            if result is NotImplemented and func in _decompositions():
                result = _decompositions()[func](*args, **kwargs)
        if result is NotImplemented and func.namespace == "aten" and opaque.is_pure(func) and _are_known(args):
            return self._run_for_real(func, args, kwargs)
        if result is NotImplemented:
            raise CaptureError(
                f"{func.name()} has no rule and is not among the pure ops that may run without one. "
                "If it is pure, give it a rule with shardwright.register_rule."
            )
        return result
