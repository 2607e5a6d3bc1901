"""Computes a large result one tile at a time, so that no intermediate array is as large as it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._curvature.rewrite.terms import Shape
from vogn_optax._util.devices import cast_to_varying, varying_axes

# Within a core's cache on CPU, and enough to fill an accelerator.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**16, 2**26
# Shorter sides than this would make the matrix products inefficient.
_LEAST_SIDE = 256
# Up to this many tiles, the loop is not worth its compile time.
_FEW_TILES = 3

# The part of an array that lies on the tile. Its last axes are the result's, or have length 1.
Cut = Callable[[jax.Array], jax.Array]


def tile_shape(shape: Shape, stacked: set[int], is_cpu: bool) -> Shape:
    """A tile of a result whose axes in `stacked` number separate matrices."""
    entries, tile = _CPU_ENTRIES if is_cpu else _ACCELERATOR_ENTRIES, list(shape)
    others = sorted(set(range(len(shape))) - stacked, key=lambda axis: -shape[axis])
    for axis in [*sorted(stacked), *others[:1]]:
        fitting = entries * tile[axis] // math.prod(tile)
        count = -(-shape[axis] // max(fitting, 1 if axis in stacked else _LEAST_SIDE))
        tile[axis] = -(-shape[axis] // count)
    return tuple(tile) if math.prod(_counts(shape, tile)) > _FEW_TILES else shape


def update_tiles(
    fn: Callable[[jax.Array, Cut], jax.Array], start: jax.Array, tile: Shape, operands: Any
) -> jax.Array:
    """`start`, with each tile replaced by `fn(tile, cut)`. `operands` are what else `fn` reads."""
    shape = start.shape
    if tile == shape:
        return fn(start, lambda x: x)
    counts = _counts(shape, tile)

    def update(index: jax.Array, total: jax.Array) -> jax.Array:
        corner, is_new = [], jnp.ones((1,) * len(shape), bool)
        for axis, (length, side) in enumerate(zip(shape, tile, strict=True)):
            wanted = jnp.int32(index) // math.prod(counts[axis + 1 :]) % counts[axis] * side
            corner.append(jnp.minimum(wanted, length - side) if side < length else np.int32(0))
            if length % side:
                # The last tile of an axis reaches back into the one before it.
                is_new &= corner[axis] + lax.broadcasted_iota(jnp.int32, tile, axis) >= wanted

        def cut(x: jax.Array) -> jax.Array:
            for axis, begin, side in zip(range(-len(shape), 0), corner, tile, strict=True):
                if x.shape[axis] > side:
                    x = lax.dynamic_slice_in_dim(
                        x, begin, side, x.ndim + axis, allow_negative_indices=False
                    )
            return x

        old = cut(total)
        new = jnp.where(is_new, fn(old, cut), old)
        return lax.dynamic_update_slice(total, new, corner, allow_negative_indices=False)

    start = cast_to_varying(start, varying_axes(operands))
    return lax.fori_loop(np.int32(0), np.int32(math.prod(counts)), update, start)


def _counts(shape: Shape, tile: Sequence[int]) -> list[int]:
    return [-(-length // side) for length, side in zip(shape, tile, strict=True)]
