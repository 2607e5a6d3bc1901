"""Keeps a backward pass in float16 within that type's range, by a factor on the loss."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.engine import BatchGradient
from vogn_optax._curvature.rewrite.graph import Value
from vogn_optax._util.devices import cast_to_varying, varying_axes, zeros_of_type
from vogn_optax._util.trees import Tree, is_traced

# One example's loss has not been divided by the batch size, so this matches the usual 2¹⁵ on the
# mean loss of 128 examples.
_FIRST_SCALE = 2.0**8
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-12, 2.0**32
_RAISE, _LOWER = 2.0**8, 2.0**-4
# Below this, the largest scaled gradient leaves less than 2¹⁶ of range to the other entries.
_LEAST_PEAK = 2.0**-8
# What a loss may pass through after it has been scaled.
_LINEAR = (lax.convert_element_type_p, lax.reduce_sum_p, lax.div_p, lax.reshape_p, lax.squeeze_p)

# The weighted sums of g, of g², and of (loss, aux).
Sums = tuple[Tree, Tree, Tree]


class _Search(NamedTuple):
    sums: Sums
    scale: jax.Array
    has_overflowed: jax.Array
    goes_on: jax.Array


def first_scale(loss_scale: Any, gradient: BatchGradient, dtype: Any) -> jax.Array | None:
    """The factor to start from, or None if the loss is to stay as it is."""
    if loss_scale is not None:
        return jnp.asarray(loss_scale, dtype) if is_traced(loss_scale) or loss_scale != 1 else None
    if not gradient.has_float16():
        return None
    if _seems_scaled(gradient.loss_value()):
        warnings.warn(
            "The loss computes in float16, and its last factor looks like a loss scale. Take it "
            "out: float16 is scaled for you, and a factor S in the loss makes ĥ S² times too "
            "large, so that the weights hardly move. If the factor belongs to the likelihood, "
            "pass loss_scale=256 to silence this.",
            stacklevel=2,
        )
    return jnp.asarray(_FIRST_SCALE, dtype)


def unscaled_moments(
    attempt: Callable[[jax.Array], Sums], first_scale: jax.Array, device_axes: tuple[Any, ...]
) -> Sums:
    """The sums from `attempt(scale)` without their scale, at the first one that is in range.

    The search has no state, so an overflow costs one more pass and never a step. The devices along
    `device_axes` take the same scales, which a loss with collectives needs.
    """
    attempt = jax.jit(attempt)
    nothing = jax.tree.map(zeros_of_type, attempt.eval_shape(first_scale))
    axes = varying_axes(nothing[2][0]) - set(device_axes)
    # A scale that differs between devices makes the gradients differ, as the loss already does.
    start = cast_to_varying((first_scale, jnp.bool_(False), jnp.bool_(True)), axes)

    def try_scale(search: _Search) -> _Search:
        grad, squares, extras = attempt(search.scale)
        overflows, underflows = _out_of_range(squares, extras[0], device_axes, axes)
        has_overflowed = search.has_overflowed | overflows
        scale = search.scale * jnp.where(overflows, _LOWER, _RAISE).astype(search.scale.dtype)
        goes_on = overflows | (underflows & ~has_overflowed)
        goes_on &= jnp.where(overflows, scale >= _LEAST_SCALE, scale <= _GREATEST_SCALE)
        grad = jax.tree.map(lambda x: x / search.scale.astype(x.dtype), grad)
        squares = jax.tree.map(lambda x: x / search.scale.astype(x.dtype) ** 2, squares)
        return _Search((grad, squares, extras), scale, has_overflowed, goes_on)

    return lax.while_loop(lambda search: search.goes_on, try_scale, _Search(nothing, *start)).sums


def _out_of_range(
    squares: Tree, loss: jax.Array, device_axes: tuple[Any, ...], own_axes: Any
) -> tuple[jax.Array, jax.Array]:
    """Whether the backward pass has overflowed, and whether all its gradients are tiny."""
    peaks = [
        jnp.max(jnp.where(jnp.isfinite(x), x, jnp.inf), initial=0).astype(jnp.float32)
        for x in jax.tree.leaves(squares)
    ]
    found = jnp.stack([jnp.max(jnp.stack([*peaks, jnp.float32(0)])), ~jnp.isfinite(loss) * 1.0])
    # Devices that each hold a part of the weights decide together too.
    if shared := tuple({*device_axes, *(varying_axes(found) - own_axes)}):
        found = lax.pmax(cast_to_varying(found, shared if varying_axes(found) else ()), shared)
    # No scale mends a forward pass.
    peak, is_sound = found[0], found[1] == 0
    return is_sound & jnp.isinf(peak), is_sound & (peak < _LEAST_PEAK**2)


def _seems_scaled(loss: Value) -> bool:
    """Whether the loss ends in a product with a large power of two, or with a traced argument."""
    product = _source(loss).producer
    if product is None or product.op is not lax.mul_p:
        return False
    factors = [_source(value).constant for value in product.inputs if not _source(value).shape]
    return any(
        is_traced(factor) or (factor >= 128 and math.log2(factor).is_integer())
        for factor in factors
        if factor is not None
    )


def _source(value: Value) -> Value:
    while value.producer and value.op in _LINEAR:
        value = value.producer.inputs[0]
    return value
