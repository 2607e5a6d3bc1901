"""Inverts a distribution function, with the right derivative."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._util.trees import Tree

Cdf = Callable[[Tree, jax.Array], jax.Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def inverse_cdf(cdf: Cdf, params: Tree, levels: jax.Array) -> jax.Array:
    """For each entry, the least float x at which `cdf(params, x)` reaches its level.

    Floats are ordered as the integers with their bits are. Bisecting those needs no first bracket,
    and ends on the exact float after one step for each bit, whatever the scale or the tails.
    """
    bits = jnp.finfo(levels.dtype).bits
    integer = jnp.dtype(f"int{bits}")
    infinity = lax.bitcast_convert_type(jnp.full_like(levels, jnp.inf), integer)

    def as_float(rank: jax.Array) -> jax.Array:
        size = lax.bitcast_convert_type(abs(rank), levels.dtype)
        return jnp.where(rank < 0, -size, size)

    def halve(_: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        lower, upper, is_defined = carry
        middle = (lower >> 1) + (upper >> 1) + (lower & upper & 1)
        share = cdf(params, as_float(middle))
        # A formula may give NaN outside its support, or where it overflows far out in a tail.
        is_below = jnp.where(jnp.isnan(share), middle <= 0, share < levels)
        lower, upper = jnp.where(is_below, middle, lower), jnp.where(is_below, upper, middle)
        return lower, upper, jnp.where(is_below, is_defined, ~jnp.isnan(share))

    start = -infinity, infinity, jnp.zeros_like(levels, bool)
    _, upper, is_defined = lax.fori_loop(0, bits, halve, start)
    return jnp.where(is_defined, as_float(upper), jnp.nan)


@inverse_cdf.defjvp
def _inverse_cdf_jvp(
    cdf: Cdf, primals: tuple[Tree, jax.Array], tangents: tuple[Tree, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The quantile moves so that the distribution function stays at its level."""
    params, levels = primals
    x = inverse_cdf(cdf, params, levels)
    density = jax.jvp(lambda x: cdf(params, x), (x,), (jnp.ones_like(x),))[1]
    change = jax.jvp(lambda params: cdf(params, x), (params,), (tangents[0],))[1]
    slope = jnp.where(density > 0, 1 / jnp.where(density > 0, density, 1), 0)
    return x, slope * (tangents[1] - change)
