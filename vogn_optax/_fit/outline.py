"""What one example tells about a network, and whether the targets suit it."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._fit.chains import capacity
from vogn_optax._jaxpr.closures import CurrentJit
from vogn_optax._prediction.members import Network, Scaling
from vogn_optax._util.devices import over_arrays
from vogn_optax._util.trees import Tree, check_real

_CHECKED_OUTPUTS = 2**18


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Outline:
    """The shapes of a network's parts, its number of weights, and its operations on one example."""

    params: Tree
    state: Tree
    outputs: Tree
    size: int
    cost: float


def outlined(network: Network, scaling: Scaling, x: Tree) -> tuple[Network, Outline]:
    """The outline for a batch of one, and the network with that as a mark.

    The outline is a new object whenever something that the model reads from outside has changed.
    So a program that was compiled for the marked network is never out of date.
    """
    model, _ = _outline(network, scaling, x)
    return Network._make(Partial(_marked, model, part) for part in network), model


def _marked(mark: Outline, fn: Any, *args: Any) -> Any:
    return fn(*args)


@CurrentJit
def _outline(network: Network, scaling: Scaling, x: Tree) -> tuple[Outline, Tree]:
    x = scaling.inputs(x)
    params, state = network.init(jax.random.key(0), x)
    check_real(params)
    outputs = network.evaluate(params, state, x)
    run, arrays = over_arrays(lambda fn, *args: fn(*args), network.evaluate, params, state, x)
    params, state, arrays = jax.eval_shape(lambda: (params, state, arrays))
    lowered = jax.jit(run).lower(*arrays)
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    cost = max((lowered.cost_analysis() or {}).get("flops", 0), 2 * size)
    return Outline(params, state, lowered.out_info, size, cost), outputs


def check_targets(likelihood: Likelihood, outputs: Tree, targets: np.ndarray) -> None:
    """Lets the likelihood see all the targets outside `jit`, where it can say what is wrong."""
    width = max(leaf.size for leaf in jax.tree.leaves(outputs))
    rows = min(capacity(len(targets)), max(_CHECKED_OUTPUTS // width, 2))
    ones = jax.tree.map(
        lambda leaf: np.ones(
            (rows, *leaf.shape[1:]) if leaf.shape[:1] == (1,) else leaf.shape, "f"
        ),
        outputs,
    )
    chunks = (np.arange(first, first + rows) for first in range(0, len(targets), rows))
    if not sum(np.sum(likelihood.counted(ones, targets[chunk % len(targets)])) for chunk in chunks):
        raise ValueError("Every target is one that the likelihood ignores, so none is left to fit.")
