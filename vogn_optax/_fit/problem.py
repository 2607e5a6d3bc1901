"""What both ways to fit are given: a network, its likelihood, their units and the devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from vogn_optax._data.examples import Examples
from vogn_optax._data.scaling import Scaling
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._jaxpr.closures import keyed, trace_key
from vogn_optax._jaxpr.walk import multiply_adds
from vogn_optax._models.network import Network
from vogn_optax._util.devices import shard_over
from vogn_optax._util.trees import Tree, check_real, take

_CHECKED_OUTPUTS = 2**18


class Problem(NamedTuple):
    """Its functions take examples that `scaling` has been applied to."""

    network: Network
    likelihood: Likelihood
    scaling: Scaling
    mesh: Mesh | None

    def losses(self, outputs: Tree, batch: Examples, gain: Any, level: Any) -> jax.Array:
        """Each example's negative log-likelihood, times its weight."""
        outputs = self.scaling.outputs(self.likelihood, outputs, gain, level)
        nll = self.likelihood.nll(outputs, batch.targets, batch.mask)
        return batch.weights * nll.reshape(batch.size, -1).sum(1)

    def over_members(self, fn: Callable[..., Tree], whole: Tree, own: Tree, together: bool) -> Tree:
        """`fn(whole, one)` for each member's slice of `own`, vectorised if `together`."""

        def local(whole: Tree, own: Tree) -> Tree:
            if together:
                return jax.vmap(lambda one: fn(whole, one))(own)
            return jax.lax.map(lambda one: fn(whole, one), own)

        if self.mesh is None:
            return local(whole, own)
        axes = tuple(self.mesh.axis_names)
        return shard_over(self.mesh, local, whole, own, axes, PartitionSpec(axes))


class Outline(NamedTuple):
    """The shapes of a network's parts, and what it takes to run.

    Attributes:
        size: The number of weights.
        cost: The operations on one example.
    """

    params: Tree
    state: Tree
    outputs: Tree
    size: int
    cost: int


def capacity(size: int) -> int:
    """The length to which `size` examples are padded, so that one program serves many sizes."""
    return max(1 << (size - 1).bit_length(), 16)


def outlined(network: Network, x: Tree) -> tuple[Network, Outline]:
    """The network, keyed by what it computes now, and its outline for the batch of one `x`."""
    key = jax.random.key(0)
    params, state = jax.eval_shape(lambda x: network.init(key, x), x)
    check_real(params)
    trace = jax.make_jaxpr(lambda *args: network.evaluate(*args), return_shape=True)
    jaxpr, outputs = trace(params, state, x)
    size = sum(leaf.size for leaf in jax.tree.leaves(params))

    def whole(key: jax.Array, x: Tree) -> Tree:
        return network.evaluate(*network.init(key, x), x)

    now = trace_key(whole, key, x)
    outline = Outline(params, state, outputs, size, 2 * max(multiply_adds(jaxpr), size))
    return Network._make(keyed(now, part) for part in network), outline


def check_targets(likelihood: Likelihood, outputs: Tree, examples: Examples) -> None:
    """Raises if the targets do not suit the likelihood and the outputs, or if none counts."""
    width = max(leaf.size for leaf in jax.tree.leaves(outputs))
    rows = min(capacity(examples.size), max(_CHECKED_OUTPUTS // width, 2))
    ones = jax.tree.map(
        lambda leaf: np.ones(
            (rows, *leaf.shape[1:]) if leaf.shape[:1] == (1,) else leaf.shape, "f"
        ),
        outputs,
    )
    labels, count = (examples.targets, examples.mask), 0
    for first in range(0, examples.size, rows):
        chunk = take(labels, np.arange(first, first + rows) % examples.size)
        count += np.sum(np.asarray(likelihood.counted(ones, *chunk)))
    if not count:
        raise ValueError("Every target is missing or one that the likelihood ignores.")
