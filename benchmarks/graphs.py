"""Graphs for the benchmarks."""

import json
import random
from pathlib import Path
from typing import Any

from cost_models import Cluster
from planner.graph.schema import Graph
from planner.planning import graph_of
from planner.request import ModelSpec, Request


def irregular(op_count: int, seed: int = 0, batch: int = 64, seq: int = 512) -> dict[str, Any]:
    """A network in which no block repeats: random widths, activations, norms, gates and skip connections."""
    draw = random.Random(seed)
    ops: list[dict[str, Any]] = []
    parameters: list[dict[str, Any]] = []
    widths = {"x": 512}

    def add(op: str, inputs: list[str], width: int) -> str:
        ops.append({"name": f"{op}{len(ops)}", "op": op, "inputs": inputs})
        widths[ops[-1]["name"]] = width
        return str(ops[-1]["name"])

    def weight(*shape: int) -> str:
        parameters.append({"name": f"w{len(parameters)}", "shape": shape, "dtype": "bfloat16"})
        return str(parameters[-1]["name"])

    def linear(x: str, width: int) -> str:
        return add("matmul", [x, weight(widths[x], width)], width)

    x = "x"
    while len(ops) < op_count - 8:
        inner, start = 64 * draw.randint(2, 40), x
        if draw.random() < 0.5:
            x = add(draw.choice(["layer_norm", "rms_norm"]), [x, weight(widths[x])], widths[x])
        hidden = add(draw.choice(["relu", "gelu", "tanh", "silu"]), [linear(x, inner)], inner)
        if draw.random() < 0.4:
            hidden = add("mul", [hidden, linear(x, inner)], inner)
        if draw.random() < 0.6:
            x = add("add", [start, linear(hidden, widths[start])], widths[start])
        else:
            x = linear(hidden, 64 * draw.randint(2, 24))
    loss = add("mse_loss", [linear(x, 512), "target"], 1)
    inputs = [{"name": name, "shape": [batch, seq, 512], "dtype": "bfloat16"} for name in ("x", "target")]
    return {"name": f"irregular {op_count}", "inputs": inputs, "parameters": parameters, "ops": ops, "outputs": [loss]}


def unet(batch: int, size: int, channels: int = 64, depth: int = 4) -> dict[str, Any]:
    """A U-Net for square images, with a per-pixel regression loss."""
    ops: list[dict[str, Any]] = []
    parameters: list[dict[str, Any]] = []

    def add(name: str, op: str, inputs: list[str], weight: tuple[int, ...] = (), **attrs: Any) -> str:
        if weight:
            parameters.append({"name": f"{name}.weight", "shape": weight, "dtype": "bfloat16"})
        ops.append({"name": name, "op": op, "inputs": inputs + [f"{name}.weight"] * bool(weight), "attrs": attrs})
        return name

    def block(name: str, x: str, before: int, after: int) -> str:
        for number, width in enumerate((before, after)):
            x = add(f"{name}.conv{number}", "conv", [x], (after, width, 3, 3), padding=1)
            x = add(f"{name}.norm{number}", "layer_norm", [x], (after, 1, 1), axis=[2, 3])
            x = add(f"{name}.relu{number}", "relu", [x])
        return x

    x, skips = block("down0", "image", 3, channels), []
    for level in range(1, depth + 1):
        skips.append(x)
        pooled = add(f"pool{level}", "max_pool", [x], kernel_size=2)
        x = block(f"down{level}", pooled, channels << (level - 1), channels << level)
    for level in reversed(range(depth)):
        width = channels << level
        wide = add(f"up{level}.widen", "conv_transpose", [x], (2 * width, width, 2, 2), strides=2)
        x = block(f"up{level}", add(f"up{level}.join", "concat", [skips.pop(), wide], axis=1), 2 * width, width)
    loss = add("loss", "mse_loss", [add("head", "conv", [x], (3, channels, 1, 1)), "target"])
    inputs = [{"name": name, "shape": [batch, 3, size, size], "dtype": "bfloat16"} for name in ("image", "target")]
    return {"name": f"U-Net {size}", "inputs": inputs, "parameters": parameters, "ops": ops, "outputs": [loss]}


def captured(config: dict[str, Any], batch: int, seq: int) -> Graph:
    return graph_of(Request(model=ModelSpec(hf_config=config, batch=batch, seq=seq), cluster=Cluster(device="cpu")))


def configs_in(folder: Path) -> dict[str, dict[str, Any]]:
    return {path.stem: json.loads(path.read_bytes()) for path in folder.glob("*.json")}
