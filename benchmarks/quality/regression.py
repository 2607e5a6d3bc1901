"""Three UCI sets with their 20 splits. Each split chooses its own settings and learns the noise."""

import functools
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import vogn_optax as vo
from benchmarks.quality import tables, training
from benchmarks.quality.methods import DEFAULTS, METHODS, Fit, Settings, grid
from benchmarks.quality.models import Dropout, Regressor
from benchmarks.quality.task import Batch, Task, gaussian_nll
from benchmarks.store import Store

DATASETS = ("concrete", "energy", "yacht")
STEPS = 4000
BATCH_SIZE = 32
NUM_SAMPLES = 100

_RATES = (2e-3, 1e-2, 3e-2)
_PRIORS = "learning_rate augmentation_factor prior_precision"
TRIALS = {
    "VOGN": (
        "vogn",
        grid(
            _PRIORS,
            *product((1e-2, 3e-2, 6e-2), (1, 5), (1, 10)),
            **DEFAULTS | {"initial_curvature": 10},
        ),
    ),
    "VOGN, defaults": (
        "vogn",
        grid(
            "learning_rate augmentation_factor",
            *product((1e-3, 3e-3, 1e-2), (1, 3, 10, 30)),
            **DEFAULTS,
        ),
    ),
    "Adam + L2": (
        "adam",
        grid("learning_rate weight_decay", *product(_RATES, (3e-3, 1e-2, 3e-2, 0.1))),
    ),
    "MC-dropout": (
        "dropout",
        grid("learning_rate dropout_rate", *product(_RATES, (0.003, 0.01, 0.025, 0.05))),
    ),
    "Bayes by Backprop": (
        "bbb",
        grid(_PRIORS, *product(_RATES, (1, 5), (1, 10)), initial_stddev=0.01),
    ),
}


class Splits(NamedTuple):
    """Arrays with a leading split axis, standardised by each split's training rows."""

    train: Batch
    validation: Batch
    test: Batch
    target_scale: np.ndarray


def load(path: Path) -> Splits:
    """A tenth of each split's training rows is held out to choose settings on."""
    with np.load(path) as file:
        x, y, test_rows = file["x"], file["y"], file["test_rows"]
    rng = np.random.default_rng(0)
    rest = np.stack([rng.permutation(np.setdiff1d(np.arange(len(x)), t)) for t in test_rows])
    validation_rows, train_rows = np.split(rest, [rest.shape[1] // 10], axis=1)

    def part(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        seen = values[train_rows]
        centred = values[rows] - seen.mean(1, keepdims=True)
        return (centred / seen.std(1, keepdims=True)).astype(np.float32)

    parts = [(part(x, rows), part(y, rows)) for rows in (train_rows, validation_rows, test_rows)]
    return Splits(*parts, y[train_rows].std(1).astype(np.float32))


def score(outputs: jax.Array, targets: jax.Array, scale: jax.Array) -> dict[str, jax.Array]:
    """Scores of the predictive mixture in the target's own units, which are `scale` times these."""
    means, noise = outputs[..., 0], jnp.exp(outputs[..., 1])
    quantile = norm.cdf(targets, means, noise).mean(0)
    log_likelihood = vo.metrics.gaussian_log_likelihood(means, targets, noise)
    return {
        "rmse": scale * jnp.sqrt(jnp.mean((means.mean(0) - targets) ** 2)),
        "log_likelihood": log_likelihood - jnp.log(scale),
        "coverage": jnp.mean(jnp.abs(quantile - 0.5) < 0.45),
    }


def _outputs(task: Task, fit: Fit, key: jax.Array, x: jax.Array) -> jax.Array:
    def one(key: jax.Array) -> jax.Array:
        q = vo.Gaussian(fit.mean, fit.stddev)
        weights = fit.mean if fit.stddev is None else vo.sample(key, q)
        dropout = None if fit.dropout_rate is None else Dropout(key, fit.dropout_rate)
        return task.model.apply({"params": weights}, x, dropout)

    return jax.vmap(one)(jax.random.split(key, NUM_SAMPLES))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_splits(task: Task, name: str, settings: Settings, splits: Splits, rows: jax.Array) -> Any:
    method = METHODS[name](task, settings)

    def run(inputs: tuple[jax.Array, Splits]) -> Any:
        key, split = inputs
        init_key, train_key, score_key = jax.random.split(key, 3)
        x, y = split.train

        def step(state: Any, inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
            key, batch = inputs
            return method.step(state, key, (x[batch], y[batch])), None

        state = method.init(task.model.init(init_key, x[:1])["params"], {})
        state, _ = jax.lax.scan(step, state, (jax.random.split(train_key, len(rows)), rows))
        held_out = jnp.concatenate([split.validation[0], split.test[0]])
        outputs = _outputs(task, method.fit(state), score_key, held_out)
        validation, test = jnp.split(outputs, [len(split.validation[1])], axis=1)
        return {
            "validation": score(validation, split.validation[1], split.target_scale),
            "test": score(test, split.test[1], split.target_scale),
        }

    return jax.lax.map(run, (jax.random.split(jax.random.key(0), len(splits.target_scale)), splits))


def trial(store: Store, folder: Path | None, dataset: str, method: str, settings: Settings) -> dict:
    """Validation and test scores of one setting, each a list over the splits."""

    def run() -> dict:
        if folder is None:
            raise SystemExit(f"Pass --uci with the folder that holds {dataset}.npz.")
        splits = load(folder / f"{dataset}.npz")
        size = splits.train[1].shape[1]
        epochs = STEPS // (size // BATCH_SIZE)
        task = Task(dataset, Regressor(), size, BATCH_SIZE, epochs, gaussian_nll)
        rows = training.batches(task, 0).reshape(-1, BATCH_SIZE)
        result = _run_splits(task, method, training.traced(settings), splits, rows)
        return jax.tree.map(lambda a: np.array(a, float).round(4).tolist(), result)

    key = {"dataset": dataset, "steps": STEPS, "method": method, "settings": settings}
    return store.cached(key, run)


def choose(trials: list[dict]) -> dict[str, np.ndarray]:
    """For each split, the test scores of the trial with its best validation log-likelihood."""
    validation = np.array([t["validation"]["log_likelihood"] for t in trials])
    best = np.where(np.isnan(validation), -np.inf, validation).argmax(0)
    return {
        name: np.array([trials[b]["test"][name][split] for split, b in enumerate(best)])
        for name in trials[0]["test"]
    }


def report(store: Store, folder: Path | None) -> None:
    rows = []
    for dataset, (label, (method, candidates)) in product(DATASETS, TRIALS.items()):
        test = choose([trial(store, folder, dataset, method, s) for s in candidates])
        cells = [tables.spread(test[name], 2, of_mean=True) for name in ("rmse", "log_likelihood")]
        rows.append(
            [dataset, label, *cells, tables.spread(100 * test["coverage"], 1, of_mean=True)]
        )
    tables.show("Regression", ["Data", "Method", "RMSE", "Log-likelihood", "Coverage %"], rows)
