"""What the types of arrays say about devices, under `jit`, `shard_map` and `pmap`."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from vogn_optax._util.trees import Tree, is_traced, unflatten_like, wide_dtype

AxisName = Hashable | tuple[Hashable, ...]


def axis_tuple(axis_name: AxisName) -> tuple[Any, ...]:
    """No name, one name or several, as a tuple."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def mesh_of(*trees: Tree) -> AbstractMesh:
    """The ambient mesh, or else the one that the arrays live on. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in _jax_arrays(trees)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def partitioned_ways(mesh: AbstractMesh) -> int:
    """Over how many of the mesh's devices the compiler, not the user, splits the work."""
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def may_be_partitioned(mesh: AbstractMesh) -> bool:
    """Whether the compiler may split arrays. `jit(in_shardings=...)` leaves no mesh to see."""
    return jax.device_count() > 1 if mesh.empty else partitioned_ways(mesh) > 1


def varying_axes(*trees: Tree) -> frozenset[Hashable]:
    """The `shard_map` axes along which any array is typed as differing between devices."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in _jax_arrays(trees)))


def cast_to_varying(tree: Tree, axes: Iterable[Hashable]) -> Tree:
    """`tree` typed as varying along `axes`. Casting twice raises, so this casts what is missing."""
    wanted = frozenset(axes)

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(wanted - varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def accumulate(term: Callable[[jax.Array], Tree], count: int) -> Tree:
    """The sum of `term(i)` for i below `count`, in memory and compile time that ignore `count`."""
    if count == 1:
        return term(jnp.int32(0))
    # The loop reuses the trace that gives the types.
    term = jax.jit(term)
    zeros = jax.tree.map(zeros_of_type, term.eval_shape(np.int32(0)))
    # A derivative of the sum, such as clipping takes, must not keep every term's arrays either.
    forgetful = jax.checkpoint(term, prevent_cse=False)

    def add(index: jax.Array, total: Tree) -> Tree:
        return jax.tree.map(jnp.add, total, forgetful(index))

    return lax.fori_loop(np.int32(0), np.int32(count), add, zeros)


def zeros_of_type(kind: jax.ShapeDtypeStruct) -> jax.Array:
    """Zeros that can start a loop whose step returns `kind`, on any mesh."""
    aval = jax.typeof(kind)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    zero = jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
    return cast_to_varying(zero, aval.manual_axis_type.varying)


def over_arrays(fn: Callable[..., Tree], *operands: Tree) -> tuple[Callable[..., Tree], list[Any]]:
    """`fn(*operands)` as a function of the operands' JAX arrays alone, and those arrays."""
    leaves = jax.tree.leaves(operands)

    def call(*arrays: jax.Array) -> Tree:
        supply = iter(arrays)
        return fn(*unflatten_like(operands, [next(supply) if _is_array(x) else x for x in leaves]))

    return call, _jax_arrays(operands)


def placed_like(value: Any, target: Any) -> jax.Array:
    """`value` with the shape and devices of `target`, in float32 or wider."""
    value = jnp.broadcast_to(jnp.asarray(value, wide_dtype(target)), jnp.shape(target))
    if is_traced(value) or is_traced(target):
        sharding = jax.typeof(target).sharding
        return jax.reshard(value, sharding) if sharding.mesh.explicit_axes else value
    # Committing an array that was free to move would make the step compile again.
    return jax.device_put(value, target.sharding) if getattr(target, "committed", False) else value


def replicated(tree: Tree) -> Tree:
    """`tree`, kept whole on every device where the compiler would be free to split it."""
    mesh = mesh_of(tree)
    if partitioned_ways(mesh) == 1 or mesh.explicit_axes:
        return tree
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: lax.with_sharding_constraint(x, whole) if is_traced(x) else x, tree
    )


def compiler_sharded(fn: Callable[..., Tree], result_like: Tree) -> Callable[..., Tree]:
    """`fn`, free of the rules of explicit sharding inside. Its result is split as `result_like` is.

    Those rules refuse to reshape or contract an axis that is split, as a basis must.
    """

    def call(*operands: Tree) -> Tree:
        mesh = mesh_of(operands)
        if not mesh.explicit_axes:
            return fn(*operands)
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, result_like)
        inner, arrays = over_arrays(fn, *operands)

        @jax.jit
        def placed(*arrays: jax.Array) -> Tree:
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(inner, out_sharding=specs)(*arrays)

        return placed(*arrays)

    return call


def data_axes(mesh: Mesh | AbstractMesh | None, sample_axis: AxisName) -> tuple[Any, ...]:
    """The axes of `mesh` that split the batch: all but `sample_axis`."""
    if mesh is None:
        if sample_axis is not None:
            raise ValueError("sample_axis names an axis of a mesh: pass mesh= too.")
        return ()
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must come from jax.make_mesh, got {type(mesh).__name__}.")
    for axis in axis_tuple(sample_axis):
        if axis not in mesh.axis_names:
            raise ValueError(f"sample_axis {axis!r} is not among the mesh's {mesh.axis_names}.")
    return tuple(axis for axis in mesh.axis_names if axis not in axis_tuple(sample_axis))


def even_share(what: str, count: int, mesh: Mesh | AbstractMesh, axes: tuple[Any, ...]) -> int:
    """Each device's part of `count` when `axes` split it."""
    ways = math.prod(mesh.shape[axis] for axis in axes)
    if count % ways:
        raise ValueError(
            f"{what}, {count}, must be a multiple of the {ways} devices that share it. "
            f"Pad it to a multiple of {ways}; in training, give the padding weights of 0."
        )
    return count // ways


def shard_over(
    mesh: Mesh | AbstractMesh,
    fn: Callable[[Tree, Tree], Tree],
    whole: Tree,
    split: Tree,
    axes: tuple[Any, ...],
    out_spec: PartitionSpec,
) -> Tree:
    """`fn(whole, split)` on each device, with the first axis of `split` divided over `axes`."""
    call, arrays = over_arrays(fn, whole, split)
    n_whole = len(_jax_arrays(whole))
    specs = [PartitionSpec()] * n_whole + [PartitionSpec(axes or None)] * (len(arrays) - n_whole)
    if mesh.explicit_axes:
        arrays = jax.reshard(arrays, [NamedSharding(mesh, spec) for spec in specs])
    return jax.shard_map(
        call, mesh=mesh, in_specs=tuple(specs), out_specs=out_spec, check_vma=False
    )(*arrays)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array)


def _jax_arrays(tree: Tree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if _is_array(leaf)]
