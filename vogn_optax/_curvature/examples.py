"""The batch as code under `vmap` sees it: one example, with a way to reach all of them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._util.devices import may_be_partitioned, mesh_of
from vogn_optax._util.fusion import on_each_platform
from vogn_optax._util.trees import Tree, wide_dtype

BATCH_AXIS = "vogn_batch"


@dataclasses.dataclass(frozen=True)
class Examples:
    """A batch from inside `map_examples`.

    Attributes:
        shares: Each example's share of a mean.
        weights: The weights as given, or None where all examples count alike.
        marker: A value that is certainly mapped over, so that `stack` reaches the right `vmap`.
        may_be_partitioned: Whether the compiler may split the batch over devices.
        steps: Which step each enclosing `scan` is at, from the outermost inwards.
        is_cpu: Whether this code is for a CPU or an accelerator; None if it is for both.
    """

    shares: jax.Array
    weights: jax.Array | None
    marker: jax.Array
    may_be_partitioned: bool
    steps: tuple[jax.Array, ...] = ()
    is_cpu: bool | None = None

    def at_step(self, index: jax.Array) -> "Examples":
        """The batch as the body of a `scan` sees it."""
        return dataclasses.replace(self, steps=(*self.steps, index))

    def on_each_platform(self, fn: Callable[["Examples"], Tree]) -> Tree:
        """`fn` of the batch with `is_cpu` set for the platform that the program is lowered for."""
        if self.is_cpu is not None:
            return fn(self)
        return on_each_platform(lambda is_cpu: fn(dataclasses.replace(self, is_cpu=is_cpu)))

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

    def unstack(self, stacked: jax.Array) -> jax.Array:
        """This example's row of `stacked`: the inverse of `stack`, and no copy either."""

        @jax.custom_batching.custom_vmap
        def own(marker: jax.Array, stacked: jax.Array) -> jax.Array:
            return stacked[0]

        own.def_vmap(lambda axis_size, mapped, marker, stacked: (stacked, True))
        return own(self.marker, stacked)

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
    is_split = may_be_partitioned(mesh_of(batch))

    def one(marker: jax.Array, example: Tree) -> Tree:
        return fn(Examples(shares, weights, marker, is_split), example)

    markers = lax.stop_gradient(shares)
    return jax.vmap(one, out_axes=out_axes, axis_name=BATCH_AXIS)(markers, batch)
