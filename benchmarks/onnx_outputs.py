"""Sharded outputs of ONNX files against onnxruntime's, for the searched plan and for random legal plans.

    python -m benchmarks.onnx_outputs FILE... --batch N [--seq N]

`--seq` is used for the files that take integers. A FILE of the form `hf:OWNER/NAME` is that model's `onnx/model.onnx`.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import shardwright
from planner.graph.schema import Input
from tests.support import cluster_of, random_plan

MESHES = ((2, 2), (2, 3))
TOLERANCE = 1e-4


def example(source: Input, random: np.random.Generator) -> np.ndarray:
    """Masks pad each row to another length."""
    if source.type.is_float:
        return random.normal(size=source.shape).astype(source.dtype)
    if "mask" in source.name:
        length = source.shape[-1]
        return (np.arange(length) < random.integers(1, length + 1, (*source.shape[:-1], 1))).astype(source.dtype)
    return random.integers(2 if "type" in source.name else 50, size=source.shape).astype(source.dtype)


def compare(name: str, batch: int, seq: int | None) -> bool:
    path = hf_hub_download(name.removeprefix("hf:"), "onnx/model.onnx") if name.startswith("hf:") else name
    model = onnx.load(path, load_external_data=False)
    takes_tokens = model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT64
    start_s = time.process_time()
    graph = shardwright.load_onnx(path, batch=batch, seq=seq if takes_tokens else None)
    load_s, random = time.process_time() - start_s, np.random.default_rng(0)
    inputs = {source.name: example(source, random) for source in graph.inputs}
    wanted = dict(zip(graph.outputs, onnxruntime.InferenceSession(path).run(None, inputs), strict=True))
    plans = [shardwright.plan({"graph": graph, "cluster": cluster_of(devices), "mode": "infer"}) for devices in (4, 6)]
    plans += [random_plan(graph, mesh, 0, mode="infer") for mesh in MESHES]
    tensors = {**shardwright.load_onnx_weights(path), **inputs}
    error = max(
        np.abs(found[output].numpy() - values).max() / np.abs(values).max()
        for found in (shardwright.simulate(plan, tensors) for plan in plans)
        for output, values in wanted.items()
    )
    counts = Counter(op.op for op in graph.ops)
    coarse = ", ".join(f"{counts[op]} {op}" for op in ("attention", "layer_norm", "rms_norm", "conv") if counts[op])
    print(
        f"| {Path(name).name} | {len(model.graph.node)} | {len(graph.ops)} ({coarse}) | {load_s:.1f} | {error:.1e} |",
        flush=True,
    )
    return bool(error <= TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--seq", type=int)
    arguments = parser.parse_args()
    print("| Model | ONNX nodes | Graph ops | Reading, CPU s | Largest error / largest output |\n|---|---|---|---|---|")
    agreements = [compare(name, arguments.batch, arguments.seq) for name in arguments.files]
    return int(not all(agreements))


if __name__ == "__main__":
    raise SystemExit(main())
