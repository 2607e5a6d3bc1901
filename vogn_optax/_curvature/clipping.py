"""The moments of gradients that are clipped one example at a time."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from vogn_optax._curvature.engine import BatchGradient
from vogn_optax._distributions.basis import Basis
from vogn_optax._util.devices import cast_to_varying
from vogn_optax._util.trees import Tree

# A method of `BatchGradient` that gives the weighted sums of g, of g² and of the extras.
Reduce = Callable[[BatchGradient, Sequence[Basis | None]], tuple[Tree, Tree, Tree]]


def clipped_moments(
    reduce: Reduce, gradient: BatchGradient, bases: Sequence[Basis | None], bound: jax.Array
) -> tuple[Tree, Tree, Tree]:
    """`reduce`, as if each example's gradient had been shortened to a norm of `bound` at most.

    No gradient is ever held. The sum of ĥ is Σᵢ sharesᵢ ‖gᵢ‖², so its derivative by the shares is
    the squared norms, and a factor on gᵢ is that factor on its share of ĝ and its square on that of
    ĥ. The compiler merges the three runs through the model, and drops the sums that go unused.
    """
    shares = cast_to_varying(gradient.shares, gradient.example_axes())
    # A rotation changes neither a norm nor ĝ.
    unrotated = [None] * len(bases)

    def squares(shares: jax.Array) -> tuple[Tree, Tree]:
        return reduce(gradient.with_shares(shares), unrotated)[1:]

    curvature, by_example, extras = jax.vjp(squares, shares, has_aux=True)
    (squared_norms,) = by_example(jax.tree.map(jnp.ones_like, curvature))
    norms = jnp.sqrt(jnp.maximum(squared_norms, 0))
    # A factor of 0 would hide an overflow, for which the optimizer skips the step and counts it.
    factors = jnp.where(jnp.isfinite(norms), jnp.minimum(bound / norms, 1), jnp.nan)
    factors = jnp.where(shares == 0, 0, jnp.where(bound > 0, factors, jnp.nan)).astype(shares.dtype)
    first = reduce(gradient.with_shares(shares * factors), unrotated)[0]
    second = reduce(gradient.with_shares(shares * factors**2), bases)[1]
    return first, second, extras
