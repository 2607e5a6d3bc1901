"""The rule for outer products: Σᵢ (aᵢ ⊗ δᵢ)² = (a²)ᵀ(δ²), one more matrix product.

A sum of a few outer products, as from a reused weight, takes one product for each pair of them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._distributions.basis import Basis
from vogn_optax._moments.examples import Examples
from vogn_optax._moments.rewrite.batch_loop import MANY_ROWS, chunk_size, sum_over_chunks
from vogn_optax._moments.rewrite.graph import Value, emit, is_zero
from vogn_optax._moments.rewrite.reduction import LeafPlan, Reduction, Target
from vogn_optax._moments.rewrite.tails import Tails
from vogn_optax._util.trees import wide_dtype

# The pairs cost (rank + 1) / 2 gradients; forming each example's gradient costs several passes
# over memory of the leaf's size. On CPU the two meet at about this rank.
_MAX_RANK = 8


class _Product(NamedTuple):
    """Σᵣ left[r] · right[r]. After the rank axis, each factor has the value's size or 1."""

    left: Value
    right: Value
    precision: Any = None

    def map(self, fn: Callable[..., jax.Array], *extra: Value) -> "_Product":
        left, right = (emit("factor", fn, factor, *extra) for factor in self[:2])
        return _Product(left, right, self.precision)


