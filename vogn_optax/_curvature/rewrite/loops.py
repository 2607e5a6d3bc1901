"""Moves tails out of `scan`, so that the loop stacks small factors and not whole gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.examples import Examples
from vogn_optax._curvature.rewrite.costs import PASS, batched_bytes, expands, multiply_adds
from vogn_optax._curvature.rewrite.graph import (
    Graph,
    Loop,
    Node,
    Op,
    Type,
    Value,
    emit,
    emit_dot,
    emit_sum,
    filled,
    transform,
)
from vogn_optax._curvature.rewrite.linear import addends, is_linear, is_zero
from vogn_optax._curvature.rewrite.tails import Tails
from vogn_optax._util.devices import accumulate

# From this size on, a carried gradient is updated one example at a time.
_IN_PLACE_BYTES = 2**17


def hoist_accumulators(loop: Node, outputs: list[Value]) -> list[Value]:
    """A rewrite: a carry that only adds up a weight's gradient becomes one sum after the loop."""
    if not isinstance(loop, Loop):
        return outputs
    step = loop.live_step(outputs)
    body, firsts, befores = step.body, loop.inputs[loop.carried], step.body.inputs[loop.carried]
    increments = {
        index: terms
        for index, (before, after) in enumerate(zip(befores, body.outputs, strict=False))
        if after.batched and (terms := _increments(before, after, body))
    }
    tails = Tails(body, [body.outputs[index] for index in increments])
    hoisted: dict[int, Sequence[Value]] = {}
    afters = list(body.outputs)
    for index, terms in increments.items():
        tail = extend_into_loops(tails.cut(terms), tails)
        if expands(tail) and not _is_better_carried(tail, loop.length):
            hoisted[index] = tail.outputs
        elif expands(tail) and afters[index].nbytes >= _IN_PLACE_BYTES and not body.effects:
            afters[index] = _added_in_place(befores[index], tail)
    replaced: dict[Value, Value] = {}
    if afters != body.outputs:
        loop, results = step.rebuilt(Graph(body.inputs, afters), step.inputs)
        replaced = dict(zip(step.outputs, results, strict=True))
    summer = _StepSummer(loop, tails)
    for index, parts in hoisted.items():
        start = [] if is_zero(firsts[index]) else [firsts[index]]
        replaced[outputs[index]] = emit_sum([*start, *map(summer.total, parts)])
    return [replaced.get(value, value) for value in outputs]


def extend_into_loops(tail: Graph, tails: Tails) -> Graph:
    """The tail, together with those of any gradients that it reads from a loop that stacks them."""

    def extended(value: Value) -> Value:
        loop = value.producer
        if not (isinstance(loop, Loop) and value.step and tails.owns(value)):
            return value
        inner_tails = tails.inside(loop)
        inner = extend_into_loops(inner_tails.cut([value.step]), inner_tails)
        if not expands(inner):
            return value
        return _over_steps(loop, inner_tails, inner.outputs[0], add_up=False)

    inputs = [extended(value) for value in tail.inputs]
    if inputs == tail.inputs:
        return tail
    return tails.cut(transform(tail, inputs=inputs).outputs)


def _increments(before: Value, after: Value, body: Graph) -> list[Value]:
    """What a step adds to the carry, if that is all that happens to it; else nothing."""

    def uses(value: Value) -> int:
        return len(body.readers.get(value, ())) + body.outputs.count(value)

    terms = addends(after, lambda node: uses(node.outputs[0]) == 1)
    if before not in terms or uses(before) != 1 or uses(after) != 1:
        return []
    return [term for term in terms if term is not before]


def _is_better_carried(tail: Graph, length: int) -> bool:
    """Whether to carry every example's gradient, rather than stack the tail's inputs.

    Carrying costs a pass over the gradients at each step. That is affordable where a step has
    enough positions to hide it, and then it wins if the stacks would be larger. Under `remat` they
    would undo the saving.
    """
    result = tail.outputs[0]
    is_affordable = 2 * multiply_adds(tail) >= PASS * result.size * len(tail.outputs)
    is_smaller = 2 * result.nbytes < length * batched_bytes(tail.inputs)
    return is_affordable and is_smaller


