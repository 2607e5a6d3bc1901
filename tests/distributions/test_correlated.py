"""The correlated Gaussian against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vogn_optax as vo
from tests import dense
from tests.curvature.bases import random_bases
from tests.oracles import assert_close, normal
from vogn_optax._distributions.basis import Rotation, leaf_name
from vogn_optax._distributions.layout import matrix_shape

SHAPES = {"matrix": (5, 4), "stack": (2, 3, 4), "vector": (6,)}


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((7,), (1, 7, 1)),
        ((1, 7, 1, 5), (1, 7, 5)),
        ((3, 3, 16, 32), (1, 144, 32)),  # Flax's convolution
        ((5, 5, 1, 6), (1, 25, 6)),
        ((16, 16, 3, 768), (1, 768, 768)),  # patches of an image
        ((32, 16, 3, 3), (1, 32, 144)),  # Equinox's convolution
        ((16, 32, 3, 3), (1, 16, 288)),
        ((12, 128, 512), (12, 128, 512)),  # layers or experts
        ((128, 4, 32), (1, 128, 128)),  # attention's projection to heads
        ((4, 128, 4, 32), (4, 128, 128)),
        ((4, 4, 32, 128), (16, 32, 128)),
        ((6, 3, 3, 16, 16), (6, 144, 16)),
    ],
)
def test_how_shapes_are_read(shape, expected):
    assert matrix_shape(shape) == expected


@pytest.mark.parametrize("kind", ["random", "zero", "repeated", "square", "tiny"])
def test_a_rotation_is_orthogonal_and_spans_its_directions(kind):
    random = np.asarray(normal(0, 2, 6, 6 if kind == "square" else 3))
    directions = {"zero": 0 * random, "repeated": random[..., [0, 0, 1]], "tiny": 1e-15 * random}
    directions = directions.get(kind, random)
    rotation = jax.jit(Rotation.spanning)(directions)
    q = dense.rotation_matrices(rotation)
    np.testing.assert_allclose(q.mT @ q, np.broadcast_to(np.eye(6), q.shape), atol=1e-6)
    first = q[..., : directions.shape[-1]]
    np.testing.assert_allclose(rotation.directions(), first, atol=1e-6)
    bound = 1e-5 * np.abs(directions).max()
    np.testing.assert_allclose(first @ (first.mT @ directions), directions, atol=bound)


@pytest.mark.parametrize("shape", [(3, 40, 5), (2, 4, 4), (1, 7, 1)])
def test_a_rotation_is_the_q_of_lapack_whatever_zeros_pad_it(shape):
    directions = np.asarray(normal(1, *shape)) * np.logspace(0, -5, shape[2], dtype="f4")
    expected, _ = np.linalg.qr(directions.astype(float), mode="complete")
    rotation = jax.jit(Rotation.spanning)(np.pad(directions, [(0, 0), (0, 3), (0, 2)]))
    found = dense.rotation_matrices(rotation)[:, : shape[1], : shape[1]]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(7, 5), (2, 6, 9), (300, 260), (9,)])
def test_a_basis_turns_as_its_dense_matrices_do(shape):
    basis, x = random_bases(normal(0, *shape))["/"], normal(1, *shape)
    rows, columns = map(dense.rotation_matrices, basis)
    matrix = np.reshape(x, basis.matrix_shape)
    found = jax.jit(lambda b, x: (b.rotate(x), b.unrotate(x)))(basis, x)
    expected = rows.mT @ matrix @ columns, rows @ matrix @ columns.mT
    assert_close(found, tuple(turned.reshape(shape) for turned in expected))


def test_draws_have_the_dense_covariance_and_the_marginal_stddev():
    q = dense.random_gaussian(0, SHAPES, rank=2)
    draws = jax.jit(jax.vmap(vo.sample, (0, None)))(jax.random.split(jax.random.key(0), 20_000), q)
    mean, stddev = q
    for name in SHAPES:
        rows, expected = draws[name].reshape(20_000, -1), dense.covariance(q, name)
        np.testing.assert_allclose(rows.mean(0), mean[name].ravel(), atol=0.03)
        np.testing.assert_allclose(np.cov(rows.T), expected, atol=0.025)
        np.testing.assert_allclose(stddev[name].ravel() ** 2, np.diag(expected), 1e-5)


def test_marginals_of_an_axis_too_long_to_form():
    q = dense.random_gaussian(0, {"w": (1100, 2)}, rank=3)
    q = q._replace(scale={"w": q.scale["w"].at[:3].multiply(1e-3)})
    rows, columns = (dense.rotation_matrices(side)[0] ** 2 for side in q.basis["/w"])
    np.testing.assert_allclose(q.stddev["w"] ** 2, rows @ q.scale["w"] ** 2 @ columns.T, 1e-4)


def test_a_vocabulary_needs_no_square_matrix():
    params = {"table": jax.ShapeDtypeStruct((128_000, 64), jnp.float32)}
    tx = vo.vogn(1e-3, 100, rank=16)

    def use(opt_state, params):
        q = vo.posterior(opt_state, params)
        return q.stddev, vo.kl_divergence(q, vo.prior(opt_state, params))

    memory = jax.jit(use).lower(jax.eval_shape(tx.init, params), params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * 4 * 128_000 * 64


@pytest.mark.parametrize(("q_rank", "p_rank"), [(2, 0), (0, 2), (2, 9)])
def test_divergence_and_elbo(q_rank, p_rank):
    q, p = dense.random_gaussian(1, SHAPES, q_rank), dense.random_gaussian(2, SHAPES, p_rank)
    expected = 0
    for name in SHAPES:
        ratio = dense.precision(p, name) @ dense.covariance(q, name)
        shift = np.ravel(q.mean[name] - p.mean[name])
        distance = shift @ dense.precision(p, name) @ shift
        expected += (np.trace(ratio) - len(shift) + distance - np.linalg.slogdet(ratio)[1]) / 2
    assert_close(jax.jit(vo.elbo)(0.5, q, p, 10), -5 - expected)


def test_a_leaf_that_is_not_sampled_keeps_its_mean_and_adds_no_divergence():
    q = dense.random_gaussian(0, {"w": (3, 2)}, rank=2)
    fixed = q._replace(scale={"w": jnp.zeros((3, 2))})
    np.testing.assert_array_equal(vo.sample(jax.random.key(0), fixed)["w"], q.mean["w"])
    assert jax.jit(vo.kl_divergence)(fixed, q) == 0


def test_what_would_drop_the_correlations_in_silence_is_refused():
    q = dense.random_gaussian(0, {"w": (3, 2)}, rank=2)
    with pytest.raises(ValueError, match="Replace scale="):
        q._replace(stddev=q.scale)
    with pytest.raises(ValueError, match="basis for the leaf 'w'"):
        vo.sample(jax.random.key(0), q._replace(mean={"v": q.mean["w"]}, scale={"v": q.scale["w"]}))


def test_leaves_have_distinct_names():
    assert len({leaf_name(path) for path in [("a", "b"), ("a/b",), ("a%2Fb",), ()]}) == 4
