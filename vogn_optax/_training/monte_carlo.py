"""Averaging moments over weight samples and devices."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.api import Moments
from vogn_optax._distributions.noise import split_key
from vogn_optax._distributions.operations import sample
from vogn_optax._distributions.protocol import Distribution, gaussian_leaves
from vogn_optax._util.checks import check_count, typed_key
from vogn_optax._util.devices import (
    AxisName,
    accumulate,
    axis_tuple,
    cast_to_varying,
    varying_axes,
)
from vogn_optax._util.trees import Tree


def monte_carlo(
    moments_fn: Callable[..., Moments], num_samples: int = 1, *, axis_name: AxisName = None
) -> Callable[..., Moments]:
    """Averages `moments_fn` over draws of the weights, and over devices.

    The samples run one after another, so neither memory nor compile time grows with their number.

    Args:
        moments_fn: A function from `grad_moments`.
        num_samples: K, the draws on each device. 0 evaluates at the mean, which is OGN.
        axis_name: The `shard_map` or `pmap` axes to average over, once, after the last sample.
            Give every device the same key: each derives its own from it.

    Returns:
        `fn(key, q, batch, *args, weights=None) -> Moments`.

    Examples:
        >>> estimate = vo.monte_carlo(vo.grad_moments(lambda w, x: w * x), num_samples=4)
        >>> q = vo.Gaussian(jnp.array(0.0), jnp.array(1.0))
        >>> float(estimate(jax.random.key(0), q, jnp.array([1.0, 3.0])).curvature)
        5.0
    """
    check_count("num_samples", num_samples, 0)
    _check_keywords(moments_fn, "key= and weights=", key=None, weights=None)
    axes = axis_tuple(axis_name)

    def estimate(
        key: Any, q: Distribution, batch: Tree, *args: Any, weights: Any = None
    ) -> Moments:
        gaussian_leaves(q)
        key = typed_key(key)
        for axis in axes:
            key = jax.random.fold_in(key, lax.axis_index(axis))
        count = max(num_samples, 1)
        rotation = {"basis": q.basis} if q.basis else {}
        if rotation:
            _check_keywords(moments_fn, "basis= from a correlated posterior", basis=None)
        keys = split_key(key, (count, 2))

        def one_sample(index: jax.Array) -> Moments:
            noise_key, loss_key = keys[index]
            params = sample(noise_key, q) if num_samples else q.mean
            return moments_fn(params, batch, *args, key=loss_key, weights=weights, **rotation)

        total = accumulate(one_sample, count)
        if not axes:
            return jax.tree.map(lambda x: x / count, total) if count > 1 else total
        dtype = total.loss.dtype
        weight = jnp.ones((), dtype) if weights is None else jnp.sum(weights, dtype=dtype)
        return _mean_over_devices(total, weight, count, axes, varying_axes(key))

    return estimate


def _mean_over_devices(
    total: Moments, weight: jax.Array, count: int, axes: tuple[Any, ...], typed_axes: Any
) -> Moments:
    """Each device counts by the weight of its real examples."""
    weighted = jax.tree.map(lambda x: x * weight.astype(x.dtype), total)
    sums, weight = lax.psum(cast_to_varying((weighted, weight), typed_axes), axes)
    scale = 1 / (count * jnp.where(weight == 0, 1, weight))
    return jax.tree.map(lambda x: x * scale.astype(x.dtype), sums)


def _check_keywords(moments_fn: Any, wanted: str, **keywords: None) -> None:
    try:
        inspect.signature(moments_fn).bind_partial(**keywords)
    except TypeError:
        raise TypeError(
            f"moments_fn must take {wanted}. Wrap a loss first, as in "
            "monte_carlo(grad_moments(loss_fn)), and let any wrapper pass on **keywords."
        ) from None
