"""Random compositions of layers, with batch = width = length so that a mistaken axis still fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import vogn_optax as vo
from tests.curvature.bases import random_bases, rotated_moments_of
from tests.curvature.platforms import PLANS, plan_for
from tests.curvature.zoo import layers, recurrent, score, skewed_matmul, spectral_norm, weight_norm
from tests.oracles import assert_close, contributions, loop_grads, normal


def batch_norm(h, w):
    h -= lax.pmean(h.mean(0), vo.BATCH_AXIS)
    return w[0] * h / jnp.sqrt(lax.pmean(jnp.mean(h**2, 0), vo.BATCH_AXIS) + 0.1)


def convolve(h, cube):
    return lax.conv_general_dilated(h[None], cube, (1,), "SAME")[0] / len(h)


# Each maps (n, n) to (n, n), given a matrix, a cube and the example's tokens.
PARTS = [
    lambda h, w, c, t: h @ w,
    lambda h, w, c, t: w @ h,
    lambda h, w, c, t: h + h.mean(0) @ w.T,
    lambda h, w, c, t: h * (w @ h[0]),
    lambda h, w, c, t: h * w,
    lambda h, w, c, t: h + w[t],
    lambda h, w, c, t: h + c[t[0]],
    lambda h, w, c, t: h + h[-1] @ c[1],
    lambda h, w, c, t: jnp.einsum("ti,tij->tj", h, c),
    lambda h, w, c, t: jax.nn.softmax(h @ w @ h.T) @ h,
    lambda h, w, c, t: jax.nn.standardize(h, epsilon=0.1) * w[0] + w[1],
    lambda h, w, c, t: convolve(h, c),
    lambda h, w, c, t: recurrent(h, w),
    lambda h, w, c, t: layers(h, c, w),
    lambda h, w, c, t: h + layers(h[0], c, w),
    lambda h, w, c, t: h + skewed_matmul(h[1], w),
    lambda h, w, c, t: h + h[0] @ weight_norm(w),
    lambda h, w, c, t: h + h[0] @ spectral_norm(w),
    lambda h, w, c, t: h + h[1] @ (w + c[0, :, :1] @ c[1, :1]),
    lambda h, w, c, t: h + h[2] @ jnp.where(c[0] > 0, w, 0),
    lambda h, w, c, t: h + w.at[0].set(0)[t[0]],
]
WRAPPERS = [
    lambda f: f,
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda h, *rest: lax.cond(h.sum() > 0, f, lambda h, *_: -h, h, *rest),
    lambda f: lambda h, *rest: lax.scan(lambda h, _: (jnp.tanh(f(h, *rest)), None), h, length=2)[0],
]


@pytest.mark.parametrize("seed", range(24))
def test_equals_a_loop(seed, x64):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([3, 5, 11]))
    # Three matrices and two cubes serve all the layers, so some are tied.
    plan = [rng.integers([len(PARTS), len(WRAPPERS), 3, 2]) for _ in range(rng.integers(2, 5))]
    normalises, penalty = seed % 4 == 0, 0.1 * (seed % 3 == 0)

    def loss_fn(params, example):
        (matrices, cubes), (h, tokens) = params, example
        for index, (part, wrapper, matrix, cube) in enumerate(plan):
            h = jnp.tanh(WRAPPERS[wrapper](PARTS[part])(h, matrices[matrix], cubes[cube], tokens))
            h = batch_norm(h, matrices[0]) if normalises and index == 0 else h
        return score(h) + penalty * jnp.sum(matrices[1] ** 2) if penalty else score(h)

    params = (
        [normal(i, n, n, scale=0.5) for i in range(3)],
        [normal(i, n, n, n, scale=0.5) for i in (3, 4)],
    )
    batch = normal(seed, n, n, n), rng.integers(0, n, (n, n))
    weights = rng.integers(0, 3, n) + (np.arange(n) < 2) if seed % 2 else None
    # The first matrix keeps its own coordinates, so one model has leaves of both kinds.
    bases = random_bases(params) if seed % 5 < 3 else {}
    bases.pop("/0/0", None)
    moments_fn = jax.jit(vo.grad_moments(loss_fn, chunk_size=[None, 1, 2][seed % 3]))
    with plan_for(PLANS[seed // 2 % 2]):
        m = moments_fn(params, batch, weights=weights, basis=bases)
    grads = (contributions if normalises else loop_grads)(loss_fn, params, batch)
    squares = m.curvature.squares if bases else m.curvature
    assert_close((m.grad, squares), rotated_moments_of(grads, bases, weights), 1e-9)
