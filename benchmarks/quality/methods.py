"""Every training method behind one interface. Settings may be traced, so trials compile once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

import vogn_optax as vo
from benchmarks import bayes_by_backprop as bbb
from benchmarks.quality.ivon import IVON
from benchmarks.quality.models import Dropout
from benchmarks.quality.task import Batch, Task, point_estimated
from vogn_optax._optimizer import defaults

Settings = dict[str, Any]

# Written into each run's settings, so that a stored result never outlives a change of default.
DEFAULTS = {
    "prior_precision": defaults.PRIOR_PRECISION,
    "damping": defaults.DAMPING,
    "curvature_rate": defaults.CURVATURE_RATE,
    "initial_curvature": defaults.INITIAL_CURVATURE,
}


def grid(names: str, *trials: tuple[float, ...], **fixed: float) -> list[Settings]:
    """Settings for each tuple of values of the space-separated `names`, over the `fixed` ones."""
    chosen = [dict(zip(names.split(), values, strict=True)) for values in trials]
    return [trial | {k: v for k, v in fixed.items() if k not in trial} for trial in chosen]


class State(NamedTuple):
    params: Any
    opt_state: Any
    stats: Any


class Fit(NamedTuple):
    """What prediction needs. With neither `stddev` nor `dropout_rate` it is one network."""

    mean: Any
    stats: Any
    stddev: Any = None
    dropout_rate: Any = None
    temperature: float = 1.0
    linearised: bool = False


class Method(NamedTuple):
    init: Callable[[Any, Any], State]
    step: Callable[[State, jax.Array, Batch], State]
    fit: Callable[[State], Fit]


def _descend(tx: optax.GradientTransformation, state: State, grad: Any, stats: Any) -> State:
    updates, opt_state = tx.update(grad, state.opt_state, state.params)
    return State(optax.apply_updates(state.params, updates), opt_state, stats)


def adam(task: Task, settings: Settings) -> Method:
    """Adam, with an L2 penalty if `weight_decay` is set and MC-dropout if `dropout_rate` is."""
    tx = optax.adam(task.schedule(settings["learning_rate"]))
    if "weight_decay" in settings:
        penalty = optax.add_decayed_weights(
            settings["weight_decay"], lambda p: jax.tree.map(lambda x: not x, point_estimated(p))
        )
        tx = optax.chain(penalty, tx)
    rate = settings.get("dropout_rate")

    def step(state: State, key: jax.Array, batch: Batch) -> State:
        dropout = None if rate is None else Dropout(key, rate)
        grad, stats = jax.grad(task.loss, has_aux=True)(state.params, batch, state.stats, dropout)
        return _descend(tx, state, grad, stats)

    return Method(
        lambda params, stats: State(params, tx.init(params), stats),
        step,
        lambda state: Fit(state.params, state.stats, dropout_rate=rate),
    )


def bayes_by_backprop(task: Task, settings: Settings) -> Method:
    tx = optax.adam(task.schedule(settings["learning_rate"]))
    data_size = task.data_size * settings["augmentation_factor"]

    def init(params: Any, stats: Any) -> State:
        q = bbb.init(params, settings["initial_stddev"])
        return State(q, tx.init(q), stats)

    def step(state: State, key: jax.Array, batch: Batch) -> State:
        free = point_estimated(state.params.mean)
        prior_mean = jax.tree.map(lambda _: 0.0, free)
        prior_stddev = jax.tree.map(
            lambda wide: 100.0 if wide else settings["prior_precision"] ** -0.5, free
        )

        # VOGN's own sampler, so that step times compare the methods and not their noise.
        noise = vo.sample(
            key, vo.Gaussian(*(optax.tree.full_like(state.params.mean, c) for c in (0, 1)))
        )

        def negative_elbo(q: bbb.Variational) -> jax.Array:
            weights = jax.tree.map(lambda m, s, e: m + s * e, q.mean, q.stddev, noise)
            kl = bbb.kl_divergence(q, prior_mean, prior_stddev)
            return task.loss(weights, batch, state.stats)[0] + kl / data_size

        return _descend(tx, state, jax.grad(negative_elbo)(state.params), state.stats)

    return Method(init, step, lambda s: Fit(s.params.mean, s.stats, s.params.stddev))


def ivon(task: Task, settings: Settings) -> Method:
    schedule = task.schedule(settings["learning_rate"])
    optimizer = IVON(
        task.data_size * settings["augmentation_factor"],
        settings["weight_decay"],
        settings["initial_hessian"],
        settings["hessian_rate"],
    )

    def step(state: State, key: jax.Array, batch: Batch) -> State:
        weights = vo.sample(key, vo.Gaussian(state.params, optimizer.stddev(state.opt_state)))
        grad, stats = jax.grad(task.loss, has_aux=True)(weights, batch, state.stats)
        opt_state, mean = optimizer.update(
            state.opt_state, state.params, weights, grad, schedule(state.opt_state.count)
        )
        return State(mean, opt_state, stats)

    return Method(
        lambda params, stats: State(params, optimizer.init(params), stats),
        step,
        lambda state: Fit(state.params, state.stats, optimizer.stddev(state.opt_state)),
    )


def vogn(task: Task, settings: Settings, num_samples: int = 1) -> Method:
    """VOGN, with `settings` as the arguments of `vo.vogn`; OGN if `num_samples` is 0."""
    arguments = {**settings, "learning_rate": task.schedule(settings["learning_rate"])}
    tx = vo.vogn(data_size=task.data_size, deterministic=point_estimated, **arguments)
    estimate = vo.monte_carlo(vo.grad_moments(task.example_loss, has_aux=True), num_samples)

    def step(state: State, key: jax.Array, batch: Batch) -> State:
        m = estimate(key, vo.posterior(state.opt_state, state.params), batch, state.stats)
        updates, opt_state = tx.update(m.grad, state.opt_state, state.params, curvature=m.curvature)
        return State(optax.apply_updates(state.params, updates), opt_state, m.aux)

    def fit(state: State) -> Fit:
        stddev = vo.posterior(state.opt_state, state.params).stddev if num_samples else None
        return Fit(state.params, state.stats, stddev)

    return Method(lambda params, stats: State(params, tx.init(params), stats), step, fit)


METHODS: dict[str, Callable[[Task, Settings], Method]] = {
    "adam": adam,
    "adam_l2": adam,
    "dropout": adam,
    "bbb": bayes_by_backprop,
    "ivon": ivon,
    "ogn": functools.partial(vogn, num_samples=0),
    "vogn": vogn,
    "vogn_k2": functools.partial(vogn, num_samples=2),
    "vogn_k4": functools.partial(vogn, num_samples=4),
}
