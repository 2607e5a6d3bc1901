"""The estimators, on tables as people have them."""

import pickle

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks as checks

from vogn_optax.sklearn import VognClassifier, VognRegressor


def raw_table(size, seed):
    """Eight columns once encoded, and the noiseless target."""
    rng = np.random.default_rng(seed)
    income, is_member = rng.normal(size=size), rng.random(size) < 0.5
    town = rng.choice(np.array(["north", "south", None], object), size)
    table = pd.DataFrame({"income": 1e9 + 1e6 * income, "town": town, "member": is_member})
    table["noise"] = pd.array(np.where(rng.random(size) < 0.2, np.nan, rng.random(size)), "Float64")
    return table, income + 2 * (town == "south") - is_member


@pytest.fixture(scope="module")
def regressor():
    table, signal = raw_table(500, 0)
    y = signal + 0.3 * np.random.default_rng(1).exponential(size=500)
    y[:3] = 1e4, -1e3, 500
    return VognRegressor(verbose=False).fit(table, 1e9 + y)


def test_a_skewed_distribution_is_found_in_a_raw_table_despite_three_wild_targets(regressor):
    table, signal = raw_table(2000, 2)
    y = 1e9 + signal + 0.3 * np.random.default_rng(3).exponential(size=2000)
    assert np.sqrt(np.mean((regressor.predict(table) - 1e9 - signal - 0.3) ** 2)) < 0.12
    assert np.median(regressor.predict(table, return_std=True)[1]) == pytest.approx(0.3, rel=0.25)
    lower, median, upper = regressor.predict_quantiles(table, [0.05, 0.5, 0.95]).T
    assert np.mean(upper - median) > 1.5 * np.mean(median - lower)
    assert regressor.log_prob(table, y).mean() > -stats.norm(0, 0.3).entropy()
    lower, upper = regressor.predict_interval(table)
    assert 0.87 < np.mean((lower < y) & (y < upper)) < 0.95


def test_intervals_widen_and_novelty_rises_away_from_the_data(regressor):
    near = raw_table(20, 4)[0]
    far = near.assign(income=1e9 + 2e7)
    widths = [np.diff(regressor.predict_interval(table), axis=0).mean() for table in (near, far)]
    assert widths[1] > 3 * widths[0]
    assert regressor.novelty(far).min() > regressor.novelty(near).max()


def test_columns_go_by_name_new_categories_are_taken_and_a_pickle_answers_alike(regressor):
    table = raw_table(20, 4)[0]
    found = regressor.predict(table)
    np.testing.assert_array_equal(regressor.predict(table[table.columns[::-1]]), found)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(table), found)
    odd = table.assign(town="east", income=np.nan)
    assert (abs(regressor.predict(odd) - 1e9) < 10).all()
    with pytest.raises(ValueError, match="town"):
        regressor.predict(table.drop(columns="town"))


def test_folds_of_about_one_size_compile_once_in_a_search(regressor, compilations):
    table, y = raw_table(500, 5)
    pipeline = make_pipeline(FunctionTransformer(), clone(regressor).set_params(effort=0.2))
    pipeline.fit(table, y).predict(table)
    compilations.clear()
    search = GridSearchCV(pipeline, {"vognregressor__effort": [0.01, 0.3]}, cv=3, refit=False)
    assert search.fit(table, y).best_params_ == {"vognregressor__effort": 0.3}
    assert not compilations


def test_labels_of_text_get_the_probabilities_of_the_true_model_and_sets_that_cover():
    (table, signal), (new, new_signal) = raw_table(500, 6), raw_table(2000, 7)
    rng = np.random.default_rng(8)
    y, new_y = (np.where(rng.logistic(size=len(s)) < s, "yes", "no") for s in (signal, new_signal))
    model = VognClassifier(verbose=False).fit(table, y)
    oracle = LogisticRegression().fit(signal[:, None], y).predict_proba(new_signal[:, None])
    assert log_loss(new_y, model.predict_proba(new)) < 1.08 * log_loss(new_y, oracle)
    assert 0.86 < model.predict_set(new)[np.arange(2000), 1 * (new_y == "yes")].mean() < 0.95
    weighted = clone(model).set_params(class_weight={"no": 9, "yes": 1}).fit(table, y)
    assert weighted.predict_proba(new)[:, 1].mean() < oracle[:, 1].mean() - 0.2


def test_a_module_of_ones_own_reads_dates():
    days = pd.date_range("2024-01-01", periods=60, tz="UTC")
    table, y = pd.DataFrame({"day": days.where(np.arange(60) != 2)}), days.day_of_week >= 4
    model = VognClassifier(module=nn.Dense(2), verbose=False)
    assert cross_val_score(model, table, y, cv=2).min() > 0.9


# All the checks take minutes, so `python -m benchmarks tables --only checks` runs the rest.
@pytest.mark.parametrize(
    "check", [checks.check_regressors_int, checks.check_sample_weight_equivalence_on_dense_data]
)
def test_scikit_learns_strictest_checks(check):
    check("VognRegressor", VognRegressor(effort=0.05, module=nn.Dense(12), verbose=False))
