"""Labelled examples in the host's memory, and the batches that are cut from them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from vogn_optax._data.inputs import Columns, read_batch
from vogn_optax._util.trees import Tree, by_path, describe, take

_MOST_BYTES = 2**31
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 16, 4096


class Examples(NamedTuple):
    """Arrays with a row for each example.

    Attributes:
        inputs: A tree of them.
        targets: The labels.
        mask: For each entry of `targets`, whether it is known.
        weights: How much each example counts.
    """

    inputs: Tree
    targets: Any
    mask: Any
    weights: Any

    @property
    def size(self) -> int:
        """The number of examples."""
        return len(self.targets)

    def resized(self, size: int) -> "Examples":
        """The first `size` examples, repeated if there are fewer."""
        return take(self, np.arange(size) % self.size)


def is_one_batch(data: Any) -> bool:
    """Whether `data` is `(inputs, targets)`, and no list of two such pairs."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    return not (isinstance(data[1], tuple | list) and len(data[1]) == 2) or not any(
        hasattr(leaf, "shape") and leaf.shape for leaf in jax.tree.leaves(data[1])
    )


def read_examples(pair: Any, columns: Columns, mask: Any = None, weights: Any = None) -> Examples:
    """`(inputs, targets)`, checked. Targets that are NaN or masked are marked as unknown."""
    if not is_one_batch(pair):
        raise TypeError(
            "The data must be a pair (inputs, targets), or an iterable of such pairs. Found "
            f"{type(pair).__name__} where a pair should be."
        )
    x, y = read_batch(pair[0], columns), read_batch(pair[1])
    if not hasattr(y, "shape"):
        raise TypeError(f"The targets must be one array, got {type(y).__name__}.")
    is_known = ~np.ma.getmaskarray(y)
    x, y = jax.tree.map(np.asarray, (x, y))
    for path, leaf in by_path({"inputs": x, "targets": y}).items():
        if leaf.dtype.kind in "OSTUMm":
            raise TypeError(
                f"{describe(path)} must hold numbers, got {leaf.dtype}. Encode text, dates and "
                "categories, or let the estimators of vogn_optax.sklearn do it."
            )
        if not y.ndim or leaf.shape[:1] != y.shape[:1] or not len(y):
            raise ValueError(
                f"{describe(path)} has shape {leaf.shape} and the targets {y.shape}. Both need a "
                "first axis with one entry for each example, and at least one example."
            )
        if leaf is not y and not np.isfinite(leaf).all():
            raise ValueError(f"{describe(path)} holds NaN or infinity. Fill in or drop those rows.")
    is_known = is_known & (y == y) & _checked_mask(mask, y.shape)
    return Examples(x, y, is_known, _checked_weights(weights, len(y)))


def joined(batches: Iterable[Examples]) -> Examples:
    """All the batches as one."""
    found, size = [], 0
    for batch in batches:
        # A loader may fill the same buffer again.
        found.append(jax.tree.map(np.array, batch))
        size += sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
        if size > _MOST_BYTES:
            raise ValueError(
                "The batches exceed 2 GB, or never end. Pass data_size=, the number of distinct "
                "examples, and they are read as training goes."
            )
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found)


def without_copies(examples: Examples) -> Examples:
    """Each row once, if the inputs that repeat mostly repeat their targets too.

    Noisy real numbers never do that, so such rows are copies, which would make the noise look 0.
    """
    inputs = row_numbers(examples.inputs)
    rows = row_numbers((inputs, examples.targets, examples.mask))
    _, firsts = np.unique(rows, return_index=True)
    is_repeated = np.bincount(inputs) > 1
    if 2 * np.sum(is_repeated & (np.bincount(inputs[firsts]) == 1)) <= is_repeated.sum():
        return examples
    firsts.sort()
    weights = np.bincount(rows, examples.weights)[rows[firsts]]
    return take(examples, firsts)._replace(weights=weights / weights.mean())


def row_numbers(tree: Tree) -> np.ndarray:
    """A number from 0 on for each row, which is the same for rows that are."""
    leaves = [np.ascontiguousarray(x.reshape(len(x), -1)) for x in jax.tree.leaves(tree)]
    rows = np.concatenate([leaf.view(np.uint8) for leaf in leaves], 1)
    return np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_inverse=True)[1]


def held_out(examples: Examples) -> tuple[Examples, Examples | None]:
    """Those to train on, and up to a tenth to calibrate on. That is a power of two."""
    if examples.size < 10 * _FEWEST_HELD_OUT:
        return examples, None
    count = min(1 << (examples.size // 10).bit_length() - 1, _MOST_HELD_OUT)
    # A row keeps its lot as the data grow, so that a fit which starts from the last one holds out
    # nearly the same rows.
    order = np.argsort(np.random.default_rng(0).random(examples.size))
    return take(examples, order[count:]), take(examples, order[:count])


def unweighted(examples: Examples) -> Examples:
    """As many examples, each repeated in proportion to its weight."""
    ends = np.cumsum(examples.weights, dtype=float)
    rows = np.searchsorted(ends, (np.arange(examples.size) + 0.5) * ends[-1] / examples.size)
    return take(examples, rows)._replace(weights=np.ones_like(examples.weights))


def shuffled_batches(examples: Examples, size: int, seed: Any) -> Iterator[Examples]:
    """Batches without end. Each example comes once in every pass."""
    rng, rows = np.random.default_rng(seed), np.zeros(0, int)
    while True:
        while len(rows) < size:
            rows = np.concatenate([rows, rng.permutation(examples.size)])
        yield take(examples, rows[:size])
        rows = rows[size:]


def passes(data: Any) -> Iterator[Any]:
    """The batches of `data`, again and again for as long as it gives any."""
    while (first := next(batches := iter(data), None)) is not None:
        yield from itertools.chain([first], batches)


def _checked_mask(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.ones(shape[:1], bool) if mask is None else np.asarray(mask)
    if not mask.ndim or mask.shape != shape[: mask.ndim] or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"mask must hold a boolean for each target or example, shape {shape}, got "
            f"{mask.dtype}{list(mask.shape)}."
        )
    return np.broadcast_to(mask.astype(bool).T, shape[::-1]).T


def _checked_weights(weights: Any, size: int) -> np.ndarray:
    weights = np.ones(size) if weights is None else np.asarray(weights, float)
    if weights.shape != (size,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"weights must hold a number of 0 or more for each of {size} examples.")
    return weights
