"""The runs that the runner stores."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import vogn_optax as vo
from benchmarks import signatures, training
from benchmarks.data import Examples
from benchmarks.methods import State
from benchmarks.pretrained import encoder, methods, task
from benchmarks.runner import Scores, Settings
from benchmarks.scores import fit_temperature, score
from benchmarks.training import Fit, Protocol

MODELS = {"LoRA": task.Classifier(task.LORA_RANK), "full": task.Classifier(0)}
BATCH_SIZE, EPOCHS, SAMPLES = 32, 4, 8
_PREDICTION_BATCH = 125
_KEY = jax.random.key(0)


def measure(
    folders: tuple[Path, Path],
    problem: str,
    method: str,
    settings: Settings,
    seeds: Sequence[int],
    split: str,
) -> Scores:
    """Each seed's scores after calibration, and for AdamW those of the seeds as an ensemble."""
    train, validation, test, unfamiliar = (
        task.load(*folders, part) for part in ("train", "val", "test", "oos_test")
    )
    x = np.concatenate([test.x, unfamiliar.x])
    runs, members = [], []
    for seed in seeds:
        fit = fine_tune(problem, method, settings, seed, train)
        if method == "auto":
            q = jax.jit(methods.Auto.posterior)(fit.method, fit.state)
            runs.append(score(calibrated(fit, q, validation, x), test.y))
            continue
        held_out = training.predict(fit, validation.x, SAMPLES)
        temperature = fit_temperature(held_out, validation.y)
        if split == "validation":
            runs.append(score(held_out / temperature, validation.y))
            continue
        logits = training.predict(fit, x, SAMPLES)
        runs.append(score(logits / temperature, test.y))
        members.append((held_out, logits))
    if method != "adamw" or not members:
        return {"runs": runs}
    held_out, logits = (np.concatenate(part) for part in zip(*members, strict=True))
    ensemble = score(logits / fit_temperature(held_out, validation.y), test.y)
    return {"runs": runs, "ensemble": ensemble}


def fine_tune(
    problem: str, name: str, settings: Settings, seed: int, train: Examples, epochs: float = EPOCHS
) -> Fit:
    model, size = MODELS[problem], len(train.y)
    rows = training.batches(Protocol(model, 0, BATCH_SIZE, epochs, SAMPLES), seed, size)
    start = task.start(model, seed, train.x, encoder.layer_weights(encoder.LAYERS - 1))
    method = methods.METHODS[name](model, settings, size, len(rows))
    return training.run(method, State(*start, None), seed, train, rows)


def calibrated(fit: Fit, q: Any, validation: Examples, x: np.ndarray, **options: Any) -> jax.Array:
    """The logits of `x` after `vo.calibrate`."""
    apply_fn = jax.tree_util.Partial(_logits_of(fit.method.model), fit.state.statistics)
    options |= {"num_samples": SAMPLES, "batch_size": _PREDICTION_BATCH}
    q, temperature = vo.calibrate(_KEY, q, apply_fn, *validation, **options)
    return vo.predict(apply_fn, **options)(_KEY, q, x) / temperature


@functools.cache
def _logits_of(model: task.Classifier) -> Any:
    return functools.partial(methods.logits, model)
