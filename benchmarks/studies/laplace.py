"""`laplace` as it comes, with no calibration, against the plain network that it starts from."""

import functools
import itertools
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import vogn_optax as vo
from benchmarks import clock, comparison, scores, signatures, tables, training
from benchmarks.__main__ import runner_for
from benchmarks.comparison import FAMILIAR, Network
from benchmarks.data import Examples
from benchmarks.runner import Runner, Scores, Settings, selected
from benchmarks.studies import classification
from benchmarks.training import LABELS, Fit

SAMPLES, TRAINING_IMAGES = 12, 12_800


def posterior(fit: Fit, train: Examples, batch_size: int, **options: Any) -> tuple[Any, Any]:
    """The posterior from the first training images, and the model as a function of its weights."""
    apply_fn = functools.partial(fit.method.apply, fit.state.variables)

    def loss_fn(params: Any, example: Examples) -> jax.Array:
        return vo.likelihoods.Categorical().nll(apply_fn(params, example.x[None])[0], example.y)

    starts = range(0, min(len(train.y), TRAINING_IMAGES), batch_size)
    batches = [train.take(slice(start, start + batch_size)) for start in starts]
    options |= {"data_size": len(train.y), "progress": False}
    return vo.laplace(loss_fn, fit.state.params, batches, **options), apply_fn


def measure(
    options: Namespace, problem: str, method: str, settings: Settings, seeds: list[int], split: str
) -> Scores:
    network = Network(options, problem, classification.TASKS[problem], method, settings, *seeds)
    fit, parts = network.fit(), network.data
    (q, apply_fn), seconds = clock.timed(lambda: posterior(fit, parts.train, 128))
    x, y = np.concatenate([parts.test.x, network.inputs("unfamiliar")]), parts.test.y
    found = {"plain": scores.nll(network.outputs("test"), y), "seconds": seconds}
    for name in ("sampled", "linearised"):
        predict = vo.predict(apply_fn, SAMPLES, linearize=name == "linearised")
        logits = training.in_batches(functools.partial(predict, jax.random.key(0), q), x)
        doubt = np.delete(vo.metrics.novelty(logits), slice(FAMILIAR, len(y)))
        found[name] = scores.nll(logits[:, : len(y)], y)
        found[f"{name} AUROC"] = np.mean(comparison.aurocs({name: doubt}, parts)[name])
    return {name: round(float(value), 5) for name, value in found.items()}


def signature(problem: str, method: str, split: str) -> list[float]:
    return classification.signature(problem, method, "novelty") + _of_laplace()


@functools.cache
def _of_laplace() -> list[float]:
    """The width of a diagonal posterior, and the proportions of the default one.

    Rounding turns the basis of a dead unit, and with it the draws by which the width is found.
    """
    fit = signatures.train("adam")
    diagonal, q = (posterior(fit, signatures.EXAMPLES, 16, **own)[0] for own in ({"rank": 0}, {}))
    stddevs = np.array([np.mean(leaf) for leaf in jax.tree.leaves(q.stddev)])
    return signatures.of_width(diagonal) + signatures.rounded(stddevs / stddevs.mean())


def report(runner: Runner, options: Namespace) -> Iterator[str]:
    names = ["plain", "sampled", "linearised", "sampled AUROC", "linearised AUROC"]
    yield tables.header(["network", "trained by", *names, "seconds"])
    tuner = runner_for(Namespace(**vars(options) | {"study": "classification"}))
    for network, method in itertools.product(
        selected(classification.NETWORKS, options.only), ("adam", "muon")
    ):
        for found in runner.each(
            network, method, classification.chosen(tuner, network, method), [1]
        ):
            cells = [*(f"{found[name]:.3f}" for name in names), f"{found['seconds']:.0f}"]
            yield tables.line([network, LABELS[method], *cells])
