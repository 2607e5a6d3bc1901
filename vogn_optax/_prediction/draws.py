"""The draws of the weights that a fitted model keeps, and their outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from vogn_optax._data.scaling import Scaling
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._distributions.operations import sample
from vogn_optax._distributions.protocol import Distribution
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import Tree, take, unflatten_like

# Up to so many inputs, all draws run at once. Beyond that, one draw's activations are enough.
_FEW_INPUTS = 16


class Draws(NamedTuple):
    """Equally likely functions. A member's weight in the mixture is its share of them.

    Attributes:
        params: Each draw's weights, stacked.
        member: For each draw, its place in `state` and `tangent_at`.
        gain: For each draw, the factor on a regression's means.
        level: For each draw, the temperature or the factor on the noise.
        state: Each member's state, stacked.
        tangent_at: If not None, each member's weights. A draw is then the derivative of the
            network at those weights, in the direction of `params`.
    """

    params: Tree
    member: jax.Array
    gain: jax.Array
    level: jax.Array
    state: Tree
    tangent_at: Tree = None

    def take(self, rows: jax.Array) -> "Draws":
        """Some of the draws."""
        return Draws._make([*take(self[:4], rows), *self[4:]])


def plain_evaluate(apply_fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """`evaluate(params, state, inputs)`, of `apply_fn(params, inputs)` or with a state after it."""
    return Partial(_evaluate, apply_fn)


@jit_arrays
def stack(trees: list[Tree]) -> Tree:
    """The trees as one, with a new first axis."""
    leaves = zip(*map(jax.tree.leaves, trees), strict=True)
    return unflatten_like(trees[0], [jnp.stack(group) for group in leaves])


@jit_arrays
def unstack(tree: Tree, count: int) -> list[Tree]:
    """The `count` trees that `stack` was given."""
    return [take(tree, index) for index in range(count)]


@jit_arrays
def draws_from(key: jax.Array, qs: Distribution, state: Tree, level: Any, count: int) -> Draws:
    """`count` draws in all, from each of the stacked posteriors `qs` in turn."""
    member = jnp.arange(count) % len(level)
    params = lax.map(
        lambda pair: sample(pair[0], take(qs, pair[1])), (jax.random.split(key, count), member)
    )
    return Draws(params, member, jnp.ones(count), level[member], state)


def outputs_of(
    evaluate: Callable[..., Tree],
    likelihood: Likelihood,
    scaling: Scaling,
    draws: Draws,
    x: Tree,
) -> Tree:
    """Every draw's outputs at the scaled `x`, less the targets' shift: (samples, inputs, ...)."""

    def one(draw: tuple[Any, ...]) -> Tree:
        params, member, gain, level = draw
        state, at = take((draws.state, draws.tangent_at), member)
        if at is None:
            outputs = evaluate(params, state, x)
        else:
            # The terms of this derivative cancel to many digits, which TensorFloat-32 lacks.
            with jax.default_matmul_precision("highest"):
                outputs = jax.jvp(lambda p: evaluate(p, state, x), (at,), (params,))[1]
        return scaling.outputs(likelihood, outputs, gain, level)

    rows = jax.tree.leaves(x)[0].shape[0]
    # Mapped over their kernels, convolutions become grouped ones, which are slow.
    is_dense = all(leaf.ndim <= 3 for leaf in jax.tree.leaves(draws.params))
    if isinstance(rows, int) and rows <= _FEW_INPUTS and is_dense:
        return jax.vmap(one)(draws[:4])
    return lax.map(one, draws[:4])


def _evaluate(apply_fn: Any, params: Tree, state: Tree, inputs: Tree) -> Tree:
    return apply_fn(params, inputs) if state is None else apply_fn(params, inputs, state)
