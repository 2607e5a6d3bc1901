"""Spreads a Monte Carlo estimate over a mesh."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from vogn_optax._distributions.protocol import Distribution
from vogn_optax._moments.api import Moments
from vogn_optax._moments.inputs import batch_size
from vogn_optax._training.monte_carlo import monte_carlo
from vogn_optax._util.checks import typed_key
from vogn_optax._util.devices import AxisName, data_axes, even_share, shard_over
from vogn_optax._util.trees import Tree


def on_mesh(
    moments_fn: Callable[..., Moments],
    num_samples: int,
    mesh: Mesh | AbstractMesh | None,
    sample_axis: AxisName,
) -> Callable[..., Moments]:
    """`monte_carlo` over a whole mesh. Every axis but `sample_axis` splits the batch."""
    axes = data_axes(mesh, sample_axis)
    if mesh is None:
        return monte_carlo(moments_fn, num_samples)
    estimate = monte_carlo(moments_fn, num_samples, axis_name=tuple(mesh.axis_names))

    def sharded(key: Any, q: Distribution, batch: Tree, *args: Any, weights: Any = None) -> Moments:
        even_share("The batch size", batch_size(batch), mesh, axes)

        def local(whole: Tree, split: Tree) -> Moments:
            key, q, args = whole
            return estimate(key, q, split[0], *args, weights=split[1])

        split = jax.tree.map(jnp.asarray, (batch, weights))
        return shard_over(mesh, local, (typed_key(key), q, args), split, axes, PartitionSpec())

    return sharded
