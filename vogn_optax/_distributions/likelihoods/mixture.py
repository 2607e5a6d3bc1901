"""The likelihood of real numbers whose distribution has any shape."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jax.typing import ArrayLike

from vogn_optax._distributions.likelihoods.outputs import (
    Components,
    as_array,
    in_shape_of,
    one_for_each,
)
from vogn_optax._distributions.likelihoods.real import Continuous
from vogn_optax._distributions.likelihoods.special import HALF_LOG_2PI
from vogn_optax._util.checks import check_count
from vogn_optax._util.trees import Tree, widen

# On a value that the targets repeat, a component would otherwise narrow without end.
_LEAST_STDDEV = 1e-3


@dataclasses.dataclass(frozen=True, eq=False)
class NormalMixture(Continuous):
    """Real numbers that may be skewed, heavy-tailed or have several modes.

    For each target, the last axis of the outputs holds three groups of `num_components` numbers:
    the logits of the components' weights, their means, and their standard deviations before a
    softplus, to which 0.001 is added. The level is a factor on those standard deviations.

    Attributes:
        num_components: How many normals are mixed.
        ignore: A target to leave out, if any.

    Examples:
        >>> outputs = jnp.array([0.0, 0.0, -1.0, 3.0, 0.5, 0.5])
        >>> print(vo.likelihoods.NormalMixture(2).mean(outputs))
        1.0
    """

    num_components: int = 4
    ignore: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_count("num_components", self.num_components, 1)
        object.__setattr__(self, "num_components", int(self.num_components))

    def log_density(self, outputs: Components, targets: jax.Array) -> jax.Array:
        """The log-density of each target."""
        log_weights, means, stddevs = outputs
        z = (widen(targets)[..., None] - means) / stddevs
        return jax.nn.logsumexp(log_weights - z**2 / 2 - jnp.log(stddevs), -1) - HALF_LOG_2PI

    def sample(self, key: jax.Array, outputs: Tree) -> jax.Array:
        """A target from a component that is chosen by its weight."""
        log_weights, means, stddevs = self._read(outputs)
        choice_key, noise_key = jax.random.split(key)
        chosen = jax.nn.one_hot(jax.random.categorical(choice_key, log_weights), means.shape[-1])
        noise = jax.random.normal(noise_key, (*means.shape[:-1], 1), means.dtype)
        return jnp.sum(means + stddevs * noise, -1, where=chosen > 0)

    def mean(self, outputs: Tree) -> jax.Array:
        """The weighted mean of the components' means."""
        log_weights, means, _ = self._read(outputs)
        return jnp.sum(jnp.exp(log_weights) * means, -1)

    def variance(self, outputs: Tree) -> jax.Array:
        """The variance within the components and between them."""
        log_weights, means, stddevs = outputs = self._read(outputs)
        squares = stddevs**2 + (means - self.mean(outputs)[..., None]) ** 2
        return jnp.sum(jnp.exp(log_weights) * squares, -1)

    def cdf(self, outputs: Tree, targets: jax.Array) -> jax.Array:
        """The probability of a target that is at most `targets`."""
        log_weights, means, stddevs = self._read(outputs)
        shares = special.ndtr((widen(targets)[..., None] - means) / stddevs)
        return jnp.sum(jnp.exp(log_weights) * shares, -1)

    def at_level(self, outputs: Tree, level: ArrayLike) -> Components:
        """The components, each `level` times as wide."""
        components = self._read(outputs)
        return components._replace(stddevs=components.stddevs * jnp.expand_dims(level, -1))

    def rescaled(self, outputs: Tree, shift: ArrayLike, unit: ArrayLike) -> Components:
        """The components in the targets' units."""
        log_weights, means, stddevs = in_shape_of(self._read(outputs), unit)
        shift, unit = jnp.expand_dims(shift, -1), jnp.expand_dims(unit, -1)
        return Components(log_weights, shift + unit * means, unit * stddevs)

    def with_gain(self, outputs: Tree, gain: ArrayLike) -> Components:
        """The components, with `gain` times their means."""
        components = self._read(outputs)
        return components._replace(means=components.means * gain)

    def smoothed(self, draws: Tree) -> Components:
        """The draws, with half of the variance of their means moved into each component."""
        log_weights, means, stddevs = draws = self._read_draws(draws)
        own = self.mean(draws)[..., None]
        means -= (1 - 0.5**0.5) * (own - own.mean(0))
        return Components(log_weights, means, jnp.sqrt(stddevs**2 + own.var(0) / 2))

    def relative_variance(self, draws: Tree) -> jax.Array:
        """The variance of the draws' means over that of the targets."""
        means = self.mean(draws)
        return means.var(0, ddof=len(means) > 1) / self.variance(draws).mean(0)

    def softened(self, draws: Tree, level: ArrayLike, variance: jax.Array) -> Components:
        """Each component gains as much, so that a narrow one widens too."""
        added = (variance * self.variance(draws).mean(0))[..., None]
        return self.at_level(draws._replace(stddevs=jnp.sqrt(draws.stddevs**2 + added)), level)

    def _read(self, outputs: Tree) -> Components:
        if isinstance(outputs, Components):
            return outputs
        outputs = as_array(outputs, "logits, means and standard deviations")
        if outputs.shape[-1:] != (3 * self.num_components,):
            raise ValueError(
                f"{self.num_components} components need {3 * self.num_components} outputs for each "
                f"target, on the last axis, got shape {outputs.shape}. Resize the last layer."
            )
        logits, means, widths = jnp.split(outputs, 3, -1)
        stddevs = jax.nn.softplus(widths) + _LEAST_STDDEV
        return Components(jax.nn.log_softmax(logits), means, stddevs)

    def _match(self, outputs: Tree, targets: jax.Array) -> tuple[Tree, tuple[int, ...]]:
        return one_for_each(outputs, targets, "outputs without their last axis")

    def _scaling(self, targets: np.ndarray) -> tuple[float, float]:
        return self._robust_scaling(targets)

    def _novelty(self, draws: Components) -> jax.Array:
        return self.mean(draws).var(0, ddof=1)
