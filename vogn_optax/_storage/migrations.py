"""Reads the manifest of any earlier format as one of the current format.

To change the format, raise `VERSION`, say in `upgraded` how to read the one before, and store a
sample in tests/data. A migration works on the manifest in memory, so no file is ever rewritten.
"""

from typing import Any

import jax
import numpy as np

from vogn_optax._storage.routes import Route, path_of, routes_of
from vogn_optax._util.trees import Path, Tree, by_path

Manifest = dict[str, Any]
VERSION = 4
# The arrays that a basis and its search have for each axis of a leaf.
_AXIS_FIELDS = ("vectors", "coupling", "probes", "sketch")


def upgraded(manifest: Manifest, template: Tree) -> Manifest:
    """`manifest` in the current format. `template` is as much of the tree as the reader knows."""
    if manifest["version"] == 1:
        manifest = _from_format_1(manifest, template)
    # A state of format 2 that came by Flax or pickle keeps its shapes, so any format may hold them.
    return _with_unit_axes(manifest, template) | {"version": VERSION}


def unit_axis_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Format 2 gave an axis of length 1 empty arrays. Zeros of this shape replace one."""
    return (shape[0], 1, 1) if tuple(shape[1:]) in ((1, 0), (0, 0)) else None


def _with_unit_axes(manifest: Manifest, template: Tree) -> Manifest:
    still_empty = {path for path, leaf in by_path(template).items() if 0 in np.shape(leaf)}

    def filled(leaf: dict[str, Any]) -> dict[str, Any]:
        path, shape = path_of(leaf["path"]), unit_axis_shape(leaf["shape"])
        if shape and path and path[-1] in _AXIS_FIELDS and path not in still_empty:
            return leaf | {"shape": shape, "is_absent": True}
        return leaf

    return manifest | {"leaves": list(map(filled, manifest["leaves"]))}


def _from_format_1(manifest: Manifest, template: Tree) -> Manifest:
    """Format 1 kept its arrays in the folder itself, and called a posterior's scale "stddev"."""
    routes = [leaf["path"] for leaf in manifest["leaves"]]
    if manifest["format"] == "posterior":
        routes = [["scale", *route[1:]] if route[0] == "stddev" else route for route in routes]
    leaves = [
        leaf | {"path": route}
        for leaf, route in zip(manifest["leaves"], _with_value(routes, template), strict=True)
    ]
    return manifest | {"arrays": "", "settings": manifest["settings"] or {}, "leaves": leaves}


def _with_value(routes: list[Route], template: Tree) -> list[Route]:
    """Format 1 dropped a last attribute named `value` from every path, and not from NNX's alone."""
    old_paths = [_format_1_path(keys) for keys, _ in jax.tree.leaves_with_path(template)]
    known = dict(zip(old_paths, routes_of(template), strict=True))
    # Without a template, the loss shows where a leaf seems to have other leaves below it.
    parents = {path_of(route[:length]) for route in routes for length in range(len(route))}
    return [
        known.get(path_of(route), [*route, "value"] if path_of(route) in parents else route)
        for route in routes
    ]


def _format_1_path(keys: jax.tree_util.KeyPath) -> Path:
    if keys and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
