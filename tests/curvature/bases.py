"""Random bases, and the moments in them by dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.oracles import moments_of, normal
from vogn_optax._distributions.basis import Basis, Rotation, leaf_name
from vogn_optax._distributions.layout import identity_basis
from vogn_optax._util.trees import by_path


def random_rotation(seed, stack, length, rank):
    """A product of random reflections, built in NumPy so that nothing is compiled."""
    if length == 1:
        return Rotation.identity(stack, 1, rank, jnp.float32)
    vectors = np.float64(normal(seed, stack, length, rank))
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    coupling = np.linalg.inv(np.triu(vectors.mT @ vectors, 1) + np.eye(rank) / 2)
    return Rotation(jnp.asarray(vectors), jnp.asarray(coupling))


def random_bases(params, rank=2):
    bases = {}
    for seed, (path, leaf) in enumerate(by_path(params).items()):
        shapes = jax.eval_shape(lambda leaf=leaf: identity_basis(leaf.shape, rank, jnp.float32))
        sides = [random_rotation(2 * seed + i, *s.vectors.shape) for i, s in enumerate(shapes)]
        bases[leaf_name(path)] = Basis(*sides)
    return bases


def rotated_moments_of(grads, bases, weights=None):
    """ĝ, and the ĥ of Q_rowsᵀ g Q_columns."""
    rotated = []
    for path, grad in by_path(grads).items():
        grad = np.asarray(grad, np.float64)
        if basis := bases.get(leaf_name(path)):
            sides = [(np.float64(side.vectors), np.float64(side.coupling)) for side in basis]
            rows, columns = (np.eye(v.shape[1]) - v @ t @ v.mT for v, t in sides)
            grad = (rows.mT @ grad.reshape(-1, *basis.matrix_shape) @ columns).reshape(grad.shape)
        rotated.append(grad)
    rotated = jax.tree.unflatten(jax.tree.structure(grads), rotated)
    return moments_of(grads, weights)[0], moments_of(rotated, weights)[1]
