"""The stored record of the diagonal optimizer. No other module knows its fields.

Users store it by field name and by leaf order, in places where no migration can run, so it keeps
its fields, their order and their shapes for good.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from vogn_optax._distributions.precision import Precision
from vogn_optax._optimizer.views import Guess, LeafState, Prior, Settings, StateView
from vogn_optax._util.devices import placed_like
from vogn_optax._util.fusion import unstack_opaquely
from vogn_optax._util.trees import (
    Path,
    Tree,
    align_shapes,
    by_path,
    unboxed,
    unflatten_like,
    wide_dtype,
    wide_zeros,
)


class VognState(NamedTuple):
    """The state of `scale_by_vogn`."""

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    momentum: Tree
    curvature: Tree
    # False where the `deterministic` mask is set: a flag for each leaf, or one for all.
    sampled: jax.Array
    # The settings of the coming step, so that `posterior` needs none. data_size excludes ρ.
    data_size: jax.Array
    augmentation_factor: jax.Array
    tempering: jax.Array
    damping: jax.Array
    prior_precision: jax.Array
    # Scalar zeros until `with_prior` sets them: N for this task, and a prior as two trees.
    # Wherever task_size or task_precision is 0, the optimizer's own argument holds.
    task_size: jax.Array
    task_mean: Tree
    task_precision: Tree
    # s = guess_weight * guess + evidence, where guess is a scalar initial_curvature.
    guess: jax.Array
    guess_weight: jax.Array


class Arguments(NamedTuple):
    """The optimizer's arguments that the record keeps, at one step."""

    data_size: chex.Numeric
    augmentation_factor: chex.Numeric
    tempering: chex.Numeric
    damping: chex.Numeric
    prior_precision: chex.Numeric


# The mean and the precision that a leaf's prior has where no task has set one.
FirstPrior = Callable[[Path, jax.Array], tuple[jax.Array | None, jax.Array]]


def create(
    curvature: Tree, sampled: jax.Array, guess: chex.Numeric | None, arguments: Arguments
) -> VognState:
    """The record before any step. `guess` is the initial curvature, if that is one number."""
    dtype = wide_dtype(*jax.tree.leaves(curvature))
    return VognState(
        count=jnp.zeros((), jnp.int32),
        skipped=jnp.zeros((), jnp.int32),
        momentum=jax.tree.map(wide_zeros, curvature),
        curvature=curvature,
        sampled=sampled,
        task_size=jnp.zeros((), dtype),
        task_mean=jnp.zeros((), dtype),
        task_precision=jnp.zeros((), dtype),
        guess=jnp.array(0 if guess is None else guess, dtype),
        guess_weight=jnp.array(guess is not None, dtype),
        **{name: jnp.array(value, dtype) for name, value in arguments._asdict().items()},
    )


def parameter_tree(record: VognState) -> Tree:
    """A tree shaped and sharded like the parameters that the record is for."""
    return record.curvature


def step_count(record: VognState) -> jax.Array:
    """How many steps have been taken."""
    return unboxed(record.count)


def augmentation_factor(record: VognState) -> jax.Array:
    """The ρ of the coming step."""
    return unboxed(record.augmentation_factor)


def with_augmentation_factor(record: VognState, factor: jax.Array) -> VognState:
    """The record with another ρ for its coming step."""
    return record._replace(augmentation_factor=factor)


def read(record: VognState, first_prior: FirstPrior) -> StateView:
    """The record split by leaf. `first_prior` is given each leaf's path and the optimizer's δ."""
    record = unboxed(record)
    curvatures = by_path(record.curvature)

    def per_leaf(field: str) -> list[Any]:
        # Matched by path, since a restored field may have other containers, and so another order.
        remedy = "Restore the state into one made for the same parameters."
        return align_shapes(
            getattr(record, field), record.curvature, f"The state's {field}", remedy, prefix=True
        )

    flags = (
        unstack_opaquely(record.sampled, record.count)
        if record.sampled.ndim
        else [record.sampled] * len(curvatures)
    )
    size = record.data_size * record.augmentation_factor
    shared = (
        Guess(record.guess, record.guess_weight),
        Settings(size, record.tempering, record.damping),
    )
    fields = flags, *map(per_leaf, ("momentum", "task_mean", "task_precision"))
    leaves = {}
    for (path, curvature), sampled, momentum, mean, precision in zip(
        curvatures.items(), *fields, strict=True
    ):
        first_mean, first_precision = first_prior(path, record.prior_precision)
        if first_mean is not None:
            mean = jnp.where((precision > 0) | jnp.isnan(mean), mean, first_mean)
        precision = jnp.where(precision > 0, precision, first_precision)
        prior = Prior(mean, Precision(precision, None), precision)
        prior, guess, settings = optax.tree.cast((prior, *shared), curvature.dtype)
        leaves[path] = LeafState(momentum, curvature, None, sampled, prior, guess, settings)
    return StateView(record.count, record.skipped, leaves)


def with_arguments(record: VognState, arguments: Arguments) -> VognState:
    """The record with these settings for its coming step. A task's own size stays in force."""
    dtype = record.task_size.dtype
    fields = {name: jnp.array(value, dtype) for name, value in arguments._asdict().items()}
    fields["data_size"] = jnp.where(record.task_size > 0, record.task_size, fields["data_size"])
    return record._replace(**fields)


def after_step(
    record: VognState,
    momenta: list[jax.Array],
    curvatures: list[jax.Array],
    curvature_rate: chex.Numeric,
    was_taken: jax.Array,
) -> VognState:
    """The record one step later."""
    kept = 1 - record.tempering * jnp.asarray(curvature_rate, record.tempering.dtype)
    return record._replace(
        count=optax.safe_increment(record.count),
        skipped=jnp.where(was_taken, record.skipped, optax.safe_increment(record.skipped)),
        momentum=unflatten_like(record.curvature, momenta),
        curvature=unflatten_like(record.curvature, curvatures),
        guess_weight=record.guess_weight * jnp.where(was_taken, kept, 1),
    )


def with_task_prior(record: VognState, means: list[Any], precisions: list[Any]) -> VognState:
    """The record with a prior for each weight. A precision of 0 selects the first prior."""
    return record._replace(
        task_mean=unflatten_like(record.curvature, means),
        task_precision=unflatten_like(record.curvature, precisions),
    )


def with_task_precisions(record: VognState, precisions: dict[Path, jax.Array]) -> VognState:
    """The record with the task's precision replaced at these leaves."""
    leaves = by_path(record.task_precision) | precisions
    return record._replace(task_precision=unflatten_like(record.task_precision, leaves.values()))


def task_precisions(record: VognState) -> dict[Path, jax.Array]:
    """The task's precision at each leaf, as `with_task_prior` was given it."""
    return by_path(record.task_precision)


def with_task_size(record: VognState, data_size: chex.Numeric) -> VognState:
    """The record for a task of `data_size` examples. A traced size that is invalid gives NaN."""

    def stored(field: Any) -> Any:
        size = placed_like(data_size, unboxed(field))
        return unflatten_like(field, [jnp.where(size > 0, size, jnp.nan)])

    return record._replace(task_size=stored(record.task_size), data_size=stored(record.data_size))


def boxed_like_record(record: VognState, tree: Tree) -> Tree:
    """`tree` with each array boxed as the record's own are, which `nnx.Optimizer` requires."""
    return jax.tree.map(lambda array: unflatten_like(record.count, [array]), tree)
