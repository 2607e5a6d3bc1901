"""What the likelihoods of numbers answer for `fit`, against SciPy."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from vogn_optax.likelihoods import Gamma, Likelihood, Normal, NormalMixture, Poisson, StudentT

RNG = np.random.default_rng(0)


class Logistic(Likelihood):
    """A user's likelihood that says all it can. Its outputs are pairs (location, scale)."""

    def log_density(self, outputs, targets):
        return jax.scipy.stats.logistic.logpdf(targets, *outputs)

    def sample(self, key, outputs):
        return outputs[0] + outputs[1] * jax.random.logistic(key, outputs[0].shape)

    def cdf(self, outputs, targets):
        return jax.nn.sigmoid((targets - outputs[0]) / outputs[1])

    def at_level(self, outputs, level):
        return outputs[0], outputs[1] * level

    def rescaled(self, outputs, shift, unit):
        return shift + unit * outputs[0], unit * outputs[1]


def mixture(p):
    logits, means, widths = np.split(p, 3)
    stddevs = np.logaddexp(0, widths) + 1e-3
    parts = [stats.Normal(mu=m, sigma=s) for m, s in zip(means, stddevs, strict=True)]
    return stats.Mixture(parts, weights=special.softmax(logits))


class Law:
    """One interface to SciPy's old and new distributions."""

    def __init__(self, law):
        self.logpdf, self.cdf, self.mean = law.logpdf, law.cdf, law.mean()
        self.ppf = getattr(law, "ppf", None) or law.icdf
        self.variance = (getattr(law, "var", None) or law.variance)()


def pair(p):
    return p[..., 0], p[..., 1]


def gamma(p):
    return stats.gamma(p[1] ** -2, scale=np.exp(p[0]) * p[1] ** 2)


# A likelihood, its outputs from an array of parameters, SciPy's law of those, and three draws.
CASES = {
    "normal": (Normal(), pair, lambda p: stats.norm(*p), [[0, 1], [2, 0.3], [-1, 2]]),
    "student": (StudentT(df=3), pair, lambda p: stats.t(3, *p), [[0, 1], [2, 0.3], [-1, 2]]),
    "gamma": (Gamma(), pair, gamma, [[0.5, 0.8], [1, 0.2], [0, 0.03]]),
    "mixture": (NormalMixture(2), lambda p: p, mixture, RNG.normal(size=(3, 6))),
    "user's": (Logistic(), pair, lambda p: stats.logistic(*p), [[0, 1], [2, 0.3], [-1, 2]]),
}
each_case = pytest.mark.parametrize(("likelihood", "outputs", "law", "params"), CASES.values())


def slopes(fn, params, step=1e-5):
    moves = step * np.eye(params.size).reshape(-1, *params.shape)
    return np.array([(fn(params + move) - fn(params - move)) / (2 * step) for move in moves])


@each_case
def test_density_moments_and_curvature(likelihood, outputs, law, params):
    params, keys = np.array(params, float), jax.random.split(jax.random.key(0), 20_000)
    laws = [Law(law(p)) for p in params]
    targets = np.array([own.ppf(0.8) for own in laws])

    @jax.jit
    def run(likelihood, params):
        given, first = outputs(params), outputs(params[0])
        z = jax.vmap(lambda key: ravel_pytree(likelihood.fisher_draw(key, first, 1.0))[0])(keys)
        answers = likelihood.log_prob(given, targets), likelihood.cdf(given, targets)
        return *answers, likelihood.mean(given), likelihood.variance(given), z.T @ z / len(z)

    stored = Likelihood.from_dict(json.loads(json.dumps(likelihood.to_dict())))
    log_prob, cdf, mean, variance, curvature = run(stored, params)
    assert_allclose(log_prob, [x.logpdf(y) for x, y in zip(laws, targets, strict=True)], atol=1e-4)
    assert_allclose(cdf, 0.8, atol=1e-4)
    tolerance = 0.15 if likelihood == Logistic() else 1e-5
    assert_allclose(mean, [own.mean for own in laws], atol=tolerance)
    assert_allclose(variance, [own.variance for own in laws], rtol=tolerance)
    # The dense Fisher matrix, from SciPy's density at evenly spaced quantiles.
    grid = laws[0].ppf((np.arange(2000) + 0.5) / 2000)
    scores = slopes(lambda p: law(p).logpdf(grid), params[0])
    fisher = scores @ scores.T / len(grid)
    scales = np.sqrt(np.outer(np.diag(fisher), np.diag(fisher)))
    assert_allclose(curvature / scales, fisher / scales, atol=0.06)


@each_case
def test_quantiles_of_a_mixture_have_its_slopes_beside_a_row_of_nan(
    likelihood, outputs, law, params
):
    params, levels = np.array(params, float), np.array([0.02, 0.5, 0.9])

    def exact(params):
        laws = [law(p) for p in params]

        def excess(x, level):
            return np.mean([own.cdf(x) for own in laws]) - level

        return np.array([optimize.brentq(excess, -50, 50, (level,)) for level in levels])

    def quantiles(params):
        draws = outputs(jnp.stack([params, jnp.full_like(params, jnp.nan)], 1))
        found = likelihood.quantiles(draws, levels)
        return found[:, 0].sum(), (found, likelihood.stddev(draws))

    grad, (found, stddev) = jax.jit(jax.grad(quantiles, has_aux=True))(params)
    assert_allclose(found[:, 0], exact(params), atol=1e-4)
    assert np.isnan(found[:, 1]).all()
    assert_allclose(grad.ravel(), slopes(exact, params).sum(1), atol=2e-3)
    means, variances = np.transpose([(x.mean, x.variance) for x in map(Law, map(law, params))])
    expected = np.sqrt(variances.mean() + means.var())
    assert_allclose(stddev, [expected, np.nan], 0.05 if likelihood == Logistic() else 1e-5)


