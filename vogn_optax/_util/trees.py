"""Matching one tree to another leaf by leaf, with errors that name the leaf."""

import sys
from collections.abc import Callable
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
    if is_traced(value):
        # Outside `jax.set_mesh`, a traced `zeros_like` forgets the mesh that `value` lives on.
        return jnp.where(False, widen(value), 0)
    return jnp.zeros_like(value, dtype=wide_dtype(value))


def is_traced(value: Any) -> bool:
    """Whether `value` is abstract, so that Python cannot inspect it."""
    return isinstance(value, jax.core.Tracer)


def describe(path: Path) -> str:
    """A path as it appears in messages."""
    return repr("/".join(path)) if path else "at the root"


def leaves_with_keys(
    tree: Tree, is_leaf: Callable[[Any], bool] = lambda _: False
) -> list[tuple[jax.tree_util.KeyPath, Any]]:
    """The leaves of `tree` with their key paths, in which Flax's boxes take no level."""
    boxes, found = _box_types(), []
    for keys, node in jax.tree.leaves_with_path(tree, lambda x: is_leaf(x) or isinstance(x, boxes)):
        if isinstance(node, boxes):
            inside = leaves_with_keys(_content(node), is_leaf)
            found += [((*keys, *inner), leaf) for inner, leaf in inside]
        else:
            found.append((keys, node))
    return found


def unboxed(tree: Tree) -> Tree:
    """`tree` with each of Flax's boxes replaced by what it holds."""
    boxes = _box_types()
    return jax.tree.map(
        lambda node: unboxed(_content(node)) if isinstance(node, boxes) else node,
        tree,
        is_leaf=lambda node: isinstance(node, boxes),
    )


def is_hijax(node: Any) -> bool:
    """Whether `node` is one of NNX's variables that JAX sees as a leaf that can change."""
    return isinstance(node, _box_types()) and getattr(node, "hijax", False)


def present_values(tree: Tree) -> Tree:
    """`tree` with each hijax variable replaced by the array that it holds now."""
    if "flax.nnx" not in sys.modules:
        return tree
    return jax.tree.map(lambda leaf: _content(leaf) if is_hijax(leaf) else leaf, tree)


def by_path(tree: Tree, *, keep_none: bool = False) -> dict[Path, Any]:
    """The leaves of `tree` in order, keyed so that containers' types do not matter."""
    leaves = leaves_with_keys(tree, lambda node: keep_none and node is None)
    return {plain_path(keys): leaf for keys, leaf in leaves}


def masked_paths(tree: Tree) -> list[Path]:
    """Where `optax.masked` or `optax.partition` has cut subtrees out of `tree`."""
    leaves = leaves_with_keys(tree, lambda node: isinstance(node, optax.MaskedNode))
    return [plain_path(keys) for keys, leaf in leaves if isinstance(leaf, optax.MaskedNode)]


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


def plain_path(keys: jax.tree_util.KeyPath) -> Path:
    """A key path from `leaves_with_keys` as strings."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _box_types() -> tuple[type, ...]:
    """NNX's variables and linen's partitioning boxes, which Flax adds and removes freely."""
    # Flax takes seconds to import, and no tree can hold its types before it has been imported.
    homes = {"flax.nnx": "Variable", "flax.core.meta": "Partitioned"}
    return tuple(
        getattr(sys.modules[home], name) for home, name in homes.items() if home in sys.modules
    )


def _content(box: Any) -> Tree:
    if is_hijax(box):
        return box.get_raw_value()
    (content,) = jax.tree.leaves(box, is_leaf=lambda node: node is not box)
    return content


def take(tree: Tree, rows: Any) -> Tree:
    """`rows` of each leaf."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)
