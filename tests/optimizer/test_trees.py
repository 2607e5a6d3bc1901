"""Arguments and states are matched to the parameters by path, whatever their containers."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical

PARAMS = {"body": jnp.ones(2), "head": jnp.ones(1)}


class Attention(eqx.Module):
    query: jax.Array
    value: jax.Array


class Scalar(eqx.Module):
    value: jax.Array


def test_a_field_named_value_is_a_leaf_like_any_other():
    params = {"a": Attention(jnp.ones(2), jnp.ones(2)), "b": Scalar(jnp.ones(1))}
    prior = vo.Gaussian(params, {"a": Attention(0.1, 0.2), "b": {"value": 0.3}})
    opt_state = vo.with_prior(vo.vogn(1e-3, 10).init(params), prior)
    stddevs = np.concatenate(jax.tree.leaves(vo.prior(opt_state, params).stddev))
    np.testing.assert_allclose(stddevs, [0.1, 0.1, 0.2, 0.2, 0.3], 1e-5)
    report = vo.diagnostics(opt_state, params, per_leaf=True)
    assert list(report["data_share"]) == ["a/query", "a/value", "b/value"]


@pytest.mark.parametrize("box", [nnx.Param, lambda x: nn.Partitioned(x, ("data",))])
def test_boxed_and_plain_leaves_match(box):
    boxed = jax.tree.map(box, PARAMS)
    opt_state = vo.with_prior(vo.vogn(1e-3, 10).init(boxed), vo.Gaussian(PARAMS, PARAMS))
    assert_close(vo.prior(opt_state, PARAMS), vo.Gaussian(PARAMS, PARAMS))


def test_a_prior_restored_into_other_containers_stays_on_its_leaves():
    # Flax restores the list as a dictionary, in which "10" sorts before "2".
    params = [jnp.full(1, float(i)) for i in range(12)]
    tx, zeros = vo.vogn(0.1, 10), optax.tree.zeros_like(params)
    stored = vo.with_prior(tx.init(params), vo.Gaussian(params, [0.1 + p for p in params]))
    restored = serialization.from_bytes(tx.init(params), serialization.to_bytes(stored))
    assert_close(vo.prior(restored, params), vo.prior(stored, params))
    steps = [tx.update(zeros, state, zeros, curvature=zeros)[0] for state in (restored, stored)]
    assert_identical(*steps)


def test_a_prior_for_each_leaf_pulls_towards_its_own_mean():
    tx = vo.vogn(
        1.0,
        10,
        damping=0,
        initial_curvature=0,
        prior_mean={"body": jnp.array([3.0, 4.0]), "head": None},
        prior_precision={"body": 100.0, "head": 4.0},
    )
    opt_state, zeros = tx.init(PARAMS), optax.tree.zeros_like(PARAMS)
    mean = {"body": jnp.array([3.0, 4.0]), "head": jnp.zeros(1)}
    expected = vo.Gaussian(mean, {"body": jnp.full(2, 0.1), "head": jnp.full(1, 0.5)})
    assert_close(vo.prior(opt_state, PARAMS), expected)
    # With no data, one Newton step lands on the prior.
    updates, opt_state = tx.update(zeros, opt_state, PARAMS, curvature=zeros)
    assert_close(vo.posterior(opt_state, optax.apply_updates(PARAMS, updates)), expected)
    given = vo.Gaussian({"body": None, "head": 7.0}, {"body": None, "head": 1.0})
    prior = vo.prior(vo.with_prior(opt_state, given), PARAMS)
    assert_close(prior.mean, mean | {"head": jnp.full(1, 7.0)})
    assert_close(prior.stddev, expected.stddev | {"head": jnp.ones(1)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior_mean": {"body": jnp.ones(3), "head": None}}, "shape .3,. for the leaf 'body'"),
        ({"prior_mean": {"body": jnp.ones(2)}}, "None for each new leaf"),
        ({"prior_mean": {"body": jnp.nan, "head": None}}, "'body'. is not finite"),
        ({"prior_precision": {"body": 1.0}}, "nothing for the leaf 'head'"),
        ({"prior_precision": {"body": 1.0, "head": 0.0}}, "'head'. must be above 0"),
        ({"prior_precision": PARAMS}, "use with_prior"),
    ],
)
def test_a_prior_that_does_not_fit_names_the_leaf(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vo.vogn(0.1, 10, **options).init(PARAMS)


FROZEN = {"body": True, "head": False}


@pytest.mark.parametrize("order", [1, -1])
def test_freeze_is_warned_of(order):
    tx = optax.chain(*[optax.freeze(FROZEN), vo.vogn(0.1, 10)][::order])
    for wrapped in (tx, optax.partition({"all": tx}, lambda p: jax.tree.map(lambda _: "all", p))):
        with pytest.warns(UserWarning, match="selective_transform"):
            vo.posterior(wrapped.init(PARAMS), PARAMS)


@pytest.mark.parametrize(
    "tx",
    [
        optax.selective_transform(vo.vogn(0.1, 10), freeze_mask=FROZEN),
        optax.chain(
            optax.masked(vo.vogn(0.1, 10), {"body": False, "head": True}), optax.freeze(FROZEN)
        ),
    ],
)
def test_the_recipes_for_freezing_neither_move_nor_sample(tx):
    step = vo.make_train_step(lambda p, x: x * optax.tree.sum(p), tx)
    params, opt_state, _ = step(jax.random.key(0), PARAMS, tx.init(PARAMS), jnp.ones(2))
    draw = vo.sample(jax.random.key(1), vo.posterior(opt_state, params))
    assert_identical(draw["body"], PARAMS["body"])
    assert params["head"] < 1
