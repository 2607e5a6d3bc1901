"""The tables of the study `tables`, and its rivals.

The list was fixed before the estimators were designed. Their rules were chosen on other tables.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OrdinalEncoder

REGRESSIONS = ("diabetes", "concrete", "kin8nm", "california", "protein")
CLASSIFICATIONS = ("cancer", "digits", "affairs", "adult")
# The CRPS is twice the mean pinball loss at these levels. The ends give the 90% interval.
LEVELS = np.arange(1, 20) / 20


class Split(NamedTuple):
    """Raw DataFrames and their targets."""

    x: Any
    x_test: Any
    y: np.ndarray
    y_test: np.ndarray


def split(name: str, seed: int, folder: Path) -> Split:
    """The UCI sets have published splits. Of the others, a random fifth is the test set."""
    if name in ("concrete", "kin8nm", "protein"):
        with np.load(folder / "uci" / f"{name}.npz") as file:
            x, y, rows = pd.DataFrame(file["x"]), file["y"].ravel(), file["test_rows"][seed - 1]
        is_test, x.columns = np.isin(np.arange(len(y)), rows), x.columns.map(str)
        return Split(x[~is_test], x[is_test], y[~is_test], y[is_test])
    x, y = _table(name, folder / "tables")
    return Split(*train_test_split(x, np.asarray(y), test_size=0.2, random_state=seed))


def _table(name: str, folder: Path) -> tuple[Any, Any]:
    if name == "california":
        x = pd.read_csv(next(folder.glob("california_housing.csv*")))
        return x, x.pop("median_house_value") / 1e5
    if name == "adult":
        options = {"header": None, "na_values": "?", "skipinitialspace": True, "comment": "|"}
        parts = [pd.read_csv(path, **options) for path in sorted(folder.glob("adult-*"))]
        x = pd.concat(parts, ignore_index=True).rename(columns=str)
        return x, x.pop("14").str.rstrip(".")
    if name == "affairs":
        from statsmodels.datasets import fair

        x = fair.load_pandas().data
        return x, x.pop("affairs") > 0
    load = getattr(datasets, f"load_{'breast_cancer' if name == 'cancer' else name}")
    return load(return_X_y=True, as_frame=True)


def boosting(data: Split, seed: int, has_classes: bool) -> dict[str, Any]:
    """scikit-learn's histogram boosting, with one more model for each quantile."""
    x, x_test = _categorical(data)
    options = {"early_stopping": True, "max_iter": 1000, "random_state": seed}
    if has_classes:
        model = ensemble.HistGradientBoostingClassifier(**options).fit(x, data.y)
        return {"probabilities": model.predict_proba(x_test)}

    def predict(**loss: Any) -> np.ndarray:
        model = ensemble.HistGradientBoostingRegressor(**loss, **options)
        return model.fit(x, data.y).predict(x_test)

    quantiles = [predict(loss="quantile", quantile=level) for level in LEVELS]
    return {"mean": predict(), "quantiles": np.sort(quantiles, 0)}


def catboost(data: Split, seed: int, has_classes: bool) -> dict[str, Any]:
    """CatBoost, with a second model for a normal distribution."""
    import catboost as library
    from scipy.stats import norm

    texts = list(data.x.select_dtypes(exclude=["number", "bool"]))
    x, x_test = (table.fillna(dict.fromkeys(texts, "missing")) for table in data[:2])
    x, x_stop, y, y_stop = train_test_split(x, data.y, test_size=0.1, random_state=seed)
    options = {"random_seed": seed, "verbose": False, "thread_count": 1, "cat_features": texts}
    options |= {"early_stopping_rounds": 50, "allow_writing_files": False}

    def fitted(model: Any, **loss: Any) -> Any:
        return model(**options, **loss).fit(x, y, eval_set=(x_stop, y_stop))

    if has_classes:
        return {"probabilities": fitted(library.CatBoostClassifier).predict_proba(x_test)}
    spread = fitted(library.CatBoostRegressor, loss_function="RMSEWithUncertainty")
    centre, variance = spread.predict(x_test).T
    found = {"mean": fitted(library.CatBoostRegressor).predict(x_test)}
    return found | _normal(norm(centre, variance**0.5), data.y_test)


def ngboost(data: Split, seed: int, has_classes: bool) -> dict[str, Any]:
    """NGBoost's normal distribution."""
    from ngboost import NGBRegressor
    from scipy.stats import norm

    x, x_test = _numeric(data)
    model = NGBRegressor(early_stopping_rounds=10, random_state=seed, verbose=False).fit(x, data.y)
    found = norm(**model.pred_dist(x_test, model.best_val_loss_itr + 1).params)
    return {"mean": found.mean()} | _normal(found, data.y_test)


def mapie_cv(data: Split, seed: int, has_classes: bool) -> dict[str, Any]:
    """MAPIE's CV+ around histogram boosting."""
    from mapie.regression import CrossConformalRegressor

    x, x_test = _numeric(data)
    trees = ensemble.HistGradientBoostingRegressor(
        early_stopping=True, max_iter=1000, random_state=seed
    )
    model = CrossConformalRegressor(trees, 0.9, random_state=seed).fit_conformalize(x, data.y)
    parts = np.array_split(x_test, 8)
    return {"interval": np.concatenate([model.predict_interval(p)[1][..., 0] for p in parts]).T}


def mapie_cqr(data: Split, seed: int, has_classes: bool) -> dict[str, Any]:
    """MAPIE's conformalised quantile regression around histogram boosting."""
    from mapie.regression import ConformalizedQuantileRegressor

    x, x_test = _numeric(data)
    x, x_left, y, y_left = train_test_split(x, data.y, test_size=0.2, random_state=seed)
    trees = ensemble.HistGradientBoostingRegressor(
        "quantile", early_stopping=True, max_iter=1000, random_state=seed
    )
    model = ConformalizedQuantileRegressor(trees, 0.9).fit(x, y).conformalize(x_left, y_left)
    return {"interval": model.predict_interval(x_test)[1][..., 0].T}


def _normal(distribution: Any, y: np.ndarray) -> dict[str, Any]:
    return {"quantiles": distribution.ppf(LEVELS[:, None]), "log_prob": distribution.logpdf(y)}


def _categorical(data: Split) -> list[Any]:
    texts = data.x.select_dtypes(exclude=["number", "bool"])
    types = {name: texts[name].astype("category").dtype for name in texts}
    return [table.astype(types) for table in data[:2]]


def _numeric(data: Split) -> tuple[np.ndarray, np.ndarray]:
    texts = make_column_selector(dtype_exclude=["number", "bool"])
    numbers = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    encode = make_column_transformer((numbers, texts), remainder=SimpleImputer(strategy="median"))
    return encode.fit_transform(data.x), encode.transform(data.x_test)
