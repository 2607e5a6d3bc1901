"""Matching one tree to another leaf by leaf, with errors that name the leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Tree = Any
Path = tuple[str, ...]


def wide_dtype(*values: Any) -> jnp.dtype:
    """The dtype for state, squares and sums: float32, or float64 if any value is."""
    is_double = any(jnp.result_type(value) == jnp.float64 for value in values)
    return jnp.dtype(jnp.float64 if is_double else jnp.float32)


def widen(value: Any) -> jax.Array:
    """`value` in float32 or wider."""
    return jnp.asarray(value, wide_dtype(value))


def wide_zeros(value: Any) -> jax.Array:
    """Zeros with the shape and sharding of `value`, in float32 or wider."""
    return jnp.zeros_like(value, dtype=wide_dtype(value))


def is_traced(value: Any) -> bool:
    """Whether `value` is abstract, so that Python cannot inspect it."""
    return isinstance(value, jax.core.Tracer)


def describe(path: Path) -> str:
    """A path as it appears in messages."""
    return repr("/".join(path)) if path else "at the root"


def by_path(tree: Tree, *, keep_none: bool = False) -> dict[Path, Any]:
    """The leaves of `tree` in order, keyed so that containers' types do not matter."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=(lambda x: x is None) if keep_none else None)
    return {plain_path(path): leaf for path, leaf in leaves}


def masked_paths(tree: Tree) -> list[Path]:
    """Where `optax.masked` or `optax.partition` has cut subtrees out of `tree`."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    return [plain_path(path) for path, leaf in leaves if isinstance(leaf, optax.MaskedNode)]


def is_below(path: Path, prefixes: list[Path]) -> bool:
    """Whether `path` is one of `prefixes` or lies inside one."""
    return any(path[: len(prefix)] == prefix for prefix in prefixes)


def align(
    tree: Tree, params: Tree, name: str, remedy: str, *, prefix: bool = False, gaps: bool = False
) -> list[Any]:
    """One leaf of `tree` for each leaf of `params`, leaving out what optax has masked.

    With `prefix`, one number may stand for a whole subtree of `params`. With `gaps`, so may None.
    """
    available = by_path(tree, keep_none=gaps)
    chosen = []
    for path in by_path(params):
        candidates = [path[:length] for length in range(len(path) + 1)] if prefix else [path]
        match = next((candidate for candidate in candidates if candidate in available), None)
        if match is None or (match != path and np.ndim(available[match])):
            raise ValueError(f"{name} has nothing for the leaf {describe(path)}. {remedy}")
        chosen.append(match)
    masked = masked_paths(params)
    for path in available.keys() - chosen:
        covers_masked = prefix and any(is_below(cut, [path]) for cut in masked)
        if chosen and not (available[path] is None or is_below(path, masked) or covers_masked):
            raise ValueError(f"{name} has a leaf {describe(path)} that params lacks. {remedy}")
    return [available[path] for path in chosen]


def align_shapes(
    tree: Tree, params: Tree, name: str, remedy: str, *, prefix: bool = False, gaps: bool = False
) -> list[Any]:
    """`align`, for a tree whose arrays must also have the shapes of `params`."""
    leaves = align(tree, params, name, remedy, prefix=prefix, gaps=gaps)
    for (path, param), leaf in zip(by_path(params).items(), leaves, strict=True):
        if np.shape(leaf) != np.shape(param) and (np.ndim(leaf) or not prefix):
            raise ValueError(
                f"{name} has shape {np.shape(leaf)} for the leaf {describe(path)}, "
                f"whose shape is {np.shape(param)}. {remedy}"
            )
    return leaves


def unflatten_like(tree: Tree, leaves: Any) -> Tree:
    """`leaves` arranged as `tree`."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def check_real(params: Tree) -> None:
    """Raises unless every leaf is a real floating-point array."""
    for path, leaf in by_path(params).items():
        kind = getattr(leaf, "dtype", type(leaf))
        if not (hasattr(leaf, "dtype") or kind is float) or not jnp.issubdtype(kind, jnp.floating):
            raise TypeError(
                f"params must hold real floating-point arrays, but the leaf {describe(path)} is "
                f"{kind}. Cast it, store a complex weight as two real ones, or keep what is not "
                "trained out of params and pass it to the loss as an extra argument."
            )


def plain_path(path: jax.tree_util.KeyPath) -> Path:
    """A key path as strings."""
    # An NNX variable keeps its array under `.value`; `nnx.as_pure` removes that level.
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
