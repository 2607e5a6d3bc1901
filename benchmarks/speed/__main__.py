"""Prints the table of docs/speed.md. Times depend on the machine, so nothing is stored."""

import argparse
import importlib.util

import numpy as np

from benchmarks.speed.measure import Cost, measure
from benchmarks.speed.models import COMPILED_ONLY, TIMED
from benchmarks.tables import header, line

LABELS = {"vogn": "rank 0", "rank16": "rank 16", "evon": "EVON"}


def cells(cost: Cost, adam: Cost) -> list[str]:
    """Time, memory and compile time, each over Adam's."""
    time = "" if cost.seconds is None else f"{np.median(cost.seconds / adam.seconds):.2f}"
    memory, compiling = cost.bytes / adam.bytes, cost.compile_seconds / adam.compile_seconds
    return [time, f"{memory:.2f}", f"{compiling:.1f}"]


def main() -> None:
    workloads = TIMED | COMPILED_ONLY
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--seconds", type=float, default=10, help="of timing for each model")
    parser.add_argument("--evon", action="store_true", help="also time EVON, which needs blrax")
    options = parser.parse_args()
    if options.evon and not importlib.util.find_spec("blrax"):
        parser.error("--evon needs blrax: see 'Measuring again' in docs/results.md.")
    names = [name for name in LABELS if name != "evon" or options.evon]
    columns = [f"{what}: {LABELS[n]}" for what in ("time", "memory", "compiling") for n in names]
    print(header(["model, batch", "Adam, ms", *columns]))
    for model in options.models:
        workload = workloads[model]
        costs = measure(workload, ["adam", *names], options.seconds if model in TIMED else None)
        adam = costs["adam"]
        milliseconds = "not run" if adam.seconds is None else f"{1e3 * np.median(adam.seconds):.0f}"
        ratios = np.transpose([cells(costs[name], adam) for name in names]).ravel()
        print(line([f"{model}, {workload.shape[0]}", milliseconds, *ratios]), flush=True)


if __name__ == "__main__":
    main()
