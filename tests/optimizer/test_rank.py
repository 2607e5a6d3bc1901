"""The correlated update: its arithmetic, the directions that it finds, and its wrappers."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import vogn_optax as vo
from tests import dense
from tests.curvature.platforms import PLANS, plan_for, rounded_products
from tests.oracles import assert_close, assert_identical, normal

KEY = jax.random.key(0)
PARAMS = {"w": normal(0, 8, 4, scale=0.5), "b": normal(1, 4, scale=0.5)}
BATCH = normal(2, 16, 8) + 1, normal(3, 16, 4)


def loss_fn(params, example):
    return jnp.sum((jnp.tanh(example[0] @ params["w"] + params["b"]) - example[1]) ** 2) / 2


def vogn(rank=2, **options):
    return vo.vogn(1e-2, 50, rank=rank, curvature_rate=0.1, initial_curvature=1.0, **options)


def train(tx, steps=30, params=PARAMS, opt_state=None, batch=BATCH, **options):
    step = vo.make_train_step(loss_fn, tx, **options)

    def run(params, opt_state, batch):
        def body(carry, key):
            return step(key, *carry, batch)[:2], None

        return jax.lax.scan(body, (params, opt_state), jax.random.split(KEY, steps))[0]

    return jax.jit(run)(params, tx.init(params) if opt_state is None else opt_state, batch)


def assert_orthogonal(q):
    for basis in q.basis.values():
        for matrix in map(dense.rotation_matrices, basis):
            np.testing.assert_allclose(matrix[0].T @ matrix[0], np.eye(matrix.shape[1]), atol=1e-5)


@pytest.mark.parametrize("prior_rank", [None, 0, 2])
def test_steps_follow_dense_linear_algebra_across_a_refresh(prior_rank):
    tx, params = vogn(tempering=0.5), PARAMS
    opt_state = tx.init(params)
    prior = vo.prior(opt_state, params)
    if prior_rank is not None:
        prior = dense.random_gaussian(0, {"w": (8, 4), "b": (4,)}, prior_rank)
        opt_state = vo.with_prior(opt_state, prior)
    step = vo.make_train_step(loss_fn, tx, num_samples=0)
    posterior = jax.jit(vo.posterior)
    gradients = jax.jit(jax.vmap(jax.grad(loss_fn), (None, 0)))
    m, s = dict.fromkeys(params, 0), dict.fromkeys(params, 1)
    for _ in range(28):
        q, grads, expected = posterior(opt_state, params), gradients(params, BATCH), {}
        for name, mean in params.items():
            basis = dense.basis_matrix(q.basis[f"/{name}"], mean.size)
            g, decay = np.reshape(grads[name], (16, -1)), 0.5 / 50 * dense.precision(prior, name)
            floor = np.diag(basis.T @ decay @ basis) + 1e-3
            assert_close(np.ravel(q.scale[name]), (50 * (s[name] + floor)) ** -0.5, 1e-4)
            m[name] = 0.9 * m[name] + g.mean(0) + decay @ np.ravel(mean - prior.mean[name])
            s[name] = 0.95 * s[name] + 0.1 * np.mean((g @ basis) ** 2, 0)
            change = basis @ (basis.T @ m[name] / (s[name] + floor))
            expected[name] = np.asarray(mean) - 1e-2 * change.reshape(mean.shape)
        params, opt_state, _ = step(KEY, params, opt_state, BATCH)
        assert_close(params, expected, 1e-4)
    assert np.abs(basis - np.eye(len(basis))).max() > 0.3


def test_linear_regression_recovers_the_exact_covariance():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 2)) @ (3 * rng.normal(size=(2, 6))) + rng.normal(size=(4000, 6))
    x, y = jnp.asarray(x), jnp.asarray(x @ rng.normal(0, 0.1, 6) + rng.normal(size=4000))
    schedule = optax.cosine_decay_schedule(1e-2, 1500)
    tx = vo.vogn(
        schedule,
        4000,
        rank=3,
        prior_precision=1,
        damping=0,
        curvature_rate=0.02,
        initial_curvature=100,
    )
    step = vo.make_train_step(lambda p, e: (e[0] @ p["w"] - e[1]) ** 2 / 2, tx)

    def body(carry, key):
        rows = jax.random.randint(key, (64,), 0, 4000)
        return step(key, *carry, (x[rows], y[rows]))[:2], None

    params = {"w": jnp.zeros(6)}
    (params, opt_state), _ = jax.lax.scan(
        body, (params, tx.init(params)), jax.random.split(KEY, 1500)
    )
    exact = np.linalg.inv(np.asarray(x.T @ x, float) + np.eye(6))
    q = vo.posterior(opt_state, params)
    np.testing.assert_allclose(q.stddev["w"], np.diag(exact) ** 0.5, 0.2)
    np.testing.assert_allclose(q.mean["w"], exact @ np.asarray(x.T @ y), atol=0.02)
    assert (
        np.median(np.diag(x.T @ x) ** -0.5 / np.diag(exact) ** 0.5) < 0.5
    )  # what a diagonal gives


def test_zero_huge_and_unusable_gradients_leave_the_basis_orthogonal():
    tx, params = vo.vogn(0.0, 10, rank=9), {"w": jnp.zeros((4, 3))}
    estimate = vo.monte_carlo(vo.grad_moments(lambda p, g: jnp.sum(p["w"] * g)), 0)

    @jax.jit
    def run(grads):
        def body(opt_state, grad):
            m = estimate(KEY, vo.posterior(opt_state, params), grad[None])
            return tx.update(m.grad, opt_state, params, curvature=m.curvature)[1], None

        return vo.posterior(jax.lax.scan(body, tx.init(params), grads)[0], params)

    ones = np.ones((60, 4, 3), np.float32)
    spoilt = np.where(np.arange(60)[:, None, None] % 2, ones, np.nan)
    late = np.where(np.arange(60)[:, None, None] > 30, ones, 0)
    for grads in (
        0 * ones,
        1e-30 * ones,
        ones * np.eye(4, 3),
        1e18 * ones,
        spoilt,
        late,
    ):
        q = run(grads)
        assert_orthogonal(q)
        assert np.isfinite(q.stddev["w"]).all()
    assert_orthogonal(q := run(np.nan * ones))
    assert np.isnan(q.stddev["w"]).all()
    for grads in (1e18 * ones, spoilt, late):
        top = dense.rotation_matrices(run(grads).basis["/w"].rows)[0, :, 0]
        np.testing.assert_allclose(np.abs(top), 0.5, 1e-3)


def test_no_lapack_call_is_batched_since_several_at_once_deadlock_on_cpu():
    params = {"stack": jnp.ones((3, 8, 5)), "twin": jnp.ones((8, 5))}
    tx = vogn()
    step = vo.make_train_step(lambda p, x: x * optax.tree.sum(p), tx)

    def step_and_hand_over(opt_state):
        return vo.next_prior(step(KEY, params, opt_state, jnp.ones(2))[1], params)

    sweep = jax.eval_shape(jax.vmap(lambda: vo.with_prior(tx.init(params), None), axis_size=2))
    text = jax.jit(jax.vmap(step_and_hand_over)).lower(sweep).as_text()
    operands = re.findall(r"custom_call @lapack.* : \(tensor<([\dx]+)xf32>", text)
    assert {shape.count("x") for shape in operands} == {1}


def test_a_curvature_in_the_wrong_coordinates_is_refused():
    rotated, plain = vogn(), vogn(rank=0)
    moments_fn, q = vo.grad_moments(loss_fn), vo.posterior(rotated.init(PARAMS), PARAMS)
    for tx, basis, message in ((rotated, None, "basis=q.basis"), (plain, q.basis, "has none")):
        m = jax.eval_shape(moments_fn, PARAMS, BATCH, basis=basis)
        with pytest.raises(ValueError, match=message):
            tx.update(m.grad, tx.init(PARAMS), PARAMS, curvature=m.curvature)
    with pytest.raises(TypeError, match="basis="):
        vo.monte_carlo(lambda p, b, key, weights: moments_fn(p, b))(KEY, q, BATCH)


@pytest.mark.parametrize("rank", [-1, 1.5, True, "16"])
def test_a_rank_is_a_count(rank):
    with pytest.raises((TypeError, ValueError), match="rank must be"):
        vogn(rank)


def test_rank_zero_is_the_diagonal_optimizer():
    assert_identical(vogn(0).init(PARAMS), vogn(None).init(PARAMS))
    assert isinstance(vo.posterior(vogn(0).init(PARAMS), PARAMS), vo.Gaussian)


def test_deterministic_leaves_and_minor_vectors_get_no_basis():
    params = {
        "w": jnp.ones((20, 20)),
        "bias": jnp.ones(4),
        "column": jnp.ones((4, 1)),
        "norm": jnp.ones(40),
    }
    tx = vogn(deterministic={name: name == "norm" for name in params})
    assert list(jax.eval_shape(vo.posterior, jax.eval_shape(tx.init, params), params).basis) == [
        "/column",
        "/w",
    ]


@pytest.fixture(scope="module")
def trained():
    params, opt_state = train(vogn(), num_samples=0)
    return vo.posterior(opt_state, params)


@pytest.mark.parametrize(
    "tx",
    [
        optax.inject_hyperparams(vo.vogn)(
            1e-2, 50, rank=2, curvature_rate=0.1, initial_curvature=1.0
        ),
        optax.partition({"w": vogn(), "b": vogn()}, {"w": "w", "b": "b"}),
    ],
)
def test_wrappers_change_nothing(tx, trained):
    params, opt_state = train(tx, num_samples=0, microbatch_size=8)
    assert_close(tuple(vo.posterior(opt_state, params)), tuple(trained), 1e-3)


def test_a_traced_rank_is_explained():
    with pytest.raises(TypeError, match="static_args='rank'"):
        jax.jit(lambda rank: vogn(rank).init(PARAMS))(2)


def test_ranks_mix_in_a_partition_with_bfloat16_weights():
    tx = optax.partition({"w": vogn(), "b": vogn(0)}, {"w": "w", "b": "b"})
    params, opt_state = train(tx, params=optax.tree.cast(PARAMS, jnp.bfloat16))
    q = vo.posterior(opt_state, params)
    assert_orthogonal(q)
    assert list(q.basis) == ["/w"]
    assert (vo.sample(KEY, q)["w"].dtype, q.stddev["w"].dtype) == (jnp.bfloat16, jnp.float32)
    losses = [jax.vmap(loss_fn, (None, 0))(p, BATCH).mean() for p in (params, PARAMS)]
    assert losses[0] < 0.8 * losses[1]


def test_tree_map_params_leaves_the_bases_alone():
    tx, zeros = vogn(), optax.tree.zeros_like(PARAMS)
    opt_state = tx.init(PARAMS)
    mapped = optax.tree_map_params(tx, lambda _, zero: zero, opt_state, zeros)
    assert_identical(mapped[0].additions, opt_state[0].additions)
    assert_identical(mapped[0].diagonal.curvature, zeros)


def test_the_state_passes_through_flax_serialization():
    opt_state = vogn().init(PARAMS)
    changed = jax.tree.map(lambda x: x + 1, opt_state)
    assert_identical(serialization.from_bytes(opt_state, serialization.to_bytes(changed)), changed)
    with_prior = vo.with_prior(opt_state, vo.Gaussian(PARAMS, 0.1))
    stored, template = serialization.to_bytes(with_prior), vo.with_prior(opt_state, None)
    assert_identical(serialization.from_bytes(template, stored), with_prior)
    with pytest.raises(ValueError, match="Restore it into with_prior"):
        vo.posterior(serialization.from_bytes(opt_state, stored), PARAMS)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_weights_split_over_devices(kind, trained):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    params, batch = jax.device_put((PARAMS, BATCH), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        opt_state = vo.with_prior(vogn().init(params), vo.Gaussian(0.0, 20**-0.5))
        params, opt_state = train(vogn(), 30, params, opt_state, batch, num_samples=0)
        q = vo.posterior(opt_state, params)
        results = tuple(q), jax.jit(vo.kl_divergence)(q, vo.prior(opt_state, params))
        draw = jax.jit(vo.sample)(KEY, q)
    assert not draw["w"].sharding.is_fully_replicated
    first = vo.prior(vogn().init(PARAMS), PARAMS)
    assert_close(results, (tuple(trained), jax.jit(vo.kl_divergence)(trained, first)), 1e-3)
    assert_close(draw, vo.sample(KEY, jax.device_get(q)))


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("mapper", ["pmap", "shard_map"])
def test_devices_share_one_basis_and_one_reduction(mapper, trained):
    tx, estimate = vogn(), vo.monte_carlo(vo.grad_moments(loss_fn), 0, axis_name="data")

    def run(batch):
        def body(carry, _):
            params, opt_state = carry
            m = estimate(KEY, vo.posterior(opt_state, params), batch)
            updates, opt_state = tx.update(m.grad, opt_state, params, curvature=m.curvature)
            return (optax.apply_updates(params, updates), opt_state), None

        params, opt_state = jax.lax.scan(body, (PARAMS, tx.init(PARAMS)), length=30)[0]
        return vo.posterior(opt_state, params)

    if mapper == "pmap":
        batch, run = jax.tree.map(lambda x: x.reshape(4, 4, -1), BATCH), jax.pmap(run, "data")
    else:
        mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
        stacked = lambda batch, run=run: jax.tree.map(lambda x: x[None], run(batch))  # noqa: E731
        batch = BATCH
        run = jax.jit(jax.shard_map(stacked, mesh=mesh, in_specs=P("data"), out_specs=P("data")))
    compiled = run.lower(batch).compile()
    # The sum of the examples' weights is a constant here, which XLA takes out of the loop.
    reduced = re.findall(r" = (.*) all-reduce\(", compiled.as_text())
    assert len([types for types in reduced if types != "f32[]"]) == 1
    copies = jax.device_get(compiled(batch))
    first, last = (jax.tree.map(lambda x, i=i: x[i], copies) for i in (0, 3))
    assert_identical(first, last)
    assert_close(tuple(first), tuple(trained), 1e-3)


@contextlib.contextmanager
def traced_afresh_for(plan):
    """The precision keeps each plan's traces out of the other's caches, and of other tests'."""
    with plan_for(plan), jax.default_matmul_precision({"cpu": "highest"}.get(plan, "float32")):
        yield


