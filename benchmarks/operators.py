"""PyTorch's own samples of every operator, captured and run under a random plan, against eager PyTorch.

    python -m benchmarks.operators [--dtype float64] [--values given ties zeros ...] [--only NAME ...]

It compares results, or a loss over them and its gradients. Random ops, empty tensors and samples for which PyTorch
gives no finite answer are left out. It runs in a clone, and its exit status is 1 if any result is wrong.
"""

import argparse
import random
import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import shardwright
from tests.planner.frontends.comparing import Function, weighted_sum
from tests.support import random_plan

SAMPLES_PER_OP = 25
MESHES = ((2,), (3,), (2, 2))
VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    "given": torch.clone,
    "ties": lambda x: (x / 4).round(),
    "zeros": torch.zeros_like,
    "large": lambda x: 200 * x,
    "infinite": lambda x: x.masked_fill(x < -3, -torch.inf),
}
TOLERANCES = {torch.bfloat16: 0.06, torch.float16: 0.01, torch.float32: 1e-3}
_UNREPEATABLE = re.compile(
    r"rand|empty|dropout|normal\b|lowrank|bernoulli|multinomial|exponential|uniform|cauchy|geometric|rrelu|fractional"
    r"|multi_head"
)


def _real(results: Any) -> list[Tensor]:
    tensors = [each for each in tree_leaves(results) if isinstance(each, Tensor)]
    return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in tensors]


def outcome(op: Any, sample: Any, values: str, tolerance: float, seed: int) -> str:
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    given = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    if (
        not given
        or sample.kwargs.get("dropout_p")
        or any(x.layout != torch.strided or not x.numel() for x in given.values())
    ):
        return "left out"
    tensors = {
        f"tensors.{number}": VALUES[values if x.is_floating_point() else "given"](x.detach()).requires_grad_(
            x.requires_grad
        )
        for number, x in enumerate(given.values())
    }

    def call(*operands: Tensor) -> tuple[Tensor, ...]:
        placed = dict(enumerate(leaves)) | dict(zip(given, operands, strict=True))
        first, args, kwargs = tree_unflatten(placed.values(), structure)
        return tuple(_real(op.op(first, *args, **kwargs)))

    try:
        results = call(*(x.clone() for x in tensors.values()))
        loss = weighted_sum(results)
        if trains := loss.requires_grad:
            loss.backward()
    except Exception:
        return "left out"
    expected = {f"grad.{name}": x.grad for name, x in tensors.items() if x.grad is not None} | {"loss": loss.detach()}
    if not all(x.numel() for x in results) or not all(x.isfinite().all() for x in expected.values()):
        return "left out"
    try:
        graph = shardwright.capture(Function(call), tuple(tensors.values()), loss=weighted_sum if trains else None)
    except shardwright.CaptureError:
        return "refused"
    plan = random_plan(graph, MESHES[seed % len(MESHES)], seed, mode="train" if trains else "infer")
    found = shardwright.simulate(plan, {name: x.detach() for name, x in tensors.items()})
    # Rounding errors of 16-bit results add up in the loss.
    scale = 1 + (tolerance > 1e-3) * sum(float(x.detach().double().abs().sum()) for x in results) ** 0.5
    for name, right in (expected if trains else dict(zip(graph.outputs, results, strict=False))).items():
        ours = found.get(name, torch.zeros_like(right))
        if ours.dtype != right.dtype or not torch.allclose(ours, right, tolerance, tolerance * scale):
            return "wrong"
    return "right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="float64")
    parser.add_argument("--values", nargs="+", choices=list(VALUES), default=list(VALUES))
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype, totals = getattr(torch, arguments.dtype), Counter[str]()
    for op in op_db:
        is_chosen = op.full_name in (arguments.only or [op.full_name]) and not _UNREPEATABLE.search(op.name)
        if is_chosen and dtype in op.supported_dtypes("cpu"):
            samples = list(op.sample_inputs("cpu", dtype, op.supports_autograd and dtype.is_floating_point))
            random.Random(0).shuffle(samples)
            counts = Counter(
                outcome(op, sample, values, TOLERANCES.get(dtype, 1e-5), seed)
                for values in arguments.values
                for seed, sample in enumerate(samples[:SAMPLES_PER_OP])
            )
            totals += counts
            if counts["wrong"] or counts["refused"]:
                print(op.full_name, dict(counts), flush=True)
    print("All samples", dict(totals))
    raise SystemExit(bool(totals["wrong"]))


if __name__ == "__main__":
    main()
