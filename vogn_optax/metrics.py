"""Accuracy, calibration and uncertainty of sampled predictions.

`logits` are shaped (samples, ..., classes), as `predict` returns them. `log_probs` are shaped
(..., classes), as `log_predictive` returns them; for a single network use `jax.nn.log_softmax`.
A `mask` is shaped like the labels, or like their first axes, and is False for what to leave out,
such as padding. The labels and predictions that it leaves out may hold NaN. The class -100 is
always left out. With `likelihood=Bernoulli()` each logit is read as two classes, no and yes.
Invalid values raise `ValueError`, or give NaN where they are traced and cannot be inspected.

Examples:
    >>> logits = jnp.log(jnp.array([[[0.9, 0.1], [0.4, 0.6]], [[0.7, 0.3], [0.4, 0.6]]]))
    >>> log_probs = vo.metrics.log_predictive(logits)
    >>> float(vo.metrics.accuracy(log_probs, jnp.array([0, 0])))
    0.5
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike

from vogn_optax._distributions.likelihood import Likelihood, check_likelihood
from vogn_optax._distributions.likelihoods import (
    NOT_LOGITS,
    Bernoulli,
    Categorical,
    Noisy,
    Normal,
    class_logits,
    sums_to_one,
)
from vogn_optax._util.checks import check_count, checked_mask, require
from vogn_optax._util.trees import is_traced, wide_dtype, widen

__all__ = [
    "Entropy",
    "Reliability",
    "accuracy",
    "auroc",
    "brier",
    "coverage",
    "ece",
    "entropy",
    "gaussian_log_likelihood",
    "interval",
    "log_likelihood",
    "log_predictive",
    "nll",
    "novelty",
    "predictive_moments",
    "quantiles",
    "reliability",
]

_IGNORED = -100
_NO_LABELS = "There must be at least one label that is neither masked nor ignored."


class Reliability(NamedTuple):
    """The bins of a reliability diagram. Empty bins have NaN confidence and accuracy.

    Attributes:
        confidence: The mean probability of the predicted class in each bin.
        accuracy: The share of correct predictions in each bin.
        count: The number of predictions in each bin.
    """

    confidence: jax.Array
    accuracy: jax.Array
    count: jax.Array  # type: ignore[assignment]


class Entropy(NamedTuple):
    """Predictive entropy in nats for each input.

    Attributes:
        total: The entropy of the averaged prediction.
        aleatoric: The average entropy of one sample's prediction.
        epistemic: Their difference: the mutual information of label and weights.
    """

    total: jax.Array
    aleatoric: jax.Array
    epistemic: jax.Array


class RiskCoverage(NamedTuple):
    """The curve of `risk_coverage`. Each field has an entry for each input."""

    threshold: jax.Array
    coverage: jax.Array
    risk: jax.Array


def log_predictive(logits: ArrayLike, *, likelihood: Likelihood | None = None) -> jax.Array:
    """The log of the class probabilities averaged over samples, computed in log space.

    Examples:
        >>> logits = jnp.log(jnp.array([[[0.9, 0.1]], [[0.7, 0.3]]]))
        >>> print(jnp.exp(vo.metrics.log_predictive(logits)).round(3))
        [[0.8 0.2]]
    """
    samples = _sample_log_probs(logits, likelihood)
    return logsumexp(samples, axis=0) - math.log(len(samples))


def log_likelihood(
    draws: Any, targets: ArrayLike, likelihood: Likelihood, *, mask: ArrayLike | None = None
) -> jax.Array:
    """The mean log-probability of the labels under the average of the draws' predictions.

    It is what `calibrate` raises. `Normal` scores the outputs of one input jointly, as one label.

    Args:
        draws: The outputs of each draw, as `predict` returns them.
        targets: As the likelihood takes them.
        likelihood: One of `likelihoods`.
        mask: False for the labels to leave out.

    Examples:
        >>> counts = vo.likelihoods.Poisson()
        >>> round(float(vo.metrics.log_likelihood(jnp.zeros((3, 1)), jnp.array([2]), counts)), 2)
        -1.69
    """
    check_likelihood(likelihood)
    draws = likelihood._read_draws(_not_probabilities(draws, likelihood))
    nan_if_invalid = sum(
        require(~applies.any(), message)
        for message, applies in jax.vmap(lambda x: likelihood._faults(x, targets, mask))(
            draws
        ).items()
    )
    terms, weights = jax.vmap(lambda x: likelihood._terms(x, targets, mask), out_axes=(0, None))(
        draws
    )
    nan_if_invalid += require(weights.sum() > 0, _NO_LABELS)
    mixed = jnp.where(weights > 0, logsumexp(terms, axis=0) - math.log(len(terms)), 0)
    return jnp.sum(weights * mixed) / weights.sum() + nan_if_invalid


def accuracy(
    log_probs: ArrayLike, labels: ArrayLike, *, mask: ArrayLike | None = None
) -> jax.Array:
    """The share of inputs whose most probable class is the label.

    Examples:
        >>> float(vo.metrics.accuracy(jnp.log(jnp.array([[0.8, 0.2]])), jnp.array([0])))
        1.0
    """
    log_probs, labels, counted, nan_if_invalid = _classification(log_probs, labels, mask)
    return (
        jnp.mean(log_probs.argmax(-1) == labels, dtype=log_probs.dtype, where=counted)
        + nan_if_invalid
    )


def nll(log_probs: ArrayLike, labels: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """The mean negative log-likelihood of the labels, in nats.

    Examples:
        >>> round(float(vo.metrics.nll(jnp.log(jnp.array([[0.5, 0.5]])), jnp.array([0]))), 3)
        0.693
    """
    log_probs, labels, counted, nan_if_invalid = _classification(log_probs, labels, mask)
    chosen = jnp.take_along_axis(log_probs, labels[:, None], axis=-1)[:, 0]
    return nan_if_invalid - jnp.mean(chosen, where=counted)


def brier(log_probs: ArrayLike, labels: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """The mean squared distance from the one-hot label, summed over classes: 0 to 2.

    Examples:
        >>> round(float(vo.metrics.brier(jnp.log(jnp.array([[0.5, 0.5]])), jnp.array([0]))), 3)
        0.5
    """
    log_probs, labels, counted, nan_if_invalid = _classification(log_probs, labels, mask)
    targets = jax.nn.one_hot(labels, log_probs.shape[-1], dtype=log_probs.dtype)
    distances = jnp.sum((jnp.exp(log_probs) - targets) ** 2, axis=-1)
    return jnp.mean(distances, where=counted) + nan_if_invalid


def reliability(
    log_probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15, mask: ArrayLike | None = None
) -> Reliability:
    """Confidence and accuracy in equal-width bins of confidence, each open on the left.

    Examples:
        >>> log_probs = jnp.log(jnp.array([[0.8, 0.2], [0.1, 0.9]]))
        >>> print(vo.metrics.reliability(log_probs, jnp.array([0, 0]), num_bins=2).accuracy)
        [nan 0.5]
    """
    check_count("num_bins", num_bins, 1)
    log_probs, labels, counted, nan_if_invalid = _classification(log_probs, labels, mask)
    confidence = jnp.exp(log_probs.max(-1))
    correct = (log_probs.argmax(-1) == labels).astype(confidence.dtype)
    bins = jnp.clip(jnp.ceil(confidence * num_bins).astype(jnp.int32) - 1, 0, num_bins - 1)
    # A reduction, not a scatter: adding millions of float32 values one by one drifts.
    member = (bins[:, None] == jnp.arange(num_bins, dtype=jnp.int32)[None]) & counted[:, None]
    count = member.sum(0)
    means = (
        jnp.where(member, values[:, None], 0).sum(0) / count.astype(values.dtype) + nan_if_invalid
        for values in (confidence, correct)
    )
    return Reliability(next(means), next(means), count)


def ece(
    log_probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15, mask: ArrayLike | None = None
) -> jax.Array:
    """Expected calibration error: the mean gap between confidence and accuracy over the bins.

    Examples:
        >>> round(float(vo.metrics.ece(jnp.log(jnp.array([[0.8, 0.2]])), jnp.array([0]))), 3)
        0.2
    """
    bins = reliability(log_probs, labels, num_bins=num_bins, mask=mask)
    gaps = jnp.where(bins.count > 0, jnp.abs(bins.confidence - bins.accuracy), 0)
    return jnp.average(gaps, weights=bins.count.astype(gaps.dtype))


def entropy(logits: ArrayLike, *, likelihood: Likelihood | None = None) -> Entropy:
    """The predictive entropy of each input, and its aleatoric and epistemic parts.

    Examples:
        >>> disagreeing = jnp.array([[[50.0, 0.0]], [[0.0, 50.0]]])
        >>> print(vo.metrics.entropy(disagreeing).epistemic.round(3))
        [0.693]
    """
    samples = _sample_log_probs(logits, likelihood)
    total = _entropy(logsumexp(samples, axis=0) - math.log(len(samples)))
    aleatoric = _entropy(samples).mean(0)
    return Entropy(total, aleatoric, jnp.maximum(total - aleatoric, 0))


def novelty(
    logits: Any, *, mask: ArrayLike | None = None, likelihood: Likelihood | None = None
) -> jax.Array:
    """One score for each input, which is high if the input is unlike the training data.

    Args:
        logits: Shaped (samples, inputs, classes), or (samples, inputs) for one binary logit. For
            a sequence's tokens, use `entropy`.
        mask: With a likelihood of several labels, False for those to leave out of the average.
        likelihood: For the draws of any other model, such as one with many binary labels.

    Examples:
        >>> agreed, disputed = [[4.0, 0.0], [4.2, 0.0]], [[6.0, 0.0], [2.0, 0.0]]
        >>> scores = vo.metrics.novelty(jnp.array([agreed, disputed]).swapaxes(0, 1))
        >>> bool(scores[0] < scores[1])
        True
    """
    if likelihood is None:
        is_binary = jnp.ndim(logits) == 2 or jnp.shape(logits)[-1:] == (1,)
        likelihood = Bernoulli() if is_binary else Categorical()
    check_likelihood(likelihood)
    return likelihood.novelty(_not_probabilities(logits, likelihood), mask)


def auroc(familiar_scores: ArrayLike, unfamiliar_scores: ArrayLike) -> jax.Array:
    """The chance that an unfamiliar input scores above a familiar one; ties count half.

    Use a score that grows with doubt, such as `novelty(logits)`.

    Examples:
        >>> float(vo.metrics.auroc(jnp.array([0.1, 0.4]), jnp.array([0.3, 0.9])))
        0.75
    """
    dtype = wide_dtype(familiar_scores, unfamiliar_scores)
    scores = familiar_scores, unfamiliar_scores
    # NumPy keeps scores apart that JAX would round to one float32.
    xp: Any = jnp if any(map(is_traced, jax.tree.leaves(scores))) else np
    familiar, unfamiliar = (xp.asarray(x, dtype if xp is jnp else np.float64) for x in scores)
    if familiar.ndim != 1 or unfamiliar.ndim != 1 or not familiar.size or not unfamiliar.size:
        raise ValueError(
            "familiar_scores and unfamiliar_scores must each hold one score for each input, "
            f"got shapes {familiar.shape} and {unfamiliar.shape}."
        )
    nan_if_invalid = require(
        ~(xp.isnan(familiar).any() | xp.isnan(unfamiliar).any()),
        "The scores hold NaN. Check the predictions that they come from.",
    )
    ordered = xp.sort(familiar)
    below = xp.searchsorted(ordered, unfamiliar, side="left").astype(dtype)
    not_above = xp.searchsorted(ordered, unfamiliar, side="right").astype(dtype)
    return jnp.mean(below + not_above) / (2 * familiar.size) + nan_if_invalid


def risk_coverage(doubts: ArrayLike, losses: ArrayLike) -> RiskCoverage:
    """What is left of the loss if the inputs of greatest doubt are declined.

    To decline errors, use one minus the largest probability. `novelty` is for unfamiliar inputs.

    Args:
        doubts: A score for each input.
        losses: Each input's loss, such as whether its answer is wrong.

    Returns:
        For each of the sorted doubts as a `threshold`, the `coverage`, which is the share of inputs
        at or below it, and the `risk`, which is their mean loss.

    Examples:
        >>> curve = vo.metrics.risk_coverage(jnp.array([0.4, 0.1]), jnp.array([True, False]))
        >>> print(curve.coverage, curve.risk)
        [0.5 1. ] [0.  0.5]
    """
    doubts, losses = widen(jnp.asarray(doubts)), widen(jnp.asarray(losses))
    if doubts.ndim != 1 or doubts.shape != losses.shape or not doubts.size:
        raise ValueError(
            "doubts and losses must each hold one number for each input, got shapes "
            f"{doubts.shape} and {losses.shape}."
        )
    nan_if_invalid = require(~jnp.isnan(doubts).any(), "The doubts hold NaN.")
    order = doubts.argsort()
    # Inputs of equal doubt are answered together.
    counts = jnp.searchsorted(doubts[order], doubts[order], side="right")
    risk = losses[order].cumsum()[counts - 1] / counts + nan_if_invalid
    return RiskCoverage(doubts[order], counts / len(counts), risk)


def predictive_moments(
    means: ArrayLike, noise_stddev: ArrayLike = 0.0
) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of a regression's predictive mixture.

    Args:
        means: Each sample's prediction, shaped (samples, inputs, ...).
        noise_stddev: The observation noise: a number, or an array with as many axes as `means`
            that broadcasts to it.

    Examples:
        >>> mean, variance = vo.metrics.predictive_moments(jnp.array([[1.0], [3.0]]), 1.0)
        >>> print(mean, variance)
        [2.] [2.]
    """
    means, noise = _regression(means, noise_stddev)
    return means.mean(0), means.var(0) + jnp.mean(noise**2, axis=0)


