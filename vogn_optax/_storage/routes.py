"""Routes: the paths of leaves as JSON, with enough detail to rebuild dicts and lists from them.

A step is a name, a dict's integer key, or a sequence's index inside a list of one.
"""

from typing import Any

import jax

from vogn_optax._util.trees import Path, Tree, leaves_with_keys, plain_path

Route = list[Any]


def routes_of(tree: Tree) -> list[Route]:
    """The route of each leaf of `tree`."""
    return [list(map(_step, keys, plain_path(keys))) for keys, _ in leaves_with_keys(tree)]


def path_of(route: Route) -> Path:
    """The key under which `by_path` has the leaf."""
    return tuple(str(step[0] if isinstance(step, list) else step) for step in route)


def nest(items: list[tuple[Route, Any]]) -> Tree:
    """Nested dicts and lists that have each value at its route."""
    if not items:
        return {}
    first_route, first_value = items[0]
    if not first_route:
        return first_value
    is_sequence = isinstance(first_route[0], list)
    children: dict[Any, list[tuple[Route, Any]]] = {}
    for (step, *rest), value in items:
        children.setdefault(step[0] if is_sequence else step, []).append((rest, value))
    nested = {key: nest(child) for key, child in children.items()}
    return [nested.get(index) for index in range(max(nested) + 1)] if is_sequence else nested


def _step(key: Any, name: str) -> Any:
    if isinstance(key, jax.tree_util.SequenceKey):
        return [key.idx]
    return key.key if isinstance(getattr(key, "key", None), int) else name
