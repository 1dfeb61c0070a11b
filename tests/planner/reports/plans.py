"""Small plans for the reports' tests."""

from functools import cache

import shardwright
from tests.support import graph_of, random_plan

HOSTILE = ("<script>alert(1)</script>", "[bold]x[/bold]", "=1+1", 'a"b\x1b[2J\r\u202ec')


def mlp(batch=8, width=16, inner=32, names=("x", "w1", "w2", "up"), name="mlp"):
    x, w1, w2, up = names
    ops = [
        (up, "matmul", [x, w1]),
        ("hidden", "gelu", [up]),
        ("down", "matmul", ["hidden", w2]),
        ("loss", "mse_loss", ["down", "target"]),
    ]
    tensors = {x: [batch, width], "target": [batch, width]}, {w1: [width, inner], w2: [inner, width]}
    return {**graph_of(*tensors, ops), "name": name}


def transformer(layers=6, batch=8, seq=16, heads=4, width=32, vocabulary=50):
    parameters, ops, x = (
        {"embed.weight": [vocabulary, width]},
        [("embed", "embedding", ["embed.weight", "ids"])],
        "embed",
    )
    for layer in range(layers):
        at = f"layers.{layer}."
        parameters |= {at + "norm.weight": [width]} | {f"{at}{each}.weight": [width, width] for each in "qkvo"}
        ops.append((at + "norm", "rms_norm", [x, at + "norm.weight"]))
        for each in "qkv":
            ops += [
                (at + each, "matmul", [at + "norm", f"{at}{each}.weight"]),
                (f"{at}{each}_heads", "reshape", [at + each], {"shape": [batch, seq, heads, width // heads]}),
                (f"{at}{each}_first", "transpose", [f"{at}{each}_heads"], {"perm": [0, 2, 1, 3]}),
            ]
        ops += [
            (at + "attention", "attention", [f"{at}{each}_first" for each in "qkv"], {"causal": True}),
            (at + "back", "transpose", [at + "attention"], {"perm": [0, 2, 1, 3]}),
            (at + "merged", "reshape", [at + "back"], {"shape": [batch, seq, width]}),
            (at + "o", "matmul", [at + "merged", at + "o.weight"]),
            (at + "sum", "add", [x, at + "o"]),
        ]
        x = at + "sum"
    ops += [
        ("head", "matmul", [x, "embed.weight"], {"transpose_b": True}),
        ("loss", "cross_entropy", ["head", "labels"]),
    ]
    inputs = {name: {"shape": [batch, seq], "dtype": "int64"} for name in ("ids", "labels")}
    return {**graph_of(inputs, parameters, ops), "name": "tiny"}


def large_mlp():
    return mlp(4096, 2048, 8192)


@cache
def planned(**recipe):
    """A transformer large enough for its splits to pay, on 4 devices."""
    graph = transformer(seq=1024, heads=8, width=1024)
    return shardwright.plan(graph=graph, cluster="h100-sxm:1x4", recipe=recipe)


def data_parallel():
    return planned(fsdp=4, recompute="full", micro_batch=2)


def pipelined():
    return planned(tp=2, pp=2, sequence_parallel=True, micro_batch=2, virtual_stages=1, recompute="none")


@cache
def hostile(seed=0):
    plan = random_plan(mlp(names=HOSTILE, name="=1+1<script>alert(2)</script>[bold]\x1b[2J"), (2, 2), seed)
    return plan.model_copy(update={"warnings": HOSTILE})
