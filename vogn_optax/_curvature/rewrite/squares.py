"""The arithmetic of the closed forms. Factors here have the batch as a further first axis.

A shared factor has length 1 on that axis.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._curvature.rewrite.terms import add_rows, at_rows, contract
from vogn_optax._curvature.sums import sum_over, weighted_sum
from vogn_optax._util.devices import cast_to_varying, varying_axes
from vogn_optax._util.trees import wide_dtype

# Cross terms have both signs, so an accelerator's rounding of their operands would not average out.
_CROSS_PRECISION = lax.Precision.HIGHEST
# Up to this many rows, comparing all pairs finds the repeated ones faster than a search does.
_FEW_ROWS = 256


class Group(NamedTuple):
    """The arrays of a `Product`, for the whole batch."""

    left: jax.Array
    right: jax.Array
    scale: jax.Array | None


def sum_of_group(shares: jax.Array, group: Group, precision: Any) -> jax.Array:
    """Σᵢ sharesᵢ gᵢ."""
    return _scaled(_sum_over_batch(shares, group.left, group.right, precision), group.scale)


def sum_of_squares(shares: jax.Array, group: Group, precision: Any) -> jax.Array:
    """Σᵢ sharesᵢ gᵢ²."""
    left, right, scale = group
    pairs = _distinct_pairs(left, 1), _distinct_pairs(right, 2)
    precision = precision if left.shape[1] == 1 else _CROSS_PRECISION
    return _scaled(_sum_over_batch(shares, *pairs, precision), scale, scale)


def pair_moments(shares: jax.Array, right: jax.Array) -> jax.Array:
    """The weighted sum over the batch of each product of two terms, doubled if they differ."""
    if right.shape[1] == 1:
        return weighted_sum(shares, right * right)
    covariance = jnp.einsum(
        "bs...,bt...->st...", weighted(shares, right), right, precision=_CROSS_PRECISION
    )
    s, t = np.triu_indices(len(covariance))
    counts = lax.expand_dims(np.where(s == t, 1, 2).astype(right.dtype), range(1, right.ndim - 1))
    return counts * covariance[s, t]


def squares_of_shared(group: Group, moments: jax.Array) -> jax.Array:
    """Σᵢ sharesᵢ gᵢ² where the left factor is shared, from the `pair_moments` of the right one."""
    left = group.left[0]
    s, t = np.triu_indices(len(left))
    pairs = left[s] * left[t] if len(left) > 1 else left * left
    return _scaled(contract(pairs, moments, _CROSS_PRECISION), group.scale, group.scale)


def sum_of_cross_terms(shares: jax.Array, one: Group, other: Group) -> jax.Array:
    """Σᵢ sharesᵢ · 2 oneᵢ · otherᵢ."""
    sides = min(
        itertools.permutations(other[:2]), key=lambda pair: sum(map(_joint_size, one[:2], pair))
    )
    left, right = map(_all_pairs, one[:2], sides)
    cross = _sum_over_batch(2 * shares, left, right, _CROSS_PRECISION)
    return _scaled(cross, one.scale, other.scale)


@jax.jit
def without_cancellation(left: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One example's factors, changed so that the terms of their sum are nearly orthogonal.

    Where uses of a weight nearly cancel, squaring them pair by pair would subtract large squares
    and leave only rounding. Gram–Schmidt on each side does the subtraction before the square.
    """
    left, right = cast_to_varying((left, right), varying_axes(left, right))
    left, right = _orthogonalised(left, right)
    right, left = _orthogonalised(right, left)
    return left, right


def merged_rows(
    shape: Sequence[int], axes: Sequence[int], updates: jax.Array, *indices: jax.Array
) -> jax.Array:
    """One example's rows, with those that share a place added into one of them and the rest 0."""
    if len(updates) == 1:
        return updates
    places = jnp.ravel_multi_index(indices, [shape[axis] for axis in axes], mode="clip")
    if len(places) <= _FEW_ROWS:
        chosen = jnp.argmax(places[:, None] == places[None], axis=1)
    else:
        order = jnp.argsort(places)
        chosen = order[jnp.searchsorted(places[order], places)]
    return jnp.zeros_like(updates).at[chosen].add(updates)


