"""Every further kind of fitted model that commit 82f52cd could save, in format_3_fits.zip.

The archive also holds a checkpoint of a fit under way. It was written once:

    git worktree add ../released 82f52cd
    PYTHONPATH=$PWD/../released python tests/storage/sample_fits_3.py
"""

import functools
import shutil
import tempfile
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx

import vogn_optax as vo
from vogn_optax.likelihoods import Bernoulli, Categorical, Normal, Poisson

KEY, ADAM = jax.random.key(0), optax.adam(0.03)
X = np.sin(np.arange(144, dtype=np.float32).reshape(72, 2) ** 2)
TABLE = pd.DataFrame([50, 6e4] + [20, 4e4] * X, columns=["age", "income"])
REALS = 100 + 20 * (X[:, 0] - X[:, 1]) + 3 * np.cos(np.arange(72, dtype=np.float32))
CLASSES = (X[:, 0] > 0).astype(int)


class Exponential(vo.likelihoods.Likelihood):
    def log_density(self, log_rates, waits):
        return log_rates - jnp.exp(log_rates) * waits

    def sample(self, key, log_rates):
        return jax.random.exponential(key, log_rates.shape) / jnp.exp(log_rates)

    def mean(self, log_rates):
        return jnp.exp(-log_rates)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2)(nn.BatchNorm(not train, momentum=0.9)(x))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.last = nnx.BatchNorm(2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)

    def __call__(self, x):
        return self.last(self.norm(x))


class Equinox(eqx.Module):
    layers: list

    def __init__(self, key):
        self.layers = [eqx.nn.BatchNorm(2, "rows", mode="batch"), eqx.nn.Linear(2, 2, key=key)]

    def __call__(self, x, state):
        x, state = self.layers[0](x, state)
        return self.layers[1](x), state


def init_fn(outputs, key):
    first, second = jax.random.split(key)
    return {
        "body": jax.random.normal(first, (2, 3)),
        "head": jax.random.normal(second, (3, outputs)),
    }


def net(params, x):
    return jnp.tanh(x @ params["body"]) @ params["head"]


def flat_net(params, x):
    return net(params, x)[:, 0]


def noisy_net(params, x):
    outputs = net(params, x)
    return outputs[:, 0], jax.nn.softplus(outputs[:, 1])


def shifted_net(params, x, state):
    return net(params, x - state["centre"])


MODULES = {"linen": Linen(), "nnx": Nnx, "equinox": eqx.nn.make_with_state(Equinox)}
# Each one's function, its number of outputs, its likelihood, inputs and targets, and its options.
FITS = {
    "narrowed": (net, 2, Categorical(), TABLE, CLASSES, {"num_members": 4, "num_steps": 400}),
    "counts": (net, 1, Poisson(), X, np.round(REALS / 10), {}),
    "two_outputs": (net, 2, Normal(ignore=-1), TABLE, np.c_[REALS, REALS[::-1] / 100], {}),
    "learnt_noise": (noisy_net, 2, Normal(), X, REALS, {}),
    "stated_noise": (net, 1, Normal(2.0), TABLE, REALS, {}),
    "own_likelihood": (flat_net, 1, Exponential(), X, REALS / 100, {}),
    "calibrated_counts": (
        *(net, 1, Poisson(), X, np.round(REALS / 10)),
        {"optimizer": ADAM, "validation": (X[:16], np.arange(16.0) ** 2 % 31)},
    ),
    "posterior": (shifted_net, 2, Bernoulli(), X, X > 0, {}),
    **{name: (None, 2, Categorical(), X, CLASSES, {"optimizer": ADAM}) for name in MODULES},
}


def fit(name):
    apply_fn, outputs, likelihood, x, y, options = FITS[name]
    init = functools.partial(init_fn, outputs)
    if name == "posterior":
        qs = [vo.Gaussian(init(k), jax.tree.map(abs, init(KEY))) for k in jax.random.split(KEY)]
        options = {"level": 1.5, "state": {"centre": jnp.ones(2)}, "num_samples": 4}
        return vo.Fitted.from_posterior(KEY, qs, apply_fn, likelihood=likelihood, **options)
    options = {"num_members": 2, "num_samples": 8, "num_steps": 48, "progress": False} | options
    if name in MODULES:
        return getattr(vo, name).fit(KEY, MODULES[name], (x, y), likelihood=likelihood, **options)
    return vo.fit(KEY, init, apply_fn, (x, y), likelihood=likelihood, **options)


def load(name, path):
    if name in MODULES:
        return getattr(vo, name).load(path, MODULES[name])
    return vo.load(path, FITS[name][0])


def answers(name, fitted):
    x, y = (data[:8] for data in FITS[name][3:5])
    x = x[x.columns[::-1]] if isinstance(x, pd.DataFrame) else x
    found = {"predict": fitted.predict(x), "log_prob": fitted.log_prob(x, y)}
    found |= {"level": fitted.level, "outputs": jax.tree.leaves(fitted.outputs(x))}
    if isinstance(fitted.likelihood, Normal):
        found["interval"] = fitted.interval(x)
    return {name: np.array(value) for name, value in found.items()}


def checkpointed_fit(folder):
    """Its narrow first column was left in its units, and its checkpoint does not say so."""
    options = {"optimizer": ADAM, "num_steps": 40, "num_samples": 8, "progress": False}
    data = X * [0.5, 1] + [2, 0], REALS
    init = functools.partial(init_fn, 1)
    return vo.fit(KEY, init, net, data, likelihood=Normal(), checkpoint=folder, **options)


def main():
    print("Writing with", vo.__file__)
    with tempfile.TemporaryDirectory() as folder:
        for name in FITS:
            fitted = fit(name)
            fitted.save(Path(folder, name))
            np.savez(Path(folder, f"{name}.npz"), **answers(name, fitted))
        means = [q.mean["head"] for q in checkpointed_fit(Path(folder, "run")).posteriors]
        np.save(Path(folder, "run.npy"), means)
        shutil.rmtree(Path(folder, "run", "step_40"))
        shutil.make_archive(Path(__file__).parents[1] / "data" / "format_3_fits", "zip", folder)


if __name__ == "__main__":
    main()
