"""An estimate of the curvature, against closed forms and dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import vogn_optax as vo
from tests import dense
from tests.oracles import assert_close, loop_grads, normal
from vogn_optax._curvature.estimate import Devices, curvature, loss_scale
from vogn_optax._optimizer.loss_factor import LossProbe, loss_factor
from vogn_optax.likelihoods import Bernoulli, Categorical, Likelihood, Normal, Poisson

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
OUTPUTS = np.array([0.5, -1.0, 1.5], "f")
SOFTMAX, SIGMOID = np.exp(OUTPUTS) / np.exp(OUTPUTS).sum(), 1 / (1 + np.exp(-OUTPUTS))


def around(params, stddev=0.01):
    return vo.Gaussian(params, jax.tree.map(lambda x: jnp.full(jnp.shape(x), stddev), params))


def gauss_newton(loss_fn, params, batch, **options):
    moments = vo.grad_moments(loss_fn, gauss_newton=True, **options)
    return jax.jit(moments)(params, batch, key=KEY)


class Waits(Likelihood):
    def log_density(self, log_rates, waits):
        return log_rates - jnp.exp(log_rates) * waits

    def sample(self, key, log_rates):
        return jax.random.exponential(key, log_rates.shape) / jnp.exp(log_rates)


@pytest.mark.parametrize(
    ("nll", "expected"),
    [
        (lambda o: Categorical().nll(o, 1), SOFTMAX * (1 - SOFTMAX)),
        (
            lambda o: Bernoulli().nll(o, jnp.array([1, 0, -100])),
            SIGMOID * (1 - SIGMOID) * [1, 1, 0],
        ),
        (lambda o: Poisson().nll(o, jnp.array([9, 0, 2])), np.exp(OUTPUTS)),
        (lambda o: Normal(0.2).nll(o, OUTPUTS), np.full(3, 25.0)),
        (lambda o: Normal().nll((o[:2], jnp.exp(o[2])), jnp.ones(2)), [np.exp(-3), np.exp(-3), 4]),
        (lambda o: Waits().nll(o, jnp.ones(3)), np.ones(3)),
    ],
    ids=["categorical", "bernoulli", "poisson", "stated", "learnt", "own"],
)
def test_each_likelihood_gets_its_fisher_information(nll, expected):
    found = gauss_newton(lambda o, _: nll(o).sum(), OUTPUTS, np.zeros(8000))
    np.testing.assert_allclose(found.curvature, expected, 0.1, 1e-12)
    assert_close(found.grad, jax.jit(jax.grad(lambda o: nll(o).sum()))(OUTPUTS), 1e-4)


def token_nll(w, y):
    return Normal(0.5).nll(w, y)


INNER = jax.jit(token_nll)
WAYS = {
    "jit": lambda w, y: INNER(jnp.full(y.shape, w), y),
    "vmap": jax.vmap(token_nll, (None, 0)),
    "scan": lambda w, y: lax.map(jax.checkpoint(lambda y: INNER(w, y)), y),
    "cond": lambda w, y: lax.cond(y[0] < 1, WAYS["vmap"], lambda w, y: w * y, w, y),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_counted_token_adds_its_curvature_whatever_the_loss_does_with_it(way):
    """All tokens are alike, so a key that they shared would give 6 times too much."""

    def loss_fn(w, y):
        return 1e3 * jnp.mean(WAYS[way](w, y), where=jnp.arange(10) < 6) + 1e6 * w**2

    batch = np.zeros((2000, 10), "f")
    jax.eval_shape(loss_fn, 1.0, batch[0])
    assert gauss_newton(loss_fn, 1.0, batch).curvature == pytest.approx(6 * 4, rel=0.1)


def test_a_network_in_float16_gets_the_dense_matrix_along_a_basis_on_the_fast_path():
    def network(params, x, dtype=jnp.float32):
        hidden = jnp.tanh(x.astype(dtype) @ params["a"].astype(dtype))
        return hidden @ params["b"].astype(dtype)

    def loss_fn(params, x):
        return Categorical().nll(network(params, x, jnp.float16), 0)

    q, x = dense.random_gaussian(0, {"a": (4, 5), "b": (5, 3)}, 2), normal(1, 3000, 4)
    found = jax.jit(curvature(loss_fn))(KEY, q, x)
    p = np.asarray(jax.nn.softmax(network(q.mean, x)))
    fisher = p[:, :, None] * (np.eye(3) - p[:, None])
    jacobians = jax.jit(jax.vmap(jax.jacobian(network), (None, 0)))(q.mean, x)
    for name, jacobian in jacobians.items():
        rotated = jacobian.reshape(len(x), 3, -1) @ dense.basis_matrix(q.basis[f"/{name}"], 0)
        expected = np.einsum("nci,ncd,ndi->i", rotated, fisher, rotated) / len(x)
        np.testing.assert_allclose(found.squares[name].ravel() ** 0.5, expected**0.5, 0.1)
    assert found.probe == (0, 0)


def test_a_likelihood_that_the_loss_does_not_use_is_not_its_curvature():
    @jax.jit
    def loss_fn(w, y):
        return (w - y) ** 2 / 2, Normal(0.1).nll(w, y)

    y = normal(0, 50)
    found = jax.jit(curvature(loss_fn, has_aux=True))(KEY, around(0.0), y)
    assert_close(found.squares, np.mean(y**2))
    with pytest.raises(ValueError, match="built on a likelihood"):
        gauss_newton(loss_fn, 0.0, y, has_aux=True)


def test_a_noise_that_nobody_gave_is_the_size_of_the_residuals():
    y = normal(0, 50, 3, scale=0.1)
    found = jax.jit(curvature(lambda w, y: Normal().nll(w, y).mean()))(KEY, around(jnp.zeros(3)), y)
    factor = loss_factor(found.probe.ratio)
    np.testing.assert_allclose(found.squares / factor**2, 1 / np.mean(y**2), 1e-4)


@pytest.mark.parametrize("clip_norm", [None, 1e9], ids=["each_example", "random_signs"])
def test_squares_and_samples_are_weighted_means_over_all_devices(clip_norm):
    def loss_fn(w, x):
        return jnp.sin(x @ w)

    w, x, weights = normal(0, 2), 1 + normal(1, 12, 2), np.array([1.0] * 7 + [0] * 5, "f")
    estimate = curvature(loss_fn, microbatch_size=4, clip_norm=clip_norm)

    @jax.jit
    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices()[:2], "d"),
        in_specs=(jax.P(), jax.P("d"), jax.P("d")),
        out_specs=jax.P(),
    )
    def estimates(keys, x, weights):
        return lax.map(
            lambda key: estimate(key, around(w), x, weights=weights, devices=Devices(("d",))), keys
        )

    found = estimates(jax.random.split(KEY, 400), jnp.where(weights[:, None], x, np.nan), weights)
    grads = loop_grads(loss_fn, w, x[:7])
    assert_close(found.squares[0], np.mean(grads**2, 0))
    products = np.einsum("kgi,kgj->ij", found.samples, found.samples) / 400
    assert_close(products, grads.T @ grads / 7, 0.2)
    assert np.isfinite(found.probe.squared_slope).all()


X = normal(0, 2000, 3)
UNITS = np.array([1e4, 1, 1e-3], "f")


def logistic(w, example):
    return optax.sigmoid_binary_cross_entropy(example[0] @ w, example[1])


@pytest.mark.parametrize(
    ("loss_fn", "params", "batch", "factor"),
    [
        (lambda w, y: jnp.mean((w - y) ** 2) / 2, 0.0, normal(1, 2000, 20), 1 / 20),
        (lambda w, y: 1e3 * (w - y) ** 2 / 2, jnp.bfloat16(3), 3 + normal(1, 2000), 1e3),
        (lambda w, y: abs(w - y), 1.0, 1 + RNG.laplace(0, 0.1, 20000).astype("f"), 0.1),
        (logistic, 1 / UNITS, (X * UNITS, RNG.random(2000) < jax.nn.sigmoid(X.sum(1))), 1),
        (lambda w, x: x @ w, jnp.ones(3), X, 1),
    ],
    ids=["token_mean", "times_1000", "absolute_error", "mixed_units", "no_bend"],
)
def test_the_scale_of_a_loss_is_found_however_wide_the_posterior(loss_fn, params, batch, factor):
    probed = jax.jit(loss_scale(loss_fn))
    for stddev in (1e-6, 1e-4 if loss_fn is logistic else 1.0):
        found = [probed(key, around(params, stddev), batch) for key in jax.random.split(KEY, 8)]
        assert loss_factor(LossProbe(*jnp.array(found).mean(0)).ratio) == pytest.approx(
            factor, rel=0.2 * (factor != 1)
        )


def test_the_factor_is_one_near_one_and_for_nonsense_and_has_no_jump():
    slope = jnp.array([0, 1, 1, np.nan, np.inf, 0, 0.51, 1.99])
    np.testing.assert_array_equal(
        loss_factor(LossProbe(slope, jnp.array([0, 0, -1, 1, 1, 1, 1, 1])).ratio), 1
    )
    ratios = np.geomspace(0.1, 10, 200)
    factors = loss_factor(ratios, 1.0)
    assert np.abs(np.diff(np.log(factors))).max() < 0.05
    assert_close(factors[np.array([0, -1])], ratios[[0, -1]])
