"""Prints the tables of docs/untuned.md."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import tables
from benchmarks.runner import RESULTS, TEST_SEEDS, Runner, Scores, Settings
from benchmarks.untuned import measure
from benchmarks.untuned.tasks import TASKS, UCI_SETS, UCI_SPLITS

_ACTIVE_SPLITS = list(range(10))
_NAMES = {"auto": "`auto_vogn`", "tuned": "best of 20", "adam": "Adam"}


def trials(task: str, method: str) -> list[Settings]:
    """Twenty trials of `vogn` at rank 16, or six of Adam."""
    is_regression = task in UCI_SETS
    if method == "adam":
        grid = itertools.product(
            (3e-3, 1.5e-2), (1e-3, 1e-2, 5e-2) if is_regression else (1e-4, 1e-3, 1e-2)
        )
        return [{"learning_rate": rate, "l2": l2} for rate, l2 in grid]
    rates = (5e-3, 2e-2) if is_regression else (1e-3, 4e-3)
    priors = (
        [(1, 0.3), (1, 1), (1, 3), (2, 1), (2, 3), (3, 1), (3, 3), (3, 10), (6, 3), (6, 10)]
        if is_regression
        else [
            (1, 10),
            (3, 10),
            (3, 30),
            (3, 100),
            (10, 10),
            (10, 30),
            (10, 100),
            (30, 30),
            (30, 100),
            (30, 300),
        ]
    )
    shared = {"curvature_rate": 0.01, "initial_curvature": 10 if is_regression else 0.1}
    return [
        {"learning_rate": rate, "augmentation_factor": rho, "prior_precision": delta, **shared}
        for rate, (rho, delta) in itertools.product(rates, priors)
    ]


def column(scores: Scores, name: str) -> list[float]:
    return [run[name] for run in scores["runs"] if name in run]


def with_error(values: list[float], digits: int) -> str:
    """The mean and its standard error."""
    error = np.std(values, ddof=1) / len(values) ** 0.5
    return f"{np.mean(values):.{digits}f} ± {error:.{digits}f}"


def tested(runner: Runner, task: str, method: str) -> Scores:
    settings = {}
    if method != "auto":
        settings = runner.choose(
            task, method, trials(task, method), lambda s: np.mean(column(s, "nll"))
        )
    seeds = list(range(UCI_SPLITS)) if task in UCI_SETS else TEST_SEEDS
    return runner.scores(task, method, settings, seeds, "test")


def report(runner: Runner, tasks: list[str]) -> Iterator[str]:
    results = {task: {method: tested(runner, task, method) for method in _NAMES} for task in tasks}
    rows = []
    for task, methods in results.items():
        nll = {method: np.mean(column(scores, "nll")) for method, scores in methods.items()}
        aurocs = [column(scores, "auroc") for scores in methods.values()]
        rows.append(
            [task, f"{TASKS[task].steps:,}", *(f"{value:.3f}" for value in nll.values())]
            + [f"{nll['auto'] / nll[other]:.2f}" for other in ("tuned", "adam")]
            + [" / ".join(f"{np.mean(values):.2f}" for values in aurocs if values)]
        )
    yield tables.table(
        ["task", "steps", *_NAMES.values(), "over best of 20", "over Adam", "AUROC of the three"],
        rows,
    )

    regressions = [task for task in tasks if task in UCI_SETS]
    rows = [
        [
            task,
            _NAMES[method],
            with_error(column(scores, "rmse"), 2),
            with_error([-x for x in column(scores, "nll")], 2),
            with_error(column(scores, "coverage"), 1),
        ]
        for task in regressions
        for method, scores in results[task].items()
    ]
    yield tables.table(["data", "method", "RMSE", "log-likelihood", "coverage %"], rows)
    rows = []
    for task in regressions:
        scores = runner.scores(task, "auto", {}, _ACTIVE_SPLITS, "active")
        random, active = column(scores, "random"), column(scores, "active")
        rows.append(
            [
                task,
                with_error(random, 2),
                with_error(active, 2),
                f"{np.mean(active) / np.mean(random):.2f}",
            ]
        )
    yield tables.table(["data", "RMSE, random labels", "RMSE, chosen labels", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.untuned", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds uci/ and clinc150.json")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of finished runs")
    options = parser.parse_args()
    runner = Runner(
        options.results / "untuned.jsonl",
        functools.partial(measure.measure, options.data),
        measure.signature,
    )
    for table in report(runner, options.tasks):
        print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
