"""With little data, each member is a Markov chain over the weights and the prior's scales.

It starts at its own draw of the prior and follows underdamped Langevin dynamics, in coordinates
where the prior is standard normal. Each coordinate's step shrinks with the size of its gradient,
which in equilibrium is the root of its curvature.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from tqdm import tqdm

from vogn_optax._distributions.likelihoods import Bernoulli, Categorical
from vogn_optax._fit.data import Pair, resized
from vogn_optax._fit.folds import deal, held_out_width
from vogn_optax._fit.prior import Prior
from vogn_optax._fit.problem import Problem
from vogn_optax._prediction.members import Draws
from vogn_optax._util.jit_arrays import jit_arrays

_STEP, _STEP_OF_FACTORS = 0.12, 0.08
_FORGETTING = 0.02
# Far from equilibrium such steps would crawl. So over this share of the run they are at least as
# long as Adam's, at a rate that falls to 0.
_APPROACH, _APPROACH_RATE = 0.35, 0.03
# The factors start near their medians: a chain that starts with huge ones takes long to return.
_FIRST_SPREAD = 0.3


class Dynamics(NamedTuple):
    """How a chain moves.

    Attributes:
        momentum: The share of its momentum that a step keeps.
        first_weight: How many times the data count at the start. That falls to 1 in the approach.
    """

    momentum: float
    first_weight: float = 1.0


def capacity(size: int) -> int:
    """The length to which `size` examples are padded, so that one program serves many sizes."""
    return max(1 << (size - 1).bit_length(), 16)


def run_chains(
    key: jax.Array,
    problem: Problem,
    prior: Prior,
    pair: Pair,
    *,
    num_members: int,
    num_kept: int,
    num_steps: int,
    batch_size: int,
    dynamics: Dynamics,
    chains: dict[str, Any] | None,
    progress: bool,
) -> tuple[Draws, dict[str, Any]]:
    """`num_kept` draws from the second half of each chain, and where the chains end."""
    size = len(pair[1])
    order = np.random.default_rng(0).permutation(size)
    data = jax.device_put(resized(jax.tree.map(lambda x: x[order], pair), capacity(size)))
    has_classes = isinstance(problem.likelihood, Categorical | Bernoulli)
    folds = deal(size if has_classes else 0, capacity(size), num_members)
    folds = np.where(folds < 0, -1, order.argsort()[folds]).astype(np.int32)
    batch_size, length = min(batch_size, capacity(size)), -(-num_steps // (2 * num_kept))
    chains = _start(key, problem, prior, data, num_members, chains)
    kept, failures, total = [], [], 2 * num_kept * length
    with tqdm(total=total, desc="fit", unit="step", disable=not progress) as bar:
        for first in range(0, total, length):
            span = np.array([first, first + length, total, size], np.int32)
            chains, failed = _advance(
                key, problem, prior, data, folds, batch_size, dynamics, span, chains
            )
            kept.append(chains["position"])
            failures.append(np.mean(jax.device_get(failed)) / length)
            bar.update(length)
    if np.mean(failures[num_kept:]) > 0.01:
        raise ValueError(
            "The gradient was often NaN or infinite. Check that the model's outputs are finite for "
            "any weights, and suit the likelihood: logits, log rates, or a noise above 0."
        )
    draws = _as_draws(problem, prior, data, kept[num_kept:])
    if problem.mesh is not None:
        draws, chains = jax.tree.map(jnp.asarray, jax.device_get((draws, chains)))
    if has_classes:
        draws = draws._replace(width=held_out_width(problem, draws, data, folds))
    return draws, chains


def layout(problem: Problem, prior: Prior, data: Pair) -> tuple[jax.Array, Any]:
    """For each coordinate of a chain whether it is a weight, and the function that names them."""
    x, y = data
    zeros = prior.shapes(problem.likelihood, x, y.shape[-1] if y.ndim > 1 else 1)
    flat, unravel = ravel_pytree(zeros)
    return jnp.arange(len(flat)) >= len(ravel_pytree(zeros["factors"])[0]), unravel


@jit_arrays
def _start(
    key: jax.Array, problem: Problem, prior: Prior, data: Pair, count: int, chains: Any
) -> Any:
    is_weight, _ = layout(problem, prior, data)
    if chains is not None:
        if chains["position"].shape[1:] != is_weight.shape:
            raise ValueError("start is a fit of another model. Pass the same one, or drop start.")
        rows = -1 - jnp.arange(count)[::-1] % len(chains["position"])
        return jax.tree.map(lambda leaf: leaf[rows], chains)
    position = jax.random.normal(key, (count, len(is_weight)))
    zeros = jnp.zeros_like(position)
    position *= jnp.where(is_weight, 1, _FIRST_SPREAD)
    return {"position": position, "momentum": zeros, "square": zeros}


@jit_arrays
def _advance(
    key: jax.Array,
    problem: Problem,
    prior: Prior,
    data: Pair,
    folds: jax.Array,
    batch_size: int,
    dynamics: Dynamics,
    span: Any,
    chains: Any,
) -> Any:
    kept, first_weight = dynamics

    def one(whole: Any, own: Any) -> Any:
        (problem, prior, data, (first, last, total, size)), (key, chain, fold) = whole, own
        is_weight, unravel = layout(problem, prior, data)
        # The rest stand in for the fold, so that the posterior keeps its width.
        is_seen = ~jnp.isin(jnp.arange(len(data[1])), fold)
        shares = is_seen * size / (size - jnp.sum(fold >= 0))

        def loss_fn(position: jax.Array, index: jax.Array) -> Any:
            places = jnp.arange(batch_size)
            rows = ((index % size) * batch_size + places) % size
            x, y = jax.tree.map(lambda leaf: leaf[rows], data)
            params, gain, level = prior.network(problem.likelihood, unravel(position))
            outputs = problem.network.evaluate(params, None, problem.scaling.inputs(x))
            counts = jnp.where(size < batch_size, places < size, size / batch_size)
            return (counts * shares[rows]) @ problem.losses(outputs, y, gain, level)

        def step(index: jax.Array, carry: Any) -> Any:
            chain, failed = carry
            position, momentum, square = chain["position"], chain["momentum"], chain["square"]
            early = jnp.maximum(1 - index / (_APPROACH * total), 0)
            grad = jax.grad(loss_fn)(position, index) * first_weight ** jnp.minimum(2 * early, 1)
            # Where the loss overflows, the prior alone pulls the chain back.
            is_finite = abs(grad) < 1e15
            grad = jnp.where(is_finite, grad, 0)
            square += (grad**2 - square) * jnp.where(square > 0, _FORGETTING, 1)
            width = lax.rsqrt(1 + square)
            least = _APPROACH_RATE * (1 - kept) * early
            rate = jnp.where(is_weight, _STEP, _STEP_OF_FACTORS) * width
            rate = jnp.maximum(rate, jnp.sqrt(least * width))
            momentum = kept * momentum - rate * (grad + position)
            momentum += (1 - kept**2) ** 0.5 * _signs(jax.random.fold_in(key, index), len(position))
            chain = {"position": position + rate * momentum, "momentum": momentum, "square": square}
            return chain, failed + ~is_finite.all()

        return lax.fori_loop(first, last, step, (chain, 0))

    keys = jax.random.split(jax.random.fold_in(key, 1), len(chains["position"]))
    is_dense = all(leaf.ndim <= 2 for leaf in jax.tree.leaves(prior.centre))
    return problem.over_members(one, (problem, prior, data, span), (keys, chains, folds), is_dense)


def _signs(key: jax.Array, count: int) -> jax.Array:
    """Random signs, 32 to a word. Momentum sums dozens of them, so they serve as normal noise."""
    words = jax.random.bits(key, (-(-count // 32), 1), jnp.uint32)
    return ((words >> jnp.arange(32, dtype=jnp.uint32)) & 1).ravel()[:count] * 2.0 - 1


@jit_arrays
def _as_draws(problem: Problem, prior: Prior, data: Pair, kept: Any) -> Draws:
    _, unravel = layout(problem, prior, data)
    params, gain, level = jax.vmap(lambda z: prior.network(problem.likelihood, unravel(z)))(
        jnp.concatenate(kept)
    )
    return Draws(params, jnp.arange(len(gain)), gain, level, None)
