"""Keeps a posterior beside another optimizer, by estimating the curvature now and then."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from vogn_optax._distributions import search
from vogn_optax._distributions.layout import first_bases
from vogn_optax._optimizer import arguments, width
from vogn_optax._optimizer.arguments import Mask
from vogn_optax._optimizer.keywords import CurvatureEstimate, Measure
from vogn_optax._optimizer.leaves import FirstPrior, Leaf, Run, Settings
from vogn_optax._optimizer.loss_factor import LossProbe, loss_factor, recent_log_ratio
from vogn_optax._optimizer.observation import (
    Observation,
    are_usable,
    observed,
    refreshed,
    searched,
)
from vogn_optax._optimizer.tracked_state import TrackedState, decode, encode, packed
from vogn_optax._optimizer.tree import states_in
from vogn_optax._util.checks import check_count, check_number
from vogn_optax._util.devices import replicated
from vogn_optax._util.grouping import leafwise
from vogn_optax._util.trees import (
    Tree,
    align_shapes,
    by_path,
    check_real,
    is_traced,
    present_values,
    unflatten_like,
    wide_dtype,
    wide_zeros,
)

# Estimate k counts as k to this power, so s follows the last seventh of a run of any length.
_RECENCY = 5
# However long the run, s must forget about as fast as its basis drifts.
_LEAST_RATE = 0.02
_ESTIMATES_BETWEEN_REFRESHES = 4
_GOLDEN_RATIO = 0x9E3779B9


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Tracker:
    """The arguments of `track_posterior`, checked, and its `init` and `update`."""

    optimizer: optax.GradientTransformationExtraArgs
    data_size: chex.Numeric
    period: int
    rank: int
    prior_precision: Tree
    prior_mean: Tree
    augmentation_factor: chex.Numeric | None
    damping: chex.Numeric
    tempering: chex.Numeric
    curvature_rate: chex.Numeric | None
    deterministic: Mask

    def __post_init__(self) -> None:
        check_number("data_size", self.data_size, positive=True)
        check_count("period", self.period, 1)
        check_number("damping", self.damping)
        check_number("tempering", self.tempering, positive=True)
        arguments.static_rank(self.rank)
        if self.prior_precision is not None:
            arguments.check_prior_precision(self.prior_precision)
        if self.augmentation_factor is not None:
            check_number("augmentation_factor", self.augmentation_factor, positive=True)
        if self.curvature_rate is not None:
            check_number("curvature_rate", self.curvature_rate)
            arguments.check_tempering(self.tempering, self.curvature_rate)

    def init(self, params: Tree) -> TrackedState:
        """The state before any step."""
        params = present_values(params)
        inner_state, covered = self.optimizer.init(params), self._covered(params)
        if states_in(inner_state):
            raise ValueError("The optimizer has a posterior already. Use it without the wrapper.")
        check_real(covered)
        dtype = wide_dtype(*jax.tree.leaves(covered))
        centres = arguments.leaf_centres(self.prior_mean, covered)
        is_stated = self.prior_precision is not None
        precisions = arguments.leaf_precisions(self.prior_precision if is_stated else 1, covered)
        bases = first_bases(covered, None, arguments.static_rank(self.rank))
        coldness = 1 if self.augmentation_factor is None else self.augmentation_factor
        state = TrackedState(
            inner_state,
            steps=jnp.zeros((), jnp.int32),
            looks=jnp.zeros((), jnp.int32),
            failed_looks=jnp.zeros((), jnp.int32),
            log_loss_factor=jnp.zeros((), dtype),
            data_size=jnp.array(self.data_size, dtype),
            coldness=jnp.array(coldness, dtype),
            tempering=jnp.array(self.tempering, dtype),
            damping=jnp.array(self.damping, dtype),
            curvature=jax.tree.map(wide_zeros, covered),
            subspaces={name: packed(basis, search.start(basis)) for name, basis in bases.items()},
            priors={name: FirstPrior(centres.get(name), x) for name, x in precisions.items()},
            task_priors={},
        )
        if not jax.tree.leaves(params):
            # `optax.tree_map_params` passes no leaves, and needs one where each dictionary stands.
            stand_in: Any = jnp.zeros(())
            return state._replace(subspaces=stand_in, priors=stand_in, task_priors=stand_in)
        return encode(self._with_width(decode(state), jax.tree.leaves(covered), False), state)

    def update(
        self,
        updates: Tree,
        state: TrackedState,
        params: Tree = None,
        *,
        curvature: Tree = None,
        measure: Measure | None = None,
        pass_through: bool = False,
        unclipped: Tree = None,
        **extra_args: Any,
    ) -> tuple[Tree, TrackedState]:
        """The wrapped optimizer's update. It measures when that is due, or else uses ĥ."""
        if pass_through:
            return updates, state
        if params is None or (measure is None and curvature is None):
            raise ValueError(
                "track_posterior needs the parameters, the loss and the batch: call tx.update("
                "grads, opt_state, params, batch_loss=loss_fn, batch=batch), or use a "
                "make_train_step. Flax's own TrainState drops these keywords; "
                "vogn_optax.linen.TrainState passes them on. If a wrapper from optax drops them, "
                "put it inside track_posterior."
            )
        run, own = decode(state), state._replace(inner_state=None)
        means = align_shapes(params, state.curvature, "params", "Pass those that init was given.")
        pulled = self._with_pull(updates, run, means, state.log_loss_factor)
        steps, inner_state = self.optimizer.update(pulled, state.inner_state, params, **extra_args)
        gap, is_due, is_refreshed = _schedule(state.steps, self.period)

        def after(estimate: CurvatureEstimate, gap: Any) -> TrackedState:
            # Decoded inside the conditional, the state costs the other steps nothing.
            run, log_factor = self._observed(decode(own), own.log_loss_factor, estimate, means, gap)
            run = self._with_width(refreshed(run, is_refreshed), means, estimate.is_linear)
            return encode(run, own)._replace(log_loss_factor=log_factor)

        if measure is None:
            given = arguments.observations(updates, run, state.curvature, params, curvature)
            _, grads, squares = (unflatten_like(own.curvature, x) for x in zip(*given, strict=True))
            new = after(CurvatureEstimate(squares, grads, LossProbe(*jnp.zeros(2)), False), 1)
        else:
            new = lax.cond(is_due, lambda: after(measure.curvature(), gap), lambda: own)
        count = optax.safe_increment(state.steps)
        return steps, new._replace(
            inner_state=inner_state, steps=count, subspaces=replicated(new.subspaces)
        )

    def _covered(self, params: Tree) -> Tree:
        """`params` with the deterministic leaves masked out, so that they cost nothing."""
        flags = arguments.deterministic_flags(self.deterministic, params)
        if flags is None:
            return params
        if any(map(is_traced, flags)):
            raise TypeError("deterministic sets the shapes of the state, so it cannot be traced.")
        pairs = zip(jax.tree.leaves(params), flags, strict=True)
        return unflatten_like(params, [optax.MaskedNode() if flag else x for x, flag in pairs])

    def _with_pull(self, grads: Tree, run: Run, means: list[Any], log_factor: jax.Array) -> Tree:
        """ĝ plus the pull of a prior that the user has stated, on the scale of the loss."""
        # A factor above 1 is mostly a poor early fit, and would make the optimizer diverge.
        pulled, factor = by_path(grads), jnp.minimum(loss_factor(jnp.exp(log_factor)), 1)
        for (path, leaf), mean in zip(run.leaves.items(), means, strict=True):
            is_stated = self.prior_precision is not None or (leaf.task and leaf.task.is_set)
            if is_stated is not None:
                pull = factor * leaf.pull(run.settings, mean)
                pulled[path] += jnp.where(is_stated, pull, 0).astype(jnp.result_type(pulled[path]))
        return unflatten_like(grads, pulled.values())

    def _observed(
        self,
        run: Run,
        log_factor: jax.Array,
        estimate: CurvatureEstimate,
        means: list[Any],
        gap: Any,
    ) -> tuple[Run, jax.Array]:
        """The run and the log of its loss factor, after an estimate that stands for `gap` steps."""
        samples, squares = by_path(estimate.samples), by_path(estimate.squares)
        seen = [
            Observation(x, samples[p], squares[p]) for p, x in zip(run.leaves, means, strict=True)
        ]
        is_usable, taken = are_usable(seen, run.steps), run.steps - run.skipped
        rate = jnp.maximum((_RECENCY + 1) / (taken + _RECENCY + 1), _LEAST_RATE)
        if self.curvature_rate is not None:
            kept = (1 - run.settings.tempering * self.curvature_rate) ** gap
            rate = jnp.maximum(1 - kept, 1 / (taken + 1))
        followed = recent_log_ratio(log_factor, estimate.probe, taken)
        log_factor = jnp.where(is_usable, followed, log_factor)
        items = zip(run.leaves.values(), seen, strict=True)
        leaves = _observe_leaves(
            items, run.settings, rate, loss_factor(jnp.exp(log_factor)), is_usable
        )
        return run.with_leaves(leaves).counted(is_usable), log_factor

    def _with_width(self, run: Run, means: list[Any], is_linear: Any) -> Run:
        if self.prior_precision is not None:
            return run
        return width.adapted(
            run, means, is_linear, adapts_coldness=self.augmentation_factor is None
        )


def _schedule(steps: jax.Array, period: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gap between estimates, and whether this step takes one and refreshes the bases."""
    # The weights change fastest at first, so the gap grows with the run.
    gap = jnp.clip((1 << (31 - lax.clz(steps | 1))) // 4, 1, period)
    window, place = jnp.divmod(steps, gap)
    # At a fixed place in each window, a loop that cycles through its data would show few batches.
    scattered = (window.astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO) >> 16).astype(jnp.int32)
    is_due = place == scattered * jnp.minimum(gap, 2**15) >> 16
    return gap, is_due, is_due & (window % _ESTIMATES_BETWEEN_REFRESHES == 0)


@leafwise
def _observe_leaves(
    leaf: Leaf,
    seen: Observation,
    settings: Settings,
    rate: jax.Array,
    factor: jax.Array,
    is_usable: jax.Array,
) -> Leaf:
    leaf = observed(leaf, seen.square / factor**2, settings, rate / settings.tempering, is_usable)
    return searched(leaf, seen.grad, is_usable, (1 - rate).astype(leaf.curvature.dtype))
