"""Where uses of one weight nearly cancel, the rules round no worse than whole gradients do."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import vogn_optax as vo
from tests.curvature.bases import random_bases, rotated_moments_of
from tests.curvature.platforms import MANTISSA_BITS, plan_for, rounded_products
from tests.curvature.zoo import spectral_norm, weight_norm
from tests.oracles import loop_grads, normal

WIDTH = 24
# Each gives the matrix that a use of the weight multiplies by.
WEIGHTS = {
    "plain": lambda w: w,
    "masked": lambda w: jnp.where(w > -0.3, w, 0),
    "weight_norm": weight_norm,
    "spectral_norm": lambda w: 2 * spectral_norm(w),
}


def second_difference(net, x):
    return (net(x[0] + x[1]) - 2 * net(x[0]) + net(x[0] - x[1])).sum()


def siamese(net, x):
    return jnp.sum((net(x[0]) - net(x[0] + x[1])) ** 2)


def ranking(net, x):
    """The two items differ widely, but in only a quarter of their features."""
    other = jnp.where(jnp.arange(WIDTH) % 4 == 0, x[0, ::-1], x[0] + x[1])
    return jax.nn.softplus(net(x[0], jnp.positive).sum() - net(other, jnp.positive).sum())


def through_a_loop(net, x):
    signs = jnp.array([1, -1, -1, 1], x.dtype)
    points = jnp.stack([x[0], x[0] + x[1], x[0] - x[1, ::-1], x[0] + x[1] - x[1, ::-1]])
    return jnp.sum(lax.map(net, points).sum(1) * signs)


def errors(loss, weight, dtype, gap, is_rotated, context=contextlib.nullcontext):
    """For "auto" and "vmap", the median and the 90th percentile of the relative error of ĥ."""

    def loss_fn(w, x):
        return loss(lambda v, activation=jnp.tanh: activation(v @ WEIGHTS[weight](w)), x)

    w = normal(0, WIDTH, WIDTH, scale=0.2, dtype=dtype)
    x = (normal(1, 8, 2, WIDTH) * np.array([[[1], [gap]]], np.float32)).astype(dtype)
    bases = random_bases(w) if is_rotated else {}
    with jax.enable_x64():
        grads = loop_grads(loss_fn, *(np.asarray(array, np.float64) for array in (w, x)))
    exact = rotated_moments_of(grads, bases)[1]

    def both(w, x):
        return [vo.grad_moments(loss_fn, method=m)(w, x, basis=bases) for m in ("auto", "vmap")]

    with context():
        squares = jax.tree.leaves([m.curvature for m in jax.jit(both)(w, x)])
    return [
        np.quantile(np.abs(h - exact)[exact > 0] / exact[exact > 0], [0.5, 0.9]) for h in squares
    ]


@pytest.mark.parametrize(
    ("loss", "weight", "dtype", "gap", "is_rotated"),
    [
        (second_difference, "plain", jnp.float32, 1e-2, False),
        (second_difference, "plain", jnp.float32, 1e-2, True),
        (second_difference, "weight_norm", jnp.float32, 1e-2, False),
        (siamese, "plain", jnp.bfloat16, 1e-1, False),
        (siamese, "plain", jnp.bfloat16, 1e-1, True),
        (siamese, "masked", jnp.float32, 1e-4, False),
        (siamese, "spectral_norm", jnp.float32, 1e-4, False),
        (ranking, "plain", jnp.float32, 1e-4, False),
        (through_a_loop, "plain", jnp.float32, 1e-2, False),
    ],
)
def test_cancelling_uses(loss, weight, dtype, gap, is_rotated):
    ours, reference = errors(loss, weight, dtype, gap, is_rotated)
    assert reference[0] < 0.1
    assert np.all(ours < 10 * reference)


@pytest.mark.parametrize("precision", MANTISSA_BITS)
@pytest.mark.parametrize("is_rotated", [False, True])
def test_cancelling_uses_at_an_accelerators_default_precision(precision, is_rotated):
    @contextlib.contextmanager
    def context():
        with plan_for("accelerator"), rounded_products(precision):
            yield

    ours, reference = errors(siamese, "plain", jnp.float32, 0.03, is_rotated, context)
    assert 1e-4 < reference[0] < 0.3
    assert np.all(ours < 2 * reference)


def test_a_penalty_that_nearly_cancels_each_examples_gradient():
    w = normal(0, 5)
    x = w + normal(1, 8, 5, scale=1e-4)
    m = jax.jit(vo.grad_moments(lambda w, x: jnp.sum(w**2 - 2 * w * x)))(w, x)
    np.testing.assert_allclose(m.curvature, np.mean(4 * np.float64(w - x) ** 2, 0), 1e-4)
