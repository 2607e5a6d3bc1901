"""What every distribution offers, and its view leaf by leaf."""

from typing import Any, NamedTuple, Protocol

import jax

from vogn_optax._distributions.basis import Bases, Basis, leaf_name
from vogn_optax._util.trees import Tree, align_shapes, by_path


class Distribution(Protocol):
    """A Gaussian over a tree of weights that is diagonal in an orthogonal basis for each leaf.

    A leaf's draw is `mean + basis.unrotate(scale * noise)`. Sampling, divergences, priors and
    storage read nothing else, so any pytree with these four attributes is a distribution.
    """

    @property
    def mean(self) -> Tree:
        """A tree shaped like the parameters."""

    @property
    def stddev(self) -> Tree:
        """Each weight's marginal standard deviation."""

    @property
    def scale(self) -> Tree:
        """The standard deviation of each coordinate in `basis`."""

    @property
    def basis(self) -> Bases:
        """The basis of each leaf that has one."""


class LeafGaussian(NamedTuple):
    """One leaf of a distribution. A basis of None stands for the leaf's own coordinates."""

    mean: Any
    scale: Any
    basis: Basis | None = None


def is_distribution(value: Any) -> bool:
    """Whether `value` follows the protocol. It leaves `stddev` unread, which can be costly."""
    return all(hasattr(value, name) for name in ("mean", "scale", "basis"))


def gaussian_leaves(q: Distribution, name: str = "q") -> list[LeafGaussian]:
    """The leaves of `q`, checked against each other."""
    if not is_distribution(q):
        raise TypeError(
            f"{name} must be a Gaussian, such as posterior(opt_state, params), "
            f"got {type(q).__name__}."
        )
    remedy = "A Gaussian's mean and stddev are trees of the same shapes."
    scales = align_shapes(q.scale, q.mean, f"{name}.stddev", remedy)
    return list(
        map(LeafGaussian, jax.tree.leaves(q.mean), scales, leaf_bases(q.basis, q.mean, name))
    )


def leaves_matching(q: Distribution, params: Tree, name: str, remedy: str) -> list[LeafGaussian]:
    """The leaves of `q` in the order of those of `params`."""
    leaves = gaussian_leaves(q, name)
    align_shapes(q.mean, params, name, remedy)
    found = dict(zip(by_path(q.mean), leaves, strict=True))
    return [found[path] for path in by_path(params)]


def leaf_bases(bases: Bases, params: Tree, name: str) -> list[Basis | None]:
    """For each leaf of `params` its basis, or None."""
    names = [leaf_name(path) for path in by_path(params)]
    if stray := sorted(bases.keys() - names):
        raise ValueError(
            f"{name} has a basis for the leaf {stray[0][1:]!r}, which the parameters lack. "
            "Use a correlated posterior with the tree of parameters that it was fitted to."
        )
    return [bases.get(leaf) for leaf in names]
