"""The small training runs whose states are kept in tests/data, and the ways of storing them.

The stored samples were written from these definitions, so a run must never change. Each evaluates
its gradients at the mean, which keeps the recorded numbers independent of the noise generator.
"""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, serialization

import vogn_optax as vo

FURTHER_STEPS = 3
KEY = jax.random.key(0)


def wave(phase, *shape):
    return jnp.asarray(np.sin(phase + 1.7 * np.arange(np.prod(shape))).reshape(shape), jnp.float32)


def batch(step):
    return wave(step, 6, 2) ** 3 + wave(2 * step, 6, 1), wave(step + 0.5, 6, 2)


def squared_error(outputs, targets):
    return jnp.mean(jnp.sum((outputs - targets) ** 2, -1)) / 2


class Run(NamedTuple):
    """A fresh state, its step, and how to read (opt_state, params, variables) from a state."""

    fresh: Any
    step: Callable
    parts: Callable
    # Gives a state the prior that the run trains under, or with `None` only room for one.
    set_prior: Callable = lambda state, prior: state
    stored_steps: int = 5
    # False for auto_vogn, track_posterior and 16-bit weights, whose steps are free to improve.
    has_fixed_steps: bool = True

    def train(self, state, first, count):
        for step in range(first, first + count):
            state = self.step(state, batch(step))
        return state

    def start(self):
        params = self.parts(self.fresh)[1]
        mean = jax.tree.map(lambda x: 0.3 - x / 2, params)
        stddev = jax.tree.map(lambda x: 0.2 + x**2, params)
        return self.set_prior(self.fresh, vo.Gaussian(mean, stddev))

    def numbers(self, state):
        """Everything that a user reads from a state, as one vector."""
        return np.asarray(_numbers(*self.parts(state)))


@jax.jit
def _numbers(opt_state, params, variables):
    found = [*vo.posterior(opt_state, params), *vo.prior(opt_state, params), variables]
    return jnp.concatenate([x.ravel().astype(float) for x in jax.tree.leaves(found)])


class Attention(NamedTuple):
    """One of its fields is named like that of NNX's wrapper."""

    query: Any
    value: Any
    key: Any


class Layer(NamedTuple):
    """Its fields are not in alphabetical order, so reading them by position would swap them."""

    weight: Any
    gate: Any


class Box(NamedTuple):
    value: Any


def _plain_run(tx, params, forward):
    step = vo.make_train_step(
        lambda p, example: squared_error(forward(p, example[0]), example[1]), tx, num_samples=0
    )
    return Run(
        (params, tx.init(params)),
        lambda state, batch: tuple(step(KEY, *state, batch)[:2]),
        lambda state: (state[1], state[0], None),
    )


def _layers(outputs=2):
    body = {"w": wave(1, 2, 3), "b": wave(2, 3)}
    return {"body": body, "head": [wave(3, 3, outputs), wave(4, outputs)]}


def _layers_run(tx, params=None):
    params = params or _layers()

    def forward(p, x):
        return jnp.tanh(x @ p["body"]["w"] + p["body"]["b"]) @ p["head"][0] + p["head"][1]

    return _plain_run(tx, params, forward)


def partition():
    optimizers = {
        "body": vo.vogn(0.01, 50, curvature_rate=0.1),
        "head": vo.vogn(0.02, 50, curvature_rate=0.2, prior_precision=3),
        "bias": optax.adam(0.05),
    }
    return _layers_run(optax.partition(optimizers, {"body": "body", "head": ["head", "bias"]}))


def injected():
    return _layers_run(
        optax.inject_hyperparams(vo.vogn)(
            optax.linear_schedule(0.02, 0.005, 10),
            50,
            momentum=optax.linear_schedule(0.5, 0.9, 10),
            curvature_rate=0.1,
        )
    )


def fields_named_value():
    params = {"mix": Attention(wave(1, 2, 2), wave(2, 2, 2), wave(3, 2, 2)), "out": Box(wave(4, 2))}

    def forward(p, x):
        query, value, key = p["mix"]
        return jnp.tanh(x @ query) * (x @ key) + x @ value + p["out"].value

    return _plain_run(vo.vogn(0.01, 50, curvature_rate=0.1), params, forward)


def prior():
    params = Layer(wave(1, 2, 2), wave(2, 2, 2))

    def forward(p, x):
        return (x @ p.weight) * jnp.tanh(x @ p.gate)

    run = _plain_run(vo.vogn(0.01, 50, curvature_rate=0.1, tempering=0.5), params, forward)
    return run._replace(
        set_prior=lambda state, prior: (state[0], vo.with_prior(state[1], prior, data_size=30))
    )


