"""Applies a leaf's basis, one side at a time, to a gradient's factors or to the gradient itself.

Here a gradient is read as a stack of matrices, with the axes (stack, rows, columns).
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.examples import Examples
from vogn_optax._curvature.rewrite.graph import Node, Op, Type, Value
from vogn_optax._curvature.rewrite.terms import (
    Product,
    Rows,
    Term,
    at_rows,
    broadcast,
    carried_axes,
    combined,
    factor,
)
from vogn_optax._distributions.basis import PRECISION, Basis, matmul

STACK, ROWS, COLUMNS = range(3)
AXIS_NAMES = {ROWS: "rows", COLUMNS: "columns"}
# Up to this many times the rank, one product with the whole of Q beats two thin ones.
_DENSE_RANKS = 4


class Side(NamedTuple):
    """The rotation Q = I − A Vᵀ of one axis, where A = V T.

    Attributes:
        thin: A and V, shaped (stack, length, rank).
        matrices: What `rotate` takes: those two, or Q itself for a short axis.
    """

    axis: int
    thin: Sequence[Value]
    matrices: Sequence[Value]


@dataclasses.dataclass(frozen=True, eq=False)
class LeafBasis:
    """A run of `stack` matrices out of a leaf's basis.

    Attributes:
        offset: Where the run starts, at the first step of every enclosing `scan`.
        strides: How far a step of each of those moves it.
    """

    basis: Basis
    dtype: Any
    stack: int
    offset: int = 0
    strides: tuple[int, ...] = ()

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        return self.stack, *self.basis.matrix_shape[1:]

    def part(self, start: int, stop: int, length: int) -> "LeafBasis":
        """The basis of `value[start:stop]`, where `length` is that axis's and divides the stack."""
        each = self.stack // length
        return dataclasses.replace(
            self, stack=each * (stop - start), offset=self.offset + each * start
        )

    def each_step(self, length: int) -> "LeafBasis":
        """The basis of one step's value, inside a `scan` whose length divides the stack."""
        each = self.stack // length
        return dataclasses.replace(self, stack=each, strides=(*self.strides, each))

    @functools.cached_property
    def sides(self) -> list[Side]:
        """The axes that are rotated."""
        return [self._side(axis) for axis in (ROWS, COLUMNS) if self.basis[axis - 1].rank]

    def _side(self, axis: int) -> Side:
        rotation = self.basis[axis - 1]
        _, length, rank = rotation.vectors.shape

        def thin(examples: Examples) -> list[jax.Array]:
            vectors, coupling = (jnp.asarray(x, self.dtype) for x in rotation)
            if self.stack < len(vectors):
                steps = zip(examples.steps, self.strides, strict=True)
                start = self.offset + sum(step * stride for step, stride in steps)
                vectors, coupling = (
                    lax.dynamic_slice_in_dim(x, start, self.stack) for x in (vectors, coupling)
                )
            return [matmul(vectors, coupling), vectors]

        pair = Node(Op.BASIS, thin, [], [Type((self.stack, length, rank), self.dtype, False)] * 2)
        if length > _DENSE_RANKS * rank:
            return Side(axis, pair.outputs, pair.outputs)
        kind = Type((self.stack, length, length), self.dtype, False)
        whole = Node(Op.BASIS, lambda _, *thin: [_whole(*thin)], pair.outputs, [kind])
        return Side(axis, pair.outputs, whole.outputs)


def side_inputs(sides: Sequence[Side]) -> list[Value]:
    """The values whose arrays `rotate_sides` takes."""
    return [value for side in sides for value in side.matrices]


def rotate_sides(
    x: jax.Array, sides: Sequence[Side], arrays: Sequence[jax.Array], *, inverse: bool = False
) -> jax.Array:
    """`x`, shaped (any, stack, rows, columns), rotated on each of `sides`."""
    supply = iter(arrays)
    for side in sides:
        x = _rotate(x, [next(supply) for _ in side.matrices], side.axis, inverse)
    return x


def rotated_terms(terms: Sequence[Term], side: Side) -> list[Term] | None:
    """The terms with one side rotated.

    That fails if a term has the axis in several factors, or picks whole matrices out of the stack.
    """
    rotated: list[Term] = []
    for term in terms:
        if isinstance(term, Rows) and term.axes == (STACK,):
            return None
        if isinstance(term, Rows):
            rotated += _rotated_rows(term, side)
        elif product := _rotated_product(term, side):
            rotated.append(product)
        else:
            return None
    return rotated


def rotated_size(term: Term, side: Side) -> int:
    """How many entries for each example `rotated_terms` passes through the rotation."""
    stack, length, _ = side.thin[0].shape
    if isinstance(term, Rows):
        return term.updates.shape[0] * stack * length
    return term.rank * stack * length * (term.scale is None)


