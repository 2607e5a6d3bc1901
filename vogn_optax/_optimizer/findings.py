"""Says in words what seems wrong with a run, and what to do about it."""

from typing import Any

import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Basis
from vogn_optax._optimizer import defaults
from vogn_optax._optimizer.leaves import Leaf, Settings
from vogn_optax._util.devices import compiler_sharded
from vogn_optax._util.trees import is_traced

# The share of the precision above which a source other than the data decides σ.
_LARGE_SHARE = 0.5
_FEW_STEPS = 50
# The sensitivity of a negative log-likelihood lies well within these bounds.
_LEAST_SENSITIVITY, _GREATEST_SENSITIVITY = 0.01, 1e6


def describe_findings(
    report: dict[str, Any], steps: jax.Array, leaves: list[tuple[Leaf, Settings, jax.Array]]
) -> list[str]:
    """One sentence of cause and one of remedy for each finding. `leaves` holds each state and μ."""
    if is_traced(steps):
        raise TypeError("findings=True gives text, so call diagnostics outside jax.jit for it.")
    found = []
    if skipped := int(report["skipped_steps"]):
        found.append(
            f"{skipped} of {int(steps)} steps were skipped, because the gradient or its square was "
            "not finite. Look for NaN or huge values in the data and the loss; if there are none, "
            "lower the learning rate."
        )
    if (share := float(report["initial_share"])) > _LARGE_SHARE:
        found.append(
            f"σ is still the initial guess, which gives {share:.0%} of the precision. Train for "
            "longer, or use auto_vogn, whose σ comes from the data after one step."
        )
    if (share := float(report["damping_share"])) > _LARGE_SHARE:
        found.append(
            f"The damping dominates: it gives {share:.0%} of the precision, so σ is nearly the "
            "same for every weight. Lower damping, or use auto_vogn, which damps only the step."
        )
    moved = [leaf for leaf, *_ in leaves if leaf.momentum is not None]
    agreement = max((float(leaf.agreement(defaults.MOMENTUM)) for leaf in moved), default=0)
    if agreement > _LARGE_SHARE and int(steps) > _FEW_STEPS:
        found.append(
            "The weights have not converged: most examples still pull them the same way. Train for "
            "longer, or standardise the inputs and targets so that the weights have less far to go."
        )
    sensitivity = sum(float(_sensitivity(*pair)) for pair in leaves)
    if int(steps) > skipped and not _LEAST_SENSITIVITY < sensitivity < _GREATEST_SENSITIVITY:
        is_small = sensitivity <= _LEAST_SENSITIVITY
        cause = (
            "Sum over an example's tokens or outputs instead of averaging, and in regression learn "
            "the noise level. A model that fits every example perfectly looks the same."
            if is_small
            else "Standardise the targets, and take out any factor such as the size of the data or "
            "a loss scale."
        )
        found.append(
            f"The loss seems to be on too {'small' if is_small else 'large'} a scale for one "
            f"example's negative log-likelihood: Σ s μ² is {sensitivity:.2g}. {cause}"
        )
    return found


@jax.jit
def _sensitivity(leaf: Leaf, settings: Settings, mean: jax.Array) -> jax.Array:
    """Σ s μ²: the squared change in an example's loss if each weight changed by its own size.

    It does not depend on the units of the weights, and grows with the square of the loss's scale.
    """
    mean = jnp.asarray(mean, leaf.curvature.dtype)
    if leaf.basis is not None:
        mean = compiler_sharded(Basis.rotate, mean)(leaf.basis, mean)
    return jnp.sum(leaf.evidence(settings) * mean**2)
