"""Scores a method's predictions, and prints the comparison."""

import sys
from typing import Any, NamedTuple

import jax
import numpy as np

import vogn_optax as vo
from vogn_optax._command import hosts
from vogn_optax._command.classifier import Classifier, entropy
from vogn_optax._command.data import Dataset
from vogn_optax._command.recipes import Recipe

TITLES = {"vogn": "VOGN", "adam": "Adam"}
_ROWS = {
    "accuracy": ("accuracy ↑", ".4f"),
    "nll": ("NLL ↓", ".4f"),
    "ece": ("ECE ↓", ".4f"),
    "ood_auroc": ("AUROC on unfamiliar inputs ↑", ".4f"),
    "seconds": ("seconds to train", ".1f"),
}


class Result(NamedTuple):
    """One method's figures, and what the plots need."""

    scores: dict[str, float]
    reliability: vo.metrics.Reliability
    familiar_entropy: np.ndarray
    unfamiliar_entropy: np.ndarray


def summary(recipe: Recipe, dataset: Dataset) -> str:
    """What is about to run, and on which data."""
    options, (count, *shape) = recipe.options, dataset.train.images.shape
    calibration = "none"
    if dataset.validation:
        calibration = f"on {len(dataset.validation.labels):,} images that neither method trains on"
    elif recipe.calibrates:
        calibration = "none, since there are too few images to hold some out"
    return (
        f"{options.data or 'Fashion-MNIST (Zalando Research)'}: {count:,} training and "
        f"{len(dataset.test.labels):,} test images of {'×'.join(map(str, shape))}, "
        f"{dataset.classes} classes\n"
        f"Unfamiliar inputs: {len(dataset.unfamiliar):,} images from "
        f"{options.unfamiliar or 'MNIST (LeCun, Cortes and Burges)'}\n"
        f"Model: {options.model}, on {jax.device_count()} {jax.default_backend()} device(s)\n"
        f"Methods: {recipe.description}\n"
        f"Calibration: {calibration}"
    )


def evaluate(classifier: Classifier, dataset: Dataset, seconds: float) -> Result:
    """The result on the test images and the unfamiliar ones."""
    images, labels = dataset.test
    both = np.concatenate([images, dataset.unfamiliar])
    test, unfamiliar = np.split(
        classifier.log_probabilities(both, hosts.whole_mesh()), [len(labels)]
    )
    scores, *rest = jax.device_get(_measure(test, unfamiliar, labels))
    numbers = {name: float(scores[name]) for name in _ROWS if name in scores}
    return Result(numbers | {"seconds": round(seconds, 3)}, *rest)


@jax.jit
def _measure(log_probs: jax.Array, unfamiliar: jax.Array, labels: jax.Array) -> Any:
    entropies = entropy(log_probs), entropy(unfamiliar)
    scores = {
        "accuracy": vo.metrics.accuracy(log_probs, labels),
        "nll": vo.metrics.nll(log_probs, labels),
        "ece": vo.metrics.ece(log_probs, labels),
        "ood_auroc": vo.metrics.auroc(*entropies),
    }
    return scores, vo.metrics.reliability(log_probs, labels), *entropies


def table(results: dict[str, Result]) -> str:
    """The methods side by side."""
    lines = [" " * 30 + "".join(f"{TITLES[method]:>9}" for method in results)]
    for name, (label, style) in _ROWS.items():
        cells = "".join(f"{result.scores[name]:>9{style}}" for result in results.values())
        lines.append(f"{label:30}{cells}")
    return "\n".join(lines)


def show_progress(method: str, epoch: int, epochs: int, loss: float) -> None:
    """One line that rewrites itself on a terminal; about ten lines in a log."""
    line = f"{TITLES[method]}  epoch {epoch:>{len(str(epochs))}}/{epochs}  loss {loss:.4f}"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if epoch == epochs else "", file=sys.stderr, flush=True)
    elif epoch == epochs or epoch % max(1, epochs // 10) == 0:
        print(line, file=sys.stderr, flush=True)
