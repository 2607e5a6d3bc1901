"""Finds the directions of each layer that carry most of its curvature, by subspace iteration.

For a batch gradient G, the mean of G Gᵀ has the rows' directions as its top eigenvectors, and the
mean of Gᵀ G the columns'. Neither matrix is formed: each step multiplies them into a few probes.
"""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._distributions.basis import Basis, Rotation, matmul

REFRESH_PERIOD = 25
_SKETCH_DECAY = 0.98
# Directions that the gradients leave open, or all of them if those were 0, stay where they were.
_INERTIA = 1e-6


class AxisSearch(NamedTuple):
    """The iteration along one axis. Both arrays are shaped (stack, length, rank).

    Attributes:
        probes: U, the orthonormal directions found so far.
        sketch: Z, a decaying sum of G Gᵀ U.
    """

    probes: jax.Array
    sketch: jax.Array


class Search(NamedTuple):
    """The iteration of one leaf."""

    rows: AxisSearch
    columns: AxisSearch


def start(basis: Basis) -> Search:
    """A search for as many directions as `basis` has room for."""

    def along(rotation: Rotation) -> AxisSearch:
        stack, length, rank = rotation.vectors.shape
        # Random probes, since the gradient may be 0 along any fixed ones. All hosts draw alike.
        drawn, _ = np.linalg.qr(np.random.RandomState(0).standard_normal((length, rank)))
        probes = jnp.tile(jnp.asarray(drawn, rotation.vectors.dtype), (stack, 1, 1))
        return AxisSearch(probes, jnp.zeros_like(probes))

    return Search(*map(along, basis))


def observe(search: Search, grad: jax.Array) -> Search:
    """The search after one more batch gradient."""
    stack, rows, _ = search.rows.probes.shape
    matrix = grad.reshape(stack, rows, -1)

    def along(axis: AxisSearch, matrix: jax.Array) -> AxisSearch:
        if not axis.probes.size:
            return axis
        image = axis.probes.mT @ matrix
        # Every batch counts alike, so that no outlier takes over and no product overflows.
        size = jnp.max(jnp.abs(image), (1, 2), keepdims=True)
        size = jnp.where(size > 0, size, 1)
        term = matrix @ (image / size).mT / size
        return AxisSearch(axis.probes, _SKETCH_DECAY * axis.sketch + term)

    return Search(along(search.rows, matrix), along(search.columns, matrix.mT))


def refresh(searches: list[Search]) -> list[tuple[Basis, Search]]:
    """For each search the basis that sets its directions apart, and the search from there on."""
    axes = [axis for search in searches for axis in search]
    # Axes of one shape share a decomposition, which keeps the compile time down.
    groups = collections.defaultdict(list)
    for index, axis in enumerate(axes):
        groups[axis.probes.shape[1:], axis.probes.dtype].append(index)
    results = {}
    for members in groups.values():
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *(axes[i] for i in members))
        refreshed, end = _refresh_axis(joined), 0
        for index in members:
            begin, end = end, end + len(axes[index].probes)
            results[index] = jax.tree.map(lambda x, part=slice(begin, end): x[part], refreshed)
    pairs = [zip(results[2 * i], results[2 * i + 1], strict=True) for i in range(len(searches))]
    return [(Basis(*rotations), Search(*onward)) for rotations, onward in pairs]


def _refresh_axis(axis: AxisSearch) -> tuple[Rotation, AxisSearch]:
    probes, sketch = axis
    if not probes.size:
        return Rotation.identity(len(probes), probes.shape[1], 0, probes.dtype), axis
    sketch = jnp.where(jnp.isfinite(sketch), sketch, 0)
    size = jnp.max(jnp.abs(sketch), (1, 2), keepdims=True)
    rotation = Rotation.spanning(sketch / jnp.where(size > 0, size, 1) + _INERTIA * probes)
    found = rotation.directions()
    return rotation, AxisSearch(found, matmul(sketch, matmul(probes.mT, found)))
