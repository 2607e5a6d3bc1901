"""Compiles and times each method's whole step on one model."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import vogn_optax as vo
from benchmarks import clock, methods, training
from benchmarks.methods import Method, Tree

# Timing starts at this step of a run twice as long. Whatever is done every few steps is due there.
LATE, LEAST_ROUNDS = 6400, 4
# The steps of a round. Methods with such rare work take 16, for 64 in a row at least.
_STEPS = {"adam": 8, "muon": 4, "vogn": 4}


class EveryStep(methods.tracked(Method, period=1)):
    """It estimates the curvature in every step."""


class GaussNewton(EveryStep):
    def batch_loss(self, model: Callable[..., jax.Array], batch: Tree) -> jax.Array:
        return vo.likelihoods.Categorical().nll(model(batch[0], True), batch[1]).mean()


METHODS = training.KINDS | {"adam": Method, "tracked": methods.tracked(Method)}
METHODS |= {"squared": EveryStep, "gauss-newton": GaussNewton}
_RATE = {"learning_rate": 1e-4}
_SETTINGS = {"auto": {}, "muon": _RATE | {"weight_decay": 0.1}}


class Workload(NamedTuple):
    """A model and the shape of its batch of inputs."""

    model: nn.Module
    shape: tuple[int, ...]
    start: Callable[..., Tree] = training.initial_variables

    def operands(self) -> tuple[Tree, Tree, Tree]:
        """Random parameters, the other variables, and a random batch."""
        rng = np.random.default_rng(0)
        if size := getattr(getattr(self.model, "base", self.model), "vocabulary", 0):
            x, y = rng.integers(size, size=(2, *self.shape), dtype="i4")
        else:
            x, y = rng.standard_normal(self.shape, "f4"), np.arange(self.shape[0], dtype="i4") % 10
        variables = self.start(self.model, 0, x[:1])
        return variables.pop("params"), variables, jax.device_put((x, y))


class Cost(NamedTuple):
    """A step's mean seconds, its program's bytes, the optimizer state's bytes, and its text."""

    seconds: float
    bytes: int
    compile_seconds: float
    state_bytes: int
    hlo: Callable[[], str]


def build(name: str, workload: Workload) -> Method:
    return METHODS[name](workload.model, _SETTINGS.get(name, _RATE), 50_000, 2 * LATE)


def measure(workload: Workload, names: list[str], seconds: float, cpu: bool) -> dict[str, Cost]:
    """Each method's cost, from about `seconds` of steps or more. With 0 they are only compiled."""
    costs, steppers = {}, {}
    operands = (workload.operands if seconds else lambda: jax.eval_shape(workload.operands))()
    for name in names:
        method, key = build(name, workload), jax.random.PRNGKey(0)
        init = jax.jit(method.init)
        state = (init if seconds else init.eval_shape)(*operands[:2], None)
        lower = functools.partial(method.lower, key, state, operands[2])
        compiled, compile_seconds = clock.timed(lambda lower=lower: lower().compile(), cpu)
        measured = clock.memory(compiled), compile_seconds, size(state.opt_state)
        costs[name] = Cost(math.nan, *measured, compiled.as_text)
        if seconds:
            steppers[name] = _stepper(method, state, operands[2], _STEPS.get(name, 16))
    if not seconds:
        return costs
    first = clock.in_turn(steppers, LEAST_ROUNDS, cpu)
    more = clock.in_turn(steppers, LEAST_ROUNDS * int(seconds / np.sum([*first.values()])), cpu)
    means = {name: np.mean([*first[name], *more[name]]) / _STEPS.get(name, 16) for name in names}
    return {name: cost._replace(seconds=means[name]) for name, cost in costs.items()}


def size(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def late(method: Method, state: Any, batch: Tree, beyond: int = 0) -> Any:
    """The state after one step, with each counter that it has advanced set `beyond` `LATE`."""

    def wound(old: jax.Array, new: jax.Array) -> jax.Array:
        is_counter = jnp.issubdtype(new.dtype, jnp.integer) and np.all(new == old + 1)
        return 0 * new + LATE + beyond if is_counter else new

    return jax.tree.map(wound, state, method.advance(jax.random.PRNGKey(0), state, batch))


def _stepper(method: Method, state: Any, batch: Tree, count: int) -> Callable[[], Any]:
    """A function that trains on for one round."""
    state, keys = late(method, state, batch), itertools.cycle(training.keys(0, 1000))

    def train_on() -> Any:
        nonlocal state
        steps = zip(itertools.islice(keys, count), itertools.repeat(batch))
        state = training.run(method, state, steps)
        return state

    return train_on
