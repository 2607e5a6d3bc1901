"""Runs a compiled function on any number of rows, in chunks of one size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._prediction.predict_loops import count_inputs
from vogn_optax._util.trees import Tree, is_traced, take

# A chunk takes about so many multiplications, which is a few milliseconds on a CPU.
_WORK, _FEWEST_ROWS, _MOST_ROWS = 2**29, 8, 256


def chunk_size(multiply_adds: int) -> int:
    """The rows of a chunk, if each takes that much work."""
    rows = 1 << (_WORK // max(multiply_adds, 1)).bit_length() >> 1
    return min(max(rows, _FEWEST_ROWS), _MOST_ROWS)


def in_chunks(fn: Callable[[Tree], Tree], data: Tree, size: int, axis: int) -> Tree:
    """`fn(data)`, whose results have their rows on `axis`. It sees only `size` rows at a time."""
    leaves = jax.tree.leaves(data)
    if any(is_traced(x) or not getattr(x, "is_fully_addressable", True) for x in leaves):
        return fn(data)
    # NumPy cuts and joins, since JAX would compile a program for each number of rows.
    data, rows = jax.tree.map(np.asarray, data), count_inputs(data)
    parts = [fn(take(data, np.arange(i, i + size) % rows)) for i in range(0, rows, size)]

    def join(*pieces: Any) -> jax.Array:
        library: Any = jnp if is_traced(pieces[0]) else np
        whole = library.concatenate(pieces, axis)[(slice(None),) * axis + (slice(rows),)]
        return jax.device_put(whole)

    return jax.tree.map(join, *parts) if rows else fn(data)
