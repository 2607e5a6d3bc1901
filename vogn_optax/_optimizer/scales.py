"""The scale of each leaf: the unit of its step, of its decay and of its prior in `auto_vogn`."""

import math

import jax
import jax.numpy as jnp

from vogn_optax._distributions.layout import matrix_shape
from vogn_optax._optimizer.leaves import FirstPrior, Leaf
from vogn_optax._util.devices import compiler_sharded
from vogn_optax._util.grouping import leafwise

# An anchor is the precision of a prior with this many times the squared first scale as variance.
# Stored states hold anchors, so this number stays.
BREADTH = 8.0
# Values whose spread is below this share of their mean are a constant, such as a norm's gains.
_CONSTANT_SPREAD = 0.1
# Training makes a matrix's rows and columns differ in norm. Fresh draws score 1 at most, and the
# matrices of MiniLM and distilgpt2 score 6 and more.
_LEAST_UNEVENNESS = 2.0
# The changes of pretrained matrices add up in the output, so together they get this much of one
# matrix's step.
_PRETRAINED_SHARE = 0.25
# A new head beside them must not outrun the features that it reads.
_HEAD_SHARE = 0.5
# On frozen weights, what is new has to supply the whole answer, in a short run.
_ADAPTER_SHARE = 2.0
# Noise alone gives the momentum this agreement at a batch of one example.
_CLEAR_AGREEMENT = 0.25


def first_priors(
    leaves: list[Leaf], values: list[jax.Array], coldness: jax.Array
) -> list[FirstPrior]:
    """Each leaf's prior, from its first values and its `prior_mean`: δ = `coldness` / scale²."""
    # Under `jit` they are constants, and the compiler would take seconds to reduce each itself.
    centres = jax.lax.optimization_barrier([leaf.first.mean for leaf in leaves])
    found = _inspect(zip(values, centres, strict=True))
    matrices = sum(
        is_pretrained * matrix_shape(x.shape)[0] * (x.ndim > 1)
        for x, (*_, is_pretrained) in zip(values, found, strict=True)
    )
    shared = _PRETRAINED_SHARE / jnp.maximum(matrices, 1)
    alone = _ADAPTER_SHARE if any(leaf.first.mean is not None for leaf in leaves) else 1
    priors = []
    for x, (centre, scale, is_pretrained) in zip(values, found, strict=True):
        share = jnp.where(matrices > 0, jnp.where(is_pretrained, shared, _HEAD_SHARE), alone)
        unit = (share.astype(x.dtype) * scale) ** -2
        priors.append(FirstPrior(centre, coldness.astype(x.dtype) * unit, unit / BREADTH))
    return priors


def present_scale(
    leaf: Leaf, mean: jax.Array, centred_share: float, agreement: jax.Array | None = None
) -> jax.Array:
    """The first scale, or more if the leaf has gone far from its centre.

    It grows as the root of the distance, which reaches a far solution and yet cannot run away.
    While the examples agree on the way, it grows as the distance itself.
    Under a stated prior no anchor is stored, and a leaf with a `prior_mean` takes `centred_share`.
    """
    centre, _, anchor = leaf.first
    assert centre is not None
    first: jax.Array | float
    if anchor is None:
        first = _usual_scale(mean.shape) * (centred_share if centre.ndim else 1)
    else:
        first = jax.lax.rsqrt(BREADTH * anchor)
    distance = root_mean_square(jnp.asarray(mean, leaf.curvature.dtype) - centre)
    scale = jnp.sqrt(first * jnp.maximum(first, distance / 2))
    if agreement is None:
        return scale
    return scale * (scale / first) ** jnp.clip(agreement / _CLEAR_AGREEMENT - 1, 0, 1)


def decay_scale(scale: jax.Array, shape: tuple[int, ...], is_fine_tuned: bool) -> jax.Array:
    """The unit of the decay. The short steps of fine-tuning must not make that stronger."""
    return jnp.maximum(scale, is_fine_tuned * _ADAPTER_SHARE * _usual_scale(shape))


def root_mean_square(x: jax.Array) -> jax.Array:
    """0 for an empty array."""
    return jnp.sqrt(jnp.sum(x * x) / max(x.size, 1))


def _usual_scale(shape: tuple[int, ...]) -> float:
    """The least that an initialiser of variance 1 / fan-in gives, whichever axis is the input."""
    return max(*matrix_shape(shape)[1:], 1) ** -0.5


@leafwise
def _inspect(values: jax.Array, given: jax.Array | None) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The leaf's centre, its scale, and whether it is pretrained."""
    level, spread = _level_and_spread(values)
    scale = jnp.maximum(spread, _usual_scale(values.shape))
    if given is None:
        is_constant = spread <= _CONSTANT_SPREAD * abs(level)
        return jnp.where(is_constant, level, 0), scale, jnp.zeros((), bool)
    is_pretrained = jnp.max(given, initial=-jnp.inf) > jnp.min(given, initial=jnp.inf)
    if given.ndim > 1 and given.size:
        is_pretrained &= compiler_sharded(_is_uneven, level)(given)
    return given, scale, is_pretrained


def _level_and_spread(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    level = jnp.sum(x) / max(x.size, 1)
    return level, root_mean_square(x - level)


def _is_uneven(x: jax.Array) -> jax.Array:
    """Whether the norms of the rows and columns vary more than those of a fresh draw."""
    stack, rows, columns = matrix_shape(x.shape)
    squares = x.reshape(stack, rows, columns) ** 2
    squares /= squares.mean((1, 2), keepdims=True)
    # For normal draws this is a chi-square over its degrees of freedom.
    total = rows * jnp.sum((squares.mean(1) - 1) ** 2) + columns * jnp.sum(
        (squares.mean(2) - 1) ** 2
    )
    freedom = stack * (rows + columns)
    return total / (2 * freedom) > _LEAST_UNEVENNESS + 3 * math.sqrt(2 / freedom)
