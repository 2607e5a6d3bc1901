"""`fit` against closed forms and known truths, with little data and with much."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import vogn_optax as vo
from vogn_optax._fit.folds import deal
from vogn_optax.likelihoods import Bernoulli, Categorical, Normal, Poisson

KEY = jax.random.key(0)
fit = functools.partial(vo.fit, KEY, progress=False)
WEIGHTS = np.array([1.0, -2.0, 0.5])


def init_line(key):
    return {"w": jax.random.normal(key, (3,)), "b": jnp.zeros(())}


def line(params, x):
    return x @ params["w"] + params["b"]


def init_mlp(key):
    first, second = jax.random.split(key)
    return [jax.random.normal(first, (1, 24)), jnp.zeros(24), jax.random.normal(second, (24,)) / 5]


def mlp(params, x):
    return jnp.tanh(x @ params[0] + params[1]) @ params[2]


def linear_data(size, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 3))
    return x, 100 + 10 * (x @ WEIGHTS + noise * rng.normal(size=size))


def least_squares(x, y, at, noise=None):
    """The mean and the stddev of the line at `at` under a flat prior, and the noise."""
    x, at = (np.c_[v, np.ones(len(v))] for v in (x, at))
    w, squares = np.linalg.lstsq(x, y)[:2]
    noise = noise or np.sqrt(squares[0] / (len(y) - 4))
    return at @ w, noise * np.sqrt(np.sum(at @ np.linalg.inv(x.T @ x) * at, 1)), noise


@pytest.mark.parametrize(
    ("size", "noise"), [(50, None), (50, 20.0), (200, None)], ids=["exact", "stated", "chains"]
)
def test_a_line_gets_the_posterior_of_least_squares(size, noise):
    (x, y), at = linear_data(size), 3 * np.eye(3)
    fitted = fit(init_line, line, (x, y), likelihood=Normal(noise))
    mean, stddev, level = least_squares(x, y, at, noise)
    draws = fitted.draws(KEY, at, 128)
    assert (abs(fitted.predict(at) - mean) < (1.2 if noise else 0.5) * stddev).all()
    np.testing.assert_allclose(draws.std(0), stddev, rtol=0.3)
    np.testing.assert_allclose(fitted.level, 1 if noise else level, rtol=0.1)
    spread = np.hypot(stddev, level)
    np.testing.assert_allclose(np.ptp(fitted.interval(at, 0.9), axis=0), 3.29 * spread, rtol=0.12)
    np.testing.assert_allclose(fitted.log_prob(at, mean), -np.log(spread * 2.507), atol=0.25)


def test_an_exact_function_is_interpolated_and_doubted_in_a_gap():
    x = np.r_[np.linspace(-2, -1, 8), np.linspace(1, 2, 8)][:, None]
    fitted = fit(init_mlp, mlp, (x, np.sin(2 * x[:, 0])), likelihood=Normal())
    at = np.array([[-1.52], [1.52], [0.1]])
    (lower, upper), truth = fitted.interval(at, 0.99), np.sin(2 * at[:, 0])
    assert ((lower < truth) & (truth < upper)).all()
    assert (upper - lower)[:2].max() < 2e-3 and (upper - lower)[2] > 20 * (upper - lower)[0]
    assert fitted.novelty(at).argmax() == 2
    np.testing.assert_allclose(fitted.draws(KEY, at, 4)[:, 1:], fitted.draws(KEY, at[1:], 4), 1e-3)


@pytest.mark.parametrize("y", [np.arange(5.0), np.full(5, 7.0)], ids=["five", "all alike"])
def test_five_examples_leave_doubt(y):
    fitted = fit(init_mlp, mlp, (np.linspace(-1, 1, 5)[:, None], y), likelihood=Normal())
    at = np.array([[0.0], [1.0], [8.0]])
    lower, upper = fitted.interval(at)
    assert lower[0] < y[2] < upper[0] and upper[2] - lower[2] > 0.5


@pytest.mark.parametrize("likelihood", [Bernoulli(), Poisson()], ids=["Bernoulli", "Poisson"])
def test_chains_agree_with_laplace_s_method_on_a_generalised_linear_model(likelihood):
    x = linear_data(500)[0] / 2
    y = np.asarray(likelihood.sample(KEY, x @ WEIGHTS))
    design, w = np.c_[x, np.ones(500)], np.r_[WEIGHTS, 0]
    for _ in range(10):
        mean = np.exp(design @ w) if likelihood == Poisson() else stats.logistic.cdf(design @ w)
        variance = mean if likelihood == Poisson() else mean * (1 - mean)
        covariance = np.linalg.inv(design.T * variance @ design)
        w += covariance @ design.T @ (y - mean)
    outputs = fit(init_line, line, (x, y), likelihood=likelihood).outputs(x[:4])
    outputs = jax.tree.leaves(outputs)[0]
    stddev = np.sqrt(np.sum(design[:4] @ covariance * design[:4], 1))
    assert (abs(outputs.mean(0) - design[:4] @ w) < 0.6 * stddev).all()
    np.testing.assert_allclose(outputs.std(0), stddev, rtol=0.3)


def test_classes_that_are_easy_to_separate_get_confident_probabilities(tmp_path):
    def init(key):
        first, second = jax.random.normal(key, (2, 64, 32))
        return [first / 8, jnp.zeros(32), second[:10].T / 6]

    def masked(params, x):
        logits = jax.nn.relu(x @ params[0] + params[1]) @ params[2]
        return jnp.pad(logits, ((0, 0), (0, 1)), constant_values=-jnp.inf)

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    (x, x_test), (y, y_test) = (np.split(v[order], [500]) for v in ((x - x.mean()) / x.std(), y))
    fitted = fit(init, masked, (x, y), likelihood=Categorical())
    p = fitted.predict(x_test)
    assert abs(p.max(1).mean() - np.mean(p.argmax(1) == y_test)) < 0.05
    linear = LogisticRegression(max_iter=500).fit(x, y).predict_log_proba(x_test)
    assert fitted.log_prob(x_test, y_test).mean() > linear[np.arange(len(y_test)), y_test].mean()

    every = fitted.draws(KEY, x_test[:20], 128)
    np.testing.assert_allclose(every.mean(0), p[:20], atol=1e-5)
    np.testing.assert_allclose(fitted.draws(KEY, x_test[:20], 1), every[:1], atol=1e-5)
    assert every[..., :10].std(0).max() > 0.1
    fitted.save(tmp_path / "digits")
    np.testing.assert_array_equal(vo.load(tmp_path / "digits", masked).predict(x_test), p)


@pytest.mark.parametrize(("size", "members"), [(64, 8), (101, 5), (128, 12)])
def test_each_row_is_left_out_by_one_chain_and_stays_with_it_as_the_data_grow(size, members):
    folds, later = deal(size, 128, members), deal(300, 512, members)
    np.testing.assert_array_equal(np.sort(folds[folds >= 0]), np.arange(size))
    assert all(np.isin(own[own >= 0], grown).all() for own, grown in zip(folds, later, strict=True))


def test_each_output_gets_its_own_units_and_noise():
    x, y = linear_data(100, 0.1)
    y = np.c_[y, 1e-3 * linear_data(100, 1.0)[1]]
    y[0, 0] = -1
    init = lambda key: {"w": jax.random.normal(key, (3, 2)), "b": jnp.zeros(2)}  # noqa: E731
    fitted = fit(init, line, (x, y), likelihood=Normal(ignore=-1), num_steps=4000)
    np.testing.assert_allclose(fitted.level, [1, 0.01], rtol=0.25)


def test_growing_data_compile_only_when_they_double_and_an_acquisition_function_once(compilations):
    x, y = linear_data(65)
    acquisition = jax.jit(lambda fitted, x: fitted.predict(x) + fitted.stddev(x))
    first = fit(init_line, line, (x[:33], y[:33]), likelihood=Normal())
    acquisition(fit(init_line, line, (x[:34], y[:34]), likelihood=Normal(), start=first), x)
    first.predict(x[:3])
    compilations.clear()
    fitted = fit(init_line, line, (x[:64], y[:64]), likelihood=Normal(), start=first)
    upper, many = acquisition(fitted, x), fitted.predict(np.tile(x, (9, 1)))
    assert not compilations
    fit(init_line, line, (x, y), likelihood=Normal(), start=first)
    assert compilations
    np.testing.assert_allclose(upper - fitted.stddev(x), many[-65:], rtol=1e-5)
    x, y = x[:64], y[:64]
    mean, stddev, _ = least_squares(x, y, np.eye(3))
    assert (abs(fitted.predict(np.eye(3)) - mean) < 0.5 * stddev).all()


def test_a_model_that_reads_a_changed_variable_is_fitted_anew():
    (x, y), column = linear_data(16), [0]

    def model(params, x):
        return params["b"] + params["w"][0] * x[:, column[0]]

    for column[0] in (0, 1):
        fitted = fit(init_line, model, (x, y > 100), likelihood=Bernoulli(), num_steps=32)
        changes = fitted.predict(np.eye(3)) != fitted.predict(np.zeros((3, 3)))
        assert np.flatnonzero(changes).tolist() == column


def test_a_table_in_its_own_units_is_standardised_and_read_by_name():
    x, y = linear_data(50)
    table = pd.DataFrame(x * [1e3, 1, 1e-3] + [5e3, 0, 0], columns=["a", "b", "c"])
    fitted = fit(init_line, line, (table, pd.Series(y)), likelihood=Normal())
    mean, stddev, _ = least_squares(x, y, x[:3])
    assert (abs(fitted.predict(table[["c", "a", "b"]][:3]) - mean) < 0.5 * stddev).all()
    with pytest.raises(ValueError, match="lacks the columns"):
        fitted.predict(table[["a", "b"]])


def test_batches_give_the_fit_of_their_concatenation():
    x, y = linear_data(50)
    batches = ((x[i : i + 20], y[i : i + 20]) for i in range(0, 50, 20))
    one, other = (fit(init_line, line, data, likelihood=Normal()) for data in ((x, y), batches))
    np.testing.assert_array_equal(one.predict(np.eye(3)), other.predict(np.eye(3)))


def test_chains_on_a_mesh_are_those_of_one_device():
    x, y = linear_data(500)
    one, other = (
        fit(init_line, line, (x, 1.0 * (y > 100)), likelihood=Bernoulli(), num_steps=32, mesh=mesh)
        for mesh in (None, jax.make_mesh((2, 2), ("a", "b")))
    )
    np.testing.assert_allclose(one.outputs(x[:4]), other.outputs(x[:4]), rtol=1e-3, atol=1e-3)


def test_trained_members_are_calibrated_and_grow_without_compiling(compilations):
    (x, y), at = linear_data(4000), 3 * np.eye(3)
    train = functools.partial(
        fit, init_line, line, likelihood=Normal(), optimizer=vo.auto_vogn, num_members=1
    )
    first = train((x[:3000], y[:3000]), start=train((x[:2900], y[:2900])))
    compilations.clear()
    fitted = train((x, y), start=first)
    assert not compilations and len(fitted.posteriors) == 1
    mean, stddev, noise = least_squares(x, y, at)
    assert (abs(fitted.predict(at) - mean) < 3 * stddev).all()
    np.testing.assert_allclose(fitted.stddev(x).mean(), noise, rtol=0.12)


ADAM = optax.adam(0.05)


def init_classes(key):
    return {"w": jax.random.normal(key, (3, 2)), "b": jnp.zeros(2)}


def classes(size, seed=0):
    x = linear_data(size, seed=seed)[0]
    return x, (np.random.default_rng(seed + 9).logistic(size=size) < x @ WEIGHTS).astype(int)


def test_a_stream_resumes_from_its_checkpoint(tmp_path):
    x, y = classes(330)
    batches = [(x[i : i + 50], y[i : i + 50]) for i in range(0, 330, 50)]
    options = {"optimizer": ADAM, "data_size": 330, "num_steps": 40, "likelihood": Categorical()}
    whole = fit(init_classes, line, batches, **options)
    with pytest.raises(ValueError, match="ended after 7 of 40"):
        fit(init_classes, line, iter(batches), checkpoint=tmp_path, **options)
    with pytest.raises(ValueError, match="other data"):
        fit(init_classes, line, [(x, 1 - y) for x, y in batches], checkpoint=tmp_path, **options)
    with pytest.raises(ValueError, match="another model"):
        fit(init_classes, lambda p, x: -line(p, x), batches, checkpoint=tmp_path, **options)
    # What the checkpoint has seen is skipped, so it may come in another order.
    altered = batches[5::-1] + (batches * 6)[6:]
    resumed = fit(init_classes, line, altered, checkpoint=tmp_path, **options)
    np.testing.assert_allclose(resumed.predict(x), whole.predict(x), atol=1e-6)
    with pytest.raises(ValueError, match="another num_steps"):
        fit(init_classes, line, batches, checkpoint=tmp_path, **options | {"num_steps": 41})


@pytest.mark.parametrize("members", [2, 1], ids=["members apart", "batch apart"])
def test_training_on_a_mesh_finds_the_true_probabilities(members):
    mesh, (x, _) = jax.make_mesh((2,), ("devices",)), classes(50, 1)
    options = {"optimizer": ADAM, "num_members": members, "num_steps": 200, "mesh": mesh}
    fitted = fit(init_classes, line, classes(3000), likelihood=Categorical(), **options)
    assert len(fitted.posteriors) == members
    assert abs(fitted.predict(x)[:, 1] - stats.logistic.cdf(x @ WEIGHTS)).mean() < 0.04


def test_no_draws_give_the_weights_of_a_plain_loop_and_divergence_is_named():
    x, y = classes(64)
    options = {"likelihood": Categorical(), "data_size": 64, "num_steps": 5, "num_samples": 0}
    start, sgd = init_classes(KEY), optax.sgd(1.0)
    train = functools.partial(fit, lambda _: start, line, optimizer=sgd, num_members=1, **options)
    fitted, (w, b) = train([(x, y)]), (np.asarray(start["w"]), np.zeros(2))
    for _ in range(5):
        errors = special.softmax(x @ w + b, 1) - np.eye(2)[y]
        w, b = w - x.T @ errors / 64, b - errors.mean(0)
    np.testing.assert_allclose(fitted.predict(x), special.softmax(x @ w + b, 1), atol=1e-5)
    with pytest.raises(ValueError, match="diverged"):
        train([(1e30 * x, y)], standardize=False, optimizer=optax.sgd(1e30))


X, Y = linear_data(20)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[:-1]), {}, "one entry for each example"),
        ((X[:0], Y[:0]), {}, "at least one example"),
        ((np.where(X > 1, np.nan, X), Y), {}, "NaN"),
        ((X, np.r_[Y[:-1], np.inf]), {}, "infinity"),
        ((X, Y), {"weights": -Y}, "weights must"),
        ((X, Y), {"mask": Y}, "mask must"),
        ((X, Y), {"optimizer": optax.lbfgs()}, "optimizer"),
        ((X, np.c_[Y, Y]), {}, "shape of the means"),
        ((X, Y), {"likelihood": Bernoulli()}, "between 0 and 1"),
        ((X, np.full(20, -100)), {"likelihood": Bernoulli()}, "ignores"),
        ((X, Y), {"likelihood": Normal}, "likelihood must be"),
        ((X, Y), {"epochs": 3}, "'epochs'"),
        ((X, Y), {"num_members": 0}, "num_members"),
        (X, {}, "pair"),
        (iter([]), {}, "no batches"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(init_line, line, data, **{"likelihood": Normal()} | options)


def test_a_model_that_gives_nan_is_refused():
    with pytest.raises(ValueError, match="often NaN"):
        fit(init_line, lambda p, x: line(p, jnp.log(x)), (X, Y), likelihood=Normal(), num_steps=8)
