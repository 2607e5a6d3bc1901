"""The rule that never forms a gradient: Σᵢ (aᵢ ⊗ δᵢ)² = (a²)ᵀ(δ²), one more matrix product.

A sum of a few outer products, as from a reused weight, takes one product for each pair of them.
An embedding's rows are added up within each example, squared, and scattered once.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._moments.examples import Examples
from vogn_optax._moments.rewrite import squares
from vogn_optax._moments.rewrite.batch_loop import MANY_ROWS, chunk_size, sum_over_chunks
from vogn_optax._moments.rewrite.costs import MAX_RANK, batched_bytes, held_bytes
from vogn_optax._moments.rewrite.graph import Node, Op, Type, Value, emit
from vogn_optax._moments.rewrite.reduction import Derived, Estimate, Target, emit_sums
from vogn_optax._moments.rewrite.rotation import LeafBasis, rotated_terms
from vogn_optax._moments.rewrite.terms import (
    Product,
    Rows,
    Shape,
    Term,
    are_same,
    broadcast,
    combined,
    factor,
    ones,
)


class _Sum(NamedTuple):
    """A gradient as a few groups of outer products, each with one scale, and at most one `Rows`."""

    groups: list[Product]
    rows: Rows | None

    @property
    def values(self) -> list[Value]:
        factors = [value for group in self.groups for value in group[:3] if value]
        return factors + ([self.rows.updates, *self.rows.index_values] if self.rows else [])

    @property
    def pair_size(self) -> int:
        """How many entries the products of pairs of factors have, for one example."""
        pairs = itertools.combinations_with_replacement(self.groups, 2)
        return sum(_pair_size(one, other) for one, other in pairs if one.left.batched)


def closed_form(
    value: Value, terms: Sequence[Term], basis: LeafBasis | None, target: Target
) -> Derived | None:
    """The recipe for `value`, if it has few terms. With a basis, they are in its matrix shape."""
    shape = basis.matrix_shape if basis else value.shape
    plain = _collected(terms, shape)
    if plain is None or plain.pair_size >= 2 * value.size:
        return None
    squared = _rotated(plain, basis) if basis else plain
    if squared is None:
        return None
    groups = [_without_cancellation(group) for group in squared.groups]
    squared = _Sum(groups, squared.rows and _merged(squared.rows, shape))
    precision = groups[0].precision if groups else None
    inputs = list(dict.fromkeys(plain.values + squared.values))
    batched = [value for value in inputs if value.batched]

    def examples_at_once(is_cpu: bool) -> int:
        # A chunk as large as the leaf keeps the products efficient and the squares' memory bounded.
        pairs = 1 + sum(group.rank for group in groups[1:])
        at_least = max(MANY_ROWS // pairs, value.size // max(1, squared.pair_size))
        return chunk_size(4 * squared.pair_size, target, is_cpu, at_least)

    def apply(examples: Examples, *given: jax.Array) -> list[jax.Array]:
        arrays = dict(zip(inputs, given, strict=True))
        stacked = examples.stack([arrays[value] for value in batched])
        arrays = {value: x[None] for value, x in arrays.items()}
        arrays |= dict(zip(batched, stacked, strict=True))
        sizes = {is_cpu: examples_at_once(is_cpu) for is_cpu in (True, False)}

        def dense_squares(is_cpu: bool | None) -> jax.Array:
            return _dense_squares(examples.shares, squared, arrays, sizes[bool(is_cpu)], target)

        if not groups:
            second = jnp.zeros(shape, arrays[inputs[0]].dtype)
        elif sizes[True] == sizes[False]:
            second = dense_squares(True)
        else:
            second = examples.on_each_platform(lambda platform: dense_squares(platform.is_cpu))
        second = _add_row_squares(jnp.broadcast_to(second, shape), examples.shares, squared, arrays)
        # Cross terms have both signs, and rounding must not take their sum below zero.
        has_cross_terms = sum(group.rank for group in groups) + bool(squared.rows) > 1
        first = _first_moment(examples.shares, plain, arrays, shape, precision)
        return [first, jnp.maximum(second, 0) if has_cross_terms else second]

    memory = 4 * examples_at_once(target.reports_cpu) * squared.pair_size
    extra = [v for v in squared.values if v not in plain.values]
    memory += target.batch_size * (held_bytes(plain.values) + batched_bytes(extra))
    estimate = Estimate(*_describe(plain, shape, basis), memory)
    return Derived(lambda: emit_sums(value, apply, inputs), estimate=estimate)


def _collected(terms: Sequence[Term], shape: Shape) -> _Sum | None:
    """The terms in the form that the closed form can square safely, if they have one.

    Terms with one scale are made orthogonal before they are squared, but terms with different
    scales cannot be. They could cancel if their scales were equal without being known to be. So
    there may be only a second group that cannot resemble the first: a shared array times one
    factor, beside true outer products. Normalised weights give just that.
    """
    rows = [term for term in terms if isinstance(term, Rows)]
    by_scale: list[list[Product]] = []
    for product in _with_scales_added([term for term in terms if isinstance(term, Product)]):
        group = next((g for g in by_scale if are_same(g[0].scale, product.scale)), None)
        if group is None:
            by_scale.append([product])
        else:
            group.append(product)
    groups = sorted(map(_joined_products, by_scale), key=_is_one_sided)
    if [_is_one_sided(group) for group in groups] not in ([], [False], [True], [False, True]):
        return None
    if any(group.rank > MAX_RANK for group in groups) or len({part.axes for part in rows}) > 1:
        return None
    # Rows that are themselves gradients of a loop's steps must not be held for the whole batch.
    sources = [part.updates.producer for part in rows]
    if any(source and source.inputs[0].op is Op.STEPS for source in sources):
        return None
    return _Sum(groups, _joined_rows(rows) if rows else None)


def _with_scales_added(products: list[Product]) -> list[Product]:
    """One product for each distinct pair of factors that comes with scales."""
    result: list[Product] = []
    for product in products:
        for index, other in enumerate(result):
            is_same = all(map(are_same, product[:2], other[:2]))
            if (
                is_same
                and product.scale
                and other.scale
                and not are_same(product.scale, other.scale)
            ):
                result[index] = other._replace(scale=combined(jnp.add, other.scale, product.scale))
                break
        else:
            result.append(product)
    return result


def _is_one_sided(product: Product) -> bool:
    return product.right.size == product.rank


def _joined_products(products: list[Product]) -> Product:
    """Products with one scale as one, with the larger factor of the first on the left."""
    products = [p.swapped() if p.left.size < p.right.size else p for p in products]
    first = max(products, key=lambda product: product.right.size // product.rank)
    if _is_one_sided(first):
        parts = [_summed(combined(jnp.multiply, p.left, p.right)) for p in products]
        total = functools.reduce(functools.partial(combined, jnp.add), parts)
        return first._replace(left=total, right=ones(len(total.shape) - 1))
    aligned = [min(p, p.swapped(), key=lambda p: _joint_size(first, p)) for p in products]

    def join(sides: Sequence[Value]) -> Value:
        shape = np.broadcast_shapes(*(side.shape[1:] for side in sides))
        return _concatenated([broadcast(side, (side.shape[0], *shape)) for side in sides])

    joined = first._replace(
        left=join([p.left for p in aligned]), right=join([p.right for p in aligned])
    )
    return joined if joined.left.batched else joined.swapped()


def _joined_rows(parts: list[Rows]) -> Rows:
    columns = zip(*(part.indices for part in parts), strict=True)
    indices = tuple(column[0] and _concatenated(column) for column in columns)
    return Rows(indices, _concatenated([part.updates for part in parts]))


def _summed(value: Value) -> Value:
    return factor(lambda x: x.sum(0, keepdims=True), [value], (1, *value.shape[1:]))


def _concatenated(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    shape = (sum(value.shape[0] for value in values), *values[0].shape[1:])
    dtype = np.result_type(*(value.dtype for value in values))
    return emit(Op.FACTOR, lambda *xs: jnp.concatenate(xs, dtype=dtype), values, shape, dtype)


def _joint_size(one: Product, other: Product) -> int:
    """The size of the factors of one term of `one` times one term of `other`."""
    pairs = zip(one[:2], other[:2], strict=True)
    return sum(math.prod(np.broadcast_shapes(a.shape[1:], b.shape[1:])) for a, b in pairs)


def _pair_size(one: Product, other: Product) -> int:
    count = one.rank * (one.rank + 1) // 2 if one is other else one.rank * other.rank
    return count * min(_joint_size(one, other), _joint_size(one, other.swapped()))


def _rotated(plain: _Sum, basis: LeafBasis) -> _Sum | None:
    terms: list[Term] | None = [*plain.groups, *([plain.rows] if plain.rows else [])]
    if plain.rows:
        # Where an example touches much of the table, forming it is cheap, and more accurate.
        height = math.prod(basis.matrix_shape[axis] for axis in plain.rows.axes)
        if height <= 2 * plain.rows.updates.shape[0] or {1, 2} <= set(plain.rows.axes):
            return None
    # The indexed side goes last, so that the term which it adds needs no rotation of its own.
    indexed = plain.rows.axes if plain.rows else ()
    for side in sorted(basis.sides, key=lambda side: side.axis in indexed):
        terms = terms and rotated_terms(terms, side)
    if terms is None:
        return None
    rows = [term for term in terms if isinstance(term, Rows)]
    return _Sum([term for term in terms if isinstance(term, Product)], next(iter(rows), None))


def _without_cancellation(group: Product) -> Product:
    if group.rank == 1 or not group.left.batched:
        return group
    dtype = np.result_type(group.left.dtype, group.right.dtype)

    def apply(_: Examples, *sides: jax.Array) -> Any:
        return squares.without_cancellation(*(side.astype(dtype) for side in sides))

    sides = [group.left, group.right]
    left, right = Node(Op.FACTOR, apply, sides, [Type(v.shape, dtype, True) for v in sides]).outputs
    return group._replace(left=left, right=right)


def _merged(rows: Rows, shape: Shape) -> Rows:
    merge = functools.partial(squares.merged_rows, shape, rows.axes)
    return rows._replace(
        updates=factor(merge, [rows.updates, *rows.index_values], rows.updates.shape)
    )


def _arrays_of(group: Product, arrays: dict[Value, jax.Array]) -> squares.Group:
    scale = arrays[group.scale][0, 0] if group.scale else None
    return squares.Group(arrays[group.left], arrays[group.right], scale)


def _first_moment(
    shares: jax.Array, total: _Sum, arrays: dict[Value, jax.Array], shape: Shape, precision: Any
) -> jax.Array:
    parts = [squares.sum_of_group(shares, _arrays_of(g, arrays), precision) for g in total.groups]
    if total.rows is None:
        return jnp.broadcast_to(functools.reduce(jnp.add, parts), shape)
    rows = squares.weighted(shares, arrays[total.rows.updates])
    table = functools.reduce(jnp.add, parts, jnp.zeros(shape, rows.dtype))
    indices = [arrays[index] for index in total.rows.index_values]
    return squares.with_rows(table, total.rows.axes, indices, rows)


def _dense_squares(
    shares: jax.Array, total: _Sum, arrays: dict[Value, jax.Array], size: int, target: Target
) -> jax.Array:
    batched = [value for group in total.groups for value in group[:2] if value.batched]

    def own(shares: jax.Array, group: Product, arrays: dict[Value, jax.Array]) -> jax.Array:
        return squares.sum_of_squares(shares, _arrays_of(group, arrays), group.precision)

    def chunk(shares: jax.Array, *sliced: jax.Array) -> list[jax.Array]:
        given = arrays | dict(zip(batched, sliced, strict=True))
        parts = [own(shares, group, given) for group in total.groups if group.left.batched]
        pairs = itertools.combinations([_arrays_of(group, given) for group in total.groups], 2)
        parts += [squares.sum_of_cross_terms(shares, *pair) for pair in pairs]
        return [functools.reduce(jnp.add, parts)]

    # The square of a group with a shared left factor costs the same for any number of examples.
    parts = [own(shares, group, arrays) for group in total.groups if not group.left.batched]
    if len(parts) < len(total.groups) or len(parts) > 1:
        stacked = [arrays[value] for value in batched]
        parts += sum_over_chunks(chunk, shares, stacked, (0,) * len(stacked), size, target)
    return functools.reduce(jnp.add, parts)


def _add_row_squares(
    second: jax.Array, shares: jax.Array, total: _Sum, arrays: dict[Value, jax.Array]
) -> jax.Array:
    """On an example's rows, (dense + row)² exceeds the dense² already counted by this much."""
    if total.rows is None:
        return second
    rows, axes = arrays[total.rows.updates], total.rows.axes
    indices = [arrays[index] for index in total.rows.index_values]
    dense = [squares.group_at_rows(_arrays_of(g, arrays), axes, indices) for g in total.groups]
    excess = rows * functools.reduce(jnp.add, (2 * part for part in dense), rows)
    return squares.with_rows(second, axes, indices, squares.weighted(shares, excess))


def _describe(total: _Sum, shape: Shape, basis: LeafBasis | None) -> tuple[str, str]:
    rules, reasons = [], []
    if rank := sum(group.rank for group in total.groups):
        rules.append("outer product")
        count = "one outer product" if rank == 1 else f"a sum of {rank} outer products"
        scaled = " with shared scales" if any(group.scale for group in total.groups) else ""
        reasons.append(f"each example's gradient is {count}{scaled}")
    if total.rows:
        rules.append("scatter")
        height = math.prod(shape[axis] for axis in total.rows.axes)
        touched = f"at most {total.rows.updates.shape[0]} of {height} rows"
        reasons.append(f"plus {touched}" if rank else f"each example touches {touched}")
    if basis:
        reasons.append(
            "the rotation adds a low-rank term" if total.rows else "its factors are rotated"
        )
    return " + ".join(rules), "; ".join(reasons)
