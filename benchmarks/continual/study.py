"""Choose each method's settings on the validation images, then test them with fresh seeds."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.continual import merging, sequence, tasks
from benchmarks.continual.methods import Settings
from benchmarks.continual.trials import TRIALS
from benchmarks.store import Store

# Scores on the small problems vary so much with the seed that one seed would choose by luck.
TUNING_SEEDS = {"permuted": (0,)} | dict.fromkeys(
    ("split", "random halves", "class halves"), (0, 4, 5)
)
TEST_SEEDS = (1, 2, 3)
EPOCHS = {"permuted": 3, "split": 5, "random halves": 5, "class halves": 5}

# The label, the method, and whether its trials with an evidence weight may be chosen.
SEQUENCE_ROWS = (
    ("Adam", "adam", False),
    ("EWC", "ewc", False),
    ("VCL, Bayes' rule", "vcl", False),
    ("VCL, weighted", "vcl", True),
    ("VOGN, Bayes' rule", "vogn", False),
    ("VOGN, weighted", "vogn", True),
    ("Joint training", "joint", False),
)
# The label, the method that trains each half, the score shown, and the score that is tuned.
MERGE_ROWS = (
    ("Adam, one half alone", "adam", "alone", "average"),
    ("Adam, weights averaged", "adam", "average", "average"),
    ("VOGN, one half alone", "vogn", "alone", "merge"),
    ("VOGN, weights averaged", "vogn", "average", "average"),
    ("VOGN, `merge`", "vogn", "merge", "merge"),
)


class Outcome(NamedTuple):
    """The best trial, and for each test seed its mean accuracy after each stage."""

    settings: Settings
    trials: int
    curves: np.ndarray


def outcomes(store: Store, problem: str) -> dict[str, Outcome]:
    """The rows of one problem's table. It runs whatever `store` lacks."""

    def measure(method: str, settings: Settings, seed: int, part: str) -> Any:
        run = {
            "problem": problem,
            "method": method,
            "epochs": EPOCHS[problem],
            "seed": seed,
            "part": part,
            "settings": settings,
        }
        return store.cached(run, functools.partial(_run, **run))

    def best(method: str, trials: list[Settings], curve: Callable, tuned: str | int) -> Outcome:
        def score(settings: Settings) -> float:
            runs = [measure(method, settings, seed, "validation") for seed in TUNING_SEEDS[problem]]
            return np.mean([run[tuned] for run in runs])

        chosen = max(trials, key=score)
        runs = [measure(method, chosen, seed, "test") for seed in TEST_SEEDS]
        return Outcome(chosen, len(trials), np.array([curve(run) for run in runs]))

    found = {}
    if problem.endswith("halves"):
        for label, method, shown, tuned in MERGE_ROWS:
            found[label] = best(method, TRIALS[problem][method], lambda r, k=shown: [r[k]], tuned)
        return found
    for label, method, weighted in SEQUENCE_ROWS:
        trials = [s for s in TRIALS[problem][method] if weighted == ("evidence_weight" in s)]
        found[label] = best(method, trials, lambda run: [np.mean(row) for row in run], tuned=-1)
    return found


def _run(problem: str, method: str, epochs: int, seed: int, part: str, settings: Settings) -> Any:
    print(f"{problem}, {method}, seed {seed}, {part}: {settings}", flush=True)
    settings = {name: float(value) for name, value in settings.items()}
    if problem.endswith("halves"):
        return merging.run(problem == "class halves", method, settings, epochs, seed, part)
    data = tasks.permuted(seed) if problem == "permuted" else tasks.split()
    return sequence.run(data, method, settings, epochs, seed, part)
