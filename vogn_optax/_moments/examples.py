"""The batch as code under `vmap` sees it: one example, with a way to reach all of them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._util.trees import Tree, wide_dtype

BATCH_AXIS = "vogn_batch"

_SMALL_ARRAY = 8192
_FEW_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Examples:
    """A batch from inside `map_examples`.

    Attributes:
        shares: Each example's share of a mean.
        weights: The weights as given, or None where all examples count alike.
        marker: A value that is certainly mapped over, so that `stack` reaches the right `vmap`.
    """

    shares: jax.Array
    weights: jax.Array | None
    marker: jax.Array

    def stack(self, tree: Tree) -> Tree:
        """Every example's `tree` along a new first axis.

        This is `lax.all_gather`, which fails over a `vmap` axis inside `shard_map`.
        """
        size = len(self.shares)

        def repeat(x: jax.Array) -> jax.Array:
            return lax.broadcast(x, (size,))

        @jax.custom_batching.custom_vmap
        def gather(marker: jax.Array, tree: Tree) -> Tree:
            return jax.tree.map(repeat, tree)

        @gather.def_vmap
        def _(axis_size: int, mapped: list[Tree], marker: jax.Array, tree: Tree) -> Any:
            stacked = jax.tree.map(lambda x, m: x if m else repeat(x), tree, mapped[1])
            return stacked, jax.tree.map(lambda _: False, tree)

        return gather(self.marker, tree)

    def psum(self, value: jax.Array, device_axes: tuple[Any, ...]) -> jax.Array:
        """`lax.psum` over the batch and `device_axes`, scaled so that `pmean` respects weights.

        In a gradient's jaxpr this treats an example of weight w as w copies of it, both in the
        statistics and in their cotangents.
        """
        stacked = self.stack(value)
        if self.weights is None:
            return lax.psum(stacked.sum(0, dtype=value.dtype), device_axes)
        dtype = value.dtype if jnp.iscomplexobj(value) else wide_dtype(value)
        weights = lax.expand_dims(self.weights, range(1, stacked.ndim))
        terms = jnp.where(weights > 0, weights.astype(dtype) * stacked.astype(dtype), 0)
        total, weight = lax.psum((terms.sum(0), self.weights.sum()), device_axes)
        count = len(self.shares) * math.prod(lax.axis_size(axis) for axis in device_axes)
        scaled = total * (count / jnp.where(weight > 0, weight, 1)).astype(dtype)
        is_inexact = jnp.issubdtype(value.dtype, jnp.inexact)
        return (scaled if is_inexact else scaled.round()).astype(value.dtype)


def map_examples(
    fn: Callable[[Examples, Tree], Tree],
    batch: Tree,
    shares: jax.Array,
    weights: jax.Array | None,
    out_axes: Any,
) -> Tree:
    """`fn(examples, example)` mapped over the batch along `BATCH_AXIS`."""

    def one(marker: jax.Array, example: Tree) -> Tree:
        return fn(Examples(shares, weights, marker), example)

    return jax.vmap(one, out_axes=out_axes, axis_name=BATCH_AXIS)(shares, batch)


@jax.jit
def weighted_sum(shares: jax.Array, stacked: jax.Array) -> jax.Array:
    """Σᵢ sharesᵢ · stackedᵢ in float32 or wider."""
    dtype = wide_dtype(stacked)
    shares, stacked = shares.astype(dtype), stacked.astype(dtype)
    if jax.default_backend() != "cpu" or stacked.size <= _SMALL_ARRAY:
        return jnp.sum(lax.expand_dims(shares, range(1, stacked.ndim)) * stacked, axis=0)
    # On CPU that reduction is up to forty times slower than either form below.
    if len(shares) <= _FEW_ROWS:
        return functools.reduce(jnp.add, (shares[i] * stacked[i] for i in range(len(shares))))
    # Two rows make it a library call; XLA compiles every matrix-vector product on its own.
    return jnp.tensordot(jnp.stack([shares, shares]), stacked, 1)[0]


@jax.jit
def weighted_moments(shares: jax.Array, stacked: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weighted sums of `stacked` and of its square."""
    stacked = stacked.astype(wide_dtype(stacked))
    return weighted_sum(shares, stacked), weighted_sum(shares, stacked * stacked)
