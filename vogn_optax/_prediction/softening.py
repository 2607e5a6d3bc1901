"""Predictions that soften where the draws of a posterior disagree.

A posterior that costs no accuracy is so narrow that its draws repeat the bare network. How little
they differ still depends on the input, by orders of magnitude. So their variance, against its usual
size, raises a classifier's temperature or a regression's noise.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from vogn_optax._distributions.likelihood import Likelihood, check_likelihood
from vogn_optax._distributions.likelihoods import Categorical
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import Tree, is_traced

# The gains to try, times the median variance.
_GAINS = np.array([0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1])
# A greater gain is taken if it costs at most this share of a classifier's NLL, or so many nats.
_COST_OF_CLASSES, _COST_OF_DENSITIES = 0.007, 0.01
# A few labels that are all right would otherwise drive the temperature to 0.
_CAUTION = 2.0
_BISECTIONS = 12


class Softening(NamedTuple):
    """What `fit_softening` finds and `soften` applies. The defaults change nothing.

    Attributes:
        level: The temperature, or the factor on the noise, where the draws agree.
        gain: That level grows by √(1 + gain × the draws' variance).
        width: The factor on how far a classifier's draws lie from their mean.

    Examples:
        >>> logits = jnp.array([[[3.0, -3.0]], [[1.0, -1.0]]])
        >>> print(vo.soften(logits, vo.Softening(level=2.0))[:, 0, 0])
        [1.5 0.5]
    """

    level: Any = 1.0
    gain: Any = 0.0
    width: Any = 1.0


def soften(draws: Tree, softening: Softening, likelihood: Likelihood | None = None) -> Tree:
    """The draws' outputs, with a temperature or a noise that grows where they disagree.

    Args:
        draws: Logits, or other outputs for the likelihood, shaped (samples, inputs, ...).
        softening: From `fit_softening`, for as many draws of the same posterior.
        likelihood: By default `Categorical()`.

    Returns:
        Outputs of the same shape, for `metrics` or the likelihood's methods.

    Examples:
        >>> logits = jnp.array([[[2.0, -2.0], [2.1, -2.1]], [[2.0, -2.0], [1.9, -1.9]]])
        >>> print(vo.soften(logits, vo.Softening(gain=75.0)).mean(0)[:, 0].round(2))
        [2. 1.]
    """
    likelihood = likelihood or Categorical()
    draws = likelihood.at_level(likelihood._read_draws(draws), 1.0)
    variance = likelihood.relative_variance(draws)
    if likelihood.has_classes:
        draws = _narrowed(draws, softening.width)
    return likelihood.softened(draws, softening.level, softening.gain * variance)


def fit_softening(
    draws: Tree,
    labels: ArrayLike,
    *,
    likelihood: Likelihood | None = None,
    mask: ArrayLike | None = None,
) -> Softening:
    """The strongest softening that costs next to nothing on clean validation data.

    It needs no shifted inputs. Where the draws' variance says nothing, only the level is fitted.

    Args:
        draws: The outputs of a few draws on inputs that training has not seen, shaped
            (samples, inputs, ...), as from `predict(..., average=None)`.
        labels: Their labels.
        likelihood: By default `Categorical()`.
        mask: Which labels count.

    Examples:
        >>> logits = jnp.tile(jnp.array([4.0, 0.0]), (2, 400, 1))
        >>> softening = vo.fit_softening(logits, (jnp.arange(400) % 4 == 0).astype(int))
        >>> print(jax.nn.softmax(vo.soften(logits, softening))[0, 0].round(2))
        [0.75 0.25]
    """
    likelihood = likelihood or Categorical()
    check_likelihood(likelihood)
    draws, labels = likelihood._read_draws(draws), jnp.asarray(labels)
    # Outside `jit`, the likelihood says here what is wrong with the labels.
    counted = likelihood.counted(jax.tree.map(lambda x: x[0], draws), labels, mask)
    if not is_traced(counted) and not counted.any():
        raise ValueError("There are no labels to fit on. Check the data and any mask.")
    limits = np.log(likelihood.level_range(None if is_traced(labels) else np.asarray(labels)))
    return _search(likelihood, draws, labels, mask, limits)


@jit_arrays
def _search(likelihood: Likelihood, draws: Tree, labels: Any, mask: Any, limits: Any) -> Softening:
    draws = likelihood.at_level(draws, 1.0)
    counted = likelihood.counted(jax.tree.map(lambda x: x[0], draws), labels, mask)

    def losses(softening: Softening) -> jax.Array:
        each = jax.vmap(likelihood.log_prob, (0, None, None))
        log_probs = each(likelihood.smoothed(soften(draws, softening, likelihood)), labels, mask)
        return jnp.where(counted, np.log(len(log_probs)) - jax.nn.logsumexp(log_probs, 0), 0)

    def at_best_level(pair: tuple[jax.Array, jax.Array]) -> tuple[Softening, jax.Array]:
        def total(log_level: jax.Array) -> jax.Array:
            caution = _CAUTION * jnp.log1p(jnp.minimum(log_level, 0) ** 2)
            return losses(Softening(jnp.exp(log_level), *pair)).sum() + caution

        def halved(_: Any, ends: jax.Array) -> jax.Array:
            slope = jax.jvp(total, (ends.mean(),), (jnp.ones_like(ends[0]),))[1]
            return ends.at[(slope > 0).astype(int)].set(ends.mean())

        found = Softening(jnp.exp(lax.fori_loop(0, _BISECTIONS, halved, limits).mean()), *pair)
        return found, losses(found).ravel()

    variance = likelihood.relative_variance(draws)
    is_by_label = variance.size == counted.size
    variance = (
        jnp.where(counted.reshape(variance.shape), variance, jnp.nan) if is_by_label else variance
    )
    typical = jnp.nanmedian(variance)
    gains = jnp.where(typical > 0, _GAINS / typical, 0)
    widths = jnp.array([1.0, 0.25] if likelihood.has_classes else [1.0])
    grid = jnp.tile(gains, len(widths)), jnp.repeat(widths, len(gains))
    options, each = lax.map(at_best_level, grid)
    totals = each.sum(1).reshape(len(widths), -1)
    # The draws keep their width unless the gain of narrowing them is beyond a standard error.
    error = jnp.linalg.norm(each[0] - each[-len(gains)])
    row = jnp.where(totals[-1, 0] + error < totals[0, 0], len(widths) - 1, 0)
    bare, count = totals[row, 0], counted.sum()
    allowed = _COST_OF_DENSITIES * count if likelihood.is_continuous else _COST_OF_CLASSES * bare
    column = jnp.max(jnp.arange(len(gains)) * (totals[row] <= bare + allowed))
    return jax.tree.map(lambda x: x[row * len(gains) + column], options)


def _narrowed(logits: jax.Array, width: Any) -> jax.Array:
    """The draws' logits, at `width` times their distance from their mean."""
    is_open = ~jnp.isinf(logits)
    finite = jnp.where(is_open, logits, 0)
    centre = finite.sum(0) / jnp.maximum(is_open.sum(0), 1)
    return jnp.where(is_open, finite + (width - 1) * (finite - centre), logits)
