"""Metrics against scikit-learn and SciPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn import calibration
from sklearn import metrics as sk

import vogn_optax as vo
from vogn_optax import metrics
from vogn_optax.likelihoods import Bernoulli, Categorical

UNIFORM = np.log(np.full((2, 4), 0.25))


@pytest.mark.parametrize("seed", range(3))
def test_classification(seed):
    rng = np.random.default_rng(seed)
    logits = 3 * rng.normal(size=(300, 4)) + rng.normal(size=(5, 300, 4))
    labels = (logits[0] + 2 * rng.gumbel(size=(300, 4))).argmax(-1)
    samples = special.softmax(logits, -1)
    probs, log_probs = samples.mean(0), metrics.log_predictive(logits)
    assert_allclose(
        metrics.accuracy(log_probs, labels), sk.accuracy_score(labels, probs.argmax(1)), 1e-6
    )
    assert_allclose(metrics.nll(log_probs, labels), sk.log_loss(labels, probs), 1e-5)
    assert_allclose(metrics.brier(log_probs, labels), sk.brier_score_loss(labels, probs), 1e-5)

    accuracy, confidence = calibration.calibration_curve(
        probs.argmax(1) == labels, probs.max(1), n_bins=15, strategy="uniform"
    )
    counts = np.histogram(probs.max(1), 15, (0, 1))[0]
    bins = metrics.reliability(log_probs, labels)
    assert_allclose(bins.count, counts)
    assert_allclose(bins.accuracy[counts > 0], accuracy, 1e-5)
    assert_allclose(bins.confidence[counts > 0], confidence, 1e-5)
    ece = np.average(abs(accuracy - confidence), weights=counts[counts > 0])
    assert_allclose(jax.jit(metrics.ece)(log_probs, labels), ece, 1e-4)

    total, aleatoric = stats.entropy(probs, axis=-1), stats.entropy(samples, axis=-1).mean(0)
    assert_allclose(metrics.entropy(logits), [total, aleatoric, total - aleatoric], atol=1e-5)


def test_extreme_logits_stay_finite():
    logits = jnp.array([[[0.0, -500, -np.inf]], [[0.0, -600, -np.inf]]])
    nll = metrics.nll(metrics.log_predictive(logits), jnp.array([1]))
    assert_allclose(nll, 500 + np.log(2), 1e-6)
    assert_allclose(metrics.entropy(logits), 0, atol=1e-6)


def test_sequences_score_every_token():
    log_probs = jax.nn.log_softmax(jax.random.normal(jax.random.key(0), (2, 3, 4)))
    labels = np.arange(6).reshape(2, 3) % 4
    expected = -np.mean([log_probs[i, j, labels[i, j]] for i, j in np.ndindex(2, 3)])
    assert_allclose(metrics.nll(log_probs, labels), expected, 1e-6)


def test_auroc_with_ties():
    rng = np.random.default_rng(0)
    familiar, unfamiliar = rng.integers(0, 9, 70), rng.integers(3, 12, 40)
    expected = sk.roc_auc_score([0] * 70 + [1] * 40, [*familiar, *unfamiliar])
    assert_allclose(metrics.auroc(familiar, unfamiliar), expected, 1e-6)


def test_auroc_keeps_scores_apart_that_float32_would_merge():
    assert metrics.auroc(np.array([1e-12, 1e-11]) - 1, np.array([1e-9, 1e-8]) - 1) == 1
    assert metrics.auroc(np.array([2**40]), np.array([2**40 + 1])) == 1
    assert jax.jit(metrics.auroc)(jnp.array([0.1, 0.4]), jnp.array([0.3, 0.9])) == 0.75


def test_bfloat16_log_probabilities_over_a_large_vocabulary():
    scales, labels = np.array([[0.02], [0.5], [1], [3]]), np.zeros(4, int)
    logits = jnp.asarray(scales * np.random.default_rng(0).normal(size=(4, 50_257)), jnp.bfloat16)
    expected = -special.log_softmax(np.asarray(logits, float), 1)[:, 0].mean()
    assert_allclose(metrics.nll(jax.jit(jax.nn.log_softmax)(logits), labels), expected, 0.01)


@pytest.mark.parametrize("metric", [metrics.accuracy, metrics.nll, metrics.brier, metrics.ece])
def test_a_mask_equals_dropping_what_it_marks(metric):
    rng = np.random.default_rng(0)
    log_probs, labels = (
        special.log_softmax(rng.normal(size=(5, 6, 4)), -1),
        rng.integers(4, size=(5, 6)),
    )
    mask = rng.random((5, 6)) < 0.6
    spoilt = np.where(mask[..., None], log_probs, np.nan), np.where(mask, labels, -100)
    masked = jax.jit(metric)(*spoilt, mask=mask.astype(int))
    assert_allclose(masked, jax.jit(metric)(log_probs[mask], labels[mask]), 1e-5)


def test_quantiles_intervals_and_coverage_of_a_mixture():
    rng = np.random.default_rng(0)
    means, noise = 3 * rng.normal(size=(6, 5)), rng.uniform(0.1, 2, (6, 5))

    def quantile(i, level):
        return optimize.brentq(
            lambda y: stats.norm.cdf(y, means[:, i], noise[:, i]).mean() - level, -50, 50
        )

    expected = np.array([[quantile(i, level) for i in range(5)] for level in (0.1, 0.9)])
    assert_allclose(metrics.quantiles(means, noise, [0.1, 0.9]), expected, atol=1e-4)
    assert_allclose(metrics.interval(means, noise, level=0.8), expected, atol=1e-4)
    assert_allclose(metrics.quantiles(means, 0, [0.1, 0.9]), [means.min(0), means.max(0)], 1e-5)
    targets = expected[[0, 0, 1, 1, 1], range(5)] + [-0.01, 0.01, -0.01, 0.01, np.nan]
    assert metrics.coverage(means, targets, noise, level=0.8, mask=~np.isnan(targets)) == 0.5
    assert_allclose(
        metrics.gaussian_log_likelihood(means, targets, noise, mask=~np.isnan(targets)),
        np.log(stats.norm.pdf(targets, means, noise).mean(0)[:4]).mean(),
        1e-5,
    )


def test_binary_logits_and_ignored_labels():
    rng, binary = np.random.default_rng(0), Bernoulli()
    logits, labels = rng.normal(size=(4, 30)), rng.integers(2, size=30)
    expected = sk.log_loss(labels[5:], special.expit(logits).mean(0)[5:])
    labels[:5] = -100
    assert_allclose(
        metrics.nll(metrics.log_predictive(logits, likelihood=binary), labels), expected, 1e-5
    )
    assert_allclose(jax.jit(metrics.log_likelihood)(logits, labels, binary), -expected, 1e-5)


def test_soft_labels_score_the_averaged_probabilities():
    rng = np.random.default_rng(0)
    logits, shares = rng.normal(size=(4, 30, 3)), rng.dirichlet(np.ones(3), 30)
    expected = np.sum(shares * np.log(special.softmax(logits, -1).mean(0))) / 30
    assert_allclose(jax.jit(metrics.log_likelihood)(logits, shares, Categorical()), expected, 1e-5)


def test_novelty_ignores_shifts_temperature_ruled_out_classes_padding_and_other_inputs():
    rng, novelty = np.random.default_rng(0), jax.jit(metrics.novelty)
    logits = 3 * rng.normal(size=(6, 5)) + rng.normal(size=(8, 6, 5))
    scores = novelty(logits)
    assert_allclose(novelty(logits / 3 + rng.normal(size=(8, 6, 1))), scores, 1e-4)
    assert_allclose(novelty(1e4 * logits), scores, 1e-4)
    assert_allclose(novelty(logits[:, :1]), scores[:1], 1e-5)
    assert_allclose(novelty(jnp.asarray(logits, jnp.bfloat16)), scores, 0.05)
    for ruled_out in (-np.inf, -1e4, np.finfo("f").min):
        assert_allclose(novelty(np.insert(logits, 2, ruled_out, -1)), scores, 1e-4)
    tokens = np.stack([logits, logits[:, ::-1], np.nan * logits], 2)
    mask = np.tile([True, True, False], (6, 1))
    with pytest.raises(ValueError, match=r"Use metrics\.entropy"):
        novelty(tokens, mask=mask)
    assert_allclose(novelty(logits[..., 1] - logits[..., 0]), novelty(logits[..., :2]), 1e-4)
    assert (novelty(2 * logits - logits.mean(0)) > scores).all()
    assert np.isfinite(novelty(0 * logits)).all()


def test_regression():
    rng = np.random.default_rng(0)
    means, targets, noise = (
        rng.normal(size=(6, 5, 2)),
        rng.normal(size=(5, 2)),
        rng.uniform(1, 2, (6, 1, 1)),
    )
    mean, variance = metrics.predictive_moments(means, noise)
    assert_allclose(mean, means.mean(0), 1e-5)
    assert_allclose(variance, (means**2 + noise**2).mean(0) - means.mean(0) ** 2, 1e-5)
    density = stats.norm.pdf(targets, means, noise).prod(-1).mean(0)
    assert_allclose(
        metrics.gaussian_log_likelihood(means, targets, noise), np.log(density).mean(), 1e-5
    )


@pytest.mark.parametrize("metric", [metrics.accuracy, metrics.nll, metrics.brier, metrics.ece])
@pytest.mark.parametrize(
    ("log_probs", "labels", "message"),
    [
        (UNIFORM, [0, 4], "labels must lie"),
        (UNIFORM, [-1, 0], "labels must lie"),
        (np.exp(UNIFORM), [0, 1], "log_probs must be the logs"),
        (UNIFORM * np.nan, [0, 1], "log_probs must be the logs"),
    ],
)
def test_bad_values_raise_or_give_nan(metric, log_probs, labels, message):
    with pytest.raises(ValueError, match=message):
        metric(log_probs, np.array(labels))
    assert np.isnan(jax.jit(metric)(log_probs, np.array(labels)))


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (metrics.nll, (UNIFORM, np.zeros((2, 1), int)), "labels"),
        (metrics.nll, (UNIFORM[None], np.zeros(2, int)), "log_predictive"),
        (metrics.nll, (UNIFORM, np.zeros(2)), "integers"),
        (metrics.nll, (UNIFORM[:0], np.zeros(0, int)), "empty"),
        (metrics.entropy, (UNIFORM,), r"logits\[None\]"),
        (metrics.log_predictive, (np.ones((3, 2, 1)),), "binary"),
        (metrics.entropy, (np.full((4, 2, 4), 0.25),), "are probabilities"),
        (metrics.novelty, (np.ones((1, 2, 3)),), "two samples"),
        (metrics.interval, (np.ones((6, 5)),), "either noise_stddev"),
        (metrics.auroc, (np.ones((2, 2)), np.ones(2)), "one score for each"),
        (metrics.auroc, (np.ones(2), np.array([np.nan])), "NaN"),
        (metrics.gaussian_log_likelihood, (np.ones((3, 2, 1)), np.ones(2), 1), "targets"),
        (metrics.gaussian_log_likelihood, (np.ones((3, 2)), np.ones(2), 0), "above 0"),
        (metrics.predictive_moments, (np.ones((3, 3)), np.ones(3)), "noise_stddev"),
        (metrics.predictive_moments, (np.ones((3, 3)), -1), "0 or more"),
        (metrics.quantiles, (np.ones((6, 5)), 1, [5, 95]), "between 0 and 1"),
        (metrics.coverage, (np.ones((6, 5)), np.full(5, np.nan), 1), "mask="),
        (partial(metrics.interval, level=90), (np.ones((6, 5)), 1), "below 1"),
        (partial(metrics.nll, mask=np.ones(4)), (UNIFORM, np.zeros(2, int)), "shaped like"),
        (partial(metrics.nll, mask=np.zeros(2)), (UNIFORM, np.zeros(2, int)), "at least one"),
        (partial(metrics.nll, mask=np.ones(2) / 2), (UNIFORM, np.zeros(2, int)), "booleans"),
    ],
)
def test_bad_arguments_are_explained(metric, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        metric(*arguments)


def test_the_risk_at_each_coverage_is_that_of_a_loop_with_ties():
    rng = np.random.default_rng(0)
    doubts, is_wrong = rng.integers(5, size=40), rng.random(40) < 0.3
    for threshold, coverage, risk in zip(*vo.metrics.risk_coverage(doubts, is_wrong), strict=True):
        answered = doubts <= threshold
        assert_allclose([coverage, risk], [answered.mean(), is_wrong[answered].mean()], 1e-6)
