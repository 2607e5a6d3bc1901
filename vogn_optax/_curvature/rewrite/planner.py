"""Chooses a recipe for each gradient, and builds the graph of its moments."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.examples import Examples
from vogn_optax._curvature.rewrite import entrywise
from vogn_optax._curvature.rewrite.chunks import reduce_in_chunks
from vogn_optax._curvature.rewrite.closed_form import closed_form
from vogn_optax._curvature.rewrite.contractions import ContractFactors
from vogn_optax._curvature.rewrite.costs import all_multiply_adds
from vogn_optax._curvature.rewrite.graph import Graph, Loop, Node, Value, emit_sum, transform
from vogn_optax._curvature.rewrite.linear import addends, is_zero
from vogn_optax._curvature.rewrite.loops import hoist_accumulators
from vogn_optax._curvature.rewrite.recognise import TermFinder
from vogn_optax._curvature.rewrite.reduction import (
    Derived,
    Estimate,
    Formed,
    Recipe,
    Sums,
    Target,
    emit_sums,
    end_recipes,
    moment_type,
)
from vogn_optax._curvature.rewrite.rotation import (
    LeafBasis,
    Side,
    rotate_sides,
    rotated_size,
    rotated_terms,
    side_inputs,
)
from vogn_optax._curvature.rewrite.scalars import FactorOutScalars
from vogn_optax._curvature.rewrite.tails import Tails
from vogn_optax._curvature.rewrite.terms import Rows, Term, formed, regrouped
from vogn_optax._distributions.basis import Basis
from vogn_optax._util.trees import widen


def plan_moments(
    graph: Graph, bases: Sequence[Basis | None], target: Target
) -> tuple[Graph, list[list[Estimate]]]:
    """Replaces the graph's first outputs, one for each basis, by both moments of each.

    It also returns, for each of those gradients, the estimates of the rules that compute it.
    """
    for rewrite in (hoist_accumulators, ContractFactors(), FactorOutScalars()):
        graph = transform(graph, rewrite)
    gradients = graph.outputs[: len(bases)]
    target = target._replace(model_work=target.batch_size * all_multiply_adds(graph))
    planner = _Planner(Tails(graph, gradients), target)
    recipes = [
        planner.recipe(value, _leaf_basis(value, basis))
        for value, basis in zip(gradients, bases, strict=True)
    ]
    ends = [list(dict.fromkeys(end_recipes(recipe))) for recipe in recipes]
    by_graph: dict[Tails, list[Formed]] = {}
    for end in dict.fromkeys(itertools.chain(*ends)):
        if isinstance(end, Formed):
            by_graph.setdefault(end.tails, []).append(end)
    chunked = {k: v for own in by_graph.values() for k, v in reduce_in_chunks(own, target).items()}

    @functools.cache
    def sums(recipe: Recipe) -> Sums:
        if isinstance(recipe, Formed):
            return chunked[recipe][0]
        return recipe.build(*map(sums, recipe.sources))

    def estimate(end: Recipe) -> Any:
        return chunked[end][1] if isinstance(end, Formed) else end.estimate

    outputs = [*itertools.chain(*map(sums, recipes)), *graph.outputs[len(bases) :]]
    return Graph(graph.inputs, outputs, graph.effects), [list(map(estimate, own)) for own in ends]


def _leaf_basis(value: Value, basis: Basis | None) -> LeafBasis | None:
    if basis is None or not value.size or not any(rotation.rank for rotation in basis):
        return None
    return LeafBasis(basis, moment_type(value).dtype, basis.matrix_shape[0])


class _Planner:
    """Plans the reductions of one graph; the body of a scan has a planner of its own.

    With a basis, the second moment is that of the rotated value, and the first is not.
    """

    def __init__(self, tails: Tails, target: Target):
        self._tails, self._target, self._find = tails, target, TermFinder()
        self._recipes: dict[tuple[Value, LeafBasis | None], Recipe] = {}
        self._bodies: dict[Loop, _Planner] = {}

    def recipe(self, value: Value, basis: LeafBasis | None) -> Recipe:
        if (value, basis) not in self._recipes:
            self._recipes[value, basis] = self._choose(value, basis) or self._formed(value, basis)
        return self._recipes[value, basis]

    def _choose(self, value: Value, basis: LeafBasis | None) -> Recipe | None:
        node = value.producer
        if not value.batched:
            return _shared(value, basis)
        if isinstance(node, Loop) and value.step and self._tails.owns(value):
            return self._inside_loop(node, value.step, basis) or self._from_terms(value, basis)
        if node is None or node not in self._tails:
            return None
        return (
            self._through_entrywise(node, value, basis)
            or self._by_blocks(node, value, basis)
            or self._by_addends(value, basis)
            or self._from_terms(value, basis)
        )

    def _formed(self, value: Value, basis: LeafBasis | None) -> Formed:
        return Formed(value, self._tails, basis, basis.sides if basis else ())

    def _inside_loop(self, loop: Loop, step: Value, basis: LeafBasis | None) -> Recipe | None:
        if basis and basis.stack % loop.length:
            return None
        if loop not in self._bodies:
            self._bodies[loop] = _Planner(self._tails.inside(loop), self._target)
        inner = self._bodies[loop].recipe(step, basis and basis.each_step(loop.length))
        return Derived(lambda sums: Sums(*map(loop.stack, sums)), [inner])

    def _through_entrywise(self, node: Node, value: Value, basis: LeafBasis | None) -> Any:
        found = entrywise.moment_map(node, value)
        if found is None or (basis and not found.is_uniform):
            return None

        def apply(examples: Examples, first: Any, second: Any, *shared: Any) -> list[Any]:
            return [found.apply(examples, *moment, *shared) for moment in ((1, first), (2, second))]

        return _derived(value, apply, [self.recipe(found.source, basis)], found.shared)

    def _by_blocks(self, node: Node, value: Value, basis: LeafBasis | None) -> Recipe | None:
        """A value that is joined or padded. With a basis, only along the stack."""
        if node.op in (lax.concatenate_p, lax.stack_p):
            parts, axis = node.inputs, node.params.get("dimension", node.params.get("axis"))
            lengths = [1 if node.op is lax.stack_p else part.shape[axis] for part in parts]
            runs = list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
            is_along_stack = axis == 0 and all(lengths)

            def apply(examples: Examples, *moments: Any) -> list[Any]:
                return [node.apply(examples, *moments[power::2])[0] for power in (0, 1)]

        elif basis and (block := entrywise.block_of(value)):
            parts, runs, padding = node.inputs[:1], block[:1], node.params["padding_config"]
            is_along_stack = min(padding[0]) == padding[0][2] == 0 and not any(
                map(any, padding[1:])
            )

            def apply(examples: Examples, *moments: Any) -> list[Any]:
                return [lax.pad(x, jnp.zeros((), x.dtype), padding) for x in moments]

        else:
            return None
        if basis and (not is_along_stack or basis.stack % value.shape[0]):
            return None
        bases = [basis and basis.part(*run, value.shape[0]) for run in runs]
        return _derived(value, apply, list(map(self.recipe, parts, bases)))

    def _by_addends(self, value: Value, basis: LeafBasis | None) -> Recipe | None:
        terms = addends(value, lambda node: node in self._tails)
        batched = [term for term in terms if term.batched]
        if batched and len(batched) < len(terms):
            shift = emit_sum([term for term in terms if not term.batched])
            return self._shifted(value, self.recipe(emit_sum(batched), basis), shift, basis)
        if len(terms) == 1 and terms[0] is not value:
            return self.recipe(terms[0], basis)
        if len(terms) < 2 or not entrywise.are_disjoint(terms):
            return None
        # Blocks of one matrix overlap once it is rotated.
        parts = [
            self._by_blocks(t.producer, t, basis) if basis and t.producer else self.recipe(t, None)
            for t in terms
        ]
        if any(part is None for part in parts):
            return None
        return _derived(value, lambda _, *m: [sum(m[::2]), sum(m[1::2])], parts)

    def _shifted(
        self, value: Value, inner: Recipe, shift: Value, basis: LeafBasis | None
    ) -> Recipe:
        """The recipe for g + c, where c is shared: the gradient of a penalty in the loss."""
        if all(
            isinstance(end, Formed) and end.tails is self._tails and not end.sides_in_factors
            for end in end_recipes(inner)
        ):
            # g is formed anyway, and adding c before the square cannot cancel.
            return self._formed(value, basis)

        def apply(examples: Examples, first: Any, second: Any, c: Any, *matrices: Any) -> list[Any]:
            c, total = jnp.asarray(c, first.dtype), examples.shares.sum().astype(first.dtype)
            mean, rotated = (_in_basis(x, basis, matrices) for x in (first, c))
            return [
                first + total * c,
                jnp.maximum(second + rotated * (2 * mean + total * rotated), 0),
            ]

        return _derived(value, apply, [inner], [shift, *side_inputs(basis.sides if basis else ())])

    def _from_terms(self, value: Value, basis: LeafBasis | None) -> Recipe | None:
        terms = self._find(value)
        if not terms:
            return None
        if basis is None:
            return closed_form(value, terms, None, self._target)
        matrices = [m for term in terms if (m := regrouped(term, value.shape, basis.matrix_shape))]
        if len(matrices) < len(terms):
            return None
        closed = closed_form(value, matrices, basis, self._target)
        return closed or self._from_rotated_factors(value, matrices, basis)

    def _from_rotated_factors(self, value: Value, terms: list[Term], basis: LeafBasis) -> Any:
        """Forms the value from its terms, with those sides rotated that are cheaper there."""
        later: list[Side] = []
        for side in basis.sides:
            is_indexed = any(isinstance(t, Rows) and t.indices[side.axis] for t in terms)
            is_cheaper = 2 * sum(rotated_size(term, side) for term in terms) <= value.size
            if is_cheaper and not is_indexed and (rotated := rotated_terms(terms, side)):
                terms = rotated
            else:
                later.append(side)
        recipe = Formed(formed(terms, basis.matrix_shape, basis.dtype), self._tails, basis, later)
        sides = recipe.sides_in_factors

        def apply(_: Examples, first: Any, second: Any, *matrices: Any) -> list[Any]:
            return [rotate_sides(first[None], sides, matrices, inverse=True), second]

        return _derived(value, apply, [recipe], side_inputs(sides)) if sides else None


def _derived(
    value: Value, apply: Callable[..., Any], sources: Sequence[Any], shared: Sequence[Value] = ()
) -> Derived:
    """The recipe whose sums are `apply(examples, *both sums of each source, *shared)`."""
    return Derived(
        lambda *sums: emit_sums(value, apply, [*itertools.chain(*sums), *shared]), sources
    )


def _shared(value: Value, basis: LeafBasis | None) -> Derived:
    basis = None if is_zero(value) else basis

    def apply(examples: Examples, array: Any, *matrices: Any) -> list[jax.Array]:
        array = widen(array)
        total = examples.shares.sum().astype(array.dtype)
        return [total * array, total * _in_basis(array, basis, matrices) ** 2]

    inputs = [value, *side_inputs(basis.sides if basis else ())]
    estimate = Estimate("shared", "the gradient is the same for every example", 0)
    return Derived(lambda: emit_sums(value, apply, inputs), estimate=estimate)


def _in_basis(x: jax.Array, basis: LeafBasis | None, matrices: Sequence[jax.Array]) -> jax.Array:
    if basis is None:
        return x
    return rotate_sides(x.reshape(1, *basis.matrix_shape), basis.sides, matrices).reshape(x.shape)
