"""The Gaussians that an optimizer state describes."""

import jax
import jax.numpy as jnp

from vogn_optax._distributions.diagonal import Gaussian
from vogn_optax._optimizer.record import match_leaves
from vogn_optax._util.trees import Tree, unflatten_like, wide_zeros


def posterior(opt_state: Tree, params: Tree) -> Gaussian:
    """The current posterior: mean `params`, variance 1 / (N (s + δ̃ + γ)).

    Args:
        opt_state: Any optax state with VOGN in it: a chain, a partition with several, a wrapper,
            or the `opt_state` of an `nnx.Optimizer`.
        params: The parameters that belong to this state.

    Returns:
        Two trees like `params`. The stddev is in float32 or wider, and is 0 for leaves that are
        deterministic or that another optimizer trains.

    Examples:
        >>> params = {"w": jnp.ones(2)}
        >>> tx = vo.vogn(1e-3, data_size=100, prior_precision=4, damping=0, initial_curvature=0)
        >>> print(vo.posterior(tx.init(params), params).stddev["w"].round(3))
        [0.5 0.5]
    """
    stddevs = [
        wide_zeros(param) if leaf is None else leaf.stddev
        for leaf, param in zip(
            match_leaves(opt_state, params), jax.tree.leaves(params), strict=True
        )
    ]
    return Gaussian(params, unflatten_like(params, stddevs))


def prior(opt_state: Tree, params: Tree) -> Gaussian:
    """The prior in force: N(0, 1/δ), or the one that `with_prior` set.

    Args:
        opt_state: Any optax state with VOGN in it.
        params: The parameters that belong to this state.

    Returns:
        Two trees like `params`. The stddev is 0 for leaves that have no prior.

    Examples:
        >>> params = jnp.ones(2)
        >>> opt_state = vo.vogn(1e-3, data_size=100, prior_precision=4).init(params)
        >>> print(vo.prior(opt_state, params).stddev.round(3))
        [0.5 0.5]
    """
    means, stddevs = [], []
    for leaf, param in zip(match_leaves(opt_state, params), jax.tree.leaves(params), strict=True):
        mean, stddev = wide_zeros(param), wide_zeros(param)
        if leaf is not None:
            mean += leaf.prior_mean
            stddev += jnp.where(leaf.sampled, leaf.prior_precision**-0.5, 0)
        means.append(mean)
        stddevs.append(stddev)
    return Gaussian(unflatten_like(params, means), unflatten_like(params, stddevs))
