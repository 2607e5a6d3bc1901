"""Likelihoods against SciPy and closed forms."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import special, stats

from vogn_optax.likelihoods import Bernoulli, Categorical, Gamma, Likelihood, Normal, Poisson

KEYS = jax.random.split(jax.random.key(0), 20_000)
Z = np.float32([0.3, -1.2, 2.0])
P, S = special.softmax(Z), special.expit(Z)
Y = np.array([1, 0, 1])


class Laplace(Likelihood):
    def __init__(self, scale):
        self.scale = scale

    def log_density(self, outputs, targets):
        return -jnp.abs(targets - outputs) / self.scale - jnp.log(2 * self.scale)

    def sample(self, key, outputs):
        return outputs + self.scale * jax.random.laplace(key, outputs.shape)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "targets", "log_prob", "mean", "fisher"),
    [
        (Categorical(), Z, 2, np.log(P[2]), P, np.diag(P) - np.outer(P, P)),
        (Categorical(), Z, P[::-1], P[::-1] @ np.log(P), P, np.diag(P) - np.outer(P, P)),
        (Bernoulli(), Z, Y, stats.bernoulli.logpmf(Y, S), S, np.diag(S * (1 - S))),
        (Normal(0.5), Z, Y, stats.norm.logpdf(Y, Z, 0.5), Z, 4 * np.eye(3)),
        (Normal(), (Z, 0.5), Y, stats.norm.logpdf(Y, Z, 0.5), Z, np.diag([4, 4, 4, 24])),
        (Normal(), (Z, S), Y, stats.norm.logpdf(Y, Z, S), Z, np.diag([*S**-2, *2 * S**-2])),
        (
            Poisson(),
            Z,
            3 * Y,
            stats.poisson.logpmf(3 * Y, np.exp(Z)),
            np.exp(Z),
            np.diag(np.exp(Z)),
        ),
        (Laplace(0.5), Z, Y, stats.laplace.logpdf(Y, Z, 0.5), Z, 4 * np.eye(3)),
    ],
)
def test_density_mean_and_fisher_matrix(likelihood, outputs, targets, log_prob, mean, fisher):
    @jax.jit
    def run(likelihood, outputs):
        z = jax.vmap(lambda k: ravel_pytree(likelihood.fisher_draw(k, outputs, targets))[0])(KEYS)
        return likelihood.nll(outputs, targets), likelihood.mean(outputs), z.T @ z / len(z)

    stored = Likelihood.from_dict(json.loads(json.dumps(likelihood.to_dict())))
    assert {stored, Laplace(2)} == {likelihood, Laplace(2)} != {likelihood}
    found = run(stored, outputs)
    assert_allclose(found[0], -log_prob, 1e-5)
    assert_allclose(found[1], mean, 1e-5, 0.05 * isinstance(likelihood, Laplace))
    scales = np.sqrt(np.outer(np.diag(fisher), np.diag(fisher)))
    assert_allclose(found[2] / scales, fisher / scales, atol=0.04)


@pytest.mark.parametrize("likelihood", [Categorical(), Bernoulli(), Poisson(), Normal(ignore=-100)])
def test_what_is_left_out_has_no_loss_gradient_or_curvature(likelihood):
    targets, mask = np.array([[1, -100], [0, 7777]]), np.array([[1, 1], [1, 0]])
    outputs = np.full((2, 2, 200) if likelihood == Categorical() else (2, 2), 0.5, np.float32)
    outputs[:, 1] = np.nan

    @jax.jit
    def run(outputs):
        grad = jax.grad(lambda o: likelihood.nll(o, targets, mask).sum())(outputs)
        z = likelihood.fisher_draw(KEYS[0], outputs, targets, mask)
        return likelihood.nll(outputs, targets, mask), grad, z

    for found in map(np.asarray, run(outputs)):
        assert (found[:, 1] == 0).all()
        assert np.abs(found[:, 0]).sum() > 0


@pytest.mark.parametrize(
    ("likelihood", "targets"),
    [
        (Categorical(), 3),
        (Categorical(), -1),
        (Categorical(), 0.5),
        (Categorical(), np.uint8(156)),
        (Categorical(), Y),
        (Bernoulli(), 2 * Y - 1),
        (Poisson(), -Y),
        (Gamma(), Y),
        (Normal(), np.nan * Y),
    ],
)
def test_an_impossible_target_raises_or_spoils_loss_and_gradient(likelihood, targets):
    def loss(outputs):
        return likelihood.nll(outputs, targets).sum()

    with pytest.raises(ValueError, match="labels must"):
        loss(Z)
    value, grad = jax.jit(jax.value_and_grad(loss))(Z)
    assert np.isnan(value)
    assert np.isnan(grad).any()


def test_shapes_are_never_broadcast():
    assert Normal().nll(Z[:, None], Y).shape == Y.shape
    for likelihood, outputs in [(Normal(), np.ones((3, 3))), (Laplace(1), Z[:, None])]:
        with pytest.raises(ValueError, match="shape"):
            likelihood.nll(outputs, Y)


def test_a_class_that_is_ruled_out_leaves_everything_finite():
    def loss(logits, temperature):
        return Categorical().nll(Categorical().at_level(logits, temperature), np.pad(P, (0, 1)))

    logits = jnp.array([*Z, -jnp.inf], jnp.bfloat16)
    found = jax.jit(jax.value_and_grad(loss, (0, 1)))(logits, 1.0)
    assert_allclose(found[0], stats.entropy(P), 1e-2)
    z = jax.jit(Categorical().fisher_draw)(KEYS[0], logits, 0)
    assert np.isfinite(ravel_pytree((found, z))[0]).all()


@pytest.mark.parametrize("level", [1.0, 1.02, 3.0])
def test_counts_at_a_level_and_their_intervals(level):
    rates, counts = np.array([[0.05, 4, 300], [0.1, 9, 350]]), np.arange(1000)[:, None, None]
    excess = level**2 - 1
    law = stats.nbinom(rates / excess, level**-2) if excess else stats.poisson(rates)
    draws = Poisson().at_level(np.log(rates), level)
    targets = np.array([[0, 1, 280]] * 2)
    assert_allclose(jax.jit(Poisson().log_prob)(draws, targets), law.logpmf(targets), atol=2e-3)
    expected = [(law.cdf(counts).mean(1) >= p).argmax(0) for p in (0.05, 0.95)]
    assert_allclose(Poisson().interval(draws), expected)
    many = stats.nbinom(1e6 / excess, level**-2) if excess else stats.poisson(1e6)
    draws = Poisson().at_level(np.full((2, 3), np.log(1e6)), level)
    assert_allclose(Poisson().interval(draws)[1], many.ppf(0.95), atol=10)


def test_intervals_and_novelty_of_the_others():
    draws = np.linspace(-1, 1, 21)[:, None] * [0, 1]
    assert_allclose(Bernoulli().interval(draws)[1], special.expit([0, 0.9]), 1e-5)
    assert_allclose(Laplace(1).interval(draws)[1][0], stats.laplace.ppf(0.95), 0.1)
    assert_allclose(
        Normal().interval((draws, np.full(21, 2)))[1][0], stats.norm.ppf(0.95, 0, 2), 1e-5
    )
    assert_allclose(Normal().novelty((draws, 1.0)), draws.var(0, ddof=1), 1e-5)


@pytest.mark.parametrize("level", [1.0, 1.01, 30.0])
def test_large_counts_keep_their_digits(level):
    rates = np.float32(np.log([1e-3, 0.5, 7, 1e4, 1e6, 1e7]))
    rates, excess = np.exp(rates.astype(float)), level**2 - 1
    law = stats.nbinom(rates / excess, level**-2) if excess else stats.poisson(rates)
    counts = np.array([law.ppf(0.5), law.ppf(0.9) + 1])
    outputs = Poisson().at_level(np.log([rates, rates]), level)
    assert_allclose(jax.jit(Poisson().log_prob)(outputs, counts), law.logpmf(counts), atol=0.01)


def test_a_rate_of_zero_leaves_a_count_of_zero_certain():
    def loss(log_rates, level):
        return Poisson().nll(Poisson().at_level(log_rates, level), np.zeros(2)).sum()

    found = jax.jit(jax.value_and_grad(loss))(np.full(2, -np.inf), np.array([1.0, 2.0]))
    assert_allclose(ravel_pytree(found)[0], 0, atol=1e-12)


@pytest.mark.parametrize("kind", [Normal, Poisson, Bernoulli])
def test_nan_can_be_the_ignored_target(kind):
    likelihood = kind(ignore=np.nan)
    stored = Likelihood.from_dict(json.loads(json.dumps(likelihood.to_dict(), allow_nan=False)))
    assert {stored, kind(ignore=float("nan"))} == {likelihood} != {kind()}
    found = jax.jit(stored.counted)(Z, np.array([1, np.nan, 0]))
    assert found.tolist() == [True, False, True]


def test_missing_soft_labels_are_left_out_by_a_mask_of_their_shape():
    labels = np.array([P, np.nan * P, [-100] * 3])
    found = jax.jit(Categorical().nll)(np.array([Z] * 3), labels, ~Categorical().missing(labels))
    assert_allclose(found, [stats.entropy(P), 0, 0], 1e-5)
