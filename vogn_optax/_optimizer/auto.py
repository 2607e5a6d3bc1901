"""VOGN with every setting chosen from the run itself. `docs/untuned.md` gives the rules."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from vogn_optax._distributions.basis import leaf_name
from vogn_optax._optimizer import adaptation, arguments, defaults, record, step_size
from vogn_optax._optimizer.algorithm import Algorithm
from vogn_optax._optimizer.arguments import Mask
from vogn_optax._optimizer.state import ExtendedState, State, join, read, split
from vogn_optax._optimizer.update import Rates
from vogn_optax._util.checks import check_number
from vogn_optax._util.trees import Tree, by_path, widen

_RANK = 16
_MOMENTUM = 0.7
# β₂ is this over the root of the run's length.
_FORGETTING = 0.16
_FIRST_COLDNESS = 30.0
_RELATIVE_DAMPING = 0.5
# ρ and the priors are adapted every few steps. Their time constants are shares of the run.
_ADAPTATION_PERIOD = 5
_COLDNESS_TIME, _PRIOR_TIME = 0.06, 0.05
# Until this share of the run, the weights say more of their initialisation than of the data.
_PRIOR_DELAY = 0.1


def auto_vogn(
    data_size: chex.Numeric,
    num_steps: chex.Numeric,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    momentum: chex.Numeric | None = None,
    curvature_rate: chex.Numeric | None = None,
    prior_precision: Tree = None,
    damping: chex.Numeric | None = None,
    tempering: optax.ScalarOrSchedule | None = None,
    augmentation_factor: chex.Numeric | None = None,
    initial_curvature: Tree = None,
    deterministic: Mask = None,
    rank: int | None = None,
    prior_mean: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """`vogn` with nothing to tune: a correlated posterior from one run.

    It chooses the rank, the schedule, the rates, the coldness ρ and each leaf's prior. The loss
    must be one example's negative log-likelihood, and inputs and targets should be standardised.
    Follow it with `calibrate`.

    Args:
        data_size: The number of training examples.
        num_steps: The length of the run. The step shrinks to 0 by then, and stays there.
        learning_rate: This and the other keywords are those of `vogn`. One that is given is used
            as `vogn` would use it, in place of the automatic choice.
        momentum: As for `vogn`.
        curvature_rate: As for `vogn`.
        prior_precision: As for `vogn`. The prior is then not learnt.
        damping: As for `vogn`.
        tempering: As for `vogn`.
        augmentation_factor: As for `vogn`. Set it to 1 for the posterior of Bayes' rule.
        initial_curvature: As for `vogn`.
        deterministic: As for `vogn`.
        rank: As for `vogn`.
        prior_mean: The pretrained weights, in a tree like `params` with None for what is new.
            For LoRA they are the adapters' first values. Pretrained leaves get narrow priors, and
            new ones broad priors.

    Returns:
        A transformation whose `update` needs `params` and `curvature=`.

    Examples:
        >>> x = 1 + jax.random.normal(jax.random.key(0), (100,))
        >>> tx, params = vo.auto_vogn(data_size=100, num_steps=300), jnp.zeros(())
        >>> step, opt_state = vo.make_train_step(lambda w, x: (w - x) ** 2 / 2, tx), tx.init(params)
        >>> for key in jax.random.split(jax.random.key(1), 300):
        ...     params, opt_state, _ = step(key, params, opt_state, x)
        >>> q = vo.posterior(opt_state, params)
        >>> print(f"{q.mean:.0f} ± {q.stddev:.1f}")
        1 ± 0.1
    """
    check_number("num_steps", num_steps, positive=True)
    if learning_rate is not None:
        check_number("learning_rate", arguments.at_step(learning_rate, 0))
    algorithm = Algorithm(
        data_size=data_size,
        momentum=_given(momentum, _MOMENTUM),
        curvature_rate=_given(curvature_rate, _FORGETTING / jnp.maximum(num_steps, 1) ** 0.5),
        prior_precision=_given(prior_precision, defaults.PRIOR_PRECISION),
        damping=_given(damping, 0.0),
        tempering=_given(tempering, 1.0),
        augmentation_factor=_given(augmentation_factor, _FIRST_COLDNESS),
        # It sets the noise of the first step alone, after which the data replace it.
        initial_curvature=_given(initial_curvature, 1.0),
        deterministic=deterministic,
        rank=_given(rank, _RANK),
        prior_mean=prior_mean,
    )

    def init(params: Tree) -> State:
        diagonal, additions = split(algorithm.init(params))
        leaves = {leaf_name(path): widen(leaf) for path, leaf in by_path(params).items()}
        if not leaves:
            # `optax.tree_map_params` passes no leaves, and needs one where the additions stand.
            return ExtendedState(diagonal, jnp.zeros(()))
        centres = {name: adaptation.first_centre(leaf) for name, leaf in leaves.items()}
        if prior_precision is None:
            anchors = adaptation.first_precisions(leaves, additions.centres)
            additions = additions._replace(
                anchors=anchors, precisions=_times(anchors, record.augmentation_factor(diagonal))
            )
        return join(diagonal, additions._replace(centres=centres | additions.centres))

    def update(
        updates: Tree, state: Any, params: Tree = None, *, curvature: Tree = None, **unused: Any
    ) -> tuple[Tree, State]:
        view, current = read(state), algorithm
        if augmentation_factor is None:
            coldness = record.augmentation_factor(split(state)[0])
            current = dataclasses.replace(algorithm, augmentation_factor=coldness)
        rate = algorithm.curvature_rate
        if initial_curvature is None:
            tau = arguments.at_step(algorithm.tempering, view.steps)
            rate = _debiased(rate, tau, view.steps - view.skipped)
        rates = Rates(algorithm.momentum, rate, _RELATIVE_DAMPING if damping is None else None)
        direction, squared_length, state = current.step(updates, state, params, curvature, rates)
        extent = step_size.extent(view, params)
        if learning_rate is None:
            alpha = step_size.rate(view.steps, num_steps, extent, squared_length, rates.momentum)
        else:
            alpha = arguments.at_step(learning_rate, view.steps)
        updates = jax.tree.map(lambda x: -jnp.asarray(alpha, x.dtype) * x, direction)
        return updates, _adapted(
            state, params, num_steps, extent, adapts_coldness=augmentation_factor is None
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _given(value: Any, choice: Any) -> Any:
    return choice if value is None else value


def _debiased(rate: chex.Numeric, tempering: chex.Numeric, taken: jax.Array) -> jax.Array:
    """The β₂ that makes s a weighted mean of the ĥ so far, with no share for its first value."""
    forgetting = jnp.clip(tempering * rate, 1e-12, 1)
    debiased = forgetting / -jnp.expm1((taken + 1) * jnp.log1p(-forgetting))
    return jnp.where(tempering > 0, jnp.minimum(debiased, 1) / tempering, rate)


def _adapted(
    state: State, params: Tree, num_steps: chex.Numeric, extent: jax.Array, *, adapts_coldness: bool
) -> State:
    """The state with ρ and the learnt precisions moved on, at every few steps."""
    view, means, (diagonal, additions) = read(state), by_path(params), split(state)
    coldness, precisions = record.augmentation_factor(diagonal), additions.precisions
    leaves = {
        leaf_name(path): (leaf, jnp.asarray(means[path])) for path, leaf in view.leaves.items()
    }

    def rate(time_constant: float) -> jax.Array:
        return jnp.minimum(_ADAPTATION_PERIOD / (time_constant * num_steps), 1)

    def adapt() -> tuple[jax.Array, dict[str, jax.Array]]:
        moved = coldness
        if adapts_coldness:
            moved = adaptation.better_coldness(
                coldness, list(view.leaves.values()), extent, rate(_COLDNESS_TIME)
            )
        if not additions.anchors:
            return moved, precisions
        prior_rate = jnp.where(view.steps > _PRIOR_DELAY * num_steps, rate(_PRIOR_TIME), 0)
        learnt = adaptation.better_precisions(
            precisions, _times(additions.anchors, coldness), leaves, prior_rate
        )
        # The prior cools with the data, so that ρ changes the noise and not the weight decay.
        return moved, _times(learnt, moved / coldness)

    is_due = (view.steps % _ADAPTATION_PERIOD == 1) & (view.steps > view.skipped)
    coldness, precisions = lax.cond(is_due, adapt, lambda: (coldness, precisions))
    diagonal = record.with_augmentation_factor(diagonal, coldness)
    return join(diagonal, additions._replace(precisions=precisions))


def _times(precisions: dict[str, jax.Array], factor: jax.Array) -> dict[str, jax.Array]:
    return {name: value * factor.astype(value.dtype) for name, value in precisions.items()}
