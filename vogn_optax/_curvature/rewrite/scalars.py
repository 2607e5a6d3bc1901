"""Takes an example's scalar out of the linear operations that follow it.

When a weight is divided by a norm, the norm's cotangent is one number for each example. Everything
after it is linear, a power iteration included. So it can run once on the number 1, and each
example's result is its own number times that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.rewrite.graph import Loop, Node, Step, Value, emit, filled, transform
from vogn_optax._curvature.rewrite.linear import is_linear, is_real, is_zero


class _Multiple(NamedTuple):
    """A batched scalar times a shared array."""

    scalar: Value
    shared: Value


class FactorOutScalars:
    """A rewrite that remembers which values are a multiple of a shared one."""

    def __init__(self) -> None:
        self._multiples: dict[Value, _Multiple] = {}
        self._replacements: set[Value] = set()

    def __call__(self, node: Node, outputs: list[Value]) -> list[Value]:
        found = {value: self._as_multiple(value) for value in node.inputs if value.batched}
        multiples = {value: multiple for value, multiple in found.items() if multiple}
        scalars = {multiple.scalar for multiple in multiples.values()}
        if len(multiples) < len(found) or len(scalars) != 1:
            return outputs
        inputs = [multiples[value].shared if value.batched else value for value in node.inputs]
        if isinstance(node, Loop) and _is_linear_loop(step := node.live_step(outputs)):
            _, results = step.rebuilt(transform(step.body, shared=True), inputs)
            shared = dict(zip(step.outputs, results, strict=True))
        elif is_linear(node):
            shared = dict(zip(outputs, node.with_inputs(inputs, shared=True).outputs, strict=True))
        else:
            return outputs
        # Only products and loops are costly. Before the first of them, values stay as they are.
        is_costly = node.op in (lax.dot_general_p, lax.scan_p)
        replaces = is_costly or any(value in self._replacements for value in node.inputs)
        (scalar,) = scalars
        return [
            self._record(value, _Multiple(scalar, shared[value]), replaces)
            if value.batched and value in shared
            else shared.get(value, value)
            for value in outputs
        ]

    def _as_multiple(self, value: Value) -> _Multiple | None:
        if value not in self._multiples and value.size == 1 and is_real(value):
            scalar = emit(lax.reshape_p, jnp.squeeze, [value], (), value.dtype)
            self._multiples[value] = _Multiple(scalar, filled(value.shape, 1, value.dtype))
        return self._multiples.get(value)

    def _record(self, value: Value, multiple: _Multiple, replaces: bool) -> Value:
        if replaces:
            value = emit(lax.mul_p, _scaled, multiple, value.shape, value.dtype)
            self._replacements.add(value)
        self._multiples[value] = multiple
        return value


def _scaled(scalar: jax.Array, shared: jax.Array) -> jax.Array:
    return scalar.astype(shared.dtype) * shared


def _is_linear_loop(step: Step) -> bool:
    """Whether the loop's batched outputs are a linear function of its batched inputs."""
    body = step.body
    # Pairs of a place that may hold a batched value, and the value that is put there.
    fed = [
        *zip(body.inputs, step.inputs, strict=True),
        *zip(step.lasts, body.outputs, strict=False),
    ]
    return (
        not body.effects
        and all(value.batched or is_zero(value) for place, value in fed if place.batched)
        and all(
            _is_linear_loop(node.live_step(body.readers))
            if isinstance(node, Loop)
            else is_linear(node)
            for node in body.nodes
            if any(value.batched for value in (*node.inputs, *node.outputs))
        )
    )
