"""A loss at trained weights, and the programs that read one batch."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from vogn_optax._curvature.api import moments_of, stacked_grads
from vogn_optax._curvature.engine import BatchGradient
from vogn_optax._curvature.estimate import Gradients, Inspector
from vogn_optax._curvature.fisher import FisherLoss, traits_of
from vogn_optax._curvature.inputs import Loss
from vogn_optax._curvature.probe import probe_loss
from vogn_optax._curvature.traces import Traits
from vogn_optax._data.batches import WeightedBatch
from vogn_optax._distributions import search
from vogn_optax._distributions.basis import Bases, leaf_name
from vogn_optax._distributions.diagonal import Gaussian
from vogn_optax._distributions.marking import LabelSums
from vogn_optax._distributions.noise import random_signs
from vogn_optax._distributions.protocol import LeafGaussian
from vogn_optax._util.devices import compiler_sharded
from vogn_optax._util.trees import Tree, by_path, unflatten_like, widen

Leaves = dict[str, jax.Array]
Searches = dict[str, search.Search]

# Stands for σ while there is none, so that the probe moves weights that are 0.
_SMALL_SCALE = 1e-6


def named_leaves(params: Tree) -> Leaves:
    """The leaves by `leaf_name`."""
    return {leaf_name(path): leaf for path, leaf in by_path(params).items()}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A loss at trained weights. `mean` is `params` with None for the leaves that stay fixed."""

    loss: Loss
    params: Tree
    mean: Tree
    args: tuple[Any, ...]
    key: jax.Array
    microbatch_size: int | None
    traits: Traits | None = None

    def with_traits(self, batch: WeightedBatch) -> "Problem":
        """The problem, once it knows what the loss does."""
        traits = traits_of(self._covered_loss, self.mean, batch.examples, (self,))
        return dataclasses.replace(self, traits=traits)

    def searched(self, searches: Searches, batch: WeightedBatch) -> Searches:
        """The searches after this batch."""
        samples, root = named_leaves(self._gradients({}, batch).samples), batch.weights.sum() ** 0.5
        return {
            name: compiler_sharded(search.add, old)(
                old, root.astype(samples[name].dtype) * samples[name]
            )
            for name, old in searches.items()
        }

    def summed(
        self, total: Leaves, bases: Bases, prior: dict[str, LeafGaussian], batch: WeightedBatch
    ) -> tuple[Leaves, LabelSums, jax.Array | None]:
        """`total` plus this batch's curvature, and the batch's mean sums.

        With a `prior`, also the matrix whose rows are the samples, in units of that prior's σ.
        """
        found, count = self._gradients(bases, batch), batch.weights.sum()
        squares, samples = named_leaves(found.squares), named_leaves(found.samples)
        total = {name: h + count.astype(h.dtype) * squares[name] for name, h in total.items()}
        rows = compiler_sharded(_rows, count)(samples, prior) if prior else None
        return total, _label_sums(found.loss, found.sums), rows

    def folded(
        self, prior: dict[str, LeafGaussian], batch: WeightedBatch, places: jax.Array, width: int
    ) -> jax.Array:
        """Such rows for the examples at `places`, summed with random signs into `width` columns."""

        def fold(self: Problem, prior: Tree, batch: WeightedBatch, places: jax.Array) -> jax.Array:
            loss = FisherLoss(*self._covered_loss)
            examples = loss.keyed_examples(self.mean, batch.examples, self._key_of(batch))
            examples = jax.tree.map(lambda x: x[places % len(x)], examples)
            weights = jnp.take(batch.weights, places, fill_value=0)
            grads, _, _ = stacked_grads(loss, self.mean, examples, weights, (self,))
            rows = _rows(named_leaves(grads), prior)
            rows = jnp.where(weights[:, None] > 0, jnp.sqrt(weights)[:, None] * rows, 0)
            rows *= random_signs(jax.random.key(0), rows[0])[None]
            rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % width)))
            return rows.reshape(len(rows), -1, width).sum(1)

        return compiler_sharded(fold, batch.number)(self, prior, batch, places)

    def probed(self, batch: WeightedBatch) -> jax.Array:
        """The `LossProbe`, summed over the batch."""
        assert self.traits
        q = Gaussian(self.mean, jax.tree.map(lambda _: jnp.asarray(_SMALL_SCALE), self.mean))
        keys = self._key_of(batch), self._key_of(batch)
        given = keys, q, batch.examples, (self,), batch.weights, lambda x: x
        found = probe_loss(self._covered_loss, self.traits, self.microbatch_size, *given)
        return batch.weights.sum() * jnp.stack(found)

    def nll(self, line: Tree, offset: jax.Array, batch: WeightedBatch) -> jax.Array:
        """The batch's summed negative log-likelihood, or else its loss, at μ + offset × line."""
        assert self.traits
        is_named = self.traits.names_likelihood
        loss = FisherLoss(*self._covered_loss) if is_named else self._covered_loss
        moved = jax.tree.map(lambda m, v: (m + offset * v).astype(m.dtype), self.mean, line)
        # No gradient is used, so none is compiled.
        moments = moments_of(loss, BatchGradient.reference_moments, self.microbatch_size, None, 1)
        found = moments(moved, batch.examples, self, key=self._key_of(batch), weights=batch.weights)
        return batch.weights.sum() * _label_sums(found.loss, found.aux).nll

    @property
    def _covered_loss(self) -> Loss:
        return Loss(_loss_of_covered, False, self.loss.has_rng)

    def _gradients(self, bases: Bases, batch: WeightedBatch) -> Gradients:
        assert self.traits
        return Inspector(self._covered_loss, self.microbatch_size).gradients(
            self.traits, self._key_of(batch), self.mean, bases, batch[0], (self,), batch.weights
        )

    def _key_of(self, batch: WeightedBatch) -> jax.Array:
        # It is split before use, so it need only differ, and `fold_in` is slow to compile.
        words = jax.random.key_data(self.key) ^ batch.number
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(self.key))


def _loss_of_covered(covered: Tree, example: Tree, problem: Problem, key: Any = None) -> jax.Array:
    leaves = named_leaves(problem.params) | named_leaves(covered)
    params = unflatten_like(problem.params, leaves.values())
    return problem.loss.checked(params, example, key, problem.args)[0]


@functools.partial(jax.vmap, in_axes=(0, None))
def _rows(samples: Leaves, prior: dict[str, LeafGaussian]) -> jax.Array:
    rotated = {name: p.basis.rotate(widen(samples[name])) for name, p in prior.items() if p.basis}
    parts = [p.scale * rotated.get(name, samples[name]) for name, p in prior.items()]
    return jnp.concatenate([part.ravel() for part in parts])


def _label_sums(loss: jax.Array, sums: LabelSums | None) -> LabelSums:
    """The likelihood's sums, with NaN where the loss has it. Any other loss is one label's."""
    return LabelSums(loss, 1, 0, 0, 1) if sums is None else sums._replace(nll=sums.nll + 0 * loss)
