"""What `auto_vogn` finds out as it runs: the loss's scale, and how much decay and noise it needs.

Both amounts follow the prior's share of the posterior precision, averaged over the weights. That
is one minus the effective number of parameters (MacKay 1992) over their count. It is near 1 for a
network with far more weights than its data determine. It is near 0 for a linear model, which then
gets no decay and the posterior of Bayes' rule.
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
_RELATIVE_PRECISION = 20.0
# An example is taken to determine this many weights at most. A learnt noise level that collapses on
# a few examples would otherwise make all weights look determined, and switch the decay off.
_MOST_DETERMINED = 2
# A probe costs about as much as a step.
_PROBE_PERIOD = 25
_SURE_STEPS = 8 * _PROBE_PERIOD


def regularisation(share: chex.Numeric) -> chex.Numeric:
    """The prior's share, doubled as it nears 1, since a large classifier needs the most decay."""
    return share * (1 + share**4)


def relative_precision(run: Run, is_plain: bool) -> jax.Array:
    """δ times the leaf's squared scale, for a prior that is not stated.

    In `vogn`'s step the prior pulls, and must be broad. In the whitened step it only bounds σ, and
    a network needs that bound even where the user has set ρ to 1.
    """
    if is_plain:
        return run.settings.coldness / BREADTH
    return _most_relative_precision(run) ** run.settings.prior_share


def coldness(run: Run, share: chex.Numeric, *, has_pull: bool) -> jax.Array:
    """ρ, the inverse of the posterior's temperature, when the prior has this share.

    ρ rises faster than the prior's precision. Draws then vary little along the directions that the
    data determine, so they agree on familiar inputs and differ on others. A prior that pulls on the
    mean would be weakened by this, so there both rise alike.
    """
    return _most_relative_precision(run) ** (
        share if has_pull else 2 * regularisation(share) - share
    )


def adapted(run: Run, means: list[jax.Array], *, is_plain: bool, adapts_coldness: bool) -> Run:
    """The run with the prior's share, ρ and each leaf's prior brought up to date."""
    leaves = list(run.leaves.values())
    is_stated = leaves[0].first.anchor is None or run.settings.prior_share is None
    has_pull = is_stated or is_plain
    judged = run if has_pull else run.with_settings(coldness=relative_precision(run, is_plain))
    # A task's prior is left out. It would raise ρ from task to task, and later ones count for more.
    counts = _prior_counts([(leaf._replace(task=None),) for leaf in leaves], judged.settings)
    left, total = (sum(column) for column in zip(*counts, strict=True))
    left = jnp.maximum(left, total - _MOST_DETERMINED * run.settings.data_size)
    share = left / jnp.maximum(total, 1)
    if adapts_coldness:
        # Under a stated prior the share falls as ρ rises, and a whole move could overshoot.
        target = coldness(run, share, has_pull=has_pull)
        run = run.with_settings(coldness=jnp.sqrt(run.settings.coldness * target))
    if is_stated:
        return run
    run = run.with_settings(prior_share=share)
    return run.with_leaves(
        _with_prior(zip(leaves, means, strict=True), relative_precision(run, is_plain))
    )


def probed(run: Run, measure: Measure, curvature_rate: chex.Numeric) -> Run:
    """The run with the loss's scale measured again, if that is due."""
    # The mean forgets as fast as s does.
    ratio, rate = run.settings.loss_ratio, 1 - (1 - curvature_rate) ** _PROBE_PERIOD

    def measured() -> jax.Array:
        return running_ratio(ratio, measure.loss_scale(), run.steps // _PROBE_PERIOD, rate)

    is_due = run.steps % _PROBE_PERIOD == 0
    return run.with_settings(loss_ratio=lax.cond(is_due, measured, lambda: ratio))


def factor(run: Run) -> jax.Array:
    """The loss over a negative log-likelihood, as far as `probed` has found it."""
    ratio = run.settings.loss_ratio
    # An untrained network shows large ratios by chance, so at first only a far larger one counts.
    doubt = jnp.where(ratio > 1, jnp.maximum(_SURE_STEPS / (run.steps + _PROBE_PERIOD), 1), 1)
    return loss_factor(ratio ** (1 / doubt)) ** doubt


def has_ample_data(run: Run) -> jax.Array:
    """Whether the model has few enough weights for Bayes' own posterior."""
    return _most_relative_precision(run) <= 1


def _most_relative_precision(run: Run) -> jax.Array:
    """It falls towards 1 as the examples come to outnumber the weights."""
    count = float(sum(leaf.curvature.size for leaf in run.leaves.values()))
    return jnp.maximum(_RELATIVE_PRECISION * jnp.minimum(count / run.settings.data_size, 1), 1)


@leafwise
def _prior_counts(leaf: Leaf, settings: Settings) -> tuple[jax.Array, jax.Array]:
    """The prior's share of the precision, summed over the sampled weights, and their count."""
    total = leaf.damped_curvature(settings)
    count = jnp.sum(jnp.where(total > 0, 1 - leaf.curvature / total, 1))
    return jnp.where(leaf.sampled, count, 0), jnp.where(leaf.sampled, float(total.size), 0)


@leafwise
def _with_prior(leaf: Leaf, mean: jax.Array, relative_precision: jax.Array) -> Leaf:
    precision = relative_precision.astype(leaf.curvature.dtype) / present_scale(leaf, mean, 1) ** 2
    return leaf._replace(first=leaf.first._replace(precision=precision))