def test_an_accelerator_stacks_equal_leaves_and_gets_the_same_step():
    params = {name: normal(seed, 4, 3) for seed, name in enumerate("abc")} | {"d": normal(3, 3)}
    tx = vo.vogn(0.01, 50, rank=2, deterministic={"a": False, "b": False, "c": True, "d": False})
    opt_state = vo.with_prior(tx.init(params), vo.Gaussian(optax.tree.scale(2, params), 0.5))
    m = vo.grad_moments(lambda p, x: jnp.sum(jnp.tanh(x @ (p["a"] * p["b"] + p["c"]) + p["d"])))(
        params, normal(4, 5, 4), basis=vo.posterior(opt_state, params).basis
    )
    results = []
    for plan in PLANS:
        with traced_afresh_for(plan):
            update = jax.jit(lambda: tx.update(m.grad, opt_state, params, curvature=m.curvature))
            results.append((update(), update.lower().as_text().count("concatenate")))
    assert_close(results[1][0], results[0][0])
    assert results[1][1] > results[0][1]


def test_an_accelerator_draws_the_same_weights_and_runs_no_loop():
    shapes = {"a": (6, 5), "b": (6, 5), "c": (5,), "d": (300, 300), "e": (300, 300)}
    q, results = dense.random_gaussian(0, shapes, 2), []
    for plan in PLANS:
        with traced_afresh_for(plan):
            draw = jax.jit(lambda key, q: vo.sample(key, q))
            results.append(draw(KEY, q))
            assert "while" not in draw.lower(KEY, q).as_text()
    assert_close(*results)


def test_a_draw_needs_full_precision_to_keep_a_narrow_direction_narrow():
    q = dense.random_gaussian(0, {"w": (64,)}, 2)
    q = q._replace(mean={"w": jnp.zeros(64)}, scale={"w": jnp.ones(64).at[0].set(1e-4)})
    narrow = dense.basis_matrix(q.basis["/w"], 64)[:, 0]
    with rounded_products("bfloat16"):
        draws = jax.vmap(lambda key: vo.sample(key, q)["w"])(jax.random.split(KEY, 200))
    np.testing.assert_allclose(np.std(np.float64(draws) @ narrow), 1e-4, 0.2)
