"""Finds VOGN's states inside any optax state."""

import warnings
from collections.abc import Callable, Iterator

import jax
import optax

from vogn_optax._optimizer.priors import with_room_for_prior
from vogn_optax._optimizer.state import State, is_state, parameter_tree, read
from vogn_optax._optimizer.views import LeafState
from vogn_optax._util.trees import (
    Path,
    Tree,
    align_shapes,
    by_path,
    describe,
    is_below,
    masked_paths,
)


def find_states(opt_state: Tree) -> list[State]:
    """Every VOGN state in a chain, partition or wrapper; raises if there is none."""
    states = _search(opt_state)
    if not states:
        raise ValueError(
            "opt_state holds no VOGN state. Pass the state from vogn(...).init(params) first and "
            "params second. If it came from a checkpoint, restore it with a target such as "
            "tx.init(params): without one, Orbax returns plain dicts."
        )
    return states


def map_states(fn: Callable[[State], State], tree: Tree) -> Tree:
    """`tree` with `fn` applied to every VOGN state in it."""
    return jax.tree.map(lambda node: fn(node) if is_state(node) else node, tree, is_leaf=is_state)


def prior_templates(tree: Tree) -> Iterator[Tree]:
    """The structures that `tree` may have had when it was stored: its own, or one with priors."""
    yield tree
    yield map_states(with_room_for_prior, tree)


def match_leaves(opt_state: Tree, params: Tree) -> list[LeafState | None]:
    """For each leaf of `params` its state, or None where another optimizer has the leaf."""
    remedy = (
        "Pass the parameters that the optimizer was initialised with, whole. "
        "VOGN cannot run inside optax.flatten."
    )
    found: dict[Path, LeafState] = {}
    masked: list[Path] = []
    for state in find_states(opt_state):
        align_shapes(params, parameter_tree(state), "params", remedy)
        masked += masked_paths(parameter_tree(state))
        for path, leaf in read(state).leaves.items():
            if path in found:
                raise ValueError(
                    f"Two VOGN states hold the leaf {describe(path)}. "
                    "Use optax.partition to give each leaf to one of them."
                )
            found[path] = leaf
    for path in by_path(params):
        if path not in found and not is_below(path, masked):
            raise ValueError(f"The optimizer state lacks the leaf {describe(path)}. {remedy}")
    return [found.get(path) for path in by_path(params)]


def warn_of_freeze(opt_state: Tree) -> None:
    """Warns if VOGN may be chained with `optax.freeze`, whose mask the state does not show."""
    if _may_freeze(opt_state):
        warnings.warn(
            "VOGN is chained with optax.freeze, or with another masked transformation that has no "
            "state. Frozen weights would still be sampled, and with freeze first the prior would "
            "pull them to 0. Freeze with optax.selective_transform(tx, freeze_mask=mask) instead. "
            "If nothing is frozen, ignore this warning.",
            stacklevel=3,
        )


def _may_freeze(opt_state: Tree) -> bool:
    kinds = optax.MaskedState | optax.PartitionState
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, kinds) or is_state(node))
    masked = [node.inner_state for node in nodes if isinstance(node, optax.MaskedState)]
    parts = [
        part.inner_state
        for node in nodes
        if isinstance(node, optax.PartitionState)
        for part in node.inner_states.values()
    ]
    # Beside a masked VOGN, a second mask is the usual way to freeze the other leaves.
    has_whole_state = any(map(is_state, nodes)) or bool(_search(parts))
    is_beside = has_whole_state and any(isinstance(inner, optax.EmptyState) for inner in masked)
    return is_beside or any(map(_may_freeze, masked + parts))


def _search(tree: Tree) -> list[State]:
    states = []
    for node in jax.tree.leaves(
        tree, lambda x: is_state(x) or isinstance(x, optax.MultiStepsState)
    ):
        if is_state(node):
            states.append(node)
        elif isinstance(node, optax.MultiStepsState) and _search(node.inner_opt_state):
            raise ValueError(
                "VOGN cannot run inside optax.MultiSteps, which averages the gradient but passes "
                "on only the last curvature. Use vogn_optax.accumulate(tx, num_pieces) in its "
                "place, or pass whole batches and microbatch_size= to the step."
            )
    return states
