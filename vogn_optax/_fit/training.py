"""With much data, each member is a Gaussian that an optimizer trains and `calibrate` adjusts."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from tqdm import tqdm

from vogn_optax._distributions.likelihoods import Normal
from vogn_optax._fit.data import Pair, resized
from vogn_optax._fit.problem import Problem
from vogn_optax._optimizer.auto import auto_vogn
from vogn_optax._optimizer.posterior import posterior
from vogn_optax._prediction.calibrate import calibrate
from vogn_optax._prediction.members import Draws, draws_from, outputs_of, stack, take
from vogn_optax._training.adapter import Parts, model_estimator
from vogn_optax._training.estimator import Options
from vogn_optax._training.step import optax_update, take_step
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import Tree

# A regression's noise follows the residuals at this rate, from a first value to a least one.
_NOISE_RATE, _FIRST_NOISE, _LEAST_NOISE = 0.02, 0.5, 1e-3
_CHECKPOINTS, _VALIDATION_BATCH = 20, 256
_ENSEMBLE_FACTORS = np.geomspace(0.5, 2, 29)


def train_members(
    key: jax.Array,
    problem: Problem,
    batches: Iterator[Pair],
    *,
    optimizer: optax.GradientTransformation | None,
    data_size: int,
    num_steps: int,
    num_members: int,
    start: tuple[Tree, Tree] | None,
    checkpoint: Any,
    settings: dict[str, Any],
    progress: bool,
) -> tuple[Any, Tree, jax.Array]:
    """The members' posteriors, states and levels, each stacked."""
    first, sizes = next(batches), np.array([data_size, num_steps], np.float32)
    shares = 1 if problem.mesh is None else problem.mesh.size
    batch_size = -(-len(first[1]) // shares) * shares
    run = _start(key, problem, optimizer, sizes, resized(first, 1), num_members, start)
    done, losses = 0, list[Any]()
    if checkpoint is not None:
        from vogn_optax._storage.fitted import keep_run, resume_run

        done, run = resume_run(checkpoint, run, settings)
    batches = itertools.islice(itertools.chain([first], batches), done, num_steps)
    with tqdm(total=num_steps, initial=done, desc="fit", unit="step", disable=not progress) as bar:
        for batch in batches:
            if len(batch[1]) < batch_size or len(batch[1]) % shares:
                batch = resized(batch, max(batch_size, -(-len(batch[1]) // shares) * shares))
            run, loss = _step(key, np.int32(done), problem, optimizer, sizes, run, batch)
            # One step in flight keeps the devices busy; more can deadlock CPU collectives.
            losses = [*jax.device_get(losses[-1:]), loss]
            done += 1
            if done % 50 == 0:
                bar.set_postfix(loss=f"{losses[0]:.3g}", refresh=False)
            bar.update()
            if checkpoint is not None and done * _CHECKPOINTS % num_steps < _CHECKPOINTS:
                keep_run(checkpoint, done, run, settings)
    if done < num_steps:
        raise ValueError(
            f"The batches ended after {done} of {num_steps} steps. Pass num_steps={done}, or data "
            "that can be read again, such as a list or a DataLoader, or drop data_size."
        )
    params, opt_state, (state, variance) = jax.device_get(run)
    qs = [posterior(*take((opt_state, params), i)) for i in range(num_members)]
    return stack(qs), jax.tree.map(jnp.asarray, state), jnp.sqrt(variance)


def calibrated(
    key: jax.Array, problem: Problem, source: tuple[Any, ...], validation: Pair, count: int
) -> tuple[Any, Tree, jax.Array]:
    """Each member with its own width and level, and then one factor on all the levels."""
    (qs, state, levels), found = source, []
    for i, level in enumerate(levels):
        apply_fn = Partial(_evaluate, problem._replace(mesh=None), take(state, i), level)
        found.append(
            calibrate(
                key,
                take(qs, i),
                apply_fn,
                *validation,
                likelihood=_of_outputs(problem),
                num_samples=max(count // len(levels), 2),
                batch_size=_VALIDATION_BATCH,
            )
        )
    qs = stack([q for q, _ in found])
    levels = jax.vmap(jnp.multiply)(levels, jnp.array([factor for _, factor in found]))
    if len(levels) > 1:
        # Members that are calibrated one by one are too unsure together.
        draws, scores = draws_from(key, qs, state, levels, count), 0
        for first in range(0, len(validation[1]), _VALIDATION_BATCH):
            rows = slice(first, first + _VALIDATION_BATCH)
            scores += _scores(problem._replace(mesh=None), draws, take(validation, rows))
        levels *= _ENSEMBLE_FACTORS[np.argmax(scores - abs(np.log(_ENSEMBLE_FACTORS)))]
    return qs, state, levels


@jit_arrays
def _start(
    key: jax.Array, problem: Problem, tx: Any, sizes: Any, pair: Pair, count: int, start: Any
) -> Any:
    def one(index: jax.Array) -> Any:
        x = problem.scaling.inputs(pair[0])
        params, state = problem.network.init(jax.random.fold_in(key, index), x)
        if start is not None:
            params, state = take(start, index % len(jax.tree.leaves(start)[0]))
        variance = jnp.ones(())
        if _fits_noise(problem):
            variance = jnp.full(pair[1].shape[1:][-1:], _FIRST_NOISE**2, variance.dtype)
        return params, (tx or auto_vogn(*sizes)).init(params), (state, variance)

    return jax.lax.map(one, jnp.arange(count))


@jit_arrays
def _step(
    key: jax.Array, index: Any, problem: Problem, tx: Any, sizes: Any, run: Any, batch: Pair
) -> Any:
    count = len(run[2][1])
    # Members take a device each if they can, and otherwise every one splits its batch.
    splits_batch = problem.mesh is not None and count % problem.mesh.size > 0
    estimator = model_estimator(
        Options(mesh=problem.mesh if splits_batch else None),
        has_aux=False,
        batched_aux=False,
        sync_batch_norm=True,
    )

    def one(whole: Any, own: Any) -> Any:
        (problem, sizes, batch), (key, (params, opt_state, state)) = whole, own
        parts, update = (
            Parts(_loss, params, state, problem, has_key=False),
            optax_update(params, opt_state),
        )
        (params, opt_state), m = take_step(
            estimator, tx or auto_vogn(*sizes), update, key, params, opt_state, batch, parts
        )
        return (params, opt_state, m.aux.state), m.loss

    keys = jax.random.split(jax.random.fold_in(jax.random.fold_in(key, 2**31), index), count)
    whole = problem, sizes, batch
    if count == 1:
        run, losses = take(one(whole, take((keys, run), 0)), None)
    else:
        spread = problem._replace(mesh=None) if splits_batch else problem
        run, losses = spread.over_members(one, whole, (keys, run), together=False)
    return run, losses.mean()


def _loss(parts: Parts, batch: Pair, key: jax.Array, axes: Any) -> tuple[jax.Array, Tree]:
    problem, (state, variance), (x, y) = parts.constants, parts.state, batch
    outputs, state = problem.network.train(
        parts.params, state, problem.scaling.inputs(x), key, axes
    )
    level = jnp.sqrt(variance)
    if _fits_noise(problem):
        means, noise = scaled = problem.scaling.outputs(problem.likelihood, outputs, 1, level)
        errors = jnp.where(problem.likelihood.counted(scaled, y), ((y - means) / noise) ** 2, 1)
        ratio = errors.reshape(-1, *variance.shape).mean(0)
        variance = jnp.maximum(variance * (1 + _NOISE_RATE * (ratio - 1)), _LEAST_NOISE**2)
    return problem.losses(outputs, y, 1, level).mean(), (state, variance)


def _fits_noise(problem: Problem) -> bool:
    return isinstance(problem.likelihood, Normal) and problem.likelihood.noise is None


def _of_outputs(problem: Problem) -> Any:
    """The likelihood of scaled outputs, which hold any stated noise."""
    is_normal = isinstance(problem.likelihood, Normal)
    return Normal(ignore=problem.likelihood.ignore) if is_normal else problem.likelihood


def _evaluate(problem: Problem, state: Tree, level: Any, params: Tree, x: Tree) -> Tree:
    outputs = problem.network.evaluate(params, state, problem.scaling.inputs(x))
    return problem.scaling.outputs(problem.likelihood, outputs, 1, level)


@jit_arrays
def _scores(problem: Problem, draws: Draws, pair: Pair) -> jax.Array:
    """The mixture's log-likelihood under each of the factors."""
    likelihood = problem.likelihood
    outputs = outputs_of(problem.network.evaluate, likelihood, problem.scaling, draws, pair[0])

    def score(factor: jax.Array) -> jax.Array:
        each = jax.vmap(lambda o: likelihood.log_prob(likelihood.at_level(o, factor), pair[1]))
        return jax.nn.logsumexp(each(outputs), 0).sum()

    return jax.lax.map(score, jnp.asarray(_ENSEMBLE_FACTORS))
