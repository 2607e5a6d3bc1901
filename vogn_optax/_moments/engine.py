"""Runs one example's gradient over a batch: rewritten where possible, else by plain `vmap`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from vogn_optax._distributions.basis import Basis
from vogn_optax._moments.examples import BATCH_AXIS, Examples, map_examples, weighted_sum
from vogn_optax._moments.inputs import batch_size
from vogn_optax._moments.rewrite.graph import Graph
from vogn_optax._moments.rewrite.reduction import LeafPlan, Target
from vogn_optax._util.devices import may_be_partitioned, mesh_of, partitioned_ways
from vogn_optax._util.trees import Tree, unflatten_like, widen


class BatchGradient:
    """`gradient(example) -> (grad, extras)`, traced once for the examples of a batch."""

    def __init__(
        self,
        gradient: Callable[[Tree], Any],
        batch: Tree,
        shares: jax.Array,
        weights: jax.Array | None,
    ):
        self._gradient, self._batch, self._shares, self._weights = gradient, batch, shares, weights
        self._size, self._mesh = batch_size(batch), mesh_of(batch)
        # Errors in the user's loss surface here, outside any fallback.
        trace = jax.make_jaxpr(gradient, axis_env=[(BATCH_AXIS, self._size)], return_shape=True)
        self._jaxpr, (self._grad, self._extras) = trace(jax.tree.map(lambda x: x[0], batch))

    def mixes_examples(self) -> bool:
        """Whether the loss has a collective over the batch, as BatchNorm does."""
        return BATCH_AXIS in self._text

    def stacked(self) -> tuple[Tree, Tree]:
        """Every example's gradient and extras."""
        if self._hazard() is None:
            return jax.vmap(self._gradient, axis_name=BATCH_AXIS)(self._batch)
        try:
            outputs = self._run(self._graph(), shared=0)[1]
        except Exception as error:
            raise ValueError(f"{self._hazard()} ({error})") from error
        return unflatten_like((self._grad, self._extras), outputs)

    def reference_moments(self, bases: list[Basis | None]) -> tuple[Tree, Tree, Tree]:
        """The weighted sums of g and g², and every example's extras, from whole gradients."""
        grads, extras = self.stacked()
        moments = []
        for grad, basis in zip(map(widen, jax.tree.leaves(grads)), bases, strict=True):
            rotated = jax.vmap(basis.rotate)(grad) if basis else grad
            moments.append([weighted_sum(self._shares, x) for x in (grad, rotated**2)])
        return (
            unflatten_like(grads, [m[0] for m in moments]),
            unflatten_like(grads, [m[1] for m in moments]),
            extras,
        )

    def fast_moments(
        self, bases: list[Basis | None], chunk_size: int | None
    ) -> tuple[Tree, Tree, Tree]:
        """The same as `reference_moments`, without holding every example's gradient."""
        count = len(jax.tree.leaves(self._grad))
        try:
            moments, extras = self._run(self.plan(bases, chunk_size)[0], shared=2 * count)
        except Exception as error:
            result = self.reference_moments(bases)
            _warn_once(error)
            return result
        first, second = unflatten_like((self._grad, self._grad), moments)
        return first, second, unflatten_like(self._extras, extras)

    def plan(
        self, bases: list[Basis | None], chunk_size: int | None
    ) -> tuple[Graph, list[LeafPlan]]:
        """The graph of the moments, and the rule chosen for each leaf."""
        from vogn_optax._moments.rewrite.planner import plan_moments

        ways = partitioned_ways(self._mesh)
        lanes = ways if self._size % ways == 0 else 1
        target = Target(self._size, jax.default_backend() == "cpu", lanes, chunk_size)
        return plan_moments(self._graph(), bases, target)

    def _graph(self) -> Graph:
        # Imported here, so that a change in `jax.extend` costs the fast path and not the package.
        from vogn_optax._moments.rewrite.jaxprs import to_graph

        batched = [True] * len(jax.tree.leaves(self._batch))
        return to_graph(self._jaxpr, batched, is_weighted=self._weights is not None)

    def _run(self, graph: Graph, shared: int) -> tuple[list[jax.Array], list[jax.Array]]:
        """The first `shared` outputs as they are, and the others for every example."""

        def run(examples: Examples, example: Tree) -> tuple[list[Any], list[Any]]:
            outputs = graph.run(examples, jax.tree.leaves(example))
            return outputs[:shared], outputs[shared:]

        return map_examples(run, self._batch, self._shares, self._weights, out_axes=(None, 0))

    def _hazard(self) -> str | None:
        """Why plain `vmap` would give a wrong number here, if it would."""
        if self._weights is not None and self.mixes_examples():
            return (
                "Padding cannot be kept out of this loss's statistics over BATCH_AXIS. "
                "Pass whole batches without weights, and sized a multiple of any microbatch_size."
            )
        if may_be_partitioned(self._mesh) and "conv_general_dilated" in self._text:
            return (
                "This loss's convolutions could not be rewritten, and XLA partitions their "
                "per-example gradients wrongly. Run under shard_map, as make_train_step(mesh=...) "
                "does."
            )
        return None

    @functools.cached_property
    def _text(self) -> str:
        # The printed form survives changes to JAX's internals.
        return str(self._jaxpr)


_has_warned = False


def _warn_once(error: Exception) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            f"vogn_optax could not rewrite this loss under JAX {jax.__version__} ({error!r}). It "
            "uses method='vmap', which is exact but slower and holds every example's gradient; "
            "microbatch_size bounds that memory.",
            RuntimeWarning,
            stacklevel=2,
        )