def _linen_run(make_tx):
    model = nn.Sequential(
        [nn.Dense(3, use_bias=False), nn.BatchNorm(False, momentum=0.8), jnp.tanh, nn.Dense(2)]
    )
    shapes = jax.eval_shape(model.init, KEY, batch(0)[0])
    variables = jax.tree.map(lambda x: 1 + wave(x.size, *x.shape) / 2, shapes)
    tx = make_tx(vo.linen.batch_norm_mask(variables))
    step = vo.linen.make_train_step(lambda f, b: squared_error(f(b[0]), b[1]), num_samples=0)
    fresh = vo.linen.TrainState.create(
        apply_fn=model.apply, params=variables.pop("params"), variables=variables, tx=tx
    )
    return Run(
        fresh.replace(step=jnp.int32(0)),
        lambda state, batch: step(KEY, state, batch)[0],
        lambda state: (state.opt_state, state.params, state.variables),
    )


def linen_batch_norm():
    rate = optax.cosine_decay_schedule(0.01, 20)
    return _linen_run(lambda mask: vo.vogn(rate, 50, curvature_rate=0.1, deterministic=mask))


def _nnx_run(make_tx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(2, 2, use_bias=False, kernel_init=lambda _, s, dtype: wave(1, *s), rngs=rngs),
        nnx.BatchNorm(2, momentum=0.8, rngs=rngs),
        jnp.tanh,
        nnx.Linear(2, 2, kernel_init=lambda _, s, dtype: wave(2, *s), rngs=rngs),
    )
    tx = make_tx(nnx.state(model, nnx.Param), vo.nnx.batch_norm_mask(model))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    fresh = nnx.state((model, optimizer))
    train = vo.nnx.make_train_step(lambda f, b: squared_error(f(b[0]), b[1]), num_samples=0)

    def objects(state):
        copy = nnx.clone((model, optimizer))
        nnx.update(copy, state)
        return copy

    def step(state, batch):
        pair = objects(state)
        train(KEY, *pair, batch)
        return nnx.state(pair)

    def parts(state):
        model, optimizer = objects(state)
        return optimizer.opt_state, nnx.state(model, nnx.Param), nnx.state(model, nnx.BatchStat)

    return Run(fresh, step, parts)


def nnx_batch_norm():
    return _nnx_run(lambda _, mask: vo.vogn(0.01, 50, curvature_rate=0.1, deterministic=mask))


def _after_a_first_task(run):
    """Its basis has been refreshed by the time that it is stored, and its prior has one too."""

    def set_prior(state, prior):
        if prior is not None:
            params, opt_state = run.train(run.fresh, 100, 30)
            prior = vo.next_prior(opt_state, params)
        return state[0], vo.with_prior(state[1], prior)

    return run._replace(set_prior=set_prior, stored_steps=30)


def correlated():
    return _after_a_first_task(_layers_run(vo.vogn(0.01, 50, rank=2, curvature_rate=0.1)))


@functools.cache
def automatic():
    run = _layers_run(vo.auto_vogn(50, 100, rank=2))
    return run._replace(stored_steps=30, has_fixed_steps=False)


def accumulated():
    """Stored between two pieces. Each leaf has a prior of its own, and one has a task's."""
    params = _layers()
    tx = vo.vogn(
        0.01,
        50,
        curvature_rate=0.1,
        prior_precision={"body": {"w": 20.0, "b": 5.0}, "head": 0.5},
        prior_mean={"body": params["body"], "head": None},
        initial_curvature=jax.tree.map(lambda x: 0.5 + x**2, params),
        tempering=optax.linear_schedule(0.3, 1, 10),
        augmentation_factor=2,
    )

    def set_prior(state, prior):
        if prior is not None:
            prior = vo.Gaussian(*({"body": None, "head": [x["head"][0], None]} for x in prior))
        return state[0], vo.with_prior(state[1], prior)

    return _layers_run(vo.accumulate(tx, 2))._replace(set_prior=set_prior)


@functools.cache
def plain_prior_under_a_rank():
    """A stack of matrices, a vector and a scalar. The further steps refresh the basis."""
    params = {"stack": wave(1, 2, 2, 4) ** 3, "head": wave(2, 8), "shift": wave(3)}

    def forward(p, x):
        hidden = jnp.tanh(jnp.einsum("...i,sij->...sj", x, p["stack"]))
        return hidden.reshape(*x.shape[:-1], 8) @ p["head"][:, None] + p["shift"]

    run = _plain_run(vo.vogn(0.002, 50, rank=2, curvature_rate=0.1), params, forward)
    return run._replace(
        set_prior=lambda state, prior: (state[0], vo.with_prior(state[1], prior, data_size=30)),
        stored_steps=24,
    )


@functools.cache
def equinox_regressor():
    model = eqx.nn.MLP(2, 1, 3, 1, jnp.tanh, use_bias=False, key=KEY)
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    params = jax.tree.map(lambda x: wave(x.size, *x.shape), params)
    tx = vo.vogn(0.01, 50, rank=2, curvature_rate=0.1)
    train = vo.equinox.make_train_step(
        lambda f, b: squared_error(jax.vmap(f)(b[0]), b[1]), tx, num_samples=0
    )

    def step(state, batch):
        model, opt_state, _ = train(KEY, eqx.combine(state[0], rest), state[1], batch)
        return eqx.filter(model, eqx.is_inexact_array), opt_state

    return _after_a_first_task(
        Run((params, tx.init(params)), step, lambda state: (state[1], state[0], None))
    )


