"""What every likelihood does, given its density and a way to sample from it."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from vogn_optax._distributions.marking import MARKING, marked
from vogn_optax._distributions.quantiles import inverse_cdf
from vogn_optax._util.checks import check_number, checked_mask, require
from vogn_optax._util.trees import Tree, wide_dtype, widen

# How many targets are sampled for a mean or a quantile that has no formula.
_SAMPLED_TARGETS = 2048


class Likelihood:
    """The distribution of the targets, given a model's outputs.

    For one of your own, write `log_density` and `sample`. The rest follows from those two, by
    sampling; override `mean`, `variance` and `cdf` where you have formulas. Override `at_level` to
    give `fit` and `calibrate` a noise level to learn, and `rescaled` to let `fit` standardise the
    targets. Keep settings as attributes that are named like the arguments of `__init__`, and that
    JSON can hold. Likelihoods with equal settings are equal, and pass through `jax.jit`.

    `outputs` are the model's, for one example or a batch. `draws` have a first axis of samples and
    a second of inputs, as `predict` returns them. A `mask` is shaped like the labels, or like their
    first axes, and is False for what to leave out; the outputs and targets there may hold NaN.

    Attributes:
        ignore: A target to leave out, which may be NaN.
        has_classes: Whether the outputs are a classifier's logits.
        is_continuous: Whether the targets have a density. An input's targets are then scored
            jointly.
        takes_logs: Whether the outputs are logarithms, which `check_range` tells from their
            exponentials.

    Examples:
        >>> class Exponential(vo.likelihoods.Likelihood):
        ...     def log_density(self, log_rates, waits):
        ...         return log_rates - jnp.exp(log_rates) * waits
        ...
        ...     def sample(self, key, log_rates):
        ...         return jax.random.exponential(key, log_rates.shape) / jnp.exp(log_rates)
        >>> print(Exponential().nll(jnp.zeros(2), jnp.array([1.0, 3.0])))
        [1. 3.]
    """

    ignore: float | None = None
    has_classes: ClassVar[bool] = False
    is_continuous: ClassVar[bool] = False
    takes_logs: ClassVar[bool] = False

    def log_density(self, outputs: Any, targets: jax.Array) -> jax.Array:
        """One log-probability for each label. Callers use `log_prob`, which checks and masks."""
        raise NotImplementedError(f"Give {type(self).__name__} a log_density(outputs, targets).")

    def sample(self, key: jax.Array, outputs: Tree) -> jax.Array:
        """Targets drawn from the likelihood."""
        raise NotImplementedError(f"Give {type(self).__name__} a method sample(key, outputs).")

    def mean(self, outputs: Tree) -> jax.Array:
        """The expected targets."""
        return self._sampled_mean(lambda targets: targets, outputs)

    def variance(self, outputs: Tree) -> jax.Array:
        """The variance of the targets."""
        mean = self.mean(outputs)
        return self._sampled_mean(lambda targets: (targets - mean) ** 2, outputs)

    def cdf(self, outputs: Tree, targets: jax.Array) -> jax.Array:
        """The probability of a target that is at most `targets`, which may be any real numbers."""
        return self._sampled_mean(lambda sampled: sampled <= targets, outputs)

    # The level is the likelihood's one free parameter: a temperature, or a factor on the noise.

    def at_level(self, outputs: Tree, level: ArrayLike) -> Tree:
        """`outputs` under a level. Levels multiply, and one above 1 adds doubt."""
        return outputs

    @property
    def fits_noise(self) -> bool:
        """Whether the level is a noise, one for each output, that `fit` learns as it trains."""
        return self._overrides("at_level")

    def level_from_normal(self, z: jax.Array) -> jax.Array:
        """The prior of the level for standardised targets, as a function of standard normal `z`."""
        return jnp.exp(z) if self.fits_noise else jnp.ones_like(z)

    def level_range(self, targets: np.ndarray | None = None) -> tuple[float, float]:
        """The least and the greatest level to try, for these targets or for standardised ones."""
        return (2.0**-4, 2.0**4) if self._overrides("at_level") else (1.0, 1.0)

    def level_score(
        self, outputs: Tree, targets: ArrayLike, mask: ArrayLike | None = None
    ) -> jax.Array:
        """Each label's derivative of `log_prob` in the logarithm of a further level on `outputs`.

        Its mean is 0 at the best level. For Gaussian noise it is the squared z-score less 1.
        """

        def log_prob(level: jax.Array) -> jax.Array:
            return self.log_prob(self.at_level(outputs, level), targets, mask)

        one = jnp.ones((), wide_dtype(*jax.tree.leaves(outputs)))
        return jax.jvp(log_prob, (one,), (one,))[1]

    def level_in_units(self, level: jax.Array, unit: jax.Array) -> jax.Array:
        """The level that does after `rescaled` what `level` did before it."""
        return level

    # `fit` lets the network work in units in which the targets have a size near 1.

    def missing(self, targets: ArrayLike) -> np.ndarray:
        """For each entry of `targets`, whether it is NaN or equal to `ignore`."""
        values = np.asarray(targets, float)
        return np.isnan(values) | (values == self.ignore)

    def target_scaling(self, targets: ArrayLike) -> tuple[np.ndarray, np.ndarray] | None:
        """The arguments of `rescaled` for each output, in 64 bits, or None if it is not defined.

        The shift is always one that may be subtracted from the targets instead.
        """
        if not self._overrides("rescaled"):
            return None
        values = np.asarray(targets, float)
        is_known = np.isfinite(values) & ~self.missing(values)
        columns = zip(*(x.reshape(len(x), -1).T for x in (values, is_known)), strict=True)
        found = [self._scaling(x[known]) if known.any() else (0.0, 1.0) for x, known in columns]
        shift, unit = np.transpose(found)
        return shift.reshape(values.shape[1:]), unit.reshape(values.shape[1:])

    def rescaled(self, outputs: Tree, shift: ArrayLike, unit: ArrayLike) -> Tree:
        """A batch's outputs for `shift + unit * targets`, given those for `targets`."""
        return outputs

    def with_gain(self, outputs: Tree, gain: ArrayLike) -> Tree:
        """`outputs` with a factor on a regression's means, by which `fit` learns their size."""
        return outputs

    def split_noise(self, shape: tuple[int, ...]) -> tuple["Likelihood", np.ndarray | None]:
        """For targets of this shape, a likelihood for all examples and a weight for each, or None.

        The two together stand for a likelihood that states a noise for each example.
        """
        return self, None

    def check_range(self, found: Tree) -> None:
        """Raises if outputs that are always in the ranges `found` cannot be the logarithms."""

    def nll(self, outputs: Tree, targets: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        """The negative log-likelihood of each label, and 0 for those left out. For use in a loss.

        Like optax's losses it reduces nothing: sum it over an example's labels, and average it over
        a batch. Shapes are never broadcast against each other. A target that the likelihood cannot
        give raises `ValueError`, or under `jax.jit` makes the loss and its gradient NaN.
        """
        nll = 0 - self.log_prob(outputs, targets, mask)
        if not MARKING.value:
            return nll
        read, filled, counted, _ = self._prepared(outputs, targets, mask)
        errors = (read[0] - filled) ** 2 if self._has_unfitted_noise(outputs) else None
        return marked(nll, counted, read, lambda key: self._probe(key, read), errors)

    def log_prob(
        self, outputs: Tree, targets: ArrayLike, mask: ArrayLike | None = None
    ) -> jax.Array:
        """The log-likelihood of each label, and 0 for those left out. For use in a score."""
        outputs, targets, counted, nan_if_invalid = self._prepared(outputs, targets, mask)
        return jnp.where(counted, self.log_density(outputs, targets) * (1 + nan_if_invalid), 0)

    def counted(
        self, outputs: Tree, targets: ArrayLike, mask: ArrayLike | None = None
    ) -> jax.Array:
        """For each label, whether it is neither masked nor ignored."""
        return self._prepared(outputs, targets, mask)[2]

    def fisher_draw(
        self, key: jax.Array, outputs: Tree, targets: ArrayLike, mask: ArrayLike | None = None
    ) -> Tree:
        """A random z like `outputs`, for which E[z zᵀ] is the Fisher matrix in the outputs.

        The targets say only which labels count.
        """

        def total(outputs: Tree) -> jax.Array:
            outputs, _, counted, _ = self._prepared(outputs, targets, mask)
            return jnp.sum(self._probe(key, outputs), where=counted)

        return jax.grad(total)(outputs)

    def stddev(self, draws: Tree) -> jax.Array:
        """The standard deviation of a new target under the mixture over `draws`."""
        draws = self._read_draws(draws)
        means, variances = jax.vmap(self.mean)(draws), jax.vmap(self.variance)(draws)
        return jnp.sqrt(variances.mean(0) + means.var(0))

    def smoothed(self, draws: Tree) -> Tree:
        """A regression's `draws`, with half of the variance of their means moved into the noise.

        Where a few draws differ by more than the noise, their mixture would be a row of spikes.
        """
        return draws

    def relative_variance(self, draws: Tree) -> jax.Array:
        """How much the draws disagree on each label, in the units of `softened`. By default 0."""
        return jnp.zeros(())

    def softened(self, draws: Tree, level: ArrayLike, variance: jax.Array) -> Tree:
        """The draws at `level`, which grows with their `relative_variance`."""
        return self.at_level(draws, level * jnp.sqrt(1 + variance))

    def quantiles(self, draws: Tree, levels: ArrayLike) -> jax.Array:
        """The quantiles of the mixture over `draws`, shaped (*levels.shape, inputs, ...)."""
        draws = self._read_draws(draws)
        levels = jnp.asarray(levels, wide_dtype(*jax.tree.leaves(draws)))
        nan_if_invalid = require(
            jnp.all((levels > 0) & (levels < 1)), "levels must be probabilities between 0 and 1."
        )
        found = self._quantiles(draws, levels.ravel())
        return found.reshape(*levels.shape, *found.shape[1:]) + nan_if_invalid

    def interval(self, draws: Tree, level: float = 0.9) -> tuple[jax.Array, jax.Array]:
        """The ends of the central interval that holds `level` of the mixture over `draws`."""
        check_number("level", level, positive=True, below=1)
        lower, upper = self.quantiles(draws, jnp.array([1 - level, 1 + level]) / 2)
        return lower, upper

    def novelty(self, draws: Tree, mask: ArrayLike | None = None) -> jax.Array:
        """One score for each input, high if it is unfamiliar: the mean over its labels."""
        draws = self._read_draws(draws)
        if len(jax.tree.leaves(draws)[0]) < 2:
            raise ValueError("novelty measures how draws differ, so it needs two samples or more.")
        scores = self._novelty(draws)
        counted, nan_if_invalid = checked_mask(mask, scores.shape)
        axes = tuple(range(1, scores.ndim))
        number = jnp.maximum(counted.sum(axes), 1).astype(scores.dtype)
        return jnp.sum(scores, axes, where=counted) / number + nan_if_invalid

    def to_dict(self) -> dict[str, Any]:
        """The name of the class and its settings, for JSON."""
        return {"name": _name(type(self)), "settings": self._settings()}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Likelihood":
        """The likelihood that gave `to_dict`. A class of your own must have been defined."""
        if stored["name"] not in _CLASSES:
            raise ValueError(f"The likelihood {stored['name']} is unknown. Import its class first.")
        settings = {
            k: tuple(v) if isinstance(v, list) else v for k, v in stored["settings"].items()
        }
        if settings.get("ignore") == "nan":
            settings["ignore"] = math.nan
        return _CLASSES[stored["name"]](**settings)

    def __init_subclass__(cls) -> None:
        _CLASSES[_name(cls)] = jax.tree_util.register_static(cls)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._settings() == other._settings()

    def __hash__(self) -> int:
        return hash((type(self), *sorted(self._settings().items())))

    def _settings(self) -> dict[str, Any]:
        # NaN equals nothing, not even itself, and JSON has no such number.
        return vars(self) | ({"ignore": "nan"} if self._ignores_nan() else {})

    def _ignores_nan(self) -> bool:
        return self.ignore is not None and math.isnan(self.ignore)

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Likelihood, method)

    def _sampled_mean(self, fn: Callable[[jax.Array], jax.Array], outputs: Tree) -> jax.Array:
        keys = jax.random.split(jax.random.key(0), _SAMPLED_TARGETS)
        outputs = self._read(outputs)

        def one(key: jax.Array) -> jax.Array:
            return widen(fn(widen(self.sample(key, outputs))))

        total = lax.scan(lambda total, key: (total + one(key), None), one(keys[0]), keys[1:])[0]
        return total / len(keys)

    def _scaling(self, targets: np.ndarray) -> tuple[float, float]:
        """The shift and the unit for one output's known targets."""
        shift, unit = targets.mean(), targets.std()
        # Targets that are all alike say nothing of the size of what is yet to come.
        return shift, unit if unit > 1e-14 * abs(shift) else abs(shift) or 1.0

    def _read(self, outputs: Tree) -> Tree:
        """`outputs` checked, and in the form that `log_density` takes."""
        return jax.tree.map(widen, outputs)

    def _read_draws(self, draws: Tree) -> Tree:
        first = jax.tree.leaves(draws)[0]
        if jnp.ndim(first) < 2 or not first.size:
            raise ValueError(
                f"The draws must be shaped (samples, inputs, ...), got {jnp.shape(first)}. "
                "For a single network, add a first axis with [None]."
            )
        return jax.vmap(self._read)(jax.tree.map(jnp.asarray, draws))

    def _match(self, outputs: Tree, targets: jax.Array) -> tuple[Tree, tuple[int, ...]]:
        """`outputs` checked against `targets`, and the shape of the labels."""
        shape = jax.eval_shape(self.log_density, outputs, targets).shape
        if shape != targets.shape[: len(shape)] or (targets.ndim > 1 and not shape):
            raise ValueError(
                f"log_density must give one value for each label, but gave shape {shape} for "
                f"targets of shape {targets.shape}. Check that the outputs have their shape."
            )
        return outputs, shape

    def _ignored(self, targets: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        # As an unsigned byte, -100 would be the class 156.
        if self.ignore is None or (self.ignore < 0 and targets.dtype.kind == "u"):
            return jnp.zeros(shape, bool)
        is_ignored = jnp.isnan(targets) if self._ignores_nan() else targets == self.ignore
        return is_ignored.all(tuple(range(len(shape), targets.ndim)))

    def _valid(self, outputs: Tree, targets: jax.Array) -> tuple[jax.Array, str]:
        """Which targets the likelihood can give, and the rule in words."""
        return jnp.isfinite(targets), "hold no NaN or infinity"

    def _invalid_outputs(self, outputs: Tree) -> dict[str, jax.Array]:
        """For each message, the labels whose outputs it applies to. Their density is NaN."""
        return {}

    def _faults(self, outputs: Tree, targets: Any, mask: Any) -> dict[str, jax.Array]:
        """The same for outputs and targets, for a caller that cannot raise until it has run."""
        outputs, targets, _, nan_if_invalid = self._prepared(outputs, targets, mask)
        message = self._refusal(self._valid(outputs, targets)[1])
        return {message: jnp.isnan(nan_if_invalid), **self._invalid_outputs(outputs)}

    def _refusal(self, rule: str) -> str:
        return (
            f"For {type(self).__name__}, labels must {rule}. Mend them, or leave padding and "
            "missing labels out with mask= or ignore=."
        )

    def _terms(self, outputs: Tree, targets: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
        """Log-probabilities to average over draws, and the weights that sum them to a score."""
        log_probs = self.log_prob(outputs, targets, mask)
        weights = widen(self.counted(outputs, targets, mask))
        axes = tuple(range(1, weights.ndim)) if self.is_continuous else ()
        return log_probs.sum(axes), weights.max(axes)

    def _has_unfitted_noise(self, outputs: Tree) -> bool:
        """Whether these are the means of a Gaussian whose noise nobody has given."""
        return False

    def _probe(self, key: jax.Array, outputs: Tree) -> jax.Array:
        """A value for each label, whose gradient in the outputs is its part of `fisher_draw`."""
        return self.log_density(outputs, self.sample(key, lax.stop_gradient(outputs)))

    def _quantile(self, draws: Tree, level: jax.Array) -> jax.Array:
        if self._overrides("cdf"):
            like = jax.eval_shape(jax.vmap(self.mean), draws)
            return inverse_cdf(self._mixture_cdf, draws, jnp.full(like.shape[1:], level))
        count = len(jax.tree.leaves(draws)[0])
        keys = jax.random.split(jax.random.key(0), (-(-_SAMPLED_TARGETS // count), count))
        targets = widen(jax.vmap(jax.vmap(self.sample), (0, None))(keys, draws))
        return jnp.quantile(lax.collapse(targets, 0, 2), level, axis=0, method="nearest")

    def _mixture_cdf(self, draws: Tree, targets: jax.Array) -> jax.Array:
        return jax.vmap(self.cdf, (0, None))(draws, targets).mean(0)

    @functools.partial(jax.jit, static_argnums=0)
    def _quantiles(self, draws: Tree, levels: jax.Array) -> jax.Array:
        return lax.map(functools.partial(self._quantile, draws), levels)

    def _novelty(self, draws: Tree) -> jax.Array:
        """A score for each label."""
        return jax.tree.leaves(draws)[0].var(0, ddof=1)

    def _prepared(
        self, outputs: Tree, targets: ArrayLike, mask: ArrayLike | None
    ) -> tuple[Tree, jax.Array, jax.Array, jax.Array]:
        """Outputs and targets with 1 where left out, which labels count, and 0 or NaN for each."""
        targets = jnp.asarray(targets)
        targets = targets.astype(jnp.int32) if targets.dtype == bool else targets
        outputs, shape = self._match(self._read(outputs), targets)
        # A mask may also be shaped like soft labels, whose entries count together or not at all.
        is_by_entry = mask is not None and np.shape(mask) == targets.shape
        counted, nan_if_invalid = checked_mask(mask, targets.shape if is_by_entry else shape)
        counted = counted.all(tuple(range(len(shape), counted.ndim)))
        counted &= ~self._ignored(targets, shape)
        is_valid, rule = self._valid(outputs, targets)
        is_valid = is_valid.all(tuple(range(len(shape), is_valid.ndim))) | ~counted
        require(is_valid.all(), self._refusal(rule))

        def filled(x: jax.Array) -> jax.Array:
            if x.shape[: len(shape)] != shape:
                return x
            return jnp.where(
                lax.expand_dims(counted, range(len(shape), x.ndim)), x, x.dtype.type(1)
            )

        outputs, targets = jax.tree.map(filled, (outputs, targets))
        for message, applies in self._invalid_outputs(outputs).items():
            require(~applies.any(), message)
        return outputs, targets, counted, jnp.where(is_valid, nan_if_invalid, jnp.nan)


_CLASSES: dict[str, type[Likelihood]] = {}


def check_likelihood(likelihood: Any) -> None:
    """Raises unless `likelihood` is one."""
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            "likelihood must be an instance, such as vo.likelihoods.Categorical(), "
            f"got {likelihood!r}."
        )


def _name(cls: type) -> str:
    """Without the module, so that what is stored outlasts a move of the class."""
    is_own = cls.__module__.startswith("vogn_optax.")
    return f"vo.likelihoods.{cls.__name__}" if is_own else cls.__name__
