"""`fit` on data as people have them: in any units, with gaps, weights and wild values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import vogn_optax as vo
from vogn_optax.likelihoods import Gamma, Normal, NormalMixture, Poisson, StudentT

RNG, N = np.random.default_rng(0), 100
U = RNG.uniform(-1, 1, (600, 2))
Y = np.sin(2 * U[:, 0]) + U[:, 1] + 0.05 * RNG.normal(size=600)
FRAME = pd.DataFrame((U * [25, 40_000] + [45, 60_000]).round(), columns=["age", "income"])


def init(key, outputs=1):
    first, second = jax.random.normal(key, (2, 16, max(outputs, 2)))
    head = {"v": second[:, :outputs] / 4, "c": jnp.zeros(outputs)}
    return {"w": first[:, :2].T / 2**0.5, "b": jnp.zeros(16)} | head


def net(p, x, activation=jnp.tanh):
    return activation(x @ p["w"] + p["b"]) @ p["v"] + p["c"]


def fit(x, y, likelihood=None, model=(init, net), **options):
    options |= {"likelihood": likelihood or Normal(), "progress": False}
    return vo.fit(jax.random.key(0), *model, (x, y), **options)


def rmse(fitted, x, y=Y[N:]):
    return np.sqrt(np.mean((np.asarray(fitted.predict(x), float) - y) ** 2))


def coverage(fitted, x, y):
    lower, upper = fitted.interval(x)
    return np.mean((lower <= y) & (y <= upper))


@pytest.fixture(scope="module")
def fitted():
    return fit(FRAME[:N], Y[:N])


@pytest.mark.parametrize(
    "x",
    [
        FRAME.astype(int),
        0.05 * U + [7.4, 9.8],
        U * [60, 1] + [1.7e9, 0],
        (1e3 * U + 1.7e12).astype(int),
    ],
    ids=["integers", "narrow", "seconds", "milliseconds"],
)
def test_a_table_in_any_units_fits_alike(x):
    assert rmse(fit(x[:N], Y[:N]), x[N:]) < 0.07


def test_a_mapping_is_scaled_but_for_its_indices_and_what_the_model_takes_the_logarithm_of():
    def model(p, x):
        shift = jnp.arange(40.0)[x["group"]] + jnp.arange(40.0)[x["table"][:, 1].astype(int)]
        return net(p, jnp.stack([x["table"][:, 0], x["income"]], 1))[:, 0] + shift - 2 * x["group"]

    group = np.arange(600) % 40
    x = {"group": group, "income": FRAME.income.values, "table": np.c_[FRAME.age, group]}
    train, test = (jax.tree.map(lambda v, s=s: v[s], x) for s in (slice(N), slice(N, None)))
    assert rmse(fit(train, Y[:N], model=(init, model)), test) < 0.07
    x = np.exp(3 * U)
    assert rmse(fit(x[:N], Y[:N], model=(init, lambda p, x: net(p, jnp.log(x) / 3))), x[N:]) < 0.07


def test_targets_far_from_zero_keep_their_precision():
    found, y = fit(U[:N], 1.7e9 + 20 * Y[:N]), 1.7e9 + 20 * Y[N:]
    assert found.stddev(U[N:]).mean() == pytest.approx(1, rel=0.3)
    assert found.log_prob(U[N:], y).mean() > -1.7


def test_copies_of_rows_change_nothing():
    once, copied = fit(U[:N], Y[:N]), fit(np.tile(U[:N], (4, 1)), np.tile(Y[:N], 4))
    np.testing.assert_array_equal(once.interval(U), copied.interval(U))


@pytest.mark.parametrize("way", ["nan", "mask", "weights", "noise"])
def test_spoilt_targets_can_be_marked(way):
    is_bad = np.arange(N) % 5 == 0
    y = np.where(is_bad, np.nan if way == "nan" else 4, Y[:N])
    options = {
        "mask": {"mask": ~is_bad},
        "weights": {"weights": np.where(is_bad, 1e-7, 1)},
        "noise": {"likelihood": Normal(np.where(is_bad, 50, 0.05))},
    }
    assert rmse(fit(U[:N], y, **options.get(way, {})), U[N:]) < 0.08


def test_columns_go_by_name_and_a_wrong_count_is_refused(fitted):
    turned, expected = FRAME[["income", "age"]], fitted.predict(FRAME[:1])
    for row in (turned.iloc[0], turned.iloc[0].to_dict(), turned[:1]):
        np.testing.assert_array_equal(fitted.predict(row), expected)
    with pytest.raises(ValueError, match="same columns"):
        fitted.predict(FRAME.values[:, :1])
    assert rmse(fit(turned[:N], Y[:N], start=fitted), FRAME[N:]) < 0.07


def test_start_follows_data_that_outgrow_its_scaling():
    assert rmse(fit(FRAME.values[:N], Y[:N], start=fit(U[:N], Y[:N])), FRAME.values[N:]) < 0.07


def test_a_saved_fit_refuses_another_function_and_keeps_any_setting(fitted, tmp_path):
    fitted.save(tmp_path / "model", settings={"fitted": "today"})
    assert vo.load(tmp_path / "model", net).settings == {"fitted": "today"}
    with pytest.raises(ValueError, match="another function"):
        vo.load(tmp_path / "model", functools.partial(net, activation=jax.nn.relu))


def test_chains_resume_from_a_checkpoint_of_the_same_data_alone(fitted, tmp_path):
    options = {"checkpoint": tmp_path}
    fit(FRAME[:N], Y[:N], **options)
    max(tmp_path.iterdir()).rename(tmp_path / "lost")
    np.testing.assert_array_equal(
        fit(FRAME[:N], Y[:N], **options).predict(FRAME), fitted.predict(FRAME)
    )
    with pytest.raises(ValueError, match="other data"):
        fit(FRAME[:N], -Y[:N], **options)


def test_more_data_do_not_end_the_doubt_beyond_them():
    rng = np.random.default_rng(1)
    x, beyond = rng.uniform(-1, 1, (2100, 2)), rng.uniform([1.3, -1], [1.8, 1], (300, 2))
    y, truth = (np.sin(3 * z[:, 0]) + z[:, 1] + 0.05 * rng.normal(size=len(z)) for z in (x, beyond))
    found = fit(x, y, num_steps=8000, num_samples=32)
    assert coverage(found, beyond, truth) > 0.6 and 0.87 < coverage(found, x[:500], y[:500]) < 0.95


def test_students_t_is_not_moved_by_three_wild_targets():
    y = np.r_[50, -80, 100, Y[3:N]]
    assert rmse(fit(U[:N], y, StudentT(), num_steps=4000), U[N:]) < 0.08


@pytest.mark.parametrize("likelihood", [Gamma(), Poisson(), NormalMixture(2)], ids=str)
def test_skewed_targets_are_covered(likelihood):
    rng = np.random.default_rng(2)
    y = 20 * np.exp(U[:, 0]) * rng.gamma(2, 0.5, 600)
    y = rng.poisson(y) if likelihood == Poisson() else y
    is_mixture = isinstance(likelihood, NormalMixture)
    model = functools.partial(init, outputs=6 if is_mixture else 1), net
    # On 100 rows, two normals are too unsure of their shape to stop at 0, and cover 96 to 98%.
    found = fit(U[:-256], y[:-256], likelihood, model, num_steps=2000, num_samples=8)
    assert found.predict(U).shape == y.shape and 0.82 < coverage(found, U[-256:], y[-256:]) < 0.97
    assert is_mixture or found.quantiles(U[:32], 0.001).min() >= 0
