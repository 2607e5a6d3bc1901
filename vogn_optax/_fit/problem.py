"""What both ways of fitting are given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, PartitionSpec

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._prediction.members import Network, Scaling
from vogn_optax._util.devices import shard_over
from vogn_optax._util.trees import Tree


class Problem(NamedTuple):
    """A network with its likelihood, the scaling of its data, and the devices to use."""

    network: Network
    likelihood: Likelihood
    scaling: Scaling
    mesh: Mesh | None

    def losses(self, outputs: Tree, targets: jax.Array, gain: Any, level: Any) -> jax.Array:
        """Each example's negative log-likelihood."""
        outputs = self.scaling.outputs(self.likelihood, outputs, gain, level)
        return self.likelihood.nll(outputs, targets).reshape(len(targets), -1).sum(1)

    def over_members(self, fn: Callable[..., Tree], whole: Tree, own: Tree, together: bool) -> Tree:
        """`fn(whole, own[i])` for each member i, stacked. Each device takes its share of them.

        On a device they run `together` under `vmap`, or else in turn, which keeps a `cond` a branch
        and a convolution a plain one.
        """

        def local(whole: Tree, own: Tree) -> Tree:
            if together:
                return jax.vmap(lambda one: fn(whole, one))(own)
            return jax.lax.map(lambda one: fn(whole, one), own)

        if self.mesh is None:
            return local(whole, own)
        axes = tuple(self.mesh.axis_names)
        return shard_over(self.mesh, local, whole, own, axes, PartitionSpec(axes))
