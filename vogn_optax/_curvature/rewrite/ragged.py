"""`lax.ragged_dot` as an ordinary product with a mask, because `vmap` has no rule for it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.rewrite.graph import Op, Value, emit, emit_dot, emit_transpose, free_axes


def ragged_as_masked_dot(
    inputs: Sequence[Value], numbers: lax.RaggedDotDimensionNumbers, precision: Any, dtype: Any
) -> Value:
    """The value of `ragged_dot_general(*inputs, numbers)`, with a copy of `lhs` for each group."""
    lhs, rhs, sizes = inputs
    summed, batch = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    if ragged in batch[0]:
        return emit_dot(lhs, rhs, (summed, batch), precision, dtype)
    peers = summed[0] if ragged in summed[0] else free_axes([lhs, rhs], (summed, batch))[0]
    # Sizes with several axes differ along the batch axes and those before the ragged one.
    leading = [*batch[0], *peers[: peers.index(ragged)]] if len(sizes.shape) > 1 else []

    def by_group(x: jax.Array, counts: jax.Array) -> jax.Array:
        ends = jnp.cumsum(counts, -1, dtype=jnp.int32)[..., None]
        index = lax.broadcasted_iota(jnp.int32, (*counts.shape, x.shape[ragged]), counts.ndim)
        is_member = (ends - counts[..., None].astype(jnp.int32) <= index) & (index < ends)
        places = [*(axis + 1 for axis in leading), 0, ragged + 1]
        is_member = lax.expand_dims(is_member, range(len(places), x.ndim + 1))
        return jnp.where(jnp.moveaxis(is_member, range(len(places)), places), x[None], 0)

    grouped = emit(Op.MASK, by_group, [lhs, sizes], (sizes.shape[-1], *lhs.shape), lhs.dtype)
    summed, batch = ((tuple(axis + 1 for axis in own), other) for own, other in (summed, batch))
    if numbers.rhs_group_dimensions:
        summed = (0, *summed[0]), (*numbers.rhs_group_dimensions, *summed[1])
        return emit_dot(grouped, rhs, (summed, batch), precision, dtype)
    product, group = emit_dot(grouped, rhs, (summed, batch), precision, dtype), len(batch[0])
    return emit_transpose(product, [group, *range(group), *range(group + 1, len(product.shape))])
