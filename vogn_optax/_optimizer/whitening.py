"""The step of `auto_vogn`: the momentum over √s along the basis, at a set length in each leaf."""

import chex
import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Basis
from vogn_optax._optimizer.leaves import Leaf
from vogn_optax._optimizer.scales import root_mean_square
from vogn_optax._util.devices import compiler_sharded

# A step's length in units of the leaf's scale is this over the cube root of the run's length.
_LENGTH = 0.35
_WARM_UP = 0.05
# It also grows as the cube root of the batch size, up to this factor either way. A leaf with enough
# weights shows that size: the RMS of its direction is mostly noise, and this much at a batch of 64.
_BATCH_RANGE, _ENOUGH_WEIGHTS, _USUAL_NOISE = 2.0, 32, 1 / 30
# Past its stated length a run goes on with up to this share of the step.
_OVERTIME = 0.2
# No direction is lengthened more than tenfold beside the leaf's average one, or braked more.
_FLOOR = 0.1
# Where a step would change an example's loss by more nats than this, it is braked.
_TRUSTED_CHANGE = 0.3
# A whitened gradient of this many standard errors, over the whole data, is as good as none.
_NEGLIGIBLE = 0.1


def step_length(step: jax.Array, num_steps: chex.Numeric, has_ample_data: jax.Array) -> jax.Array:
    """α, with a linear warm-up and a linear decay to 0 at `num_steps`.

    Where the posterior can be exact, μ has to end well within σ of its place. The decay is then
    cubic, with the same area, so that the last steps average many batches.
    """
    progress = step / num_steps
    share = jnp.minimum((step + 1) / (_WARM_UP * num_steps), 1) * (1 - progress)
    share *= jnp.where(has_ample_data, 2 * (1 - progress) ** 2, 1)
    share = jnp.where(progress < 1, share, _OVERTIME * (1 - 1 / jnp.maximum(progress, 1)))
    return _LENGTH * share * jnp.maximum(1.0 * num_steps, step) ** (-1 / 3)


def whitened(
    leaf: Leaf,
    gradient: jax.Array,
    curvature: jax.Array,
    shrinkage: jax.Array | None,
    scale: jax.Array,
    length: jax.Array,
    data_size: jax.Array,
    floor: float | None,
) -> jax.Array:
    """The update: `gradient` over √`curvature`, plus `shrinkage`, with an RMS of `length · scale`.

    The shrinkage joins before the length is set. So it is weighed against the gradient's signal
    and not its noise, and the weights at which the two cancel do not depend on the batch size.
    """
    root, length = jnp.sqrt(curvature), length * scale
    # A direction that the data determine is whitened in full, however steep the others are.
    least = jnp.minimum(_FLOOR * root.sum() / max(root.size, 1), data_size**-0.5 / scale)
    brake = jnp.minimum(1 + length / _TRUSTED_CHANGE * root, 1 / _FLOOR)
    divisor = (root + (least if floor is None else floor)) * brake

    def divide(x: jax.Array, basis: Basis | None, divisor: jax.Array) -> jax.Array:
        # Rounding only bends a direction here, so the products need no full precision.
        quotient = jnp.where(divisor > 0, (basis.rotate(x, None) if basis else x) / divisor, 0)
        return basis.unrotate(quotient, None) if basis else quotient

    placed = compiler_sharded(divide, gradient) if leaf.basis else divide
    direction = placed(gradient, leaf.basis, divisor)
    if shrinkage is not None:
        direction += shrinkage
    size = root_mean_square(direction) + _NEGLIGIBLE * data_size**-0.5
    if direction.size >= _ENOUGH_WEIGHTS:
        length *= jnp.clip((_USUAL_NOISE / size) ** (2 / 3), 1 / _BATCH_RANGE, _BATCH_RANGE)
    return -length / size * direction
