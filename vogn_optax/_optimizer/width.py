"""The width of a posterior that training did not sample: σ² = 1 / (ρ (N s + 1 / 16 mean μ²)).

Such weights have never had to withstand their noise, so Bayes' own width ruins a network. Where
the data say nothing, the weights' own size bounds σ.
"""

import jax
import jax.numpy as jnp

from vogn_optax._optimizer.leaves import Leaf, Run, Settings
from vogn_optax._util.grouping import leafwise
from vogn_optax._util.trees import widen

# No draw moves a weight by much more than a fifth of the usual size in its leaf: 1 / √30.
_LEAST_RELATIVE_PRECISION = 30.0
# The prior's variance over the mean μ². Above 1 it leaves more of the noise to the directions that
# the data do not determine, which are the ones that unfamiliar inputs reach.
_BREADTH = 16.0
# ρ rises further until a draw is expected to add no more than this to an example's loss, in nats.
_TOLERATED_LOSS = 0.005
# With so many examples for each weight, the Gaussian of a linear model is accurate as it is.
_AMPLE_EXAMPLES = 10
_LEAST_SQUARE = 1e-20
LEAST_COLDNESS = _LEAST_RELATIVE_PRECISION * _BREADTH


def adapted(
    run: Run, means: list[jax.Array], is_linear: jax.typing.ArrayLike, *, adapts_coldness: bool
) -> Run:
    """The run with ρ and each leaf's prior set for its present curvature and weights."""
    leaves, settings = list(run.leaves.values()), run.settings
    sizes = _sizes(zip(leaves, means, strict=True), settings)
    count = sum(leaf.curvature.size for leaf in leaves)
    is_bayesian = is_linear & (settings.data_size >= _AMPLE_EXAMPLES * float(count))
    if adapts_coldness:
        # A draw adds half a nat for each determined weight, spread over ρN examples.
        needed = sum(own for _, own in sizes) / (2 * _TOLERATED_LOSS * settings.data_size)
        coldness = jnp.where(is_bayesian, 1, jnp.maximum(needed, LEAST_COLDNESS))
        run = run.with_settings(coldness=coldness)
    # A ρ that the user has lowered must not let the noise outgrow the weights.
    coldness = run.settings.coldness
    relative_precision = jnp.maximum(
        coldness / _BREADTH, jnp.minimum(coldness, _LEAST_RELATIVE_PRECISION)
    )

    def with_prior(leaf: Leaf, square: jax.Array) -> Leaf:
        # A linear model's weights may be near 0 and yet uncertain.
        variance = jnp.maximum(square, jnp.where(is_bayesian, 1, _LEAST_SQUARE))
        precision = (relative_precision / variance).astype(leaf.curvature.dtype)
        return leaf._replace(first=leaf.first._replace(precision=precision))

    return run.with_leaves([with_prior(x, own) for x, (own, _) in zip(leaves, sizes, strict=True)])


@leafwise
def _sizes(leaf: Leaf, mean: jax.Array, settings: Settings) -> tuple[jax.Array, jax.Array]:
    """The mean μ², and the number of weights that the data determine."""
    square = jnp.sum(widen(mean) ** 2) / max(leaf.curvature.size, 1)
    ratio = leaf.typed(settings).data_size * _BREADTH * square * leaf.curvature
    return square, jnp.sum(1 - 1 / (1 + ratio))
