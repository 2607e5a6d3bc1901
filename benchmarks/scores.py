"""Scores of sampled logits, and the temperature that every method is given."""

import jax
import numpy as np
from scipy import optimize, special

import vogn_optax as vo


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of logits (samples, inputs, classes) that gives their average the lowest NLL."""

    def nll(log_temperature: float) -> float:
        log_probs = special.log_softmax(logits / np.exp(log_temperature), -1)
        return -special.logsumexp(log_probs[:, np.arange(len(labels)), labels], 0).mean()

    found = optimize.minimize_scalar(nll, bounds=(-2, 3), options={"xatol": 1e-3})
    return float(np.exp(found.x))


def score(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Logits beyond the last label are those of unfamiliar inputs, and give the AUROC."""
    return {name: round(float(value), 5) for name, value in _score(logits, labels).items()}


@jax.jit
def _score(logits: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
    size = len(labels)
    log_probs = vo.metrics.log_predictive(logits[:, :size])
    scores = {
        "accuracy": 100 * vo.metrics.accuracy(log_probs, labels),
        "nll": vo.metrics.nll(log_probs, labels),
        "ece": vo.metrics.ece(log_probs, labels),
    }
    if logits.shape[1] > size:
        entropy = vo.metrics.entropy(logits).total
        scores["auroc"] = vo.metrics.auroc(entropy[:size], entropy[size:])
    return scores
