"""The likelihoods of real numbers that scatter about a centre: Gaussian, and with heavy tails."""

import dataclasses
import math
from typing import Any, ClassVar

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
from vogn_optax._distributions.likelihoods.special import (
    HALF_LOG_2PI,
    student_cdf,
    student_log_density,
)
from vogn_optax._distributions.noise import random_signs
from vogn_optax._util.checks import check_number, require
from vogn_optax._util.trees import Tree, is_traced, widen

_NEGATIVE_NOISE = (
    "The noise must be a standard deviation above 0, with no NaN. For a log-variance v, give "
    "jnp.exp(v / 2)."
)


class Continuous(Likelihood):
    """What the likelihoods with a density share: a level that multiplies their noise."""

    is_continuous = True

    def level_from_normal(self, z: jax.Array) -> jax.Array:
        """A noise that is most likely a fifth of the targets' spread, but may be far from that."""
        return 0.2 * jnp.exp(2 * z) if self.fits_noise else jnp.ones_like(z)

    def level_range(self, targets: np.ndarray | None = None) -> tuple[float, float]:
        """It takes in both a factor near 1 on the model's own noise, and the targets' units."""
        scaling = None if targets is None else self.target_scaling(np.ravel(targets))
        unit = 1.0 if scaling is None else float(scaling[1])
        return min(unit * 2.0**-14, 2.0**-8), max(unit * 4, 2.0**8)

    def _robust_scaling(self, targets: np.ndarray) -> tuple[float, float]:
        """`_scaling` of the targets, with the outer twentieth at each end moved to its edge."""
        lower, upper = np.quantile(targets, [0.05, 0.95], method="nearest")
        return Likelihood._scaling(self, targets.clip(lower, upper) if lower < upper else targets)


