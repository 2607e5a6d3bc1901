"""Steers XLA: code for each platform, and computations that it must not fuse."""

from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from vogn_optax._util.devices import cast_to_varying, varying_axes
from vogn_optax._util.trees import Tree


def on_each_platform(fn: Callable[[bool], Tree]) -> Tree:
    """`fn(is_cpu)` for the platform that the program is lowered for. Both cases are traced."""
    return lax.platform_dependent(cpu=lambda: fn(True), default=lambda: fn(False))


def prevent_fusion(tree: Tree, opaque: jax.Array) -> Tree:
    """`tree` unchanged, computed once and held in memory. Meant for small arrays.

    XLA's CPU back end drops `optimization_barrier` before it fuses. It then redraws a bias's
    noise for every activation, and compiles one kernel for each leaf where identical layers could
    share one. It cannot fuse across a conditional, so on CPU the arrays pass through one.

    Args:
        tree: The arrays.
        opaque: Any integer scalar that the compiler does not know.
    """

    def through_conditional(tree: Tree, opaque: jax.Array) -> Tree:
        always = (opaque | 1) != 0
        # The barrier makes the branches differ, and needs no kernel.
        return lax.cond(always, lambda x: x, lax.optimization_barrier, tree)

    if not jax.tree.leaves(tree):
        return tree
    tree = cast_to_varying(tree, varying_axes(opaque))
    return lax.platform_dependent(
        tree, opaque, cpu=through_conditional, default=lambda x, _: lax.optimization_barrier(x)
    )


def unstack_opaquely(vector: jax.Array, opaque: jax.Array) -> list[jax.Array]:
    """The entries of `vector`, read at places that XLA does not know, so that one kernel serves."""
    places = prevent_fusion(list(np.arange(len(vector), dtype=np.int32)), opaque)
    return [
        lax.dynamic_index_in_dim(vector, place, keepdims=False, allow_negative_indices=False)
        for place in places
    ]
