"""Which operations are linear in the values that differ between examples."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.rewrite.graph import Node, Value

# Each output entry of these is one entry of the first operand.
MOVES = frozenset(
    {
        lax.broadcast_in_dim_p,
        lax.convert_element_type_p,
        lax.copy_p,
        lax.dynamic_slice_p,
        lax.reshape_p,
        lax.rev_p,
        lax.slice_p,
        lax.split_p,
        lax.squeeze_p,
        lax.transpose_p,
        lax.unstack_p,
    }
)
# The operands in which an operation is linear, all of them taken together.
_LINEAR_OPERANDS: dict[Hashable, slice] = {
    **dict.fromkeys([*MOVES, lax.neg_p, lax.reduce_sum_p, lax.div_p], slice(1)),
    **dict.fromkeys([lax.add_p, lax.sub_p, lax.concatenate_p, lax.stack_p, lax.pad_p], slice(None)),
    **dict.fromkeys([lax.scatter_p, lax.scatter_add_p], slice(0, 3, 2)),
    lax.dynamic_update_slice_p: slice(2),
    lax.select_n_p: slice(1, None),
}
# These are linear in either operand alone.
_BILINEAR = frozenset({lax.mul_p, lax.dot_general_p, lax.conv_general_dilated_p})
# A sum that reuses its partial sums can have exponentially many terms.
_MOST_ADDENDS = 4096


def is_linear(node: Node) -> bool:
    """Whether the node's outputs are a linear function of its batched operands."""
    batched = [value for value in node.inputs if value.batched]
    if not batched or not all(map(is_real, (*batched, *node.outputs))):
        return False
    if node.op in _BILINEAR:
        return len(batched) == 1
    operands = node.inputs[_LINEAR_OPERANDS.get(node.op, slice(0))]
    is_complete = sum(value.batched for value in operands) == len(batched)
    return is_complete and all(value.batched or is_zero(value) for value in operands)


def is_real(value: Value) -> bool:
    """Whether `value` holds real floating-point numbers."""
    return value.dtype is not None and jnp.issubdtype(value.dtype, jnp.floating)


def is_zero(value: Value) -> bool:
    """Whether `value` is known to be all zeros."""
    while value.producer and value.op in MOVES:
        value = value.producer.inputs[0]
    is_scalar = value.constant is not None and not value.shape
    return is_scalar and not isinstance(value.constant, jax.Array) and bool(value.constant == 0)


def addends(value: Value, may_open: Callable[[Node], bool]) -> list[Value]:
    """The terms of `value` as a sum, looking through the additions that `may_open` allows."""
    terms: list[Value] = []
    pending = [value]
    while pending:
        term = pending.pop()
        node = term.producer
        if (
            node is not None
            and node.op is lax.add_p
            and all(part.shape == term.shape for part in node.inputs)
            and len(terms) < _MOST_ADDENDS
            and may_open(node)
        ):
            pending.extend(reversed(node.inputs))
        elif not is_zero(term):
            terms.append(term)
    return terms
