"""Marks a likelihood's place in a loss, so that a gradient can give its Gauss-Newton curvature.

While marking is on, `nll` keeps its value and changes its derivative. Every label that the loss
counts at all sends a random root of its Fisher matrix backwards, whatever factor the loss gave it.
The random key, a gain and some dials are placeholders in the trace, which `_curvature/traces.py`
fills: a key that was closed over would be the same at every step of an inner `scan` or `vmap`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

# Part of the key of JAX's caches, so that a `jit` inside a loss is traced again with its marks.
MARKING = jax.make_user_context(False)
KEY_WORDS, GAIN, DIALS = "vogn_key_words", "vogn_gain", "vogn_dials"


class Tally(NamedTuple):
    """Sums over the labels that a loss counts, free of its factors and of its other terms.

    Attributes:
        nll: Their negative log-likelihood.
        labels: Their number.
        unfitted: The number of those whose Gaussian noise is 1 only until it is fitted.
        squared_errors: The squared residuals of those.
    """

    nll: Any
    labels: Any
    unfitted: Any
    squared_errors: Any


def marked(
    nll: jax.Array,
    counted: jax.Array,
    probe: Callable[[jax.Array], jax.Array],
    unfitted_errors: jax.Array | None,
) -> jax.Array:
    """`nll`, with the derivative of `probe(key)`. All have one value for each label.

    The gain scales that derivative, and the derivative by the dials is the `Tally`.
    """
    nll = lax.stop_gradient(nll)
    # Whatever an inner `vmap` maps, it then maps the placeholders too.
    tied = jnp.isnan(nll).any()
    words = checkpoint_name(jnp.full(2, tied, jnp.uint32), KEY_WORDS)
    gain = checkpoint_name(tied.astype(nll.dtype), GAIN)
    dials = checkpoint_name(jnp.full(len(Tally._fields), tied, nll.dtype), DIALS)
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    is_unfitted = unfitted_errors is not None
    tally = Tally(nll, 1, is_unfitted, lax.stop_gradient(unfitted_errors) if is_unfitted else 0)
    surrogate = gain * probe(key) + sum(dials[i] * term for i, term in enumerate(tally))
    return _redirected(nll, jnp.where(counted, surrogate, 0))


@jax.custom_vjp
def _redirected(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    return value


_redirected.defvjp(
    lambda value, surrogate: (value, None),
    lambda _, cotangent: (None, (cotangent != 0).astype(cotangent.dtype)),
)
