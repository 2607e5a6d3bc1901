"""A diagonal Gaussian over a tree of weights."""

from typing import NamedTuple

from vogn_optax._distributions.basis import Bases
from vogn_optax._util.trees import Tree


class Gaussian(NamedTuple):
    """Independent normal weights.

    Attributes:
        mean: A tree shaped like the parameters.
        stddev: A tree of the same shapes; 0 marks a weight that is not sampled.

    Examples:
        >>> q = vo.Gaussian(mean={"w": jnp.zeros(3)}, stddev={"w": jnp.ones(3)})
        >>> q.stddev["w"].shape
        (3,)
    """

    mean: Tree
    stddev: Tree

    @property
    def scale(self) -> Tree:
        """The same as `stddev`, since the weights are independent."""
        return self.stddev

    @property
    def basis(self) -> Bases:
        """Empty, since no leaf is rotated."""
        return {}


class CalibratedGaussian(Gaussian):
    """A `Gaussian` whose width was fitted for prediction, and no longer measures evidence."""

    __slots__ = ()


class ColdGaussian(Gaussian):
    """A `Gaussian` under a prior that `track_posterior` chose, which no other run shares."""

    __slots__ = ()
