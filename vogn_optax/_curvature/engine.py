"""Runs one example's gradient over a batch, either rewritten or by plain `vmap`."""

import copy
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax

from vogn_optax._curvature.examples import BATCH_AXIS, Examples, map_examples
from vogn_optax._curvature.inputs import batch_size, check_averageable
from vogn_optax._curvature.rewrite import jaxprs
from vogn_optax._curvature.rewrite.graph import Graph, Value
from vogn_optax._curvature.rewrite.planner import plan_moments
from vogn_optax._curvature.rewrite.reduction import Estimate, Target
from vogn_optax._curvature.sums import weighted_sum
from vogn_optax._distributions.basis import Basis
from vogn_optax._util.devices import may_be_partitioned, mesh_of, partitioned_ways, varying_axes
from vogn_optax._util.trees import Tree, by_path, describe, unflatten_like, widen

_LEAVES_NAMED = 5


class BatchGradient:
    """`gradient(example) -> (grad, extras)`, traced once for the examples of a batch.

    The methods for moments take a basis or None for each leaf. They return the weighted sums of g,
    of the rotated g², and of the extras.
    """

    def __init__(
        self,
        gradient: Callable[[Tree], Any],
        batch: Tree,
        shares: jax.Array,
        weights: jax.Array | None,
    ):
        self._gradient, self._batch, self.shares, self._weights = gradient, batch, shares, weights
        self._size, self._mesh = batch_size(batch), mesh_of(batch)
        trace = jax.make_jaxpr(gradient, axis_env=[(BATCH_AXIS, self._size)], return_shape=True)
        self._jaxpr, (self._grad, self._extras) = trace(jax.tree.map(lambda x: x[0], batch))

    def with_shares(self, shares: jax.Array) -> Self:
        """The same gradients, weighted otherwise in the sums. BatchNorm's statistics stay."""
        other = copy.copy(self)
        other.shares = shares
        return other

    def example_axes(self) -> frozenset[Hashable]:
        """The `shard_map` axes along which the examples or their losses differ between devices."""
        loss = jax.typeof(self._extras[0])
        return varying_axes(self._batch, self.shares) | loss.manual_axis_type.varying

    def collective_axes(self) -> tuple[Hashable, ...]:
        """The `shard_map` axes that the loss has collectives over."""
        named = {getattr(effect, "name", None) for effect in self._jaxpr.effects}
        return tuple(axis for axis in self._mesh.manual_axes if axis in named)

    def has_float16(self) -> bool:
        """Whether any part of the gradient is computed in float16."""
        return jaxprs.has_float16(self._jaxpr)

    def loss_value(self) -> Value:
        """The loss, with the operations that lead to it."""
        graph = jaxprs.to_graph(self._jaxpr, is_weighted=False)
        return graph.outputs[len(jax.tree.leaves(self._grad))]

    def mixes_examples(self) -> bool:
        """Whether the loss has a collective over the batch, as BatchNorm does."""
        return jaxprs.mixes_examples(self._jaxpr)

    def stacked(self) -> tuple[Tree, Tree]:
        """Every example's gradient and extras."""
        if self._suits_plain_vmap():
            return jax.vmap(self._gradient, axis_name=BATCH_AXIS)(self._batch)
        graph = self._graph()
        outputs = self._run(graph, [True] * len(graph.outputs))
        return unflatten_like((self._grad, self._extras), outputs)

    def reference_moments(self, bases: Sequence[Basis | None]) -> tuple[Tree, Tree, Tree]:
        """The moments, from whole gradients."""
        check_averageable(self._extras[1])
        grads, extras = self.stacked()
        rotated = [
            jax.vmap(basis.rotate)(grad) if basis else grad
            for grad, basis in zip(map(widen, jax.tree.leaves(grads)), bases, strict=True)
        ]
        squares = unflatten_like(grads, [grad * grad for grad in rotated])
        return jax.tree.map(lambda x: weighted_sum(self.shares, x), (grads, squares, extras))

    def fast_moments(
        self, bases: Sequence[Basis | None], chunk_size: int | None
    ) -> tuple[Tree, Tree, Tree]:
        """The same as `reference_moments`, without holding every example's gradient."""
        check_averageable(self._extras[1])
        graph, estimates = self.plan(bases, chunk_size)
        self._warn_of_costs(estimates)
        flags, count = [value.batched for value in graph.outputs], 2 * len(bases)
        outputs = self._run(graph, flags)
        extras = [
            weighted_sum(self.shares, x) if is_batched else self._times_total_share(x)
            for x, is_batched in zip(outputs[count:], flags[count:], strict=True)
        ]
        first, second = (unflatten_like(self._grad, outputs[start:count:2]) for start in (0, 1))
        return first, second, unflatten_like(self._extras, extras)

    def plan(
        self, bases: Sequence[Basis | None], chunk_size: int | None
    ) -> tuple[Graph, list[list[Estimate]]]:
        """The graph of the moments, and the estimates of each leaf's rules."""
        ways = partitioned_ways(self._mesh)
        lanes = ways if self._size % ways == 0 else 1
        target = Target(self._size, lanes, chunk_size, reports_cpu=jax.default_backend() == "cpu")
        return plan_moments(self._graph(), bases, target)

    def _graph(self) -> Graph:
        return jaxprs.to_graph(self._jaxpr, is_weighted=self._weights is not None)

    def _run(self, graph: Graph, batched: list[bool]) -> list[jax.Array]:
        """The graph's outputs. Those that are flagged as `batched` are stacked."""

        def run(examples: Examples, example: Tree) -> list[Any]:
            return graph.run(examples, jax.tree.leaves(example))

        axes = [0 if flag else None for flag in batched]
        return map_examples(run, self._batch, self.shares, self._weights, out_axes=axes)

    def _times_total_share(self, value: Any) -> jax.Array:
        value = widen(value)
        return self.shares.sum().astype(value.dtype) * value

    def _suits_plain_vmap(self) -> bool:
        """Whether `vmap` can run the gradient, and gives the right numbers.

        It would count padding in BatchNorm's statistics, and XLA partitions its convolutions
        wrongly over a sharded batch.
        """
        return not (
            (self._weights is not None and self.mixes_examples())
            or (may_be_partitioned(self._mesh) and jaxprs.has_convolution(self._jaxpr))
            or jaxprs.is_mishandled_by_vmap(self._jaxpr)
        )

    def _warn_of_costs(self, estimates: list[list[Estimate]]) -> None:
        by_remedy: dict[str, list[str]] = {}
        for path, own in zip(by_path(self._grad), estimates, strict=True):
            for remedy in dict.fromkeys(estimate.remedy for estimate in own if estimate.remedy):
                by_remedy.setdefault(remedy, []).append(describe(path))
        for remedy, names in by_remedy.items():
            others = len(names) - _LEAVES_NAMED
            listed = ", ".join(names[:_LEAVES_NAMED]) + (f" and {others} more" * (others > 0))
            warnings.warn(
                f"The squared gradients of the {'leaves' if names[1:] else 'leaf'} {listed} are "
                f"exact, but cost far more than an ordinary gradient. {remedy} "
                "vogn_optax.explain shows what each leaf gets.",
                stacklevel=2,
            )
