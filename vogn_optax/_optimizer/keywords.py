"""What `update` takes beside its gradient, and how optax passes that on.

| keyword | read by | meaning |
|---|---|---|
| `curvature` | all | ĥ |
| `measure` | `auto_vogn`, `track_posterior` | made from `batch_loss=` and `batch=`, or by a step |
| `unclipped` | `vogn`, `auto_vogn` | ĝ before other transformations in a chain have changed it |
| `pass_through` | all | return the gradient as it is, to show what the rest of a chain does |
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from vogn_optax._optimizer.loss_factor import LossProbe
from vogn_optax._util.trees import Tree


class CurvatureEstimate(NamedTuple):
    """Weighted means over a batch. g is an example's gradient, or a root of its Gauss-Newton term.

    Attributes:
        squares: The mean of g², along the bases. A tree like the parameters.
        samples: That tree with a first axis of arrays G, for which Σ G Gᵀ estimates the mean g gᵀ.
        probe: The scale of the loss that g belongs to.
        is_linear: Whether the model is known to be a generalised linear one.
    """

    squares: Tree
    samples: Tree
    probe: LossProbe
    is_linear: Any


class Measure(NamedTuple):
    """Measurements of the loss on this step's batch. They are costly, so are taken on demand."""

    curvature: Callable[[], CurvatureEstimate]
    loss_scale: Callable[[], LossProbe]


def with_keywords(tx: Any) -> optax.GradientTransformationExtraArgs:
    """`optax.with_extra_args_support`, which does not know that `MultiSteps` takes keywords."""
    if isinstance(tx, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)
