"""Reads the manifest of any earlier format as one of the current format.

To change the format, append a function to `_MIGRATIONS` and store a sample in tests/data. A
migration works on the manifest in memory, so stored files are never rewritten.
"""

from collections.abc import Callable
from typing import Any

import jax

from vogn_optax._storage.routes import Route, path_of, routes_of
from vogn_optax._util.trees import Path, Tree

Manifest = dict[str, Any]


def upgraded(manifest: Manifest, template: Tree) -> Manifest:
    """`manifest` in the current format. `template` is as much of the tree as the reader knows."""
    for migrate in _MIGRATIONS[manifest["version"] - 1 :]:
        manifest = migrate(manifest, template)
    return manifest | {"version": VERSION}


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


_MIGRATIONS: list[Callable[[Manifest, Tree], Manifest]] = [_from_format_1]
VERSION = len(_MIGRATIONS) + 1
