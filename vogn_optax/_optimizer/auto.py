"""VOGN with every setting chosen from the run itself. `docs/method.md` gives the rules."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from vogn_optax._optimizer import adaptation, arguments, defaults, scales, whitening
from vogn_optax._optimizer.algorithm import Algorithm
from vogn_optax._optimizer.arguments import Mask
from vogn_optax._optimizer.keywords import Measure
from vogn_optax._optimizer.leaves import Leaf, Run, Settings
from vogn_optax._optimizer.movement import divided, pushed
from vogn_optax._optimizer.observation import Observation, observed, searched, with_less_guess
from vogn_optax._util.checks import check_number
from vogn_optax._util.grouping import leafwise
from vogn_optax._util.trees import Tree, widen

_RANK = 16
# β₂ is this over the root of the run's length.
_FORGETTING = 0.32
# The decay holds a weight of its leaf's scale this many standard errors short of its best fit,
# for each unit of `adaptation.regularisation`.
_DECAY = 0.35
# With a handful of examples it would flatten a network before that has found their signal. So it
# has a bound, and comes in over this share of the run.
_MOST_DECAY, _DECAY_DELAY = 0.035, 0.2
# The searches and the adaptation change slowly, so they run at every few steps.
_PERIOD, _SKETCH_DECAY = 5, 0.95
# `vogn`'s step has no set length. It stays stable with this momentum, and with this share of each
# leaf's mean s as a damping of the step alone.
_PLAIN_MOMENTUM, _PLAIN_DAMPING = 0.7, 0.5
# An intercept or a linear model's coefficients may lie far from their start. A large matrix does
# not.
_FEW_WEIGHTS = 256


class _Rates(NamedTuple):
    """The scalars of one step: α, β₁, β₂, and the loss's factor at the last step and now."""

    step: chex.Numeric
    momentum: chex.Numeric
    curvature: chex.Numeric
    former_factor: chex.Numeric
    loss_factor: chex.Numeric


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

    The mean moves by a whitened step, whose length follows each leaf's scale. The weight decay and
    the coldness ρ follow the share of the weights that the data do not determine. The loss is one
    example's negative log-likelihood. A constant factor on it is found in the ready-made steps, and
    where `update` is given `batch_loss=` and `batch=`, as for `track_posterior`. Follow it with
    `calibrate`.

    Args:
        data_size: The number of training examples.
        num_steps: The length of the run. The step shrinks to 0 by then. Later steps are short.
        learning_rate: This and the other keywords are those of `vogn`. One that is given is used
            as `vogn` would use it, in place of the automatic choice. This one selects its step.
        momentum: As for `vogn`.
        curvature_rate: As for `vogn`.
        prior_precision: As for `vogn`. Its pull then replaces the weight decay.
        damping: As for `vogn`.
        tempering: As for `vogn`.
        augmentation_factor: As for `vogn`. Set it to 1 for the posterior of Bayes' rule.
        initial_curvature: As for `vogn`.
        deterministic: As for `vogn`.
        rank: As for `vogn`.
        prior_mean: The weights to fine-tune from, such as `params`. Pretrained leaves then take
            short steps and decay towards these values. A leaf counts as new if it has None here,
            or values that are constant or freshly drawn, as a head's and LoRA's are.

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
    is_plain, is_stated = learning_rate is not None, prior_precision is not None
    if is_plain:
        check_number("learning_rate", arguments.at_step(learning_rate, 0))
    algorithm = Algorithm(
        data_size=data_size,
        momentum=_given(momentum, _PLAIN_MOMENTUM if is_plain else defaults.MOMENTUM),
        curvature_rate=_given(curvature_rate, _FORGETTING / jnp.maximum(num_steps, 1) ** 0.5),
        prior_precision=_given(prior_precision, 1.0),
        damping=_given(damping, 0.0),
        tempering=_given(tempering, 1.0),
        augmentation_factor=_given(augmentation_factor, 1.0),
        # It sets the noise of the first step alone, after which the data replace it.
        initial_curvature=_given(initial_curvature, 1.0),
        deterministic=deterministic,
        rank=_given(rank, _RANK),
        prior_mean=prior_mean,
    )

    def start(run: Run, params: Tree) -> Run:
        if augmentation_factor is None:
            has_pull = is_stated or is_plain
            run = run.with_settings(coldness=adaptation.coldness(run, 1, has_pull=has_pull))
        leaves = list(run.leaves.values())
        if is_stated:
            zeros = (jnp.zeros((), leaf.curvature.dtype) for leaf in leaves)
            priors = [
                leaf.first._replace(mean=_given(leaf.first.mean, zero))
                for leaf, zero in zip(leaves, zeros, strict=True)
            ]
        else:
            values = [widen(x) for x in jax.tree.leaves(params)]
            priors = scales.first_priors(
                leaves, values, adaptation.relative_precision(run, is_plain)
            )
        return run.with_leaves([x._replace(first=p) for x, p in zip(leaves, priors, strict=True)])

    def step(
        run: Run,
        seen: list[Observation],
        is_usable: jax.Array,
        kept: chex.Numeric,
        measure: Measure | None,
    ) -> tuple[list[jax.Array], Run]:
        rate = kept * algorithm.curvature_rate
        factors: tuple[chex.Numeric, chex.Numeric] = (1.0, 1.0)
        if initial_curvature is None:
            former = adaptation.factor(run._replace(steps=run.steps - 1))
            run = adaptation.probed(run, measure, algorithm.curvature_rate) if measure else run
            factors, taken = (former, adaptation.factor(run)), run.steps - run.skipped
            rate = _debiased(algorithm.curvature_rate, run.settings.tempering, taken)
            rate *= jnp.where(taken > 0, kept, 1)
        items: list[Any] = list(zip(run.leaves.values(), seen, strict=True))
        options: list[float | None]
        if is_plain:
            alpha = arguments.at_step(learning_rate, run.steps)
            move, options = _plain_steps, [_PLAIN_DAMPING if damping is None else 0]
        else:
            alpha = whitening.step_length(run.steps, num_steps, adaptation.has_ample_data(run))
            floor, is_fine_tuned = None if damping is None else 0, prior_mean is not None
            move, options = _whitened_steps, [floor, _centred_share(run), is_fine_tuned]
            items = [(*item, x) for item, x in zip(items, _decays(run, num_steps), strict=True)]
        rates = _Rates(alpha, algorithm.momentum, rate, *factors)
        leaves, updates = zip(*move(items, run.settings, rates, is_usable, *options), strict=True)
        run = with_less_guess(run.with_leaves(list(leaves)), rate, is_usable)

        def slow_work() -> Run:
            pairs = zip(leaves, (own.grad for own in seen), strict=True)
            return adaptation.adapted(
                run.with_leaves(_searched(pairs)),
                [own.mean for own in seen],
                is_plain=is_plain,
                adapts_coldness=augmentation_factor is None,
            )

        is_due = is_usable & ((run.steps - run.skipped) % _PERIOD == 0)
        return list(updates), _if_due(is_due, slow_work, run)

    spare = {
        "coldness": augmentation_factor,
        "prior_share": prior_precision,
        "loss_ratio": initial_curvature,
    }
    learnt = tuple(name for name, value in spare.items() if value is None)
    return algorithm.transformation(step, start=start, learnt=learnt)


