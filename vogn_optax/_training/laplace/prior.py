"""Reads the prior of `laplace`, fits what was left open, and joins it with the curvature."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Bases, Basis
from vogn_optax._distributions.evidence import best_precisions, occam_penalty
from vogn_optax._distributions.precision import Precision, approximate_sum
from vogn_optax._distributions.priors import prior_leaves
from vogn_optax._distributions.protocol import Distribution, LeafGaussian
from vogn_optax._optimizer import arguments
from vogn_optax._training.laplace.passes import Curvature
from vogn_optax._training.laplace.problem import Leaves, named_leaves
from vogn_optax._util.devices import compiler_sharded
from vogn_optax._util.trees import Tree, align_shapes, wide_dtype, widen

Priors = dict[str, LeafGaussian]


class Evidence(NamedTuple):
    """What `laplace` has fitted.

    Attributes:
        log_marginal_likelihood: Laplace's approximation to log p(data), for comparing models.
        prior_precision: The δ that makes it greatest; None if a prior was given.
        noise: The noise level that does, for a `Normal()` that was given none; otherwise None.
        determined_weights: How many weights the data determine, and not the prior.
        loss_factor: The loss was read as this multiple of a negative log-likelihood.
        coldness: 1 if the posterior is Bayes' for this prior, and more if it had to be narrowed.
    """

    log_marginal_likelihood: float
    prior_precision: float | None
    noise: float | None
    determined_weights: float
    loss_factor: float = 1.0
    coldness: float = 1.0


def read_prior(
    params: Tree, prior: Distribution | None, precision: Tree, centre: Tree, names: list[str]
) -> Priors:
    """The prior of each of the named leaves that it does not fix. No precision is read as 1."""
    leaves = named_leaves(params)
    remedy = "Give one number, or a tree like params of numbers or of one for each weight."
    given = 1.0 if precision is None else precision
    values = align_shapes(given, params, "prior_precision", remedy, prefix=True)
    earlier = [None] * len(leaves) if prior is None else prior_leaves(prior, params)
    centres, priors = arguments.leaf_centres(centre, params), {}
    for (name, leaf), value, own in zip(leaves.items(), values, earlier, strict=True):
        if name not in names:
            continue
        if own is None and prior is not None and precision is None:
            raise ValueError(f"prior has None for the leaf {name[1:]!r}: add prior_precision=.")
        dtype = wide_dtype(leaf)
        if own is None:
            own = LeafGaussian(centres.get(name, 0), jnp.asarray(value, dtype) ** -0.5)
        elif not jnp.any(own.scale):
            continue
        mean, scale = jnp.asarray(own.mean, dtype), jnp.asarray(own.scale, dtype)
        if not jnp.all(jnp.isfinite(scale) & (scale > 0) & jnp.isfinite(mean)):
            raise ValueError(
                f"The prior of the leaf {name[1:]!r} must be finite, with every prior_precision or "
                "stddev above 0. To fix a whole leaf, mark it in deterministic."
            )
        priors[name] = LeafGaussian(mean, scale, own.basis)
    return priors


def fit_evidence(
    mean: Leaves, priors: Priors, bases: Bases, curvature: Curvature, *, fits_prior: bool
) -> Evidence:
    """The evidence, at its greatest over the prior's precision and the noise if those are open."""
    nll, labels, unfitted, errors, _ = curvature.sums
    if unfitted and not (unfitted > 0.999 * labels and errors > 0):
        raise ValueError(
            "The noise of Normal() can be fitted only if it is the loss's one likelihood and the "
            "fit is not exact. State it, as in Normal(0.1), or make it an output of the model."
        )
    modes, distance, greatest = _whitened(mean, priors, bases, curvature.diagonal)
    if curvature.modes is not None:
        modes, greatest = curvature.modes, curvature.modes.max()
    # Weights cannot be known to lie nearer the prior's mean than the data could tell.
    least = max(float(distance), 1 / (1 + float(greatest)))
    residuals = (labels, errors) if unfitted else None
    fitted = best_precisions(modes, least, residuals, fits_prior=fits_prior)
    prior, data, determined = map(float, fitted)
    if unfitted:
        nll = (data * errors + labels * math.log(2 * math.pi / data)) / 2
    evidence = -nll - float(occam_penalty(modes, distance, prior, data))
    noise = data**-0.5 if unfitted else None
    return Evidence(evidence, prior if fits_prior else None, noise, determined)


def joined(curvature: jax.Array, basis: Basis | None, prior: LeafGaussian) -> Precision:
    """A leaf's curvature plus its prior's precision."""
    if not (prior.basis or (basis and prior.scale.ndim)):
        return Precision(curvature + prior.scale**-2, basis)
    terms = [Precision(curvature, basis), _precision(prior, curvature)]
    return _sum(terms)


@jax.jit
def _sum(terms: list[Precision]) -> Precision:
    basis = terms[0].basis or terms[1].basis
    result_like = Precision(terms[0].diagonal, jax.tree.map(lambda _: jnp.zeros(()), basis))
    return compiler_sharded(approximate_sum, result_like)(terms)


def _precision(prior: LeafGaussian, like: jax.Array) -> Precision:
    return Precision(jnp.broadcast_to(prior.scale**-2, like.shape), prior.basis)


@jax.jit
def _whitened(mean: Leaves, priors: Priors, bases: Bases, diagonal: Leaves) -> tuple[Tree, ...]:
    """In the prior's units: the curvature, the squared distance, and the greatest curvature."""

    def leaf(mean: jax.Array, prior: LeafGaussian, basis: Basis | None, h: jax.Array) -> Tree:
        shift, precision = widen(mean) - prior.mean, _precision(prior, h)
        along = precision.along(basis) if prior.scale.ndim else precision.diagonal
        return h / along, jnp.sum(shift * precision.times(shift))

    found = [
        compiler_sharded(leaf, (h, h.sum()))(mean[name], priors[name], bases.get(name), h)
        for name, h in diagonal.items()
    ]
    modes, distances = zip(*found, strict=True)
    return modes, sum(distances), jnp.stack([x.max(initial=0) for x in modes]).max()
