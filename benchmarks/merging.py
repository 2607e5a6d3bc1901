"""Two networks from one start, each trained on half of Fashion-MNIST, and then combined."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

import vogn_optax as vo
from benchmarks import data, signatures, training
from benchmarks.data import Examples
from benchmarks.methods import Tree
from benchmarks.runner import Scores, Settings
from benchmarks.training import Fit, Protocol
from vogn_optax._command.models import Mlp

PROTOCOL = Protocol(Mlp(10), side=14, batch_size=128, epochs=5, samples=1)


def halves(problem: str, seed: int) -> tuple[Examples, Examples]:
    """The "class halves" are classes 0 to 4 and 5 to 9. The "random halves" are drawn."""
    train = data.images("train", PROTOCOL.side)
    first = train.y < 5
    if problem == "random halves":
        first = np.random.default_rng(seed).permutation(first)
    return train.take(first), train.take(~first)


def merged(fits: Sequence[Fit], prior: vo.Gaussian) -> Tree:
    return vo.merge([training.next_prior(fit, 0, None) for fit in fits], prior).mean


def measure(
    problem: str, method: str, settings: Settings, seeds: Sequence[int], split: str
) -> Scores:
    """The accuracy of a half's network alone, and of each combination, at the mean weights."""
    x, y = data.images(split, PROTOCOL.side)

    def accuracy(params: Tree) -> float:
        logits = np.asarray(PROTOCOL.model.apply({"params": params}, x, False))
        return round(100 * float(np.mean(logits.argmax(-1) == y)), 2)

    def run(seed: int) -> dict[str, float]:
        start = training.initial_variables(PROTOCOL.model, seed, x[:1])["params"]
        # Under a prior centred on 0, what both keep of their start would count twice as evidence.
        prior = (
            None if method == "adam" else vo.Gaussian(start, settings["prior_precision"] ** -0.5)
        )
        fits = [
            training.train(PROTOCOL, method, settings, 2 * seed + index, half, start, prior)
            for index, half in enumerate(halves(problem, seed))
        ]
        means = [fit.state.params for fit in fits]
        average = accuracy(jax.tree.map(lambda a, b: (a + b) / 2, *means))
        return {
            "alone": round((accuracy(means[0]) + accuracy(means[1])) / 2, 2),
            "combined": accuracy(merged(fits, prior)) if prior else average,
        }

    return {"runs": [run(seed) for seed in seeds]}


def signature(problem: str, method: str, split: str) -> list[float]:
    own = signatures.of_method(method) if method == "adam" else _merged_signature(method)
    return own + signatures.of_network(PROTOCOL.model, PROTOCOL.side)


@functools.cache
def _merged_signature(method: str) -> list[float]:
    first = signatures.train(method)
    start = first.state.params
    prior = training.next_prior(first, 0, signatures.EXAMPLES)
    fits = [signatures.train(method, seed, start, prior) for seed in (1, 2)]
    # Under jit only the one leaf is compiled.
    kernel = jax.jit(lambda *args: merged(*args)["Dense_1"]["kernel"])(fits, prior)
    return signatures.rounded(kernel[:2])
