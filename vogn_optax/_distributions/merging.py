"""Bayes' rule across posteriors that were fitted side by side."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from vogn_optax._distributions.correlated import check_evidence, from_leaves, is_cold
from vogn_optax._distributions.precision import Precision, approximate_sum
from vogn_optax._distributions.priors import prior_leaves
from vogn_optax._distributions.protocol import (
    Distribution,
    LeafGaussian,
    gaussian_leaves,
    is_distribution,
    leaves_matching,
)
from vogn_optax._util.checks import is_known_false
from vogn_optax._util.devices import compiler_sharded, placed_like
from vogn_optax._util.trees import Path, by_path, describe

_SOLVER_STEPS = 1000
_POWER_STEPS = 200


def merge(posteriors: Sequence[Distribution], prior: Distribution) -> Distribution:
    """The posterior of all the data, from posteriors fitted to disjoint parts under one prior.

    It is their product with the prior counted once. With precisions λ:

        λ = λ₀ + Σₖ (λₖ − λ₀)        μ = μ₀ + Σₖ λₖ (μₖ − μ₀) / λ

    Where a posterior is wider than the prior, λₖ is raised to λ₀, so λ is always positive.
    Weights whose stddev is 0 in every posterior are averaged. If some of the Gaussians are
    correlated, μ is still that of the product, and λ is its diagonal in a basis of the same rank.

    Args:
        posteriors: One Gaussian for each part of the data, from `next_prior`. Networks must share
            their starting weights, or their hidden units will not correspond.
        prior: The prior that they all had, such as `prior(opt_state, params)`. One number may stand
            for a leaf or a subtree.

    Returns:
        A Gaussian shaped like the first posterior.

    Raises:
        ValueError: If the trees differ, a value is not finite, a stddev is negative, a weight has
            stddev 0 in only some of the Gaussians, or `calibrate` has changed a width. Under `jit`
            values cannot be checked, and a bad one gives NaN for its weight.

    Examples:
        >>> first = vo.Gaussian(jnp.array([1.0]), jnp.array([5.0**-0.5]))
        >>> second = vo.Gaussian(jnp.array([2.6]), jnp.array([5.0**-0.5]))
        >>> q = vo.merge([first, second], prior=vo.Gaussian(0.0, 1.0))
        >>> print(q.mean.round(3), q.stddev.round(3))
        [2.] [0.333]
    """
    if is_distribution(posteriors) or not isinstance(posteriors, Sequence):
        raise TypeError(f"posteriors must be a list of Gaussians, got {type(posteriors).__name__}.")
    if not posteriors:
        raise ValueError("posteriors is empty. Pass one Gaussian for each part of the data.")
    gaussian_leaves(posteriors[0], "posteriors[0]")
    for i, q in enumerate(posteriors):
        check_evidence(q, f"posteriors[{i}]")
        if is_cold(q):
            raise ValueError(
                f"posteriors[{i}] is cold, under a prior that track_posterior chose for that run "
                "alone, so merge cannot count the prior once. Give every run the same "
                "prior_precision=, or take the posteriors of the trained weights from laplace."
            )
    params, remedy = posteriors[0].mean, "All the posteriors must be over the same weights."
    parts = [
        leaves_matching(q, params, f"posteriors[{i}]", remedy) for i, q in enumerate(posteriors)
    ]
    merged = [
        _merged_leaf(path, leaves, first)
        for path, first, *leaves in zip(
            by_path(params), prior_leaves(prior, params), *parts, strict=True
        )
    ]
    return from_leaves(params, merged)


def _merged_leaf(path: Path, parts: list[LeafGaussian], prior: LeafGaussian | None) -> LeafGaussian:
    if prior is None:
        raise ValueError(
            f"prior has None for the leaf {describe(path)}, but merge does not know δ. "
            "Pass prior(opt_state, params)."
        )
    first = parts[0].mean
    prior, *parts = (
        LeafGaussian(placed_like(mean, first), placed_like(scale, first), basis)
        for mean, scale, basis in (prior, *parts)
    )
    merged, is_valid = _product(parts, prior)
    if is_known_false(is_valid):
        raise ValueError(
            f"Cannot merge the leaf {describe(path)}. Every mean and stddev must be finite, and a "
            "weight's stddev either positive in the prior and all the posteriors, or 0 in all the "
            "posteriors. Check that no run diverged and that all sampled the same leaves."
        )
    is_float = jnp.issubdtype(jnp.result_type(first), jnp.floating)
    return merged._replace(mean=merged.mean.astype(jnp.result_type(first))) if is_float else merged


@jax.jit
def _product(parts: list[LeafGaussian], prior: LeafGaussian) -> tuple[LeafGaussian, jax.Array]:
    """The merged leaf, with NaN where it is not valid, and whether it is valid everywhere."""
    means, scales = jnp.stack([p.mean for p in parts]), jnp.stack([p.scale for p in parts])
    fixed = jnp.all(scales == 0, axis=0)
    positive = jnp.all((scales > 0) & jnp.isfinite(scales), axis=0)
    proper = (prior.scale > 0) & jnp.isfinite(prior.scale) & jnp.isfinite(prior.mean)
    valid = jnp.all(jnp.isfinite(means), axis=0) & (fixed | (positive & proper))
    if bases := [leaf.basis for leaf in (*parts, prior) if leaf.basis is not None]:
        # A basis mixes its leaf's weights, so all of them are sampled or none is.
        valid &= jnp.all(fixed) | ~jnp.any(fixed)
    if len(parts) == 1:
        product = parts[0]
    elif bases:
        result_like = prior._replace(basis=jax.tree.map(lambda _: jnp.zeros(()), bases[0]))
        product = compiler_sharded(_correlated_product, result_like)(parts, prior)
    else:
        product = _diagonal_product(means, scales, prior)
    # Averaging the differences leaves a weight that all share exactly as it is.
    average = means[0] + (means - means[:1]).mean(axis=0)
    merged = LeafGaussian(
        jnp.where(valid, jnp.where(fixed, average, product.mean), jnp.nan),
        jnp.where(valid, jnp.where(fixed, 0, product.scale), jnp.nan),
        jax.tree.map(lambda x: jnp.where(jnp.all(fixed), 0, x), product.basis),
    )
    return merged, jnp.all(valid)


def _diagonal_product(means: jax.Array, scales: jax.Array, prior: LeafGaussian) -> LeafGaussian:
    # Precisions are relative to the largest, so none overflows.
    scales = jnp.minimum(scales, prior.scale[None])
    unit = scales.min(axis=0)
    precisions, prior_precision = (unit[None] / scales) ** 2, (unit / prior.scale) ** 2
    total = prior_precision + (precisions - prior_precision[None]).sum(axis=0)
    centre = prior.mean + (precisions * (means - prior.mean[None])).sum(axis=0) / total
    return LeafGaussian(centre, unit * jax.lax.rsqrt(total))


def _correlated_product(parts: list[LeafGaussian], prior: LeafGaussian) -> LeafGaussian:
    unit = jnp.min(jnp.stack([leaf.scale.min() for leaf in (prior, *parts)]))
    first = Precision((unit / prior.scale) ** 2, prior.basis)
    # The prior as each posterior can hold it: its diagonal in that posterior's basis.
    views = [first.along(part.basis) for part in parts]
    own = [
        Precision(jnp.maximum((unit / part.scale) ** 2, view), part.basis)
        for part, view in zip(parts, views, strict=True)
    ]
    # A posterior of low rank may have lost directions of the prior, and subtracting the prior
    # itself could then leave a negative precision. In that case its views are subtracted instead.
    surplus = len(parts) - 1
    is_exact = sum(_share_held(term, first) for term in own) >= surplus + 0.5
    terms = [
        Precision(term.diagonal - jnp.where(is_exact, 0, view * surplus / len(parts)), term.basis)
        for term, view in zip(own, views, strict=True)
    ]
    terms.append(Precision(jnp.where(is_exact, -surplus * first.diagonal, 0), first.basis))
    total = approximate_sum(terms)
    diagonal = jnp.maximum(total.diagonal, first.diagonal.min() / 2)
    pull = sum(term.times(part.mean - prior.mean) for term, part in zip(own, parts, strict=True))
    # The terms have different bases, so the mean takes a solver, which their sum preconditions.
    shift, _ = jax.scipy.sparse.linalg.cg(
        lambda x: sum(term.times(x) for term in terms),
        pull,
        tol=float(jnp.finfo(unit.dtype).eps),
        maxiter=_SOLVER_STEPS,
        M=Precision(1 / diagonal, total.basis).times,
    )
    return LeafGaussian(prior.mean + shift, unit * jax.lax.rsqrt(diagonal), total.basis)


def _share_held(posterior: Precision, prior: Precision) -> jax.Array:
    """The largest c up to 1 for which `posterior` − c `prior` is positive, by power iteration."""
    root = Precision(jax.lax.rsqrt(posterior.diagonal), posterior.basis)

    def step(_: jax.Array, x: jax.Array) -> jax.Array:
        return root.times(prior.times(root.times(x / jnp.linalg.norm(x.ravel()))))

    start = jax.random.normal(jax.random.key(0), root.diagonal.shape, root.diagonal.dtype)
    return 1 / jnp.maximum(
        jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, step, start).ravel()), 1
    )
