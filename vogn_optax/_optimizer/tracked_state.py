"""The stored state of `track_posterior`, and its translation to and from a `Run`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Basis, Rotation, leaf_name
from vogn_optax._distributions.precision import Precision
from vogn_optax._distributions.search import AxisSearch, Search
from vogn_optax._optimizer.leaves import FirstPrior, Leaf, Prior, Run, Settings, TaskPrior
from vogn_optax._util.trees import Tree, by_path, unboxed, unflatten_like

# Every array of a state costs each step a copy, though only an estimate changes it. So the four
# thin arrays of an axis lie end to end: V, the probes, the sketch and T.
Subspace = tuple[jax.Array, jax.Array]


class TrackedState(NamedTuple):
    """The wrapped optimizer's state, and the posterior beside it.

    Attributes:
        inner_state: The wrapped optimizer's state.
        steps: The updates so far.
        looks: Those of them that estimated the curvature.
        failed_looks: Those estimates that found values that were not finite.
        log_loss_factor: The log of the loss over a negative log-likelihood, as far as it is known.
        data_size: The number of examples.
        coldness: ρ.
        tempering: τ.
        damping: γ.
        curvature: s along each leaf's basis, in a tree like the parameters. Deterministic leaves
            are masked out of it.
        subspaces: This and the rest are dictionaries by `leaf_name`, of the leaves that need them.
            It has the basis and its search, as one array for the rows and one for the columns.
        priors: The wrapper's own priors.
        task_priors: The priors from `with_prior`.
    """

    inner_state: Tree
    steps: jax.Array
    looks: jax.Array
    failed_looks: jax.Array
    log_loss_factor: jax.Array
    data_size: jax.Array
    coldness: jax.Array
    tempering: jax.Array
    damping: jax.Array
    curvature: Tree
    subspaces: dict[str, Subspace]
    priors: dict[str, FirstPrior]
    task_priors: dict[str, TaskPrior]


def decode(state: TrackedState) -> Run:
    """The posterior's part of the state, split by leaf. Its steps are the estimates."""
    own = unboxed(state._replace(inner_state=None))
    zero, true = jnp.zeros_like(own.data_size), jnp.ones((), bool)
    leaves = {}
    for path, curvature in by_path(own.curvature).items():
        name = leaf_name(path)
        basis, search = _unpacked(own.subspaces[name]) if name in own.subspaces else (None, None)
        task = own.task_priors.get(name)
        leaves[path] = Leaf(curvature, None, basis, search, true, own.priors[name], task)
    settings = Settings(
        own.data_size, true, own.coldness, own.tempering, own.damping, zero, zero, zero
    )
    return Run(own.looks, own.failed_looks, settings, leaves)


def encode(run: Run, state: TrackedState) -> TrackedState:
    """`state` with the posterior of `run`."""
    named = {leaf_name(path): leaf for path, leaf in run.leaves.items()}
    return state._replace(
        looks=run.steps,
        failed_looks=run.skipped,
        data_size=run.settings.data_size,
        coldness=run.settings.coldness,
        curvature=unflatten_like(state.curvature, [leaf.curvature for leaf in named.values()]),
        subspaces={n: packed(x.basis, x.search) for n, x in named.items() if x.basis and x.search},
        priors={name: leaf.first for name, leaf in named.items()},
        task_priors={name: leaf.task for name, leaf in named.items() if leaf.task},
    )


def with_room_for_prior(state: TrackedState) -> TrackedState:
    """A template like the state that `with_prior` would give. Its leaves may be mere shapes."""
    arrays = {leaf_name(path): s for path, s in by_path(state.curvature).items()}
    bases = {name: jax.eval_shape(_unpacked, own)[0] for name, own in state.subspaces.items()}
    priors = {
        name: TaskPrior(Prior(s, Precision(s, bases.get(name)), s), jnp.ones((), bool))
        for name, s in arrays.items()
    }
    return state._replace(task_priors=priors)


def packed(basis: Basis, search: Search) -> Subspace:
    """The arrays that hold a basis and its search."""
    rows, columns = (
        jnp.concatenate([rotation.vectors, *axis, rotation.coupling], 1)
        for rotation, axis in zip(basis, search, strict=True)
    )
    return rows, columns


def _unpacked(subspace: Subspace) -> tuple[Basis, Search]:
    rotations, axes = [], []
    for array in subspace:
        length = (array.shape[1] - array.shape[2]) // 3
        vectors, probes, sketch, coupling = jnp.split(array, [length, 2 * length, 3 * length], 1)
        rotations.append(Rotation(vectors, coupling))
        axes.append(AxisSearch(probes, sketch))
    return Basis(*rotations), Search(*axes)
