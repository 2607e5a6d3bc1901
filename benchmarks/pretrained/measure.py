"""The runs that the runner stores."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import vogn_optax as vo
from benchmarks import signatures, training
from benchmarks.data import Examples
from benchmarks.methods import State, Tree
from benchmarks.pretrained import encoder, methods, task
from benchmarks.runner import Scores, Settings
from benchmarks.scores import fit_temperature, score
from benchmarks.training import Fit, Protocol

MODELS = {"LoRA": task.Classifier(task.LORA_RANK), "full": task.Classifier(0)}
BATCH_SIZE, EPOCHS, SAMPLES = 32, 4, 16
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
        fit = fine_tune(problem, "adamw" if method == "laplace" else method, settings, seed, train)
        if method == "laplace":
            q, epochs = after_the_fact(fit, seed, train)
            logits = calibrated(fit, q, validation, x, linearize=True)
            # Before calibration this posterior is far too wide for its disagreement to be of use.
            runs.append(scores_of(logits, logits, test.y) | {"epochs": round(epochs, 2)})
            continue
        if method == "auto":
            q = jax.jit(methods.Auto.posterior)(fit.method, fit.state)
            as_trained = training.predict(fit, x, SAMPLES)
            runs.append(scores_of(calibrated(fit, q, validation, x), as_trained, test.y))
            continue
        held_out = training.predict(fit, validation.x, SAMPLES)
        temperature = fit_temperature(held_out, validation.y)
        if split == "validation":
            runs.append(score(held_out / temperature, validation.y))
            continue
        logits = training.predict(fit, x, SAMPLES)
        runs.append(scores_of(logits / temperature, logits, test.y))
        members.append((held_out, logits))
    if method != "adamw" or not members:
        return {"runs": runs}
    held_out, logits = (np.concatenate(part) for part in zip(*members, strict=True))
    ensemble = scores_of(logits / fit_temperature(held_out, validation.y), logits, test.y)
    return {"runs": runs, "ensemble": ensemble}


def scores_of(logits: np.ndarray, as_trained: np.ndarray, labels: np.ndarray) -> Scores:
    """The scores of `logits`, and the AUROC of the mutual information among several draws."""
    if len(as_trained) == 1:
        return score(logits, labels)
    doubt, size = vo.metrics.entropy(as_trained).epistemic, len(labels)
    auroc = float(vo.metrics.auroc(doubt[:size], doubt[size:]))
    return score(logits, labels) | {"information": round(auroc, 5)}


def signature(problem: str, method: str, split: str) -> list[float]:
    """Built from those of the parts, since even a tiny transformer is slow to compile."""
    shared = {"adamw": "adam", "laplace": "adam", "auto": "rank2"}.get(method, method)
    numbers = _signature_of_model(MODELS[problem]) + signatures.of_method(shared)
    if method in ("auto", "laplace"):
        numbers += _signature_of_posterior(method) + signatures.of_calibrate()
    return numbers


def fine_tune(problem: str, name: str, settings: Settings, seed: int, train: Examples) -> Fit:
    model, size = MODELS[problem], len(train.y)
    rows = training.batches(Protocol(model, 0, BATCH_SIZE, EPOCHS, SAMPLES), seed, size)
    start = task.start(model, seed, train.x, encoder.layer_weights(encoder.LAYERS - 1))
    method = methods.METHODS[name](model, settings, size, len(rows))
    return training.run(method, State(*start, None), seed, train, rows)


def after_the_fact(fit: Fit, seed: int, train: Examples) -> tuple[Any, float]:
    """`vo.laplace` of a fit, and its CPU time, compiling included, in epochs of that fit."""
    order = np.random.default_rng(seed).permutation(len(train.y))
    batches = (train.take(order[i : i + BATCH_SIZE]) for i in range(0, len(order), BATCH_SIZE))
    params, frozen, began = fit.state.params, fit.state.statistics, time.process_time()
    published = (
        None if frozen else {"layer": encoder.layer_weights(encoder.LAYERS - 1), "head": None}
    )

    def loss_fn(params: Tree, example: Examples, frozen: Tree) -> jax.Array:
        return fit.method.loss(params, jax.tree.map(lambda a: a[None], example), frozen)[0]

    q = vo.laplace(loss_fn, params, batches, frozen, prior_mean=published, progress=False)
    return jax.block_until_ready(q), (time.process_time() - began) / (fit.seconds / EPOCHS)


def calibrated(fit: Fit, q: Any, validation: Examples, x: np.ndarray, **options: Any) -> jax.Array:
    """The logits of `x` after `vo.calibrate`."""
    apply_fn = jax.tree_util.Partial(_logits_of(fit.method.model), fit.state.statistics)
    options |= {"num_samples": SAMPLES, "batch_size": _PREDICTION_BATCH}
    q, temperature = vo.calibrate(_KEY, q, apply_fn, *validation, **options)
    return vo.predict(apply_fn, **options)(_KEY, q, x) / temperature


@functools.cache
def _logits_of(model: task.Classifier) -> Any:
    return functools.partial(methods.logits, model)


@functools.cache
def _signature_of_model(model: task.Classifier) -> list[float]:
    x = np.sin(np.arange(48, dtype="f4")).reshape(1, 2, 24)
    shapes = jax.eval_shape(lambda: model.init(_KEY, x, False))
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda s: rng.uniform(-0.3, 0.3, s.shape).astype("f4"), shapes)
    return signatures.rounded(jax.jit(lambda v: model.apply(v, x, False))(variables)[0, :2])


@functools.cache
def _signature_of_posterior(method: str) -> list[float]:
    """From a pretrained matrix, a factor that starts at 0, and a new head."""
    rng = np.random.default_rng(0)
    old, head = rng.normal(0, 0.5, (2, 4, 4)).astype("f4")
    params = {"old": old, "factor": np.zeros_like(old), "head": head}
    options: dict[str, Any] = {"prior_mean": {"old": old, "factor": None, "head": None}, "rank": 0}

    def loss_fn(params: Tree, example: Examples) -> jax.Array:
        logits = example.x.ravel() @ (params["old"] + params["factor"]) @ params["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, example.y)

    if method == "laplace":
        q = vo.laplace(loss_fn, params, [signatures.EXAMPLES], progress=False, **options)
    else:
        tx = vo.auto_vogn(64, 30, **options)
        step, opt_state = vo.make_train_step(loss_fn, tx), jax.jit(tx.init)(params)
        for key in jax.random.split(_KEY, 30):
            params, opt_state, _ = step(key, params, opt_state, signatures.EXAMPLES)
        q = jax.jit(vo.posterior)(opt_state, params)
    return signatures.rounded([np.asarray(leaf)[0, 0] for leaf in jax.tree.leaves(q)])
