"""The fast path equals a loop over examples, and picks the rule that it should."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import vogn_optax as vo
from tests.curvature.bases import random_bases, rotated_moments_of
from tests.curvature.platforms import PLANS, plan_for, small_tiles
from tests.curvature.zoo import ZOO, convolution, score, segments
from tests.oracles import assert_close, loop_grads, moments_of, normal
from vogn_optax._curvature import examples
from vogn_optax._curvature.rewrite import convolution as convolutions

WEIGHTS = np.array([1, 0, 2, 0.5, 1, 0, 3])


@pytest.mark.parametrize("name", ZOO)
def test_equals_a_loop_with_and_without_a_basis(name, x64):
    build, rule = ZOO[name]
    loss_fn, params, batch = build()
    bases, grads = random_bases(params), loop_grads(loss_fn, params, batch)
    # Seven examples in chunks of three: a prime batch, and a last chunk that overlaps.
    moments_fn = functools.partial(vo.grad_moments(loss_fn, chunk_size=3), weights=WEIGHTS)
    # Each model meets both plans. Which of the two gets the basis alternates.
    plans = PLANS if list(ZOO).index(name) % 2 else PLANS[::-1]

    def both(params, batch, bases):
        with plan_for(plans[0]):
            plain = moments_fn(params, batch)
        with plan_for(plans[1]):
            return plain, moments_fn(params, batch, basis=bases)

    with small_tiles():
        plain, rotated = jax.jit(both)(params, batch, bases)
    # JAX's attention takes its softmax in float32.
    tolerance = 1e-5 if "attention" in name else 1e-10
    assert_close((plain.grad, plain.curvature), moments_of(grads, WEIGHTS), tolerance)
    expected = rotated_moments_of(grads, bases, WEIGHTS)
    assert_close((rotated.grad, rotated.curvature.squares), expected, tolerance)
    if rule:
        assert vo.explain(loss_fn, params, batch)["0"].rule == rule


@pytest.mark.parametrize(
    ("name", "rule", "how"),
    [
        ("dense", "outer product", "its factors are rotated"),
        ("scan_layers", "outer product", "its factors are rotated"),
        ("spectral_norm", "outer product", "its factors are rotated"),
        ("lora_merged", "outer product", "its factors are rotated"),
        ("embedding_padding", "scatter", "low-rank term"),
        ("embedding_tied_last", "outer product + scatter", "low-rank term"),
        ("recurrent", "chunks", "rows and columns rotated in the factors"),
        ("masked", "chunks", "rows and columns rotated once formed"),
    ],
)
def test_explain_says_how_a_leaf_is_rotated(name, rule, how):
    loss_fn, params, batch = ZOO[name][0]()
    plan = vo.explain(loss_fn, params, batch, basis=random_bases(params))["0"]
    assert plan.rule == rule
    assert how in plan.reason


def test_the_platform_that_is_lowered_for_chooses_the_plan(monkeypatch):
    monkeypatch.setattr(examples, "may_be_partitioned", lambda _: False)
    kernels = [jax.ShapeDtypeStruct((64, 64, 3), jnp.float32)] * 2
    moments_fn = vo.grad_moments(
        lambda p, x: score(sum(convolution(x, w, (1,), "SAME") ** 2 for w in p))
    )
    traced = jax.jit(moments_fn).trace(kernels, jax.ShapeDtypeStruct((32, 64, 99), jnp.float32))
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        counts = [text.count(f"stablehlo.{op}") for op in ("convolution", "optimization_barrier")]
        # Two forward convolutions. An accelerator adds one for each kernel, in turn, with no loop.
        assert counts == ([2, 0] if platform == "cpu" else [4, 1])
        assert ("stablehlo.while" in text) == (platform == "cpu")


@pytest.mark.parametrize("name", ["dense", "embedding_tied", "conv_2d", "recurrent", "scan_layers"])
@pytest.mark.parametrize("options", [{}, {"chunk_size": 1}, {"method": "vmap"}])
def test_every_route_in_float32(name, options):
    loss_fn, params, batch = ZOO[name][0]()
    with jax.numpy_dtype_promotion("strict" if name == "dense" else "standard"):
        m = jax.jit(vo.grad_moments(loss_fn, **options))(params, batch)
    assert_close((m.grad, m.curvature), moments_of(loop_grads(loss_fn, params, batch)))


@pytest.mark.parametrize("name", ["dense", "embedding", "conv_2d", "recurrent", "reused"])
def test_bfloat16_weights_give_float32_moments(name):
    loss_fn, params, batch = ZOO[name][0]()
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    batch = batch.astype(jnp.bfloat16) if batch.dtype == jnp.float32 else batch
    m = jax.jit(vo.grad_moments(loss_fn))(params, batch)
    assert {leaf.dtype for leaf in jax.tree.leaves(m)} == {jnp.dtype(jnp.float32)}
    assert_close((m.grad, m.curvature), moments_of(loop_grads(loss_fn, params, batch)), 0.04)


@pytest.mark.parametrize("seed", range(30))
def test_random_convolutions(seed, x64, monkeypatch):
    if seed % 4 == 1:
        monkeypatch.setattr(convolutions, "_MAX_PATCH_SIZE", 99)
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 4, 2).tolist()
    inputs, outputs, frames = rng.integers(1, 4, 3).tolist()

    def ints(low, high):
        return tuple(rng.integers(low, high, rank).tolist())

    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    group_kind = "batch_group_count" if seed % 5 == 0 else "feature_group_count"
    options = {
        "window_strides": ints(1, 2 + seed % 3),
        "padding": list(zip(ints(-1, 3), ints(0, 3), strict=True)),
        "lhs_dilation": ints(1, 2 + seed % 2),
        "rhs_dilation": ints(1, 3),
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        group_kind: groups,
    }
    lead = (frames * groups, inputs) if seed % 5 == 0 else (frames, inputs * groups)
    image = np.array([*lead, *ints(6, 9)])[np.argsort(specs[0])]
    kernel = np.array([outputs * groups, inputs, *ints(1, 4)])[np.argsort(specs[1])]

    def loss_fn(w, x):
        return score(lax.conv_general_dilated(x, w, **options))

    params, batch = normal(1, *kernel), normal(2, 3, *image)
    with plan_for("accelerator" if seed % 7 == 0 else "cpu"):
        m = jax.jit(vo.grad_moments(loss_fn))(params, batch)
    assert_close((m.grad, m.curvature), moments_of(loop_grads(loss_fn, params, batch)), 1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_with_few_positions_rotate_their_factors(seed, x64):
    rng = np.random.default_rng(seed)
    specs = [tuple(rng.permutation(4).tolist()) for _ in range(3)]
    specs[1] = [(3, 2, 0, 1), (0, 1, 2, 3)][seed % 2]
    image = np.array([1, 7, 3 + seed // 2, 3 + seed])[np.argsort(specs[0])]
    kernel = np.array([26, 7, 3, 3])[np.argsort(specs[1])]

    def loss_fn(w, x):
        numbers = lax.ConvDimensionNumbers(*specs)
        return score(lax.conv_general_dilated(x, w, (1, 2), "VALID", dimension_numbers=numbers))

    params, batch = normal(1, *kernel, scale=0.2), normal(2, 3, *image)
    bases = random_bases(params)
    m = jax.jit(vo.grad_moments(loss_fn))(params, batch, basis=bases)
    expected = rotated_moments_of(loop_grads(loss_fn, params, batch), bases)
    assert_close((m.grad, m.curvature.squares), expected, 1e-10)
    assert "factors" in vo.explain(loss_fn, params, batch, basis=bases)[""].reason


def test_a_large_carried_gradient_is_added_in_place(x64):
    def loss_fn(w, x):
        return score(segments(x, w))

    params, batch = normal(0, 130, 130, scale=0.05), normal(1, 3, 12, 14, 130)
    assert "a loop holds" in vo.explain(loss_fn, params, batch)[""].reason
    with plan_for("cpu"):
        m = jax.jit(vo.grad_moments(loss_fn))(params, batch)
    assert_close((m.grad, m.curvature), moments_of(loop_grads(loss_fn, params, batch)), 1e-10)


@pytest.mark.parametrize("has_batch_axis", [False, True])
def test_ragged_dot_equals_a_product_for_each_group(has_batch_axis, x64):
    def ragged(w, example):
        x, sizes = example
        if not has_batch_axis:
            return score(lax.ragged_dot(x[0], w[0], sizes[0]))
        numbers = lax.RaggedDotDimensionNumbers((((2,), (2,)), ((0,), (0,))), [1], [1])
        return score(lax.ragged_dot_general(x, w, sizes, numbers))

    def plain(w, example):
        x, sizes = jax.tree.map(lambda leaf: leaf[: 1 + has_batch_axis], example)
        groups = (jnp.arange(6)[:, None] >= sizes.cumsum(1)[:, None]).sum(2)
        return score(jnp.einsum("btk,btg,bgkn->btn", x, jax.nn.one_hot(groups, 3), w[: len(x)]))

    params = normal(0, 2, 3, 4, 5)
    batch = normal(1, 5, 2, 6, 4), np.random.default_rng(0).integers(0, 3, (5, 2, 3), np.int32)
    m = jax.jit(vo.grad_moments(ragged))(params, batch)
    assert_close((m.grad, m.curvature), moments_of(loop_grads(plain, params, batch)), 1e-10)
