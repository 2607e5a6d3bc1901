"""A prior over a network's weights, read from its initialiser, whose scales are unknowns too."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._models.network import Network
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import Tree, unflatten_like, widen

_PROBES = 4
# The stddev of a bias, and of a leaf that starts at given values as a share of their size.
_BIAS, _GIVEN = 0.5, 0.3
# The stddevs of the logarithms of: factors on all leaves, on each leaf, and on each input.
_SHARED, _LEAF = 0.3, 0.5
_INPUT = {True: 1.0, False: 0.3}


class Prior(NamedTuple):
    """Turns independent standard normal numbers into a network.

    Attributes:
        centre: The mean of the weights.
        stddev: One number for each leaf, before the unknown factors.
        is_random: Whether the initialiser draws every matrix, as it does unless it is pretrained.
    """

    centre: Tree
    stddev: list[jax.Array]
    is_random: jax.Array

    def shapes(self, likelihood: Likelihood, x: Tree, outputs: int) -> dict[str, Any]:
        """Zeros in the shape of those numbers. `x` is a batch, and `outputs` its last axis."""
        leaves = jax.tree.leaves(self.centre)
        has_noise = likelihood.is_continuous and likelihood.fits_noise
        return {
            "factors": {
                "gain": jnp.zeros(()),
                "inputs": [jnp.zeros(_input_axis(leaf.shape, x)) for leaf in leaves],
                "leaves": jnp.zeros(len(leaves)),
                "level": jnp.zeros(outputs if has_noise and outputs > 1 else ()),
                "shared": jnp.zeros(()),
            },
            "weights": [jnp.zeros_like(widen(leaf)) for leaf in leaves],
        }

    def offsets(self, likelihood: Likelihood, numbers: dict[str, Any]) -> list[jax.Array]:
        """How far each leaf lies from its centre."""
        factors, spread = numbers["factors"], _INPUT[not likelihood.has_classes]
        logs = _SHARED * factors["shared"] + _LEAF * factors["leaves"]
        parts = zip(self.stddev, logs, factors["inputs"], numbers["weights"], strict=True)
        return [
            stddev * jnp.exp(log + spread * by_input if by_input.ndim else log) * weights
            for stddev, log, by_input, weights in parts
        ]

    def network(self, likelihood: Likelihood, numbers: dict[str, Any]) -> tuple[Tree, Any, Any]:
        """The weights, the gain and the level."""
        pairs = zip(jax.tree.leaves(self.centre), self.offsets(likelihood, numbers), strict=True)
        params = unflatten_like(self.centre, [(c + offset).astype(c.dtype) for c, offset in pairs])
        factors = numbers["factors"]
        gain = jnp.exp(factors["gain"] * likelihood.is_continuous)
        return params, gain, likelihood.level_from_normal(factors["level"])


@jit_arrays
def read_prior(network: Network, x: Tree) -> Prior:
    """Compares a few initialisations. A leaf that is the same in all is centred on its value."""
    keys = jax.random.split(jax.random.key(0), _PROBES)
    stacked = jax.lax.map(lambda key: network.init(key, x)[0], keys)
    centres, stddevs, is_random = [], [], jnp.array(True)
    for leaf in jax.tree.leaves(stacked):
        values, shape = widen(leaf), leaf.shape[1:]
        is_fixed = (values == values[0]).all()
        # Such as a norm's scale that is drawn near 1.
        offset = jnp.where(abs(values.mean()) > 3 * values.std(), values.mean(), 0)
        centre = jnp.where(is_fixed, values[0], offset)
        size, is_given = jnp.sqrt(jnp.mean(centre**2)), jnp.any(centre != 0)
        # Frameworks differ on which axis holds the inputs, so the floor assumes the longer one.
        floor = (min(shape[0], shape[-1]) / math.prod(shape)) ** 0.5 if len(shape) > 1 else _BIAS
        stddev = jnp.maximum(jnp.sqrt(jnp.mean(values**2)), floor)
        centres.append(centre.astype(leaf.dtype))
        stddevs.append(jnp.where(is_given, _GIVEN * size, stddev))
        is_random &= ~(is_given & (len(shape) > 1))
    return Prior(unflatten_like(stacked, centres), stddevs, is_random)


def _input_axis(shape: tuple[int, ...], x: Tree) -> tuple[int, ...]:
    """The shape of a factor for each column of a table, if a matrix of this shape may read one."""
    widths = [math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x) if np.ndim(leaf) <= 2]
    if len(shape) != 2 or not set(shape) & set(widths):
        return ()
    return (shape[0], 1) if shape[0] in widths else (1, shape[1])
