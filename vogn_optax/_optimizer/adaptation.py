"""What `auto_vogn` finds out as it runs: the loss's scale, and how much decay and noise it needs.

Both amounts follow the *open share*: the mean over the weights of the prior's part in their
precision. It is near 1 for a network with far more weights than its data determine, and near 0 for
a linear model, which then gets neither decay nor coldness.

Two fields of `Settings` are free to hold these findings. Where the prior is not stated,
`prior_precision` holds the open share. Where the first s is not, `guess` holds the loss's scale.
"""

import chex
import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._optimizer.keywords import Measure
from vogn_optax._optimizer.leaves import Leaf, Run, Settings
from vogn_optax._optimizer.loss_factor import loss_factor, running_ratio
from vogn_optax._optimizer.scales import BREADTH, present_scale
from vogn_optax._util.grouping import leafwise

# Where the data determine nothing, σ² is a leaf's squared scale over this: σ is about a fifth.
_NARROWING = 20.0
# An example is taken to determine this many weights at most. A learnt noise level that collapses on
# a few examples would otherwise make all weights look determined, and switch the decay off.
_MOST_DETERMINED = 2
# A probe costs about as much as a step.
_PROBE_PERIOD = 25
_SURE_STEPS = 8 * _PROBE_PERIOD


def open_share(run: Run) -> jax.Array:
    """The open share as last found, for a run whose prior is not stated."""
    return jnp.minimum(run.settings.prior_precision, 1)


def surplus(share: chex.Numeric) -> chex.Numeric:
    """The open share, counted twice where nearly all weights are open, as in a large classifier."""
    return share * (1 + share**4)


def narrowing(run: Run, is_plain: bool) -> jax.Array:
    """δ times the leaf's squared scale, for a prior that is not stated.

    In `vogn`'s step the prior pulls, and must be broad. In the whitened step it only bounds σ, and
    a network needs that bound even where the user has set ρ to 1.
    """
    if is_plain:
        return run.settings.coldness / BREADTH
    return _greatest_narrowing(run) ** open_share(run)


def coldness(run: Run, share: chex.Numeric, *, has_pull: bool) -> jax.Array:
    """ρ at this open share.

    The surplus cools the determined weights beyond the open ones, so that draws agree on familiar
    inputs and differ on others. That would weaken a prior that pulls, so it is left out there.
    """
    return _greatest_narrowing(run) ** (share if has_pull else 2 * surplus(share) - share)


def adapted(run: Run, means: list[jax.Array], *, is_plain: bool, adapts_coldness: bool) -> Run:
    """The run with its open share, its ρ and its own priors brought up to date."""
    leaves = list(run.leaves.values())
    is_stated = leaves[0].first.anchor is None
    has_pull = is_stated or is_plain
    judged = run if has_pull else run.with_settings(coldness=narrowing(run, is_plain))
    # A task's prior is left out. It would raise ρ from task to task, and later ones count for more.
    counts = _open_weights([(leaf._replace(task=None),) for leaf in leaves], judged.settings)
    left, total = (sum(column) for column in zip(*counts, strict=True))
    left = jnp.maximum(left, total - _MOST_DETERMINED * run.settings.data_size)
    share = left / jnp.maximum(total, 1)
    if adapts_coldness:
        # Under a stated prior the share falls as ρ rises, and a whole move could overshoot.
        target = coldness(run, share, has_pull=has_pull)
        run = run.with_settings(coldness=jnp.sqrt(run.settings.coldness * target))
    if is_stated:
        return run
    run = run.with_settings(prior_precision=share)
    return run.with_leaves(_with_prior(zip(leaves, means, strict=True), narrowing(run, is_plain)))


def probed(run: Run, measure: Measure, curvature_rate: chex.Numeric) -> Run:
    """The run with the loss's scale measured again, if that is due."""
    # The mean forgets as fast as s does.
    ratio, rate = run.settings.guess, 1 - (1 - curvature_rate) ** _PROBE_PERIOD

    def measured() -> jax.Array:
        return running_ratio(ratio, measure.loss_scale(), run.steps // _PROBE_PERIOD, rate)

    is_due = run.steps % _PROBE_PERIOD == 0
    return run.with_settings(guess=lax.cond(is_due, measured, lambda: ratio))


def factor(run: Run) -> jax.Array:
    """The loss over a negative log-likelihood, as far as `probed` has found it."""
    ratio = run.settings.guess
    # An untrained network shows large ratios by chance, so at first only a far larger one counts.
    doubt = jnp.where(ratio > 1, jnp.maximum(_SURE_STEPS / (run.steps + _PROBE_PERIOD), 1), 1)
    return loss_factor(ratio ** (1 / doubt)) ** doubt


def has_ample_data(run: Run) -> jax.Array:
    """Whether the model has few enough weights for Bayes' own posterior."""
    return _greatest_narrowing(run) <= 1


def _greatest_narrowing(run: Run) -> jax.Array:
    """It falls towards 1 as the examples come to outnumber the weights."""
    count = float(sum(leaf.curvature.size for leaf in run.leaves.values()))
    return jnp.maximum(_NARROWING * jnp.minimum(count / run.settings.data_size, 1), 1)


@leafwise
def _open_weights(leaf: Leaf, settings: Settings) -> tuple[jax.Array, jax.Array]:
    """How many of the leaf's sampled weights the data leave open, and how many there are."""
    total = leaf.damped_curvature(settings)
    count = jnp.sum(jnp.where(total > 0, 1 - leaf.curvature / total, 1))
    return jnp.where(leaf.sampled, count, 0), jnp.where(leaf.sampled, float(total.size), 0)


@leafwise
def _with_prior(leaf: Leaf, mean: jax.Array, narrowing: jax.Array) -> Leaf:
    precision = narrowing.astype(leaf.curvature.dtype) / present_scale(leaf, mean, 1) ** 2
    return leaf._replace(first=leaf.first._replace(precision=precision))
