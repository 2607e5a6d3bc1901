"""Pieces of a batch give the update of the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical, loop_grads, moments_of, normal
from tests.training.frameworks import recording

KEY = jax.random.key(0)
PARAMS, X = {"a": normal(0, 4, 3), "b": normal(1, 3)}, normal(2, 8, 4)


def loss_fn(p, x):
    return (jnp.tanh(x @ p["a"]) @ p["b"] - x[0]) ** 2


def test_unequal_pieces_against_a_loop_and_a_piece_that_is_not_finite():
    tx = vo.accumulate(recording(vo.vogn(0.1, 100)), 3)
    step, params, state = vo.make_train_step(loss_fn, tx, num_samples=0), PARAMS, tx.init(PARAMS)
    for piece in (X[:1], X[1:2], X[2:]):
        assert_identical(params, PARAMS)
        params, state, _ = step(KEY, params, state, piece)
    wanted = moments_of(jax.tree.leaves(loop_grads(loss_fn, PARAMS, X)))
    assert_close(state.inner_state[0], (*wanted, np.mean([loss_fn(PARAMS, x) for x in X])))
    for first, moves in [(X[:1] * np.nan, False), (X[:1], True)]:
        before = params
        for piece in (first, X[1:2], X[2:]):
            params, state, _ = step(KEY, params, state, piece)
        assert (params["b"] != before["b"]).all() == moves
        assert vo.diagnostics(state, params)["skipped_steps"] == 1


def test_auto_vogn_past_a_refresh_of_its_basis_with_padding_a_mask_and_a_mesh(x64):
    inner = optax.selective_transform(
        vo.auto_vogn(100, 30, rank=2), freeze_mask={"a": False, "b": True}
    )
    start, x = jax.tree.map(jnp.float64, (PARAMS, X))
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("data",), (AxisType.Auto,))

    def run(tx, masks, **options):
        step = vo.make_train_step(loss_fn, tx, num_samples=0, **options)

        def one(carry, weights):
            return step(KEY, *carry, x, weights=weights)[:2], None

        (params, state), _ = jax.lax.scan(one, (start, tx.init(start)), jnp.array(masks * 30))
        return vo.posterior(state, params)

    whole = run(inner, [np.ones(8)])
    masks = [np.arange(8) < 3, np.zeros(8, bool), np.arange(8) >= 3]
    pieces = run(vo.accumulate(inner, 3), masks, mesh=mesh)
    assert whole.basis and not np.allclose(whole.mean["a"], start["a"], atol=0.01)
    assert_close((pieces.mean, pieces.stddev), (whole.mean, whole.stddev), 1e-7)


def test_a_checkpoint_between_pieces_and_a_task_prior(tmp_path):
    tx = vo.accumulate(vo.vogn(0.1, 100), 2)
    step, fresh = vo.make_train_step(loss_fn, tx), (PARAMS, tx.init(PARAMS))
    halfway = step(KEY, PARAMS, vo.with_prior(fresh[1], vo.Gaussian(PARAMS, 0.1)), X)[:2]
    vo.checkpoint.save(tmp_path, 1, halfway)
    restored = vo.checkpoint.restore(tmp_path, fresh)[1]
    assert_identical(step(KEY, *restored, -X), step(KEY, *halfway, -X))


def test_bad_calls_are_explained():
    tx = vo.accumulate(vo.vogn(0.1, 100, rank=2), 2)
    state = jax.eval_shape(tx.init, PARAMS)
    for message, keywords in [
        ("needs curvature= and num_examples=", {"curvature": PARAMS}),
        ("num_examples must be 0 or more", {"curvature": PARAMS, "num_examples": -1}),
        ("plain ĥ", {"curvature": PARAMS, "num_examples": 4}),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(lambda s, k=keywords: tx.update(PARAMS, s, PARAMS, **k), state)
    with pytest.raises(ValueError, match="num_pieces"):
        vo.accumulate(tx, 0)
