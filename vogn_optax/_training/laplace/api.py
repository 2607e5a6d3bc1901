"""`laplace`."""

import functools
import itertools
from collections.abc import Callable, Iterable
from operator import length_hint
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from vogn_optax._curvature.inputs import Loss
from vogn_optax._data.batches import check_iterable, numbered, weighted_batches
from vogn_optax._distributions.correlated import gaussian
from vogn_optax._distributions.evidence import mackay_precision
from vogn_optax._distributions.protocol import Distribution
from vogn_optax._optimizer import arguments
from vogn_optax._optimizer.arguments import Mask
from vogn_optax._training.laplace import passes
from vogn_optax._training.laplace.prior import Priors, fit_evidence, joined, read_prior
from vogn_optax._training.laplace.problem import Leaves, Problem, named_leaves
from vogn_optax._training.laplace.width import least_coldness
from vogn_optax._util.checks import check_count, check_number, typed_key
from vogn_optax._util.trees import Tree, check_real, unflatten_like, wide_zeros, widen


def laplace(
    loss_fn: Callable[..., Any],
    params: Tree,
    batches: Iterable[Tree],
    *args: Any,
    rank: int = 16,
    prior: Distribution | None = None,
    prior_precision: Tree = None,
    prior_mean: Tree = None,
    deterministic: Mask = None,
    data_size: float | None = None,
    weights: Callable[[Tree], Any] | None = None,
    key: Any = None,
    has_aux: bool = False,
    microbatch_size: int | None = None,
    return_evidence: bool = False,
    progress: bool = True,
) -> Any:
    """A posterior around weights that any optimizer has trained, from one pass over the data.

    Its precision is the prior's plus the data's curvature, in a basis that follows each layer. A
    loss that is built on `likelihood.nll` gives its Gauss-Newton curvature. Any other gives its
    squared gradients, corrected for the scale that the loss is found to have.

    With no prior given, the one with the most evidence is taken. If draws then fit the data worse
    than they should, as a network's do, the posterior is narrowed until they fit. A prior that you
    give is used as it is.

    Args:
        loss_fn: `loss_fn(params, example, *args)`, one example's negative log-likelihood, with the
            model in evaluation mode. The noise of a `Normal()` that has none is fitted.
        params: The trained weights, which become the mean.
        batches: One epoch of the training data, in a list or any iterator. It is read once. The
            basis comes from 32 batches: the first of an iterator, so shuffle that. Batches may
            differ in size. With several hosts, all call this, with global arrays or equal ones.
        *args: Further arguments of the loss, such as frozen weights.
        rank: As for `vogn`.
        prior: A Gaussian, such as the posterior of earlier data. Leaves for which it has None take
            the next two arguments, and those whose stddev is 0 stay fixed.
        prior_precision: A number, or a tree like `params` with one for each leaf or each weight.
            "evidence" takes the number with the most evidence and never narrows the result: predict
            from that with `linearize=True`.
        prior_mean: As for `vogn`. It enters the evidence, and the choice of the prior.
        deterministic: As for `vogn`. Leaves marked True cost no gradient, and get a σ of 0.
        data_size: The number of training examples, if `batches` holds only a sample of them.
        weights: A function from a batch to how many times each example counts; 0 marks padding.
        key: A random key. With it, the loss is given `key=`, which is distinct for each example.
        has_aux: Whether the loss returns `(loss, aux)`. `aux` is ignored.
        microbatch_size: As for `grad_moments`.
        return_evidence: Whether to return `(q, evidence)`. The second is a record with
            `log_marginal_likelihood`, the fitted `prior_precision` and `noise` (None if given),
            `determined_weights`, the `loss_factor` that was found, and the `coldness` by which the
            posterior was narrowed. Up to 1,024 weights it comes from the whole curvature matrix,
            and beyond that from an approximation.
        progress: Whether to show a progress bar.

    Returns:
        A Gaussian of the kind that `posterior` gives, or that and the evidence.

    Examples:
        >>> x = 1 + jax.random.normal(jax.random.key(0), (100,))
        >>> nll = vo.likelihoods.Normal().nll
        >>> q, evidence = vo.laplace(nll, x.mean(), [x[:60], x[60:]], return_evidence=True)
        >>> print(f"{q.mean:.0f} ± {q.stddev:.1f}, with a noise of {evidence.noise:.0f}")
        1 ± 0.1, with a noise of 1
    """
    check_count("rank", rank, 0)
    check_iterable(batches)
    if microbatch_size is not None:
        check_count("microbatch_size", microbatch_size, 1)
    if data_size is not None:
        check_number("data_size", data_size, positive=True)
    if weights is not None and not callable(weights):
        raise TypeError("weights must be a function of a batch, such as lambda batch: batch['w'].")
    is_named = isinstance(prior_precision, str)
    if is_named and (prior_precision != "evidence" or prior is not None):
        raise ValueError("prior_precision must be numbers, or 'evidence' if there is no prior=.")
    stated = None if is_named else prior_precision
    fits_prior = prior is None and stated is None

    leaves = named_leaves(params)
    flags = arguments.deterministic_flags(deterministic, params) or [False] * len(leaves)
    names = [name for name, flag in zip(leaves, flags, strict=True) if not flag]
    priors = read_prior(params, prior, stated, prior_mean, names)
    if not priors:
        raise ValueError("No leaf is left for the posterior. Mark one False in deterministic.")

    def like_params(found: Leaves) -> Tree:
        return unflatten_like(params, map(found.get, leaves))

    check_real(like_params({name: leaves[name] for name in priors}))
    mean = {name: jnp.asarray(leaves[name]) for name in priors}
    fixed = {name: mean[name] if name in mean else jnp.asarray(x) for name, x in leaves.items()}
    loss = Loss(loss_fn, has_aux, has_rng=key is not None)
    key = jax.random.key(0) if key is None else typed_key(key)
    problem = Problem(loss, like_params(fixed), like_params(mean), args, key, microbatch_size)
    with tqdm(
        numbered(batches),
        total=length_hint(batches) or None,
        desc="laplace",
        unit="batch",
        disable=not progress,
    ) as counted:
        stream = weighted_batches(counted, weights, params)
        held = list(itertools.islice(stream, passes.HELD_BATCHES))
        if not held:
            raise ValueError("batches gave no example. If it is an iterator, it may be used up.")
        problem = problem.with_traits(held[0])
        factor, bases = passes.find_factor(problem, held), passes.find_bases(problem, rank, held)
        curvature = passes.sum_curvature(problem, bases, priors, held, stream, data_size, factor)

    evidence = fit_evidence(mean, priors, bases, curvature, fits_prior=fits_prior)
    variance, coldness = (evidence.noise or 1) ** 2, 1.0
    if evidence.prior_precision is None:
        found = {n: joined(h / variance, bases.get(n), priors[n]) for n, h in curvature[0].items()}
        scales = {name: jax.lax.rsqrt(precision.diagonal) for name, precision in found.items()}
        bases = {name: precision.basis for name, precision in found.items() if precision.basis}
    else:
        scales_at = functools.partial(
            _scales, curvature.diagonal, variance, evidence.prior_precision, _bounds(mean, priors)
        )
        if not is_named:
            zeros = like_params(jax.tree.map(wide_zeros, mean))
            coldness = least_coldness(
                problem,
                lambda coldness: gaussian(zeros, like_params(scales_at(coldness)), bases),
                held,
                curvature,
                curvature.unit * variance,
            )
        scales = scales_at(coldness)
    scales = {name: scales[name] if name in scales else wide_zeros(x) for name, x in leaves.items()}
    q = gaussian(params, like_params(scales), bases)
    return (q, evidence._replace(loss_factor=factor, coldness=coldness)) if return_evidence else q


@jax.jit
def _bounds(mean: Leaves, priors: Priors) -> Leaves:
    """One over each leaf's mean squared distance from the prior's mean."""
    distances = {name: jnp.sum((widen(x) - priors[name].mean) ** 2) for name, x in mean.items()}
    # One weight like all the others decides for a leaf that has not moved.
    pooled = sum(x.size for x in mean.values()) / (sum(distances.values()) + 1e-12)
    return {n: mackay_precision(x.size, distances[n], pooled, 1) for n, x in mean.items()}


@jax.jit
def _scales(
    curvature: Leaves, variance: float, precision: float, bounds: Leaves, coldness: float
) -> Leaves:
    """Bayes' σ at a coldness of 1. Beyond that, the weights' own size bounds it."""
    return {
        name: jax.lax.rsqrt(coldness * h / variance + precision + (coldness - 1) * bounds[name])
        for name, h in curvature.items()
    }
