"""Chooses a rule for each gradient, and builds the graph of its moments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Basis
from vogn_optax._moments.examples import Examples
from vogn_optax._moments.rewrite import entrywise, loops
from vogn_optax._moments.rewrite.chunks import reduce_in_chunks
from vogn_optax._moments.rewrite.graph import Graph, Node, Scan, Value, addends, emit
from vogn_optax._moments.rewrite.outer import outer_rule
from vogn_optax._moments.rewrite.reduction import LeafPlan, Reduction, Target
from vogn_optax._moments.rewrite.scatter import scatter_rule
from vogn_optax._moments.rewrite.tails import Tails
from vogn_optax._util.trees import widen

# Each takes (value, its terms as a sum, tails, target) and returns a Reduction, or None to pass.
RULES = (outer_rule, scatter_rule)


def plan_moments(
    graph: Graph, bases: list[Basis | None], target: Target
) -> tuple[Graph, list[LeafPlan]]:
    """Replaces the graph's first `count` outputs by their first moments, then their second."""
    count = len(bases)
    loops.hoist_accumulators(graph)
    gradients = graph.outputs[:count]
    planner = _Planner(Tails(graph, gradients), target)
    reductions = [
        planner.reduce_rotated(gradient, basis) if basis else planner.reduce(gradient)
        for gradient, basis in zip(gradients, bases, strict=True)
    ]
    planner.finish()
    outputs = [r.first for r in reductions] + [r.second for r in reductions]
    plans = [_summary(reduction.plans()) for reduction in reductions]
    return Graph(graph.inputs, outputs + graph.outputs[count:], graph.effects), plans


class _Planner:
    """Plans the reductions of one graph; the body of a scan has a planner of its own."""

    def __init__(self, tails: Tails, target: Target):
        self._tails, self._target = tails, target
        self._done: dict[Value, Reduction] = {}
        self._for_chunks: dict[Value, Reduction] = {}
        self._bodies: dict[Scan, _Planner] = {}

    def reduce(self, value: Value) -> Reduction:
        if value not in self._done:
            self._done[value] = self._choose(value)
        return self._done[value]

    def reduce_rotated(self, value: Value, basis: Basis) -> Reduction:
        if value.batched and (
            found := outer_rule(value, [value], self._tails, self._target, basis)
        ):
            return found
        rotated = emit("rotate", lambda x: basis.rotate(widen(x)), value)
        if value.batched:
            self._tails.adopt(rotated)
        return self._combine(
            value, lambda _, first, second: [basis.unrotate(first), second], [rotated]
        )

    def finish(self) -> None:
        """Builds the chunk loops, now that it is known which values share one."""
        for body in self._bodies.values():
            body.finish()
        loops.hoist_stacked(list(self._for_chunks), self._tails)
        reduce_in_chunks(self._for_chunks, self._tails, self._target)

    def _choose(self, value: Value) -> Reduction:
        if not value.batched:
            plan = LeafPlan("shared", "the gradient is the same for every example", 0)
            return Reduction.of(value, _shared_moments, [value], plan)
        node = value.producer
        if isinstance(node, Scan) and value in node.ys and self._tails.owns(value):
            return self._inside_scan(node, value)
        if node is not None and node in self._tails and (found := self._decompose(node, value)):
            return found
        return self._for_chunks.setdefault(value, Reduction.blank(value))

    def _decompose(self, node: Node, value: Value) -> Reduction | None:
        if found := entrywise.moment_map(node):
            source, others, effect = found
            index = node.outputs.index(value)

            def through(examples: Examples, first: Any, second: Any, *shared: Any) -> list[Any]:
                moments = enumerate((first, second), start=1)
                return [effect(examples, power, x, *shared)[index] for power, x in moments]

            return self._combine(value, through, [source], others)
        if node.op in ("concatenate", "stack"):

            def join(examples: Examples, *moments: Any) -> list[Any]:
                return [node.apply(examples, *moments[power::2])[0] for power in (0, 1)]

            return self._combine(value, join, node.inputs)
        terms = addends(value, lambda candidate: candidate in self._tails)
        batched = [term for term in terms if term.batched]
        if batched and len(batched) < len(terms):
            shared = [term for term in terms if not term.batched]
            return self._combine(value, _shifted_moments, [self._sum(batched)], shared)
        if len(terms) == 1 and terms[0] is not value:
            return self.reduce(terms[0])
        if len(terms) > 1 and entrywise.are_disjoint(terms):
            return self._combine(value, lambda _, *m: [sum(m[::2]), sum(m[1::2])], terms)
        for rule in RULES:
            if reduction := rule(value, terms, self._tails, self._target):
                return reduction
        return None

    def _combine(
        self, value: Value, apply: Any, parts: list[Value], shared: list[Value] | None = None
    ) -> Reduction:
        """The moments of `value` from both moments of each part, and `shared` values."""
        sources = [self.reduce(part) for part in parts]
        moments = [moment for source in sources for moment in (source.first, source.second)]
        reduction = Reduction.of(value, apply, moments + (shared or []), None)
        reduction.sources = sources
        return reduction

    def _sum(self, terms: list[Value]) -> Value:
        def add(a: Value, b: Value) -> Value:
            total = emit("add_any", jnp.add, a, b)
            self._tails.adopt(total)
            return total

        return functools.reduce(add, terms)

    def _inside_scan(self, scan: Scan, value: Value) -> Reduction:
        if scan not in self._bodies:
            self._bodies[scan] = _Planner(loops.body_tails(scan, self._tails), self._target)
        inner = self._bodies[scan].reduce(scan.ys[value])
        return Reduction(scan.stack(inner.first), scan.stack(inner.second), None, [inner])


def _shared_moments(examples: Examples, value: jax.Array) -> list[jax.Array]:
    value = widen(value)
    first = examples.shares.sum().astype(value.dtype) * value
    return [first, first * value]


def _shifted_moments(
    examples: Examples, first: jax.Array, second: jax.Array, *shifts: jax.Array
) -> list[jax.Array]:
    """The moments of g + c, where c is shared: the gradient of a penalty in the loss."""
    shift = functools.reduce(jnp.add, (jnp.asarray(c, first.dtype) for c in shifts))
    shift_first, shift_second = _shared_moments(examples, shift)
    return [first + shift_first, jnp.maximum(second + 2 * shift * first + shift_second, 0)]


def _summary(plans: list[LeafPlan]) -> LeafPlan:
    """One plan for a leaf that is put together from several parts."""
    plans = [plan for plan in plans if plan.rule != "shared"] or plans
    rules = dict.fromkeys(plan.rule for plan in plans)
    reasons = dict.fromkeys(plan.reason for plan in plans)
    return LeafPlan(" + ".join(rules), "; ".join(reasons), sum(plan.memory for plan in plans))
