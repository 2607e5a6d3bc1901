"""CV+ (Barber et al. 2021): intervals and sets from the rows that each member left out."""

import math

import numpy as np

_ROWS_AT_ONCE = 1024


def interval(
    left_out: np.ndarray, targets: np.ndarray, member: np.ndarray, new: np.ndarray, level: float
) -> np.ndarray:
    """Each new row's lower and upper end.

    A row's score is how far its target lies outside its member's own interval, in widths of that
    interval. So the result widens where the members' intervals do, and where they disagree.

    Args:
        left_out: The ends of that interval for each left-out row, shaped (2, rows).
        targets: Those rows' targets.
        member: Which member left each of them out.
        new: Each member's ends for the new rows, shaped (members, 2, new rows).
        level: The coverage to aim for.
    """
    rank = _rank(len(targets), level)
    if rank > len(targets):
        return np.tile([-np.inf, np.inf], (new.shape[-1], 1))
    scores = np.maximum(left_out[0] - targets, targets - left_out[1]) / _width(*left_out)
    found = []
    for first in range(0, new.shape[-1], _ROWS_AT_ONCE):
        lower, upper = new[..., first : first + _ROWS_AT_ONCE][member].transpose(1, 2, 0)
        margins = scores * _width(lower, upper)
        ends = np.partition([margins - lower, margins + upper], rank - 1)[..., rank - 1]
        found.append(ends.T * [-1, 1])
    return np.concatenate(found)


def label_sets(
    left_out: np.ndarray, member: np.ndarray, new: np.ndarray, level: float
) -> np.ndarray:
    """Whether each class is in each new row's set.

    Args:
        left_out: The probability that each left-out row's member gave its label.
        member: Which member left each of them out.
        new: Each member's probabilities, shaped (members, new rows, classes).
        level: The coverage to aim for.
    """
    likelier = sum(
        np.searchsorted(np.sort(-left_out[member == index]), -probabilities)
        for index, probabilities in enumerate(new)
    )
    return np.asarray(likelier) < _rank(len(member), level)


def _rank(size: int, level: float) -> int:
    return math.ceil(round(level * (size + 1), 9))


def _width(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return np.maximum(upper - lower, 1e-9)
