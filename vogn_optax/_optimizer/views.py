"""What the rest of the package sees of an optimizer state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Basis
from vogn_optax._distributions.precision import Precision
from vogn_optax._util.trees import Path


class Settings(NamedTuple):
    """The settings of the coming step.

    Attributes:
        data_size: N, which includes the factor ρ.
        tempering: τ.
        damping: γ.
    """

    data_size: jax.Array
    tempering: jax.Array
    damping: jax.Array


class Prior(NamedTuple):
    """The prior of one leaf. A scalar stands for the same value at every weight.

    Attributes:
        mean: In the leaf's own coordinates.
        precision: The whole precision, in the prior's own basis.
        along_basis: Its diagonal in the posterior's basis.
    """

    mean: jax.Array
    precision: Precision
    along_basis: jax.Array


class Guess(NamedTuple):
    """What is left in s of a scalar `initial_curvature`: s = share · value + evidence."""

    value: jax.Array
    share: jax.Array


class LeafState(NamedTuple):
    """All that the optimizer holds for one leaf, in float32 or wider.

    Attributes:
        momentum: m, in the leaf's own coordinates.
        curvature: s, along `basis`.
        basis: The posterior's basis, or None for the leaf's own coordinates.
        sampled: False if the leaf is deterministic.
    """

    momentum: jax.Array
    curvature: jax.Array
    basis: Basis | None
    sampled: jax.Array
    prior: Prior
    guess: Guess
    settings: Settings

    @property
    def prior_weight(self) -> jax.Array:
        """τ/N, or 0 for a deterministic leaf."""
        return jnp.where(self.sampled, self.settings.tempering / self.settings.data_size, 0)

    @property
    def decay(self) -> jax.Array:
        """δ̃ = τδ/N along the basis."""
        return self.prior_weight * self.prior.along_basis

    @property
    def damped_curvature(self) -> jax.Array:
        """s + δ̃ + γ."""
        return self.curvature + (self.decay + self.settings.damping)

    @property
    def scale(self) -> jax.Array:
        """σ along the basis, or 0 for a deterministic leaf."""
        precision = self.settings.data_size * self.damped_curvature
        return jnp.where(self.sampled, jax.lax.rsqrt(precision), 0)

    @property
    def evidence(self) -> jax.Array:
        """What s would be had it started from the data's curvature, and not from a guess."""
        value, share = self.guess
        excess = jnp.maximum(self.curvature - share * value, 0)
        return jnp.where(share < 1, excess / (1 - share), 0)


class StateView(NamedTuple):
    """One VOGN state: the steps that it has taken, those of them it skipped, and its leaves."""

    steps: jax.Array
    skipped: jax.Array
    leaves: dict[Path, LeafState]
