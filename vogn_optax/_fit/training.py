"""How a large network is fitted: an optimizer trains Gaussians, and `calibrate` adjusts them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from tqdm import tqdm

from vogn_optax._data.examples import Examples, shuffled_batches, unweighted
from vogn_optax._distributions.diagonal import Gaussian
from vogn_optax._fit.checkpoints import Checkpoints
from vogn_optax._fit.options import FitOptions
from vogn_optax._fit.problem import Outline, Problem, capacity
from vogn_optax._optimizer.keywords import with_keywords
from vogn_optax._optimizer.posterior import posterior
from vogn_optax._optimizer.tree import states_in
from vogn_optax._prediction.calibrate import calibrate
from vogn_optax._prediction.draws import stack
from vogn_optax._training.adapter import Parts, model_estimator
from vogn_optax._training.auto import auto_vogn
from vogn_optax._training.estimator import Options
from vogn_optax._training.step import optax_update, take_step
from vogn_optax._training.tracking import track_posterior
from vogn_optax._util.jit_arrays import jit_arrays, quick_jit_arrays
from vogn_optax._util.trees import Tree, take

# A regression's noise follows the residuals at this rate, from a first value to a least one.
_NOISE_RATE, _FIRST_NOISE, _LEAST_NOISE = 0.02, 0.5, 1e-3
_VALIDATION_BATCH, _CALIBRATION_DRAWS = 256, 16
# An ensemble's members, the most weights that each may have, and the examples that one needs.
_ENSEMBLE, _ENSEMBLE_WEIGHTS, _ENSEMBLE_EXAMPLES = 4, 10**7, 2048


def train_network(
    key: jax.Array,
    problem: Problem,
    model: Outline,
    data: Examples | Iterator[Examples],
    options: FitOptions,
    checkpoints: Checkpoints,
) -> tuple[Any, Tree, jax.Array]:
    """The members' posteriors, states and levels, each stacked. `data` is in its own units."""
    size = data.size if isinstance(data, Examples) else options.data_size or 0
    if isinstance(data, Examples):
        batch_size = options.batch_size or min(max(capacity(size) // 32, 32), 128, capacity(size))
        data = shuffled_batches(data, batch_size, np.asarray(jax.random.key_data(key)))
    first, start = next(data), options.start
    means = (start._posteriors.mean, start._draws.state) if start and start._posteriors else None
    epochs = 20 * (55_000 / size) ** 0.25 / (2 if means else 1)
    steps = options.num_steps or max(math.ceil(epochs * size / first.size), 300)
    members = options.num_members or _num_members(problem, model, size, checkpoints.is_format_3)
    tx, sizes = _optimizer(options, model, size, steps), np.array([size, steps], "f")
    shares = 1 if problem.mesh is None else problem.mesh.size

    def prepared(batch: Examples) -> Examples:
        rows = -(-max(batch.size, first.size) // shares) * shares
        batch = batch if rows == batch.size else batch.resized(rows)
        return problem.scaling.examples(options.likelihood, batch)

    run = _start(key, problem, tx, sizes, prepared(first).resized(1), members, means)
    settings = {"method": "training", "data_size": size, "num_steps": steps}
    done, run = checkpoints.resume(problem, run, _first_network, first, **settings)
    batches, losses = itertools.islice(itertools.chain([first], data), done, steps), list[Any]()
    with tqdm(
        total=steps, initial=done, desc="fit", unit="step", disable=not options.progress
    ) as bar:
        for batch in batches:
            run, loss = _step(
                key, np.int32(done), problem, tx, sizes, run, prepared(batch), options.train_samples
            )
            # One step in flight keeps the devices busy; more can deadlock CPU collectives.
            losses = [*jax.device_get(losses[-1:]), loss]
            done += 1
            if done % 50 == 0 or done == steps:
                bar.set_postfix(loss=f"{losses[0]:.3g}", refresh=False)
                _check_finite(losses[0], run[0], done)
            bar.update()
            checkpoints.keep(done, done - 1, steps, run)
    if done < steps:
        raise ValueError(
            f"The batches ended after {done} of {steps} steps. Pass num_steps={done}, or data "
            "that can be read again, such as a list or a DataLoader, or drop data_size."
        )
    params, opt_state, (state, variance) = jax.device_get(run)
    read = _point_mass if options.num_samples == 0 else posterior
    qs = [read(*take((opt_state, params), i)) for i in range(members)]
    return stack(qs), jax.tree.map(jnp.asarray, state), jnp.sqrt(variance)


def calibrated(
    key: jax.Array, problem: Problem, members: tuple[Any, ...], validation: Examples, at_mean: bool
) -> tuple[Any, Tree, jax.Array]:
    """Each of the stacked `members` with its own width and level."""
    (qs, state, levels), (x, y, mask, _), found = members, unweighted(validation), []
    for i, level in enumerate(levels):
        found.append(
            calibrate(
                key,
                take(qs, i),
                Partial(_evaluate, problem._replace(mesh=None), take(state, i), level),
                x,
                y,
                likelihood=problem.likelihood,
                num_samples=0 if at_mean else max(_CALIBRATION_DRAWS // len(levels), 2),
                batch_size=_VALIDATION_BATCH,
                mask=mask,
            )
        )
    factors = jnp.array([factor for _, factor in found])
    return stack([q for q, _ in found]), state, jax.vmap(jnp.multiply)(levels, factors)


def _num_members(problem: Problem, model: Outline, size: int, is_format_3: bool) -> int:
    """A regression's doubt away from its data lies in how its members differ, at any size."""
    doublings = max(capacity(size) // _ENSEMBLE_EXAMPLES, 1).bit_length() - 1
    if model.size >= _ENSEMBLE_WEIGHTS or (is_format_3 and doublings):
        return 1
    # A classifier gives up one member each time its data double, which makes up for the loss.
    return max(_ENSEMBLE - doublings, 1) if problem.likelihood.has_classes else _ENSEMBLE


def _optimizer(options: FitOptions, model: Outline, size: int, steps: int) -> Any:
    """`auto_vogn` stays a function. The step builds it, and so serves sizes of any value."""
    given = options.optimizer
    if given is None or getattr(given, "func", given) is auto_vogn:
        return given or auto_vogn
    tx = given(size, steps) if callable(given) else given
    try:
        if states_in(jax.eval_shape(tx.init, model.params)):
            return tx
        update = with_keywords(tx).update
        jax.eval_shape(lambda p: update(p, tx.init(p), p, value=0.0), model.params)
    except (TypeError, AttributeError) as error:
        raise ValueError(
            "fit gives its optimizer a gradient, the parameters and the loss, and this one needs "
            "something else, as lbfgs and lookahead do. Choose another, or train in a loop of your "
            "own and call laplace."
        ) from error
    return tx if options.num_samples == 0 else track_posterior(tx, size)


def _check_finite(loss: Any, params: Tree, done: int) -> None:
    """VOGN skips a batch whose loss is not a number, so only the weights can show divergence."""
    if not (np.isfinite(loss) or all(np.isfinite(x).all() for x in jax.tree.leaves(params))):
        raise ValueError(f"Training diverged within {done} steps. Lower the learning rate.")


def _point_mass(opt_state: Tree, params: Tree) -> Gaussian:
    return Gaussian(params, jax.tree.map(jnp.zeros_like, params))


def _member_keys(key: jax.Array, index: Any, count: int) -> jax.Array:
    return jax.random.split(jax.random.fold_in(jax.random.fold_in(key, 2**31), index), count)


def _built(tx: Any, sizes: Any) -> Any:
    return tx(*sizes) if callable(tx) else tx


def _first_network(run: Tree) -> tuple[Any, ...]:
    params, (state, variance) = take(jax.device_get((run[0], run[2])), 0)
    return params, state, 1.0, np.sqrt(variance)


@quick_jit_arrays
def _start(
    key: jax.Array, problem: Problem, tx: Any, sizes: Any, batch: Examples, count: int, start: Any
) -> Any:
    def one(index: jax.Array) -> Any:
        params, state = problem.network.init(jax.random.fold_in(key, index), batch.inputs)
        if start is not None:
            given = take(start, index % len(jax.tree.leaves(start)[0]))
            if list(map(jnp.shape, jax.tree.leaves(given[0]))) != list(
                map(jnp.shape, jax.tree.leaves(params))
            ):
                raise ValueError(
                    "start is a fit of another model. Pass the same one, or drop start."
                )
            params, state = given
        variance = jnp.ones(())
        if problem.likelihood.fits_noise and problem.likelihood.is_continuous:
            variance = jnp.full(batch.targets.shape[1:][-1:], _FIRST_NOISE**2, variance.dtype)
        return params, _built(tx, sizes).init(params), (state, variance)

    return jax.lax.map(one, jnp.arange(count))


@jit_arrays
def _step(
    key: jax.Array,
    index: Any,
    problem: Problem,
    tx: Any,
    sizes: Any,
    run: Any,
    batch: Examples,
    num_samples: int | None,
) -> Any:
    count = len(run[2][1])
    # Members take a device each if they can, and otherwise every one splits its batch.
    splits_batch = problem.mesh is not None and count % problem.mesh.size > 0
    options = Options(num_samples=num_samples, mesh=problem.mesh if splits_batch else None)
    estimator = model_estimator(options, has_aux=False, batched_aux=False, sync_batch_norm=True)

    def one(whole: Any, own: Any) -> Any:
        (problem, sizes, batch), (key, (params, opt_state, state)) = whole, own
        parts = Parts(_loss, params, state, problem, has_key=False)
        update, built = optax_update(params, opt_state), _built(tx, sizes)
        if states_in(opt_state):
            (params, opt_state), m = take_step(
                estimator, built, update, key, params, opt_state, batch, parts
            )
        else:
            m = estimator.gradient(key, _point_mass(opt_state, params), batch, parts, weights=None)
            params, opt_state = update(with_keywords(built), m, value=m.loss)
        return (params, opt_state, m.aux.state), m.loss

    keys, whole = _member_keys(key, index, count), (problem, sizes, batch)
    if count == 1:
        run, losses = take(one(whole, take((keys, run), 0)), None)
    else:
        spread = problem._replace(mesh=None) if splits_batch else problem
        run, losses = spread.over_members(one, whole, (keys, run), together=False)
    return run, losses.mean()


def _loss(parts: Parts, batch: Examples, key: jax.Array, axes: Any) -> tuple[jax.Array, Tree]:
    problem, (state, variance) = parts.constants, parts.state
    outputs, state = problem.network.train(parts.params, state, batch.inputs, key, axes)
    likelihood, level = problem.likelihood, jnp.sqrt(variance)
    if likelihood.fits_noise:
        scaled = problem.scaling.outputs(likelihood, jax.lax.stop_gradient(outputs), 1, level)
        scores = likelihood.level_score(scaled, batch.targets, batch.mask)
        slope = (scores.T * batch.weights).T.reshape(-1, *variance.shape).mean(0)
        least = _LEAST_NOISE if likelihood.is_continuous else likelihood.level_range()[0]
        variance = jnp.maximum(variance * (1 + _NOISE_RATE * slope), least**2)
    return problem.losses(outputs, batch, 1, level).mean(), (state, variance)


def _evaluate(problem: Problem, state: Tree, level: Any, params: Tree, x: Tree) -> Tree:
    outputs = problem.network.evaluate(params, state, x)
    return problem.scaling.outputs(problem.likelihood, outputs, 1, level)
