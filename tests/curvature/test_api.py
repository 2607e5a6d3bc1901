"""The options of `grad_moments` and `per_example_grads`, and their errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import vogn_optax as vo
from tests.curvature.bases import random_bases, rotated_moments_of
from tests.curvature.zoo import ZOO
from tests.oracles import (
    assert_close,
    assert_identical,
    contributions,
    loop_grads,
    moments_of,
    normal,
)
from vogn_optax._curvature.rewrite import planner

W, X = normal(0, 5, 4), normal(1, 7, 5)
KEY = jax.random.key(0)
METHODS = pytest.mark.parametrize("method", ["auto", "vmap"])


def dense(w, x):
    return jnp.sum(jnp.sin(x @ w))


def batch_norm(w, x):
    h = x @ w
    h -= lax.pmean(h, vo.BATCH_AXIS)
    return jnp.sum(jnp.sin(h / jnp.sqrt(lax.pmean(h**2, vo.BATCH_AXIS) + 1e-3) + 1))


def moments(loss_fn, *args, options=None, **kwargs):
    return jax.jit(vo.grad_moments(loss_fn, **options or {}))(*args, **kwargs)


@pytest.mark.parametrize("name", ["dense", "conv_groups", "custom_vjp_while", "ragged"])
def test_per_example_grads(name):
    loss_fn, params, batch = ZOO[name][0]()
    grads = jax.jit(vo.per_example_grads(loss_fn))(params, batch)
    assert_close(grads, loop_grads(loss_fn, params, batch))


@METHODS
def test_aux_is_a_weighted_mean_and_args_may_be_anything(method):
    def loss_fn(w, x, scale, mode):
        return scale * getattr(jnp, mode)(x @ w).sum(), {"positive": x[0] > 0, "x": x}

    weights = np.arange(7.0)
    m = vo.grad_moments(loss_fn, has_aux=True, method=method)(W, X, 2.0, "sin", weights=weights)
    assert_close(m.loss, 2 * np.average(np.sin(X @ W).sum(1), 0, weights))
    assert_close(
        m.aux, {"positive": np.average(X[:, 0] > 0, 0, weights), "x": np.average(X, 0, weights)}
    )
    assert_identical(vo.per_example_grads(loss_fn, has_aux=True)(W, X, 2.0, "sin")[1]["x"], X)


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize("weights", [None, np.array([0, 0, 0, 1, 2, 0, 1.0])])
def test_microbatches_equal_the_whole_batch_with_a_key_for_each_example(size, weights):
    def loss_fn(w, x, key):
        return dense(w, x) * jax.random.normal(key)

    options = {"has_rng": True, "microbatch_size": size}
    m = moments(loss_fn, W, X, key=KEY, weights=weights, options=options)
    scales = np.array([jax.random.normal(key) for key in jax.random.split(KEY, 7)])
    grads = loop_grads(dense, W, X) * scales[:, None, None]
    assert_close((m.grad, m.curvature), moments_of(grads, weights))


@METHODS
@pytest.mark.parametrize("loss_fn", [dense, batch_norm])
def test_a_weight_counts_as_copies_and_padding_may_hold_nan(method, loss_fn):
    weights = np.array([0, 1, 3, 1, 0, 2, 1])
    padded = jnp.where(weights[:, None] > 0, X, np.nan)
    m = moments(loss_fn, W, padded, weights=weights, options={"method": method})
    assert_close((m.grad, m.curvature), moments_of(contributions(loss_fn, W, X.repeat(weights, 0))))


@pytest.mark.parametrize("loss_fn", [dense, batch_norm])
def test_all_padding_gives_zeros(loss_fn):
    m = moments(loss_fn, W, X * np.nan, weights=np.zeros(7))
    assert_identical(m, vo.Moments(0, 0 * W, 0 * W))


def test_a_batch_of_one():
    m = moments(dense, W, X[:1])
    assert_close((m.grad, m.curvature), moments_of(loop_grads(dense, W, X[:1])))


def test_a_large_batch_of_prime_size_is_reduced_in_chunks():
    params, x = (normal(0, 400, 300, scale=0.05), normal(1, 300)), normal(2, 1201, 400)
    m = moments(lambda p, x: jnp.sin(x @ p[0] + p[1]).sum(), params, x)
    delta = np.cos(np.float64(x) @ params[0] + params[1])
    assert_close(m.curvature, ((x**2).T @ delta**2 / 1201, np.mean(delta**2, 0)), 1e-4)


def test_microbatched_batch_norm_warns_and_uses_each_microbatchs_statistics():
    with pytest.warns(UserWarning, match="from 4 examples"):
        m = moments(batch_norm, W, X, options={"microbatch_size": 4})
    grads = np.concatenate([contributions(batch_norm, W, part) for part in (X[:4], X[4:])])
    assert_close((m.grad, m.curvature), moments_of(grads), 1e-4)


def test_other_collectives_work_but_refuse_padding():
    def contrastive(w, x):
        scores = lax.all_gather(x @ w, vo.BATCH_AXIS) @ (x @ w) / 20
        return -jax.nn.log_softmax(scores)[lax.axis_index(vo.BATCH_AXIS)]

    m = moments(contrastive, W, X)
    assert_close((m.grad, m.curvature), moments_of(contributions(contrastive, W, X)))
    with pytest.raises(ValueError, match=r"Padding cannot.*all_gather"):
        moments(contrastive, W, X, weights=np.ones(7))


def test_effects_in_the_loss_happen_once_for_each_example():
    seen = []
    moments(lambda w, x: (jax.debug.callback(seen.append, x[0]), dense(w, x))[1], W, X)
    jax.effects_barrier()
    assert sorted(map(float, seen)) == sorted(X[:, 0].tolist())


def test_vmap_over_weights_and_grad_through_the_moments():
    stack = jnp.stack([W, 2 * W])
    m = jax.jit(jax.vmap(vo.grad_moments(batch_norm), (0, None)))(stack, X)
    assert_close(m.curvature[1], moments_of(contributions(batch_norm, 2 * W, X))[1], 1e-4)
    ours = jax.grad(lambda w: vo.grad_moments(dense)(w, X).curvature.sum())
    plain = jax.grad(lambda w: jnp.sum(jax.vmap(jax.grad(dense), (None, 0))(w, X) ** 2) / 7)
    assert_close(jax.jit(ours)(W), jax.jit(plain)(W))


def test_a_fault_in_the_rewrite_surfaces(monkeypatch):
    monkeypatch.setattr(planner, "closed_form", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        moments(dense, W, X)


@METHODS
@pytest.mark.parametrize("size", [None, 3])
def test_a_basis_rotates_only_the_squares_of_the_leaves_that_have_one(method, size):
    def loss_fn(p, x):
        return dense(p["b"], x * p["a"]) + dense(p["plain"], x) + jnp.sum(p["b"] ** 2)

    params, weights = {"a": normal(2, 5), "b": W, "plain": -W}, np.array([0, 1, 3, 1, 0, 2, 1])
    bases = random_bases({"b": W, "a": params["a"]})
    options = {"method": method, "microbatch_size": size}
    m = moments(loss_fn, params, X, weights=weights, basis=bases, options=options)
    assert m.curvature.rotated == ("/a", "/b")
    expected = rotated_moments_of(loop_grads(loss_fn, params, X), bases, weights)
    assert_close((m.grad, m.curvature.squares), expected)


def test_an_empty_basis_gives_the_plain_curvature():
    assert_identical(moments(dense, W, X, basis={}), moments(dense, W, X))


@pytest.mark.parametrize("keys_in_batch", [False, True])
def test_rbg_keys_give_the_same_mask_forwards_and_backwards(keys_in_batch):
    def loss_fn(w, x, key):
        def layer(w):
            kept = w * jax.random.bernoulli(key, 0.5, w.shape)
            return dense(kept, x), jnp.outer(x, jnp.cos(x @ kept)) * (kept != 0)

        return jax.checkpoint(layer)(w)

    key, options = jax.random.key(0, impl="rbg"), {"has_aux": True, "chunk_size": 2}
    if keys_in_batch:
        m = moments(lambda w, e: loss_fn(w, *e), W, (X, jax.random.split(key, 7)), options=options)
    else:
        options["has_rng"] = True
        m = moments(loss_fn, W, X, key=key, options=options)
        assert_close(moments(loss_fn, W, X, key=key, options=options | {"microbatch_size": 2}), m)
    assert_close(m.grad, m.aux)


def test_aux_that_all_examples_share_is_not_copied_for_each():
    table = jax.ShapeDtypeStruct((1000, 100), jnp.float32)
    moments_fn = vo.grad_moments(lambda w, x, table: (dense(w, x), table), has_aux=True)
    assert "7x1000x100" not in jax.jit(moments_fn).lower(W, X, table).as_text()
    assert_close(moments(lambda w, x: (dense(w, x), w), W, X, options={"has_aux": True}).aux, W)


def test_explain_needs_only_shapes():
    def loss_fn(p, tokens):
        return jnp.sum(jnp.tanh(p["table"][tokens] @ p["mix"]).mean(0) @ p["head"] + p["bias"])

    shapes = {"table": (50_000, 512), "mix": (512, 512), "head": (512, 9), "bias": (9,)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    report = vo.explain(loss_fn, params, jax.ShapeDtypeStruct((32, 100), jnp.int32), chunk_size=4)
    rules = {"table": "scatter", "mix": "chunks", "head": "outer product", "bias": "shared"}
    assert {name: plan.rule for name, plan in report.items()} == rules
    assert report["mix"].memory == 4 * 512 * 512 * 4
    assert "4 of 32 examples" in str(report)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vo.grad_moments(dense, method="fast"), "method"),
        (lambda: vo.grad_moments(dense, microbatch_size=0), "microbatch_size"),
        (lambda: vo.grad_moments(dense, chunk_size=1.5), "chunk_size"),
        (lambda: vo.grad_moments(lambda w, x: x @ w)(W, X), r"real scalar, got float32\[4\]"),
        (lambda: vo.grad_moments(lambda w, x: (dense(w, x), 1))(W, X), "has_aux=True"),
        (lambda: vo.grad_moments(dense, has_aux=True)(W, X), r"pair \(loss, aux\)"),
        (lambda: vo.grad_moments(dense, has_rng=True)(W, X), "pass key="),
        (lambda: vo.grad_moments(dense)(W, X[:0]), "batch is empty"),
        (lambda: vo.grad_moments(dense)(W, {}), "no arrays"),
        (lambda: vo.grad_moments(dense)(W, {"x": X, "y": X[:3]}), "'y' has 3 examples"),
        (lambda: vo.per_example_grads(dense)(W, {"x": X, "y": 1}), "'y' is a scalar"),
        (lambda: vo.grad_moments(dense)({"n": jnp.ones(2, int)}, X), "leaf 'n' is int32"),
        (lambda: vo.grad_moments(dense)(W, {"x": X, "id": list("abcdefg")}), "holds text"),
        (lambda: vo.grad_moments(dense)(W, {"x": X, "id": np.array(list("abcdefg"))}), "text"),
        (lambda: vo.explain(dense, W, {"x": X, "id": list("abcdefg")}), "holds text"),
        (lambda: vo.explain(dense, {"w": W, "name": "a"}, X), "leaf 'name' is"),
        (lambda: vo.grad_moments(dense)(W, {"x": X, "id": np.full(7, None)}), "Python objects"),
        (lambda: vo.grad_moments(dense)(W, {"x": X, "y": [0] * 7}), "list of numbers 'y'"),
        (lambda: vo.grad_moments(dense)(W, X, basis=vo.Gaussian(W, W)), r"params\).basis"),
        (lambda: vo.grad_moments(dense)(W, X, basis=random_bases(X)), "is for 35 weights"),
        (lambda: vo.grad_moments(dense)(W, X, basis=random_bases([W])), "the parameters lack"),
        (lambda: vo.grad_moments(dense)(W, X, weights=np.ones(3)), "one number for each"),
        (lambda: vo.grad_moments(dense)(W, X, weights=-np.ones(7)), "0 or more"),
        (
            lambda: vo.grad_moments(lambda w, x: (dense(w, x), KEY), has_aux=True)(W, X),
            "aux is averaged",
        ),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_traced_negative_weights_give_nan():
    assert np.isnan(moments(dense, W, X, weights=np.arange(7.0) - 1).curvature).all()
