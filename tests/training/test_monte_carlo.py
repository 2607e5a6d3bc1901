"""`monte_carlo`, `predict` and the train step on one device."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical, normal

KEY = jax.random.key(0)
Q = vo.Gaussian(jnp.array([1.0, -2.0]), jnp.array([0.5, 2.0]))
X = normal(0, 6, 2)


def quadratic(w, x):
    return jnp.sum((w - x) ** 2) / 2


def test_many_samples_give_the_closed_form():
    m = jax.jit(vo.monte_carlo(vo.grad_moments(quadratic), 20_000))(KEY, Q, X)
    expected = np.mean((Q.mean - X) ** 2, 0) + Q.stddev**2
    np.testing.assert_allclose(m.grad, Q.mean - X.mean(0), atol=0.05)
    np.testing.assert_allclose(m.curvature, expected, rtol=0.03)
    np.testing.assert_allclose(m.loss, expected.sum() / 2, rtol=0.03)


def test_zero_samples_evaluate_at_the_mean():
    moments_fn = vo.grad_moments(quadratic)
    assert_identical(vo.monte_carlo(moments_fn, 0)(KEY, Q, X), moments_fn(Q.mean, X))
    assert_identical(vo.predict(jnp.add, 0)(KEY, Q, X[0]), (Q.mean + X[0])[None])


def test_every_example_of_every_sample_has_its_own_key():
    def loss_fn(w, x, key):
        return w.sum(), jax.nn.one_hot(jax.random.randint(key, (), 0, 100_000), 100_000)

    estimate = vo.monte_carlo(vo.grad_moments(loss_fn, has_aux=True, has_rng=True), 3)
    assert np.count_nonzero(jax.jit(estimate)(KEY, Q, X).aux) == 3 * len(X)


def test_program_and_memory_do_not_grow_with_samples():
    q = vo.Gaussian(jnp.ones((300, 300)), jnp.ones((300, 300)))
    moments_fn = vo.grad_moments(lambda w, x: jnp.tanh(x @ w).sum())
    few, many = (
        jax.jit(vo.monte_carlo(moments_fn, k)).lower(KEY, q, jnp.ones((4, 300))) for k in (3, 300)
    )
    assert few.as_text().count("\n") == many.as_text().count("\n")
    few, many = (x.compile().memory_analysis().temp_size_in_bytes for x in (few, many))
    assert many < 1.05 * few


def test_predict_gives_any_tree_a_sample_axis():
    out = vo.predict(lambda w, x, y: {"sum": w + x, "y": y}, 4000)(KEY, Q, 1.0, jnp.ones(3))
    assert out["y"].shape == (4000, 3)
    assert_close((out["sum"].mean(0), out["sum"].std(0)), (Q.mean + 1, Q.stddev), 0.05)


def test_the_train_step_is_its_public_pieces():
    tx, weights = vo.vogn(0.01, 50), np.arange(6.0)
    opt_state = tx.init(Q.mean)
    estimate = vo.monte_carlo(vo.grad_moments(quadratic), 2)
    m = estimate(KEY, vo.posterior(opt_state, Q.mean), X, weights=weights)
    updates, expected = tx.update(m.grad, opt_state, Q.mean, curvature=m.curvature)
    step = vo.make_train_step(quadratic, tx, num_samples=2)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = step(jax.random.PRNGKey(0), Q.mean, opt_state, X, weights=weights)
    assert_close(result, (Q.mean + updates, expected, m.loss))


def test_a_vmapped_sweep_equals_separate_runs():
    def run(key, rate, precision):
        tx = vo.vogn(rate, 50, prior_precision=precision)
        step = vo.make_train_step(quadratic, tx, num_samples=2)
        keys = jax.random.split(key, 5)
        carry, _ = jax.lax.scan(
            lambda c, k: (step(k, *c, X)[:2], 0), (Q.mean, tx.init(Q.mean)), keys
        )
        return vo.posterior(carry[1], carry[0])

    grid = jax.random.split(KEY), jnp.array([1e-3, 3e-3]), jnp.array([1.0, 9.0])
    swept, single = jax.jit(jax.vmap(run))(*grid), jax.jit(run)
    for i in range(2):
        assert_close(jax.tree.map(lambda x, i=i: x[i], swept), single(*(x[i] for x in grid)))


@pytest.mark.parametrize("trouble", ["all padding", "one bad batch", "batch of one"])
def test_a_run_goes_on_after(trouble):
    tx = vo.vogn(1e-3, 5000)
    step = vo.make_train_step(quadratic, tx)
    odd_batch, odd_weights = {
        "all padding": (X * np.nan, np.zeros(6)),
        "one bad batch": (X.at[2].set(np.inf), np.ones(6)),
        "batch of one": (X[:1], np.ones(1)),
    }[trouble]
    params, opt_state = Q.mean, tx.init(Q.mean)
    for t, key in enumerate(jax.random.split(KEY, 300)):
        batch, weights = (odd_batch, odd_weights) if t == 50 else (X, np.ones(6))
        params, opt_state, _ = step(key, params, opt_state, batch, weights=weights)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(opt_state))
    assert opt_state[0].skipped == (trouble == "one bad batch")
    np.testing.assert_allclose(params, X.mean(0), atol=0.1)


def test_equinox_with_none_leaves_a_mask_and_mixed_dtypes():
    params, static = eqx.partition(eqx.nn.MLP(2, 1, 16, 1, key=KEY), eqx.is_array)
    params = eqx.tree_at(lambda p: p.layers[1].bias, params, replace_fn=jnp.bfloat16)

    def loss_fn(params, x):
        return 10 * (eqx.combine(params, static)(x)[0] - x.sum()) ** 2

    rate = optax.cosine_decay_schedule(3e-3, 400)
    tx = vo.vogn(
        rate, 6000, initial_curvature=10, deterministic=jax.tree.map(lambda x: x.ndim == 1, params)
    )
    step, opt_state = vo.make_train_step(loss_fn, tx), tx.init(params)
    for key in jax.random.split(KEY, 400):
        params, opt_state, loss = step(key, params, opt_state, X)
    assert loss < 0.5
    assert params.layers[1].bias.dtype == jnp.bfloat16
    assert not vo.posterior(opt_state, params).stddev.layers[0].bias.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vo.monte_carlo(vo.grad_moments(quadratic), -1), "num_samples must be 0 or more"),
        (lambda: vo.predict(jnp.add, 2.0), "num_samples must be a Python integer"),
        (lambda: vo.monte_carlo(quadratic), r"grad_moments\(loss_fn\)"),
        (lambda: vo.monte_carlo(vo.grad_moments(quadratic))(None, Q, X), "key must be"),
        (lambda: vo.monte_carlo(vo.grad_moments(quadratic))(KEY, Q.mean, X), "must be a Gaussian"),
        (lambda: vo.make_train_step(quadratic, None, sample_axis="s"), "pass mesh="),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
