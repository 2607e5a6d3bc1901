"""Moves a model's state by the mean of the changes that single examples make to it.

The change is averaged, and not the value, so that what stays the same stays exact.
"""

from typing import Any

import jax
import jax.numpy as jnp

from vogn_optax._util.trees import Tree, by_path, describe, unflatten_like, widen

Changes = list[jax.Array | None]


def state_changes(old: Tree, new: Tree) -> Changes:
    """Each leaf's change as real numbers, or None for a leaf that the model has not replaced."""
    replaced = by_path(new)
    changes: Changes = []
    for path, before in by_path(old).items():
        after = replaced.get(path, before)
        if jnp.shape(after) != jnp.shape(before):
            raise ValueError(
                f"The model's state {describe(path)} changes its shape from {jnp.shape(before)} "
                f"to {jnp.shape(after)} on one example. State is shared by all examples: pass "
                "what belongs to each of them, such as a cache or a carry, in the batch."
            )
        changes.append(None if after is before else _change(_numbers(before), _numbers(after)))
    return changes


def moved_state(old: Tree, changes: Changes, is_usable: jax.Array) -> Tree:
    """`old` after the mean `changes`, in its own dtypes. It stays as it is unless `is_usable`."""
    leaves = [
        leaf if change is None else _from_numbers(_moved(_numbers(leaf), change, is_usable), leaf)
        for leaf, change in zip(jax.tree.leaves(old), changes, strict=True)
    ]
    return unflatten_like(old, leaves)


def in_dtypes_of(old: Tree, averaged: Tree) -> Tree:
    """A state that averaging has turned to float32, with the dtypes that it had before."""
    dtypes = {path: jnp.result_type(leaf) for path, leaf in by_path(old).items()}

    def restore(leaf: Any, dtype: Any) -> Any:
        if dtype is None or dtype == jnp.result_type(leaf):
            return leaf
        return jnp.asarray(leaf if jnp.issubdtype(dtype, jnp.inexact) else jnp.round(leaf), dtype)

    leaves = [restore(leaf, dtypes.get(path)) for path, leaf in by_path(averaged).items()]
    return unflatten_like(averaged, leaves)


def _change(before: jax.Array, after: jax.Array) -> jax.Array:
    if jnp.issubdtype(before.dtype, jnp.floating):
        return widen(after) - _finite_part(before)
    # Subtracting first keeps a large counter exact. The sign lets an unsigned one count down.
    signed = _signed_dtype(before)
    return widen(after.astype(signed) - before.astype(signed))


def _moved(before: jax.Array, change: jax.Array, is_usable: jax.Array) -> jax.Array:
    if jnp.issubdtype(before.dtype, jnp.floating):
        after = _finite_part(before) + change
    else:
        signed = _signed_dtype(before)
        after = before.astype(signed) + change.round().astype(signed)
    return jnp.where(is_usable & jnp.isfinite(change), after.astype(before.dtype), before)


def _finite_part(value: jax.Array) -> jax.Array:
    return widen(jnp.where(jnp.isfinite(value), value, 0))


def _signed_dtype(value: jax.Array) -> Any:
    return jnp.int64 if value.dtype.itemsize == 8 else jnp.int32


def _numbers(leaf: Any) -> jax.Array:
    """A leaf as an array of real numbers or booleans."""
    leaf = jnp.asarray(leaf)
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(leaf)
    return jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf


def _from_numbers(numbers: jax.Array, leaf: Any) -> jax.Array:
    leaf = jnp.asarray(leaf)
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(leaf))
    return jax.lax.complex(*numbers) if jnp.iscomplexobj(leaf) else numbers
