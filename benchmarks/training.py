"""The one training loop, and prediction from what it leaves."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import Examples
from benchmarks.methods import METHODS, Method, State, Tree
from benchmarks.runner import Settings

_PREDICTION_BATCH = 500


class Protocol(NamedTuple):
    """What all the methods of one comparison share. `samples` is the draws of one prediction."""

    model: nn.Module
    side: int
    batch_size: int
    epochs: float
    samples: int


class Fit(NamedTuple):
    """A trained network, and the CPU seconds of its steps without compiling."""

    method: Method
    state: State
    seconds: float


@functools.partial(jax.jit, static_argnums=0)
def initial_variables(model: nn.Module, seed: int, x: jax.Array) -> Tree:
    return model.init(jax.random.key(seed), x, False)


def train(
    protocol: Protocol,
    name: str,
    settings: Settings,
    seed: int,
    examples: Examples,
    params: Tree = None,
    prior: Tree = None,
) -> Fit:
    """Trains the method `name`. A seed gives every method the same start and the same batches."""
    rows = batches(protocol, seed, len(examples.y))
    method = METHODS[name](protocol.model, settings, len(examples.y), len(rows))
    statistics = initial_variables(protocol.model, seed, examples.x[:1])
    fresh = statistics.pop("params")
    start = State(fresh if params is None else params, statistics, None, prior)
    return run(method, start, seed, examples, rows)


def batches(protocol: Protocol, seed: int, size: int) -> np.ndarray:
    """The rows of each step's batch."""
    rng, kept = np.random.default_rng(seed), size - size % protocol.batch_size
    order = [rng.permutation(size)[:kept] for _ in range(math.ceil(protocol.epochs))]
    steps = round(size // protocol.batch_size * protocol.epochs)
    return np.reshape(order, (-1, protocol.batch_size))[:steps]


def run(method: Method, start: State, seed: int, examples: Examples, batches: np.ndarray) -> Fit:
    """Takes one step on each batch. `start` needs no optimizer state."""
    method = jax.tree.map(jnp.float32, method)
    state = _init(method, start.params, start.statistics, start.prior)
    key = jax.random.fold_in(jax.random.key(seed), 1)
    # Not a scan: inside one, XLA's CPU convolutions are about ten times slower.
    state, key = jax.block_until_ready(_step(method, state, key, examples.take(batches[0])))
    began = time.process_time()
    for rows in batches[1:]:
        state, key = _step(method, state, key, examples.take(rows))
    return Fit(method, jax.block_until_ready(state), time.process_time() - began)


def predict(fit: Fit, x: np.ndarray, samples: int) -> np.ndarray:
    """Logits shaped (samples, inputs, classes), with one sample if the method draws none."""
    draws = samples if fit.method.stochastic else 1
    return in_batches(lambda key, x: _logits(fit.method, key, fit.state, x), x, draws)


def in_batches(logits_fn: Callable[..., Any], x: np.ndarray, samples: int) -> np.ndarray:
    """`logits_fn(key, x)` under each of `samples` keys, on a few inputs at a time."""
    parts = np.array_split(x, math.ceil(len(x) / _PREDICTION_BATCH))
    keys = jax.random.split(jax.random.key(0), samples)
    return np.array([np.concatenate([logits_fn(key, part) for part in parts]) for key in keys])


@jax.jit
def next_prior(fit: Fit, seed: int, examples: Examples) -> Tree:
    return fit.method.next_prior(jax.random.key(seed), fit.state, examples)


@jax.jit
def _init(method: Method, params: Tree, statistics: Tree, prior: Tree) -> State:
    # A weak type would change in the first step, and the second would compile again.
    return jax.tree.map(
        lambda a: jnp.asarray(a, jnp.result_type(a)), method.init(params, statistics, prior)
    )


@functools.partial(jax.jit, donate_argnums=1)
def _step(method: Method, state: State, key: jax.Array, batch: Examples) -> tuple[State, jax.Array]:
    key, step_key = jax.random.split(key)
    return method.step(step_key, state, batch), key


@jax.jit
def _logits(method: Method, key: jax.Array, state: State, x: jax.Array) -> jax.Array:
    return method.logits(key, state, x)
