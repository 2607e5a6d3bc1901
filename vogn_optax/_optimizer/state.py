"""The stored state of `vogn` and `auto_vogn`, and its translation to and from a `Run`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Basis, leaf_name
from vogn_optax._distributions.precision import Precision
from vogn_optax._distributions.search import Search
from vogn_optax._optimizer.leaves import FirstPrior, Leaf, Prior, Run, Settings, TaskPrior
from vogn_optax._optimizer.record import VognState
from vogn_optax._util.fusion import unstack_opaquely
from vogn_optax._util.trees import (
    Path,
    Tree,
    align_shapes,
    by_path,
    describe,
    unboxed,
    unflatten_like,
)


class ExtendedState(NamedTuple):
    """The diagonal record and its additions. In the record, s is then along each leaf's basis.

    Attributes:
        diagonal: The record.
        additions: An `Additions`.
    """

    diagonal: VognState
    additions: Any


class Additions(NamedTuple):
    """Dictionaries by `leaf_name`. Each holds only the leaves that need it.

    Attributes:
        bases: The posterior's bases.
        searches: The search for each of them.
        centres: The means of the first prior.
        precisions: The first prior's precision, one number for each leaf.
        anchors: For each precision that is being learnt, the first guess at ρ = 1.
        task_priors: The precision that `with_prior` gave a rotated leaf, in the prior's own basis.
            The record holds its diagonal in the posterior's.
    """

    bases: dict[str, Basis]
    searches: dict[str, Search]
    centres: dict[str, jax.Array]
    precisions: dict[str, jax.Array]
    anchors: dict[str, jax.Array]
    task_priors: dict[str, Precision]


State = VognState | ExtendedState


def record_of(state: State) -> VognState:
    """The diagonal record, whose `curvature` is shaped and sharded like the parameters."""
    return state.diagonal if isinstance(state, ExtendedState) else state


def decode(state: State) -> Run:
    """The state split by leaf, free of Flax's boxes."""
    record = unboxed(record_of(state))
    additions: Any = [{}] * len(Additions._fields)
    if isinstance(state, ExtendedState):
        additions = unboxed(state.additions)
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
    has_task = _shapes(record.task_precision) == _shapes(record.curvature)
    fields = flags, *map(per_leaf, ("momentum", "task_mean", "task_precision"))
    leaves = {}
    for (path, curvature), sampled, momentum, mean, along in zip(
        curvatures.items(), *fields, strict=True
    ):
        basis, search, *first, whole = (part.get(leaf_name(path)) for part in additions)
        prior = _task_prior(path, mean, along, whole, basis) if has_task else None
        leaves[path] = Leaf(curvature, momentum, basis, search, sampled, FirstPrior(*first), prior)
    settings = Settings(
        data_size=record.data_size,
        is_task_size=record.task_size != 0,
        coldness=record.augmentation_factor,
        tempering=record.tempering,
        damping=record.damping,
        prior_precision=record.prior_precision,
        guess=record.guess,
        guess_share=record.guess_weight,
    )
    return Run(record.count, record.skipped, settings, leaves)


def with_findings(run: Run, names: tuple[str, ...]) -> Run:
    """The decoded run of an `auto_vogn` that keeps the `Settings` of these names.

    The record's tree can never change. So it holds each of them in a field that is unused then.
    """
    settings = run.settings
    if "prior_share" in names:
        settings = settings._replace(prior_share=jnp.minimum(settings.prior_precision, 1))
    if "loss_ratio" in names:
        settings = settings._replace(loss_ratio=settings.guess)
    return run._replace(settings=settings)


def encode(run: Run, tree: Tree, sampled: jax.Array) -> State:
    """The state that holds `run`, in the containers of `tree`. `sampled` is the record's field."""
    settings, leaves = run.settings, run.leaves.values()
    share, ratio = settings.prior_share, settings.loss_ratio
    priors = [leaf.task.prior for leaf in leaves if leaf.task]

    def task_field(values: list[jax.Array]) -> Tree:
        return unflatten_like(tree, values) if values else jnp.zeros_like(settings.data_size)

    record = VognState(
        count=run.steps,
        skipped=run.skipped,
        momentum=unflatten_like(tree, [leaf.momentum for leaf in leaves]),
        curvature=unflatten_like(tree, [leaf.curvature for leaf in leaves]),
        sampled=sampled,
        data_size=settings.data_size,
        augmentation_factor=settings.coldness,
        tempering=settings.tempering,
        damping=settings.damping,
        prior_precision=settings.prior_precision if share is None else share,
        task_size=jnp.where(settings.is_task_size, settings.data_size, 0),
        task_mean=task_field([prior.mean for prior in priors]),
        task_precision=task_field([prior.along_basis for prior in priors]),
        guess=settings.guess if ratio is None else ratio,
        guess_weight=settings.guess_share,
    )
    additions: list[dict[str, Any]] = [{} for _ in Additions._fields]
    for path, leaf in run.leaves.items():
        whole = leaf.task.prior.precision if leaf.task and leaf.basis else None
        for part, value in zip(
            additions, (leaf.basis, leaf.search, *leaf.first, whole), strict=True
        ):
            if value is not None:
                part[leaf_name(path)] = value
    return ExtendedState(record, Additions(*additions)) if any(additions) else record


def with_room_for_prior(state: State) -> State:
    """A template like the state that `with_prior` would give. Its leaves may be mere shapes."""
    record = record_of(state)
    record = record._replace(task_mean=record.curvature, task_precision=record.curvature)
    if not isinstance(state, ExtendedState):
        return record
    arrays = {leaf_name(path): s for path, s in by_path(record.curvature).items()}
    priors = {name: Precision(arrays[name], b) for name, b in state.additions.bases.items()}
    return ExtendedState(record, state.additions._replace(task_priors=priors))


def _shapes(tree: Tree) -> dict[Path, tuple[int, ...]]:
    return {path: jnp.shape(leaf) for path, leaf in by_path(tree).items()}


def _task_prior(
    path: Path,
    mean: jax.Array,
    along_basis: jax.Array,
    whole: Precision | None,
    basis: Basis | None,
) -> TaskPrior:
    if basis is not None and whole is None:
        raise ValueError(
            f"The state has lost part of the prior of the leaf {describe(path)}: it was "
            "restored into a state with no room for one. Restore it into "
            "with_prior(tx.init(params), None), or use vogn_optax.checkpoint."
        )
    # A prior that was not valid has left a NaN in the mean.
    is_set = (along_basis > 0) | jnp.isnan(mean)
    return TaskPrior(Prior(mean, whole or Precision(along_basis, None), along_basis), is_set)
