"""Synthetic graphs for the benchmarks."""

import random
from typing import Any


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
