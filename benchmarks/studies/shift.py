"""Softened probabilities against the bare network with a temperature, on clean and shifted inputs.

Each network is trained inside `track_posterior` as in its own study, and served by
`Fitted.from_posterior`.
"""

import functools
import string
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from scipy import ndimage, special

import vogn_optax as vo
from benchmarks import data, minilm, signatures, tables, training
from benchmarks.data import Examples
from benchmarks.runner import TEST_SEEDS, Runner, Scores, Settings, selected
from benchmarks.studies import cifar, classification, pretrained

SHIFTED_SIZE, TYPING_ERRORS = 1000, 0.05
_MUON = "tracked muon", {"learning_rate": 0.02, "weight_decay": 0.1}
_ADAMW = "tracked adamw", {"learning_rate": 0.01, "weight_decay": 0.01}
# Each task, with the method and the settings that its own study chose.
RUNS = {name: (task, *_MUON) for name, task in classification.NETWORKS.items()} | {
    "CIFAR-10": (cifar.TASKS[cifar.SHORT], "tracked muon", cifar.MUON),
    "text": (pretrained.TASKS["LoRA"], *_ADAMW),
}
Shift = Callable[[np.ndarray, np.random.Generator], np.ndarray]
SHIFTS: dict[str, Shift] = {
    "noise": lambda x, rng: x + 0.7 * rng.normal(size=x.shape),
    "blur": lambda x, rng: ndimage.gaussian_filter(x, (0, 1, 1, 0)),
    "rotation": lambda x, rng: ndimage.rotate(x, 25, (1, 2), False, order=1, mode="nearest"),
    "translation": lambda x, rng: np.roll(x, 2, 2),
    "low contrast": lambda x, rng: 0.4 * x,
    "salt": lambda x, rng: np.where(rng.random(x.shape) < 0.1, x.max(), x),
}


def _shifted_images(test: Examples) -> Examples:
    (x, y), rng = test.take(slice(SHIFTED_SIZE)), np.random.default_rng(0)
    versions = [shift(x, rng) for shift in SHIFTS.values()]
    return Examples(np.concatenate(versions, dtype="f4"), np.tile(y, len(versions)))


@functools.cache
def _mistyped_queries(folder: Path) -> Examples:
    """Test queries with some characters replaced by random letters, after the frozen layers."""
    queries, rng = data.clinc(folder, "test"), np.random.default_rng(0)
    texts, y = queries.take(rng.permutation(len(queries.y))[:SHIFTED_SIZE])

    def mistyped(character: str) -> str:
        return (
            rng.choice(list(string.ascii_lowercase)) if rng.random() < TYPING_ERRORS else character
        )

    tokens = minilm.tokenize(["".join(map(mistyped, text)) for text in texts], pretrained.TOKENS)
    batches = (minilm.hidden_states(part, minilm.LAYERS - 1) for part in np.split(tokens, 4))
    return Examples(np.concatenate(list(batches)), y)


def _scores(fitted: vo.Fitted, parts: data.Parts, shifted: Examples) -> dict[str, float]:
    probabilities = np.asarray(fitted.predict(parts.test.x), float)
    familiar, *others = (
        special.entr(own).sum(1)
        for own in (probabilities, *map(fitted.predict, parts.unfamiliar.values()))
    )
    return {
        "clean": float(-np.log(probabilities[np.arange(len(familiar)), parts.test.y]).mean()),
        "shifted": float(-fitted.log_prob(*shifted).mean()),
        "auroc": float(np.mean([vo.metrics.auroc(familiar, other) for other in others])),
    }


def measure(
    options: Namespace, problem: str, method: str, _: Settings, seeds: Sequence[int], split: str
) -> Scores:
    """The scores of one network: bare, and with each number of draws."""
    task, _, settings = RUNS[problem]
    parts, key = task.load(options), jax.random.key(seeds[0])
    shifted = _mistyped_queries(options.data) if problem == "text" else _shifted_images(parts.test)
    trainer, state, _ = training.train(task, method, settings, seeds[0], parts.train)

    def scores(q: vo.Gaussian, num_samples: int) -> dict[str, float]:
        fitted = vo.Fitted.from_posterior(
            key,
            q,
            lambda params, x: trainer.apply(state.variables, params, x),
            likelihood=vo.likelihoods.Categorical(),
            validation=parts.validation,
            num_samples=num_samples,
        )
        return _scores(fitted, parts, shifted)

    q = trainer.compiled("posterior", state)
    # One draw of no width is the bare network, and its softening is a temperature.
    bare = scores(vo.Gaussian(q.mean, jax.tree.map(np.zeros_like, q.mean)), 1)
    counts = (2, 4, 8, 32) if problem == "MLP" else (8,)
    return {"bare": bare} | {str(count): scores(q, count) for count in counts}


def signature(problem: str, method: str, split: str) -> list[float]:
    task = RUNS[problem][0]
    return (
        signatures.of_method(method, False) + signatures.of_task(task) + signatures.of_softening()
    )


def report(runner: Runner, options: Namespace) -> Iterator[str]:
    """Means over three seeds on Fashion-MNIST. The two slow tasks have one."""
    rows = []
    for network in selected(RUNS, options.only):
        seeds = TEST_SEEDS if network in classification.NETWORKS else TEST_SEEDS[:1]
        runs = runner.each(network, RUNS[network][1], {}, seeds)
        for name in runs[0] if runs else ():
            means = (np.mean([run[name][score] for run in runs]) for score in runs[0][name])
            rows.append([network, name, *(f"{mean:.3f}" for mean in means)])
    yield tables.table(["network", "draws", "clean NLL", "shifted NLL", "AUROC of entropy"], rows)
