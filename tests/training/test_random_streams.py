"""Every example, layer, call and step has its own random numbers, in every adapter."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import vogn_optax as vo
from tests.oracles import assert_close, normal
from tests.training.frameworks import KEY, recording

TX = recording(vo.vogn(0.0, 3, deterministic=True))
ROWS = jnp.eye(3)


def linen_state(model, *streams):
    variables = jax.jit(model.init)(dict.fromkeys(("params", *streams), KEY), ROWS)
    return vo.linen.TrainState.create(
        apply_fn=model.apply, params=variables.pop("params"), variables=variables, tx=TX
    )


def by_example(rows, masks):
    """A loss whose averaged aux shows the masks of each example."""
    return rows.mean(), rows[0][:, None] * jnp.ravel(jnp.stack(masks) == 0)


def assert_distinct(step, count):
    """`step(key)` gives that aux, with `count` masks of 64 for each example."""
    masks = np.reshape([step(key) for key in jax.random.split(KEY)], (-1, 64)) > 0
    assert len(np.unique(masks, axis=0)) == len(masks) == 2 * len(ROWS) * count
    assert 0.4 < masks.mean() < 0.6


def scanned(stream, split):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            drop = nn.Dropout(0.5, deterministic=False, rng_collection=stream)
            return nn.Dense(3)(x), drop(jnp.ones(64))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            assert self.has_rng("dropout") or self.is_initializing()
            stack = nn.scan(Layer, variable_broadcast="params", split_rngs=split, length=2)
            return stack()(x, None)[1]

    return Model()


@pytest.mark.parametrize(
    ("stream", "options"),
    [("dropout", {}), ("noise", {}), ("noise", {"rngs": {"noise": jax.random.PRNGKey(1)}})],
)
def test_scanned_linen_layers(stream, options):
    def loss_fn(model, rows):
        return by_example(rows, [model(rows, **options), model(rows)])

    state = linen_state(scanned(stream, {"params": False, stream: True}), stream)
    step = vo.linen.make_train_step(loss_fn, has_aux=True)
    assert_distinct(lambda key: step(key, state, ROWS)[1][1], 4)


def test_linen_falls_back_on_params_and_reaches_nnx_behind_the_bridge():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            def drop(module, x):
                return nn.Dropout(0.5, deterministic=False)(x)

            nn.Dense(1)(x)
            mapped = nn.vmap(drop, variable_axes={}, split_rngs={"params": True})
            bridged = nnx.bridge.to_linen(nnx.Dropout, 0.5, rng_collection="other")
            return [*mapped(self, jnp.ones((2, 64))), bridged(jnp.ones(64))]

    step = vo.linen.make_train_step(lambda model, x: by_example(x, model(x)), has_aux=True)
    state = linen_state(Model(), "other")
    assert_distinct(lambda key: step(key, state, ROWS)[1][1], 3)


def test_nnx_streams_in_the_model_and_among_the_arguments():
    def loss_fn(model, rows, rngs):
        drop, ones = model.layers[1], jnp.ones(64)
        return by_example(rows, [drop(ones), drop(ones), drop(ones, rngs=rngs)])

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(1, 1, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    step = vo.nnx.make_train_step(loss_fn, has_aux=True)
    assert_distinct(lambda key: step(key, model, optimizer, ROWS, rngs)[1], 3)


def test_equinox_draws_from_the_key_of_its_loss():
    def loss_fn(model, rows, key):
        return by_example(rows, [model[1](jnp.ones(64), key=key)])

    model = jnp.ones(1), eqx.nn.Dropout(0.5)
    opt_state = TX.init(eqx.filter(model, eqx.is_array))
    step = vo.equinox.make_train_step(loss_fn, TX, has_aux=True, has_rng=True)
    assert_distinct(lambda key: step(key, model, opt_state, ROWS)[2][1], 1)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_drop_connect_under_remat_has_the_gradient_of_its_own_masks(impl):
    class DropConnect(nn.Module):
        @nn.compact
        def __call__(self, x):
            weight = self.param("weight", lambda _: normal(0, 3, 16))
            mask = jax.random.bernoulli(self.make_rng("dropout"), 0.5, weight.shape)
            return jnp.sin(x @ (weight * mask)), mask

    def loss_fn(model, rows):
        y, mask = model(rows)
        return y.sum(1).mean(), rows[0][:, None] * mask

    state = linen_state(nn.remat(DropConnect)(), "dropout")
    step = vo.linen.make_train_step(loss_fn, has_aux=True)
    new, (_, masks) = step(jax.random.key(0, impl=impl), state, ROWS)
    # Example i reads row i alone, so row i of the moments is its own.
    grad = np.cos(state.params["weight"]) * (masks > 0)
    assert_close(new.opt_state[0][:2], ([grad / 3], [grad**2 / 3]))
