"""The rule for embeddings: add up each example's repeated rows, square, and scatter once."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._moments.examples import Examples
from vogn_optax._moments.rewrite.graph import Value, emit, is_zero
from vogn_optax._moments.rewrite.reduction import LeafPlan, Reduction, Target
from vogn_optax._moments.rewrite.tails import Tails
from vogn_optax._util.trees import widen


class _Rows(NamedTuple):
    """Rows added into a table whose `indexed` axes are flattened into one.

    Attributes:
        ids: (n,) row numbers. The number of rows marks one that is dropped.
        updates: (n, width).
    """

    ids: Value
    updates: Value
    indexed: tuple[int, ...]


def scatter_rule(
    value: Value, terms: list[Value], tails: Tails, target: Target
) -> Reduction | None:
    """The moments of `value`, if each of its terms adds whole rows into a table of zeros."""
    found = [_rows(term) if term.producer in tails else None for term in terms]
    parts = [part for part in found if part is not None]
    if len(parts) < len(found) or len({part.indexed for part in parts}) != 1:
        return None
    indexed = parts[0].indexed
    order = [*indexed, *(axis for axis in range(len(value.shape)) if axis not in indexed)]
    height = math.prod(value.shape[axis] for axis in indexed)

    def apply(examples: Examples, *arrays: jax.Array) -> list[jax.Array]:
        ids = jnp.concatenate(arrays[::2])
        updates = jnp.concatenate([widen(rows) for rows in arrays[1::2]])
        ordered = jnp.sort(ids)
        totals = jnp.zeros_like(updates).at[jnp.searchsorted(ordered, ids)].add(updates)
        ordered, totals = examples.stack((ordered, totals))
        weighted = examples.shares.astype(totals.dtype)[:, None, None] * totals
        table = jnp.zeros((height, totals.shape[-1]), totals.dtype)
        return [
            table.at[ordered]
            .add(rows, mode="drop")
            .reshape([value.shape[axis] for axis in order])
            .transpose(np.argsort(order))
            for rows in (weighted, weighted * totals)
        ]

    count = sum(part.ids.size for part in parts)
    memory = 4 * target.batch_size * sum(part.updates.size for part in parts)
    plan = LeafPlan("scatter", f"each example touches at most {count} of {height} rows", memory)
    return Reduction.of(value, apply, [v for part in parts for v in part[:2]], plan)


def _rows(value: Value) -> _Rows | None:
    node = value.producer
    if node is None or not node.inputs or not is_zero(node.inputs[0]):
        return None
    if not 0 < value.size < 2**31:
        return None
    if node.op == "dynamic_update_slice":
        return _rows_of_slice(value.shape, node.inputs[1], node.inputs[2:])
    if node.op != "scatter-add":
        return None
    _, indices, updates = node.inputs
    numbers = node.params["dimension_numbers"]
    indexed = tuple(numbers.scatter_dims_to_operand_dims)
    window = [size for axis, size in enumerate(value.shape) if axis not in indexed]
    # Partial or overlapping windows would meet without having equal indices.
    if (
        numbers.operand_batching_dims
        or not indexed
        or not updates.size
        or sorted(indexed) != sorted(numbers.inserted_window_dims)
        or [updates.shape[axis] for axis in numbers.update_window_dims] != window
    ):
        return None
    sizes = [value.shape[axis] for axis in indexed]
    clips = node.params["mode"] == lax.GatherScatterMode.CLIP

    def flatten(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, numbers.update_window_dims, range(x.ndim - len(window), x.ndim))
        return x.reshape(-1, math.prod(window))

    ids = emit(
        "rows", lambda x: _row_numbers(jnp.reshape(x, (-1, len(sizes))), sizes, clips), indices
    )
    return _Rows(ids, emit("rows", flatten, updates), indexed)


def _rows_of_slice(shape: tuple[int, ...], update: Value, starts: list[Value]) -> _Rows | None:
    indexed = tuple(axis for axis, size in enumerate(shape) if update.shape[axis] != size)
    if not indexed or any(update.shape[axis] != 1 for axis in indexed):
        return None
    sizes = [shape[axis] for axis in indexed]
    ids = emit(
        "rows",
        lambda *index: _row_numbers(jnp.stack(index)[None], sizes, clips=True),
        *(starts[axis] for axis in indexed),
    )
    return _Rows(ids, emit("rows", lambda x: jnp.reshape(x, (1, -1)), update), indexed)


def _row_numbers(indices: jax.Array, sizes: list[int], clips: bool) -> jax.Array:
    numbers = jnp.zeros(len(indices), jnp.int32)
    is_inside = jnp.ones(len(indices), bool)
    for column, size in enumerate(sizes):
        index = indices[:, column]
        clipped = jnp.clip(index, 0, min(size - 1, jnp.iinfo(index.dtype).max))
        numbers = numbers * size + clipped.astype(jnp.int32)
        is_inside &= clipped == index
    return numbers if clips else jnp.where(is_inside, numbers, math.prod(sizes))
