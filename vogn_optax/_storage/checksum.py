"""A checksum of an array that does not depend on how the array is sharded."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_BLOCK_BYTES = 1 << 22


def checksum(array: Any) -> int:
    """Σ (2i + 1)·byteᵢ mod 2³². The factors are odd, so any one changed byte alters it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return int(device_checksum(array))
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    total = 0
    for start in range(0, len(data), _BLOCK_BYTES):
        part = data[start : start + _BLOCK_BYTES]
        factors = np.arange(len(part), dtype=np.uint32) * 2 + (2 * start + 1) % 2**32
        total += int(np.sum(factors * part, dtype=np.uint32))
    return total % 2**32


@jax.jit
def device_checksum(array: jax.Array) -> jax.Array:
    """The same sum for an array that no single host holds."""
    data = array if array.dtype == bool else lax.bitcast_convert_type(array, jnp.uint8)
    index = sum(
        lax.broadcasted_iota(jnp.uint32, data.shape, axis)
        * np.uint32(math.prod(data.shape[axis + 1 :]) % 2**32)
        for axis in range(data.ndim)
    )
    return jnp.sum((2 * index + 1) * data.astype(jnp.uint32), dtype=jnp.uint32)
