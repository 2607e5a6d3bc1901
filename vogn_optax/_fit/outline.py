"""What one example tells about a network, and whether the targets suit it."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._fit.chains import capacity
from vogn_optax._jaxpr.closures import TraceKey, trace_key
from vogn_optax._jaxpr.walk import inner_jaxprs, open_jaxpr
from vogn_optax._prediction.members import Network, Scaling
from vogn_optax._util.trees import Tree, check_real

_CHECKED_OUTPUTS = 2**18


@dataclasses.dataclass(frozen=True)
class Outline:
    """The shapes of a network's parts, its number of weights, and its operations on one example."""

    params: Tree
    state: Tree
    outputs: Tree
    size: int
    cost: float


def outlined(network: Network, scaling: Scaling, x: Tree) -> tuple[Network, Outline]:
    """The outline for a batch of one, and the network keyed by what it computes now."""
    key, x = jax.random.key(0), jax.eval_shape(lambda x: scaling.inputs(x), x)
    x = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), x)
    params, state = jax.eval_shape(lambda: network.init(key, x))
    check_real(params)
    jaxpr, outputs = jax.make_jaxpr(lambda *args: network.evaluate(*args), return_shape=True)(
        params, state, x
    )
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    mark = trace_key(lambda key: network.evaluate(*network.init(key, x), x), key)
    marked = Network._make(Partial(_marked, mark, part) for part in network)
    return marked, Outline(params, state, outputs, size, 2 * max(_multiply_adds(jaxpr), size))


def _marked(mark: TraceKey, fn: Any, *args: Any) -> Any:
    return fn(*args)


def _multiply_adds(jaxpr: Any) -> int:
    """The arithmetic of the products and convolutions, which is the same on every platform."""
    total = 0
    for eqn in open_jaxpr(jaxpr).eqns:
        if eqn.primitive.name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            shape = eqn.invars[0].aval.shape
            total += eqn.outvars[0].aval.size * math.prod(shape[axis] for axis in summed)
        elif eqn.primitive.name == "conv_general_dilated":
            kernel, features = eqn.invars[1].aval, eqn.params["dimension_numbers"].rhs_spec[0]
            total += eqn.outvars[0].aval.size * kernel.size // kernel.shape[features]
        total += eqn.params.get("length", 1) * sum(map(_multiply_adds, inner_jaxprs(eqn)))
    return total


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
