"""The forms that a model's outputs take, and how their shapes meet those of the targets."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vogn_optax._util.trees import Tree, widen


class Noisy(NamedTuple):
    """Outputs together with all of their noise, in one shape."""

    centre: jax.Array
    noise: jax.Array


class Components(NamedTuple):
    """Mixtures of normals, with the components on the last axis."""

    log_weights: jax.Array
    means: jax.Array
    stddevs: jax.Array


jax.export.register_namedtuple_serialization(Noisy, serialized_name="vogn_optax.Noisy")
jax.export.register_namedtuple_serialization(Components, serialized_name="vogn_optax.Components")


def is_pair(outputs: Tree) -> bool:
    """Whether `outputs` are means with their noise."""
    return isinstance(outputs, tuple | list) and len(outputs) == 2


def as_array(outputs: Tree, name: str) -> jax.Array:
    """`outputs` in 32 bits or more. They must be one array, of what `name` says."""
    if not (hasattr(outputs, "shape") or isinstance(outputs, float | int)):
        raise ValueError(f"The outputs must be an array of {name}, got {type(outputs).__name__}.")
    return widen(outputs)


def one_for_each(outputs: Tree, targets: jax.Array, name: str) -> tuple[Tree, tuple[int, ...]]:
    """`outputs` in the shape of `targets`, from which it may differ by a last axis of length 1."""
    shape = _label_shape(outputs)
    if shape not in (targets.shape, (*targets.shape, 1)) and (*shape, 1) != targets.shape:
        raise ValueError(
            f"The targets must have the shape of the {name}, {shape}, got {targets.shape}. "
            "Reshape one of them. For class indices, use Categorical."
        )
    return _reshaped(outputs, targets.shape), targets.shape


def in_shape_of(outputs: Tree, unit: ArrayLike) -> Tree:
    """A batch's `outputs`, with each example's shaped like `unit` if they are as many."""
    shape, wanted = _label_shape(outputs), jnp.shape(unit)
    fits = math.prod(shape[1:]) == math.prod(wanted)
    return _reshaped(outputs, shape[:1] + wanted) if fits else outputs


def _label_shape(outputs: Tree) -> tuple[int, ...]:
    shape = jax.tree.leaves(outputs)[0].shape
    return shape[:-1] if isinstance(outputs, Components) else shape


def _reshaped(outputs: Tree, shape: tuple[int, ...]) -> Tree:
    axes = len(_label_shape(outputs))
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[axes:]), outputs)
