"""A gradient kept as a short sum of terms, each made of factors far smaller than the gradient.

A factor has a leading axis that is summed over. Each of its other axes has the gradient's length,
and then the factor is said to carry that axis, or length 1. Factors are float32 or wider.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._curvature.rewrite.graph import Op, Value, emit, emit_sum

Shape = tuple[int, ...]


class Product(NamedTuple):
    """scale · Σₖ left[k] · right[k]. The scale is a shared factor, such as a mask, or None."""

    left: Value
    right: Value
    scale: Value | None = None
    precision: Any = None

    @property
    def rank(self) -> int:
        return self.left.shape[0]

    def swapped(self) -> "Product":
        return self._replace(left=self.right, right=self.left)

    def map(self, fn: Callable[[Value], Value]) -> "Product":
        return Product(fn(self.left), fn(self.right), self.scale and fn(self.scale), self.precision)


class Rows(NamedTuple):
    """Rows added into a table of zeros, as in an embedding's gradient.

    Attributes:
        indices: For each axis of the table, where the rows go, or None if they span that axis.
        updates: The rows: a factor that carries every axis that has no indices.
    """

    indices: tuple[Value | None, ...]
    updates: Value

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, index in enumerate(self.indices) if index)

    @property
    def index_values(self) -> list[Value]:
        return [index for index in self.indices if index]


Term = Product | Rows


def factor(
    fn: Callable[..., jax.Array],
    inputs: Sequence[Value],
    shape: Sequence[int],
    key: Hashable = None,
) -> Value:
    """A new factor. Those with one `key` and the same inputs must be equal."""
    is_double = any(value.dtype == jnp.float64 for value in inputs)
    return emit(Op.FACTOR, fn, inputs, shape, jnp.float64 if is_double else jnp.float32, key=key)


def are_same(a: Value | None, b: Value | None) -> bool:
    """Whether two factors are known to be equal."""
    if not (a and b and a.producer and b.producer and a.op is b.op is Op.FACTOR) or a is b:
        return a is b
    key = a.producer.params.get("key")
    if key is None or key != b.producer.params.get("key") or a.shape != b.shape:
        return False
    return all(map(are_same, a.producer.inputs, b.producer.inputs))


def carried_axes(value: Value) -> set[int]:
    """The axes of the gradient that a factor carries."""
    return {axis for axis, size in enumerate(value.shape[1:]) if size != 1}


def ones(ndim: int) -> Value:
    """The factor 1."""
    shape = (1,) * (ndim + 1)
    return factor(lambda: jnp.ones(shape, jnp.float32), [], shape, "ones")


def as_factor(value: Value, ndim: int) -> Value:
    """`value` as a factor that does not carry the axes along which it only repeats."""
    places: Sequence[int] = range(len(value.shape))
    while value.producer and value.op is lax.broadcast_in_dim_p:
        places = [places[axis] for axis in value.producer.params["broadcast_dimensions"]]
        value = value.producer.inputs[0]
    sizes = dict(zip(places, value.shape, strict=True))
    return reshaped(value, (1, *(sizes.get(axis, 1) for axis in range(ndim))))


def reshaped(value: Value, shape: Shape) -> Value:
    """A factor with the entries of `value` in another shape."""
    return factor(lambda x: x.reshape(shape), [value], shape, "reshape")


def broadcast(value: Value, shape: Sequence[int]) -> Value:
    """The factor repeated to fill `shape`."""
    if value.shape == tuple(shape):
        return value
    return factor(lambda x: jnp.broadcast_to(x, shape), [value], shape, "broadcast")


def combined(fn: Callable[[Any, Any], jax.Array], value: Value, other: Value) -> Value:
    """`fn` of two factors, entry by entry."""
    shape = np.broadcast_shapes(value.shape, other.shape)
    return factor(lambda x, y: fn(*_promoted(x, y)), [value, other], shape, fn)


def masked(x: jax.Array, mask: jax.Array) -> jax.Array:
    """`x * mask`, with zeros even where `x` is not finite."""
    return jnp.where(mask != 0, x, 0)


def times(term: Term, other: Value, fn: Callable[..., jax.Array] = jnp.multiply) -> Term | None:
    """The term multiplied, divided or `masked` by the factor `other`, if that keeps its form."""
    if isinstance(term, Rows):
        shape = [1 if term.indices[axis] else size for axis, size in enumerate(other.shape[1:])]
        picked = factor(
            lambda x, *indices: at_rows(x, term.axes, indices)[:, 0],
            [other, *term.index_values],
            (term.updates.shape[0], *shape),
        )
        return term._replace(updates=combined(fn, term.updates, picked))
    axes, left, right = map(carried_axes, (other, term.left, term.right))
    if fn is masked and not axes:
        # This is the branch of a `cond`. Where it is not taken, any factor may be NaN.
        return None if term.scale else term.map(lambda side: combined(fn, side, other))
    if axes <= left:
        return term._replace(left=combined(fn, term.left, other))
    if axes <= right or (left and not axes & left):
        return term._replace(right=combined(fn, term.right, other))
    if other.batched:
        return None
    return term._replace(scale=combined(fn, term.scale or ones(len(other.shape) - 1), other))


def transposed(term: Term, order: Sequence[int]) -> Term:
    """The term with its axes in another order."""
    axes = (0, *(axis + 1 for axis in order))

    def transpose(value: Value) -> Value:
        shape = [value.shape[axis] for axis in axes]
        return factor(lambda x: x.transpose(axes), [value], shape, ("transpose", axes))

    if isinstance(term, Rows):
        return Rows(tuple(term.indices[axis] for axis in order), transpose(term.updates))
    return term.map(transpose)


def regrouped(term: Term, old: Shape, new: Shape) -> Term | None:
    """The term reshaped, unless that merges an axis of a factor with one that the factor lacks."""
    groups = _axis_groups(old, new)

    def shape_of(value: Value) -> Shape | None:
        axes, shape = carried_axes(value), [1] * len(new)
        for sources, targets in groups:
            if axes.issuperset(sources):
                for axis in targets:
                    shape[axis] = new[axis]
            elif not axes.isdisjoint(sources):
                return None
        return (value.shape[0], *shape)

    factors = [term.updates] if isinstance(term, Rows) else [v for v in term[:3] if v]
    shapes = {value: shape for value in factors if (shape := shape_of(value))}
    if len(shapes) < len(set(factors)):
        return None
    if isinstance(term, Product):
        return term.map(lambda value: reshaped(value, shapes[value]))
    indices: list[Value | None] = [None] * len(new)
    for sources, targets in groups:
        inputs = [index for axis in sources if (index := term.indices[axis])]
        for place, axis in enumerate(targets if inputs else ()):
            sizes = [old[a] for a in sources], [new[a] for a in targets]
            renumber = functools.partial(_renumbered, *sizes, place)
            indices[axis] = emit(Op.FACTOR, renumber, inputs, inputs[0].shape, jnp.int32)
    return (
        Rows(tuple(indices), reshaped(term.updates, shapes[term.updates])) if any(indices) else None
    )


def shifted(term: Term, old: Shape, new: Shape, offsets: Sequence[int]) -> Term | None:
    """The term moved by `offsets` into zeros of shape `new`, which pads or slices it."""
    changed = {axis for axis, size in enumerate(old) if offsets[axis] or size != new[axis]}

    def shift(value: Value, axes: set[int]) -> Value:
        sizes = [old[a] if a in axes else size for a, size in enumerate(value.shape[1:])]
        shape = [new[a] if a in axes else size for a, size in enumerate(sizes)]
        padding = [(0, 0, 0)] + [
            (offsets[a], new[a] - old[a] - offsets[a], 0) if a in axes else (0, 0, 0)
            for a in range(len(old))
        ]
        return factor(
            lambda x: lax.pad(x, np.zeros((), x.dtype), padding),
            [broadcast(value, (value.shape[0], *sizes))],
            (value.shape[0], *shape),
            ("pad", *padding),
        )

    if isinstance(term, Product):
        # An axis that neither factor carries needs one of them to hold its zeros.
        spare = changed - carried_axes(term.left) - carried_axes(term.right)
        moved = term.map(lambda value: shift(value, changed & carried_axes(value)))
        return moved._replace(left=shift(moved.left, spare)) if spare else moved
    indices, updates = list(term.indices), shift(term.updates, changed - set(term.axes))
    for axis in sorted(changed):
        if index := indices[axis]:
            add = functools.partial(jnp.add, offsets[axis])
            index = emit(Op.FACTOR, add, [index], index.shape, jnp.int32)
            indices[axis], updates = within(index, new[axis] - 1, updates)
    return Rows(tuple(indices), updates)


def within(index: Value, highest: int, updates: Value) -> tuple[Value, Value]:
    """The indices clipped to [0, highest], and the rows with zeros where that moved them."""

    def clip(x: jax.Array) -> jax.Array:
        return jnp.clip(x, 0, min(highest, jnp.iinfo(x.dtype).max))

    shape = (*index.shape, *(1,) * (len(updates.shape) - 1))
    is_inside = factor(lambda x: (clip(x) == x).reshape(shape), [index], shape)
    return emit(Op.FACTOR, clip, [index], index.shape, jnp.int32), combined(
        masked, updates, is_inside
    )


def formed(terms: Sequence[Term], shape: Shape, dtype: Any) -> Value:
    """The sum of the terms as one array."""

    def form(product: Product) -> Value:
        def outer(left: jax.Array, right: jax.Array, scale: Any = None) -> jax.Array:
            total = contract(left, right, product.precision)
            return jnp.broadcast_to(total if scale is None else scale[0] * total, shape)

        inputs = [value for value in product[:3] if value]
        return emit(Op.OUTER, outer, inputs, shape, dtype, precision=product.precision)

    def add(table: list[Value], rows: Rows) -> Value:
        def scatter(updates: jax.Array, *rest: jax.Array) -> jax.Array:
            start = rest[-1] if table else jnp.zeros(shape, dtype)
            return add_rows(start, rows.axes, rest[: len(rows.axes)], updates)

        return emit(Op.FACTOR, scatter, [rows.updates, *rows.index_values, *table], shape, dtype)

    dense = [form(term) for term in terms if isinstance(term, Product)]
    total = [emit_sum(dense)] if dense else []
    for term in terms:
        total = [add(total, term)] if isinstance(term, Rows) else total
    return total[0]


@functools.partial(jax.jit, static_argnums=2)
def contract(left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    """Σₖ left[k] · right[k], as a matrix product."""
    left, right = _promoted(left, right)
    if len(left) == 1:
        return left[0] * right[0]
    operands: list[Any] = []
    for side in (left, right):
        axes = [axis for axis in range(1, side.ndim) if side.shape[axis] != 1]
        operands += [side.reshape(len(side), *(side.shape[axis] for axis in axes)), [0, *axes]]
    kept = sorted({*operands[1][1:], *operands[3][1:]})
    product = jnp.einsum(*operands, kept, precision=precision)
    return product.reshape(np.broadcast_shapes(left.shape[1:], right.shape[1:]))


def at_rows(x: jax.Array, axes: Sequence[int], indices: Sequence[jax.Array]) -> jax.Array:
    """For each row, the part of the factor `x` that lies on it. The rows are a new first axis."""

    def one(*index: jax.Array) -> jax.Array:
        starts = [jnp.int32(0)] * x.ndim
        for axis, start in zip(axes, index, strict=True):
            starts[axis + 1] = start
        sizes = [1 if axis - 1 in axes else size for axis, size in enumerate(x.shape)]
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    return jax.vmap(one)(*indices)


def add_rows(
    table: jax.Array, axes: Sequence[int], indices: Sequence[jax.Array], updates: jax.Array
) -> jax.Array:
    """`table` with the rows added."""
    places = dict(zip(axes, indices, strict=True))
    numbers = lax.ScatterDimensionNumbers(
        tuple(range(1, 1 + table.ndim - len(axes))), tuple(axes), tuple(axes)
    )
    rows = updates.squeeze([axis + 1 for axis in axes]).astype(table.dtype)
    return lax.scatter_add(table, jnp.stack(list(places.values()), -1), rows, numbers)


def _promoted(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    dtype = jnp.float64 if jnp.float64 in (a.dtype, b.dtype) else jnp.float32
    return a.astype(dtype), b.astype(dtype)


def _axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that hold the same entries in both shapes."""
    ends = [[math.prod(shape[: axis + 1]) for axis in range(len(shape))] for shape in (old, new)]
    bounds = sorted({1, *(set(ends[0]) & set(ends[1]))})

    def between(side: int, low: int, high: int) -> list[int]:
        sizes = (old, new)[side]
        return [a for a, end in enumerate(ends[side]) if low < end <= high and sizes[a] != 1]

    return [(between(0, *run), between(1, *run)) for run in itertools.pairwise(bounds)]


def _renumbered(old: list[int], new: list[int], place: int, *indices: jax.Array) -> jax.Array:
    if old == new:
        return indices[place]
    flat = jnp.ravel_multi_index(indices, old, mode="clip")
    return jnp.unravel_index(flat, new)[place]
