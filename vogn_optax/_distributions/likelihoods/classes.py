"""The likelihoods of classes and of yes-or-no labels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._distributions.likelihoods.outputs import as_array, one_for_each
from vogn_optax._distributions.noise import random_signs
from vogn_optax._distributions.novelty import logit_novelty
from vogn_optax._jaxpr.ranges import Range
from vogn_optax._util.trees import Tree, widen

NOT_LOGITS = (
    "These outputs are probabilities, but logits are needed. Drop the model's last softmax or "
    "sigmoid, or take the logarithm of a softmax."
)


class _OfLogits(Likelihood):
    """What classifiers share: a temperature, and intervals of probabilities."""

    has_classes = takes_logs = True

    @property
    def fits_noise(self) -> bool:
        """False: a temperature is fitted after training, on examples that it has not seen."""
        return False

    def variance(self, outputs: Tree) -> jax.Array:
        """The variance of each class's indicator."""
        probabilities = self.mean(outputs)
        return probabilities * (1 - probabilities)

    def stddev(self, draws: Tree) -> jax.Array:
        """The standard deviation of each probability over `draws`."""
        return self.mean(self._read_draws(draws)).std(0)

    def level_from_normal(self, z: jax.Array) -> jax.Array:
        """A temperature. Classes are usually easier to separate than a prior's logits expect."""
        return 0.37 * jnp.exp(1.5 * z)

    def check_range(self, found: Tree) -> None:
        """Refuses probabilities."""
        if found is Range.PROBABILITY:
            raise ValueError(NOT_LOGITS)

    def at_level(self, outputs: Tree, level: ArrayLike) -> jax.Array:
        """The logits over the temperature `level`."""
        logits = self._read(outputs)
        # A class that is ruled out would make the gradient in the temperature NaN.
        is_finite = ~jnp.isinf(logits)
        return jnp.where(is_finite, jnp.where(is_finite, logits, 0) / level, logits)

    def _quantile(self, draws: Tree, level: jax.Array) -> jax.Array:
        return jnp.quantile(self.mean(draws), level, axis=0)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Categorical(_OfLogits):
    """One class out of several. The outputs are logits, with the classes on the last axis.

    Targets are class indices, or probabilities shaped like the logits, where a row of zeros is left
    out. A logit of -inf rules its class out. Intervals are those of each class's probability.

    Attributes:
        ignore: The label to leave out.

    Examples:
        >>> logits, labels = jnp.zeros((3, 2)), jnp.array([0, 1, -100])
        >>> print(vo.likelihoods.Categorical().nll(logits, labels).round(2))
        [0.69 0.69 0.  ]
    """

    ignore: int | None = -100

    def log_density(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """The log-probability of each label, or minus the cross-entropy with soft labels."""
        log_probs = jax.nn.log_softmax(outputs)
        if targets.shape == outputs.shape:
            return jnp.sum(widen(targets) * jnp.where(targets == 0, 0, log_probs), -1)
        index = targets[..., None].astype(jnp.int32)
        return jnp.take_along_axis(log_probs, index, -1, mode="clip")[..., 0]

    def sample(self, key: jax.Array, outputs: Tree) -> jax.Array:
        """A class index for each row of logits."""
        return jax.random.categorical(key, self._read(outputs))

    def mean(self, outputs: Tree) -> jax.Array:
        """The probabilities of the classes."""
        return jax.nn.softmax(self._read(outputs))

    def _read(self, outputs: Tree) -> jax.Array:
        logits = as_array(outputs, "logits")
        if not logits.ndim or logits.shape[-1] < 2:
            raise ValueError(
                f"Categorical needs logits whose last axis has two classes or more, got shape "
                f"{logits.shape}. For one binary logit, use Bernoulli."
            )
        return logits

    def _match(self, outputs: Tree, targets: jax.Array) -> tuple[Tree, tuple[int, ...]]:
        if targets.shape not in (outputs.shape, outputs.shape[:-1]):
            raise ValueError(
                f"For logits of shape {outputs.shape}, labels must be class indices of shape "
                f"{outputs.shape[:-1]} or probabilities shaped like the logits, got "
                f"{targets.shape}. The classes go on the last axis: use jnp.moveaxis if need be."
            )
        return outputs, outputs.shape[:-1]

    def _ignored(self, targets: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        ignored = super()._ignored(targets, shape)
        return ignored if targets.shape == shape else ignored | (targets == 0).all(-1)

    def _valid(self, outputs: Tree, targets: jax.Array) -> tuple[jax.Array, str]:
        if targets.shape == outputs.shape:
            is_valid = (targets >= 0).all(-1) & (jnp.abs(widen(targets).sum(-1) - 1) < 0.02)
            return is_valid, "be probabilities that sum to 1 over the classes"
        # A byte could not hold the number of classes.
        index, classes = targets.astype(jnp.int32), outputs.shape[-1]
        is_whole = index.astype(targets.dtype) == targets
        rule = f"lie in 0..{classes - 1}, with no negative class but ignore={self.ignore}"
        return is_whole & (index >= 0) & (index < classes), rule

    def _terms(self, outputs: Tree, targets: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
        logits, shares, counted, nan_if_invalid = self._prepared(outputs, targets, mask)
        if shares.shape != logits.shape:
            return super()._terms(outputs, targets, mask)
        return _soft_terms(logits, widen(shares), counted, nan_if_invalid)

    def _probe(self, key: jax.Array, outputs: Tree) -> jax.Array:
        # The Fisher matrix is U (I - u uᵀ) U for u = √p. Reflecting the first axis onto u turns
        # signs on the other axes into such noise. For two classes, z zᵀ is then exact.
        u = jnp.exp(jax.nn.log_softmax(lax.stop_gradient(outputs)) / 2)
        first = (lax.broadcasted_iota(jnp.int32, u.shape, u.ndim - 1) == 0).astype(u.dtype)
        signed = u * random_signs(key, u) * (1 - first)
        # With u factored out, jaxlib 0.10.2 on CPU miscompiles this under a vmap over many keys.
        root = signed - u * (u + first) / (1 + u[..., :1]) * signed.sum(-1, keepdims=True)
        return jnp.sum(root * jnp.where(jnp.isinf(outputs), 0, outputs), -1)

    def relative_variance(self, draws: Tree) -> jax.Array:
        """The variance of the centred logits, summed over the classes."""
        return _variance_of_logits(draws)[..., None]

    def _novelty(self, draws: Tree) -> jax.Array:
        if draws.ndim > 3:
            raise ValueError(
                f"These logits, of shape {draws.shape}, have several labels for each input. On a "
                "sequence's tokens novelty is no better than chance. Use metrics.entropy(logits), "
                "which scores each token, or reshape them to (samples, labels, classes)."
            )
        return logit_novelty(draws)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Bernoulli(_OfLogits):
    """Yes or no, for one label or for many. The outputs are logits, one for each label.

    Targets are booleans, or numbers from 0 to 1. Intervals are those of the probability.

    Attributes:
        ignore: The label to leave out.

    Examples:
        >>> print(vo.likelihoods.Bernoulli().nll(jnp.zeros(2), jnp.array([1, -100])).round(2))
        [0.69 0.  ]
    """

    ignore: int | None = -100

    def log_density(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """The log-probability of each label."""
        share = targets.astype(outputs.dtype)
        yes = jnp.where(share == 0, 0, jax.nn.log_sigmoid(outputs))
        no = jnp.where(share == 1, 0, jax.nn.log_sigmoid(-outputs))
        return share * yes + (1 - share) * no

    def sample(self, key: jax.Array, outputs: Tree) -> jax.Array:
        """0 or 1 for each logit."""
        return jax.random.bernoulli(key, self.mean(outputs)).astype(jnp.int32)

    def mean(self, outputs: Tree) -> jax.Array:
        """The probability of a yes."""
        return jax.nn.sigmoid(self._read(outputs))

    def _read(self, outputs: Tree) -> jax.Array:
        return as_array(outputs, "logits")

    def _match(self, outputs: Tree, targets: jax.Array) -> tuple[Tree, tuple[int, ...]]:
        return one_for_each(outputs, targets, "logits")

    def _valid(self, outputs: Tree, targets: jax.Array) -> tuple[jax.Array, str]:
        return (targets >= 0) & (targets <= 1), "lie between 0 and 1"

    def _terms(self, outputs: Tree, targets: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
        logits, shares, *validity = self._prepared(outputs, targets, mask)
        shares = jnp.stack([1 - widen(shares), widen(shares)], -1)
        return _soft_terms(_two_classes(logits), shares, *validity)

    def _probe(self, key: jax.Array, outputs: Tree) -> jax.Array:
        root = jnp.sqrt(jax.nn.sigmoid(outputs) * jax.nn.sigmoid(-outputs)) * random_signs(
            key, outputs
        )
        return lax.stop_gradient(root) * jnp.where(jnp.isinf(outputs), 0, outputs)

    def relative_variance(self, draws: Tree) -> jax.Array:
        """The variance of the logit."""
        return 2 * _variance_of_logits(_two_classes(draws))

    def _novelty(self, draws: Tree) -> jax.Array:
        return logit_novelty(_two_classes(draws))


def sums_to_one(outputs: jax.Array) -> jax.Array:
    """For each row, whether it sums to 1 as probabilities do, even after rounding to 16 bits."""
    return jnp.abs(widen(outputs).sum(-1) - 1) < 0.01


def class_logits(outputs: Tree, likelihood: Likelihood | None, axes: int) -> jax.Array:
    """A classifier's logits with a last axis of classes, after at least so many other `axes`."""
    if not isinstance(likelihood, _OfLogits | None):
        raise ValueError(f"{likelihood} has no classes. Use Categorical or Bernoulli.")
    logits = as_array(outputs, "logits")
    logits = _two_classes(logits) if isinstance(likelihood, Bernoulli) else logits
    if logits.ndim <= axes or logits.shape[-1] < 2 or not logits.size:
        raise ValueError(
            f"logits must be shaped ({'samples, ' * (axes - 1)}inputs, classes) with two classes "
            f"or more, got {logits.shape}. For binary logits, pass likelihood=Bernoulli()."
            + " For a single network, pass logits[None]."
            * (axes - 1)
        )
    return logits


def _two_classes(logits: jax.Array) -> jax.Array:
    """Logits of no and yes. Neither is +inf, which a softmax could not take."""
    return jnp.stack([jnp.minimum(-logits, 0), jnp.minimum(logits, 0)], -1)


def _soft_terms(
    logits: jax.Array, shares: jax.Array, counted: jax.Array, nan_if_invalid: jax.Array
) -> tuple[jax.Array, jax.Array]:
    log_probs = jax.nn.log_softmax(logits) + nan_if_invalid[..., None]
    weights = jnp.where(counted[..., None], shares, 0)
    return log_probs, jnp.where(jnp.isnan(nan_if_invalid)[..., None], 1, weights)


def _variance_of_logits(logits: jax.Array) -> jax.Array:
    """Over the draws, without the classes that are ruled out, and without a shift of them all."""
    is_open = ~jnp.isinf(logits).any(0)
    finite = jnp.where(is_open, logits, 0)
    centred = finite - finite.sum(-1, keepdims=True) / jnp.maximum(
        is_open.sum(-1, keepdims=True), 1
    )
    return jnp.sum(centred.var(0, ddof=len(logits) > 1), -1, where=is_open)
