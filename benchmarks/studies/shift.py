"""Softened probabilities against the bare network with a temperature, on clean and shifted images.

Muon trains the network inside `track_posterior`, and `Fitted.from_posterior` serves it.
"""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax
from scipy import ndimage, special

import vogn_optax as vo
from benchmarks import data, models, tables
from benchmarks.runner import TEST_SEEDS, Runner, Scores, Settings, selected
from vogn_optax.likelihoods import Categorical

EPOCHS, TEST_SIZE, DRAWS = 10, 2000, (2, 4, 8, 32)
NETWORKS = {"MLP": models.Mlp(10), "LeNet-5": models.LeNet(10)}
Shift = Callable[[np.ndarray, np.random.Generator], np.ndarray]
SHIFTS: dict[str, Shift] = {
    "noise": lambda x, rng: x + 0.7 * rng.normal(size=x.shape),
    "blur": lambda x, rng: ndimage.gaussian_filter(x, (0, 1, 1, 0)),
    "rotation": lambda x, rng: ndimage.rotate(x, 25, (1, 2), False, order=1, mode="nearest"),
    "translation": lambda x, rng: np.roll(x, 2, 2),
    "low contrast": lambda x, rng: 0.4 * x,
    "salt": lambda x, rng: np.where(rng.random(x.shape) < 0.1, x.max(), x),
}


def muon(data_size: int, num_steps: int) -> optax.GradientTransformation:
    """The README's optimizer, with a cosine schedule."""
    return optax.contrib.muon(optax.cosine_decay_schedule(0.02, num_steps), weight_decay=0.1)


def trained(
    network: Any, train: data.Examples, seed: int, steps: int, optimizer: Any = muon
) -> Any:
    """The tracked posterior as it comes, and the network's function."""
    options = {"num_members": 1, "num_samples": 1, "batch_size": 128, "progress": False}
    options |= {"optimizer": optimizer, "num_steps": steps, "validation": False}
    fitted = vo.linen.fit(jax.random.key(seed), network, train, likelihood=Categorical(), **options)
    return fitted.posteriors[0], jax.tree_util.Partial(_logits, network)


def _logits(network: Any, params: Any, x: jax.Array) -> jax.Array:
    return network.apply({"params": params}, x, False)


def _scores(fitted: vo.Fitted, parts: data.Parts) -> dict[str, float]:
    (x, y), rng = parts.test.take(slice(TEST_SIZE)), np.random.default_rng(0)
    shifted = [-fitted.log_prob(np.float32(shift(x, rng)), y).mean() for shift in SHIFTS.values()]
    familiar, *others = (
        special.entr(fitted.predict(images)).sum(1) for images in (x, *parts.unfamiliar.values())
    )
    return {
        "clean": float(-fitted.log_prob(*parts.test).mean()),
        "shifted": float(np.mean(shifted)),
        "auroc": float(np.mean([vo.metrics.auroc(familiar, other) for other in others])),
    }


def measure(
    options: Namespace, problem: str, method: str, _: Settings, seeds: Sequence[int], split: str
) -> Scores:
    """The scores of one network: bare, and with each number of draws."""
    parts, key = data.fashion(options.data), jax.random.key(seeds[0])
    steps = EPOCHS * len(parts.train.y) // 128
    q, apply_fn = trained(NETWORKS[problem], parts.train, seeds[0], steps)
    serve = functools.partial(
        vo.Fitted.from_posterior, likelihood=Categorical(), validation=parts.validation
    )
    # One draw of no width is the bare network, and its softening is a temperature.
    bare = vo.Gaussian(q.mean, jax.tree.map(np.zeros_like, q.mean))
    found = {"bare": _scores(serve(key, bare, apply_fn, num_samples=1), parts)}
    return found | {str(n): _scores(serve(key, q, apply_fn, num_samples=n), parts) for n in DRAWS}


@functools.cache
def signature(problem: str = "", method: str = "", split: str = "") -> list[float]:
    """The softening of made-up draws, and a few tracked steps."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(128, 2)).astype("f"), rng.integers(2, size=128)
    q, apply_fn = trained(models.Mlp(2, (3,)), data.Examples(x, y), 0, 4, optax.sgd(0.1))
    fitted = vo.Fitted.from_posterior(
        jax.random.key(0), q, apply_fn, likelihood=Categorical(), validation=(x, x[:, 0] > 0)
    )
    return fitted.predict(5 * x[:3])[:, 0].tolist()


def report(runner: Runner, options: Namespace) -> Iterator[str]:
    """Means over three seeds."""
    rows = []
    for network in selected(NETWORKS, options.only):
        runs = runner.each(network, "muon", {}, TEST_SEEDS)
        for name in runs[0] if runs else ():
            means = (np.mean([run[name][score] for run in runs]) for score in runs[0][name])
            rows.append([network, name, *(f"{mean:.3f}" for mean in means)])
    yield tables.table(["network", "draws", "clean NLL", "shifted NLL", "AUROC of entropy"], rows)
