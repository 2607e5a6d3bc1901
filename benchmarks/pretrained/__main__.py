"""Prints the tables of docs/pretrained.md."""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import tables
from benchmarks.pretrained import measure, timing
from benchmarks.runner import ENSEMBLE_SEEDS, RESULTS, TEST_SEEDS, Runner, Scores, Settings

_NAMES = {
    "adamw": "AdamW",
    "dropout": "MC-dropout",
    "ivon": "IVON",
    "auto": "`auto_vogn`",
    "laplace": "AdamW, then `laplace`",
}
# These take longest, and are run on the adapters alone.
_LORA_ONLY = ("dropout", "ivon", "laplace")
_COLUMNS = {"accuracy": 2, "nll": 3, "ece": 3, "auroc": 3, "information": 3}


def trials(problem: str, method: str) -> list[Settings]:
    """Four for each method that has settings."""
    if method == "dropout":
        return [
            {"learning_rate": rate, "weight_decay": 0.01, "dropout_rate": share}
            for rate, share in itertools.product((5e-3, 1.5e-2), (0.05, 0.15))
        ]
    if method == "ivon":
        shared = {"initial_hessian": 0.1, "hessian_rate": 1e-3, "l2": 1e-4}
        return [
            {"learning_rate": rate, "augmentation_factor": rho, **shared}
            for rate, rho in itertools.product((0.1, 0.3), (10, 100))
        ]
    rates = (2.5e-3, 5e-3, 1e-2, 2e-2) if problem == "LoRA" else (5e-4, 1e-3, 2e-3, 4e-3)
    return [{"learning_rate": rate, "weight_decay": 0.01} for rate in rates]


def rows(runner: Runner, problem: str, method: str) -> Iterator[list[str]]:
    def row(name: str, runs: list[Scores]) -> list[str]:
        cells = (
            tables.spread([run[column] for run in runs], digits) if column in runs[0] else ""
            for column, digits in _COLUMNS.items()
        )
        return [problem, name, *cells, tables.settings_cell(settings)]

    settings, tuned = {}, "adamw" if method == "laplace" else method
    if method != "auto":
        settings = runner.choose(
            problem, tuned, trials(problem, tuned), lambda scores: scores["runs"][0]["nll"]
        )
    if method == "adamw":
        scores = runner.scores(problem, method, settings, ENSEMBLE_SEEDS, "test")
    else:
        # A seed takes up to a quarter of an hour, so each is stored by itself.
        each = (runner.scores(problem, method, settings, [seed], "test") for seed in TEST_SEEDS)
        scores = {"runs": [one["runs"][0] for one in each]}
    name = _NAMES[method]
    if method == "laplace":
        name += f", in {np.mean([run['epochs'] for run in scores['runs']]):.1f} epochs' time"
    yield row(name, scores["runs"])
    if "ensemble" in scores:
        yield row("five of them", [scores["ensemble"]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("data", type=Path, help="CLINC150's data_full.json")
    parser.add_argument("--methods", nargs="*", choices=_NAMES, default=list(_NAMES))
    parser.add_argument("--seconds", type=float, default=15, help="to time each model; 0 for none")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of finished runs")
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path(tempfile.gettempdir()) / "minilm",
        help="the folder for the frozen layers' output",
    )
    options = parser.parse_args()
    runner = Runner(
        options.results / "pretrained.jsonl",
        functools.partial(measure.measure, (options.data, options.cache)),
        measure.signature,
    )
    found = [
        row
        for problem, method in itertools.product(measure.MODELS, options.methods)
        if problem == "LoRA" or method not in _LORA_ONLY
        for row in rows(runner, problem, method)
    ]
    aurocs = ["AUROC, entropy", "AUROC, information"]
    names = ["trained", "method", "accuracy %", "NLL", "ECE", *aurocs, "settings"]
    print(tables.table(names, found), end="\n\n", flush=True)
    if options.seconds:
        print(timing.table(options.seconds))


if __name__ == "__main__":
    main()
