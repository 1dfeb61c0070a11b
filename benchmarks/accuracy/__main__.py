"""Step time and peak memory of published training runs, as the planner predicts them for each run's recipe.

    python -m benchmarks.accuracy RUNS.json --predictions OUT.json

OUT.json gets `{"step_time_s", "peak_memory_bytes", "fits"}` for each row, in order. No prediction reads a measured
field. Where rows have those fields, the errors are printed.
"""

import argparse
import gc
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import track

from benchmarks.accuracy.fit import refit
from benchmarks.accuracy.report import Result, report
from benchmarks.accuracy.runs import Prediction, Run, for_fitting
from benchmarks.accuracy.sources import fitted_constants
from planner.errors import ShardwrightError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--predictions", type=Path, metavar="OUT.json")
    parser.add_argument("--plot", type=Path, metavar="OUT.png")
    constants_from = parser.add_mutually_exclusive_group()
    constants_from.add_argument("--fit", action="store_true", help="first rewrite fitted.json from the fitting rows")
    constants_from.add_argument("--unfitted", action="store_true", help="use the presets' constants instead")
    arguments = parser.parse_args(argv)

    rows = json.loads(arguments.runs.read_text(encoding="utf-8-sig"))
    if arguments.fit:
        refit(rows)
    constants, errors = {} if arguments.unfitted else fitted_constants(), Console(stderr=True, markup=False)
    results: list[Result | None] = []
    for row, is_for_fitting in track(list(zip(rows, for_fitting(rows), strict=True)), "Pricing", console=errors):
        try:
            run = Run.of(row)
            results.append(Result(row, not is_for_fitting, *run.predict(constants.get(run.group, {}))))
        except (ShardwrightError, KeyError, ValueError) as error:
            errors.print(f"Row {len(results)} cannot be priced, so its predictions are null: {error!r}")
            results.append(None)
    if arguments.predictions:
        predictions = [{key: result and getattr(result, key) for key in Prediction._fields} for result in results]
        arguments.predictions.write_text(json.dumps(predictions, indent=1) + "\n")
    priced = [result for result in results if result]
    print(report(priced))
    if arguments.plot:
        from benchmarks.accuracy.plot import plot  # Only this needs matplotlib.

        plot(priced, arguments.plot)
    return int(len(priced) < len(rows))


if __name__ == "__main__":
    # Looking through PyTorch's objects for cycles would take a good part of the time.
    gc.set_threshold(500_000, 50, 50)
    sys.exit(main())