def _observed(
    leaf: Leaf, seen: Observation, settings: Settings, rates: _Rates, is_usable: jax.Array
) -> tuple[Leaf, jax.Array, _Rates]:
    """The leaf with its new s; the gradient of the true likelihood; the rates in their dtype."""
    rates = _Rates(*(jnp.asarray(x, leaf.curvature.dtype) for x in rates))
    # m and s are restated under the new factor, so that a wrong one leaves no trace in them.
    change = rates.former_factor / rates.loss_factor
    leaf = leaf._replace(momentum=change * leaf.momentum, curvature=change**2 * leaf.curvature)
    grad, square = (jnp.asarray(x, leaf.curvature.dtype) / rates.loss_factor for x in seen[1:])
    leaf = observed(leaf, square / rates.loss_factor, settings, rates.curvature, is_usable)
    return leaf, grad, rates


@leafwise
def _plain_steps(
    leaf: Leaf,
    seen: Observation,
    settings: Settings,
    rates: _Rates,
    is_usable: jax.Array,
    relative_damping: float,
) -> tuple[Leaf, jax.Array]:
    leaf, grad, rates = _observed(leaf, seen, settings, rates, is_usable)
    damping = relative_damping * leaf.curvature.mean()
    leaf = pushed(leaf, grad + leaf.pull(settings, seen.mean), rates.momentum, is_usable)
    return leaf, -rates.step * divided(leaf, leaf.damped_curvature(settings) + damping, is_usable)


