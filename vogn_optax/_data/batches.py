"""Reads a user's batches once, and brings them to one size so that one program serves all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from vogn_optax._curvature.inputs import batch_size, checked_weights
from vogn_optax._util.containers import as_arrays
from vogn_optax._util.hosts import differs_between_hosts, to_numpy
from vogn_optax._util.trees import Tree

_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Added to a batch's number each time that it is read again.
_ROUND = 2**24


class WeightedBatch(NamedTuple):
    """Examples, how many times each counts, and the batch's place in the stream."""

    examples: Tree
    weights: Any
    number: np.uint32

    @property
    def size(self) -> float:
        """How many examples it counts for."""
        return float(self.weights.sum())


def check_iterable(batches: Any) -> None:
    """Raises if `batches` is a single batch, whose parts would be taken for batches."""
    is_fields = isinstance(batches, tuple) and any(hasattr(part, "shape") for part in batches)
    if is_fields or isinstance(batches, Mapping) or hasattr(batches, "__array__"):
        raise TypeError(
            f"batches must be a list or an iterator of batches, got {type(batches).__name__}, "
            "which looks like one batch. Pass [batch]."
        )


def numbered(batches: Iterable[Tree]) -> Iterable[tuple[int, Tree]]:
    """The batches with their places. A list's first few are then spread over all of it."""
    if not isinstance(batches, list | tuple):
        return enumerate(batches)
    return sorted(enumerate(batches), key=lambda pair: pair[0] * _GOLDEN_RATIO % 1)


def weighted_batches(
    batches: Iterable[tuple[int, Tree]], weights: Callable[[Tree], Any] | None, params: Tree
) -> Iterator[WeightedBatch]:
    """The batches, each padded to the greatest size so far unless several hosts share it."""
    greatest = 0
    for number, given in batches:
        batch = as_arrays(given)
        size = batch_size(batch)
        counts = None if weights is None else as_arrays(weights(given))
        counts = np.ones(size) if counts is None else checked_weights(counts, size, params)
        if differs_between_hosts((batch, counts)):
            raise ValueError(
                "Each host has batches of its own, and would get a posterior of its own. Join each "
                "array with jax.make_array_from_process_local_data, or give all hosts the same."
            )
        if all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(batch)):
            greatest = max(greatest, size)
            batch = _repeated(batch, size, greatest)
            counts = np.pad(to_numpy(counts), (0, greatest - size))
        yield WeightedBatch(batch, to_numpy(counts), np.uint32(number))


def cycled(batches: Sequence[WeightedBatch], length: int) -> list[WeightedBatch]:
    """So many batches, in turn. Each has a number, and so random numbers, of its own."""
    turns = (divmod(index, len(batches)) for index in range(length))
    return [batches[i]._replace(number=batches[i].number + np.uint32(n * _ROUND)) for n, i in turns]


def _repeated(batch: Tree, size: int, length: int) -> Tree:
    def repeat(leaf: Any) -> Any:
        rows = np.arange(length) % size
        if not isinstance(leaf, jax.Array):
            # This copies, as it must: a loader may fill the same buffer again.
            return np.asarray(leaf)[rows]
        return leaf if size == length else jax.device_get(leaf)[rows]

    return jax.tree.map(repeat, batch)