@dataclasses.dataclass(frozen=True, eq=False)
class WithNoise(Continuous):
    """The outputs are centres, or a pair (centres, noise). The noise may be stated instead."""

    noise: Any = None
    ignore: float | None = dataclasses.field(default=None, kw_only=True)
    _CENTRES: ClassVar[str] = "means"

    def __post_init__(self) -> None:
        if self.noise is None:
            return
        if is_traced(self.noise):
            raise TypeError(
                "noise must be a constant. Give a learnt one with the outputs: "
                f"{type(self).__name__}().nll((means, noise), targets)."
            )
        noise = np.asarray(self.noise, float)
        if noise.ndim > 1 or not (np.isfinite(noise) & (noise > 0)).all():
            raise ValueError(f"noise must be a number above 0, or a row of them, got {self.noise}.")
        object.__setattr__(self, "noise", tuple(noise.tolist()) if noise.ndim else float(noise))

    @property
    def fits_noise(self) -> bool:
        """Whether no noise is stated."""
        return self.noise is None

    def mean(self, outputs: Tree) -> jax.Array:
        """The means."""
        return self._centres(outputs)

    def at_level(self, outputs: Tree, level: ArrayLike) -> Noisy:
        """The pair of the centres and `level` times their noise."""
        centres, noise = self._read(outputs)
        return Noisy(centres, noise * level)

    def level_in_units(self, level: jax.Array, unit: jax.Array) -> jax.Array:
        """A fitted noise in the targets' units, or the factor on a stated one."""
        return level.reshape(unit.shape if level.ndim else ()) * unit if self.fits_noise else level

    def rescaled(self, outputs: Tree, shift: ArrayLike, unit: ArrayLike) -> Noisy:
        """The means and the noise in the targets' units, which a stated noise is in already."""
        means, noise = in_shape_of(self._read(outputs), unit)
        return Noisy(shift + unit * means, noise * unit if self.fits_noise else noise)

    def with_gain(self, outputs: Tree, gain: ArrayLike) -> Noisy:
        """The pair of `gain` times the centres, and their noise."""
        centres, noise = self._read(outputs)
        return Noisy(centres * gain, noise)

    def split_noise(self, shape: tuple[int, ...]) -> tuple[Likelihood, np.ndarray | None]:
        """Refuses a noise for each example, which weights can stand for only if it is Gaussian."""
        if self._has_noise_of_examples(shape):
            raise ValueError(
                f"Only Normal takes a noise for each example. For {type(self).__name__}, put it "
                "among the inputs, and let the model return the pair (means, noise)."
            )
        return self, None

    def smoothed(self, draws: Tree) -> Noisy:
        """The draws, with half of the variance of their means moved into the noise."""
        means, noise = self._read_draws(draws)
        centre = means.mean(0)
        return Noisy(centre + (means - centre) * 0.5**0.5, jnp.sqrt(noise**2 + means.var(0) / 2))

    def relative_variance(self, draws: Tree) -> jax.Array:
        """The variance of the centres over that of the noise."""
        centres, noise = self._read(draws)
        return centres.var(0, ddof=len(centres) > 1) / jnp.maximum(jnp.mean(noise**2, 0), 1e-30)

    def _has_noise_of_examples(self, shape: tuple[int, ...]) -> bool:
        count, outputs = np.size(self.noise), shape[-1] if len(shape) > 1 else 1
        if count not in (1, outputs, shape[0]):
            raise ValueError(
                f"noise has {count} values, for targets of shape {shape}. Give one in all, one "
                "for each output, or one for each example."
            )
        return count not in (1, outputs)

    def _centres(self, outputs: Tree) -> jax.Array:
        return widen(outputs[0]) if is_pair(outputs) else as_array(outputs, self._CENTRES)

    def _z_scores(self, outputs: Tree, targets: jax.Array) -> jax.Array:
        means, noise = self._read(outputs)
        # With less noise than rounding has, a quantile would have no density to take its slope by.
        least = lax.stop_gradient(abs(means)) * jnp.finfo(means.dtype).eps + 1e-18
        return (widen(targets) - means) / jnp.maximum(noise, least)

    def _read(self, outputs: Tree) -> Noisy:
        if isinstance(outputs, Noisy):
            return outputs
        if is_pair(outputs) and self.noise is not None:
            raise ValueError(
                f"The noise is both stated and among the outputs. Use {type(self).__name__}()."
            )
        means = self._centres(outputs)
        noise = widen(outputs[1]) if is_pair(outputs) else jnp.asarray(self.noise or 1, means.dtype)
        if noise.size == 1:
            noise = noise.reshape(())
        if noise.ndim > means.ndim or any(
            n not in (1, m) for n, m in zip(noise.shape[::-1], means.shape[::-1], strict=False)
        ):
            remedy = "Reshape it."
            if self.noise is not None:
                remedy = "Give a noise for each example with the outputs, as a pair (means, noise)."
            raise ValueError(
                f"The noise must be a number or have the axes of the means, {means.shape}, got "
                f"{noise.shape}. {remedy}"
            )
        return Noisy(means, jnp.broadcast_to(noise, means.shape))

    def _read_draws(self, draws: Tree) -> Noisy:
        if is_pair(draws) and not jnp.ndim(draws[1]):
            draws = draws[0], jnp.full(len(draws[0]), draws[1])
        centres, noise = super()._read_draws(draws)
        require(~jnp.any(noise < 0), _NEGATIVE_NOISE)
        return Noisy(centres, jnp.where(noise < 0, jnp.nan, noise))

    def _match(self, outputs: Tree, targets: jax.Array) -> tuple[Tree, tuple[int, ...]]:
        return one_for_each(outputs, targets, self._CENTRES)

    def _invalid_outputs(self, outputs: Noisy) -> dict[str, jax.Array]:
        return {_NEGATIVE_NOISE: outputs.noise <= 0}

    def _information(self, noise: jax.Array) -> tuple[Any, Any]:
        """The Fisher information in centre / noise, and in log noise. The two are orthogonal."""
        raise NotImplementedError

    def _probe(self, key: jax.Array, outputs: Noisy) -> jax.Array:
        centres, noise = outputs
        fixed = lax.stop_gradient(noise)
        of_centre, of_noise = self._information(fixed)
        signs = [random_signs(key, centres) for key in jax.random.split(key)]
        return (of_centre**0.5 * signs[0] * centres + of_noise**0.5 * signs[1] * noise) / fixed