@leafwise
def _whitened_steps(
    leaf: Leaf,
    seen: Observation,
    decay: jax.Array | None,
    settings: Settings,
    rates: _Rates,
    is_usable: jax.Array,
    floor: float | None,
    centred_share: float,
    is_fine_tuned: bool,
) -> tuple[Leaf, jax.Array]:
    leaf, force, rates = _observed(leaf, seen, settings, rates, is_usable)
    settings, scale = leaf.typed(settings), scales.present_scale(leaf, seen.mean, centred_share)
    is_stated = True if leaf.first.anchor is None else leaf.task and leaf.task.is_set
    curvature, shrinkage = leaf.curvature + settings.damping, None
    if decay is not None:
        unit = scales.decay_scale(scale, leaf.curvature.shape, is_fine_tuned)
        strength = jnp.where(leaf.sampled, decay.astype(scale.dtype) / unit, 0)
        shrinkage = strength * (jnp.asarray(seen.mean, scale.dtype) - _given(leaf.first.mean, 0))
    if is_stated is not None:
        # A stated prior pulls through the momentum, so that Bayes' rule keeps its fixed point.
        force += jnp.where(is_stated, leaf.pull(settings, seen.mean), 0)
        curvature += jnp.where(is_stated, leaf.decay(settings), 0)
        shrinkage = None if shrinkage is None else jnp.where(is_stated, 0, shrinkage)
    leaf = pushed(leaf, force, rates.momentum, is_usable)
    # Nesterov's look ahead, as a mean of gradients.
    gradient = (1 - rates.momentum) * (rates.momentum * leaf.momentum + force)
    # A factor above 1 may be no more than a poor fit so far, so it must not embolden the step.
    caution = jnp.maximum(rates.loss_factor, 1)
    gradient, curvature = caution * gradient, caution**2 * curvature
    if leaf.curvature.ndim < 2 or leaf.curvature.size <= _FEW_WEIGHTS:
        scale = scales.present_scale(leaf, seen.mean, centred_share, leaf.agreement(rates.momentum))
    update = whitening.whitened(
        leaf, gradient, curvature, shrinkage, scale, rates.step, settings.data_size, floor
    )
    return leaf, jnp.where(is_usable, update, 0)


_searched = leafwise(lambda leaf, grad: searched(leaf, grad, jnp.ones((), bool), _SKETCH_DECAY))


def _decays(run: Run, num_steps: chex.Numeric) -> list[jax.Array | None]:
    """Each leaf's decay. Biases and gains have none, and a stated prior replaces it."""
    settings, sizes = run.settings, [leaf.curvature.size for leaf in run.leaves.values()]
    if settings.prior_share is None:
        return [None] * len(sizes)
    strength = adaptation.regularisation(settings.prior_share)
    decay = jnp.minimum(_DECAY * strength * settings.data_size**-0.5, _MOST_DECAY)
    decay *= settings.tempering * jnp.minimum(run.steps / (_DECAY_DELAY * num_steps), 1)
    return [
        decay
        if leaf.first.anchor is not None and (leaf.curvature.ndim > 1 or 2 * size > sum(sizes))
        else None
        for leaf, size in zip(run.leaves.values(), sizes, strict=True)
    ]


def _centred_share(run: Run) -> float:
    """Halfway between a new leaf's share of the step and a pretrained one's, on a log scale."""
    centres = (leaf.first.mean for leaf in run.leaves.values())
    return max(sum(x is not None and x.ndim > 1 for x in centres), 1) ** -0.5


def _if_due(is_due: jax.Array, work: Any, run: Run) -> Run:
    """`work()` or else `run`. Only what the work changes passes through the branches."""

    def changing(run: Run) -> Tree:
        return run.settings, [(x.search, x.first.precision) for x in run.leaves.values()]

    settings, parts = lax.cond(is_due, lambda: changing(work()), lambda: changing(run))
    leaves = [
        leaf._replace(search=search, first=leaf.first._replace(precision=precision))
        for leaf, (search, precision) in zip(run.leaves.values(), parts, strict=True)
    ]
    return run.with_leaves(leaves)._replace(settings=settings)


def _given(value: Any, choice: Any) -> Any:
    return choice if value is None else value


def _debiased(rate: chex.Numeric, tempering: chex.Numeric, taken: jax.Array) -> jax.Array:
    """The β₂ that makes s a weighted mean of the ĥ so far, with no share for its first value."""
    forgetting = jnp.clip(tempering * rate, 1e-12, 1)
    debiased = forgetting / -jnp.expm1((taken + 1) * jnp.log1p(-forgetting))
    return jnp.where(tempering > 0, jnp.minimum(debiased, 1) / tempering, rate)
