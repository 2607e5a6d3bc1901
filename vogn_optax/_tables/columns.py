"""Turns a raw table into numbers of a usual size, by scikit-learn's transformers."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, RobustScaler, StandardScaler

_MOST_CATEGORIES = 64


def column_encoder(table: pd.DataFrame) -> ColumnTransformer:
    """An unfitted transformer. Its output has the numbers first, and then the flags."""
    kinds = np.array([dtype.kind for dtype in table.dtypes])
    is_number, is_time = np.isin(kinds, list("biuf")), np.isin(kinds, list("mM"))
    numbers = np.flatnonzero(is_number | is_time)
    scale = (
        SimpleImputer(strategy="median", keep_empty_features=True),
        # A column whose quartiles are equal is left with the scale of the first of these.
        StandardScaler(),
        RobustScaler(),
        FunctionTransformer(_compressed),
    )
    one_hot = OneHotEncoder(
        sparse_output=False, handle_unknown="infrequent_if_exist", max_categories=_MOST_CATEGORIES
    )
    return make_column_transformer(
        (make_pipeline(FunctionTransformer(_numbers), *scale), numbers),
        (
            make_pipeline(FunctionTransformer(_numbers), MissingIndicator(error_on_new=False)),
            numbers,
        ),
        (
            make_pipeline(FunctionTransformer(_texts), one_hot),
            np.flatnonzero(~is_number & ~is_time),
        ),
    ).set_output(transform="default")


def _numbers(table: pd.DataFrame) -> np.ndarray:
    """A date gives its time, and its places in the year, the week and the day."""
    found: list[Any] = []
    for _, column in table.items():
        if column.dtype.kind == "M":
            times = column.dt
            found += [times.day_of_year, times.day_of_week, times.hour + times.minute / 60]
            column = column - pd.Timestamp(0, tz=times.tz)
        found.append(column.dt.total_seconds() if column.dtype.kind == "m" else column)
    return np.column_stack([x.to_numpy(float, na_value=np.nan) for x in found])


def _texts(table: pd.DataFrame) -> np.ndarray:
    """Every kind of missing value becomes one category."""
    return table.astype("string").fillna("").to_numpy(object)


def _compressed(z: np.ndarray) -> np.ndarray:
    """Tames the tails. It has no bound, so an input far from the data stays far from them."""
    return 2 * np.arcsinh(z / 2)
