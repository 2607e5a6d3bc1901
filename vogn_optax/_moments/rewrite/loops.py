"""Moves tails out of `scan`, so that the loop stacks small factors and not whole gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._moments.examples import Examples
from vogn_optax._moments.rewrite.entrywise import is_move
from vogn_optax._moments.rewrite.graph import (
    Carry,
    Graph,
    Node,
    Scan,
    Value,
    addends,
    emit,
    emit_dot,
    is_zero,
    redefine,
)
from vogn_optax._moments.rewrite.tails import Tails, expands
from vogn_optax._util.devices import accumulate


def hoist_accumulators(graph: Graph) -> None:
    """Replaces each carry that only adds up a weight's gradient by one sum after the loop."""
    for scan in graph.nodes():
        if not isinstance(scan, Scan):
            continue
        hoist_accumulators(scan.body(scan.ys))
        body = scan.body(scan.ys)
        readers = body.consumers()
        candidates = {c: _increments(c, body, readers) for c in scan.carries if c.after.batched}
        increments = {carry: terms for carry, terms in candidates.items() if terms}
        tails = Tails(body, [carry.after for carry in increments])
        hoist_stacked([t for terms in increments.values() for t in terms], tails)
        summer = _StepSummer(scan, tails)
        for carry, terms in increments.items():
            if expands(tails.cut(terms)):
                total = _add([carry.first, *map(summer.total, terms)])
                scan.carries.remove(carry)
                scan.relink()
                redefine(carry.last, total)


def hoist_stacked(values: list[Value], tails: Tails) -> None:
    """Where the tails of `values` read gradients that a scan stacked, extends them into it."""
    for value in tails.cut(values).inputs:
        scan = value.producer
        if not (isinstance(scan, Scan) and value in scan.ys and tails.owns(value)):
            continue
        inner = scan.ys[value]
        inner_tails = body_tails(scan, tails)
        hoist_stacked([inner], inner_tails)
        if expands(inner_tails.cut([inner])):
            steps = _over_steps(scan, inner_tails, inner, add_up=False)
            del scan.ys[value]
            scan.relink()
            redefine(value, steps)
            tails.adopt(steps)
            tails.adopt(value)


def body_tails(scan: Scan, tails: Tails) -> Tails:
    """The tails inside a scan: those of the stacked outputs that only pass on into gradients."""
    return Tails(scan.body(scan.ys), [step for ys, step in scan.ys.items() if tails.owns(ys)])


def _increments(carry: Carry, body: Graph, readers: dict[Value, list[Node]]) -> list[Value]:
    """What a step adds to the carry, if that is all that happens to it; else nothing."""

    def uses(value: Value) -> int:
        return len(readers[value]) + body.outputs.count(value)

    terms = addends(carry.after, lambda node: uses(node.outputs[0]) == 1)
    if carry.before not in terms or uses(carry.before) != 1 or uses(carry.after) != 1:
        return []
    return [term for term in terms if term is not carry.before]


class _StepSummer:
    """Builds, outside a scan, the sum over its steps of a value inside it."""

    def __init__(self, scan: Scan, tails: Tails):
        self._scan, self._tails = scan, tails
        self._totals: dict[Value, Value] = {}

    def total(self, value: Value) -> Value:
        if value not in self._totals:
            self._totals[value] = self._build(value)
        return self._totals[value]

    def _build(self, value: Value) -> Value:
        node = value.producer
        if node is not None and node in self._tails:
            is_sum = node.op in ("add_any", "concatenate")
            if is_sum or (is_move(node) and node.op != "pad"):
                # A linear operation commutes with the sum.
                inputs = [self.total(operand) for operand in node.inputs]
                outputs = [Value(v.shape, v.dtype, v.batched) for v in node.outputs]
                Node(node.op, node.apply, inputs, outputs, node.params)
                self._totals.update(zip(node.outputs, outputs, strict=True))
                return self._totals[value]
            if node.op == "dot_general" and all(map(self._is_worth_stacking, node.inputs)):
                return self._dot(node)
            if node.op == "scatter-add" and is_zero(node.inputs[0]):
                return self._scatter(node)
        return _over_steps(self._scan, self._tails, value, add_up=True)

    def _is_worth_stacking(self, value: Value) -> bool:
        return value.batched and value.op != "patches"

    def _dot(self, node: Node) -> Value:
        """The steps become one more contracted axis."""
        contracting, batch = jax.tree.map(lambda axis: axis + 1, node.params["dimension_numbers"])
        numbers = tuple((0, *axes) for axes in contracting), batch
        lhs, rhs = map(self._scan.stack, node.inputs)
        return emit_dot(lhs, rhs, numbers, node.params["precision"], node.outputs[0].dtype)

    def _scatter(self, node: Node) -> Value:
        """The steps become one more axis of the indices."""
        old, mode, table = node.params["dimension_numbers"], node.params["mode"], node.outputs[0]
        numbers = old._replace(
            update_window_dims=tuple(axis + 1 for axis in old.update_window_dims),
            scatter_indices_batching_dims=tuple(a + 1 for a in old.scatter_indices_batching_dims),
        )
        zero = Value((), table.dtype, False, constant=table.dtype.type(0))
        zeros = emit("broadcast_in_dim", lambda x: jnp.full(table.shape, x), zero)
        params = {"dimension_numbers": numbers, "mode": mode}
        scatter = functools.partial(lax.scatter_add, **params)
        return emit(
            "scatter-add", scatter, zeros, *map(self._scan.stack, node.inputs[1:]), **params
        )


def _over_steps(scan: Scan, tails: Tails, value: Value, *, add_up: bool) -> Value:
    """A node after the scan that runs the tail of `value` for each step, and adds or stacks."""
    tail = tails.cut([value], recompute_shared=True)
    is_fixed = [inner in scan.consts for inner in tail.inputs]
    inputs = [scan.consts.get(inner) or scan.stack(inner) for inner in tail.inputs]
    length = scan.params["length"]

    def apply(examples: Examples, *arrays: Any) -> list[jax.Array]:
        def step(index: jax.Array) -> jax.Array:
            sliced = [x if fixed else x[index] for x, fixed in zip(arrays, is_fixed, strict=True)]
            return jnp.asarray(tail.run(examples, sliced)[0])

        return [accumulate(step, length) if add_up else lax.map(step, jnp.arange(length))]

    output = Value(value.shape if add_up else (length, *value.shape), value.dtype, value.batched)
    Node("steps", apply, inputs, [output])
    return output


def _add(terms: list[Value]) -> Value:
    terms = [term for term in terms if not is_zero(term)]
    return functools.reduce(lambda a, b: emit("add_any", jnp.add, a, b), terms)
