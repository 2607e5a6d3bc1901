"""The likelihoods of positive amounts and of counts. Their outputs are logarithms of means.

The textbook densities subtract large terms, which in 32 bits leaves no digit for a count of a
million. These take Stirling's formula out first, as Loader (2000) does.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jax.typing import ArrayLike

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._distributions.likelihoods.outputs import (
    Noisy,
    as_array,
    in_shape_of,
    is_pair,
    one_for_each,
)
from vogn_optax._distributions.likelihoods.real import WithNoise
from vogn_optax._distributions.likelihoods.special import (
    HALF_LOG_2PI,
    gamma_cdf,
    negative_binomial_cdf,
    stirling_error,
)
from vogn_optax._distributions.noise import random_signs
from vogn_optax._jaxpr.ranges import Range
from vogn_optax._util.trees import Tree, widen

# Up to this level, counts are exactly Poisson's.
_POISSON_LEVEL = 1.005


@dataclasses.dataclass(frozen=True, eq=False)
class Gamma(WithNoise):
    """Amounts above 0, such as prices. The outputs are log means, or a pair (log means, noise).

    The noise is the standard deviation as a share of the mean, so the shape is 1 / noise².

    Attributes:
        noise: A known share, or one for each output. Without it or a pair, it is 1 until it is
            fitted.
        ignore: A target to leave out, if any.

    Examples:
        >>> print(vo.likelihoods.Gamma(1.0).nll(jnp.zeros(2), jnp.array([1.0, 3.0])).round(2))
        [1. 3.]
    """

    takes_logs = True
    _CENTRES = "log means"

    def log_density(self, outputs: Noisy, targets: jax.Array) -> jax.Array:
        """The log-density of each target."""
        log_means, noise = outputs
        log_targets, shape = jnp.log(widen(targets)), noise**-2
        constant = stirling_error(shape) + jnp.log(noise) + HALF_LOG_2PI
        return -shape * _deviance(log_targets - log_means) - log_targets - constant

    def sample(self, key: jax.Array, outputs: Tree) -> jax.Array:
        """An amount for each mean."""
        log_means, noise = self._read(outputs)
        return jnp.exp(log_means) * noise**2 * jax.random.gamma(key, noise**-2, dtype=noise.dtype)

    def mean(self, outputs: Tree) -> jax.Array:
        """The means."""
        return jnp.exp(self._centres(outputs))

    def variance(self, outputs: Tree) -> jax.Array:
        """The square of the noise times the mean."""
        return (self._read(outputs).noise * self.mean(outputs)) ** 2

    def cdf(self, outputs: Tree, targets: jax.Array) -> jax.Array:
        """The probability of a target that is at most `targets`."""
        shape = self._read(outputs).noise ** -2
        return gamma_cdf(shape, shape * (targets / self.mean(outputs)))

    def level_from_normal(self, z: jax.Array) -> jax.Array:
        """A noise that is most likely a quarter of the mean."""
        return 0.25 * jnp.exp(1.5 * z) if self.fits_noise else jnp.ones_like(z)

    def level_range(self, targets: np.ndarray | None = None) -> tuple[float, float]:
        """The noise is a share, so its range is the same in any units."""
        return 2.0**-10, 2.0**6

    def level_in_units(self, level: jax.Array, unit: jax.Array) -> jax.Array:
        """The same level, since the noise is a share."""
        return level

    def rescaled(self, outputs: Tree, shift: ArrayLike, unit: ArrayLike) -> Noisy:
        """The log means in the targets' units. Amounts are never shifted."""
        log_means, noise = in_shape_of(self._read(outputs), unit)
        return Noisy(log_means + jnp.log(unit), noise)

    def smoothed(self, draws: Tree) -> Noisy:
        """The draws, with half of the variance of their means moved into the noise."""
        log_means, noise = self._read_draws(draws)
        log_centre = jax.nn.logsumexp(log_means, 0) - jnp.log(len(log_means) * 1.0)
        means = jnp.exp(log_means - log_centre)
        means, stddevs = super().smoothed(Noisy(means, noise * means))
        return Noisy(log_centre + jnp.log(means), stddevs / means)

    def check_range(self, found: Tree) -> None:
        """Refuses means."""
        if (found[0] if is_pair(found) else found) is Range.POSITIVE:
            raise ValueError("The model gives means, but Gamma takes their logs. Apply jnp.log.")

    def _valid(self, outputs: Tree, targets: jax.Array) -> tuple[jax.Array, str]:
        return jnp.isfinite(targets) & (targets > 0), "be amounts above 0"

    def _scaling(self, targets: np.ndarray) -> tuple[float, float]:
        logs = np.log(targets[targets > 0])
        return 0.0, np.exp(logs.mean()) if logs.size else 1.0

    def _information(self, noise: jax.Array) -> tuple[Any, Any]:
        shape = noise**-2
        exact = 4 * shape * (shape * special.polygamma(1, shape) - 1)
        return 1.0, jnp.where(shape < 20, exact, 2 + 2 / (3 * shape))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Poisson(Likelihood):
    """Counts. The outputs are the logarithms of their rates.

    Its level is a factor of 1 or more on the noise, for counts that scatter more than Poisson's:
    they are then negative binomial, with the same mean and a variance of level² times the mean.
    `fit` and `calibrate` learn it. The curvature is then the mean over level², as in quasi-Poisson
    regression.

    Attributes:
        ignore: The label to leave out.

    Examples:
        >>> print(vo.likelihoods.Poisson().nll(jnp.zeros(2), jnp.array([0, 1])).round(2))
        [1. 1.]
    """

    ignore: float | None = -100
    takes_logs = True

    def log_density(self, outputs: Tree, targets: jax.Array) -> jax.Array:
        """The log-probability of each count."""
        log_rates, is_zero = _log_rates(outputs), targets == 0
        counts = jnp.where(is_zero, 1, widen(targets))
        log_ratio = jnp.where(is_zero, 0, log_rates - jnp.log(counts))
        constant = stirling_error(counts) + jnp.log(counts) / 2 + HALF_LOG_2PI
        plain = jnp.where(is_zero, -jnp.exp(log_rates), -counts * _deviance(log_ratio) - constant)
        if not isinstance(outputs, Noisy):
            return plain
        is_spread, excess, size = _dispersion(outputs)
        # In the binomial of `size` successes and `counts` failures, the logarithm of the expected
        # number of each over its true number.
        log_ratio = jnp.clip(log_ratio, -60, 60)
        successes = jnp.log1p(excess / (1 + excess) * jnp.expm1(-log_ratio))
        failures = jnp.log1p(jnp.expm1(log_ratio) / (1 + excess))
        spread = -size * _deviance(successes) - counts * _deviance(failures) - constant
        spread += (
            stirling_error(size + counts) - stirling_error(size) - jnp.log1p(counts / size) / 2
        )
        return jnp.where(is_spread, jnp.where(is_zero, -size * jnp.log1p(excess), spread), plain)

    def sample(self, key: jax.Array, outputs: Tree) -> jax.Array:
        """A count for each rate."""
        rates = self.mean(outputs)
        if isinstance(outputs, Noisy):
            is_spread, excess, size = _dispersion(outputs)
            key, other = jax.random.split(key)
            rates = jnp.where(is_spread, excess * jax.random.gamma(other, size), rates)
        return jax.random.poisson(key, rates)

    def mean(self, outputs: Tree) -> jax.Array:
        """The rates."""
        return jnp.exp(_log_rates(self._read(outputs)))

    def variance(self, outputs: Tree) -> jax.Array:
        """The rates times the square of the level."""
        is_spread, excess, _ = _dispersion(self.at_level(outputs, 1.0))
        return self.mean(outputs) * jnp.where(is_spread, 1 + excess, 1)

    def cdf(self, outputs: Tree, targets: jax.Array) -> jax.Array:
        """The probability of a count that is at most `targets`."""
        rates = self.mean(outputs)
        counts = jnp.floor(jnp.maximum(widen(targets), 0))
        share = gamma_cdf(counts + 1, rates, upper=True)
        if isinstance(outputs, Noisy):
            is_spread, excess, size = _dispersion(outputs)
            share = jnp.where(is_spread, negative_binomial_cdf(counts, size, excess), share)
        return share * (targets >= 0)

    def at_level(self, outputs: Tree, level: ArrayLike) -> Noisy:
        """The pair of the log rates and the factor on their noise."""
        log_rates = _log_rates(self._read(outputs))
        noise = outputs.noise if isinstance(outputs, Noisy) else jnp.ones_like(log_rates)
        return Noisy(log_rates, noise * level)

    def level_from_normal(self, z: jax.Array) -> jax.Array:
        """A variance that is most likely a little above the mean, but may be far above it."""
        return jnp.sqrt(1 + jnp.exp(2.5 * z - 2))

    def level_range(self, targets: np.ndarray | None = None) -> tuple[float, float]:
        """Counts never scatter less than Poisson's."""
        return 1.0, 2.0**8

    def level_score(
        self, outputs: Tree, targets: ArrayLike, mask: ArrayLike | None = None
    ) -> jax.Array:
        """At a level of 1 it is the derivative from above, so that the level can leave 1."""
        log_rates, noise = self.at_level(outputs, 1.0)
        just_spread = jnp.maximum(noise, _POISSON_LEVEL**2)
        return super().level_score(Noisy(log_rates, just_spread), targets, mask)

    def rescaled(self, outputs: Tree, shift: ArrayLike, unit: ArrayLike) -> Noisy:
        """The log rates for `unit` times the mean. Counts are never shifted."""
        log_rates, noise = in_shape_of(self.at_level(outputs, 1.0), unit)
        return Noisy(log_rates + jnp.log(unit), noise)

    def check_range(self, found: Tree) -> None:
        """Refuses rates."""
        if found is Range.POSITIVE:
            raise ValueError("The model gives rates, but Poisson takes their logs. Apply jnp.log.")

    def _read(self, outputs: Tree) -> Tree:
        return outputs if isinstance(outputs, Noisy) else as_array(outputs, "log rates")

    def _match(self, outputs: Tree, targets: jax.Array) -> tuple[Tree, tuple[int, ...]]:
        return one_for_each(outputs, targets, "log rates")

    def _valid(self, outputs: Tree, targets: jax.Array) -> tuple[jax.Array, str]:
        return jnp.isfinite(targets) & (targets >= 0), "be counts of 0 or more"

    def _scaling(self, targets: np.ndarray) -> tuple[float, float]:
        # Half a count more keeps the rate above 0 if every count is.
        return 0.0, (np.maximum(targets, 0).sum() + 0.5) / len(targets)

    def _probe(self, key: jax.Array, outputs: Tree) -> jax.Array:
        log_rates, noise = self.at_level(outputs, 1.0)
        root = jnp.exp(log_rates / 2) / jnp.maximum(noise, 1) * random_signs(key, log_rates)
        return lax.stop_gradient(root) * log_rates

    def _quantile(self, draws: Tree, level: jax.Array) -> jax.Array:
        # A count's quantile is a staircase, so its slope is 0. Bisection may give -0 for 0.
        return abs(jnp.round(super()._quantile(*lax.stop_gradient((draws, level)))))


def _deviance(log_ratio: jax.Array) -> jax.Array:
    """r − 1 − log r for a ratio r, which is 0 at r = 1 and positive elsewhere."""
    return jnp.expm1(log_ratio) - log_ratio


def _log_rates(outputs: Tree) -> jax.Array:
    return outputs.centre if isinstance(outputs, Noisy) else outputs


def _dispersion(outputs: Noisy) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Where counts are negative binomial, their variance over their mean less 1, and their size."""
    is_spread = outputs.noise > _POISSON_LEVEL
    excess = jnp.where(is_spread, outputs.noise**2 - 1, 1)
    # The bound keeps the branch that is not taken, and so the gradient, finite at a rate of 0.
    return is_spread, excess, jnp.exp(jnp.maximum(outputs.centre, -40)) / excess
