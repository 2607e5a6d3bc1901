"""`calibrate` against known answers, and against a search over `predict`."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import optimize, special

import vogn_optax as vo
from tests.dense import random_gaussian
from tests.oracles import assert_close, assert_identical
from vogn_optax._prediction.calibration_search import search
from vogn_optax.likelihoods import Bernoulli, Categorical, Normal, Poisson

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3)).astype(np.float32)
Q = vo.Gaussian(np.eye(3, dtype=np.float32), np.full((3, 3), 0.1, np.float32))
LABELS = (X + RNG.gumbel(size=X.shape)).argmax(1)


def linear(w, x):
    return x @ w


def with_unit_noise(w, x):
    return w * x, 1.0


def test_a_correlated_ensemble_comes_within_two_nats_of_a_plain_search():
    ensemble = [random_gaussian(seed, {"w": (3, 3)}, 1) for seed in range(2)]
    ensemble = [q._replace(mean={"w": 3 * Q.mean}) for q in ensemble]

    def apply_fn(params, x):
        return x @ params["w"]

    predict = vo.predict(apply_fn, 8)
    noise = np.asarray(predict(KEY, ensemble, X)) - 3 * X

    def nll(logits):
        return -np.log(special.softmax(logits, -1).mean(0)[np.arange(len(X)), LABELS]).mean()

    best = optimize.minimize(lambda v: nll((3 * X + v[0] * noise) / v[1]), [1, 2], method="Powell")
    q, temperature = vo.calibrate(KEY, ensemble, apply_fn, X, LABELS, num_samples=8, batch_size=256)
    assert nll(np.asarray(predict(KEY, q, X)) / temperature) < best.fun + 2 / len(X)
    assert_identical([(m.mean, m.basis) for m in q], [(m.mean, m.basis) for m in ensemble])


@pytest.mark.parametrize("units", [1e-3, 1e4])
def test_regression_recovers_the_width_and_the_noise_in_any_units(units):
    # Each input has weights of its own, so the residual variance is 0.5² + x² 0.8².
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 3, 3000).astype(np.float32)
    y = units * (x * 0.8 * rng.normal(size=x.shape) + 0.5 * rng.normal(size=x.shape))
    q = vo.Gaussian(np.zeros_like(x), np.full_like(x, 0.1 * units))
    q, noise = vo.calibrate(KEY, q, jnp.multiply, x, y, num_samples=100)
    np.testing.assert_allclose([q.stddev[0] / units, noise / units], [0.8, 0.5], 0.2)


def test_noise_that_depends_on_the_input_gets_a_factor_and_masked_targets_are_ignored():
    stddev = np.exp(X[:, :1])
    y, mask = X + 3 * stddev * RNG.normal(size=X.shape), RNG.random(X.shape) < 0.8
    fixed = Q._replace(stddev=0 * Q.stddev)
    _, factor = vo.calibrate(
        KEY,
        fixed,
        lambda w, x: (x @ w, jnp.exp(x[:, :1])),
        X,
        np.where(mask, y, np.nan),
        num_samples=1,
        mask=mask,
    )
    np.testing.assert_allclose(factor, np.sqrt(np.mean(((y - X) / stddev)[mask] ** 2)), 0.01)


@pytest.mark.parametrize(("count", "scale"), [(10, 0.7), (600, 0.7), (10, 0.01), (10, 2.0)])
def test_the_models_own_noise_is_lowered_only_on_clear_evidence(count, scale):
    def cost(octaves):
        caution = 10 * np.log1p(min(octaves, 0) ** 2)
        return count * (octaves * np.log(2) + (scale / 2**octaves) ** 2 / 2) + caution

    y = np.float32(scale * (-1) ** np.arange(count))
    fixed = vo.Gaussian(np.float32(0), np.float32(0))
    _, factor = vo.calibrate(KEY, fixed, with_unit_noise, 0 * y, y, num_samples=1)
    np.testing.assert_allclose(factor, 2 ** min(np.linspace(-8, 2, 2001), key=cost), 0.02)


def test_ignored_tokens_change_nothing_and_the_search_compiles_once(compilations):
    def scaled(gain, w, x):
        return gain * x @ w

    mask = np.arange(600) % 7 > 0
    tokens = np.where(mask, LABELS, -100).reshape(100, 6)
    data = X.reshape(100, 6, 3), tokens
    padded = vo.calibrate(KEY, Q, Partial(scaled, np.float32(1)), *data, mask=tokens >= 0)
    compilations.clear()
    doubled = vo.calibrate(KEY, Q, Partial(scaled, np.float32(2)), *data, mask=tokens >= 0)
    np.testing.assert_allclose(doubled[1], 2 * padded[1], 0.02)
    assert not compilations
    assert_close(padded, vo.calibrate(KEY, Q, linear, X[mask], LABELS[mask]), 1e-3)


@pytest.mark.parametrize("seed", range(40))
def test_the_search_finds_a_valley_in_few_passes_and_never_does_harm(seed):
    rng, passes = np.random.default_rng(seed), []
    width, level, slant = rng.uniform(-3, 3), rng.uniform(-2, 2), rng.uniform(-0.3, 0.3)

    def valley(w, levels):
        passes.append(w)
        value = 0.02 * (w - width) ** 2 + 0.2 * np.cosh(levels - level - slant * (w - width))
        return value + (np.nan if w > width + 1 else 0)

    def rough(w, levels):
        return np.sin(seed + 37 * w + 91 * levels)

    def best_of(loss):
        return search(lambda w, levels: (1e4 * loss(w, levels)[None], 1e4), -4, 4)

    found = best_of(valley)
    assert len(passes) <= 14
    assert valley(*found) < 0.2 + 0.005
    assert rough(*best_of(rough)) <= rough(0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_a_width_that_does_no_clear_harm_is_kept(seed):
    labels = (X + np.random.default_rng(seed).gumbel(size=X.shape)).argmax(1)
    assert vo.calibrate(jax.random.key(seed), Q, linear, X, labels)[0] is Q


def test_a_width_that_does_harm_is_narrowed_but_not_erased():
    # The mean is the truth, so the NLL is least at a width of 0.
    q, _ = vo.calibrate(KEY, Q._replace(stddev=100 * Q.stddev), linear, X, LABELS)
    assert 0.1 < q.stddev[0, 0] < 2
    for misuse in (lambda: vo.merge([q, Q], Q), lambda: vo.merge([Q], jax.jit(lambda q: q)(q))):
        with pytest.raises(ValueError, match="comes from calibrate"):
            misuse()


def test_a_few_labels_that_are_all_right_do_not_make_the_model_certain():
    x = 4 * np.eye(3, dtype=np.float32)[LABELS[:20]]
    assert vo.calibrate(KEY, Q, linear, x, LABELS[:20], num_samples=0)[1] > 0.6


RATES = np.exp(1 + X)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "labels", "level"),
    [
        (Bernoulli(), 3 * X, 1.0 * (RNG.random(X.shape) < special.expit(X)), 3),
        (Categorical(), 3 * X, special.softmax(X, -1), 3),
        (Normal(0.5), X, X + RNG.normal(size=X.shape), 2),
        (Poisson(), 1 + X, RNG.negative_binomial(RATES / 3, 1 / 4), 2),
    ],
)
def test_each_likelihood_recovers_its_level(likelihood, outputs, labels, level):
    inputs, options = collections.UserDict(x=outputs), {"likelihood": likelihood, "num_samples": 0}
    _, found = vo.calibrate(KEY, Q, lambda w, batch: batch["x"] @ w, inputs, labels, **options)
    np.testing.assert_allclose(found, level, 0.1)


@pytest.mark.parametrize(
    ("last", "labels", "likelihood", "message"),
    [
        (jax.nn.softmax, LABELS, None, "probabilities"),
        (lambda z: jnp.exp(jax.nn.log_softmax(z)), LABELS, None, "probabilities"),
        (jax.nn.sigmoid, X > 0, Bernoulli(), "probabilities"),
        (jax.nn.softplus, X > 0, Poisson(), "gives rates"),
        (lambda z: (z, 0 * z - 4), X, None, "log-variance"),
    ],
)
def test_outputs_on_the_wrong_scale_are_refused(last, labels, likelihood, message):
    with pytest.raises(ValueError, match=message):
        vo.calibrate(
            KEY, Q, lambda w, x: last(x @ w), X, labels, likelihood=likelihood, num_samples=0
        )


def test_it_sees_what_the_model_reads_now():
    def model(w, x):
        return statistics["gain"] * (x @ w)

    statistics, found = {}, []
    for statistics["gain"] in jnp.array([1.5, 3.0]):
        found.append(vo.calibrate(KEY, Q, model, X, LABELS, num_samples=0)[1])
    np.testing.assert_allclose(found[1], 2 * found[0], 0.02)


def test_a_validation_set_without_a_mistake_is_warned_of():
    with pytest.warns(UserWarning, match="limit of its range"):
        vo.calibrate(KEY, Q, linear, X, X.argmax(1), num_samples=0)


@pytest.mark.parametrize(
    ("inputs", "labels", "options", "message"),
    [
        (X, LABELS[1:], {}, "600 inputs"),
        (X, LABELS + 1, {}, r"must lie in 0\.\.2"),
        (X, LABELS - 1, {}, "negative class"),
        (X, 1.0 * LABELS, {}, "labels as integers"),
        (X, X.astype(int) ** 2, {}, "cast the labels to float"),
        (X, np.eye(3)[LABELS], {}, "one-hot"),
        (X, LABELS.astype(str), {}, "hold text"),
        (X, X * np.nan, {}, "NaN or infinity"),
        (X, LABELS, {"mask": LABELS < 0}, "no labels"),
        (X, LABELS, {"mask": LABELS}, "a boolean for each"),
        (X, X > 0, {}, "Bernoulli"),
        (X, 1.0 * (X > 0), {}, "binary labels"),
        (X, 0.9 * np.eye(3)[LABELS] + 0.1 / 3, {}, "soft labels"),
        (X, 0 * LABELS - 100, {}, "no labels"),
        (X, LABELS, {"likelihood": Categorical}, "an instance"),
        (X * np.nan, LABELS, {"num_samples": 0}, "not finite at any width"),
    ],
)
def test_bad_input_is_explained(inputs, labels, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vo.calibrate(KEY, Q, linear, inputs, labels, **options)
