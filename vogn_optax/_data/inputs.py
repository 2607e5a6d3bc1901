"""The one way in for a model's inputs: as arrays, with a table's columns matched by name."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from vogn_optax._util.containers import as_arrays
from vogn_optax._util.trees import Tree

Columns = tuple[str, ...] | None


def column_names(table: Any) -> Columns:
    """The names of a DataFrame's columns, if they tell the columns apart."""
    is_frame = hasattr(table, "iloc") and table.ndim == 2
    names = tuple(map(str, table.columns)) if is_frame else ()
    return names if names and len(set(names)) == len(names) else None


def read_batch(data: Any, columns: Columns = None) -> Tree:
    """`data` as a tree of arrays. With `columns`, whatever has names is put in their order."""
    if columns and hasattr(data, "iloc") and data.ndim == 1 and len(columns) > 1:
        data = data.to_frame().T
    if columns and isinstance(data, Mapping):
        values = list(data.values())
        data = np.column_stack([values[i] for i in _places(columns, tuple(map(str, data)))])
    elif columns and (names := column_names(data)):
        data = data.iloc[:, _places(columns, names)]
    if isinstance(data, list) and not any(getattr(x, "shape", ()) for x in data):
        data = np.asarray(data)
    return jax.tree.map(_unwrapped, as_arrays(data))


def _places(columns: tuple[str, ...], names: tuple[str, ...]) -> list[int]:
    if missing := [name for name in columns if name not in names]:
        raise ValueError(f"The table lacks the columns {missing}, which the model was fitted to.")
    return [names.index(name) for name in columns]


def _unwrapped(leaf: Any) -> Any:
    """Integers that JAX would wrap around, such as times in milliseconds, as floats."""
    if not (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.size):
        return leaf
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
    return leaf if limits.min <= leaf.min() and leaf.max() <= limits.max else leaf.astype(float)
