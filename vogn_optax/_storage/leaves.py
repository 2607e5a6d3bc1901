"""Turns a leaf into an array to store, and a stored array into a leaf like a template's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from vogn_optax._util.trees import Path, describe


def storable(path: Path, leaf: Any) -> Any:
    """`leaf` as an array that Orbax can write."""
    if _is_key(leaf):
        leaf = jax.random.key_data(leaf)
    if isinstance(leaf, jax.Array):
        is_host_local = leaf.is_fully_addressable and jax.process_count() > 1
        return np.asarray(leaf) if is_host_local else leaf
    array = np.asarray(leaf)
    if array.dtype.kind in "OUS":
        raise TypeError(
            f"Only arrays and numbers can be saved, but the leaf {describe(path)} is "
            f"{type(leaf).__name__}. Put strings in settings=. Of an Equinox model save "
            "eqx.filter(model, eqx.is_array), and of an NNX model nnx.state(model)."
        )
    return array


def difference(template: Any, shape: list[int], dtype: str) -> str | None:
    """How an array of this shape and dtype differs from the one that `template` stands for."""
    if _is_key(template):
        template = jax.eval_shape(jax.random.key_data, template)
    # A Python number, such as a step count, takes whichever dtype was stored.
    wanted = np.dtype(getattr(template, "dtype", dtype)).name
    if tuple(shape) == np.shape(template) and dtype == wanted:
        return None
    kind = wanted if hasattr(template, "dtype") else type(template).__name__
    return f"{dtype}{shape}, not {kind}{list(np.shape(template))}"


def placement(template: Any) -> jax.sharding.Sharding | None:
    """Where to restore a leaf. None leaves JAX free to move it, as it is for a new array."""
    sharding = getattr(template, "sharding", None) if getattr(template, "committed", True) else None
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)):
        return sharding
    # `jax.eval_shape` keeps a mesh's axes and forgets its devices.
    axes, mesh = sharding.mesh, jax.sharding.get_mesh()
    if axes.empty:
        return None
    if mesh.shape_tuple != axes.shape_tuple:
        mesh = jax.make_mesh(axes.axis_sizes, axes.axis_names, axes.axis_types)
    return NamedSharding(mesh, sharding.spec)


def revived(array: Any, template: Any) -> Any:
    """`array` as the kind of leaf that `template` is."""
    if _is_key(template):
        return jax.random.wrap_key_data(array, dtype=template.dtype)
    if isinstance(template, jax.Array | jax.ShapeDtypeStruct):
        return jnp.asarray(array)
    return array if hasattr(template, "dtype") else array.item()


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