def gaussian_log_likelihood(
    means: ArrayLike, targets: ArrayLike, noise_stddev: ArrayLike, *, mask: ArrayLike | None = None
) -> jax.Array:
    """The mean log-density of the targets under a regression's predictive mixture.

    Args:
        means: Each sample's prediction, shaped (samples, inputs, ...).
        targets: Shaped (inputs, ...). The outputs of one input are scored jointly.
        noise_stddev: As for `predictive_moments`, and above 0.
        mask: False for the targets to leave out.

    Examples:
        >>> value = vo.metrics.gaussian_log_likelihood(jnp.zeros((3, 1)), jnp.zeros(1), 1.0)
        >>> round(float(value), 3)
        -0.919
    """
    draws = Noisy(*_regression(means, noise_stddev))
    return log_likelihood(draws, _targets(targets, draws.centre, mask)[0], Normal(), mask=mask)


def quantiles(
    means: Any,
    noise_stddev: ArrayLike | None = None,
    levels: ArrayLike = 0.5,
    *,
    likelihood: Likelihood | None = None,
) -> jax.Array:
    """The quantiles of each output under a regression's predictive mixture.

    They are those of the mixture itself, which may be skewed or have several modes.

    Args:
        means: Each sample's prediction, shaped (samples, inputs, ...).
        noise_stddev: As for `predictive_moments`. It may differ between inputs and samples.
        levels: A probability strictly between 0 and 1, or an array of them.
        likelihood: In place of `noise_stddev`. `means` are then the draws of any outputs.

    Returns:
        An array shaped (*levels.shape, inputs, ...).

    Examples:
        >>> median, high = vo.metrics.quantiles(jnp.ones((3, 1)), 1.0, [0.5, 0.975])
        >>> print(f"{median[0]:.2f} {high[0]:.2f}")
        1.00 2.96
    """
    likelihood, draws = _mixture(means, noise_stddev, likelihood)
    return likelihood.quantiles(draws, levels)


