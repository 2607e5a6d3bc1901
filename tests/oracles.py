"""Slow and plain computations that share no code with the package."""

import jax
import jax.numpy as jnp
import numpy as np

import vogn_optax as vo


def normal(seed, *shape, scale=1.0, dtype=None):
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape), dtype)


def loop_grads(loss_fn, params, batch, *args):
    """Each example's gradient from a Python loop on one device, stacked."""
    params, batch = jax.device_get((params, batch))
    grad = jax.jit(lambda p, example: jax.grad(loss_fn)(p, example, *args))
    size = len(jax.tree.leaves(batch)[0])
    grads = [grad(params, jax.tree.map(lambda x, i=i: x[i], batch)) for i in range(size)]
    return jax.tree.map(lambda *xs: np.stack(xs).astype(np.float64), *grads)


def contributions(loss_fn, params, batch):
    """Each example's share of the batch gradient: every example gets its own copy of `params`."""
    size = len(jax.tree.leaves(batch)[0])
    copies = jax.tree.map(lambda x: np.stack([x] * size), params)
    total = jax.grad(lambda c: jax.vmap(loss_fn, axis_name=vo.BATCH_AXIS)(c, batch).sum())
    return jax.device_get(jax.jit(total)(copies))


def clipped(grads, bound):
    """Stacked gradients, each shortened to a norm of `bound`. Some must be longer, and some not."""
    leaves = [np.float64(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(grads)]
    norms = np.linalg.norm(np.concatenate(leaves, 1), axis=1)
    assert norms.min() < bound < norms.max(), norms
    return jax.tree.map(lambda g: (np.float64(g).T * bound / np.maximum(norms, bound)).T, grads)


def median_norm(grads):
    squares = sum(np.square(leaf).reshape(len(leaf), -1).sum(1) for leaf in jax.tree.leaves(grads))
    return float(np.sqrt(np.median(squares)))


def moments_of(grads, weights=None):
    """(ĝ, ĥ) of stacked gradients."""
    return tuple(
        jax.tree.map(lambda g, power=power: np.average(g**power, 0, weights), grads)
        for power in (1, 2)
    )


def assert_close(actual, expected, tolerance=1e-5):
    """Each leaf within `tolerance` of its largest entry, and all of them finite."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), want in pairs:
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape, path
        # The floor admits leaves whose true gradient is 0, such as a bias before BatchNorm.
        bound = tolerance * max(np.abs(want).max(initial=0), 0.05)
        np.testing.assert_allclose(got, want, 0, bound, equal_nan=False, err_msg=str(path))


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
