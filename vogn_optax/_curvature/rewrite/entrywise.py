"""Operations that commute with squaring: each output entry is a shared multiple of one input entry.

The moments of such an operation's result follow from the moments of its input, so it runs twice
for the batch instead of once for each example.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.rewrite.graph import Node, Op, Type, Value, emit, filled
from vogn_optax._curvature.rewrite.linear import MOVES, is_linear, is_real, is_zero

_CASTS = frozenset({lax.convert_element_type_p, lax.copy_p})
_RESHAPES = frozenset({lax.broadcast_in_dim_p, lax.reduce_sum_p, lax.reshape_p, lax.squeeze_p})


class MomentMap(NamedTuple):
    """What an operation does to the moments of its batched operand, `source`.

    Attributes:
        apply: (examples, power, that moment of the source, *shared) -> the result's moment.
        is_uniform: Whether it treats all entries alike and keeps their order, and so commutes with
            a rotation as well.
    """

    source: Value
    shared: Sequence[Value]
    apply: Callable[..., jax.Array]
    is_uniform: bool = False


def moment_map(node: Node, value: Value) -> MomentMap | None:
    """How the moments of the node's output `value` follow from those of one operand, if they do."""
    batched = [operand for operand in node.inputs if operand.batched]
    if len(batched) != 1 or not is_linear(node):
        return None
    source, shared = batched[0], [operand for operand in node.inputs if not operand.batched]

    def scale(_: Any, power: int, moment: jax.Array, factor: jax.Array) -> jax.Array:
        factor = jnp.asarray(factor, moment.dtype) ** (-power if node.op is lax.div_p else power)
        return jnp.broadcast_to(moment * factor, value.shape)

    def move(examples: Any, power: int, moment: jax.Array, *others: jax.Array) -> jax.Array:
        operands = [
            jnp.asarray(x, moment.dtype) if is_real(operand) else x
            for operand, x in zip(shared, others, strict=True)
        ]
        operands.insert(list(node.inputs).index(source), moment)
        return node.apply(examples, *operands)[node.outputs.index(value)]

    if node.op in (lax.mul_p, lax.div_p):
        return MomentMap(source, shared, scale, shared[0].size == 1 and source.size == value.size)
    if node.op is lax.neg_p:
        return MomentMap(source, [], lambda _, power, x: -x if power == 1 else x, True)
    if keeps_order(node):
        return MomentMap(source, [], lambda _, power, x: x.reshape(value.shape), True)
    # The other operands of these are zeros or indices, since the node is linear.
    is_placement = node.op in (lax.pad_p, lax.select_n_p, lax.dynamic_update_slice_p)
    if node.op in MOVES or is_placement or (node.op is lax.scatter_p and source is node.inputs[0]):
        return MomentMap(source, shared, move)
    return None


def keeps_order(node: Node) -> bool:
    """Whether the node only reshapes or casts its real operand."""
    if node.op not in _CASTS | _RESHAPES or node.params.get("dimensions") is not None:
        return node.op is lax.squeeze_p
    return is_real(node.inputs[0]) and node.inputs[0].size == node.outputs[0].size


def masks(node: Node) -> list[tuple[Value, Value]]:
    """A select, or an update with zeros, as a sum of sources that are kept where a mask is not 0.

    Any other update gives an empty list.
    """
    if node.op is lax.select_n_p:
        which, *cases = node.inputs

        def mask(number: int) -> Value:
            def is_chosen(x: jax.Array) -> jax.Array:
                return x.astype(jnp.int32) == number

            return _entrywise(is_chosen, which, key=("chosen", number))

        return [(case, mask(number)) for number, case in enumerate(cases) if not is_zero(case)]
    source, *others = node.inputs
    if not is_linear(node) or any(value.batched for value in others):
        return []
    inputs = [filled(source.shape, 1, source.dtype), *others]
    kind = Type(source.shape, source.dtype, False)
    return [(source, dataclasses.replace(node, inputs=inputs, types=[kind]).outputs[0])]


def _entrywise(fn: Callable[[jax.Array], jax.Array], value: Value, key: Any) -> Value:
    """`fn` of each entry. A broadcast stays outermost, where the rules can see it."""
    node = value.producer
    if node and node.op is lax.broadcast_in_dim_p:
        dims = node.params["broadcast_dimensions"]
        repeat = functools.partial(
            lax.broadcast_in_dim, shape=value.shape, broadcast_dimensions=dims
        )
        inner = _entrywise(fn, node.inputs[0], key)
        return emit(node.op, repeat, [inner], value.shape, bool, broadcast_dimensions=dims)
    return emit(Op.FACTOR, fn, [value], value.shape, bool, key=key)


def block_of(term: Value) -> list[tuple[int, int]] | None:
    """Where on each axis the term may be nonzero, if it is an array padded with zeros."""
    node = term.producer
    if node is None or node.op is not lax.pad_p or not is_linear(node) or node.inputs[1].batched:
        return None
    padding = zip(node.params["padding_config"], term.shape, strict=True)
    return [(low, size - high) for (low, high, _), size in padding]


def are_disjoint(terms: list[Value]) -> bool:
    """Whether the terms are zero-padded blocks that do not overlap, as slices of a leaf give."""
    blocks = [block for term in terms if (block := block_of(term))]
    return len(blocks) == len(terms) and all(
        any(a[1] <= b[0] or b[1] <= a[0] for a, b in zip(first, second, strict=True))
        for index, first in enumerate(blocks)
        for second in blocks[:index]
    )