@dataclasses.dataclass(frozen=True, eq=False)
class Normal(WithNoise):
    """Real numbers with Gaussian noise. The outputs are the means, or a pair (means, noise).

    A pair's noise is a standard deviation that broadcasts to the means. It may be learnt, and may
    depend on the input.

    Attributes:
        noise: A known standard deviation, or one for each output along the last axis. For `fit`
            it may also be one for each example. Without it or a pair, the noise is 1 until it is
            fitted.
        ignore: A target to leave out, if any.

    Examples:
        >>> stated = vo.likelihoods.Normal(0.5).nll(jnp.zeros(2), jnp.ones(2))
        >>> learnt = vo.likelihoods.Normal().nll((jnp.zeros(2), jnp.array(0.5)), jnp.ones(2))
        >>> print(stated.round(2), learnt.round(2))
        [2.23 2.23] [2.23 2.23]
    """

    def log_density(self, outputs: Noisy, targets: jax.Array) -> jax.Array:
        """The log-density of each target."""
        means, noise = outputs
        return -(((widen(targets) - means) / noise) ** 2) / 2 - HALF_LOG_2PI - jnp.log(noise)

    def sample(self, key: jax.Array, outputs: Tree) -> jax.Array:
        """The means plus noise."""
        means, noise = self._read(outputs)
        return means + noise * jax.random.normal(key, means.shape, means.dtype)

    def variance(self, outputs: Tree) -> jax.Array:
        """The square of the noise."""
        return self._read(outputs).noise ** 2

    def cdf(self, outputs: Tree, targets: jax.Array) -> jax.Array:
        """The probability of a target that is at most `targets`."""
        return special.ndtr(self._z_scores(outputs, targets))

    def split_noise(self, shape: tuple[int, ...]) -> tuple[Likelihood, np.ndarray | None]:
        """The noise of the examples' mean precision, and each one's precision over that mean."""
        if not self._has_noise_of_examples(shape):
            return self, None
        precisions = np.asarray(self.noise) ** -2
        typical = dataclasses.replace(self, noise=precisions.mean() ** -0.5)
        return typical, precisions / precisions.mean()

    def _has_unfitted_noise(self, outputs: Tree) -> bool:
        return self.noise is None and not is_pair(outputs)

    def _information(self, noise: jax.Array) -> tuple[Any, Any]:
        return 1.0, 2.0


@dataclasses.dataclass(frozen=True, eq=False)
class StudentT(WithNoise):
    """Real numbers of which a few are wild. The outputs are the means, or a pair (means, noise).

    The further a target lies from the rest, the less it pulls on the fit.

    Attributes:
        noise: As for `Normal`, but it is the scale of Student's t, and the standard deviation is
            √(df / (df − 2)) times as large.
        ignore: A target to leave out, if any.
        df: The degrees of freedom. Fewer give heavier tails, and 2 or fewer an infinite variance.

    Examples:
        >>> print(vo.likelihoods.StudentT(1.0).nll(jnp.zeros(2), jnp.array([0.0, 100.0])).round())
        [ 1. 21.]
    """

    df: float = dataclasses.field(default=4.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("df", self.df, positive=True)
        object.__setattr__(self, "df", float(self.df))

    def log_density(self, outputs: Noisy, targets: jax.Array) -> jax.Array:
        """The log-density of each target."""
        means, noise = outputs
        return student_log_density(self.df, (widen(targets) - means) / noise) - jnp.log(noise)

    def sample(self, key: jax.Array, outputs: Tree) -> jax.Array:
        """The means plus noise."""
        means, noise = self._read(outputs)
        return means + noise * jax.random.t(key, self.df, means.shape, means.dtype)

    def variance(self, outputs: Tree) -> jax.Array:
        """The variance of the targets."""
        factor = self.df / (self.df - 2) if self.df > 2 else math.inf
        return factor * self._read(outputs).noise ** 2

    def cdf(self, outputs: Tree, targets: jax.Array) -> jax.Array:
        """The probability of a target that is at most `targets`."""
        return student_cdf(self.df, self._z_scores(outputs, targets))

    def _scaling(self, targets: np.ndarray) -> tuple[float, float]:
        return self._robust_scaling(targets)

    def _information(self, noise: jax.Array) -> tuple[Any, Any]:
        return (self.df + 1) / (self.df + 3), 2 * self.df / (self.df + 3)
