"""Tells whether stored weights are given to the function that they were trained in."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import Tree

_ROWS, _NUMBERS = 2, 64
# Other devices round in other ways, and some models compute in 16 bits.
_TOLERANCE = 0.03


def probe_like(inputs: Tree) -> Tree:
    """Made-up inputs of the same types, so that no example is stored. Integers are 0 or 1."""

    def made_up(leaf: Any) -> np.ndarray:
        shape, dtype = (_ROWS, *leaf.shape[1:]), jnp.result_type(leaf)
        values = (np.arange(1, np.prod(shape) + 1) * 0.618 % 1).reshape(shape)
        return (values if jnp.issubdtype(dtype, jnp.inexact) else values.round()).astype(dtype)

    return jax.tree.map(made_up, inputs)


def fingerprint(evaluate: Callable[..., Tree], params: Tree, state: Tree, probe: Tree) -> list[Any]:
    """Some of the network's outputs on `probe`, as JSON values."""
    found = np.asarray(_outputs(evaluate, params, state, probe), float)
    return np.nan_to_num(found, posinf=0, neginf=0).tolist()


def is_same_function(stored: list[Any], found: list[Any]) -> bool:
    """Whether two fingerprints agree."""
    if len(stored) != len(found):
        return False
    return bool(np.linalg.norm(np.subtract(stored, found)) <= _TOLERANCE * np.linalg.norm(stored))


@jit_arrays
def _outputs(evaluate: Callable[..., Tree], params: Tree, state: Tree, probe: Tree) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        leaves = jax.tree.leaves(evaluate(params, state, probe))
    return jnp.concatenate([x.ravel()[:: -(-x.size // _NUMBERS)] for x in leaves])