@functools.cache
def automatic_diagonal_in_16_bits():
    params = _layers()
    params = {
        "body": optax.tree.cast(params["body"], jnp.bfloat16),
        "head": optax.tree.cast(params["head"], jnp.float16),
    }
    run = _layers_run(vo.auto_vogn(50, 100, rank=0), params)
    return run._replace(stored_steps=30, has_fixed_steps=False)


@functools.cache
def automatic_with_stated_priors():
    tx = vo.auto_vogn(50, 100, rank=2, prior_precision=3.0, augmentation_factor=1)

    def set_prior(state, prior):
        if prior is not None:
            prior = vo.Gaussian(*({"body": x["body"], "head": None} for x in prior))
        return state[0], vo.with_prior(state[1], prior)

    run = _layers_run(tx, _layers(outputs=1))
    return run._replace(set_prior=set_prior, stored_steps=30, has_fixed_steps=False)


@functools.cache
def automatic_nnx_fine_tuning():
    run = _nnx_run(
        lambda params, mask: vo.auto_vogn(50, 100, rank=2, prior_mean=params, deterministic=mask)
    )
    return run._replace(stored_steps=30, has_fixed_steps=False)


def tracked():
    """Around Adam, with a vector, a head of one output, and a prior from a first task."""
    run = _layers_run(vo.track_posterior(optax.adam(0.05), 50, rank=2), _layers(outputs=1))
    return _after_a_first_task(run)._replace(has_fixed_steps=False)


def tracked_linen_batch_norm():
    """With the wrapper's own prior and width, and leaves that it leaves out."""
    run = _linen_run(
        lambda mask: vo.track_posterior(optax.adamw(0.05), 50, rank=2, deterministic=mask)
    )
    return run._replace(stored_steps=30, has_fixed_steps=False)


def tracked_nnx_in_pieces():
    """Diagonal, with a stated prior around its first weights, and stored between two pieces."""

    def make_tx(params, _):
        stated = {"prior_precision": 3.0, "prior_mean": params}
        return vo.accumulate(vo.track_posterior(optax.adam(0.05), 50, rank=0, **stated), 2)

    return _nnx_run(make_tx)._replace(stored_steps=31, has_fixed_steps=False)


# The runs that each archive in tests/data holds. A name starts with the number of its format.
ARCHIVES = {
    "1": (linen_batch_norm, nnx_batch_norm, prior, partition, injected, fields_named_value),
    "2": (correlated, automatic),
    "2_more": (
        accumulated,
        plain_prior_under_a_rank,
        equinox_regressor,
        automatic_diagonal_in_16_bits,
        automatic_with_stated_priors,
        automatic_nnx_fine_tuning,
    ),
    "3": (equinox_regressor, automatic, tracked),
    "3_more": (
        tracked_linen_batch_norm,
        tracked_nnx_in_pieces,
        automatic_diagonal_in_16_bits,
        automatic_with_stated_priors,
        automatic_nnx_fine_tuning,
    ),
    "4": (tracked,),
}
# These also hold the models of sample_fits.py.
ARCHIVES_WITH_FITS = ("3", "4")


def _pure(state):
    """Flax's and Python's serializers are given an NNX state as plain dicts."""
    return nnx.to_pure_dict(state) if isinstance(state, nnx.State) else state


def _impure(found, template):
    if not isinstance(template, nnx.State):
        return found
    state = jax.tree.map(lambda x: x, template)
    nnx.replace_by_pure_dict(state, found)
    return state


def to_files(state):
    """The state as three other libraries store it, by the files' suffixes."""
    leaves = io.BytesIO()
    eqx.tree_serialise_leaves(leaves, state)
    plain = jax.device_get(_pure(state))
    if isinstance(plain, vo.linen.TrainState):
        fields = {name: getattr(plain, name) for name in ("step", "params", "opt_state")}
        pickled = fields | {"variables": plain.variables}
    else:
        pickled = plain
    files = {"eqx": leaves.getvalue(), "pickle": pickle.dumps(pickled)}
    return (
        files if has_equinox_module(state) else files | {"msgpack": serialization.to_bytes(plain)}
    )


def has_equinox_module(state):
    """Flax cannot store such a state."""
    return isinstance(state, tuple) and isinstance(state[0], eqx.Module)


def from_file(path, run):
    """The state in a file from `to_files`."""
    if path.suffix == ".eqx":
        # Equinox reads by position, so its template needs room for the prior.
        template = run.set_prior(run.fresh, None)
        return eqx.tree_deserialise_leaves(path, template, vo.equinox.upgrade_filter_spec)
    if path.suffix == ".msgpack":
        # So does Flax's, if the prior has a basis.
        is_rotated = vo.posterior(*run.parts(run.fresh)[:2]).basis
        template = run.set_prior(run.fresh, None) if is_rotated else run.fresh
        return _impure(serialization.from_bytes(_pure(template), path.read_bytes()), template)
    found = pickle.loads(path.read_bytes())
    if isinstance(run.fresh, vo.linen.TrainState):
        return run.fresh.replace(**found)
    return _impure(found, run.fresh)
