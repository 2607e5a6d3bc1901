"""The estimators' network."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import os

E = lambda n, d: type(d)(os.environ.get(n, d))
_WIDTH, _DEPTH = E("W", 96), E("D", 3)
_COSINES, _MOST_COSINES = E("C", 12), 192


class TableNetwork(nn.Module):
    """An MLP that also reads learnt cosines of each number, with which it can follow sharp steps.

    The cosines are the periodic embedding of Gorishniy et al. (2022).

    Attributes:
        num_outputs: The size of the last layer.
        num_numbers: How many of the first columns get cosines.
    """

    num_outputs: int
    num_numbers: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """The outputs for a batch of encoded rows."""
        shape = self.num_numbers, min(_COSINES, _MOST_COSINES // self.num_numbers)
        if shape[1]:
            frequencies = self.param("frequencies", nn.initializers.normal(E("F", 2.0)), shape)
            phases = jnp.linspace(0, jnp.pi, shape[1], endpoint=False)
            angles = x[:, : self.num_numbers, None] * frequencies + phases
            x = jnp.concatenate([x, E("A", 1.0) * jnp.cos(angles).reshape(len(x), -1)], 1)
        for _ in range(_DEPTH):
            x = nn.silu(nn.Dense(_WIDTH)(x))
        return nn.Dense(self.num_outputs)(x)
