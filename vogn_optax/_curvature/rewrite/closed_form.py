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

from vogn_optax._curvature.examples import Examples
from vogn_optax._curvature.rewrite import squares
from vogn_optax._curvature.rewrite.batch_loop import MANY_ROWS, chunk_size, sum_over_chunks
from vogn_optax._curvature.rewrite.costs import MAX_RANK, PASS, batched_bytes, held_bytes
from vogn_optax._curvature.rewrite.graph import Node, Op, Type, Value, emit
from vogn_optax._curvature.rewrite.reduction import (
    Derived,
    Estimate,
    Target,
    emit_sums,
    moment_type,
)
from vogn_optax._curvature.rewrite.rotation import LeafBasis, rotated_terms
from vogn_optax._curvature.rewrite.terms import (
    Product,
    Rows,
    Shape,
    Term,
    are_same,
    broadcast,
    carried_axes,
    combined,
    factor,
    ones,
    reshaped,
)
from vogn_optax._curvature.rewrite.tiles import Cut, tile_shape, update_tiles

# A table is reported from this many multiply-adds, and this many times the whole gradient's.
_COSTLY_WORK, _COSTLY_RATIO = 2**29, 5
_IS_ROTATED_TABLE = "Give such tables a rank of 8 or less, through optax.partition."


class _Sum(NamedTuple):
    """A gradient as a few groups of outer products, each with one scale, and at most one `Rows`."""

    groups: list[Product]
    rows: Rows | None

    @property
    def values(self) -> list[Value]:
        factors = [value for group in self.groups for value in group[:3] if value]
        return factors + ([self.rows.updates, *self.rows.index_values] if self.rows else [])

    @property
    def rank(self) -> int:
        return sum(group.rank for group in self.groups)

    def pair_size(self, tile: Shape) -> int:
        """How many entries the products of pairs of factors have, for one example and one tile."""
        pairs = itertools.combinations_with_replacement(self.groups, 2)
        return sum(_pair_size(one, other, tile) for one, other in pairs if one.left.batched)


class _Portion(NamedTuple):
    """What is squared at once: one tile of the result, for so many examples."""

    tile: Shape
    examples: int


def closed_form(
    value: Value, terms: Sequence[Term], basis: LeafBasis | None, target: Target
) -> Derived | None:
    """The recipe for `value`, if it has few terms. With a basis, they are in its matrix shape."""
    shape = basis.matrix_shape if basis else value.shape
    plain = _collected(terms, shape)
    if plain is None or plain.pair_size(shape) >= 2 * value.size:
        return None
    held = held_bytes(plain.values)
    plain = plain._replace(rows=plain.rows and _merged(plain.rows, shape))
    squared = _rotated(plain, basis) if basis else plain
    if squared is None:
        return None
    groups = [_without_cancellation(group) for group in squared.groups]
    squared = squared._replace(groups=groups)
    precision = groups[0].precision if groups else None
    description = _describe(plain, shape, basis)
    extra = [v for v in squared.values if v not in plain.values]
    held += batched_bytes(extra)
    if basis and basis.stack == 1:
        # XLA would copy the whole result to drop the axis of a stack of one.
        plain, squared, shape = _unstacked(plain), _unstacked(squared), shape[1:]
    inputs = list(dict.fromkeys(plain.values + squared.values))
    batched = [value for value in inputs if value.batched]

    def apply(examples: Examples, *given: jax.Array) -> list[jax.Array]:
        arrays = dict(zip(inputs, given, strict=True))
        stacked = examples.stack([arrays[value] for value in batched])
        arrays = {value: x[None] for value, x in arrays.items()}
        arrays |= dict(zip(batched, stacked, strict=True))
        portions = {
            is_cpu: _portion(squared, shape, target, is_cpu, not examples.may_be_partitioned)
            for is_cpu in (True, False)
        }

        of_rows = _row_squares(examples.shares, squared, arrays, shape, moment_type(value).dtype)

        def with_groups(is_cpu: bool | None) -> jax.Array:
            portion = portions[bool(is_cpu)]
            return _add_group_squares(of_rows, examples.shares, squared, arrays, portion, target)

        if not groups:
            second = of_rows
        elif portions[True] == portions[False]:
            second = with_groups(True)
        else:
            second = examples.on_each_platform(lambda platform: with_groups(platform.is_cpu))
        return [_first_moment(examples.shares, plain, arrays, shape, precision), second]

    portion = _portion(squared, shape, target, target.reports_cpu, target.lanes == 1)
    memory = 4 * portion.examples * squared.pair_size(portion.tile) + target.batch_size * held
    estimate = Estimate(*description, memory, _remedy(squared, value.size, target))
    return Derived(lambda: emit_sums(value, apply, inputs), estimate=estimate)


