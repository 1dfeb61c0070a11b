"""Times `explain` and `compare` through the command line, and opens each report in headless Chromium.

    python -m benchmarks.reports MODELS FOLDER

MODELS holds Hugging Face configs. Plans, pages and screenshots go to FOLDER, and plans that are there are reused.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import shardwright

RUNS = 5
SEARCH_LIMIT_S = 40
PIPELINED_70B = {"dp": 8, "tp": 4, "pp": 4, "zero": 1, "virtual_stages": 2}
LANGUAGE_MODELS: dict[str, tuple[str, str, int, int, dict[str, int]]] = {
    "llama3_70b": ("llama3_70b", "h100-sxm:16x8", 128, 8192, {}),
    "llama3_70b_pipelined": ("llama3_70b", "h100-sxm:16x8", 128, 8192, PIPELINED_70B),
    "llama3_405b": ("llama3_405b", "h100-sxm:1024x8", 2048, 8192, {"fsdp": 64, "tp": 8, "pp": 16}),
    "mixtral_8x7b": ("mixtral_8x7b", "h100-sxm:8x8", 128, 4096, {}),
}
COMPARED = {"llama3_70b": "llama3_70b_pipelined", "llama3_405b": "llama3_405b"}


def unet_graph(batch: int = 2, size: int = 2048, width: int = 64, depth: int = 4) -> dict[str, Any]:
    """Two convolutions a level, pooling on the way down, and transposed convolutions and skips on the way up."""
    parameters: list[dict[str, Any]] = []
    ops: list[dict[str, Any]] = []

    def op(name: str, kind: str, *inputs: str, weight: list[int] | None = None, **attrs: Any) -> str:
        if weight:
            parameters.append({"name": f"{name}.weight", "shape": weight, "dtype": "bfloat16"})
        ops.append({"name": name, "op": kind, "inputs": [*inputs, *[f"{name}.weight"] * bool(weight)], "attrs": attrs})
        return name

    def level(name: str, x: str, before: int, after: int) -> str:
        for number, channels in ((1, before), (2, after)):
            x = op(f"{name}.conv{number}", "conv", x, weight=[after, channels, 3, 3], padding=1)
            x = op(f"{name}.relu{number}", "relu", x)
        return x

    x, skips = "image", []
    for number in range(depth):
        skips.append(level(f"down.{number}", x, width << number - 1 if number else 3, width << number))
        x = op(f"down.{number}.pool", "max_pool", skips[-1], kernel_size=2)
    x = level("middle", x, width << depth - 1, width << depth)
    for number in reversed(range(depth)):
        channels = width << number
        x = op(f"up.{number}.upsample", "conv_transpose", x, weight=[2 * channels, channels, 2, 2], strides=2)
        x = level(f"up.{number}", op(f"up.{number}.concat", "concat", skips.pop(), x, axis=1), 2 * channels, channels)
    op("loss", "mse_loss", op("head", "conv", x, weight=[3, width, 1, 1]), "target")
    inputs = [{"name": name, "shape": [batch, 3, size, size], "dtype": "bfloat16"} for name in ("image", "target")]
    return {"name": "U-Net", "inputs": inputs, "parameters": parameters, "ops": ops, "outputs": ["loss"]}


def open_in_chromium(page: Path, *options: str) -> tuple[str, list[str]]:
    """The page's DOM after its script has run, and its console messages. No host name resolves."""
    with tempfile.TemporaryDirectory() as profile:
        command = [
            "chromium",
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--hide-scrollbars",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--enable-logging=stderr",
            f"--user-data-dir={profile}",
            "--dump-dom",
            *options,
            page.resolve().as_uri(),
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


def timed(*arguments: object) -> str:
    walls, cpus = [], []
    for _ in range(RUNS):
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run([sys.executable, "-m", "shardwright", *map(str, arguments)], capture_output=True, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        walls.append(time.perf_counter() - start)
        cpus.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return f"{statistics.median(cpus):.2f} s CPU, {statistics.median(walls):.2f} s wall"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    requests: dict[str, dict[str, Any]] = {"unet": {"graph": unet_graph(), "cluster": "h100-sxm:1x8"}}
    for name, (model, cluster, batch, seq, recipe) in LANGUAGE_MODELS.items():
        config = json.loads((options.models / f"{model}.json").read_bytes())
        requests[name] = {
            "model": {"hf_config": config, "batch": batch, "seq": seq},
            "cluster": cluster,
            "recipe": recipe,
        }
    paths = {name: options.folder / f"{name}.json" for name in requests}
    for name, path in paths.items():
        if not path.exists():
            shardwright.plan(requests[name], time_limit_s=SEARCH_LIMIT_S).save(path)
        page = path.with_suffix(".html")
        page.write_text(shardwright.report(shardwright.load_plan(path)), encoding="utf-8")
        console = "not opened, as Chromium is not installed"
        if shutil.which("chromium"):
            _, messages = open_in_chromium(page, "--window-size=1280,3600", f"--screenshot={path.with_suffix('.png')}")
            console = f"{len(messages)} console messages"
        print(f"{name}: plan {path.stat().st_size / 1e6:.1f} MB, page {page.stat().st_size / 1e3:.0f} kB, {console}")
    for name, other in COMPARED.items():
        print(f"explain {name}: {timed('explain', paths[name])}")
        print(f"explain {name} --op: {timed('explain', paths[name], '--op', 'model.layers.3.mlp.down_proj')}")
        print(f"explain {name} --html: {timed('explain', paths[name], '--html', paths[name].with_suffix('.html'))}")
        print(f"compare {name} {other}: {timed('compare', paths[name], paths[other])}")


if __name__ == "__main__":
    main()
