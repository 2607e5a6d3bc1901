"""Measures how a loss is scaled, from each example's loss at three points on a line.

Differences need no forward-mode rule, which fused kernels lack, and they see the kinks of a ReLU or
of an absolute error. Any line will do, so each weight moves by a small share of its own size: that
is free of units, clear of the weight's rounding, and independent of how wide the posterior is.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._curvature.api import grad_moments
from vogn_optax._curvature.inputs import Loss
from vogn_optax._curvature.traces import Traits
from vogn_optax._distributions.diagonal import Gaussian
from vogn_optax._distributions.operations import sample
from vogn_optax._distributions.protocol import Distribution
from vogn_optax._optimizer.loss_factor import LossProbe
from vogn_optax._util.devices import zeros_of_type
from vogn_optax._util.trees import Tree, unflatten_like, wide_dtype, wide_zeros, widen

# The share by which weights move. The second is for 16 bits, for an accelerator's products, and
# for a convolution, whose step cannot be grown in a loop.
_FINE_STEP, _COARSE_STEP = 0.005, 0.03
# Near weights of 0 the second difference is lost in the loss's rounding, so the step is grown.
_LEAST_DIFFERENCE, _GROWTH, _LONGEST_STEP = 2.0**-16, 8.0, 1e6


def probe_loss(
    loss: Loss,
    traits: Traits,
    microbatch_size: int | None,
    keys: tuple[jax.Array, jax.Array],
    q: Distribution,
    batch: Tree,
    args: tuple[Any, ...],
    weights: Any,
    average: Callable[[Tree], Tree],
) -> LossProbe:
    """The probe of this batch, or zeros if no step shows a second derivative.

    The first key chooses the line, which all devices share. The second is this device's own.
    """
    line_key, key = keys
    dtype = wide_dtype(*jax.tree.leaves(q.mean))
    sizes = map(_sizes, jax.tree.leaves(q.mean), jax.tree.leaves(q.scale))
    line = sample(
        line_key, Gaussian(jax.tree.map(wide_zeros, q.mean), unflatten_like(q.mean, sizes))
    )

    def differences(unused: jax.Array, example: Tree, given: Tree, key: Any = None) -> Any:
        mean, line, step, args = given

        def at(offset: Any) -> jax.Array:
            moved = jax.tree.map(
                lambda m, v: (m + offset * v).astype(jnp.result_type(m)), mean, line
            )
            return jnp.asarray(loss.checked(moved, example, key, args)[0], dtype)

        # A loop compiles the model once, but XLA's CPU back end runs a convolution in it slowly.
        offsets = jnp.array([-1, 0, 1], dtype) * step
        low, middle, high = map(at, offsets) if traits.has_convolution else lax.map(at, offsets)
        size = (abs(low) + abs(middle) + abs(high)) / 3
        return unused, jnp.stack([((high - low) / 2) ** 2, (low - middle) + (high - middle), size])

    means = grad_moments(
        differences,
        has_aux=True,
        has_rng=loss.has_rng,
        microbatch_size=microbatch_size,
        loss_scale=1,
    )

    @jax.jit
    def measure(step: jax.Array) -> jax.Array:
        given = q.mean, line, step, args
        return average(means(jnp.zeros((), dtype), batch, given, key=key, weights=weights).aux)

    def is_lost(found: jax.Array) -> jax.Array:
        return abs(found[1]) <= _LEAST_DIFFERENCE * found[2]

    is_rounded = traits.has_float16 or traits.has_bfloat16 or jax.default_backend() != "cpu"
    is_coarse = is_rounded or traits.has_convolution
    step = jnp.asarray(_COARSE_STEP if is_coarse else _FINE_STEP, dtype)
    if traits.has_convolution:
        found = measure(step)
    else:
        step, found = lax.while_loop(
            lambda last: is_lost(last[1]) & (last[0] < _LONGEST_STEP),
            lambda last: (_GROWTH * last[0], measure(_GROWTH * last[0])),
            (step / _GROWTH, zeros_of_type(measure.eval_shape(step))),
        )
    is_sound = ~is_lost(found) & jnp.isfinite(found).all()
    return LossProbe(*jnp.where(is_sound, found[:2] / step**2, 0))


def _sizes(mean: jax.Array, scale: jax.Array) -> jax.Array:
    """The least σ of the leaf lets weights of 0 move too. A leaf that is not sampled stays."""
    return jnp.where(scale > 0, abs(widen(mean)) + jnp.min(widen(scale), initial=np.inf), 0)
