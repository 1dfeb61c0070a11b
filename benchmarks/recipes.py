"""The search against the best hand-written recipe, both priced by the same cost model.

    python -m benchmarks.recipes MODELS_FOLDER [--only TEXT]

The folder holds the Hugging Face configs llama3_8b, llama3_70b and mixtral_8x7b. The grid has every dp, fsdp, tp, pp,
cp, ep, zero, sequence_parallel, micro_batch, virtual_stages and recompute; points are skipped only by lower bounds.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import shardwright
from benchmarks.graphs import captured, configs_in, irregular, unet
from planner.planning import prepare
from planner.request import Recipe, Request
from planner.search.attempt import Effort
from planner.search.context import Context
from planner.search.driver import Driver
from planner.search.space import Space, build_space, divisors

T5_3B = {"model_type": "t5", "d_model": 1024, "d_ff": 16384, "d_kv": 128, "num_heads": 32, "num_layers": 24}
T5_3B |= {"dtype": "bfloat16", "decoder_start_token_id": 0}
SMALL_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 262_144}
GPT2_XL = {"model_type": "gpt2", "n_embd": 1600, "n_head": 25, "n_layer": 48, "dtype": "bfloat16"}


class Case(NamedTuple):
    name: str
    graph: Callable[[], Any]
    cluster: dict[str, Any]
    is_irregular: bool


def cluster(nodes: int, device: str = "h100-sxm", **overrides: float) -> dict[str, Any]:
    return {"device": device, "nodes": nodes, "devices_per_node": 8, **overrides}


def cases(models: dict[str, dict[str, Any]]) -> list[Case]:
    def model(config: dict[str, Any], batch: int, seq: int) -> Callable[[], Any]:
        return lambda: captured(config, batch, seq)

    llama, slow = models["llama3_8b"], {"inter_node_gb_per_s": 3}
    return [
        Case("Llama-3 8B, 8 H100", model(llama, 16, 8192), cluster(1), False),
        Case("Llama-3 8B, batch 16, 64 H100", model(llama, 16, 8192), cluster(8), False),
        Case("Llama-3 8B, 32 H100, 3 GB/s between nodes", model(llama, 64, 4096), cluster(4, **slow), False),
        Case("Llama-3 8B, 8 H100 of 24 GiB", model(llama, 16, 8192), cluster(1, memory_gib=24), False),
        Case("Llama-3 70B, 64 A100", model(models["llama3_70b"], 128, 4096), cluster(8, "a100-80gb"), False),
        Case("Mixtral 8x7B, 32 H100", model(models["mixtral_8x7b"], 64, 4096), cluster(4), False),
        Case("GPT-2 XL, batch 4, 8 L40S", model(GPT2_XL, 4, 1024), cluster(1, "l40s"), True),
        Case(
            "1B, vocabulary 262k, 16 A100, 3 GB/s",
            model(llama | SMALL_LLAMA, 16, 2048),
            cluster(2, "a100-40gb", **slow),
            True,
        ),
        Case("1B, vocabulary 262k, 8 L40S", model(llama | SMALL_LLAMA, 8, 2048), cluster(1, "l40s"), True),
        Case("T5 3B, 16 A100, 3 GB/s between nodes", model(T5_3B, 32, 512), cluster(2, "a100-40gb", **slow), True),
        Case("T5 3B, 8 H100 of 10 GiB", model(T5_3B, 64, 512), cluster(1, memory_gib=10), True),
        Case("U-Net 4096x4096, batch 2, 8 H100", lambda: unet(2, 4096), cluster(1), True),
        Case("U-Net 2048x2048, batch 4, 16 A100", lambda: unet(4, 2048, 128), cluster(2, "a100-40gb"), True),
        Case("300 random ops, 8 L40S", lambda: irregular(300, batch=8, seq=256), cluster(1, "l40s"), True),
    ]


def degrees(devices: int) -> Iterator[dict[str, int]]:
    for pp, tp, cp, fsdp in itertools.product(divisors(devices), repeat=4):
        if devices % (used := pp * tp * cp * fsdp) == 0:
            for ep in divisors(devices // used * fsdp):
                yield {"dp": devices // used, "fsdp": fsdp, "tp": tp, "pp": pp, "cp": cp, "ep": ep}


def best_recipe_s(context: Context) -> float | None:
    grid = []
    for given, zero in itertools.product(degrees(context.links.cluster.device_count), range(4)):
        try:
            grid += build_space(context.workload, Recipe(**given, zero=zero), None).configurations  # type: ignore[arg-type]
        except shardwright.StrategyError:
            continue
    times = []
    for recompute, sequence_parallel in itertools.product(("none", "selective", "full"), (False, True)):
        recipe = Recipe(recompute=recompute, sequence_parallel=sequence_parallel)  # type: ignore[arg-type]
        driver = Driver(context, Space(list(dict.fromkeys(grid)), recipe, ""), Effort(), share=100)
        times += [best.step_time_s] if (best := driver.run().best) else []
    return min(times, default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    ratios: dict[bool, list[float]] = {False: [], True: []}
    print("| Case | Plan | Step, s | Gap | Best recipe / plan |\n|---|---|---|---|---|")
    for case in cases(configs_in(arguments.models)):
        if arguments.only in case.name:
            request = Request.model_validate({"graph": case.graph(), "cluster": case.cluster})
            plan = shardwright.plan(request)
            recipe_s, step_s = best_recipe_s(prepare(request, plan.graph)), plan.estimate.step_time_s
            ratios[case.is_irregular] += [recipe_s / step_s] if recipe_s else []
            ratio = f"{recipe_s / step_s:.3f}" if recipe_s else "no recipe fits"
            print(
                f"| {case.name} | {plan.parallelism.summary} | {step_s:.4g} | {plan.search.gap:.1%} | {ratio} |",
                flush=True,
            )
    for is_irregular, found in ratios.items():
        if found:
            print(
                f"Geometric mean, {'irregular' if is_irregular else 'regular'}: {statistics.geometric_mean(found):.3f}"
            )


if __name__ == "__main__":
    main()
