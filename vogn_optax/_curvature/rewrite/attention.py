"""cuDNN's attention over a batch of examples, which become rows of one call.

JAX's own rule for `vmap` sums the gradient of a shared bias over the examples, and refuses a mask
that the heads share, or keys and lengths that the examples share.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# The names of the primitives. Their operands begin with query, key, value and bias.
FORWARD, BACKWARD = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"
_BIAS = 3


def with_examples_as_rows(
    kernel: Callable[..., Sequence[jax.Array]], *, is_backward: bool
) -> Callable[..., list[jax.Array]]:
    """`kernel`, with a rule for `vmap` that joins the mapped axis to each operand's first."""

    @jax.custom_batching.custom_vmap
    def attend(*operands: jax.Array) -> list[jax.Array]:
        return list(kernel(*operands))

    @attend.def_vmap
    def _(size: int, mapped: list[bool], *operands: jax.Array) -> tuple[list[Any], list[bool]]:
        shapes = [x.shape[is_mapped:] for x, is_mapped in zip(operands, mapped, strict=True)]
        rows, has_one_bias = shapes[0][0], shapes[_BIAS][0] == 1

        def joined(index: int, x: jax.Array) -> jax.Array:
            if not x.size:  # It stands for an operand that is not used.
                return x[0] if mapped[index] else x
            if index == _BIAS and has_one_bias and not (mapped[index] or is_backward):
                return x
            x = x if mapped[index] else x[None]
            return lax.collapse(jnp.broadcast_to(x, (size, rows, *x.shape[2:])), 0, 2)

        results = attend(*(joined(index, x) for index, x in enumerate(operands)))
        results = [x.reshape(size, rows, *x.shape[1:]) for x in results]
        if is_backward and has_one_bias and len(results) > _BIAS:
            results[_BIAS] = results[_BIAS].sum(1, keepdims=True)
        return results, [True] * len(results)

    return attend
