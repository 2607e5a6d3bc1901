"""CV+ against its definition, and the rules on rows."""

import math

import numpy as np
import pandas as pd
import pytest

from vogn_optax._tables import conformal
from vogn_optax._tables.rows import canonical_rows, is_tame


@pytest.mark.parametrize(("size", "level"), [(9, 0.9), (40, 0.8), (101, 0.95)])
def test_intervals_and_sets_are_those_of_a_loop(size, level):
    rng = np.random.default_rng(size)
    member, y, rank = np.arange(size) % 3, rng.normal(size=size), math.ceil(level * (size + 1))
    old, new = np.sort(rng.normal(size=(2, size)), 0), np.sort(rng.normal(size=(3, 2, 4)), 1)
    for row, found in enumerate(conformal.interval(old, y, member, new, level)):
        lowers, uppers = [], []
        for (a, b), target, (lower, upper) in zip(old.T, y, new[member, :, row], strict=True):
            margin = max(a - target, target - b) / (b - a) * (upper - lower)
            lowers, uppers = [*lowers, lower - margin], [*uppers, upper + margin]
        np.testing.assert_allclose(found, [sorted(lowers)[-rank], sorted(uppers)[rank - 1]])
    old, new = rng.random(size), rng.random((3, 20, 2))
    expected = sum(old[i] > new[member[i]] for i in range(size)) < rank
    np.testing.assert_array_equal(conformal.label_sets(old, member, new, level), expected)


def test_too_few_rows_give_no_bound():
    ends = np.array([[0.0] * 5, [1.0] * 5])
    assert np.isinf(conformal.interval(ends, ends[0], np.zeros(5, int), ends[None], 0.9)).all()


def test_a_weight_is_as_many_copies_in_any_order():
    table, weights = pd.DataFrame({"a": [1.0, 2, 3], "b": list("xyz")}), np.array([2.0, 0, 1])
    copies = table.iloc[[2, 0, 0]]
    one, other = canonical_rows(table, weights), canonical_rows(copies, np.ones(3))
    assert table.iloc[one[0]].equals(copies.iloc[other[0]])


def test_only_a_few_targets_beyond_a_gap_are_wild():
    y = np.random.default_rng(0).normal(size=250)
    assert is_tame(y).all() and is_tame(1.0 * (y > 2.2)).all()
    assert is_tame(np.r_[y, [50] * 20]).all()
    assert np.flatnonzero(~is_tame(np.r_[-30, 20, 1e9, y])).tolist() == [0, 1, 2]
