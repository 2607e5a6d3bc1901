"""ĥ for a correlated posterior, marked so that it cannot be mistaken for the plain one."""

import dataclasses

import jax

from vogn_optax._util.trees import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RotatedCurvature:
    """The mean squared per-example gradients, some of them taken in a rotated basis.

    Attributes:
        squares: A tree shaped like the parameters.
        rotated: The sorted `leaf_name`s of the leaves whose squares are in their basis.
    """

    squares: Tree
    rotated: tuple[str, ...] = dataclasses.field(metadata={"static": True})
