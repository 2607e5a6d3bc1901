"""Makes per-example gradients mean the same thing on every kind of mesh."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from vogn_optax._jaxpr.walk import without_vma_check
from vogn_optax._util.devices import cast_to_varying, mesh_of, over_arrays, varying_axes
from vogn_optax._util.trees import Tree, is_traced

# (params, examples, args) -> (trees shaped like params, the loss, anything else)
Computation = Callable[[Tree, Tree, tuple[Any, ...]], tuple[Any, Any, Any]]


def run_placed(
    fn: Computation,
    params: Tree,
    examples: Tree,
    args: tuple[Any, ...],
    out_specs: Callable[[], Any],
    mixes_examples: Callable[[Tree, Tree, tuple[Any, ...]], bool],
) -> tuple[Any, Any, Any]:
    """`fn(params, examples, args)`.

    `out_specs` gives the result's layout on an explicit mesh. `mixes_examples` takes the operands
    of `fn`, and says whether the loss has a collective over the batch.
    """
    mesh = mesh_of(params, examples, args)
    if mesh.explicit_axes:
        # Explicit sharding has no rules for collectives over a vmap axis, so XLA decides inside.
        call, arrays = over_arrays(fn, params, examples, args)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(call, out_sharding=out_specs())(*arrays)
    if not mesh.manual_axes:
        return fn(params, examples, args)
    try:
        return _on_own_device(fn, params, examples, args)
    except (AssertionError, ValueError):
        # With check_vma, JAX rejects collectives over a vmap axis, so the loss can only be asked
        # about them once the check is off. Any other cause of the error is the caller's to see.
        with without_vma_check():
            # Without the check, any operation returns an array whose type names no device axis.
            operands = jax.tree.map(
                lambda x: x[None][0] if is_traced(x) else x, (params, examples, args)
            )
            if not mixes_examples(*operands):
                raise
            result = fn(*operands)
        return cast_to_varying(result, varying_axes(params, examples, args))


def spec_of(array: Any) -> PartitionSpec:
    """How `array` is split over explicit mesh axes."""
    return jax.typeof(array).sharding.spec


def _on_own_device(
    fn: Computation, params: Tree, examples: Tree, args: tuple[Any, ...]
) -> tuple[Any, Any, Any]:
    """Stops `shard_map` from summing replicated weights' gradients before they are squared."""
    axes = varying_axes(examples)
    result = fn(cast_to_varying(params, axes), examples, args)
    loss_axes = varying_axes(result[1])
    if all(loss_axes <= axes | varying_axes(leaf) for leaf in jax.tree.leaves(params)):
        return result
    # Something else that the loss reads differs between devices.
    return fn(cast_to_varying(params, axes | loss_axes), examples, args)
