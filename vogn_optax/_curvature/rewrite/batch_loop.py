"""A sum over the batch, a chunk of examples at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.rewrite.reduction import Target
from vogn_optax._util.devices import accumulate

# The largest value of a chunk: within a core's cache on CPU, and enough to fill an accelerator.
# There the reductions run one after another, so this is the budget of the whole step.
_CPU_CHUNK_BYTES = 2**20
_ACCELERATOR_CHUNK_BYTES = 2**28
# Where an example is one row of a product, fewer rows than this are not worth a loop.
MANY_ROWS = 512


def chunk_size(example_bytes: int, target: Target, is_cpu: bool, at_least: int = 1) -> int:
    """How many examples to take at once, if each needs `example_bytes`."""
    if target.chunk_size:
        return min(target.chunk_size, target.lane_size)
    budget = _CPU_CHUNK_BYTES if is_cpu else _ACCELERATOR_CHUNK_BYTES
    count = -(-target.lane_size // max(at_least, budget // max(1, example_bytes)))
    return -(-target.lane_size // count)


def sum_over_chunks(
    fn: Callable[..., list[jax.Array]],
    shares: jax.Array,
    stacked: list[jax.Array],
    axes: tuple[int, ...],
    size: int,
    target: Target,
) -> list[jax.Array]:
    """The sum of `fn(shares, *stacked)` over chunks. `axes` are the batch axes of `stacked`."""
    if size == target.lane_size:
        return fn(shares, *stacked)
    # XLA copies a loop's operand just to reorder its axes of size 1, so they stay outside.
    units = [
        tuple(dim for dim in range(axis + 1, x.ndim) if x.shape[dim] == 1)
        for x, axis in zip(stacked, axes, strict=True)
    ]
    arrays, axes = [shares, *map(jnp.squeeze, stacked, units)], (0, *axes)

    def lane(*arrays: jax.Array) -> list[jax.Array]:
        def chunk(index: jax.Array) -> list[jax.Array]:
            # The last chunk reaches back into the one before it, which then counts for 0.
            start = jnp.minimum(index * size, target.lane_size - size)
            part, *inputs = (
                lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
                for x, axis in zip(arrays, axes, strict=True)
            )
            if target.lane_size % size:
                part = jnp.where(start + jnp.arange(size, dtype=jnp.int32) >= index * size, part, 0)
            return fn(part, *map(jnp.expand_dims, inputs, units))

        return accumulate(chunk, -(-target.lane_size // size))

    def split(x: jax.Array, axis: int) -> jax.Array:
        return x.reshape(*x.shape[:axis], target.lanes, target.lane_size, *x.shape[axis + 1 :])

    if target.lanes == 1:
        return lane(*arrays)
    # Each device loops over its own part of the batch, so that no collective is in the loop.
    return [total.sum(0) for total in jax.vmap(lane, axes)(*map(split, arrays, axes))]
