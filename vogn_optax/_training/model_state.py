"""What the linen and NNX adapters share: a batched, stateful model run one example at a time."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from vogn_optax._distributions.protocol import Distribution
from vogn_optax._moments.api import Moments, grad_moments
from vogn_optax._moments.examples import BATCH_AXIS
from vogn_optax._training.check_loss import check_loss
from vogn_optax._training.monte_carlo import on_mesh
from vogn_optax._util.devices import AxisName, axis_tuple, data_axes
from vogn_optax._util.trees import Tree, widen

MASKED_BATCH_NORM = (
    "BatchNorm with mask= cannot be run one example at a time: it would weight every example "
    "alike. Mark padded examples with weights= instead."
)


class Run(Protocol):
    """Runs the user's batched loss. It returns what that returns, and the model's new state."""

    def __call__(
        self, params: Tree, batch: Tree, state: Tree, fixed: Tree, key: jax.Array, axes: Any
    ) -> tuple[Any, Tree]:
        """`fixed` is state that never changes. BatchNorm averages over `axes`, if any."""


def as_batch(example: Tree) -> Tree:
    """A batch of one."""
    return jax.tree.map(lambda x: x[None], example)


def batch_norm_axes(module: Any, axes: tuple[Any, ...]) -> tuple[Any, ...]:
    """`axes`, and those that the BatchNorm `module` already averages over."""
    if module.axis_index_groups is not None:
        raise ValueError(
            "BatchNorm with axis_index_groups is not supported. Give the groups a mesh axis of "
            "their own, and name it in axis_name."
        )
    return tuple(dict.fromkeys((*axes, *axis_tuple(module.axis_name))))


def stateful_estimator(
    *,
    num_samples: int,
    has_aux: bool,
    microbatch_size: int | None,
    mesh: Mesh | AbstractMesh | None,
    sample_axis: AxisName,
    sync_batch_norm: bool,
) -> Callable[..., tuple[Moments, Any, Tree]]:
    """`fn(run, key, q, batch, state, fixed, weights)`: moments, loss or (loss, aux), new state."""
    axes = (BATCH_AXIS, *(data_axes(mesh, sample_axis) if sync_batch_norm else ()))

    def loss_fn(params: Tree, example: Tree, run: Run, state: Tree, fixed: Tree, key: Any) -> Any:
        result, new_state = run(params, as_batch(example), state, fixed, key, axes)
        loss, aux = result if has_aux else (result, None)
        # The change is averaged, not the value, so that what stays the same stays exact.
        return loss, (aux, jax.tree.map(lambda a, b: widen(a) - widen(b), new_state, state))

    moments_fn = grad_moments(loss_fn, has_aux=True, has_rng=True, microbatch_size=microbatch_size)
    estimator = on_mesh(moments_fn, num_samples, mesh, sample_axis)

    def estimate(
        run: Run, key: Any, q: Distribution, batch: Tree, state: Tree, fixed: Tree, weights: Any
    ) -> tuple[Moments, Any, Tree]:
        m = estimator(key, q, batch, run, state, fixed, weights=weights)
        aux, change = m.aux
        is_finite = jnp.isfinite(sum(map(jnp.sum, jax.tree.leaves(change)), start=m.loss))

        def move(old: jax.Array, step: jax.Array) -> jax.Array:
            step = jnp.where(is_finite, step, 0)
            if jnp.issubdtype(old.dtype, jnp.integer):
                return old + step.round().astype(old.dtype)
            return (widen(old) + step).astype(old.dtype)

        return m, (m.loss, aux) if has_aux else m.loss, jax.tree.map(move, state, change)

    return estimate


def check_run(run: Run, params: Tree, batch: Tree, state: Tree, fixed: Tree, has_aux: bool) -> None:
    """`check_loss` for a stateful model."""

    def loss(params: Tree, batch: Tree, seed: Any = 0, axes: tuple[Any, ...] = ()) -> Any:
        result, _ = run(params, batch, state, fixed, jax.random.key(seed), axes)
        return result[0] if has_aux else result

    seeded = jax.jit(loss)
    if abs(seeded(params, batch, 0) - seeded(params, batch, 1)) > 0:
        raise ValueError(
            "The loss is random, so its two forms cannot be compared. Turn dropout off for this "
            "check, and leave BatchNorm in training mode."
        )
    check_loss(lambda p, x: loss(p, as_batch(x), axes=(BATCH_AXIS,)), loss, params, batch)
