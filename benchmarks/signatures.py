"""A few numbers from the code that the benchmarks run, on a problem that takes no time to train."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import vogn_optax as vo
from benchmarks import training
from benchmarks.data import Examples
from benchmarks.methods import Tree
from benchmarks.training import Fit, Protocol

_SETTINGS = {
    "learning_rate": 0.01,
    "l2": 0.01,
    "dropout_rate": 0.3,
    "strength": 10,
    "stddev_rate": 0.05,
    "initial_stddev": 0.1,
    "prior_precision": 10,
    "augmentation_factor": 10,
    "initial_hessian": 0.3,
    "hessian_rate": 0.01,
}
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
PROTOCOL = Protocol(_Tiny(), side=2, batch_size=16, epochs=14, samples=2)


def train(method: str, seed: int = 0, params: Tree = None, prior: Tree = None) -> Fit:
    """Every rank runs the same code, so rank 2 stands for them all. VOGN keeps its defaults."""
    method = "rank2" if method.startswith("rank") else method
    settings = {"learning_rate": 1e-3} if method in ("ogn", "vogn", "rank2") else _SETTINGS
    return training.train(PROTOCOL, method, settings, seed, EXAMPLES, params, prior)


def of_fit(fit: Fit) -> list[float]:
    return rounded(training.predict(fit, EXAMPLES.x[:1], PROTOCOL.samples))


@functools.cache
def of_method(method: str) -> list[float]:
    return of_fit(train(method))


@functools.cache
def of_network(model: nn.Module, side: int) -> list[float]:
    """The first outputs under fixed weights, which compile much faster than drawn ones."""
    x = np.sin(np.arange(side**2, dtype="f4")).reshape(1, side, side, 1)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), x, False))
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda s: rng.uniform(-0.3, 0.3, s.shape).astype("f4"), shapes)
    logits, _ = jax.jit(lambda v: model.apply(v, x, True, mutable=True))(variables)
    return rounded(logits[0, :2])


@functools.cache
def of_calibrate() -> list[float]:
    """The width and the temperature that it finds for a posterior that is too wide and too sure."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3)).astype("f4")
    labels = np.argmax(x + rng.gumbel(size=x.shape), -1)
    q = vo.Gaussian(3 * np.eye(3, dtype="f4"), np.ones((3, 3), "f4"))
    q, temperature = vo.calibrate(
        jax.random.key(0), q, lambda w, x: x @ w, x, labels, num_samples=8
    )
    return rounded([q.stddev[0, 0], temperature])


def rounded(values: jax.typing.ArrayLike) -> list[float]:
    return [round(float(value), 6) for value in np.ravel(values)]