def with_rows(
    table: jax.Array, axes: Sequence[int], indices: Sequence[jax.Array], rows: jax.Array
) -> jax.Array:
    """`table` plus the rows of every example."""
    flat = [jnp.broadcast_to(index, rows.shape[:2]).ravel() for index in indices]
    return add_rows(table, axes, flat, rows.reshape(-1, *rows.shape[2:]))


def group_at_rows(group: Group, axes: Sequence[int], indices: Sequence[jax.Array]) -> jax.Array:
    """Each example's value of the group, on that example's rows."""

    def one(left: jax.Array, right: jax.Array, *indices: jax.Array) -> jax.Array:
        # The rows take the place of the first indexed axis, so that this is a matrix product.
        def pick(x: jax.Array) -> jax.Array:
            if all(x.shape[axis + 1] == 1 for axis in axes):
                return x
            return at_rows(x, axes, indices).swapaxes(0, axes[0] + 2)[0]

        total = contract(pick(left), pick(right), _CROSS_PRECISION)
        total = total if group.scale is None else total * pick(group.scale[None])[0]
        return total[None].swapaxes(0, axes[0] + 1)

    operands = [group.left, group.right, *indices]
    size = max(map(len, operands))
    return jax.vmap(one)(*(jnp.broadcast_to(x, (size, *x.shape[1:])) for x in operands))


def weighted(shares: jax.Array, x: jax.Array) -> jax.Array:
    """Each example's `x` times its share."""
    dtype = wide_dtype(shares, x)
    return lax.expand_dims(shares.astype(dtype), range(1, x.ndim)) * x.astype(dtype)


def _sum_over_batch(
    shares: jax.Array, left: jax.Array, right: jax.Array, precision: Any
) -> jax.Array:
    """Σᵢ sharesᵢ Σₖ leftᵢₖ · rightᵢₖ."""
    if len(right) < len(left) or (len(right) == len(left) and left.size < right.size):
        left, right = right, left
    # XLA's CPU library would repeat a plain sum for each row of the product that follows it.
    right = weighted_sum(shares, right)[None] if len(left) < len(right) else weighted(shares, right)
    return contract(*(x.reshape(-1, *x.shape[2:]) for x in (left, right)), precision)


def _scaled(total: jax.Array, *scales: jax.Array | None) -> jax.Array:
    for scale in scales:
        total = total if scale is None else total * scale.astype(total.dtype)
    return total


def _joint_size(a: jax.Array, b: jax.Array) -> int:
    return int(np.prod(np.broadcast_shapes(a.shape[2:], b.shape[2:])))


def _all_pairs(a: jax.Array, b: jax.Array) -> jax.Array:
    products = a[:, :, None] * b[:, None]
    return products.reshape(len(products), -1, *products.shape[3:])


def _distinct_pairs(factor: jax.Array, cross_weight: int) -> jax.Array:
    """The products of all pairs along the rank axis, those of distinct members weighted."""
    rank = factor.shape[1]
    crossed = [cross_weight * factor[:, gap:] * factor[:, :-gap] for gap in range(1, rank)]
    return jnp.concatenate([factor * factor, *crossed], axis=1)


def _orthogonalised(left: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same Σₖ left[k] · right[k], with the rows of `left` orthogonal to each other."""
    axes = tuple(axis for axis in range(1, left.ndim) if right.shape[axis] == 1)
    ranks = lax.broadcasted_iota(jnp.int32, (len(left),) + (1,) * (left.ndim - 1), 0)

    def step(factors: tuple[jax.Array, jax.Array], index: jax.Array) -> tuple[Any, None]:
        left, right = factors
        pivot = lax.dynamic_index_in_dim(left, index)
        # Any coefficients keep the sum, so derivatives need not pass through them.
        overlaps = lax.stop_gradient(lax.expand_dims(sum_over(left * pivot, axes), axes))
        square = lax.dynamic_index_in_dim(overlaps, index)
        norm = jnp.sqrt(jnp.where(square > 0, square, 1))
        unit, amounts = pivot / norm, jnp.where(ranks > index, overlaps / norm, 0)
        gathered = sum_over(jnp.where(ranks == index, norm, amounts) * right, [0])[None]
        is_pivot = ranks == index
        return (
            jnp.where(is_pivot, unit, left - amounts * unit),
            jnp.where(is_pivot, gathered, right),
        ), None

    return lax.scan(step, (left, right), jnp.arange(len(left) - 1, dtype=jnp.int32))[0]
