"""Marks a likelihood's place in a loss, so that a gradient can give its Gauss-Newton curvature.

While marking is on, `nll` keeps its value and changes its derivative. Each label sends backwards a
random root of its Fisher matrix, times the root of the weight that the loss gives that label.
The random key and two more inputs are placeholders in the trace, which `_curvature/traces.py`
fills: a key that was closed over would be the same at every step of an inner `scan` or `vmap`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._jaxpr.placeholders import placeholder
from vogn_optax._util.trees import Tree

# Part of the key of JAX's caches, so that a `jit` inside a loss is traced again with its marks.
MARKING = jax.make_user_context(False)
# The placeholders: the key, a factor on the root, and zeros whose gradient holds the `LabelSums`.
KEY_WORDS, GAIN, COUNTERS = "key words", "gain", "counters"
# The loss is differentiated with this factor. The marks undo it, and its other terms vanish.
FAINT = 2.0**-64


class LabelSums(NamedTuple):
    """Sums over the labels that a loss counts, each times the weight that the loss gives it.

    Attributes:
        nll: Their negative log-likelihood.
        labels: Their number.
        unfitted: The number of those whose Gaussian noise is 1 only until it is fitted.
        squared_errors: The squared residuals of those.
        weights: Their weights.
    """

    nll: Any
    labels: Any
    unfitted: Any
    squared_errors: Any
    weights: Any

    @property
    def unit(self) -> Any:
        """The weight that stands for one whole label: Σ w² / Σ w, as in Kish's sample size.

        So a factor on the whole loss changes nothing, and labels of tiny weight count for none.
        """
        is_empty = self.weights == 0
        return (self.weights + is_empty) / (self.labels + is_empty)


NUM_COUNTERS = len(LabelSums._fields) + 1


def marked(
    nll: jax.Array,
    counted: jax.Array,
    outputs: Tree,
    probe: Callable[[jax.Array], jax.Array],
    unfitted_errors: jax.Array | None,
) -> jax.Array:
    """`nll`, with the derivative of `probe(key)`. Those have one value for each label.

    The last counter takes a fingerprint of `outputs`, which shows the calls that share them.
    """
    nll, outputs, unfitted_errors = lax.stop_gradient((nll, outputs, unfitted_errors))
    # Whatever an inner `vmap` maps, it then maps the placeholders too.
    tied = jnp.isnan(nll).any()
    words = placeholder(jnp.full(2, tied, jnp.uint32), KEY_WORDS)
    gain = placeholder(tied.astype(nll.dtype), GAIN)
    counters = placeholder(jnp.full(NUM_COUNTERS, tied, nll.dtype), COUNTERS)
    root = gain * probe(jax.random.wrap_key_data(words, impl="threefry2x32"))
    terms: tuple[Any, ...] = (nll, 1) if unfitted_errors is None else (nll, 1, 1, unfitted_errors)
    sums = sum(counters[i] * term for i, term in enumerate(terms))
    by_power = root, sums, counters[-2]
    fingerprint = counters[-1] * sum(map(_fingerprint, jax.tree.leaves(outputs)))
    by_label = (jnp.broadcast_to(jnp.where(counted, x, 0), nll.shape) for x in by_power)
    return _redirected(nll, *by_label, fingerprint.astype(nll.dtype))


def _fingerprint(x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.arctan(x.ravel()) * jnp.cos(jnp.arange(x.size, dtype=x.dtype)))


@jax.custom_vjp
def _redirected(value: jax.Array, *surrogates: jax.Array) -> jax.Array:
    return value


def _backward(fingerprint: jax.Array, cotangent: jax.Array) -> tuple[Any, ...]:
    # Without the bound, XLA would square the two factors apart, to 0 and infinity.
    weight = jnp.minimum(abs(cotangent) / FAINT, 2.0**60)
    return None, jnp.sqrt(weight), weight, weight**2, jnp.ones_like(fingerprint)


_redirected.defvjp(lambda value, *surrogates: (value, surrogates[-1]), _backward)