def outer_rule(
    value: Value, terms: list[Value], tails: Tails, target: Target, basis: Basis | None = None
) -> Reduction | None:
    """The moments of `value`, if its terms are a few outer products over the same axes."""
    products = _all_products(terms, tails)
    if not products:
        return None
    pattern = products[0].left.shape[1:], products[0].right.shape[1:]
    factors: list[Value] = []
    for left, right, _ in products:
        pair = [left, right] if left.shape[1:] == pattern[0] else [right, left]
        if (pair[0].shape[1:], pair[1].shape[1:]) != pattern:
            return None
        factors += pair
    rank = sum(product.left.shape[0] for product in products)
    pairs = rank * (rank + 1) // 2
    factor_size = sum(map(math.prod, pattern))
    if not 0 < rank <= _MAX_RANK or pairs * factor_size >= 2 * value.size:
        return None
    if basis:
        stack, rows, columns = basis.matrix_shape
        if stack > 1 or value.shape != (rows, columns) or set(pattern) != {(rows, 1), (1, columns)}:
            return None

    def rotate(factor: jax.Array) -> jax.Array:
        if basis is None:
            return factor
        rotation = basis.columns if factor.shape[2] == 1 else basis.rows
        vectors = factor.reshape(1, -1, rotation.vectors.shape[1])
        return rotation.inverse().times(vectors.mT).mT.reshape(factor.shape)

    # A chunk as large as the leaf keeps the products efficient, and the squares' memory bounded.
    example_size = pairs * factor_size
    size = chunk_size(4 * example_size, target, at_least=max(MANY_ROWS, value.size // example_size))

    def moments(shares: jax.Array, left: jax.Array, right: jax.Array) -> list[jax.Array]:
        shares = lax.expand_dims(shares.astype(right.dtype), range(1, right.ndim))
        precision = products[0].precision
        first = _contract(left, shares * right, precision)
        left, right = rotate(left), rotate(right)
        second = _contract(_pair_products(left, 1), shares * _pair_products(right, 2), precision)
        return [first, second]

    def apply(examples: Examples, *arrays: jax.Array) -> list[jax.Array]:
        dtype = wide_dtype(*arrays)
        sides = [
            jnp.concatenate([factor.astype(dtype) for factor in side], axis=1)
            for side in examples.stack((arrays[::2], arrays[1::2]))
        ]
        first, second = sum_over_chunks(moments, examples.shares, sides, (0, 0), size, target)
        # Cross terms cancel, and rounding must not take their sum below zero.
        second = jnp.maximum(second, 0) if rank > 1 else second
        return [jnp.broadcast_to(moment, value.shape) for moment in (first, second)]

    reason = "one outer product" if rank == 1 else f"a sum of {rank} outer products"
    memory = 4 * size * example_size
    plan = LeafPlan("outer product", f"each example's gradient is {reason}", memory)
    return Reduction.of(value, apply, factors, plan)


def _pair_products(factor: jax.Array, cross_weight: int) -> jax.Array:
    """The products of all pairs along the rank axis, those of distinct members weighted."""
    rank = factor.shape[1]
    crossed = [cross_weight * factor[:, gap:] * factor[:, :-gap] for gap in range(1, rank)]
    return jnp.concatenate([factor * factor, *crossed], axis=1)


def _contract(left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    """The sum of left · right over the first two axes, as a matrix product."""
    operands: list[Any] = []
    for factor in (left, right):
        axes = [axis for axis in range(2, factor.ndim) if factor.shape[axis] != 1]
        operands += [factor.reshape(-1, *(factor.shape[axis] for axis in axes)), [0, *axes]]
    kept = sorted({*operands[1][1:], *operands[3][1:]})
    product = jnp.einsum(*operands, kept, precision=precision)
    return product.reshape(np.broadcast_shapes(left.shape[2:], right.shape[2:]))


def _all_products(terms: list[Value], tails: Tails) -> list[_Product] | None:
    products = []
    for term in terms:
        found = [] if is_zero(term) else _products(term, tails)
        if found is None:
            return None
        products += found
    return products


def _products(value: Value, tails: Tails) -> list[_Product] | None:
    """`value` as a sum of products, or None."""
    node = value.producer
    if node is None or node not in tails:
        return None
    if not all(jnp.issubdtype(v.dtype, jnp.floating) for v in node.inputs[node.op == "select_n" :]):
        return None
    if node.op == "dot_general":
        return _dot_product(node.inputs, node.params)
    if node.op == "mul" and all(operand.batched for operand in node.inputs):
        return [_Product(*(_unbroadcast(operand, len(value.shape)) for operand in node.inputs))]
    if node.op == "mul" and (scales := [v for v in node.inputs if not (v.batched or v.shape)]):
        inner = _all_products([v for v in node.inputs if v.batched], tails)
        return inner and [
            p._replace(left=emit("factor", jnp.multiply, p.left, *scales)) for p in inner
        ]
    if node.op == "add_any":
        return _all_products(node.inputs, tails)
    if node.op == "select_n" and not node.inputs[0].shape:
        return _gated(node.inputs[0], node.inputs[1:], tails)
    if node.op in ("convert_element_type", "copy"):
        return _products(node.inputs[0], tails)
    if node.op == "transpose" and (inner := _products(node.inputs[0], tails)) is not None:
        order = (0, *(axis + 1 for axis in node.params["permutation"]))
        return [product.map(lambda x: x.transpose(order)) for product in inner]
    return None


def _dot_product(operands: list[Value], params: dict[str, Any]) -> list[_Product] | None:
    contracting, batch = params["dimension_numbers"]
    rank = math.prod(operands[0].shape[axis] for axis in contracting[0])
    if rank > _MAX_RANK:
        return None
    free = [
        [axis for axis in range(len(operand.shape)) if axis not in (*summed, *kept)]
        for operand, summed, kept in zip(operands, contracting, batch, strict=True)
    ]

    def factor(side: int) -> Value:
        sizes = operands[side].shape
        shape = [rank, *(sizes[axis] for axis in batch[side])]
        shape += [sizes[axis] if other == side else 1 for other in (0, 1) for axis in free[other]]
        order = (*contracting[side], *batch[side], *free[side])
        return emit("factor", lambda x: jnp.transpose(x, order).reshape(shape), operands[side])

    return [_Product(factor(0), factor(1), params["precision"])]


def _unbroadcast(value: Value, ndim: int) -> Value:
    """`value` as a factor, with size 1 along the axes where it only repeats."""
    shape = list(value.shape) or [1] * ndim
    if value.producer and value.op == "broadcast_in_dim":
        kept = value.producer.params["broadcast_dimensions"]
        value = value.producer.inputs[0]
        sizes = dict(zip(kept, value.shape, strict=True))
        shape = [sizes.get(axis, 1) for axis in range(ndim)]
    return emit("factor", lambda x: jnp.reshape(x, (1, *shape)), value)


def _gated(index: Value, cases: list[Value], tails: Tails) -> list[_Product] | None:
    """The products of every branch of a `cond`, each zero unless its branch is taken."""
    products = []
    for number, case in enumerate(cases):
        inner = _all_products([case], tails)
        if inner is None:
            return None

        def gate(x: jax.Array, chosen: jax.Array, number: int = number) -> jax.Array:
            return jnp.where(jnp.asarray(chosen, jnp.int32) == number, x, 0)

        products += [product.map(gate, index) for product in inner]
    return products
