"""Contracts the factors of an outer product with a shared array, in place of the product itself.

Weight normalisation sums a gradient against the weights, and a merged low-rank update multiplies it
by a thin matrix. Neither needs the gradient: Σ (a δᵀ ⊙ W) is aᵀ W δ, and (a δᵀ) Bᵀ is a (B δ)ᵀ.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.rewrite.costs import MAX_RANK
from vogn_optax._curvature.rewrite.graph import Node, Op, Value, emit, emit_sum, free_axes
from vogn_optax._curvature.rewrite.linear import is_linear
from vogn_optax._curvature.rewrite.recognise import TermFinder
from vogn_optax._curvature.rewrite.terms import Product, carried_axes, factor, formed
from vogn_optax._util.trees import widen

# The label of the axis that a product's factors share.
_RANK = -1


class _Contraction(NamedTuple):
    """An einsum. The axes of `source` are labelled by their numbers.

    Attributes:
        shared: The other operand, if there is one, with its labels.
        kept: The labels of the result.
    """

    source: Value
    shared: list[tuple[Value, list[int]]]
    kept: list[int]

    @property
    def summed(self) -> set[int]:
        return {axis for axis, size in enumerate(self.source.shape) if size != 1} - set(self.kept)


class ContractFactors:
    """A rewrite for each sum or product that takes an outer product to something smaller."""

    def __init__(self) -> None:
        self._find = TermFinder()

    def __call__(self, node: Node, outputs: list[Value]) -> list[Value]:
        if node.op not in (lax.reduce_sum_p, lax.dot_general_p) or not is_linear(node):
            return outputs
        contraction = _read(node)
        source, (result,) = contraction.source, outputs
        terms = self._find(source) if 0 < result.size < source.size else None
        products = [term for term in terms or () if isinstance(term, Product)]
        if not terms or len(products) < len(terms):
            return outputs
        is_outer = any(p.left.batched and p.right.batched for p in products)
        if not is_outer or any(p.left.size + p.right.size >= source.size for p in products):
            return outputs
        parts = [
            part
            for product in products
            if (
                part := _as_product(product, contraction, result)
                or _whole(product, contraction, result)
            )
        ]
        return [emit_sum(parts)] if len(parts) == len(products) else outputs


def _read(node: Node) -> _Contraction:
    if node.op is lax.reduce_sum_p:
        (source,) = node.inputs
        kept = [axis for axis in range(len(source.shape)) if axis not in node.params["axes"]]
        return _Contraction(source, [], kept)
    own, other = (0, 1) if node.inputs[0].batched else (1, 0)
    source, shared = node.inputs[own], node.inputs[other]
    summed, batch = node.params["dimension_numbers"]
    free = free_axes(node.inputs, (summed, batch))
    labels = [len(source.shape) + axis for axis in range(len(shared.shape))]
    for axes in (summed, batch):
        for mine, theirs in zip(axes[own], axes[other], strict=True):
            labels[theirs] = mine
    free[other] = [labels[axis] for axis in free[other]]
    return _Contraction(source, [(shared, labels)], [*batch[own], *free[0], *free[1]])


def _as_product(product: Product, contraction: _Contraction, result: Value) -> Value | None:
    """The result as an outer product again, if the contraction meets only one factor."""
    met = contraction.summed.union(*(labels for _, labels in contraction.shared))
    if met & carried_axes(product.right):
        product = product.swapped()
    axes = carried_axes(product.left)
    if product.scale or met & carried_axes(product.right) or not contraction.summed <= axes:
        return None
    left, right = [
        _einsum([_labelled(side), *others], [_RANK, *contraction.kept], product.precision)
        for side, others in ((product.left, contraction.shared), (product.right, []))
    ]
    return formed([Product(left, right, None, product.precision)], result.shape, result.dtype)


def _whole(product: Product, contraction: _Contraction, result: Value) -> Value | None:
    """The result as an array, which costs a matrix product for each of the product's terms."""
    factors = [value for value in product[:3] if value]
    if product.rank > MAX_RANK or not contraction.summed <= set().union(
        *map(carried_axes, factors)
    ):
        return None
    operands = [*map(_labelled, factors), *contraction.shared]
    total = _einsum(operands, contraction.kept, product.precision)
    fill = functools.partial(jnp.broadcast_to, shape=result.shape)
    return emit(Op.CONTRACTION, fill, [total], result.shape, result.dtype)


def _labelled(value: Value) -> tuple[Value, list[int]]:
    return value, [_RANK, *range(len(value.shape) - 1)]


def _einsum(operands: Sequence[tuple[Value, list[int]]], kept: list[int], precision: Any) -> Value:
    """An einsum in which an axis of length 1 stands for an axis that the operand lacks."""
    lengths = [
        {label: size for label, size in zip(labels, value.shape, strict=True) if size != 1}
        for value, labels in operands
    ]
    sizes = {label: size for own in lengths for label, size in own.items()}
    shape = [sizes.get(label, 1) for label in kept]

    def einsum(*arrays: jax.Array) -> jax.Array:
        arguments: list[Any] = []
        for array, own in zip(arrays, lengths, strict=True):
            arguments += [widen(array).squeeze(), [label + 1 for label in own]]
        output = [label + 1 for label in kept if label in sizes]
        with jax.numpy_dtype_promotion("standard"):
            return jnp.einsum(*arguments, output, precision=precision).reshape(shape)

    return factor(einsum, [value for value, _ in operands], shape)
