"""The factor c between a user's loss and a negative log-likelihood.

A negative log-likelihood's squared slope and its second derivative have the same mean. c times that
loss has c² times the one and c times the other, so their ratio is c, and the curvature is the
squared gradient over c².
"""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

# Beyond this range, squares over the squared factor would leave float32.
_GREATEST_FACTOR = 1e15
# A probe whose second derivative is near 0 by chance counts as this many times the mean at most.
_OUTLIER = 4.0
# A regression's factor falls by orders of magnitude early on, so it is followed closely.
_CLOSE_RATE = 0.25
# Weights near 0, as at LoRA's start, show a factor that is far too small. Where s is not restated,
# that would inflate it for good, so the factor at most halves at one probe.
_LONGEST_FALL = 0.7


class LossProbe(NamedTuple):
    """Means over a batch, along one random direction of the weights. Zeros say nothing."""

    squared_slope: jax.Array
    second_derivative: jax.Array

    @property
    def ratio(self) -> jax.Array:
        """c as this probe shows it, or NaN."""
        is_sound = self.second_derivative > 0
        return jnp.where(is_sound, self.squared_slope / self.second_derivative, jnp.nan)


def loss_factor(ratio: chex.Numeric, tolerated: float = 2.0) -> jax.Array:
    """c, for a mean ratio.

    Nonsense gives 1. So does a ratio within `tolerated` of 1, which noise or a model that is a
    little wrong would show.
    """
    is_sound = (ratio > 1 / _GREATEST_FACTOR) & (ratio < _GREATEST_FACTOR)
    log_ratio = jnp.log(jnp.where(is_sound, ratio, 1))
    size = jnp.abs(log_ratio)
    kept = jnp.clip(2 * (size - math.log(tolerated)), 0, size)
    return jnp.exp(jnp.sign(log_ratio) * kept)


def running_ratio(
    ratio: jax.Array, probe: LossProbe, count: jax.Array, rate: chex.Numeric
) -> jax.Array:
    """The mean ratio after one more probe, for an s that is restated whenever c changes."""
    found, rate = probe.ratio, jnp.maximum(rate, 1 / (count + 1))
    bounded = jnp.where(count > 0, jnp.minimum(found, _OUTLIER * jnp.maximum(ratio, 1)), found)
    # The ratio falls by orders of magnitude as a poor fit improves, and the mean must follow.
    ceiling = jnp.maximum(2 * found, jnp.minimum(_OUTLIER**3 * found, 1))
    moved = jnp.minimum(ratio + rate * (bounded - ratio), ceiling)
    return jnp.where(jnp.isfinite(found) & (found > 0), moved, ratio).astype(ratio.dtype)


def recent_log_ratio(log_ratio: jax.Array, probe: LossProbe, count: jax.Array) -> jax.Array:
    """The log of the present ratio, for an s whose terms each keep the c of their own time."""
    found = jnp.log(probe.ratio).astype(log_ratio.dtype)
    change = jnp.where(jnp.isfinite(found), found, 0) - log_ratio
    rate = jnp.maximum(_CLOSE_RATE, 1 / (count + 1))
    return log_ratio + jnp.maximum(rate * change, -_LONGEST_FALL)
