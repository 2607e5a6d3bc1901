"""The estimators' network."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

_WIDTH, _DEPTH = 96, 3
# The cosines of each number and of all, and the range of their frequencies' sizes.
_COSINES, _MOST_COSINES, _FREQUENCIES = 8, 192, (1.0, 16.0)


class TableNetwork(nn.Module):
    """An MLP that also reads learnt cosines of each number, with which it can follow sharp steps.

    The cosines are the periodic embedding of Gorishniy et al. (2022).

    Attributes:
        num_outputs: The size of the last layer.
        num_numbers: How many of the first columns get cosines.
        amplitude: Their size. A small table needs a small one, or the cosines would fit its noise.
    """

    num_outputs: int
    num_numbers: int
    amplitude: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """The outputs for a batch of encoded rows."""
        if count := min(_COSINES, _MOST_COSINES // self.num_numbers):
            factors = self.param(
                "frequencies", nn.initializers.normal(1), (self.num_numbers, count)
            )
            angles = x[:, : self.num_numbers, None] * factors * np.geomspace(*_FREQUENCIES, count)
            cosines = jnp.cos(angles + np.linspace(0, np.pi, count, endpoint=False))
            x = jnp.concatenate([x, self.amplitude * cosines.reshape(len(x), -1)], 1)
        for _ in range(_DEPTH):
            x = nn.silu(nn.Dense(_WIDTH)(x))
        return nn.Dense(self.num_outputs)(x)
