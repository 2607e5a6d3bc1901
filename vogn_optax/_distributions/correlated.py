"""A Gaussian that is diagonal in a rotated basis, so that each leaf's weights are correlated."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Bases, Basis, leaf_name, move_diagonal
from vogn_optax._distributions.diagonal import CalibratedGaussian, ColdGaussian, Gaussian
from vogn_optax._distributions.protocol import Distribution, LeafGaussian, gaussian_leaves
from vogn_optax._util.devices import compiler_sharded
from vogn_optax._util.trees import Tree, by_path, unflatten_like


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CorrelatedGaussian:
    """Normal weights W = μ + Q_rows (σ ⊙ ε) Q_columnsᵀ. It unpacks into `mean` and `stddev`.

    Attributes:
        mean: μ, a tree shaped like the parameters.
        scale: σ, a tree of the same shapes: the standard deviations along the basis.
        basis: The rotations of each leaf that has them.
    """

    mean: Tree
    scale: Tree
    basis: Bases

    @property
    def stddev(self) -> Tree:
        """Each weight's marginal standard deviation, computed at each reading."""
        stddevs = [
            _marginal_stddev(scale, basis) if basis else scale
            for _, scale, basis in gaussian_leaves(self)
        ]
        return unflatten_like(self.mean, stddevs)

    def __iter__(self) -> Iterator[Tree]:
        yield self.mean
        yield self.stddev

    def _replace(self, **changes: Any) -> "CorrelatedGaussian":
        if "stddev" in changes:
            raise ValueError(
                "A correlated Gaussian's stddev follows from its scale and basis. Replace scale= "
                "to widen it, or build Gaussian(q.mean, stddev) to drop the correlations."
            )
        return dataclasses.replace(self, **changes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CalibratedCorrelatedGaussian(CorrelatedGaussian):
    """One whose width was fitted for prediction, and no longer measures evidence."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ColdCorrelatedGaussian(CorrelatedGaussian):
    """One under a prior that `track_posterior` chose, which no other run shares."""


def as_cold(q: Distribution) -> Distribution:
    """`q`, marked so that `merge` refuses it."""
    parts = q.mean, q.scale
    return ColdCorrelatedGaussian(*parts, q.basis) if q.basis else ColdGaussian(*parts)


def is_cold(q: Distribution) -> bool:
    """Whether `as_cold` has marked `q`."""
    return isinstance(q, ColdGaussian | ColdCorrelatedGaussian)


def gaussian(mean: Tree, scale: Tree, basis: Bases, *, calibrated: bool = False) -> Distribution:
    """The distribution with these parts: a plain `Gaussian` if no leaf is rotated."""
    if not basis:
        return (CalibratedGaussian if calibrated else Gaussian)(mean, scale)
    return (CalibratedCorrelatedGaussian if calibrated else CorrelatedGaussian)(mean, scale, basis)


def is_calibrated(q: Distribution) -> bool:
    """Whether `calibrate` has changed the width of `q`."""
    return isinstance(q, CalibratedGaussian | CalibratedCorrelatedGaussian)


def check_evidence(q: Distribution, name: str) -> None:
    """Raises if `q` may not enter Bayes' rule."""
    if is_calibrated(q):
        raise ValueError(
            f"{name} comes from calibrate, so its width no longer says how much data it has seen. "
            "Pass the posterior from before calibrate, and calibrate the final result."
        )


def from_leaves(params: Tree, leaves: list[LeafGaussian]) -> Distribution:
    """The distribution over a tree like `params` that has these leaves."""
    return gaussian(
        unflatten_like(params, [leaf.mean for leaf in leaves]),
        unflatten_like(params, [leaf.scale for leaf in leaves]),
        {
            leaf_name(p): leaf.basis
            for p, leaf in zip(by_path(params), leaves, strict=True)
            if leaf.basis
        },
    )


@jax.jit
def _marginal_stddev(scale: jax.Array, basis: Basis) -> jax.Array:
    return jnp.sqrt(compiler_sharded(move_diagonal, scale)(scale**2, basis, None))
