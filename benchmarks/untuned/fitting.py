"""Trains a network for either kind of target, calibrates it, and predicts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import vogn_optax as vo
from benchmarks import methods, training
from benchmarks.data import Examples
from benchmarks.methods import Method, State, Tree
from benchmarks.runner import Settings
from benchmarks.untuned.tasks import Task


class _EitherTarget(Method):
    def loss(self, params: Tree, batch: Tree, statistics: Tree) -> tuple[jax.Array, Tree]:
        if jnp.issubdtype(batch[1].dtype, jnp.integer):
            return super().loss(params, batch, statistics)
        means, noise = self.apply(statistics, params, batch[0])
        return -jax.scipy.stats.norm.logpdf(batch[1], means, noise).mean(), statistics


class Adam(_EitherTarget, methods.Adam):
    def posterior(self, state: State) -> vo.Gaussian:
        return vo.Gaussian(state.params, optax.tree.zeros_like(state.params))


class Tuned(_EitherTarget, methods.Vogn):
    """`vo.vogn` with the settings of a trial."""


class Auto(_EitherTarget, methods.Vogn):
    def optimizer(self) -> optax.GradientTransformation:
        return vo.auto_vogn(self.data_size, self.steps)


METHODS = {"adam": Adam, "tuned": functools.partial(Tuned, rank=16), "auto": Auto}


def train(
    task: Task,
    name: str,
    settings: Settings,
    seed: int,
    examples: Examples,
    size: int | None = None,
) -> tuple[Any, jax.tree_util.Partial]:
    """The posterior and the model, after training on the first `size` examples."""
    size, rng = size or len(examples.y), np.random.default_rng(seed)
    count = task.steps * task.batch_size
    order = np.concatenate([rng.permutation(size) for _ in range(-(-count // size))])
    batches = order[:count].reshape(task.steps, -1).astype("i4")
    method = jax.tree.map(jnp.float32, METHODS[name](task.model, settings, size, task.steps))
    statistics = training.initial_variables(task.model, seed, examples.x[:1])
    state, examples = _start(method, statistics.pop("params"), statistics), jax.device_put(examples)
    key = jax.random.fold_in(jax.random.key(seed), 1)
    # A scan saves the cost of each call, but makes XLA's CPU convolutions ten times slower.
    for rows in batches[:, None] if statistics else [batches]:
        state, key = _steps(method, state, key, examples, rows)
    blank = method.replace(settings={})
    return _posterior(method, state), jax.tree_util.Partial(Method.apply, blank, state.statistics)


@functools.cache
def predictor(samples: int) -> Any:
    """`fn(key, q, apply_fn, x)`, compiled once for all the runs of a task."""
    return vo.predict(lambda params, apply_fn, x: apply_fn(params, x), samples)


@jax.jit
def _start(method: Method, params: Tree, statistics: Tree) -> State:
    return method.init(params, statistics, None)


@jax.jit
def _steps(
    method: Method, state: State, key: jax.Array, examples: Examples, rows: jax.Array
) -> Any:
    def step(carry: Any, rows: jax.Array) -> Any:
        key, step_key = jax.random.split(carry[1])
        return (method.step(step_key, carry[0], examples.take(rows)), key), None

    return jax.lax.scan(step, (state, key), rows)[0]


@jax.jit
def _posterior(method: Any, state: State) -> Any:
    return method.posterior(state)
