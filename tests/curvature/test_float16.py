"""Moments of a loss that computes in float16, against a Python loop in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import vogn_optax as vo
from tests.curvature.bases import random_bases, rotated_moments_of
from tests.oracles import clipped, loop_grads, median_norm, moments_of, normal

PARAMS, X = [normal(0, 3, 8), normal(1, 8)], normal(2, 16, 3)


def loss_fn(p, example, dtype=jnp.float16):
    x, size = example
    x, first, second = (jnp.asarray(array, dtype) for array in (x, *p))
    return jnp.sin(jnp.float32(jnp.tanh(x @ first) @ second) / 8) * size


def true_grads(sizes):
    return loop_grads(loss_fn, PARAMS, (X, sizes), jnp.float32)


def gap(m, wanted):
    pairs = zip(jax.tree.leaves(m[1:3]), jax.tree.leaves(wanted), strict=True)
    return np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs])


def test_gradients_below_and_above_the_range_of_float16():
    scaled, plain = (jax.jit(vo.grad_moments(loss_fn, loss_scale=s)) for s in (None, 1))
    for size in (1e-12, 1e-7, 1.0, 1e4, 1e7):
        sizes = np.full(16, size, np.float32)
        wanted, m, unscaled = (
            moments_of(true_grads(sizes)),
            *(f(PARAMS, (X, sizes)) for f in (scaled, plain)),
        )
        assert gap(m, wanted) < 0.01
        assert (gap(unscaled, wanted) < 0.01) == (1 <= size <= 1e4)
        np.testing.assert_allclose(m.loss, unscaled.loss, 1e-2)
    # What no scale can mend stays visible, so that the optimizer skips the step.
    for size in (1e15, np.nan):
        assert not np.isfinite(scaled(PARAMS, (X, np.full(16, size, "f4"))).curvature[0]).any()


def test_with_clipping_a_basis_and_micro_batches_that_need_different_scales():
    sizes = np.repeat(np.float32([1e-9, 1e4]), 8)
    grads, bases = true_grads(sizes), random_bases(PARAMS)
    bound = median_norm([leaf[:8] for leaf in grads])
    moments_fn = jax.jit(vo.grad_moments(loss_fn, microbatch_size=8, clip_norm=bound))
    m = moments_fn(PARAMS, (X, sizes), basis=bases)
    assert gap(m, rotated_moments_of(clipped(grads, bound), bases)) < 0.01


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize(
    ("check_vma", "has_collective"), [(True, False), (True, True), (False, True)]
)
def test_one_device_overflows(check_vma, has_collective):
    def own_loss(p, example):
        # Devices that repeated their pass alone would wait for ever in this collective.
        size = example[1] + 0 * lax.pmean(example[1], "data") if has_collective else example[1]
        return loss_fn(p, (example[0], size))

    estimate = vo.monte_carlo(vo.grad_moments(own_loss), 0, axis_name="data")
    q, mesh = vo.Gaussian(PARAMS, PARAMS), jax.make_mesh((8,), ("data",), (AxisType.Auto,))
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P(), "check_vma": check_vma}
    sizes = np.float32([1e4, *[1] * 15])
    m = jax.jit(jax.shard_map(estimate, mesh=mesh, **specs))(jax.random.key(0), q, (X, sizes))
    assert gap(m, moments_of(true_grads(sizes))) < 0.01


def test_a_loss_that_is_scaled_by_hand_is_reported():
    def trace(fn, *args, **options):
        jax.eval_shape(vo.grad_moments(fn, **options), PARAMS, (X, X[:, 0]), *args)

    for fn, args in [
        (lambda p, x: 2**15 * loss_fn(p, x), ()),
        (lambda p, x, scale: (loss_fn(p, x)[None] * scale).mean(), (jnp.float32(1024),)),
    ]:
        with pytest.warns(UserWarning, match="looks like a loss scale"):
            trace(fn, *args)
        trace(fn, *args, loss_scale=256)
    trace(lambda p, x: 0.5 * loss_fn(p, x))
    trace(lambda p, x: 2**15 * loss_fn(p, x, jnp.bfloat16))
