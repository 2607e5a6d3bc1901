"""Sums over axes and over examples, in the form that each platform runs best."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._util.devices import mesh_of, partitioned_ways
from vogn_optax._util.fusion import on_each_platform
from vogn_optax._util.trees import wide_dtype

_FEW_ROWS = 16
_FEW_COLUMNS = 4


def sum_over(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """`lax.reduce_sum`, taken without the axes of length 1.

    On CPU such an axis makes a sum of products up to fifteen times slower. A model that is given a
    batch of one example has one in every array.
    """
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    summed = [place for place, axis in enumerate(kept) if axis in axes]
    if len(kept) == x.ndim or not summed or jax.typeof(x).sharding.mesh.explicit_axes:
        return lax.reduce_sum(x, axes)
    total = lax.reduce_sum(lax.reshape(x, [x.shape[axis] for axis in kept]), summed)
    return lax.reshape(total, [size for axis, size in enumerate(x.shape) if axis not in axes])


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
    # On CPU that reduction is up to forty times slower than the forms below.
    if partitioned_ways(mesh_of((shares, stacked))) > 1:
        # The other two would send single rows, or the sum twice, between the devices.
        return jnp.tensordot(shares, stacked, 1, precision="highest")
    if len(shares) <= _FEW_ROWS:
        return functools.reduce(jnp.add, (shares[i] * stacked[i] for i in range(len(shares))))
    # Two rows make it a library call; XLA compiles every matrix-vector product on its own.
    return jnp.tensordot(jnp.stack([shares, shares]), stacked, 1, precision="highest")[0]
