"""A model's outputs under one draw of its weights."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._distributions.likelihoods import (
    is_pair,
)
from vogn_optax._distributions.rounding import Draw, is_half
from vogn_optax._jaxpr.ranges import Range, output_ranges
from vogn_optax._util.trees import Tree, unflatten_like, widen


def model_outputs(
    fn: Callable[[Tree], Tree], draw: Draw, linearize: bool, likelihood: Likelihood | None
) -> Tree:
    """`fn` of the drawn weights, or its first-order expansion around their mean."""
    if linearize:
        return _expanded(_traced_once(fn), draw, likelihood)
    weights = draw.mean if draw.value is None else draw.value
    if any(map(is_half, jax.tree.leaves(draw.mean))) and draw.value is not None:
        fn = _traced_once(fn)
        weights = weights if _keeps_float32(fn, weights) else draw.rounded()
    if likelihood is not None and likelihood.takes_logs:
        fn = _traced_once(fn)
        likelihood.check_range(output_ranges(fn, weights))
    return fn(weights)


def _traced_once(fn: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
    return jax.jit(fn, inline=True)


def _keeps_float32(fn: Callable[[Tree], Tree], weights: Tree) -> bool:
    """Whether a 16-bit model runs on float32 weights, and does not round them back."""
    try:
        return not any(map(is_half, jax.tree.leaves(jax.eval_shape(fn, weights))))
    except TypeError:  # Convolutions and loops refuse to mix dtypes.
        return False


def _expanded(fn: Callable[[Tree], Tree], draw: Draw, likelihood: Likelihood | None) -> Tree:
    ranges = output_ranges(fn, draw.mean)
    if likelihood is not None:
        likelihood.check_range(ranges)
    if draw.value is None:
        return fn(draw.mean)
    means, offsets = jax.tree.leaves(draw.mean), jax.tree.leaves(draw.value)
    real = {i: mean for i, mean in enumerate(means) if jnp.issubdtype(mean.dtype, jnp.floating)}
    outputs, slopes = jax.jvp(
        lambda real: fn(unflatten_like(draw.mean, [real.get(i, x) for i, x in enumerate(means)])),
        (real,),
        ({i: offsets[i].astype(mean.dtype) for i, mean in real.items()},),
    )
    # In 16 bits the sum would round the slope away.
    moved = jax.tree.map(
        lambda y, dy: y if dy.dtype == jax.dtypes.float0 else widen(y) + widen(dy), outputs, slopes
    )
    if not is_pair(outputs):
        return moved
    is_noise = (likelihood and likelihood.is_continuous) or ranges[1] in (
        Range.POSITIVE,
        Range.PROBABILITY,
    )
    if not is_noise or slopes[1].dtype == jax.dtypes.float0:
        return moved
    # A noise level's tangent would cross 0, so its logarithm is expanded.
    noise = widen(outputs[1])
    noise = jnp.where(noise > 0, noise * jnp.exp(widen(slopes[1]) / noise), moved[1])
    return unflatten_like(outputs, [*jax.tree.leaves(moved[0]), noise])
