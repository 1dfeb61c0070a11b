"""Time and memory of capturing a config in a fresh process, imports included.

python -m benchmarks.capture CONFIG [--batch N] [--seq N] [--layers N ...]
"""

import argparse
import multiprocessing
import resource
import time


def measure(config: str, batch: int, seq: int, layers: int | None) -> str:
    from planner.frontends.hub import read_config
    from planner.frontends.pytorch.huggingface import capture_spec
    from planner.request import ModelSpec

    settings = read_config(config) | ({"num_hidden_layers": layers} if layers else {})
    spec = ModelSpec(hf_config=settings, batch=batch, seq=seq)
    ops = len(capture_spec(spec).ops)
    cold_s, peak_mb = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    capture_spec(spec)
    warm_s = time.process_time() - cold_s
    return f"{layers or 'all':>6} {ops:>6} {cold_s:>12.1f} {warm_s:>12.2f} {peak_mb:>8.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a config file, a model folder or a hub name")
    parser.add_argument("--batch", type=int, default=2048)
    parser.add_argument("--seq", type=int, default=8192)
    parser.add_argument("--layers", type=int, nargs="*", default=[], help="further depths to try")
    options = parser.parse_args()
    print("layers    ops  first CPU s  again CPU s  peak MB")
    for layers in (*options.layers, None):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(measure, (options.config, options.batch, options.seq, layers)), flush=True)


if __name__ == "__main__":
    main()