def test_quantiles_at_any_scale_and_without_noise():
    means = np.float32([[1e-12, 5, -3e20]])

    def upper(means):
        return Normal().interval((means, abs(means) * np.float32([1, 0, 1])))[1]

    z = stats.norm.ppf(0.95)
    assert_allclose(upper(means), [1e-12 * (1 + z), 5, 3e20 * (z - 1)], 1e-5)
    assert_allclose(jax.grad(lambda m: upper(m)[1])(means)[0, 1], 1, 1e-5)


@each_case
def test_rescaled_outputs_describe_rescaled_targets(likelihood, outputs, law, params):
    params, targets = np.array(params, float), np.array([0.5, 2.0, 1.02])
    shift, unit = likelihood.target_scaling(np.array([100, 130, np.nan, 150, 170]))
    assert 0 <= shift < 170 and 10 < unit < 170

    @jax.jit
    def run(given):
        rescaled = likelihood.rescaled(likelihood.with_gain(given, 1.0), shift, unit)
        return likelihood.log_prob(rescaled, shift + unit * targets)

    expected = [law(p).logpdf(y) - np.log(unit) for p, y in zip(params, targets, strict=True)]
    assert_allclose(run(outputs(params)), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["normal", "gamma", "mixture"])
def test_smoothing_keeps_the_mean_and_the_spread(name):
    likelihood, outputs, _, params = CASES[name]

    @jax.jit
    def moments(draws):
        both = draws, likelihood.smoothed(draws)
        means = [likelihood.mean(x) for x in both]
        return [(m.mean(), m.var(), likelihood.stddev(x)) for m, x in zip(means, both, strict=True)]

    before, after = np.array([np.hstack(x) for x in moments(outputs(np.array(params)[:, None]))])
    assert_allclose(after, before * [1, 0.5, 1], 1e-5)


@pytest.mark.parametrize(
    ("likelihood", "law", "level"),
    [
        (Normal(), stats.norm(0, 0.1), 0.1),
        (StudentT(), stats.t(4, 0, 3), 3),
        (Gamma(), stats.gamma(4, scale=1 / 4), 0.5),
        (Poisson(), stats.nbinom(1 / 3, 1 / 4), 2),
        (Poisson(), stats.poisson(1), 1),
    ],
)
def test_following_the_score_finds_the_level(likelihood, law, level):
    targets = law.ppf((np.arange(2000) + 0.5) / 2000)

    def step(_, level):
        score = likelihood.level_score(likelihood.at_level(jnp.zeros(2000), level), targets)
        return jnp.clip(level * jnp.sqrt(1 + 0.3 * score.mean()), *likelihood.level_range())

    assert likelihood.fits_noise
    assert_allclose(jax.lax.fori_loop(0, 100, step, 1.0), level, 0.02)


def test_scaling_skips_missing_targets_and_wild_ones():
    clean = 1.7e9 + RNG.normal(size=(250, 2)) * [1, 10]
    gaps, wild = clean.copy(), clean.copy()
    gaps[:2], wild[:3] = [[np.nan], [-100]], 1e12
    assert_allclose(Normal(ignore=-100).target_scaling(gaps), [clean[2:].mean(0), clean[2:].std(0)])
    for likelihood in StudentT(), NormalMixture():
        shift, unit = likelihood.target_scaling(wild)
        assert_allclose((shift - clean.mean(0)) / unit, 0, atol=0.1)
        assert_allclose(unit, clean.std(0), 0.15)
    assert_allclose(Normal().target_scaling(np.full(7, -0.1)), (-0.1, 0.1))
    assert_allclose(Poisson().target_scaling(np.array([0, -100, 0])), (0, 0.25))


def test_a_noise_for_each_example_becomes_weights():
    noise, residuals = RNG.uniform(0.1, 2, (2, 5))
    likelihood, weights = Normal(noise).split_noise((5,))
    assert_allclose(weights * (residuals / likelihood.noise) ** 2, (residuals / noise) ** 2)
    assert_allclose(weights.mean(), 1)
    assert Normal(noise).split_noise((9, 5)) == (Normal(noise), None)
    for wrong, shape in (Normal(noise), (6,)), (StudentT(noise), (5,)):
        with pytest.raises(ValueError, match="each example"):
            wrong.split_noise(shape)


@pytest.mark.parametrize("likelihood", [Normal(), NormalMixture(1)])
def test_outputs_can_be_serialised(likelihood):
    x = np.ones((2, 3), np.float32)
    exported = jax.export.export(jax.jit(lambda x: likelihood.at_level(x, 2.0)))(x)
    assert jax.export.deserialize(exported.serialize()).out_tree == exported.out_tree
