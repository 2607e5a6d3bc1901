"""Algorithm 1, against a NumPy transcription and against fixed points."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical, normal


def apply(tx, params, opt_state, grad, curvature):
    updates, opt_state = tx.update(grad, opt_state, params, curvature=curvature)
    return optax.apply_updates(params, updates), opt_state


def fit(loss_fn, tx, params, batch, steps, num_samples=1):
    step = vo.make_train_step(loss_fn, tx, num_samples=num_samples)

    def body(carry, key):
        return step(key, *carry, batch)[:2], None

    keys = jax.random.split(jax.random.key(0), steps)
    params, opt_state = jax.lax.scan(body, (params, tx.init(params)), keys)[0]
    return vo.posterior(opt_state, params)


@pytest.mark.parametrize("seed", range(4))
def test_random_settings_follow_the_printed_algorithm(seed, x64):
    rng = np.random.default_rng(seed)
    alpha, beta1, beta2, gamma, rho = rng.uniform(0.05, 0.9, 5)
    size, delta, s = 50, 3.0, rng.uniform(0.1, 1, (2, 3))
    tx = vo.vogn(
        lambda t: alpha / (1 + jnp.float64(t)),
        size,
        momentum=beta1,
        curvature_rate=beta2,
        prior_precision=delta,
        damping=gamma,
        tempering=lambda t: jnp.minimum(0.1 + 0.2 * t, 1),
        augmentation_factor=rho,
        initial_curvature=list(s),
        deterministic=[False, True],
    )
    mu, m, has_prior = rng.normal(size=(2, 3)), 0, np.array([[1.0], [0.0]])
    params = list(map(jnp.asarray, mu))
    opt_state, step = tx.init(params), jax.jit(apply, static_argnums=0)
    for t in range(7):
        tau = min(0.1 + 0.2 * t, 1)
        decay = has_prior * tau * delta / (rho * size)
        sigma = has_prior / np.sqrt(rho * size * (s + decay + gamma))
        assert_close(vo.posterior(opt_state, params).stddev, list(sigma), 1e-12)
        g, h = rng.normal(size=(2, 3)), rng.uniform(size=(2, 3))
        m = beta1 * m + g + decay * mu
        s = (1 - tau * beta2) * s + beta2 * h
        mu = mu - alpha / (1 + t) * m / (s + decay + gamma)
        params, opt_state = step(tx, params, opt_state, list(g), list(h))
        assert_close(params, list(mu), 1e-12)


@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_regression_reaches_the_fixed_point(kind):
    size, delta = 60, 2.0
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 3))
    signal = x @ [1.0, -0.5, 0.2] + rng.normal(size=size)
    y, link = (signal, lambda f: f) if kind == "linear" else (1.0 * (signal > 0), special.expit)
    nodes, masses = np.polynomial.hermite_e.hermegauss(10)
    eps = np.stack(np.meshgrid(nodes, nodes, nodes), -1).reshape(-1, 3)
    mass = np.einsum("i,j,k->ijk", masses, masses, masses).ravel() / masses.sum() ** 3

    def conditions(z):
        mean, precision = z[:3], np.exp(z[3:])
        residuals = link((mean + eps / np.sqrt(precision)) @ x.T) - y
        stationary = mass @ residuals @ x + delta * mean
        return [*stationary, *(mass @ residuals**2 @ x**2 + delta - precision)]

    root = optimize.root(conditions, [0, 0, 0, 3, 3, 3])
    assert root.success

    def loss_fn(w, example):
        f = example[0] @ w
        return (
            (f - example[1]) ** 2 / 2 if kind == "linear" else jax.nn.softplus(f) - example[1] * f
        )

    rate = optax.cosine_decay_schedule(0.01, 3000)
    tx = vo.vogn(
        rate, size, prior_precision=delta, damping=0, curvature_rate=0.005, initial_curvature=1
    )
    q = fit(loss_fn, tx, jnp.zeros(3), (x, y), 3000, num_samples=8)
    stddev = np.exp(-root.x[3:] / 2)
    np.testing.assert_allclose(q.stddev, stddev, rtol=0.01)
    np.testing.assert_allclose((q.mean - root.x[:3]) / stddev, 0, atol=0.08)


def test_an_ignored_leaf_tends_to_the_prior():
    tx = vo.vogn(0.02, 100, prior_precision=4, damping=0, curvature_rate=0.05)
    params = {"used": jnp.ones(()), "ignored": jnp.ones(3)}
    q = fit(lambda p, x: (p["used"] - x) ** 2, tx, params, normal(0, 8), 600)
    np.testing.assert_allclose(q.mean["ignored"], 0, atol=1e-5)
    np.testing.assert_allclose(q.stddev["ignored"], 0.5, rtol=1e-5)


def test_curvature_does_not_depend_on_data_size():
    x = normal(0, 8)
    for size in (10, 10_000):
        tx = vo.vogn(0.0, size, curvature_rate=1, prior_precision=1, damping=0)
        q = fit(lambda w, x: w * x, tx, jnp.zeros(()), x, 2)
        np.testing.assert_allclose((q.stddev**-2 - 1) / size, np.mean(x**2), rtol=1e-5)


@pytest.mark.parametrize(
    ("grad", "curvature"), [(np.nan, 1), (-np.inf, 1), (1e20, np.inf), (1, np.nan), (1, -1e-6)]
)
def test_an_unusable_step_is_skipped_and_counted(grad, curvature):
    tx, params = vo.vogn(0.1, 10), [jnp.ones(2), jnp.ones(9000)]
    params, before = apply(tx, params, tx.init(params), params, params)
    grads, squares = ([jnp.ones(2), jnp.ones(9000).at[7].set(bad)] for bad in (grad, curvature))
    after_params, after = apply(tx, params, before, grads, squares)
    assert_identical(after_params, params)
    assert_identical(after[0]._replace(count=0, skipped=0), before[0]._replace(count=0))
    assert after[0].skipped == 1


def test_the_largest_finite_moments_are_usable():
    tx, huge = vo.vogn(0.1, 10), jnp.full(1000, 3e38)
    _, opt_state = apply(tx, jnp.ones(1000), tx.init(jnp.ones(1000)), huge, huge)
    assert opt_state[0].skipped == 0


def test_an_undamped_deterministic_leaf_without_gradient_stays_put():
    tx = vo.vogn(0.1, 10, damping=0, initial_curvature=0, deterministic=True)
    params, _ = apply(tx, jnp.ones(2), tx.init(jnp.ones(2)), jnp.zeros(2), jnp.zeros(2))
    assert_identical(params, jnp.ones(2))


@pytest.mark.parametrize("mask", [{"a": True, "b": False}, lambda p: {k: k == "a" for k in p}])
def test_mask_as_a_prefix_or_a_function(mask):
    params = {"a": [jnp.ones(1), jnp.ones(1)], "b": jnp.ones(1)}
    q = vo.posterior(vo.vogn(0.1, 10, deterministic=mask).init(params), params)
    assert [bool(s[0] > 0) for s in jax.tree.leaves(q.stddev)] == [False, False, True]


def test_bfloat16_runs_for_ten_thousand_steps_and_its_curvature_moves():
    tx = vo.vogn(1e-3, 100, curvature_rate=1e-3, initial_curvature=1, damping=0, prior_precision=1)
    x = jnp.full((4, 3), 2, jnp.bfloat16)
    q = fit(lambda w, x: w @ x, tx, jnp.zeros(3, jnp.bfloat16), x, 10_000)
    assert (q.mean.dtype, q.stddev.dtype) == (jnp.bfloat16, jnp.float32)
    assert jnp.isfinite(q.mean).all()
    np.testing.assert_allclose(q.stddev, (100 * 4 + 1) ** -0.5, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", -1.0),
        ("learning_rate", np.nan),
        ("data_size", 0),
        ("momentum", 1.0),
        ("curvature_rate", -0.1),
        ("curvature_rate", 1.5),
        ("prior_precision", 0),
        ("prior_precision", np.ones(2)),
        ("damping", np.inf),
        ("damping", "1e-3"),
        ("tempering", 0),
        ("tempering", 2000.0),
        ("tempering", optax.linear_schedule(1.0, 2000.0, 10)),
        ("augmentation_factor", np.nan),
        ("initial_curvature", -1),
        ("initial_curvature", None),
        ("initial_curvature", {"w": jnp.array([1.0, np.nan])}),
        ("initial_curvature", {"w": jnp.ones(3)}),
        ("initial_curvature", {"v": jnp.ones(2)}),
        ("deterministic", {"v": True}),
        ("deterministic", {"w": 1.0}),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        vo.vogn(**{"learning_rate": 0.1, "data_size": 10, name: value}).init({"w": jnp.ones(2)})


def test_only_a_number_stands_for_a_subtree_of_initial_curvature():
    params = {"layer": {"scale": jnp.ones(2), "bias": jnp.ones(2)}}
    tx = vo.vogn(0.1, 10, prior_precision=5, damping=0, initial_curvature={"layer": 2.0})
    for stddev in jax.tree.leaves(vo.posterior(tx.init(params), params).stddev):
        np.testing.assert_allclose(stddev, (5 + 10 * 2) ** -0.5, rtol=1e-6)
    with pytest.raises(ValueError, match="nothing for the leaf 'layer/bias'"):
        vo.vogn(0.1, 10, initial_curvature={"layer": jnp.ones(2)}).init(params)


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.complex64])
def test_parameters_must_be_real(dtype):
    with pytest.raises(TypeError, match=r"'a/w'.*Cast it"):
        vo.vogn(0.1, 10).init({"a": {"w": jnp.ones(2, dtype)}})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": None}, "needs params"),
        ({"curvature": None}, "needs curvature"),
        ({"curvature": {"w": jnp.ones((8, 2))}}, r"\(8, 2\) for the leaf 'w'.*not per-example"),
        ({"curvature": {"v": jnp.ones(2)}}, "nothing for the leaf 'w'"),
        ({"curvature": {"v": 1.0, "w": jnp.ones(2)}}, "leaf 'v' that params lacks"),
        ({"updates": {"w": jnp.ones((8, 2))}}, "updates has shape"),
    ],
)
def test_a_bad_update_is_explained(arguments, message):
    tx, tree = vo.vogn(0.1, 10), {"w": jnp.ones(2)}
    call = {"updates": tree, "state": tx.init(tree), "params": tree, "curvature": tree}
    with pytest.raises(ValueError, match=message):
        tx.update(**call | arguments)