def interval(
    means: Any,
    noise_stddev: ArrayLike | None = None,
    *,
    level: float = 0.9,
    likelihood: Likelihood | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The lower and upper ends of the central interval that holds `level` of each prediction.

    Examples:
        >>> lower, upper = vo.metrics.interval(jnp.zeros((3, 1)), 1.0, level=0.95)
        >>> print(f"{lower[0]:.2f} {upper[0]:.2f}")
        -1.96 1.96
    """
    likelihood, draws = _mixture(means, noise_stddev, likelihood)
    return likelihood.interval(draws, level)


def coverage(
    means: Any,
    targets: ArrayLike,
    noise_stddev: ArrayLike | None = None,
    *,
    level: float = 0.9,
    likelihood: Likelihood | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The share of targets inside their `interval`. It is near `level` for a calibrated model.

    For counts it is somewhat higher, since both ends belong to the interval.

    Examples:
        >>> float(vo.metrics.coverage(jnp.zeros((3, 2)), jnp.array([1.0, 2.0]), 1.0))
        0.5
    """
    if isinstance(likelihood, Categorical | Bernoulli):
        raise ValueError("A classifier's intervals hold probabilities, not labels. Use ece.")
    lower, upper = interval(means, noise_stddev, level=level, likelihood=likelihood)
    targets, counted, nan_if_invalid = _targets(targets, lower[None], mask)
    if likelihood is not None:
        counted &= ~likelihood._ignored(targets, targets.shape)
    nan_if_invalid += require(
        ~jnp.isnan(targets + lower).any(where=counted),
        "The targets or the predictions hold NaN. Leave missing targets out with mask=.",
    )
    inside = (lower <= targets) & (targets <= upper)
    return jnp.mean(inside, dtype=lower.dtype, where=counted) + nan_if_invalid


def _sample_log_probs(logits: ArrayLike, likelihood: Likelihood | None) -> jax.Array:
    return jax.nn.log_softmax(class_logits(_not_probabilities(logits, likelihood), likelihood, 2))


def _not_probabilities(logits: Any, likelihood: Likelihood | None) -> Any:
    """`logits`, unless there are enough rows to be sure that they are probabilities."""
    has_rows = hasattr(logits, "shape") and math.prod(logits.shape[:-1]) >= 8
    if has_rows and isinstance(likelihood, Categorical | None) and not is_traced(logits):
        require(~(sums_to_one(logits).all() & (jnp.min(logits) >= 0)), NOT_LOGITS)
    return logits


def _mixture(
    means: Any, noise_stddev: Any, likelihood: Likelihood | None
) -> tuple[Likelihood, Any]:
    """A likelihood and its draws, from either way to give them."""
    if (noise_stddev is None) == (likelihood is None):
        raise TypeError("Give either noise_stddev, or likelihood= for the draws as they are.")
    if likelihood is None:
        return Normal(), Noisy(*_regression(means, noise_stddev))
    check_likelihood(likelihood)
    return likelihood, means


def _entropy(log_probs: jax.Array) -> jax.Array:
    return -jnp.sum(jnp.exp(log_probs) * jnp.where(jnp.isneginf(log_probs), 0, log_probs), axis=-1)


def _classification(
    log_probs: ArrayLike, labels: ArrayLike, mask: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Checked log-probabilities (n, classes), labels and mask (n,), and `require`'s term."""
    log_probs, labels = widen(log_probs), jnp.asarray(labels)
    if log_probs.ndim < 2 or labels.shape != log_probs.shape[:-1] or not log_probs.size:
        raise ValueError(
            "log_probs must be shaped (inputs, classes) and labels (inputs,), neither empty; got "
            f"{log_probs.shape} and {labels.shape}. Average samples with log_predictive, and give "
            "labels as class indices."
        )
    if not (jnp.issubdtype(labels.dtype, jnp.integer) or labels.dtype == bool):
        raise TypeError(
            f"labels must be integers, got {labels.dtype}. For soft ones, use log_likelihood."
        )
    classes, (counted, nan_if_invalid) = log_probs.shape[-1], _counted(mask, labels.shape)
    counted &= labels.astype(int) != _IGNORED
    nan_if_invalid += require(counted.any(), _NO_LABELS)
    log_probs, counted = log_probs.reshape(-1, classes), counted.reshape(-1)
    labels = jnp.where(counted, labels.reshape(-1).astype(int), 0)
    # Narrow enough to catch logits. bfloat16 rounds a log-probability in proportion to its size.
    tolerance = 0.02 + math.log(classes) / 64
    nan_if_invalid += require(
        jnp.all((labels >= 0) & (labels < classes)),
        f"labels must lie in 0..{classes - 1}. Renumber them, or leave padding out with mask=.",
    ) + require(
        jnp.all(jnp.abs(logsumexp(log_probs, axis=-1)) < tolerance, where=counted),
        "log_probs must be the logs of probabilities that sum to 1, with no NaN. "
        "Pass logits through log_predictive or jax.nn.log_softmax.",
    )
    return log_probs, labels, counted, nan_if_invalid


def _counted(mask: ArrayLike | None, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """`mask` as booleans of the labels' `shape`, and the term from `require`."""
    counted, nan_if_invalid = checked_mask(mask, shape)
    return counted, nan_if_invalid + require(counted.any(), _NO_LABELS)


def _targets(
    targets: ArrayLike, means: jax.Array, mask: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Checked targets, which of them count, and the term from `require`."""
    targets = jnp.asarray(targets, means.dtype)
    if targets.shape != means.shape[1:]:
        raise ValueError(
            f"targets must have the shape of one sample of means, {means.shape[1:]}, "
            f"got {targets.shape}. Reshape one of them."
        )
    return targets, *_counted(mask, targets.shape)


def _regression(means: ArrayLike, noise_stddev: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Checked means, and the noise in their shape."""
    means = widen(means)
    noise = jnp.asarray(noise_stddev, means.dtype)
    if means.ndim < 2 or not means.size:
        raise ValueError(
            f"means must be shaped (samples, inputs, ...), got {means.shape}. "
            "For a single network pass means[None]."
        )
    if noise.ndim and (
        noise.ndim != means.ndim
        or any(n not in (1, m) for n, m in zip(noise.shape, means.shape, strict=True))
    ):
        raise ValueError(
            f"noise_stddev must be a number or have the axes of means, {means.shape}, got "
            f"{noise.shape}. For one value a sample, add axes: noise_stddev[:, None]."
        )
    nan_if_invalid = require(jnp.all(noise >= 0), "noise_stddev must be 0 or more, with no NaN.")
    return means, jnp.broadcast_to(noise + nan_if_invalid, means.shape)
