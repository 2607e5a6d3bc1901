"""The working model of a state. Every stored state is decoded into a `Run`, and encoded from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from vogn_optax._distributions.basis import Basis
from vogn_optax._distributions.precision import Precision
from vogn_optax._distributions.search import Search
from vogn_optax._util.devices import compiler_sharded
from vogn_optax._util.trees import Path


class Settings(NamedTuple):
    """The scalars that all the leaves of a run share.

    Attributes:
        data_size: The number of examples.
        is_task_size: Whether `with_prior` gave that number, in place of the optimizer's argument.
        coldness: ρ.
        tempering: τ.
        damping: γ.
        prior_precision: δ, for the leaves that have none of their own.
        guess: A scalar `initial_curvature`, or 0.
        guess_share: What is left of it: s = guess_share · guess + evidence.
        prior_share: The prior's share of the precision, if `auto_vogn` chooses the prior.
        loss_ratio: The loss over a negative log-likelihood, if `auto_vogn` measures it.
    """

    data_size: jax.Array
    is_task_size: jax.Array
    coldness: jax.Array
    tempering: jax.Array
    damping: jax.Array
    prior_precision: jax.Array
    guess: jax.Array
    guess_share: jax.Array
    prior_share: Any = None
    loss_ratio: Any = None

    @property
    def size(self) -> jax.Array:
        """N, which includes the factor ρ."""
        return self.data_size * self.coldness


class FirstPrior(NamedTuple):
    """The prior that the optimizer itself gives a leaf.

    Attributes:
        mean: A number or an array. None stands for 0.
        precision: A number. None stands for `Settings.prior_precision`.
        anchor: A number that the rule which learns the precision keeps, if there is one.
    """

    mean: jax.Array | None = None
    precision: jax.Array | None = None
    anchor: jax.Array | None = None


class Prior(NamedTuple):
    """A leaf's prior. A scalar stands for the same value at every weight.

    Attributes:
        mean: In the leaf's own coordinates.
        precision: The whole precision, in the prior's own basis.
        along_basis: Its diagonal in the posterior's basis.
    """

    mean: jax.Array
    precision: Precision
    along_basis: jax.Array


class TaskPrior(NamedTuple):
    """The prior from `with_prior`. It holds where `is_set`, and the first prior elsewhere."""

    prior: Prior
    is_set: jax.Array


class Leaf(NamedTuple):
    """All that is held for one leaf, in float32 or wider.

    Attributes:
        curvature: s, along `basis`.
        momentum: m in the leaf's own coordinates, or None if another optimizer moves the leaf.
        basis: The posterior's basis, or None for the leaf's own coordinates.
        search: The search for that basis.
        sampled: False if the leaf is deterministic.
    """

    curvature: jax.Array
    momentum: jax.Array | None
    basis: Basis | None
    search: Search | None
    sampled: jax.Array
    first: FirstPrior
    task: TaskPrior | None

    def typed(self, settings: Settings) -> Settings:
        """The settings in this leaf's dtype."""
        return optax.tree.cast(settings, self.curvature.dtype)

    def prior(self, settings: Settings) -> Prior:
        """The prior in force."""
        mean, precision, _ = self.first
        mean = jnp.zeros((), self.curvature.dtype) if mean is None else mean
        precision = self.typed(settings).prior_precision if precision is None else precision
        if self.task is None:
            return Prior(mean, Precision(precision, None), precision)
        given, is_set = self.task
        whole = jnp.where(is_set, given.precision.diagonal, precision)
        return Prior(
            jnp.where(is_set, given.mean, mean),
            Precision(whole, given.precision.basis),
            jnp.where(is_set, given.along_basis, precision),
        )

    def prior_weight(self, settings: Settings) -> jax.Array:
        """τ/N, or 0 for a deterministic leaf."""
        settings = self.typed(settings)
        return jnp.where(self.sampled, settings.tempering / settings.size, 0)

    def pull(self, settings: Settings, mean: jax.Array) -> jax.Array:
        """δ̃ (μ − μ₀): the prior's share of one example's gradient."""
        prior = self.prior(settings)
        diagonal, basis = prior.precision
        shift = jnp.asarray(mean, self.curvature.dtype) - prior.mean
        weighted = Precision(self.prior_weight(settings) * diagonal, basis)
        return compiler_sharded(Precision.times, self.curvature)(weighted, shift)

    def decay(self, settings: Settings) -> jax.Array:
        """δ̃ = τδ/N along the basis."""
        return self.prior_weight(settings) * self.prior(settings).along_basis

    def damped_curvature(self, settings: Settings) -> jax.Array:
        """s + δ̃ + γ."""
        return self.curvature + (self.decay(settings) + self.typed(settings).damping)

    def scale(self, settings: Settings) -> jax.Array:
        """σ along the basis, or 0 for a deterministic leaf."""
        precision = self.typed(settings).size * self.damped_curvature(settings)
        return jnp.where(self.sampled, jax.lax.rsqrt(precision), 0)

    def agreement(self, momentum: jax.typing.ArrayLike) -> jax.Array:
        """The mean gradient over an example's: 1 if all examples pull alike, 0 at an optimum."""
        assert self.momentum is not None
        square = jnp.sum(self.curvature)
        ratio = jnp.sum(self.momentum**2) / jnp.where(square > 0, square, jnp.inf)
        return (1 - momentum) * jnp.sqrt(ratio)

    def evidence(self, settings: Settings) -> jax.Array:
        """What s would be had it started from the data's curvature, and not from a guess."""
        settings = self.typed(settings)
        guess, share = settings.guess, settings.guess_share
        excess = jnp.maximum(self.curvature - share * guess, 0)
        return jnp.where(share < 1, excess / (1 - share), 0)


class Run(NamedTuple):
    """One transformation's state: the steps that it has taken, and those of them it skipped."""

    steps: jax.Array
    skipped: jax.Array
    settings: Settings
    leaves: dict[Path, Leaf]

    def with_leaves(self, leaves: list[Leaf]) -> "Run":
        """The run with these leaves, given in the order of its own."""
        return self._replace(leaves=dict(zip(self.leaves, leaves, strict=True)))

    def with_settings(self, **changes: jax.typing.ArrayLike) -> "Run":
        """The run with these settings replaced. They keep their dtypes."""
        old = self.settings._asdict()
        typed = {name: jnp.array(value, old[name].dtype) for name, value in changes.items()}
        return self._replace(settings=self.settings._replace(**typed))

    def counted(self, was_taken: jax.Array) -> "Run":
        """The run with one more step counted."""
        skipped = jnp.where(was_taken, self.skipped, optax.safe_increment(self.skipped))
        return self._replace(steps=optax.safe_increment(self.steps), skipped=skipped)
