"""The runs that the runner stores: a task's scores, and active learning."""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from scipy.spatial.distance import cdist

import vogn_optax as vo
from benchmarks import signatures
from benchmarks.data import Examples
from benchmarks.runner import Scores, Settings
from benchmarks.scores import score
from benchmarks.untuned import fitting
from benchmarks.untuned.tasks import TASKS, UCI_SETS, Parts, Regressor, Task

_KEY = jax.random.key(0)
# One split's validation rows are too few to choose on, so a trial is scored on several splits'.
_TUNING_SPLITS = (100, 101, 102)
_FIRST_LABELS, _LAST_LABELS, _LABELS_A_ROUND = 20, 100, 10
_STEPS_A_ROUND = 1000


def measure(
    folder: Path, problem: str, method: str, settings: Settings, seeds: Sequence[int], split: str
) -> Scores:
    """Each seed's scores after `calibrate`, or for the split "active" after active learning."""
    task = TASKS[problem]
    if problem in UCI_SETS and split == "validation":
        seeds = _TUNING_SPLITS
    if split == "active":
        return {"runs": [_active_learning(task, task.load(folder, seed), seed) for seed in seeds]}
    return {
        "runs": [
            _run(task, task.load(folder, seed), method, settings, seed, split) for seed in seeds
        ]
    }


def signature(problem: str, method: str, split: str) -> list[float]:
    # On so few features a refresh amplifies rounding, so the shared signature covers that part.
    refresh = [] if method == "adam" else signatures.of_method("rank2")
    numbers = _signature_of_method(method) + refresh + signatures.of_calibrate() + _of_noise()
    if split == "active":
        numbers += _least_covered(signatures.EXAMPLES.x.reshape(8, -1), 2, 3).tolist()
    return numbers


@functools.cache
def _signature_of_method(method: str) -> list[float]:
    x = signatures.EXAMPLES.x.reshape(-1, 4)
    settings = {"learning_rate": 1e-3} | ({"l2": 0.01} if method == "adam" else {})
    task = Task(Regressor(), load=None, steps=20, batch_size=16)
    q, apply_fn = fitting.train(task, method, settings, 0, Examples(x, np.sin(x).sum(1)))
    return signatures.rounded(np.array(fitting.predictor(2)(_KEY, q, apply_fn, x[:1])))


@functools.cache
def _of_noise() -> list[float]:
    """What `calibrate` finds for a regression whose width and noise are both too large."""
    x = signatures.EXAMPLES.x[:, 0, 0, 0]
    q = vo.Gaussian(np.float32(1), np.float32(1))
    q, factor = vo.calibrate(_KEY, q, lambda w, x: (w * x, 1.0), x, np.sin(x), num_samples=8)
    return signatures.rounded([q.stddev, factor])


def _run(
    task: Task, parts: Parts, method: str, settings: Settings, seed: int, split: str
) -> Scores:
    q, apply_fn = fitting.train(task, method, settings, seed, parts.train)
    is_regression = isinstance(task.model, Regressor)
    samples = 1 if method == "adam" else 100 if is_regression else 32
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(q)):
        return {"nll": float("inf")}
    with warnings.catch_warnings(action="ignore"):  # A poor trial's temperature hits its limit.
        q, level = vo.calibrate(_KEY, q, apply_fn, *parts.validation, num_samples=samples)
    x, y = getattr(parts, split)
    if split == "test" and parts.unfamiliar is not None:
        x = np.concatenate([x, parts.unfamiliar])
    outputs = fitting.predictor(samples)(_KEY, q, apply_fn, x)
    if not is_regression:
        return score(outputs / level, y)
    scores = _regression_scores(outputs[0], level * outputs[1], y, parts.unit)
    return {name: round(float(value), 5) for name, value in scores.items()}


@jax.jit
def _regression_scores(means: jax.Array, noise: jax.Array, y: jax.Array, unit: float) -> Scores:
    return {
        "nll": jax.numpy.log(unit) - vo.metrics.gaussian_log_likelihood(means, y, noise),
        "rmse": unit * ((means.mean(0) - y) ** 2).mean() ** 0.5,
        "coverage": 100 * vo.metrics.coverage(means, y, noise, level=0.9),
    }


def _active_learning(task: Task, parts: Parts, seed: int) -> Scores:
    """The test RMSE after the last round, with random labels and with chosen ones."""
    task, predict, errors = task._replace(steps=_STEPS_A_ROUND), fitting.predictor(100), {}
    for name, first in (("random", _LAST_LABELS), ("active", _FIRST_LABELS)):
        # The pool is kept in the order of labelling, and starts in a random one.
        pool = parts.train
        for size in range(first, _LAST_LABELS + 1, _LABELS_A_ROUND):
            q, apply_fn = fitting.train(task, "auto", {}, seed, pool, size)
            draws = np.asarray(predict(_KEY, q, apply_fn, pool.x)[0])
            chosen = _least_covered(draws, size, _LABELS_A_ROUND)
            labelled = np.concatenate([np.arange(size), chosen])
            pool = pool.take(
                np.concatenate([labelled, np.setdiff1d(np.arange(len(pool.y)), labelled)])
            )
        means = np.mean(predict(_KEY, q, apply_fn, parts.test.x)[0], 0)
        errors[name] = round(parts.unit * float(np.mean((means - parts.test.y) ** 2)) ** 0.5, 5)
    return errors


def _least_covered(draws: np.ndarray, labelled: int, count: int) -> np.ndarray:
    """The next inputs to label, after the first `labelled`: LCMD of Holzmüller et al. (2023).

    Two inputs are close if the draws move their predictions alike. Each input joins the nearest
    labelled one, and the farthest member of the most spread-out group is labelled next.
    """
    deviations = (draws - draws.mean(0)).T
    distances, centres = cdist(deviations, deviations, "sqeuclidean"), list(range(labelled))
    for _ in range(count):
        groups, gaps = distances[:, centres].argmin(1), distances[:, centres].min(1)
        widest = np.bincount(groups, gaps).argmax()
        centres.append(int(np.where(groups == widest, gaps, -1).argmax()))
    return np.array(centres[labelled:])
