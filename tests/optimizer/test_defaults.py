"""With the defaults, and only α and ρ set, VOGN must learn well on data they were not chosen on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import vogn_optax as vo

STEPS = 1500
SIZE = 1000


def apply(params, x):
    hidden = jax.nn.relu(jnp.matmul(x, params["hidden"]))
    return jnp.matmul(hidden, params["output"])


def loss_fn(params, example):
    x, y = example
    return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y)


def train(step, params, opt_state, data):
    def body(carry, key):
        batch_key, step_key = jax.random.split(key)
        rows = jax.random.randint(batch_key, (64,), 0, SIZE)
        return step(step_key, *carry, jax.tree.map(lambda a: a[rows], data)), None

    return jax.lax.scan(body, (params, opt_state), jax.random.split(jax.random.key(0), STEPS))[0]


@pytest.fixture(scope="module")
def problem():
    """Digits with a tenth of the labels redrawn, so that a network can overfit."""
    rng = np.random.default_rng(0)
    x, y = load_digits(return_X_y=True)
    order = rng.permutation(len(x))
    y = np.where(rng.random(len(y)) < 0.1, rng.integers(10, size=len(y)), y)
    x, y = jnp.asarray(x[order] / 16, jnp.float32), jnp.asarray(y[order], jnp.int32)
    params = {
        "hidden": jnp.asarray(rng.normal(size=(64, 64)) / 8, jnp.float32),
        "output": jnp.asarray(rng.normal(size=(64, 10)) / 8, jnp.float32),
    }
    return params, (x[:SIZE], y[:SIZE]), (x[SIZE:], y[SIZE:])


@pytest.fixture(scope="module")
def fitted(problem):
    params, data, _ = problem
    tx = vo.vogn(optax.cosine_decay_schedule(1e-3, STEPS), SIZE, augmentation_factor=10)
    estimate = vo.monte_carlo(vo.grad_moments(loss_fn))

    def step(key, params, opt_state, batch):
        m = estimate(key, vo.posterior(opt_state, params), batch)
        updates, opt_state = tx.update(m.grad, opt_state, params, curvature=m.curvature)
        return optax.apply_updates(params, updates), opt_state

    return train(step, params, tx.init(params), data)


def test_predicts_better_than_adam_at_its_usual_rate(problem, fitted):
    params, data, (x, y) = problem
    tx = optax.adam(1e-3)

    def step(key, params, opt_state, batch):
        grad = jax.grad(lambda p: loss_fn(p, batch).mean())(params)
        updates, opt_state = tx.update(grad, opt_state)
        return optax.apply_updates(params, updates), opt_state

    adam = jax.nn.log_softmax(apply(train(step, params, tx.init(params), data)[0], x))
    logits = vo.predict(apply, 50)(jax.random.key(1), vo.posterior(fitted[1], fitted[0]), x)
    vogn = vo.metrics.log_predictive(logits)
    assert vo.metrics.nll(vogn, y) < vo.metrics.nll(adam, y)
    assert vo.metrics.accuracy(vogn, y) > vo.metrics.accuracy(adam, y) - 0.01
    assert vo.diagnostics(fitted[1], fitted[0])["skipped_steps"] == 0
