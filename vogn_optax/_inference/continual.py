"""Bayes' rule across data sets: one task after another, or several at once."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp

from vogn_optax._distributions.diagonal import Gaussian
from vogn_optax._distributions.protocol import gaussian_leaves
from vogn_optax._optimizer.record import (
    LeafState,
    VognState,
    find_states,
    leaf_states,
    map_states,
    match_leaves,
    unwrap,
)
from vogn_optax._util.checks import check_number
from vogn_optax._util.trees import (
    Path,
    Tree,
    align_shapes,
    by_path,
    describe,
    is_traced,
    unflatten_like,
    wide_dtype,
    wide_zeros,
)


def with_prior(
    opt_state: Tree, prior: Gaussian | None, *, data_size: chex.Numeric | None = None
) -> Tree:
    """The optimizer state with a Gaussian prior for each weight, in place of N(0, 1/δ).

    To start a task, pass a fresh `tx.init(params)`: this function leaves the momentum, the
    curvature and the schedules' counts as they are. Every state that it returns has the same
    structure, so a compiled step serves all of them.

    Args:
        opt_state: Any optax state with VOGN in it.
        prior: Two trees like the parameters, such as `next_prior` gives. One number may stand for
            a leaf or a subtree. None in place of a leaf, a subtree or the whole prior keeps
            N(0, 1/δ) there, as a new head needs. Leaves that VOGN does not sample get no prior.
        data_size: The number of examples in this task, if not the optimizer's own `data_size`.

    Returns:
        A state that shares no memory with `prior`.

    Raises:
        ValueError: If the prior does not fit the parameters, or a sampled leaf's mean is not finite
            or its stddev not positive and finite. Under `jit` values cannot be checked, and a bad
            one turns its weight to NaN at the next step.

    Examples:
        >>> params = {"body": jnp.ones(2), "head": jnp.ones(1)}
        >>> tx = vo.vogn(1e-3, data_size=100, prior_precision=4)
        >>> pretrained = vo.Gaussian({"body": params["body"], "head": None}, stddev=0.25)
        >>> p = vo.prior(vo.with_prior(tx.init(params), pretrained), params)
        >>> print(p.mean["body"], p.stddev["body"].round(3), p.mean["head"], p.stddev["head"])
        [1. 1.] [0.25 0.25] [0.] [0.5]
    """
    if data_size is not None:
        check_number("data_size", data_size, positive=True)

    def replace(state: VognState) -> VognState:
        given = _prior_leaves(Gaussian(None, None) if prior is None else prior, state.curvature)
        means, precisions = [], []
        for path, leaf, pair in zip(
            by_path(state.curvature), leaf_states(state), given, strict=True
        ):
            mean, precision = _stored_prior(path, leaf, pair)
            means.append(mean)
            precisions.append(precision)
        state = state._replace(
            task_mean=unflatten_like(state.curvature, means),
            task_precision=unflatten_like(state.curvature, precisions),
        )
        if data_size is None:
            return state
        return state._replace(
            task_size=unflatten_like(state.task_size, [_size_like(data_size, state.task_size)]),
            data_size=unflatten_like(state.data_size, [_size_like(data_size, state.data_size)]),
        )

    return map_states(replace, opt_state)


def next_prior(opt_state: Tree, params: Tree, *, evidence_weight: chex.Numeric = 1.0) -> Gaussian:
    """All that has been learnt so far, to hand to `with_prior` or `merge`.

    Its precision is the prior's plus ρN·s, where s counts only what came from the data. That of
    `posterior` also holds the damping, the remains of a scalar `initial_curvature` and a factor τ
    on the prior, and each of those would compound from task to task.

    Args:
        opt_state: Any optax state with VOGN in it, at the end of a task.
        params: The parameters that belong to this state.
        evidence_weight: A factor on this task's ρN·s, like EWC's λ. 1 is Bayes' rule. A diagonal
            understates the harm when weights move together, so a network forgets less above 1.

    Returns:
        Two trees like `params`. The stddev is 0 for leaves that VOGN does not sample.

    Examples:
        >>> params = jnp.zeros(1)
        >>> tx = vo.vogn(1e-3, data_size=12, prior_precision=4, damping=5, curvature_rate=0.5)
        >>> _, opt_state = tx.update(params, tx.init(params), params, curvature=jnp.ones(1))
        >>> print(vo.next_prior(opt_state, params).stddev.round(3))  # 1 / √(4 + 12 × 1)
        [0.25]
    """
    check_number("evidence_weight", evidence_weight)
    leaves = match_leaves(opt_state, params)
    guesses = {
        path: (unwrap(state.guess), unwrap(state.guess_weight))
        for state in find_states(opt_state)
        for path in by_path(state.curvature)
    }
    stddevs = [
        wide_zeros(param) if leaf is None else _learnt_stddev(leaf, *guesses[path], evidence_weight)
        for (path, param), leaf in zip(by_path(params).items(), leaves, strict=True)
    ]
    return Gaussian(params, unflatten_like(params, stddevs))


def merge(posteriors: Sequence[Gaussian], prior: Gaussian) -> Gaussian:
    """The posterior of all the data, from posteriors fitted to disjoint parts under one prior.

    It is their product with the prior counted once. With precisions λ:

        λ = λ₀ + Σₖ (λₖ − λ₀)        μ = μ₀ + Σₖ λₖ (μₖ − μ₀) / λ

    Where a posterior is wider than the prior, λₖ is raised to λ₀, so λ is always positive.
    Weights whose stddev is 0 in every posterior are averaged.

    Args:
        posteriors: One Gaussian for each part of the data, from `next_prior`. Networks must share
            their starting weights, or their hidden units will not correspond.
        prior: The prior that they all had, such as `prior(opt_state, params)`. One number may stand
            for a leaf or a subtree.

    Returns:
        A Gaussian shaped like the first posterior.

    Raises:
        ValueError: If the trees differ, a value is not finite, a stddev is negative, or a weight
            has stddev 0 in only some of the Gaussians. Under `jit` values cannot be checked, and a
            bad one gives NaN for its weight.

    Examples:
        >>> first = vo.Gaussian(jnp.array([1.0]), jnp.array([5.0**-0.5]))
        >>> second = vo.Gaussian(jnp.array([2.6]), jnp.array([5.0**-0.5]))
        >>> q = vo.merge([first, second], prior=vo.Gaussian(0.0, 1.0))
        >>> print(q.mean.round(3), q.stddev.round(3))
        [2.] [0.333]
    """
    if isinstance(posteriors, Gaussian) or not isinstance(posteriors, Sequence):
        raise TypeError(f"posteriors must be a list of Gaussians, got {type(posteriors).__name__}.")
    if not posteriors:
        raise ValueError("posteriors is empty. Pass one Gaussian for each part of the data.")
    remedy = "All the posteriors must be over the same weights."
    means, stddevs = [], []
    for index, q in enumerate(posteriors):
        name = f"posteriors[{index}]"
        gaussian_leaves(q, name)
        means.append(align_shapes(q.mean, posteriors[0].mean, name, remedy))
        stddevs.append(align_shapes(q.stddev, posteriors[0].mean, name, remedy))
    params = posteriors[0].mean
    merged = [
        _merged_leaf(path, [tree[i] for tree in means], [tree[i] for tree in stddevs], pair)
        for i, (path, pair) in enumerate(
            zip(by_path(params), _prior_leaves(prior, params), strict=True)
        )
    ]
    return Gaussian(
        unflatten_like(params, [q.mean for q in merged]),
        unflatten_like(params, [q.stddev for q in merged]),
    )


def _prior_leaves(prior: Gaussian, params: Tree) -> list[Gaussian | None]:
    """For each leaf of `params` its prior, or None where `prior` has None."""
    if not isinstance(prior, Gaussian):
        raise TypeError(
            "prior must be a Gaussian, such as next_prior(opt_state, params) or "
            f"Gaussian(weights, 0.1), got {type(prior).__name__}."
        )
    means = _prior_values(prior.mean, params, "prior.mean")
    stddevs = _prior_values(prior.stddev, params, "prior.stddev")
    leaves: list[Gaussian | None] = []
    for path, mean, stddev in zip(by_path(params), means, stddevs, strict=True):
        if mean is not None and stddev is not None:
            leaves.append(Gaussian(mean, stddev))
        elif mean is None and (stddev is None or not jnp.ndim(stddev)):
            leaves.append(None)
        else:
            raise ValueError(
                f"prior has None in only one of mean and stddev for the leaf {describe(path)}. "
                "Give both, or set both to None to keep the first prior."
            )
    return leaves


def _prior_values(tree: Tree, params: Tree, name: str) -> list[Any]:
    remedy = "Give a tree like params, with None for each new leaf."
    values = align_shapes(tree, params, name, remedy, prefix=True, gaps=True)
    for path, value in zip(by_path(params), values, strict=True):
        kind = getattr(value, "dtype", type(value))
        is_number = hasattr(value, "dtype") or kind in (int, float)
        is_real = is_number and any(jnp.issubdtype(kind, k) for k in (jnp.floating, jnp.integer))
        if value is not None and not is_real:
            raise TypeError(
                f"{name} for the leaf {describe(path)} must be a real number or array, got {kind}."
            )
    return values


def _fails(is_valid: jax.Array) -> bool:
    return not is_traced(is_valid) and not is_valid


def _placed_like(value: Any, target: Any) -> jax.Array:
    """`value` with the shape and devices of `target`, in float32 or wider."""
    value = jnp.broadcast_to(jnp.asarray(value, wide_dtype(target)), jnp.shape(target))
    if is_traced(value) or is_traced(target):
        sharding = jax.typeof(target).sharding
        return jax.reshard(value, sharding) if sharding.mesh.explicit_axes else value
    # Committing an array that was free to move would make the step compile again.
    return jax.device_put(value, target.sharding) if getattr(target, "committed", False) else value


def _size_like(data_size: chex.Numeric, field: Any) -> jax.Array:
    size = _placed_like(data_size, unwrap(field))
    return jnp.where(size > 0, size, jnp.nan)


def _stored_prior(path: Path, leaf: LeafState, prior: Gaussian | None) -> tuple[Any, Any]:
    """The mean and precision as the state holds them: precision 0 selects N(0, 1/δ)."""
    if prior is None:
        return _placed_like(0, leaf.curvature), _placed_like(0, leaf.curvature)
    mean, precision, is_valid = _to_precision(
        *(_placed_like(value, leaf.curvature) for value in prior), leaf.sampled
    )
    if _fails(is_valid):
        raise ValueError(
            "prior needs a finite mean and a positive, finite stddev for the leaf "
            f"{describe(path)}, which VOGN samples. If the leaf was frozen or deterministic "
            "before, give it a stddev, or None for the first prior."
        )
    return _placed_like(mean, leaf.curvature), _placed_like(precision, leaf.curvature)


@jax.jit
def _to_precision(
    mean: jax.Array, stddev: jax.Array, sampled: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    precision = stddev**-2
    valid = jnp.isfinite(mean) & (stddev > 0) & (precision > 0) & jnp.isfinite(precision)
    # The NaN goes in the mean, because the state would read a NaN precision as "no prior set".
    mean = jnp.where(sampled, jnp.where(valid, mean, jnp.nan), 0)
    return mean, jnp.where(sampled & valid, precision, 0), jnp.all(valid | ~sampled)


@jax.jit
def _learnt_stddev(
    leaf: LeafState, guess: jax.Array, share: jax.Array, evidence_weight: chex.Numeric
) -> jax.Array:
    guess, share, weight = (
        jnp.asarray(value, leaf.curvature.dtype) for value in (guess, share, evidence_weight)
    )
    # s is a weighted mean of the guess and the data's curvature; solve for the latter.
    excess = jnp.maximum(leaf.curvature - share * guess, 0)
    evidence = jnp.where(share < 1, excess / (1 - share), 0)
    precision = leaf.prior_precision + weight * leaf.effective_size * evidence
    return jnp.where(leaf.sampled, jax.lax.rsqrt(precision), 0)


def _merged_leaf(
    path: Path, means: list[Any], stddevs: list[Any], prior: Gaussian | None
) -> Gaussian:
    if prior is None:
        raise ValueError(
            f"prior has None for the leaf {describe(path)}, but merge does not know δ. "
            "Pass prior(opt_state, params)."
        )
    first = means[0]
    mean, stddev, is_valid = _product(
        *jax.tree.map(lambda value: _placed_like(value, first), (means, stddevs, prior))
    )
    if _fails(is_valid):
        raise ValueError(
            f"Cannot merge the leaf {describe(path)}. Every mean and stddev must be finite, and a "
            "weight's stddev either positive in the prior and all the posteriors, or 0 in all the "
            "posteriors. Check that no run diverged and that all sampled the same leaves."
        )
    is_float = jnp.issubdtype(jnp.result_type(first), jnp.floating)
    return Gaussian(mean.astype(jnp.result_type(first)) if is_float else mean, stddev)


@jax.jit
def _product(
    means: list[jax.Array], stddevs: list[jax.Array], prior: Gaussian
) -> tuple[jax.Array, jax.Array, jax.Array]:
    mean, stddev = jnp.stack(means), jnp.stack(stddevs)
    fixed = jnp.all(stddev == 0, axis=0)
    positive = jnp.all((stddev > 0) & jnp.isfinite(stddev), axis=0)
    proper = (prior.stddev > 0) & jnp.isfinite(prior.stddev) & jnp.isfinite(prior.mean)
    valid = jnp.all(jnp.isfinite(mean), axis=0) & (fixed | (positive & proper))
    # Precisions are relative to the largest, so none overflows.
    stddev = jnp.minimum(stddev, prior.stddev[None])
    unit = stddev.min(axis=0)
    precisions, prior_precision = (unit[None] / stddev) ** 2, (unit / prior.stddev) ** 2
    total = prior_precision + (precisions - prior_precision[None]).sum(axis=0)
    centre = prior.mean + (precisions * (mean - prior.mean[None])).sum(axis=0) / total
    # Averaging the differences leaves a weight that all share exactly as it is.
    average = mean[0] + (mean - mean[:1]).mean(axis=0)
    return (
        jnp.where(valid, jnp.where(fixed, average, centre), jnp.nan),
        jnp.where(valid, jnp.where(fixed, 0, unit * jax.lax.rsqrt(total)), jnp.nan),
        jnp.all(valid),
    )
