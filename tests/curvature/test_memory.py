"""What the rules cost, checked on the compiled program, which is never run."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import vogn_optax as vo
from tests.curvature.platforms import plan_for
from tests.curvature.zoo import (
    clip_cotangent,
    convolution,
    layers,
    recurrent,
    score,
    segments,
    spectral_norm,
    weight_norm,
)
from vogn_optax._distributions.layout import identity_basis

BATCH, N = 128, 512
CASES = {
    "dense": (lambda x, w: x @ w, (N,), (N, N)),
    "sequence": (lambda x, w: x @ w, (12, N), (N, N)),
    "weight_norm": (lambda x, w: x @ weight_norm(w), (N,), (N, N)),
    "spectral_norm": (lambda x, w: x @ spectral_norm(w), (N,), (N, N)),
    "embedding": (lambda x, w: w[x.astype(int)], (12,), (8192, 32)),
    "tied_embedding": (lambda x, w: w @ w[x.astype(int)].sum(0), (12,), (N, N)),
    "convolution": (lambda x, w: convolution(x, w, (1,), "SAME"), (N, 12), (N, N, 3)),
    "recurrent": (recurrent, (10, N), (N, N)),
    "scan": (lambda x, w: layers(x, w, jnp.zeros((3, N))), (N,), (3, N, N)),
    "scan_twice": (lambda x, w: layers(layers(x, w, w[:, 0]), w, w[:, 0]), (N,), (3, N, N)),
    "cond": (lambda x, w: lax.cond(x[0] > 0, lambda: jnp.tanh(x @ w) @ w, lambda: x), (N,), (N, N)),
}


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def basis_for(w):
    return {"/": jax.eval_shape(lambda: identity_basis(w.shape, 16, jnp.float32))}


def temporaries(fn, *args, **kwargs):
    return jax.jit(fn).lower(*args, **kwargs).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("name", "is_rotated"),
    [*((name, False) for name in CASES), ("sequence", True), ("recurrent", True), ("scan", True)],
)
def test_temporaries_stay_far_below_batch_times_weights(name, is_rotated):
    model, example, weight = CASES[name]
    w, moments_fn = shaped(*weight), vo.grad_moments(lambda w, x: score(model(x, w)))
    basis = basis_for(w) if is_rotated else None
    assert (
        temporaries(moments_fn, w, shaped(BATCH, *example), basis=basis) < 0.15 * BATCH * w.size * 4
    )


def test_a_rotated_vocabulary_of_128000_needs_little_beside_its_moments():
    def loss_fn(w, x):
        return score(layers(w[x.astype(int)], jnp.ones((4, 256, 256)), jnp.zeros((4, 256))))

    w, x = shaped(128_000, 256), shaped(BATCH, 64)
    with plan_for("cpu"):
        # The layers hide the rotation's work, so there is no warning either.
        assert temporaries(vo.grad_moments(loss_fn), w, x, basis=basis_for(w)) < 1.5 * w.size * 4


def tied_layers(x, w):
    return lax.scan(jax.checkpoint(lambda h, _: (jnp.tanh(h @ w) @ w.T, None)), x, length=48)[0]


def long_kernel(x, w):
    return convolution(x, w, (1,), [(2047, 0)], feature_group_count=128)


@pytest.mark.parametrize(
    ("model", "weight", "batch"),
    [
        (tied_layers, (768, 3072), (32, 512, 768)),
        (segments, (N, N), (64, 64, 64, N)),
        (long_kernel, (128, 1, 2048), (8, 128, 2048)),
    ],
)
def test_memory_stays_near_the_gradients_and_explain_accounts_for_the_rest(model, weight, batch):
    def loss_fn(w, x):
        return score(model(x, w))

    w, x = shaped(*weight), shaped(*batch)
    plain = temporaries(jax.grad(lambda w, x: jax.vmap(loss_fn, (None, 0))(w, x).mean()), w, x)
    ours = temporaries(vo.grad_moments(loss_fn), w, x)
    assert ours < 2 * plain
    assert ours - plain < 2 * vo.explain(loss_fn, w, x)[""].memory


def changing_weights(x, w):
    return lax.scan(lambda m, v: (jnp.tanh(m), v @ m), w, x)[1]


@pytest.mark.parametrize(
    ("model", "example", "is_rotated", "remedy"),
    [
        (lambda x, w: x @ clip_cotangent(w), (1024,), False, "to the activations"),
        (lambda x, w: x @ jnp.tril(w), (1024,), True, "rank=0"),
        (changing_weights, (2, 1024), False, "microbatch_size"),
    ],
)
def test_a_costly_leaf_gets_one_warning_with_its_name(model, example, is_rotated, remedy):
    def loss_fn(p, x):
        return score(model(x, p["costly"]) @ p["cheap"])

    params, x = dict.fromkeys(("costly", "cheap"), shaped(1024, 1024)), shaped(256, *example)
    basis = {"/costly": basis_for(params["costly"])["/"]} if is_rotated else None
    with pytest.warns(UserWarning, match=f"the leaf 'costly' .*{remedy}") as caught:
        jax.eval_shape(vo.grad_moments(loss_fn), params, x, basis=basis)
    assert len(caught) == 1
    assert "far more costly" in vo.explain(loss_fn, params, x, basis=basis)["costly"].reason


def test_a_rotated_table_that_outweighs_its_model_gets_a_warning():
    params, x = {"table": shaped(32_000, 128)}, shaped(256, 8)
    moments_fn = vo.grad_moments(lambda p, x: score(p["table"][x.astype(int)]))
    with pytest.warns(UserWarning, match="the leaf 'table' .*rank of 8"):
        jax.eval_shape(moments_fn, params, x, basis={"/table": basis_for(params["table"])["/"]})
    remedied = jax.eval_shape(lambda: identity_basis((32_000, 128), 8, jnp.float32))
    jax.eval_shape(moments_fn, params, x, basis={"/table": remedied})
