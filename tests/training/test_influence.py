"""`influence` against leaving examples out, and against dense matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import vogn_optax as vo

RNG, influence = np.random.default_rng(0), functools.partial(vo.influence, progress=False)
X = RNG.normal(size=(2003, 3)) @ [[1, 0.8, 0], [0, 1, 0], [0, 0.5, 2]]
Y = X.sum(1) + RNG.normal(size=2003)
QUERIES, BATCHES = (
    (X[:3], Y[:3] + 3),
    [(X[i : i + 300], Y[i : i + 300]) for i in range(3, 2003, 300)],
)


def squared_error(w, example):
    return vo.likelihoods.Normal(1.0).nll((example[0] @ w)[0], example[1])


def ridge(x, y):
    return np.linalg.solve(x.T @ x + 50 * np.eye(3), x.T @ y)


@pytest.fixture(scope="module")
def q():
    return vo.laplace(
        squared_error, jnp.asarray(ridge(X[3:], Y[3:])[:, None]), BATCHES, prior_precision=50.0
    )


def test_a_linear_model_with_a_stated_prior_matches_leaving_each_example_out(q):
    def losses(w):
        return (QUERIES[0] @ w - QUERIES[1]) ** 2 / 2

    without = [ridge(np.delete(X[3:], i, 0), np.delete(Y[3:], i)) for i in range(2000)]
    exact = np.transpose([losses(w) - losses(ridge(X[3:], Y[3:])) for w in without])
    found = influence(squared_error, q, QUERIES, BATCHES)
    assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)


def test_the_top_of_a_stream_on_a_mesh_is_that_of_all_the_scores(q):
    scores, mesh = influence(squared_error, q, QUERIES, BATCHES), jax.make_mesh((8,), ("data",))
    top = influence(squared_error, q, QUERIES, iter(BATCHES), top_k=5, mesh=mesh)
    np.testing.assert_array_equal(np.sort(top.indices), np.sort(abs(scores).argsort()[:, -5:]))
    np.testing.assert_allclose(top.scores, np.take_along_axis(scores, top.indices, 1), rtol=1e-4)
    assert (np.diff(top.scores) < 0).all()


@pytest.mark.parametrize("root_errors", [False, True])
def test_a_networks_curvature_is_found_under_a_prior_that_swamps_it(root_errors):
    def loss(p, example, frozen):
        return jax.nn.softplus(
            -example[1] * (jnp.tanh(example[0] @ p["body"]) @ (p["head"] * frozen))
        )

    mean = {"body": RNG.normal(size=(3, 32)).astype("f"), "head": RNG.normal(size=32).astype("f")}
    curvature = np.r_[0, RNG.exponential(size=95)]
    stddev = {"body": (100 + curvature.reshape(3, 32)) ** -0.5, "head": np.zeros(32)}
    batch = X[:6], np.sign(Y[:6])
    found = influence(loss, vo.Gaussian(mean, stddev), batch, [batch], 0.3, root_errors=root_errors)
    pairs = [jax.value_and_grad(loss)(mean, example, 0.3) for example in zip(*batch, strict=True)]
    grads = np.array(
        [ravel_pytree(g["body"])[0] / (1 - np.exp(-v)) ** (root_errors / 2) for v, g in pairs]
    )
    expected = grads / (curvature + 0.03 * curvature.mean()) @ grads.T
    np.testing.assert_allclose(found, expected, atol=2e-3 * abs(expected).max())
