"""Special functions, in forms that keep their digits in 32 bits."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

HALF_LOG_2PI = math.log(2 * math.pi) / 2
# Beyond this the incomplete gamma and beta functions lose their digits, and the cube root of a
# gamma variable is all but exactly normal (Wilson and Hilferty).
_LARGE_SHAPE = 500


def stirling_error(x: jax.Array) -> jax.Array:
    """What Stirling's formula lacks of log x!, for x above 0."""
    small, large = jnp.where(x < 8, x, 1), jnp.where(x < 8, 8, x)
    exact = special.gammaln(small + 1) - (small + 0.5) * jnp.log(small) + small - HALF_LOG_2PI
    inverse = 1 / large
    return jnp.where(x < 8, exact, inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260)))


def gamma_cdf(shape: jax.Array, x: jax.Array, *, upper: bool = False) -> jax.Array:
    """The probability that a gamma variable of unit scale is below `x`, or `upper`, above it."""
    is_large, is_positive = shape > _LARGE_SHAPE, x > 0
    inside = jnp.minimum(jnp.where(x <= 0, 1, x), 1e30)
    incomplete = special.gammaincc if upper else special.gammainc
    exact = incomplete(jnp.where(is_large, 1, shape), jnp.minimum(inside, 4 * _LARGE_SHAPE))
    z = (jnp.cbrt(inside / shape) - 1 + 1 / (9 * shape)) * 3 * jnp.sqrt(shape)
    share = jnp.where(is_large, special.ndtr(-z if upper else z), exact)
    return jnp.where(is_positive | jnp.isnan(share), share, float(upper))


def negative_binomial_cdf(counts: jax.Array, size: jax.Array, excess: jax.Array) -> jax.Array:
    """For a mean of `size * excess`, and a variance of `1 + excess` times that."""
    is_large, above = size > _LARGE_SHAPE, counts + 1
    # No count beyond this is ever met, and the incomplete beta function would overflow there.
    above = jnp.minimum(above, 100 * (size + 1) * (1 + excess))
    exact = special.betainc(jnp.where(is_large, 1, size), above, 1 / (1 + excess))
    # Paulson's form of the cube root, for a ratio of two gamma variables.
    root, a, b = jnp.cbrt(above / (size * excess)), 1 / (9 * size), 1 / (9 * above)
    normal = special.ndtr(((1 - b) * root - 1 + a) / jnp.sqrt(root**2 * b + a))
    return jnp.where(is_large, normal, exact)


def student_log_density(df: float, z: jax.Array) -> jax.Array:
    """Of Student's t with `df` degrees of freedom."""
    constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
    return constant - (df + 1) / 2 * jnp.log1p(z**2 / df)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def student_cdf(df: float, z: jax.Array) -> jax.Array:
    """Of Student's t with `df` degrees of freedom."""
    # One form is exact in the tails, and the other near 0, where its argument does not round to 1.
    is_tail, square = abs(z) > 1, lax.min(z**2, jnp.finfo(z.dtype).max)
    a, b = (jnp.where(is_tail, *x).astype(z.dtype) for x in ((df / 2, 0.5), (0.5, df / 2)))
    share = special.betainc(a, b, jnp.where(is_tail, df, square) / (df + square))
    beyond = jnp.where(is_tail, share, 1 - share) / 2
    return jnp.where(z > 0, 1 - beyond, beyond)


@student_cdf.defjvp
def _student_cdf_jvp(
    df: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return student_cdf(df, *primals), tangents[0] * jnp.exp(student_log_density(df, *primals))
