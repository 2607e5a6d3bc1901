"""For a small network, each member is a Markov chain over the weights and the prior's scales.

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

from vogn_optax._data.examples import Examples
from vogn_optax._fit.checkpoints import Checkpoints
from vogn_optax._fit.folds import deal, held_out_width
from vogn_optax._fit.prior import Prior
from vogn_optax._fit.problem import Problem, capacity
from vogn_optax._prediction.draws import Draws
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import take

_STEP, _STEP_OF_FACTORS = 0.12, 0.08
_FORGETTING = 0.02
# Far from equilibrium such steps would crawl. So over this share of the run they are at least as
# long as Adam's, at a rate that falls to 0.
_APPROACH, _APPROACH_RATE = 0.35, 0.03
# The factors start near their medians: a chain that starts with huge ones takes long to return.
_FIRST_SPREAD = 0.3
# So many of the rows that a chain leaves out are enough to judge its width.
_SCORED_ROWS = 512


class Dynamics(NamedTuple):
    """How a chain moves.

    Attributes:
        momentum: The share of its momentum that a step keeps.
        first_weight: How many times the data count at the start. That falls to 1 in the approach.
    """

    momentum: float
    first_weight: float = 1.0


def run_chains(
    key: jax.Array,
    problem: Problem,
    prior: Prior,
    examples: Examples,
    *,
    num_members: int,
    num_kept: int,
    num_steps: int,
    batch_size: int,
    dynamics: Dynamics,
    chains: dict[str, Any] | None,
    checkpoints: Checkpoints,
    progress: bool,
) -> tuple[Draws, jax.Array | None, dict[str, Any]]:
    """`num_kept` draws from the second half of each chain, a classifier's width, and the chains."""
    size, has_classes = examples.size, problem.likelihood.has_classes
    order = np.random.default_rng(0).permutation(size)
    data = jax.device_put(take(examples, order).resized(capacity(size)))
    folds = deal(size if has_classes else 0, capacity(size), num_members)
    folds = np.where(folds < 0, -1, order.argsort()[folds]).astype(np.int32)
    batch_size, length = min(batch_size, capacity(size)), -(-num_steps // (2 * num_kept))
    chains, total = _start(key, problem, prior, data, num_members, chains), 2 * num_kept * length
    run = chains, np.zeros((num_kept, *chains["position"].shape), chains["position"].dtype)

    def first_network(run: Any) -> tuple[Any, ...]:
        draws = _as_draws(
            problem._replace(mesh=None), prior, data, np.asarray(run[0]["position"])[None]
        )
        return take((draws.params, None, draws.gain, draws.level), 0)

    settings = {"method": "chains", "num_steps": total, "num_members": num_members}
    done, (chains, kept) = checkpoints.resume(problem, run, first_network, None, **settings)
    kept, failures = np.array(kept), 0.0
    with tqdm(total=total, initial=done, desc="fit", unit="step", disable=not progress) as bar:
        for first in range(done, total, length):
            span = np.array([first, first + length, total, size], np.int32)
            chains, failed = _advance(
                key, problem, prior, data, folds, batch_size, dynamics, span, chains
            )
            position, failed = jax.device_get((chains["position"], failed))
            if 2 * first >= total:
                kept[first // length - num_kept], failures = position, failures + failed.mean()
            if failures > 0.01 * total / 2:
                raise ValueError(
                    "The gradient was often NaN or infinite. Check that the model's outputs are "
                    "finite for any weights, and suit the likelihood: logits, log rates, or a "
                    "noise above 0."
                )
            checkpoints.keep(first + length, first, total, (chains, kept))
            bar.update(length)
    problem, chains = problem._replace(mesh=None), jax.device_put(jax.device_get(chains))
    draws = _as_draws(problem, prior, data, kept)
    width = held_out_width(problem, draws, data, folds[:, :_SCORED_ROWS]) if has_classes else None
    return draws, width, chains


def layout(problem: Problem, prior: Prior, data: Examples) -> tuple[jax.Array, Any]:
    """For each coordinate of a chain whether it is a weight, and the function that names them."""
    x, y = data.inputs, data.targets
    zeros = prior.shapes(problem.likelihood, x, y.shape[-1] if y.ndim > 1 else 1)
    flat, unravel = ravel_pytree(zeros)
    return jnp.arange(len(flat)) >= len(ravel_pytree(zeros["factors"])[0]), unravel


@jit_arrays
def _start(
    key: jax.Array, problem: Problem, prior: Prior, data: Examples, count: int, chains: Any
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
    data: Examples,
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
        is_seen = jnp.ones(data.size + 1).at[fold].set(0)[:-1]
        shares = is_seen * size / (size - jnp.sum(fold >= 0))

        def loss_fn(position: jax.Array, index: jax.Array) -> Any:
            places = jnp.arange(batch_size)
            rows = ((index % size) * batch_size + places) % size
            batch = take(data, rows)
            params, gain, level = prior.network(problem.likelihood, unravel(position))
            outputs = problem.network.evaluate(params, None, batch.inputs)
            counts = jnp.where(size < batch_size, places < size, size / batch_size)
            return (counts * shares[rows]) @ problem.losses(outputs, batch, gain, level)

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
def _as_draws(problem: Problem, prior: Prior, data: Examples, kept: Any) -> Draws:
    _, unravel = layout(problem, prior, data)
    params, gain, level = jax.vmap(lambda z: prior.network(problem.likelihood, unravel(z)))(
        lax.collapse(kept, 0, 2)
    )
    return Draws(params, jnp.arange(len(gain)), gain, level, None)
