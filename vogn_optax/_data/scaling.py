"""The units in which a network sees its inputs and gives its outputs.

Scaling happens on the host and in 64 bits, so a time of 1.7e9 keeps its seconds.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vogn_optax._data.examples import Examples
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._util.trees import Tree, by_path, unflatten_like

# A column is of a usual size if its spread and its entries stay in these bounds, and its mean lies
# within so many spreads of 0.
_LEAST_SPREAD, _GREATEST_SPREAD, _GREATEST_ENTRY, _FARTHEST_MEAN = 0.1, 4.0, 10.0, 4.0


class Scaling(NamedTuple):
    """The network sees `(inputs - origin) / extent`, and answers in `unit`s from `shift`.

    Attributes:
        tables: `(origin, extent)` for each input that is a table of numbers, by its name.
        shift: Shaped like one example's targets, or None if they have no units.
        unit: Likewise.
    """

    tables: dict[str, Any]
    shift: Any = None
    unit: Any = None

    @property
    def changes_units(self) -> bool:
        """Whether the network's weights are of no use without it."""
        is_plain = all(
            (origin == 0).all() and (extent == 1).all() for origin, extent in self.tables.values()
        )
        return self.unit is not None or not is_plain

    def inputs(self, inputs: Tree) -> Tree:
        """`inputs` as the network sees them."""
        leaves = named(inputs)
        for name, (origin, extent) in self.tables.items():
            if name not in leaves or np.shape(leaves[name])[1:] != origin.shape:
                found = {name: np.shape(leaf) for name, leaf in leaves.items()}
                raise ValueError(
                    f"The model was fitted to {name} with rows of shape {origin.shape}, but got "
                    f"{found}. Pass a batch with the same columns."
                )
            leaves[name] = (leaves[name] - origin) / extent
        return unflatten_like(inputs, leaves.values())

    def examples(self, likelihood: Likelihood, examples: Examples) -> Examples:
        """`examples` with scaled inputs, with targets less `shift`, and the ignored ones masked."""
        inputs, targets, mask, weights = examples
        if self.shift is not None:
            mask = mask & (targets != likelihood.ignore if likelihood.ignore is not None else True)
            targets = targets - (self.shift.reshape(()) if self.shift.size == 1 else self.shift)
        return Examples(self.inputs(inputs), targets, mask, weights)

    def for_examples(self, likelihood: Likelihood) -> Likelihood:
        """The likelihood of what `examples` gives, where a target may equal `ignore` by chance."""
        if self.shift is not None and likelihood.ignore is not None:
            likelihood = copy.copy(likelihood)
            object.__setattr__(likelihood, "ignore", None)
        return likelihood

    def outputs(self, likelihood: Likelihood, outputs: Tree, gain: Any, level: Any) -> Tree:
        """The network's `outputs` as the likelihood takes them, for targets less `shift`."""
        outputs = likelihood.at_level(outputs, level)
        if self.unit is None:
            return outputs
        return likelihood.rescaled(likelihood.with_gain(outputs, gain), 0 * self.unit, self.unit)

    def to_dict(self) -> dict[str, Any]:
        """As JSON values, which keep 64 bits."""
        tables = {name: [x.tolist() for x in pair] for name, pair in self.tables.items()}
        targets = None if self.unit is None else [self.shift.tolist(), self.unit.tolist()]
        return {"tables": tables, "targets": targets}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Scaling":
        """The inverse of `to_dict`."""
        tables = {name: tuple(map(np.array, pair)) for name, pair in stored["tables"].items()}
        return cls(tables, *map(np.array, stored["targets"] or ()))


def named(inputs: Tree) -> dict[str, Any]:
    """The arrays of `inputs`, under names such as "inputs/age"."""
    return {"/".join(("inputs", *path)): leaf for path, leaf in by_path(inputs).items()}


def target_scaling(likelihood: Likelihood, examples: Examples, standardize: bool) -> Scaling:
    """The scaling of the targets alone."""
    found = likelihood.target_scaling(np.where(examples.mask, examples.targets, np.nan))
    if found is None:
        return Scaling({})
    return Scaling({}, *(found if standardize else (0 * found[0], 0 * found[1] + 1)))


def input_scaling(
    inputs: Tree, numeric_columns: Callable[[dict[str, Any]], dict[str, np.ndarray]]
) -> dict[str, Any]:
    """`Scaling.tables`. A table is left in its units if all its columns are of a usual size.

    `numeric_columns(tables)` says which columns the model reads as numbers, if scaled by `tables`.
    """
    tables = {name: x for name, x in named(inputs).items() if x.ndim <= 2 and x.dtype != bool}
    found = {
        name: (np.zeros(x.shape[1:]), np.ones(x.shape[1:]))
        for name, x in tables.items()
        if x.dtype.kind not in "iu"
    }
    wanted = {name: _standardizing(x) for name, x in tables.items() if not is_usual(x)}
    for name, is_numeric in (numeric_columns(wanted) if wanted else {}).items():
        if is_numeric.any():
            origin, extent = wanted[name]
            found[name] = np.where(is_numeric, origin, 0), np.where(is_numeric, extent, 1)
    return found


def is_usual(table: np.ndarray) -> bool:
    """Whether a network's initialiser suits every column as it is."""
    table = table.astype(float)
    mean, spread, greatest = table.mean(0), _spread(table), abs(table).max(0)
    is_dense = (spread >= _LEAST_SPREAD) & (abs(mean) <= _FARTHEST_MEAN * spread)
    # Such as a flag, or a pixel at the border of flattened images.
    is_sparse = (np.mean(table == 0, 0) >= 0.5) & (greatest <= 1) & (greatest >= 1 / 256)
    is_small = (spread <= _GREATEST_SPREAD) & (greatest <= _GREATEST_ENTRY)
    return bool(np.all(is_small & (is_dense | is_sparse | (np.ptp(table, 0) == 0))))


def _standardizing(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    table = table.astype(float)
    is_flag, spread = np.isin(table, (0, 1)).all(0), _spread(table)
    extent = np.where(np.ptp(table, 0) > 0, spread, abs(table[0]))
    return np.where(is_flag, 0, table.mean(0)), np.where(is_flag, 1, extent)


def _spread(table: np.ndarray) -> np.ndarray:
    # The span keeps the rare values of a sparse column from becoming huge.
    return np.maximum(table.std(0), np.ptp(table, 0) / 8)
