"""`clip_norm` against a Python loop that clips each gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import vogn_optax as vo
from tests.curvature.bases import random_bases, rotated_moments_of
from tests.curvature.platforms import plan_for, small_tiles
from tests.curvature.test_memory import BATCH, CASES, shaped, temporaries
from tests.curvature.zoo import ZOO, score
from tests.oracles import assert_close, clipped, loop_grads, median_norm, moments_of, normal

WEIGHTS = np.array([1, 0, 2, 0.5, 1, 0, 3])
PARAMS, X = [normal(0, 3, 8), normal(1, 8)], normal(2, 16, 3)
eight_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


def loss_fn(p, x):
    return (jnp.tanh(x @ p[0]) @ p[1] - x[0]) ** 2


def expected(x=X, weights=None):
    grads = loop_grads(loss_fn, PARAMS, x)
    return moments_of(clipped(grads, 7.0), weights)


@pytest.mark.parametrize(
    ("name", "plan", "options"),
    [
        ("penalty", "cpu", {"microbatch_size": 4}),
        ("embedding_tied_last", "cpu", {}),
        ("scan_layers_sequence", "cpu", {}),
        ("conv_1d", "accelerator", {}),
        ("lora", "cpu", {"method": "vmap"}),
    ],
)
def test_each_kind_of_rule_with_weights_and_a_basis(name, plan, options, x64):
    model, params, batch = ZOO[name][0]()
    grads, bases = loop_grads(model, params, batch), random_bases(params)
    bound = 0.99 * median_norm(grads)
    moments_fn = vo.grad_moments(model, chunk_size=3, clip_norm=bound, **options)
    with plan_for(plan), small_tiles():
        m = jax.jit(moments_fn)(params, batch, weights=WEIGHTS, basis=bases)
    wanted = rotated_moments_of(clipped(grads, bound), bases, WEIGHTS)
    assert_close((m.grad, m.curvature.squares), wanted, 1e-10)
    losses = jax.jit(jax.vmap(model, (None, 0)))(params, batch)
    assert_close(m.loss, np.average(losses, 0, WEIGHTS), 1e-10)


def test_an_outlier_is_bounded_and_an_overflow_is_not_hidden():
    moments_fn = jax.jit(vo.grad_moments(loss_fn, clip_norm=7.0))
    outlying = X.at[0, 0].set(1e6)
    assert_close(moments_fn(PARAMS, outlying)[1:3], expected(outlying), 1e-4)
    assert np.isnan(moments_fn(PARAMS, X.at[0, 0].set(1e25)).curvature[1]).all()


def test_gradients_of_zero_and_a_batch_of_padding():
    moments_fn = jax.jit(vo.grad_moments(lambda w, x: w * x, clip_norm=2.0))
    x = jnp.array([0.0, 1.0, -5.0, np.nan])
    assert_close(moments_fn(1.0, x, weights=jnp.array([1, 1, 1, 0]))[1:3], (-1 / 3, 5 / 3))
    assert_close(moments_fn(1.0, x, weights=jnp.zeros(4, int))[1:3], (0, 0))


@eight_devices
def test_devices_whether_the_compiler_or_the_user_splits_the_batch():
    weights, moments_fn = np.arange(16.0) % 3, vo.grad_moments(loss_fn, clip_norm=7.0)
    wanted = expected(weights=weights)
    explicit = jax.make_mesh((8,), ("data",), (AxisType.Explicit,))
    x, split = jax.device_put((X, weights), NamedSharding(explicit, P("data")))
    assert_close(jax.jit(moments_fn)(PARAMS, x, weights=split)[1:3], wanted, 1e-4)

    def sharded_loss(p, x):
        return (lax.psum(jnp.tanh(x @ p[0]) @ p[1], "model") - x[0]) ** 2

    def local(params, x, weights):
        # The norm must span the devices that share the weights, and no others.
        estimate = vo.monte_carlo(vo.grad_moments(sharded_loss, clip_norm=7.0), 0, axis_name="data")
        q = vo.Gaussian(params, jax.tree.map(jnp.zeros_like, params))
        return estimate(jax.random.key(0), q, x, weights=weights)[1:3]

    mesh = jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)
    parts = [P(None, "model"), P("model")]
    specs = {"in_specs": (parts, P("data"), P("data")), "out_specs": (parts, parts)}
    assert_close(
        jax.jit(jax.shard_map(local, mesh=mesh, **specs))(PARAMS, X, weights), wanted, 1e-4
    )


@pytest.mark.parametrize("name", ["dense", "sequence", "scan"])
def test_no_array_holds_every_gradient(name):
    model, example, weight = CASES[name]
    w, moments_fn = shaped(*weight), vo.grad_moments(lambda w, x: score(model(x, w)), clip_norm=1)
    assert temporaries(moments_fn, w, shaped(BATCH, *example)) < 0.15 * BATCH * w.size * 4


@pytest.mark.parametrize("option", ["clip_norm", "loss_scale"])
@pytest.mark.parametrize("value", [0, -1.0, np.nan, "auto"])
def test_bad_values_are_named(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        vo.make_train_step(loss_fn, vo.vogn(1, 1), **{option: value})
