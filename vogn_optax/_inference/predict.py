"""Predictions under sampled weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from vogn_optax._distributions.operations import sample
from vogn_optax._distributions.protocol import Distribution, gaussian_leaves
from vogn_optax._moments.inputs import batch_size
from vogn_optax._util.checks import check_count, typed_key
from vogn_optax._util.devices import AxisName, axis_tuple, data_axes, even_share, shard_over
from vogn_optax._util.trees import Tree


def predict(
    apply_fn: Callable[..., Tree],
    num_samples: int,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    sample_axis: AxisName = None,
) -> Callable[..., Tree]:
    """Runs a model under several draws of its weights, one draw in memory at a time.

    Args:
        apply_fn: `apply_fn(params, *inputs)`, the ordinary batched model.
        num_samples: The number of draws in all. 0 gives one prediction, at the mean.
        mesh: Spreads the work over these devices. The draws are the same as without it.
        sample_axis: The axes of `mesh` that split the samples. Its other axes split the first
            axis of every input and output.

    Returns:
        `fn(key, q, *inputs)`, which gives the model's output tree with a leading sample axis.

    Examples:
        >>> q = vo.Gaussian(jnp.zeros((4, 3)), jnp.ones((4, 3)))
        >>> vo.predict(lambda w, x: x @ w, 10)(jax.random.key(0), q, jnp.ones((5, 4))).shape
        (10, 5, 3)
    """
    check_count("num_samples", num_samples, 0)
    count = max(num_samples, 1)
    sample_axes, input_axes = axis_tuple(sample_axis), data_axes(mesh, sample_axis)

    def run(key: jax.Array, q: Distribution, inputs: Tree, indices: jax.Array) -> Tree:
        def one(index: jax.Array) -> Tree:
            params = sample(jax.random.fold_in(key, index), q) if num_samples else q.mean
            return apply_fn(params, *inputs)

        return lax.map(one, indices)

    def predictions(key: Any, q: Distribution, *inputs: Any) -> Tree:
        gaussian_leaves(q)
        key = typed_key(key)
        if mesh is None:
            return run(key, q, inputs, jnp.arange(count))
        share = even_share("num_samples", count, mesh, sample_axes)
        if input_axes:
            even_share("The number of inputs", batch_size(inputs), mesh, input_axes)
            inputs = jax.tree.map(jnp.asarray, inputs)

        def local(whole: Tree, split: Tree) -> Tree:
            first = lax.axis_index(sample_axes) * share if sample_axes else 0
            key, q, unsplit = whole
            return run(key, q, split or unsplit, first + jnp.arange(share, dtype=jnp.int32))

        unsplit, split = ((), inputs) if input_axes else (inputs, ())
        spec = PartitionSpec(sample_axes or None, *([input_axes] if input_axes else []))
        return shard_over(mesh, local, (key, q, unsplit), split, input_axes, spec)

    return predictions
