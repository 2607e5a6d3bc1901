"""Fits a posterior's width, and a temperature or a noise level, on validation data."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from vogn_optax._distributions.correlated import gaussian
from vogn_optax._distributions.likelihood import Likelihood, check_likelihood
from vogn_optax._distributions.likelihoods import (
    NOT_LOGITS,
    Categorical,
    NormalMixture,
    is_pair,
    sums_to_one,
)
from vogn_optax._distributions.protocol import is_distribution
from vogn_optax._distributions.rounding import Draw
from vogn_optax._prediction.calibration_search import search
from vogn_optax._prediction.default_likelihood import default_likelihood
from vogn_optax._prediction.outputs import model_outputs
from vogn_optax._prediction.predict_loops import Loops, Posteriors, count_inputs, members
from vogn_optax._util.checks import typed_key
from vogn_optax._util.containers import as_arrays
from vogn_optax._util.hosts import differs_between_hosts, from_first_host, to_numpy
from vogn_optax._util.trees import Tree, widen

# A few residuals usually miss the rare large ones, and too little noise then costs far more than
# too much. So a regression must gain 7 nats in all to halve its width, or the model's own noise.
_CAUTION = 10.0
# A few labels that are all right would otherwise drive the temperature to 0.
_CAUTION_OF_CLASSIFIERS = 2.0


def calibrate(
    key: Any,
    q: Posteriors,
    apply_fn: Callable[..., Any],
    inputs: Tree,
    labels: ArrayLike,
    *,
    likelihood: Likelihood | None = None,
    num_samples: int = 32,
    batch_size: int | None = None,
    linearize: bool = False,
    mask: ArrayLike | None = None,
) -> tuple[Any, float]:
    """Fits the likelihood's level, and widens or narrows `q`, to lower the validation NLL.

    The width changes only as far as the gain is clear of its standard error, so that the result
    still shows which inputs are unfamiliar. On these data, with the same key and number of samples,
    the NLL is never worse than it was. It takes about eight predictions, holds one draw's outputs
    at a time, and cannot be jitted. On several hosts, all must call it, with global arrays or with
    the same ones, and all get the same result.

    Args:
        key: A random key. Every trial uses the draws that `predict` makes from it.
        q: A posterior of any kind, or a list of them for an ensemble.
        apply_fn: `apply_fn(params, inputs)` in evaluation mode, which gives the outputs that the
            likelihood takes. Calls with the same function and shapes share one compilation.
        inputs: The validation inputs, which training has not seen: an array or a tree of arrays.
        labels: Their labels or targets.
        likelihood: One of `likelihoods`. It may be left out for class indices, which get
            `Categorical()`, and for real numbers, which get `Normal()`.
        num_samples: As for `predict`. Use the number that you will predict with.
        batch_size: As for `predict`.
        linearize: As for `predict`.
        mask: Booleans shaped like `labels`, or like their first axes, and False for what to leave
            out, such as padding.

    Returns:
        `(q, level)`, for `predict`. The level is a temperature, which divides logits, or a factor
        on the noise. For `Normal()` of means alone that noise is 1, so the level is its stddev.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (2000, 3))
        >>> labels = jax.random.categorical(jax.random.key(1), x)
        >>> overconfident = vo.Gaussian(3 * jnp.eye(3), jnp.full((3, 3), 0.001))
        >>> q, temperature = vo.calibrate(
        ...     jax.random.key(2), overconfident, lambda w, x: x @ w, x, labels, num_samples=4
        ... )
        >>> round(temperature)
        3
    """
    data = as_arrays(inputs), _array(labels), None if mask is None else _array(mask)
    if differs_between_hosts((jax.random.key_data(typed_key(key)), data)):
        raise ValueError(
            "Each host has passed a key or validation data of its own. Pass the same on all, or "
            "join the hosts' data with jax.make_array_from_process_local_data."
        )
    labels, kept = _checked_labels(*data)
    check: Any = None
    if likelihood is None:
        likelihood, check = default_likelihood(labels, kept)
    check_likelihood(likelihood)
    run = Loops(num_samples, "log_mean", batch_size, mirrored=linearize).shared()

    def objective(log_width: float, log_levels: np.ndarray) -> tuple[np.ndarray, float]:
        evaluate = Partial(_evaluate, apply_fn, likelihood, check, linearize, 2.0**log_levels)
        scores = jax.tree.map(to_numpy, run(evaluate, key, _widened(q, log_width), data))
        if not log_width:
            _check_scores(scores)
        weights = np.exp(scores.log_weights, dtype=float)[..., None]
        terms = weights * np.where(weights > 0, scores.log_probs, 0)
        losses = -terms.reshape(len(labels), -1, len(log_levels)).sum(1)
        if likelihood.is_continuous:
            has_noise = not likelihood.fits_noise or _is_ever(scores.has_noise)
            penalty = _CAUTION * (_penalty(log_width) + has_noise * _penalty(log_levels))
        else:
            penalty = _CAUTION_OF_CLASSIFIERS * _penalty(log_levels)
        return losses + penalty / len(losses), weights.sum()

    lowest, highest = np.log2(likelihood.level_range(labels[kept])).tolist()
    log_width, log_level = from_first_host(search(objective, lowest, highest))
    if highest and (log_level > highest - 0.2 or (lowest and log_level < lowest + 0.2)):
        warnings.warn(
            f"The level ended at the limit of its range, {2**log_level:.3g}. The model gets every "
            "one of these labels right, or does no better than chance. Use more validation data, "
            "which training has not seen.",
            stacklevel=2,
        )
    return _widened(q, log_width) if log_width else q, 2.0**log_level


class _Scores(NamedTuple):
    """What one draw gives for each input. All are logarithms, to be averaged alike over draws.

    Attributes:
        log_probs: The likelihood's terms, with a last axis for the levels.
        log_weights: How much each term counts.
        faults: For each message, whether it applies.
        could_be_logits: Whether the outputs are anything but a row of probabilities.
        has_noise: Whether the model gives a noise level.
    """

    log_probs: Any
    log_weights: Any
    faults: dict[str, Any]
    could_be_logits: Any
    has_noise: Any


def _evaluate(
    apply_fn: Callable[..., Any],
    likelihood: Likelihood,
    check: Callable[[Tree, jax.Array], None] | None,
    linearize: bool,
    levels: jax.Array,
    draw: Draw,
    inputs: Tree,
    labels: jax.Array,
    mask: jax.Array | None,
) -> _Scores:
    outputs = model_outputs(lambda p: apply_fn(p, inputs), draw, linearize, likelihood)
    if check:
        check(outputs, labels)

    def flag(is_so: Any) -> jax.Array:
        is_so = is_so if jnp.ndim(is_so) else jnp.full(len(labels), is_so)
        return jnp.log(widen(is_so.reshape(len(labels), -1).any(1)))

    log_probs = jax.lax.map(
        lambda level: likelihood._terms(likelihood.at_level(outputs, level), labels, mask)[0],
        levels,
    )
    return _Scores(
        jnp.moveaxis(log_probs, 0, -1),
        jnp.log(likelihood._terms(outputs, labels, mask)[1]),
        jax.tree.map(flag, likelihood._faults(outputs, labels, mask)),
        flag(~sums_to_one(outputs) if isinstance(likelihood, Categorical) else True),
        flag(is_pair(outputs) or isinstance(likelihood, NormalMixture)),
    )


def _is_ever(flags: np.ndarray) -> bool:
    return bool(flags.max() > -np.inf)


def _check_scores(scores: _Scores) -> None:
    for message, flags in scores.faults.items():
        if _is_ever(flags):
            raise ValueError(message)
    if not _is_ever(scores.log_weights):
        raise ValueError("There are no labels to calibrate on. Check the data and any mask.")
    if not _is_ever(scores.could_be_logits):
        raise ValueError(NOT_LOGITS)


def _penalty(log_factor: float | np.ndarray) -> np.ndarray:
    """The cost of a factor below 1. It grows slowly, so data can still call for any."""
    return np.log1p(np.minimum(log_factor, 0) ** 2)


def _widened(q: Posteriors, log_width: float) -> Any:
    widened = [
        gaussian(
            member.mean,
            jax.tree.map(lambda x: x * 2.0 ** float(log_width), member.scale),
            member.basis,
            calibrated=True,
        )
        for member in members(q)
    ]
    return widened[0] if is_distribution(q) else widened


def _array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(as_arrays(value))


def _checked_labels(inputs: Tree, labels: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
    """All hosts' labels, and for each of them whether the mask keeps it."""
    labels = to_numpy(labels)
    if labels.dtype.kind in "OSTU":
        raise TypeError("labels hold text. Number the classes from 0, in the order of the logits.")
    if labels.shape[:1] != (count := count_inputs(inputs),):
        raise ValueError(f"There are {count} inputs, but labels has shape {labels.shape}.")
    mask = np.ones(count, bool) if mask is None else to_numpy(mask)
    if not mask.ndim or mask.shape != labels.shape[: mask.ndim] or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"mask must hold a boolean for each label or input, shape {labels.shape}, got "
            f"{mask.dtype}{list(mask.shape)}."
        )
    if not mask.any():
        raise ValueError("There are no labels to calibrate on. Check the data and any mask.")
    return labels, np.broadcast_to(mask.astype(bool).T, labels.T.shape).T