def _portion(total: _Sum, shape: Shape, target: Target, is_cpu: bool, may_tile: bool) -> _Portion:
    tile = shape
    # A single product writes its result in place. Several would each need an array of that size.
    if may_tile and total.rank > 1:
        stacked = set().union(*(carried_axes(g.left) & carried_axes(g.right) for g in total.groups))
        tile = tile_shape(shape, stacked, is_cpu)
    # A chunk as large as the tile keeps the products efficient and the squares' memory bounded.
    pairs, size = 1 + sum(group.rank for group in total.groups[1:]), total.pair_size(tile)
    at_least = max(MANY_ROWS // pairs, math.prod(tile) // max(1, size))
    return _Portion(tile, chunk_size(4 * size, target, is_cpu, at_least))


def _remedy(total: _Sum, size: int, target: Target) -> str | None:
    """A rotated table takes the same work for any batch, which a small model does not hide."""
    ranks = [group.rank for group in total.groups if total.rows and not group.left.batched]
    work = size * sum(rank * (rank + 1) // 2 + 3 * PASS for rank in ranks)
    is_costly = work > max(_COSTLY_WORK, _COSTLY_RATIO * (PASS * size + target.model_work))
    return _IS_ROTATED_TABLE if is_costly else None


def _unstacked(total: _Sum) -> _Sum:
    def squeezed(value: Value) -> Value:
        return reshaped(value, (value.shape[0], *value.shape[2:]))

    rows = total.rows and Rows(total.rows.indices[1:], squeezed(total.rows.updates))
    return _Sum([group.map(squeezed) for group in total.groups], rows)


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


def _joint_size(one: Product, other: Product, tile: Shape | None = None) -> int:
    """The size of the factors of one term of `one` times one term of `other`."""
    pairs = zip(one[:2], other[:2], strict=True)
    shapes = [np.broadcast_shapes(a.shape[1:], b.shape[1:]) for a, b in pairs]
    return sum(math.prod(map(min, shape, tile or shape)) for shape in shapes)


def _pair_size(one: Product, other: Product, tile: Shape) -> int:
    count = one.rank * (one.rank + 1) // 2 if one is other else one.rank * other.rank
    return count * min(_joint_size(one, other, tile), _joint_size(one, other.swapped(), tile))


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


def _add_group_squares(
    second: jax.Array,
    shares: jax.Array,
    total: _Sum,
    arrays: dict[Value, jax.Array],
    portion: _Portion,
    target: Target,
) -> jax.Array:
    batched = [value for group in total.groups for value in group[:2] if value.batched]
    # Where the left factor is shared, only a few moments of the right one depend on the batch.
    moments = [
        (group, squares.pair_moments(shares, arrays[group.right]))
        for group in total.groups
        if not group.left.batched
    ]

    def on_tile(of_rows: jax.Array, cut: Cut) -> jax.Array:
        own = {v: cut(arrays[v]) for group in total.groups for v in group[:3] if v}

        def chunk(shares: jax.Array, *sliced: jax.Array) -> list[jax.Array]:
            given = own | dict(zip(batched, sliced, strict=True))
            groups = [_arrays_of(group, given) for group in total.groups]
            parts = [
                squares.sum_of_squares(shares, group, product.precision)
                for group, product in zip(groups, total.groups, strict=True)
                if product.left.batched
            ]
            pairs = itertools.combinations(groups, 2)
            parts += [squares.sum_of_cross_terms(shares, *pair) for pair in pairs]
            return [functools.reduce(jnp.add, parts)]

        parts = [squares.squares_of_shared(_arrays_of(g, own), cut(m)) for g, m in moments]
        if len(parts) < len(total.groups) or len(parts) > 1:
            stacked, axes = [own[value] for value in batched], (0,) * len(batched)
            parts += sum_over_chunks(chunk, shares, stacked, axes, portion.examples, target)
        tile = functools.reduce(jnp.add, [*parts, of_rows] if total.rows else parts)
        tile = jnp.broadcast_to(tile, of_rows.shape).astype(of_rows.dtype)
        # Cross terms have both signs, and rounding must not take their sum below zero.
        return jnp.maximum(tile, 0) if total.rank + bool(total.rows) > 1 else tile

    return update_tiles(on_tile, second, portion.tile, (shares, list(arrays.values())))


def _row_squares(
    shares: jax.Array, total: _Sum, arrays: dict[Value, jax.Array], shape: Shape, dtype: Any
) -> jax.Array:
    """On an example's rows, (dense + row)² exceeds dense² by this much."""
    if total.rows is None:
        return jnp.zeros(shape, dtype)
    rows, axes = arrays[total.rows.updates], total.rows.axes
    indices = [arrays[index] for index in total.rows.index_values]
    # No index is negative. Were these zeros a constant, XLA would hold a third table of them, and
    # copy it for each moment.
    zeros = jnp.full(shape, indices[0].min() < 0, dtype)
    dense = [squares.group_at_rows(_arrays_of(g, arrays), axes, indices) for g in total.groups]
    excess = rows * functools.reduce(jnp.add, (2 * part for part in dense), rows)
    return squares.with_rows(zeros, axes, indices, squares.weighted(shares, excess))


def _describe(total: _Sum, shape: Shape, basis: LeafBasis | None) -> tuple[str, str]:
    rules, reasons = [], []
    if rank := total.rank:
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
