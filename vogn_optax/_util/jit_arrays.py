"""`jax.jit` for arguments that mix arrays with flags, strings and functions."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_static
class _Static:
    """A value that is compared by equality if it can be hashed, and else by identity."""

    def __init__(self, value: Any):
        self.value = value
        try:
            hash(value)
            self._key: Any = type(value), value
        except TypeError:
            self._key = id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


def jit_arrays(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`fn`, compiled once for each value of the leaves of its arguments that are not arrays."""
    compiled = jit_split(fn, **options)
    return lambda *args: compiled(*split_arrays(args))


def quick_jit_arrays(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jit_arrays` for a program that would otherwise take far longer to compile than to run."""
    return jit_arrays(fn, compiler_options={"xla_backend_optimization_level": 0})


def jit_split(fn: Callable[..., Any], **options: Any) -> Any:
    """`fn` as a newly jitted function of what `split_arrays` makes of its arguments."""

    def joined(leaves: list[Any], structure: _Static) -> Any:
        return fn(*join_arrays(leaves, structure))

    return jax.jit(joined, **options)


def split_arrays(args: tuple[Any, ...]) -> tuple[list[Any], _Static]:
    """The leaves of `args`, with those that are not arrays made static, and their structure."""
    leaves, structure = jax.tree.flatten(args)
    return [x if is_array(x) else _Static(x) for x in leaves], _Static(structure)


def join_arrays(leaves: list[Any], structure: _Static) -> tuple[Any, ...]:
    """The inverse of `split_arrays`."""
    values = [leaf.value if isinstance(leaf, _Static) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure.value, values)


def static_part(tree: Any) -> Hashable:
    """All that `jit_arrays` traces a program for when it is given `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    return _Static(structure), *(jax.typeof(x) if is_array(x) else _Static(x) for x in leaves)


def is_array(value: Any) -> bool:
    """Whether `value` is an array that JAX can trace."""
    is_numpy = isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSTU"
    return is_numpy or isinstance(value, jax.Array)
