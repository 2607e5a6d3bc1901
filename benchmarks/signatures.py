"""A few numbers from the code that the benchmarks run, on a problem that takes no time to train.

They are read at the mean weights and from marginal widths, which no choice of a basis changes.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import vogn_optax as vo
from benchmarks import methods, training
from benchmarks.data import Examples
from benchmarks.methods import Tree
from benchmarks.training import Fit, Task

_BASELINE = {"learning_rate": 0.01, "l2": 0.01, "weight_decay": 0.1, "dropout_rate": 0.3}
_BASELINE |= {"strength": 10, "stddev_rate": 0.05, "initial_stddev": 0.1, "prior_precision": 10}
_BASELINE |= {"augmentation_factor": 10, "initial_hessian": 0.3, "hessian_rate": 0.01}
_VOGN = {"learning_rate": 1e-3}
# A rank of 2 is less than the layers' sizes, as 16 is in a real network.
_SETTINGS = {"auto": {}, "vogn": _VOGN, "ogn": _VOGN, "authors": _VOGN}
_SETTINGS["rank16"] = _VOGN | {"rank": 2}
_rng = np.random.default_rng(0)
EXAMPLES = Examples(
    _rng.normal(size=(64, 2, 2, 1)).astype("f4"), _rng.integers(3, size=64, dtype="i4")
)


class _Tiny(nn.Module):
    """One layer of each kind that the benchmarks' networks have."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.BatchNorm(not train)(nn.Conv(3, (2, 2), use_bias=False)(x))
        x = nn.Dense(4, use_bias=False)(jnp.tanh(x).mean((1, 2)))
        return nn.Dense(3)(x)


# Enough steps for a basis to be refreshed twice.
TASK = Task(_Tiny(), None, (2, 2, 1), steps=56, batch_size=16)


def train(method: str, seed: int = 0, *start: Tree, task: Task = TASK) -> Fit:
    return training.train(task, method, _SETTINGS.get(method, _BASELINE), seed, EXAMPLES, *start)


def of_fit(fit: Fit) -> list[float]:
    mean = fit.method.mean(fit.state)
    numbers = rounded(_logits({"params": mean, **fit.state.variables}))
    if isinstance(fit.method, methods.Posterior):
        numbers += of_width(fit.method.compiled("posterior", fit.state))
    return numbers


@jax.jit
def _logits(variables: Tree) -> jax.Array:
    return TASK.model.apply(variables, EXAMPLES.x[:1], False)


def of_width(q: Tree) -> list[float]:
    stddevs = jax.tree.leaves(jax.jit(lambda q: q.stddev)(q))
    return rounded(10 * np.concatenate([np.ravel(leaf) for leaf in stddevs]).mean())


@functools.cache
def of_method(method: str, is_pretrained: bool) -> list[float]:
    return of_fit(train(method, task=TASK._replace(is_pretrained=is_pretrained)))


@functools.cache
def of_task(task: Task) -> list[float]:
    """The run's sizes, and the first outputs under fixed weights, which need no initialiser."""
    x = np.sin(np.arange(2 * np.prod(task.shape), dtype="f4")).reshape(2, *task.shape)
    x = (2 + x).astype("i4") if hasattr(task.model, "vocabulary") else x
    shapes = jax.eval_shape(lambda: task.model.init(jax.random.key(0), x, False))
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda s: rng.uniform(-0.3, 0.3, s.shape).astype("f4"), shapes)
    outputs, _ = jax.jit(lambda v: task.model.apply(v, x, True, mutable=["batch_stats"]))(variables)
    return [task.steps, task.batch_size, task.samples, *rounded(np.ravel(outputs)[:2])]


@functools.cache
def of_novelty() -> list[float]:
    logits = 3 * np.sin(np.arange(24, dtype="f4") ** 2).reshape(4, 2, 3)
    return rounded(vo.metrics.novelty(logits))


@functools.cache
def of_calibrate() -> list[float]:
    """The width and the temperature that it finds for a posterior that is too wide and too sure."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3)).astype("f4")
    labels = np.argmax(x + rng.gumbel(size=x.shape), -1)
    q = vo.Gaussian(3 * np.eye(3, dtype="f4"), np.full((3, 3), 2, "f4"))
    q, temperature = vo.calibrate(jax.random.key(0), q, lambda w, x: x @ w, x, labels)
    return rounded([q.stddev[0, 0], temperature])


@functools.cache
def of_softening() -> list[float]:
    """What it fits to draws that are too sure, and that disagree more on some inputs."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(500, 3))
    labels = np.argmax(logits + rng.gumbel(size=logits.shape), -1)
    draws = np.float32(2 * logits + 0.1 * rng.random((500, 1)) * rng.normal(size=(8, 500, 3)))
    return rounded(jax.jit(vo.soften)(draws, vo.fit_softening(draws, labels))[0, :3, 0])


def rounded(values: jax.typing.ArrayLike) -> list[float]:
    return [round(float(value), 6) for value in np.ravel(values)]
