"""Ten tasks in sequence, each showing Fashion-MNIST with its own order of the pixels."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import special

from benchmarks import data, signatures, training
from benchmarks.data import Examples
from benchmarks.runner import Scores, Settings
from benchmarks.training import Fit, Protocol
from vogn_optax._command.models import Mlp

TASKS = 10
FISHER_EXAMPLES = 25_600
PROTOCOL = Protocol(Mlp(10, (100, 100)), side=28, batch_size=256, epochs=3, samples=10)


def task(index: int, split: str) -> Examples:
    x, y = data.images(split, PROTOCOL.side)
    order = np.random.default_rng(index).permutation(PROTOCOL.side**2)
    return Examples(x.reshape(len(x), -1).take(order, axis=1), y)


def in_sequence(method: str, settings: Settings, seed: int) -> Fit:
    params = prior = None
    for index in range(TASKS):
        examples, task_seed = task(index, "train"), TASKS * seed + index
        fit = training.train(PROTOCOL, method, settings, task_seed, examples, params, prior)
        params = fit.method.mean(fit.state)
        prior = training.next_prior(fit, task_seed, examples.take(slice(FISHER_EXAMPLES)))
    return fit


def jointly(method: str, settings: Settings, seed: int) -> Fit:
    """All the tasks at once, for as many steps. Half precision keeps them under a gigabyte."""
    x = np.concatenate([task(index, "train").x.astype(np.float16) for index in range(TASKS)])
    y = np.tile(task(0, "train").y, TASKS)
    return training.train(PROTOCOL, method, settings, seed, Examples(x, y))


def measure(
    problem: str, method: str, settings: Settings, seeds: Sequence[int], split: str
) -> Scores:
    """The accuracy on each task at the end of the "sequence" or of "joint" training."""
    learn = {"sequence": in_sequence, "joint": jointly}[problem]
    labels = task(0, split).y

    def probabilities(fit: Fit, index: int) -> np.ndarray:
        logits = training.predict(fit, task(index, split).x, PROTOCOL.samples)
        return special.softmax(logits, -1).mean(0)

    def accuracies(by_task: np.ndarray) -> list[float]:
        return (100 * (by_task.argmax(-1) == labels).mean(-1)).round(2).tolist()

    fits = (learn(method, settings, seed) for seed in seeds)
    predicted = np.array([[probabilities(fit, index) for index in range(TASKS)] for fit in fits])
    return {"runs": [accuracies(p) for p in predicted], "ensemble": accuracies(predicted.mean(0))}


def signature(problem: str, method: str, split: str) -> list[float]:
    return _second_task(method) + signatures.of_network(PROTOCOL.model, PROTOCOL.side)


@functools.cache
def _second_task(method: str) -> list[float]:
    first = signatures.train(method)
    prior = training.next_prior(first, 0, signatures.EXAMPLES)
    return signatures.of_fit(signatures.train(method, 1, first.method.mean(first.state), prior))
