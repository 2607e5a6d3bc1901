"""Weighted sums over the examples of a stack, in the form that each platform runs best."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._util.fusion import on_each_platform
from vogn_optax._util.trees import wide_dtype

_FEW_ROWS = 16
_FEW_COLUMNS = 4


def weighted_sum(shares: jax.Array, stacked: jax.Array, is_cpu: bool | None = None) -> jax.Array:
    """Σᵢ sharesᵢ · stackedᵢ in float32 or wider. With `is_cpu=None` it serves both platforms."""
    if is_cpu is None:
        return on_each_platform(functools.partial(_weighted_sum, shares, stacked))
    return _weighted_sum(shares, stacked, is_cpu)


@functools.partial(jax.jit, static_argnums=2)
def _weighted_sum(shares: jax.Array, stacked: jax.Array, is_cpu: bool) -> jax.Array:
    dtype = wide_dtype(stacked)
    shares, stacked = shares.astype(dtype), stacked.astype(dtype)
    if not is_cpu or stacked.size <= _FEW_COLUMNS * len(shares):
        return jnp.sum(lax.expand_dims(shares, range(1, stacked.ndim)) * stacked, axis=0)
    # On CPU that reduction is up to forty times slower than either form below.
    if len(shares) <= _FEW_ROWS:
        return functools.reduce(jnp.add, (shares[i] * stacked[i] for i in range(len(shares))))
    # Two rows make it a library call; XLA compiles every matrix-vector product on its own.
    return jnp.tensordot(jnp.stack([shares, shares]), stacked, 1, precision="highest")[0]
