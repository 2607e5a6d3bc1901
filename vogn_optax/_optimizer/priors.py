"""Puts a task's prior into a state."""

import chex
import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Basis, leaf_name, move_diagonal
from vogn_optax._distributions.precision import Precision
from vogn_optax._distributions.protocol import LeafGaussian
from vogn_optax._optimizer import record
from vogn_optax._optimizer.state import State, join, read, split
from vogn_optax._optimizer.views import LeafState
from vogn_optax._util.checks import is_known_false
from vogn_optax._util.devices import compiler_sharded, placed_like
from vogn_optax._util.trees import Path, by_path, describe


def with_task_prior(
    state: State, priors: list[LeafGaussian | None], data_size: chex.Numeric | None
) -> State:
    """The state with these priors for its leaves. None keeps a leaf's first prior."""
    diagonal, additions = split(state)
    means, diagonals, task_priors = [], [], {}
    for (path, leaf), prior in zip(read(state).leaves.items(), priors, strict=True):
        mean, precision = _checked_prior(path, leaf, prior)
        precision, along_basis = _fit_to_rank(precision, leaf.basis)
        means.append(placed_like(mean, leaf.curvature))
        diagonals.append(placed_like(along_basis, leaf.curvature))
        if leaf.basis is not None:
            like_state = Precision(leaf.curvature, leaf.basis)
            task_priors[leaf_name(path)] = jax.tree.map(placed_like, precision, like_state)
    diagonal = record.with_task_prior(diagonal, means, diagonals)
    if data_size is not None:
        diagonal = record.with_task_size(diagonal, data_size)
    return join(diagonal, additions._replace(task_priors=task_priors))


def with_room_for_prior(state: State) -> State:
    """A template with the structure, shapes and shardings that `with_task_prior` would give."""
    diagonal, additions = split(state)
    arrays = by_path(record.parameter_tree(diagonal))
    task_priors = {
        leaf_name(path): Precision(array, additions.bases[leaf_name(path)])
        for path, array in arrays.items()
        if leaf_name(path) in additions.bases
    }
    diagonal = record.with_task_prior(diagonal, list(arrays.values()), list(arrays.values()))
    return join(diagonal, additions._replace(task_priors=task_priors))


def _checked_prior(
    path: Path, leaf: LeafState, prior: LeafGaussian | None
) -> tuple[jax.Array, Precision]:
    """The mean and precision as the record holds them: a precision of 0 selects the first prior."""
    if prior is None:
        return placed_like(0, leaf.curvature), Precision(placed_like(0, leaf.curvature), None)
    mean, precision, is_valid = _to_precision(
        placed_like(prior.mean, leaf.curvature),
        placed_like(prior.scale, leaf.curvature),
        leaf.sampled,
    )
    if is_known_false(is_valid):
        raise ValueError(
            "prior needs a finite mean and a positive, finite stddev for the leaf "
            f"{describe(path)}, which VOGN samples. If the leaf was frozen or deterministic "
            "before, give it a stddev, or None for the first prior."
        )
    return mean, Precision(precision, prior.basis)


@jax.jit
def _to_precision(
    mean: jax.Array, scale: jax.Array, sampled: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    precision = scale**-2
    valid = jnp.isfinite(mean) & (scale > 0) & (precision > 0) & jnp.isfinite(precision)
    # The NaN goes in the mean, because the record would read a NaN precision as "no prior set".
    mean = jnp.where(sampled, jnp.where(valid, mean, jnp.nan), 0)
    return mean, jnp.where(sampled & valid, precision, 0), jnp.all(valid | ~sampled)


@jax.jit
def _fit_to_rank(precision: Precision, basis: Basis | None) -> tuple[Precision, jax.Array]:
    """`precision` with as many directions as `basis` has, and its diagonal in `basis`."""
    move = compiler_sharded(move_diagonal, precision.diagonal)
    diagonal, own = precision
    along_basis = move(diagonal, own, basis)
    if basis is None:
        return Precision(along_basis, None), along_basis
    if own is None:
        return Precision(diagonal, jax.tree.map(jnp.zeros_like, basis)), along_basis
    resized = Basis(own.rows.resized(basis.rows.rank), own.columns.resized(basis.columns.rank))
    if any(new.rank < old.rank for new, old in zip(resized, own, strict=True)):
        diagonal = move(diagonal, own, resized)
        along_basis = move(diagonal, resized, basis)
    return Precision(diagonal, resized), along_basis
