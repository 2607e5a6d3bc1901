"""Reads the data of a fit, checks and scales them, and deals them out in batches."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._distributions.likelihoods import Normal
from vogn_optax._prediction.fitted import as_batch
from vogn_optax._prediction.members import Scaling, take
from vogn_optax._training.compiled import check_numeric
from vogn_optax._util.trees import Tree, by_path, describe

Pair = tuple[Tree, np.ndarray]
_MOST_BYTES = 2**31
# A table whose largest entry lies in this range reaches the network as it is.
_USUAL_SIZES = 0.1, 10.0
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 16, 4096


def is_one_batch(data: Any) -> bool:
    """Whether `data` is a pair (inputs, targets), and not an iterable of such pairs."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    return not (isinstance(data[1], tuple | list) and len(data[1]) == 2) or not any(
        hasattr(leaf, "shape") and leaf.shape for leaf in jax.tree.leaves(data[1])
    )


def read_pair(pair: Any, columns: list[str] | None) -> Pair:
    """One batch as NumPy arrays, checked."""
    if not is_one_batch(pair):
        raise TypeError(
            "The data must be a pair (inputs, targets), or an iterable of such pairs. Found "
            f"{type(pair).__name__} where a pair should be."
        )
    x, y = as_batch(pair[0], columns), as_batch(pair[1])
    if not hasattr(y, "shape"):
        raise TypeError(f"The targets must be one array, got {type(y).__name__}.")
    x, y = jax.tree.map(np.asarray, (x, y))
    check_numeric({"inputs": x, "targets": y})
    for path, leaf in by_path({"inputs": x}).items():
        if not y.ndim or leaf.shape[:1] != y.shape[:1] or not len(y):
            raise ValueError(
                f"{describe(path)} has shape {leaf.shape} and the targets {y.shape}. Both need a "
                "first axis with one entry for each example, and at least one example."
            )
        if not np.isfinite(leaf).all():
            raise ValueError(f"{describe(path)} holds NaN or infinity. Fill in or drop those rows.")
    return x, y


def joined(pairs: Iterable[Pair]) -> Pair:
    """All the batches as one."""
    found, size = [], 0
    for pair in pairs:
        # A loader may fill the same buffer again.
        found.append(jax.tree.map(np.array, pair))
        size += sum(leaf.nbytes for leaf in jax.tree.leaves(pair))
        if size > _MOST_BYTES:
            raise ValueError(
                "The batches exceed 2 GB, or never end. Pass data_size=, the number of distinct "
                "examples, and they are read as training goes."
            )
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found)


def resized(pair: Tree, size: int) -> Tree:
    """The first `size` examples, repeated if there are fewer."""
    return take(pair, np.arange(size) % len(jax.tree.leaves(pair)[0]))


def scaling_of(pair: Pair, likelihood: Likelihood, standardize: bool) -> Scaling:
    """How to bring a regression's targets, and a table in units of its own, to a size near 1."""
    x, y = pair
    found: dict[str, Any] = {}
    if isinstance(likelihood, Normal):
        found = {"shift": np.zeros(y.shape[1:]), "unit": np.ones(y.shape[1:])}
        if standardize:
            known = np.ma.masked_where(~np.isfinite(y) | (y == likelihood.ignore), y.astype(float))
            shift, unit = (np.ma.filled(v, 0) for v in (known.mean(0), known.std(0)))
            # Targets that are all alike say nothing of the size of what is yet to come.
            is_flat = unit <= 1e-7 * abs(shift)
            found = {
                "shift": shift,
                "unit": np.where(is_flat, np.where(shift, abs(shift), 1), unit),
            }
    is_table = isinstance(x, np.ndarray) and x.ndim <= 2 and x.dtype.kind == "f"
    if standardize and is_table and not _USUAL_SIZES[0] <= abs(x).max() <= _USUAL_SIZES[1]:
        is_flag, span = np.isin(x, (0, 1)).all(0), np.ptp(x, 0)
        # The span keeps the rare values of a sparse column from becoming huge.
        extent = np.where(span > 0, np.maximum(x.std(0, dtype=float), span / 8), abs(x[0]))
        found["origin"] = np.where(is_flag, 0, x.mean(0, dtype=float))
        found["extent"] = np.where(is_flag, 1, extent)
    return Scaling(**{name: jnp.asarray(np.asarray(v, float)) for name, v in found.items()})


def held_out(pair: Pair) -> tuple[Pair, Pair | None]:
    """The examples to train on, and up to a tenth to calibrate on: a power of two, or none."""
    size = len(pair[1])
    if size < 10 * _FEWEST_HELD_OUT:
        return pair, None
    count = min(1 << (size // 10).bit_length() - 1, _MOST_HELD_OUT)
    # A row keeps its lot as the data grow, so that a fit which starts from the last one holds out
    # nearly the same rows.
    order = np.argsort(np.random.default_rng(0).random(size))
    return take(pair, order[count:]), take(pair, order[:count])


def shuffled_batches(pair: Pair, size: int, seed: Any) -> Iterator[Pair]:
    """Batches without end, in a new order on each pass."""
    rng, rows = np.random.default_rng(seed), np.zeros(0, int)
    while True:
        while len(rows) < size:
            rows = np.concatenate([rows, rng.permutation(len(pair[1]))])
        yield take(pair, rows[:size])
        rows = rows[size:]


def passes(data: Any) -> Iterator[Any]:
    """The batches of `data` again and again, for as long as it gives any."""
    while (first := next(batches := iter(data), None)) is not None:
        yield from itertools.chain([first], batches)
