"""VOGN's optimizer state, and how to find it inside any optax state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from vogn_optax._util.fusion import prevent_fusion
from vogn_optax._util.trees import (
    Path,
    Tree,
    align_shapes,
    by_path,
    describe,
    is_below,
    masked_paths,
)


class VognState(NamedTuple):
    """The state of `scale_by_vogn`. Checkpoints store these fields by name."""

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


class LeafState(NamedTuple):
    """What a `VognState` holds for one leaf, all in the dtype of its curvature."""

    momentum: jax.Array
    curvature: jax.Array
    sampled: jax.Array
    effective_size: jax.Array
    tempering: jax.Array
    damping: jax.Array
    prior_mean: jax.Array
    prior_precision: jax.Array

    @property
    def decay(self) -> jax.Array:
        """δ̃ = τδ/(ρN), or 0 for a deterministic leaf."""
        scale = jnp.where(self.sampled, self.tempering / self.effective_size, 0)
        return scale * self.prior_precision

    @property
    def stddev(self) -> jax.Array:
        """σ, or 0 for a deterministic leaf."""
        precision = self.effective_size * (self.curvature + (self.decay + self.damping))
        return jnp.where(self.sampled, jax.lax.rsqrt(precision), 0)


def unwrap(field: Any) -> jax.Array:
    """The array in a field of the state, which `nnx.Optimizer` wraps in a variable."""
    (array,) = jax.tree.leaves(field)
    return array


def leaf_states(state: VognState) -> list[LeafState]:
    """The state split by leaf, in the order of the parameters' leaves."""
    curvatures = jax.tree.leaves(state.curvature)

    def per_leaf(field: Tree) -> list[jax.Array]:
        leaves = jax.tree.leaves(field)
        return leaves * len(curvatures) if len(leaves) == 1 else leaves

    momenta = jax.tree.leaves(state.momentum)
    means, precisions = per_leaf(state.task_mean), per_leaf(state.task_precision)
    size = unwrap(state.data_size) * unwrap(state.augmentation_factor)
    flags = unwrap(state.sampled)
    sampled = per_leaf(
        prevent_fusion(list(jnp.unstack(flags)), unwrap(state.count)) if flags.ndim else flags
    )
    result = []
    for index, curvature in enumerate(curvatures):
        dtype = curvature.dtype
        precision = precisions[index].astype(dtype)
        first_precision = unwrap(state.prior_precision).astype(dtype)
        result.append(
            LeafState(
                momentum=momenta[index],
                curvature=curvature,
                sampled=sampled[index],
                effective_size=size.astype(dtype),
                tempering=unwrap(state.tempering).astype(dtype),
                damping=unwrap(state.damping).astype(dtype),
                prior_mean=means[index].astype(dtype),
                prior_precision=jnp.where(precision > 0, precision, first_precision),
            )
        )
    return result


def find_states(opt_state: Tree) -> list[VognState]:
    """Every `VognState` in a chain, partition or wrapper; raises if there is none."""
    states = _search(opt_state)
    if not states:
        raise ValueError(
            "opt_state holds no VOGN state. Pass the state from vogn(...).init(params) first and "
            "params second. If it came from a checkpoint, restore it with a target such as "
            "tx.init(params): without one, Orbax returns plain dicts."
        )
    return states


def map_states(fn: Callable[[VognState], VognState], opt_state: Tree) -> Tree:
    """`opt_state` with `fn` applied to every `VognState` in it."""
    find_states(opt_state)
    return jax.tree.map(
        lambda node: fn(node) if isinstance(node, VognState) else node,
        opt_state,
        is_leaf=lambda node: isinstance(node, VognState),
    )


def match_leaves(opt_state: Tree, params: Tree) -> list[LeafState | None]:
    """For each leaf of `params` its state, or None where another optimizer has the leaf."""
    remedy = (
        "Pass the parameters that the optimizer was initialised with, whole. "
        "VOGN cannot run inside optax.flatten."
    )
    found: dict[Path, LeafState] = {}
    for state in find_states(opt_state):
        align_shapes(params, state.curvature, "params", remedy)
        for path, leaf in zip(by_path(state.curvature), leaf_states(state), strict=True):
            if path in found:
                raise ValueError(
                    f"Two VOGN states hold the leaf {describe(path)}. "
                    "Use optax.partition to give each leaf to one of them."
                )
            found[path] = leaf
    masked = [path for state in find_states(opt_state) for path in masked_paths(state.curvature)]
    for path in by_path(params):
        if path not in found and not is_below(path, masked):
            raise ValueError(f"The optimizer state lacks the leaf {describe(path)}. {remedy}")
    return [found.get(path) for path in by_path(params)]


def _search(tree: Tree) -> list[VognState]:
    states = []
    for node in jax.tree.leaves(
        tree, is_leaf=lambda node: isinstance(node, VognState | optax.MultiStepsState)
    ):
        if isinstance(node, VognState):
            states.append(node)
        elif isinstance(node, optax.MultiStepsState) and _search(node.inner_opt_state):
            raise ValueError(
                "VOGN cannot run inside optax.MultiSteps, which averages the gradient but passes "
                "on only the last curvature. Accumulate with "
                "grad_moments(loss_fn, microbatch_size=...) instead."
            )
    return states
