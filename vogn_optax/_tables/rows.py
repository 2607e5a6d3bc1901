"""Which rows the members train on, and in which order."""

import numpy as np
import pandas as pd

# Whole weights of up to this mean stand for as many copies of their rows.
_MOST_COPIES = 8
# Wild targets are at most so many, and at most this share.
_MOST_WILD, _WILD_SHARE = 10, 0.02


def canonical_rows(table: pd.DataFrame, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to use, and their weights. Neither depends on the table's order.

    So a row of weight 2 gives the fit of two copies, and one of weight 0 that of none.
    """
    rows = np.flatnonzero(weights)
    if (weights % 1 == 0).all() and weights.sum() <= _MOST_COPIES * len(rows):
        rows, weights = np.repeat(rows, weights[rows].astype(int)), np.ones_like(weights)
    hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
    rows = rows[np.lexsort((weights[rows], hashes[rows]))]
    return rows, weights[rows]


def is_tame(targets: np.ndarray) -> np.ndarray:
    """False for the few targets that a gap of half the others' range cuts off from them."""
    values, count = np.sort(targets), min(int(_WILD_SHARE * len(targets)), _MOST_WILD)
    span = values[-1 - count] - values[count]
    (gaps,) = np.nonzero((np.diff(values) > span / 2) & (span > 0))
    lowest = values[gaps[gaps < count].max(initial=-1) + 1]
    highest = values[gaps[gaps >= len(values) - 1 - count].min(initial=len(values) - 1)]
    return (lowest <= targets) & (targets <= highest)
