"""A regression on very few examples, solved exactly in the tangent space of each member.

A chain cannot resolve a noise far below the signal, as an optimiser of an exact function needs. The
derivatives of its network in the weights are good features, though, and a linear model of those has
its posterior and its evidence in closed form. That is a Gaussian process with a learnt kernel.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from vogn_optax._data.examples import Examples
from vogn_optax._fit.chains import layout
from vogn_optax._fit.prior import Prior
from vogn_optax._fit.problem import Problem, capacity
from vogn_optax._prediction.draws import Draws
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import take, unflatten_like

# The noise over the signal's stddev under the prior. Below these, float32 would be the noise.
_RATIOS = np.geomspace(1e-5, 10, 64)
# Each member's features were learnt from the same data, so its evidence counts only in part.
_TRUST = 0.4


def tangent_draws(
    key: jax.Array, problem: Problem, prior: Prior, examples: Examples, chains: Any, count: int
) -> Draws:
    """`count` draws. Members, and noise levels within each, get shares by their evidence."""
    size = examples.size
    data = examples.resized(capacity(size))
    problem = problem._replace(mesh=None)
    return _solve(key, problem, prior, data, np.int32(size), chains["position"], count)


@jit_arrays
def _solve(
    key: jax.Array,
    problem: Problem,
    prior: Prior,
    data: Examples,
    size: jax.Array,
    positions: jax.Array,
    count: int,
) -> Draws:
    likelihood: Any = problem.likelihood
    _, unravel = layout(problem, prior, data)
    x, y = data.inputs, jnp.ravel(data.targets)
    unit = problem.scaling.unit.reshape(())
    is_real = (jnp.arange(len(y)) < size) & jnp.ravel(data.mask)
    # A weight of w is a noise that is √w times smaller.
    roots = jnp.sqrt(data.weights * is_real)
    y, size = jnp.where(is_real, roots * y / unit, 0), is_real.sum()
    ratios = jnp.asarray(_RATIOS, y.dtype)
    stated = None if likelihood.noise is None else np.ravel(likelihood.noise)[0] / unit

    def decompose(position: jax.Array) -> tuple[Any, ...]:
        numbers = unravel(position)
        params = prior.network(likelihood, numbers)[0]
        ones = numbers | {"weights": jax.tree.map(jnp.ones_like, numbers["weights"])}
        stddev = ravel_pytree(prior.offsets(likelihood, ones))[0]

        def feature(example: Any) -> jax.Array:
            def mean(p: Any) -> jax.Array:
                return problem.network.evaluate(p, None, take(example, None)).sum()

            return ravel_pytree(jax.grad(mean)(params))[0]

        features = jax.vmap(feature)(x) * stddev * roots[:, None]
        norm = jnp.sqrt(jnp.sum(features**2) / size) + 1e-30
        # The Gram matrix would square the condition number.
        right, values, left = jnp.linalg.svd(features.T / norm, full_matrices=False)
        along, variances = left @ y, values**2 + ratios[:, None] ** 2
        squares = (along**2 / variances).sum(1) + jnp.sum((y - along @ left) ** 2) / ratios**2
        log_det = jnp.log1p((values / ratios[:, None]) ** 2).sum(1) + 2 * size * jnp.log(ratios)
        # One imagined example of unit size keeps the amplitude above 0 if all targets are alike.
        amplitude = jnp.sqrt((squares + 1) / size) if stated is None else stated / ratios
        evidence = -(log_det + (squares + 1) / amplitude**2) / 2 - size * jnp.log(amplitude)
        return params, stddev / norm, right, values, along, amplitude, evidence

    with jax.default_matmul_precision("highest"):
        params, stddev, right, values, along, amplitude, evidence = jax.lax.map(
            decompose, positions
        )
        evidence -= (1 - _TRUST) * jax.nn.logsumexp(evidence, 1, keepdims=True)
        shares = jnp.cumsum(jax.nn.softmax(evidence.ravel()))
        picks = jnp.searchsorted(shares, (jnp.arange(count) + 0.5) / count, method="compare_all")
        member, index = jnp.divmod(picks, len(ratios))
        # Mirrored pairs, so that the draws average to nearly the exact mean.
        noise = jax.random.normal(jax.random.fold_in(key, 2), (-(-count // 2), stddev.shape[1]))
        noise = jnp.stack([noise, -noise], 1).reshape(-1, stddev.shape[1])[:count]

        def draw(chosen: tuple[jax.Array, ...]) -> jax.Array:
            m, i, noise = chosen
            noise, variances = amplitude[m, i] * noise, values[m] ** 2 + ratios[i] ** 2
            shrunk = (ratios[i] / jnp.sqrt(variances) - 1) * (noise @ right[m])
            return stddev[m] * (noise + right[m] @ (values[m] * along[m] / variances + shrunk))

        directions = jax.lax.map(draw, (member, index, noise))
    tangents = jax.vmap(ravel_pytree(jax.tree.leaves(prior.centre))[1])(directions)
    level = amplitude[member, index] * ratios[index] if stated is None else jnp.ones(count)
    return Draws(unflatten_like(params, tangents), member, jnp.ones(count), level, None, params)
