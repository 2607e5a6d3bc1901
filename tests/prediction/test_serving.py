"""What a fitted model answers under gradients, flags and exports, and how it softens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import vogn_optax as vo
from vogn_optax.likelihoods import Bernoulli, Categorical, Normal

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, Q = (
    RNG.normal(size=(5, 2)).astype("f"),
    vo.Gaussian(jnp.array([1.0, 2.0]), jnp.array([1.0, 0.3])),
)


def linear(w, x):
    return x @ w


@pytest.fixture(scope="module")
def fitted():
    return vo.Fitted.from_posterior(KEY, Q, linear, likelihood=Normal(0.3), num_samples=4096)


def test_quantiles_and_stddev_are_the_gaussians_and_a_bad_row_spoils_only_itself(fitted):
    exact = stats.norm(X @ Q.mean, np.sqrt(X**2 @ Q.stddev**2 + 0.09))
    found = fitted.quantiles(np.r_[X, [[np.nan, 1]]], [0.1, 0.7])
    np.testing.assert_allclose(exact.cdf(found[:, :5]).T, [[0.1, 0.7]] * 5, atol=0.03)
    np.testing.assert_allclose(fitted.stddev(X), exact.std(), rtol=0.07)
    assert np.isnan(found[:, 5]).all()


def test_the_gradient_of_an_interval_is_its_slope(fitted):
    gradient = jax.grad(lambda x: fitted.interval(x[None])[1][0])(X[0])
    above, below = (fitted.interval(X[0] + step * np.eye(2))[1] for step in (0.01, -0.01))
    np.testing.assert_allclose(gradient, (above - below) / 0.02, rtol=0.02)


def test_a_loaded_model_does_not_depend_on_the_random_stream(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    with jax.threefry_partitionable(False):
        found = vo.load(tmp_path / "model", linear).predict(X)
    np.testing.assert_array_equal(found, fitted.predict(X))


def test_a_posterior_on_a_mesh_is_exported_for_one_device_of_any_platform():
    whole = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P())
    fitted = vo.Fitted.from_posterior(KEY, jax.device_put(Q, whole), linear, likelihood=Normal())
    exported = jax.export.deserialize(fitted.export(X, fitted.outputs).serialize())
    assert exported.nr_devices == 1 and set(exported.platforms) == {"cpu", "cuda", "tpu"}
    np.testing.assert_allclose(exported.call(X)[0], fitted.outputs(X)[0], atol=1e-5)


def test_a_new_model_reads_what_its_function_closes_over_now():
    config, q = {}, vo.Gaussian(jnp.ones(2), jnp.zeros(2))

    def model(w, x):
        return config["factor"] * (x @ w)

    for config["factor"] in (2.0, 3.0):
        fitted = vo.Fitted.from_posterior(KEY, q, model, likelihood=Normal(1.0))
        assert fitted.predict(np.array([[2**40, 0]])) == config["factor"] * 2**40


def draws_and_labels(spreads):
    logits = 2 * RNG.normal(size=(len(spreads), 3))
    labels = (logits / 2 + RNG.gumbel(size=logits.shape)).argmax(1)
    return logits + spreads[:, None] * RNG.normal(size=(8, *logits.shape)), labels


def nll(draws, labels):
    return -np.log(special.softmax(draws, -1).mean(0)[np.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize("dispersion", [None, 0.3, 3], ids=["no width", "usual", "misleading"])
def test_softening_costs_less_than_a_hundredth_beside_the_best_temperature(dispersion):
    spreads = (
        1e-3 * np.exp(dispersion * RNG.normal(size=2000)).clip(0, 30)
        if dispersion
        else np.zeros(2000)
    )
    draws, labels = draws_and_labels(spreads)
    best = optimize.minimize_scalar(lambda t: nll(draws / t, labels), bounds=(0.5, 5)).fun
    softening = vo.fit_softening(draws, labels)
    assert best - 0.005 < nll(vo.soften(draws, softening), labels) < 1.01 * best
    if dispersion == 0.3:
        unfamiliar, _ = draws_and_labels(30 * spreads)
        assert special.softmax(vo.soften(unfamiliar, softening), -1).max(-1).mean() < 0.4


@pytest.mark.parametrize("likelihood", [Categorical(), Bernoulli()], ids=str)
def test_soften_is_its_formula(likelihood):
    draws = RNG.normal(size=(4, 5, 6, 3))
    variance = draws.var(0, ddof=1)
    if likelihood == Categorical():
        variance = (draws - draws.mean(-1, keepdims=True)).var(0, ddof=1).sum(-1, keepdims=True)
    expected = (draws + draws.mean(0)) / 2 / (2 * np.sqrt(1 + 3 * variance))
    np.testing.assert_allclose(
        vo.soften(draws, vo.Softening(2, 3, 0.5), likelihood), expected, atol=1e-5
    )


def test_validation_data_give_a_regression_its_noise_and_wide_intervals_far_away(tmp_path):
    x, q = RNG.normal(size=(500, 2)), Q._replace(stddev=1e-3 * Q.stddev)
    validation = x, x @ Q.mean + 3 * RNG.normal(size=500)
    vo.Fitted.from_posterior(KEY, q, linear, likelihood=Normal(), validation=validation).save(
        tmp_path / "m"
    )
    fitted = vo.load(tmp_path / "m", linear)
    assert (
        fitted.stddev(x).mean() == pytest.approx(3, rel=0.1) and fitted.stddev(50 * x).mean() > 15
    )
