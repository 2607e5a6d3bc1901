"""VOGN inside optax's and Flax's wrappers: the right number, or an error that says why not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training import train_state

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical

PARAMS = {"a": jnp.array([1.0, 2.0]), "b": {"c": jnp.array([3.0])}}
GRAD = {"a": jnp.array([3.0, 0.0]), "b": {"c": jnp.array([4.0])}}
SQUARE = {"a": jnp.array([10.0, 1.0]), "b": {"c": jnp.array([20.0])}}


def once(tx, grad=GRAD, square=SQUARE, params=PARAMS):
    updates, opt_state = jax.jit(tx.update)(grad, tx.init(params), params, curvature=square)
    return vo.posterior(opt_state, optax.apply_updates(params, updates))


def vogn(**options):
    return vo.vogn(0.1, 10, **{"curvature_rate": 0.5} | options)


def test_clipping_scales_the_gradient_and_not_the_curvature():
    clipped = once(optax.chain(optax.clip_by_global_norm(1.0), vogn()))
    assert_close(clipped, once(vogn(), optax.tree.scale(0.2, GRAD)))


def test_multi_steps_is_refused():
    tx = optax.chain(optax.identity(), optax.MultiSteps(vogn(), 2).gradient_transformation())
    with pytest.raises(ValueError, match=r"MultiSteps.*microbatch_size"):
        vo.posterior(tx.init(PARAMS), PARAMS)


@pytest.mark.parametrize(
    "wrap",
    [lambda tx: optax.apply_if_finite(tx, 3), lambda tx: optax.chain(optax.zero_nans(), tx)],
)
def test_guards_that_miss_an_overflowing_curvature(wrap):
    m = vo.grad_moments(lambda p, x: x * optax.tree.sum(p))(PARAMS, jnp.full(2, 1e20))
    tx = wrap(vogn())
    assert_close(once(tx, m.grad, m.curvature), vo.posterior(tx.init(PARAMS), PARAMS))
    assert_close(once(tx), once(vogn()))


def test_masked_aligns_curvature_mask_and_initial_curvature():
    inner = vogn(initial_curvature=SQUARE, deterministic={"a": False, "b": True})
    q, whole = once(optax.masked(inner, {"a": True, "b": False})), once(inner)
    assert_close([tree["a"] for tree in q], [tree["a"] for tree in whole])
    assert q.stddev["b"]["c"] == 0


def test_two_vogn_partitions_beside_adam():
    params, grad, square = (tree | {"d": jnp.ones(1)} for tree in (PARAMS, GRAD, SQUARE))
    parts = {"a": vogn(), "b": vogn(prior_precision=500), "d": optax.adam(0.1)}
    q = once(optax.partition(parts, {k: k for k in parts}), grad, square, params)
    for name in "ab":
        assert_close([tree[name] for tree in q], [tree[name] for tree in once(parts[name])])
    assert q.stddev["d"] == 0
    assert vo.sample(jax.random.key(0), q)["d"] == q.mean["d"]


def test_one_leaf_in_two_states_is_refused():
    with pytest.raises(ValueError, match="Two VOGN states hold the leaf 'a'"):
        vo.posterior(optax.chain(vogn(), vogn()).init(PARAMS), PARAMS)


def test_injected_hyperparameters_take_effect():
    tx = optax.inject_hyperparams(vo.vogn)(0.1, 10, curvature_rate=0.5)
    opt_state = tx.init(PARAMS)
    opt_state.hyperparams["prior_precision"] = jnp.float32(500)
    updates, opt_state = jax.jit(tx.update)(GRAD, opt_state, PARAMS, curvature=SQUARE)
    q = vo.posterior(opt_state, optax.apply_updates(PARAMS, updates))
    assert_close(q, once(vogn(prior_precision=500)))


def test_hyperparam_dtype_keeps_settings_exact_with_bfloat16():
    params = optax.tree.cast(PARAMS, jnp.bfloat16)
    tx = optax.inject_hyperparams(vo.vogn, hyperparam_dtype=jnp.float32)(
        0.1, 10, curvature_rate=0.3
    )
    assert_close(once(tx, params=params).stddev, once(vogn(curvature_rate=0.3)).stddev, 1e-6)


def test_flax_train_state_points_to_the_subclass_that_works():
    options = {"apply_fn": None, "params": PARAMS, "tx": vogn()}
    with pytest.raises(ValueError, match=r"vogn_optax\.linen\.TrainState"):
        train_state.TrainState.create(**options).apply_gradients(grads=GRAD)
    state = vo.linen.TrainState.create(**options).apply_gradients(grads=GRAD, curvature=SQUARE)
    assert_close(vo.posterior(state.opt_state, state.params), once(vogn()))


@pytest.mark.parametrize("unwrap", [lambda x: x, nnx.as_pure])
def test_nnx_optimizer(unwrap):
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    start = nnx.as_pure(nnx.state(model))
    optimizer = nnx.Optimizer(model, vogn(), wrt=nnx.Param)
    ones = jax.tree.map(jnp.ones_like, nnx.state(model))
    optimizer.update(model, ones, curvature=ones)
    q = vo.posterior(optimizer.opt_state, unwrap(nnx.state(model)))
    expected = once(vogn(), nnx.as_pure(ones), nnx.as_pure(ones), start)
    assert_close(jax.tree.leaves(q), jax.tree.leaves(expected))


def test_plain_orbax_needs_a_target(tmp_path):
    opt_state = vogn().init(PARAMS)
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        checkpointer.save(tmp_path / "state", opt_state)
        with pytest.raises(ValueError, match="restore it with a target"):
            vo.posterior(checkpointer.restore(tmp_path / "state"), PARAMS)
        assert_identical(checkpointer.restore(tmp_path / "state", opt_state), opt_state)


def test_flax_serialization():
    opt_state = vogn().init(PARAMS)
    assert_identical(
        serialization.from_bytes(opt_state, serialization.to_bytes(opt_state)), opt_state
    )


@pytest.mark.parametrize(
    "options", [{}, {"initial_curvature": SQUARE, "deterministic": {"a": True, "b": False}}]
)
def test_tree_map_params(options):
    tx = vogn(**options)
    opt_state = tx.init(PARAMS)
    mapped = optax.tree_map_params(tx, lambda _, square: square, opt_state, SQUARE)
    assert_identical(mapped[0], opt_state[0]._replace(momentum=SQUARE, curvature=SQUARE))


def test_donation_leaves_the_callers_arrays_alone():
    rho = jnp.float32(2)
    tx = vogn(initial_curvature=SQUARE, augmentation_factor=rho, damping=rho)
    update = jax.jit(lambda s: tx.update(GRAD, s, PARAMS, curvature=SQUARE)[1], donate_argnums=0)
    assert update(update(tx.init(PARAMS)))[0].count == 2
    np.testing.assert_array_equal(SQUARE["a"] * rho, [20, 2])


def test_lookahead_is_explained():
    tx, params = optax.lookahead(vogn(), 2, 0.5), optax.LookaheadParams.init_synced(PARAMS)
    with pytest.raises(ValueError, match="lookahead"):
        tx.update(GRAD, tx.init(params), params)


def test_transparent_sam_is_explained():
    tx = optax.contrib.sam(vogn(), optax.sgd(0.1))
    with pytest.raises(TypeError, match="curvature"):
        tx.update(GRAD, tx.init(PARAMS), PARAMS, curvature=SQUARE)
    with pytest.raises(ValueError, match=r"contrib\.sam"):
        tx.update(GRAD, tx.init(PARAMS), PARAMS)


def test_flatten_is_explained():
    tx = optax.flatten(vogn())
    with pytest.raises(ValueError, match=r"optax\.flatten"):
        tx.update(GRAD, tx.init(PARAMS), PARAMS, curvature=SQUARE)
    with pytest.raises(ValueError, match=r"optax\.flatten"):
        vo.posterior(tx.init(PARAMS), PARAMS)


def test_posterior_explains_a_state_or_parameters_that_do_not_fit():
    with pytest.raises(ValueError, match="no VOGN state"):
        vo.posterior(optax.adam(0.1).init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="leaf 'extra'"):
        vo.posterior(vogn().init(PARAMS), PARAMS | {"extra": jnp.ones(1)})
