"""The command's default run on three seeds, and tuned baselines on the same images."""

import functools
import json
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import vogn_optax as vo
from benchmarks import clock, comparison, data, signatures, tables
from benchmarks.models import Mlp
from benchmarks.runner import TEST_SEEDS, Runner, Scores, Settings
from benchmarks.training import Task

SIZE, VALIDATION_SIZE, SEEDS = 4000, 1000, (0, 1, 2)
FIRST_TRIALS = {
    "adam": {"l2": 1e-3, "learning_rate": 3e-3},
    "muon": {"weight_decay": 0.2, "learning_rate": 0.01},
}


def _load(options: Namespace) -> data.Parts:
    parts = data.fashion(options.data)
    last = parts.validation.take(slice(-VALIDATION_SIZE, None))
    return parts._replace(validation=last).first(SIZE, VALIDATION_SIZE, SIZE)


TASKS = {"the same images": Task(Mlp(10), _load, (14, 14, 1), steps=40 * 31)}


def bundle(folder: Path) -> None:
    """Rebuilds the images that ship with the command."""
    train, test = (data.fashion_files(folder, split) for split in ("train", "t10k"))
    parts = train.take(slice(SIZE)), train.take(slice(-VALIDATION_SIZE, None)), test
    arrays, target = {}, Path(vo.__file__).parent / "_command" / "bundled"
    for name, (x, y) in zip(("train", "val", "test"), parts, strict=True):
        arrays[f"x_{name}"] = (255 * data.pooled(x[:SIZE], 14)[..., 0]).round().astype("u1")
        arrays[f"y_{name}"] = y[:SIZE].astype("u1")
    np.savez_compressed(target / "fashion.npz", **arrays)
    digits = (255 * data.mnist_digits()[..., 0]).round().astype("u1")
    np.savez_compressed(target / "digits.npz", images=digits)


def measure(
    options: Namespace, problem: str, method: str, settings: Settings, seeds: list[int], split: str
) -> Scores:
    if problem in TASKS:
        return comparison.measure(TASKS, options, problem, method, settings, seeds, split)
    words = [sys.executable, "-m", "vogn_optax", "--json", f"--seed={seeds[0]}"]
    output, seconds = clock.timed(functools.partial(subprocess.check_output, words), cpu=False)
    return json.loads(output) | {"seconds": round(seconds, 1)}


def signature(problem: str, method: str, split: str) -> list[float]:
    if problem in TASKS:
        return comparison.signature(TASKS, problem, method, split)
    return (
        signatures.of_method("auto", False)
        + signatures.of_calibrate()
        + signatures.of_novelty()
        + signatures.of_softening()
    )


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--bundle", action="store_true", help=bundle.__doc__)


def report(runner: Runner, options: Namespace) -> Iterator[str]:
    if options.bundle:
        return bundle(options.data)
    yield tables.header(
        ["seed", "method", "accuracy", "NLL", "shifted NLL", "ECE", "digits", "altered"]
    )
    for seed, run in zip(SEEDS, runner.each("command", "both", {}, SEEDS), strict=False):
        for method, label in (("vogn", "`auto_vogn`"), ("adam", "Adam + L2")):
            cells = (f"{run[method][name]:.3f}" for name in list(run[method])[:-1])
            yield tables.line([str(seed), label, *cells])
    yield ""
    best = {name: runner.search(*TASKS, name, first, 6) for name, first in FIRST_TRIALS.items()}
    rows = [comparison.row(name, settings, TEST_SEEDS) for name, settings in best.items()]
    yield from comparison.quality_table(runner, *TASKS, rows)