def _rotated_product(product: Product, side: Side) -> Product | None:
    factors = {name: v for name in ("left", "right", "scale") if (v := getattr(product, name))}
    carriers = [name for name, v in factors.items() if side.axis in carried_axes(v)]
    if len(carriers) > 1:
        return None
    # A term that is constant along the axis is so no longer. The smaller factor takes the axis.
    (name,) = carriers or ["left" if product.left.size < product.right.size else "right"]
    return product._replace(**{name: _rotated_factor(factors[name], side)})


def _rotated_factor(value: Value, side: Side) -> Value:
    shape = list(value.shape)
    shape[1 + STACK], shape[1 + side.axis] = side.thin[0].shape[:2]

    def rotate(x: jax.Array, *matrices: jax.Array) -> jax.Array:
        return _rotate(x, matrices, side.axis, False)

    return factor(rotate, [broadcast(value, shape), *side.matrices], shape)


def _rotated_rows(rows: Rows, side: Side) -> list[Term]:
    """Rotating the indexed axis keeps the rows, and adds a term of the basis's rank."""
    stack, length, rank = side.thin[0].shape
    if which := rows.indices[STACK]:
        rows = _spread_over_stack(rows, which, stack)
    index = rows.indices[side.axis]
    if index is None:
        return [rows._replace(updates=_rotated_factor(rows.updates, side))]
    shape = [rank, stack, 1, 1]
    shape[1 + side.axis] = length

    def as_factor(thin: jax.Array) -> jax.Array:
        return jnp.moveaxis(thin, 2, 0).reshape(shape)

    def coefficients(updates: jax.Array, index: jax.Array, thin: jax.Array) -> jax.Array:
        picked = at_rows(thin[None], [1], [index]).reshape(len(index), stack, rank)
        return -jnp.einsum(
            "tsr,tsij->rsij", picked, updates.astype(thin.dtype), precision=PRECISION
        )

    directions = factor(as_factor, side.thin[1:], shape)
    inputs = [rows.updates, index, side.thin[0]]
    amounts = factor(coefficients, inputs, (rank, *rows.updates.shape[1:]))
    return [rows, Product(directions, amounts, precision=PRECISION)]


def _spread_over_stack(rows: Rows, which: Value, stack: int) -> Rows:
    """The same rows, spanning the stack, with zeros in every matrix but their own."""
    shape = (rows.updates.shape[0], stack, 1, 1)
    one_hot = factor(lambda i: jax.nn.one_hot(i, stack).reshape(shape), [which], shape)
    return Rows((None, *rows.indices[1:]), combined(jnp.multiply, rows.updates, one_hot))


@jax.jit
def _whole(scaled: jax.Array, vectors: jax.Array) -> jax.Array:
    identity = jnp.eye(vectors.shape[1], dtype=vectors.dtype)[None]
    return identity - _times(scaled[None], vectors, COLUMNS, 2)[0]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _rotate(x: jax.Array, matrices: Sequence[jax.Array], axis: int, inverse: bool) -> jax.Array:
    """Qᵀ, or with `inverse` Q, applied along one axis of each matrix in `x`."""
    x = x.astype(matrices[0].dtype)
    if len(matrices) == 1:
        return _times(x, matrices[0], axis, 2 if inverse else 1)
    first, second = matrices[::-1] if inverse else matrices
    return x - _times(_times(x, first, axis, 1), second, axis, 2)


def _times(x: jax.Array, matrix: jax.Array, axis: int, matrix_axis: int) -> jax.Array:
    """Contracts one axis of the matrices in `x` with one of `matrix`, whose other takes its place.

    The operands are arranged so that XLA needs no transposed copy of `x`.
    """
    count, stack, rows, columns = x.shape
    if axis == ROWS and columns == 1:
        return _times(x.reshape(count, stack, 1, rows), matrix, COLUMNS, matrix_axis).mT
    if axis == COLUMNS and stack == 1:
        numbers: Any = ((1,), (matrix_axis - 1,)), ((), ())
        product = lax.dot_general(x.reshape(-1, columns), matrix[0], numbers, PRECISION)
        return product.reshape(count, stack, rows, -1)
    if axis == COLUMNS:
        numbers = ((3,), (matrix_axis,)), ((1,), (0,))
        return lax.dot_general(x, matrix, numbers, PRECISION).swapaxes(0, 1)
    matrix = matrix.mT if matrix_axis == 1 else matrix
    return matmul(jnp.broadcast_to(matrix, (count, *matrix.shape)), x)
