"""`auto_vogn`: its choices against closed forms, and its overrides against `vogn`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical, normal

PARAMS = {"w": normal(0, 6, 3, scale=0.5), "scale": jnp.ones(3)}


def train(tx, loss_fn, params, data, steps, batch_size=32):
    step = vo.make_train_step(loss_fn, tx)

    def body(carry, key):
        rows = jax.random.randint(key, (batch_size,), 0, len(data[0]))
        return step(key, *carry, jax.tree.map(lambda x: x[rows], data))[:2], None

    keys = jax.random.split(jax.random.key(0), steps)
    return jax.lax.scan(body, (params, tx.init(params)), keys)[0]


def replay(tx, squares):
    """The parameters and the state after one step for each ĥ, all with the same gradient."""

    def body(carry, square):
        params, opt_state = carry
        curvature = optax.tree.full_like(params, square)
        updates, opt_state = tx.update(PARAMS, opt_state, params, curvature=curvature)
        return (optax.apply_updates(params, updates), opt_state), None

    return jax.lax.scan(body, (PARAMS, tx.init(PARAMS)), jnp.array(squares))[0]


@pytest.mark.parametrize("noise", [1.0, 0.02])
def test_regression_finds_the_noise_and_the_exact_posterior_at_any_scale(noise):
    x = normal(0, 1000, 6) + normal(1, 1000, 1)
    y = x @ normal(2, 6, scale=0.4) + noise * normal(3, 1000)

    def loss_fn(params, example):
        mean, stddev = example[0] @ params["w"], jnp.exp(params["log_noise"])
        return -jax.scipy.stats.norm.logpdf(example[1], mean, stddev)

    start = {"w": jnp.zeros(6), "log_noise": jnp.zeros(())}
    params, opt_state = train(vo.auto_vogn(1000, 1000), loss_fn, start, (x, y), 1000)
    q, gram = jax.jit(vo.posterior)(opt_state, params), np.asarray(x.T @ x, float)
    stddev = noise * np.diag(np.linalg.inv(gram)) ** 0.5
    np.testing.assert_allclose(np.exp(params["log_noise"]), noise, 0.1)
    np.testing.assert_allclose(q.stddev["w"], stddev, 0.25)
    assert np.all(np.abs(q.mean["w"] - np.linalg.solve(gram, np.asarray(x.T @ y))) < 2 * stddev)
    assert vo.diagnostics(opt_state, params, findings=True)["findings"] == []


def test_the_curvature_is_a_mean_of_the_usable_steps_alone():
    tx = vo.auto_vogn(10, 100, rank=0, curvature_rate=0.5, augmentation_factor=1, prior_precision=2)
    params, opt_state = replay(tx, [np.nan, 3.0, np.nan, 6.0])
    assert_close(vo.posterior(opt_state, params).stddev["scale"], np.full(3, (2 + 10 * 5) ** -0.5))
    assert vo.diagnostics(opt_state, params)["initial_share"] < 1e-6


def test_with_every_keyword_given_it_is_vogn():
    settings = {
        "learning_rate": optax.linear_schedule(0.1, 0.01, 10),
        "momentum": 0.5,
        "curvature_rate": 0.2,
        "prior_precision": {"w": 3.0, "scale": 7.0},
        "damping": 0.3,
        "tempering": 0.7,
        "augmentation_factor": 2.0,
        "initial_curvature": 0.4,
        "deterministic": {"w": False, "scale": True},
        "rank": 0,
        "prior_mean": PARAMS,
    }
    runs = (
        replay(tx, [1.0, 2.0, 3.0] * 4)
        for tx in (vo.auto_vogn(10, 12, **settings), vo.vogn(data_size=10, **settings))
    )
    assert_close(*(vo.posterior(opt_state, params) for params, opt_state in runs))


def test_the_prior_starts_from_the_initial_weights_and_follows_the_data():
    tx = vo.auto_vogn(2000, 400, rank=0, augmentation_factor=1)
    start = {
        "small": normal(0, 20, scale=0.3),
        "large": normal(1, 20, scale=0.3),
        "gain": jnp.ones(2),
    }
    first = vo.prior(tx.init(start), start)
    assert_close(first.mean, {"small": np.zeros(20), "large": np.zeros(20), "gain": np.ones(2)})
    x = normal(2, 2000, 2, 20)
    y = x[:, 0] @ normal(3, 20, scale=0.1) + x[:, 1] @ normal(4, 20) + normal(5, 2000)

    def loss_fn(params, example):
        x, y = example
        return (x[0] @ params["small"] + x[1] @ params["large"] - y) ** 2 / 2

    params, opt_state = train(tx, loss_fn, start, (x, y), 400)
    learnt = vo.prior(opt_state, params).stddev
    change = {name: learnt[name][0] / first.stddev[name][0] for name in start}
    assert change["small"] < change["large"] / 1.3
    shown = vo.diagnostics(opt_state, params, per_leaf=True)["prior_precision"]
    assert_close(shown["small"], learnt["small"][0] ** -2)


def test_a_pretrained_leaf_gets_a_narrow_prior_around_itself_and_a_zero_factor_a_usual_one():
    weights = normal(0, 40, 5, scale=0.3)
    params = {"old": weights, "new": weights, "shrunk": weights, "factor": jnp.zeros((5, 40))}
    centres = {"old": weights, "new": None, "shrunk": 0 * weights, "factor": None}
    tx = vo.auto_vogn(100, 100, augmentation_factor=1, prior_mean=centres, rank=0)
    prior = vo.prior(tx.init(params), params)
    assert_close(prior.mean, optax.tree.zeros_like(params) | {"old": weights})
    spread = np.var(weights)
    variances = {"old": 0.3 * spread, "new": 30 * spread, "shrunk": 30 * spread, "factor": 8 / 40}
    assert_close({name: stddev[0, 0] ** 2 for name, stddev in prior.stddev.items()}, variances)


def test_a_constant_prior_mean_does_not_count_as_fine_tuning():
    weights = normal(0, 40, 5, scale=0.3)
    params = {"centred": weights, "new": weights}
    centres = {"centred": jnp.ones_like(weights), "new": None}
    tx = vo.auto_vogn(100, 100, augmentation_factor=1, prior_mean=centres, rank=0)
    for stddev in vo.prior(tx.init(params), params).stddev.values():
        assert_close(stddev[0, 0] ** 2, 8 * np.var(weights))


def test_the_weights_stay_where_they_are_after_the_last_step():
    tx = vo.auto_vogn(10, 3, rank=0)
    assert_identical(replay(tx, [1.0] * 3)[0], replay(tx, [1.0] * 6)[0])


def test_it_trains_an_nnx_model_in_a_chain_with_bfloat16_weights():
    model = nnx.Linear(6, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    tx = optax.chain(optax.clip_by_global_norm(10.0), vo.auto_vogn(64, 60, rank=2))
    optimizer, x = nnx.Optimizer(model, tx, wrt=nnx.Param), normal(0, 64, 6)
    labels = x[:, :3].argmax(1)
    step = vo.nnx.make_train_step(
        lambda model, b: optax.softmax_cross_entropy_with_integer_labels(model(b[0]), b[1]).mean()
    )
    for key in jax.random.split(jax.random.key(0), 60):
        step(key, model, optimizer, (x, labels))
    assert np.mean(model(x).argmax(1) == labels) > 0.85


@pytest.mark.parametrize(
    "options", [{"num_steps": 0}, {"data_size": -1}, {"momentum": 1}, {"learning_rate": -1}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        vo.auto_vogn(**{"data_size": 10, "num_steps": 10} | options)
