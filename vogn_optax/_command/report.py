"""Scores a method's predictions, and prints the comparison."""

from typing import Any, NamedTuple

import jax
import numpy as np

import vogn_optax as vo
from vogn_optax._command import altered
from vogn_optax._command.classifier import Classifier, entropy
from vogn_optax._command.compiling import quick_jit
from vogn_optax._command.data import Dataset
from vogn_optax._command.recipes import Recipe

TITLES = {"vogn": "VOGN", "adam": "Adam"}
_ROWS = {
    "accuracy": ("accuracy ↑", ".4f"),
    "nll": ("NLL ↓", ".4f"),
    "shifted_nll": ("NLL under six shifts ↓", ".4f"),
    "ece": ("ECE ↓", ".4f"),
    "ood_auroc": ("AUROC on unfamiliar inputs ↑", ".4f"),
    "altered_auroc": ("AUROC on altered images ↑", ".4f"),
    "seconds": ("seconds to train", ".1f"),
}
_NEIGHBOUR, _MOST_NEIGHBOURS = 10, 10_000
# So many test images are shifted or altered in each way.
_CHANGED = 500


class Result(NamedTuple):
    """One method's figures, and what the plots need.

    Attributes:
        entropies: Those of the test images, and those of the unfamiliar ones.
        doubts: The same for the score that the AUROC comes from, which `doubt_name` names.
    """

    scores: dict[str, float]
    reliability: vo.metrics.Reliability
    entropies: list[np.ndarray]
    doubts: list[np.ndarray]
    doubt_name: str


def summary(recipe: Recipe, dataset: Dataset) -> str:
    """What is about to run, and on which data."""
    options, (count, *shape) = recipe.options, dataset.train.images.shape
    methods = "VOGN set by auto_vogn, and Adam with L2"
    if recipe.is_migrated:
        methods = "diagonal VOGN and plain Adam, as when this run began"
    elif options.data or options.model != "mlp":
        methods += ", whose defaults were tuned for the MLP on the bundled images"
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
        f"{dataset.unfamiliar_name}\n"
        f"Model: {options.model}, on {jax.device_count()} {jax.default_backend()} device(s)\n"
        f"Methods: {methods}\n"
        f"Calibration: {calibration}"
    )


def evaluate(method: str, classifier: Classifier, dataset: Dataset, seconds: float) -> Result:
    """The result on the test images and the unfamiliar ones.

    A posterior is scored by its novelty. One set of weights has none, and gets whichever of three
    usual scores does best on these very images.
    """
    images, labels = dataset.test
    shifted, others = altered.shifted(images[:_CHANGED]), altered.unfamiliar(images[:_CHANGED])
    groups = [images, dataset.unfamiliar, np.concatenate(shifted), np.concatenate(others)]
    both, ends = np.concatenate(groups), np.cumsum([len(group) for group in groups])
    if method == "vogn":
        log_probs, novelty = classifier.predictions(both)
        doubts = {"novelty": novelty}
    else:
        known = dataset.train.images[:: -(-len(dataset.train.images) // _MOST_NEIGHBOURS)]
        log_probs, logits, features = classifier.at_mean(both)
        doubts = {
            "entropy": np.asarray(entropy(log_probs)),
            "minus the largest logit": -logits.max(1),
            "distance to training features": _distances(features, classifier.at_mean(known)[2]),
        }
    count = len(labels)
    scores, reliability = jax.device_get(_measure(log_probs[:count], labels))
    parts = {name: np.split(x, ends[:-1]) for name, x in doubts.items()}
    aurocs = {name: vo.metrics.auroc(*own[:2]) for name, own in parts.items()}
    best = max(aurocs, key=lambda name: aurocs[name])
    scores |= {
        "shifted_nll": vo.metrics.nll(
            log_probs[ends[1] : ends[2]], np.tile(labels[:_CHANGED], len(shifted))
        ),
        "ood_auroc": aurocs[best],
        "altered_auroc": max(vo.metrics.auroc(own[0], own[3]) for own in parts.values()),
        "seconds": round(seconds, 3),
    }
    numbers = {name: float(scores[name]) for name in _ROWS}
    entropies, doubt = np.split(np.asarray(entropy(log_probs)), ends)[:2], parts[best][:2]
    return Result(numbers, reliability, entropies, doubt, best)


@quick_jit
def _measure(log_probs: jax.Array, labels: jax.Array) -> Any:
    scores = {
        "accuracy": vo.metrics.accuracy(log_probs, labels),
        "nll": vo.metrics.nll(log_probs, labels),
        "ece": vo.metrics.ece(log_probs, labels),
    }
    return scores, vo.metrics.reliability(log_probs, labels)


def _distances(features: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The cosine distance from each row of `features` to its tenth nearest in `known`."""
    features, known = (x / (np.linalg.norm(x, axis=1)[:, None] + 1e-12) for x in (features, known))
    rank, parts = (
        min(_NEIGHBOUR, len(known)) - 1,
        np.array_split(features, len(features) // 500 + 1),
    )
    return np.concatenate([np.partition(1 - part @ known.T, rank)[:, rank] for part in parts])


def table(results: dict[str, Result]) -> str:
    """The methods side by side."""
    lines = [" " * 30 + "".join(f"{TITLES[method]:>9}" for method in results)]
    for name, (label, style) in _ROWS.items():
        cells = "".join(f"{result.scores[name]:>9{style}}" for result in results.values())
        lines.append(f"{label:30}{cells}")
    used = (f"{TITLES[method]}: {result.doubt_name}" for method, result in results.items())
    return "\n".join([*lines, f"Scores for the AUROC. {'; '.join(used)}"])
