"""The Householder reflections of a QR decomposition, for a stack of thin matrices.

They are LAPACK's, signs included. But a loop over the few columns takes the whole stack at once on
any platform, while batched LAPACK calls can deadlock XLA's thread pool on CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._util.devices import cast_to_varying, varying_axes


def reflections(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """V and T, such that I − V T Vᵀ is the Q of each matrix. None may be wider than it is long.

    Rows or columns of zeros at the end change nothing else, so matrices can be padded to one shape.
    The largest entry of each should be near 1, since the entries are squared.
    """
    stack, _, rank = matrices.shape
    limits = jnp.finfo(matrices.dtype)

    def reflect(j: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # The columns before j already hold V, with zeros above its diagonal of ones.
        packed, coupling = carry
        rows, columns = (lax.broadcasted_iota(jnp.int32, (1, *packed.shape[1:]), a) for a in (1, 2))
        tail = jnp.where(rows[..., :1] > j, _pick(packed, j, 2), 0)
        row, overlaps = _pick(packed, j, 1), jnp.sum(tail * packed, 1, keepdims=True)
        head, tail_square = _pick(row, j, 2), _pick(overlaps, j, 2)
        square = head * head + tail_square
        # A column whose squares underflow has no norm to trust, and nothing worth reflecting.
        is_needed = (tail_square > 0) & (square > limits.tiny / limits.eps**2)
        norm = jnp.copysign(jnp.sqrt(jnp.where(is_needed, square, 1)), head)
        scale = jnp.where(is_needed, 1 / (head + norm), 0)
        weight = jnp.where(is_needed, (head + norm) / norm, 0)
        vector = jnp.where(rows[..., :1] == j, 1, tail * scale)
        amounts = weight * (row + overlaps * scale)
        reflected = jnp.where(columns > j, packed - vector * amounts, packed)
        column = jnp.where(
            rows[:, :rank, :1] == j, weight, -jnp.sum(coupling * amounts, 2)[..., None]
        )
        return (
            jnp.where(columns == j, vector, reflected),
            jnp.where(columns[:, :rank] == j, column, coupling),
        )

    start = matrices, jnp.zeros((stack, rank, rank), matrices.dtype)
    start = cast_to_varying(start, varying_axes(matrices))
    return lax.fori_loop(np.int32(0), np.int32(rank), reflect, start) if rank else start


def _pick(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, index, 1, axis, allow_negative_indices=False)