def _added_in_place(total: Value, tail: Graph) -> Value:
    """`total` plus the tail's outputs. A CPU would otherwise hold those for the whole batch."""

    def apply(examples: Examples, total: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        def add(examples: Examples, total: jax.Array, arrays: Any) -> jax.Array:
            return functools.reduce(jnp.add, tail.run(examples, arrays), total)

        def on(platform: Examples) -> jax.Array:
            if not platform.is_cpu or platform.may_be_partitioned:
                return add(platform, total, arrays)
            pairs = zip(arrays, tail.inputs, strict=True)
            stacked = [platform.stack(x) if value.batched else None for x, value in pairs]

            def one(index: jax.Array, totals: jax.Array) -> jax.Array:
                own = [
                    x if rows is None else rows[index]
                    for x, rows in zip(arrays, stacked, strict=True)
                ]
                row = add(platform, totals[index], own)
                return lax.dynamic_update_index_in_dim(totals, row, index, 0)

            totals = lax.fori_loop(0, len(platform.shares), one, platform.stack(total))
            return platform.unstack(totals)

        return [examples.on_each_platform(on)]

    kind = Type(total.shape, total.dtype, True)
    return Node(Op.ADD_IN_PLACE, apply, [total, *tail.inputs], [kind], pinned=True).outputs[0]


class _StepSummer:
    """Builds, outside a loop, the sum over its steps of a value inside it."""

    def __init__(self, loop: Loop, tails: Tails):
        self._loop, self._tails = loop, tails
        self._totals: dict[Value, Value] = {}
        # The body's shared values that are the same at every step, each made again outside.
        self._fixed = {inner: outer for inner, outer in loop.consts.items() if not inner.batched}
        for node in tails.graph.nodes:
            if not node.pinned and all(map(self._outside, node.inputs)):
                copy = node.with_inputs([self._fixed.get(v, v) for v in node.inputs])
                self._fixed.update(zip(node.outputs, copy.outputs, strict=True))

    def total(self, value: Value) -> Value:
        if value not in self._totals:
            self._totals[value] = self._build(value)
        return self._totals[value]

    def _outside(self, value: Value) -> Value | None:
        return self._fixed.get(value) if value.constant is None else value

    def _build(self, value: Value) -> Value:
        node = value.producer
        if node is not None and node in self._tails:
            if is_linear(node) and all(v.batched or self._outside(v) for v in node.inputs):
                # A linear operation that is the same at every step commutes with the sum.
                copy = node.with_inputs([self._outside(v) or self.total(v) for v in node.inputs])
                self._totals.update(zip(node.outputs, copy.outputs, strict=True))
                return self._totals[value]
            are_factors = all(
                v.producer not in self._tails or v.size < value.size for v in node.inputs
            )
            if node.op is lax.dot_general_p and are_factors:
                return self._dot(node)
            is_placement = node.op in (lax.scatter_add_p, lax.dynamic_update_slice_p)
            if is_placement and is_zero(node.inputs[0]):
                return self._scatter(node)
        return _over_steps(self._loop, self._tails, value, add_up=True)

    def _dot(self, node: Node) -> Value:
        """The steps become one more contracted axis."""
        contracting, batch = jax.tree.map(lambda axis: axis + 1, node.params["dimension_numbers"])
        numbers = tuple((0, *axes) for axes in contracting), batch
        lhs, rhs = map(self._loop.stack, node.inputs)
        return emit_dot(lhs, rhs, numbers, node.params["precision"], node.outputs[0].dtype)

    def _scatter(self, node: Node) -> Value:
        """The steps become one more axis of the indices."""
        table = node.outputs[0]
        if node.op is lax.scatter_add_p:
            _, indices, update = node.inputs
            numbers, mode = node.params["dimension_numbers"], node.params["mode"]
        else:
            _, update, *starts = node.inputs
            axes, mode = tuple(range(len(starts))), lax.GatherScatterMode.CLIP
            indices = emit(Op.FACTOR, lambda *i: jnp.stack(i), starts, [len(axes)], jnp.int32)
            numbers = lax.ScatterDimensionNumbers(axes, (), axes)
        numbers = numbers._replace(
            update_window_dims=tuple(axis + 1 for axis in numbers.update_window_dims),
            scatter_indices_batching_dims=tuple(
                axis + 1 for axis in numbers.scatter_indices_batching_dims
            ),
        )
        if expands(self._tails.cut([update])):
            updates = _over_steps(self._loop, self._tails, update, add_up=False)
        else:
            updates = self._loop.stack(update)
        params = {"dimension_numbers": numbers, "mode": mode}
        inputs = [filled(table.shape, 0, table.dtype), self._loop.stack(indices), updates]
        scatter = functools.partial(lax.scatter_add, **params)
        return emit(lax.scatter_add_p, scatter, inputs, table.shape, table.dtype, **params)


def _over_steps(loop: Loop, tails: Tails, value: Value, *, add_up: bool) -> Value:
    """A node after the loop that runs the tail of `value` for each step, and adds or stacks."""
    tail = tails.cut([value], recompute_shared=True)
    is_fixed = [inner in loop.consts for inner in tail.inputs]
    inputs = [loop.consts.get(inner) or loop.stack(inner) for inner in tail.inputs]
    length = loop.length

    def apply(examples: Examples, *arrays: Any) -> list[jax.Array]:
        def step(index: jax.Array) -> jax.Array:
            sliced = [
                x if fixed else jnp.asarray(x)[index]
                for x, fixed in zip(arrays, is_fixed, strict=True)
            ]
            return jnp.asarray(tail.run(examples, sliced)[0])

        return [accumulate(step, length) if add_up else lax.map(step, jnp.arange(length))]

    kind = Type(value.shape if add_up else (length, *value.shape), value.dtype, value.batched)
    return Node(Op.STEPS, apply, inputs, [kind], {"tail": tail, "length": length}).outputs[0]
