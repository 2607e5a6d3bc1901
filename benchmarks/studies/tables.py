"""The scikit-learn estimators against gradient boosting, on nine tables with three splits each.

The rivals need the packages catboost, ngboost and mapie, and one table needs statsmodels.
`--only checks` runs scikit-learn's `check_estimator` instead.
"""

import functools
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import check_estimator

from benchmarks import tables, tabular
from benchmarks.runner import TEST_SEEDS, Runner, Scores, Settings, selected
from benchmarks.tabular import CLASSIFICATIONS, LEVELS, REGRESSIONS, Split
from vogn_optax.sklearn import VognClassifier, VognRegressor

RIVALS = ("boosting", "catboost", "ngboost", "mapie_cv", "mapie_cqr")


def muon(data_size: int, num_steps: int) -> optax.GradientTransformation:
    """The ablation's optimizer. Like `auto_vogn` there, it is not tuned."""
    schedule = optax.warmup_cosine_decay_schedule(0, 0.01, num_steps // 20, num_steps)
    return optax.contrib.muon(schedule, weight_decay=0.1)


def ours(data: Split, seed: int, has_classes: bool, **options: Any) -> dict[str, Any]:
    """The estimator at its defaults."""
    kind = VognClassifier if has_classes else VognRegressor
    model, x = kind(random_state=seed, verbose=False, **options).fit(data.x, data.y), data.x_test
    if has_classes:
        places = np.searchsorted(model.classes_, data.y_test)
        is_covered = model.predict_set(x)[np.arange(len(x)), places]
        return {"probabilities": model.predict_proba(x), "is_covered": is_covered}
    found = {"mean": model.predict(x), "quantiles": model.predict_quantiles(x, LEVELS).T}
    return found | {
        "interval": model.predict_interval(x),
        "log_prob": model.log_prob(x, data.y_test),
    }


def scores_of(found: dict[str, Any], data: Split) -> Scores:
    """Every score that a method's answers allow."""
    y, scores = data.y_test, {}
    if "probabilities" in found:
        scores["log-loss"] = log_loss(y, found["probabilities"], labels=np.unique(data.y))
    if "is_covered" in found:
        scores["coverage"] = found["is_covered"].mean()
    if "mean" in found:
        errors = y - found["quantiles"]
        scores["CRPS"] = 2 * np.mean(errors * (LEVELS[:, None] - (errors < 0)))
        scores["RMSE"] = np.sqrt(np.mean((found["mean"] - y) ** 2))
    if "log_prob" in found:
        scores["log-likelihood"] = found["log_prob"].mean()
    if "interval" in found:
        lower, upper = found["interval"]
        misses = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
        scores |= {
            "coverage": np.mean(misses == 0),
            "interval": np.mean(upper - lower + 20 * misses),
        }
    return {name: float(value) for name, value in scores.items()}


def measure(
    options: Namespace, problem: str, method: str, _: Settings, seeds: Sequence[int], split: str
) -> Scores:
    """One split. The CPU seconds include compiling, and all the predictions."""
    data = tabular.split(problem, seeds[0], options.data)
    own = {"vogn": ours, "muon": functools.partial(ours, optimizer=muon)}
    jax.clear_caches()
    start = time.process_time()
    found = (own.get(method) or getattr(tabular, method))(
        data, seeds[0], problem in CLASSIFICATIONS
    )
    return scores_of(found, data) | {"seconds": time.process_time() - start}


def signature(problem: str, method: str, split: str) -> list[float]:
    """A short fit by the same estimator."""
    return [] if method in RIVALS else _signature(problem in CLASSIFICATIONS)


@functools.cache
def _signature(has_classes: bool) -> list[float]:
    x = np.random.default_rng(0).normal(size=(30, 2))
    y = x.sum(1) > 0 if has_classes else x.sum(1)
    found = ours(Split(x, x[:2], y, y[:2]), 0, has_classes, effort=0.03)
    return np.ravel(found["probabilities" if has_classes else "interval"]).tolist()


def report(runner: Runner, options: Namespace) -> Iterator[str]:
    """A row for each table and method. The ablation has the first split alone."""
    names, rows = ["CRPS", "RMSE", "log-likelihood", "log-loss", "coverage", "interval"], []
    for problem in (*REGRESSIONS, *CLASSIFICATIONS):
        for method in ("vogn", "muon", *RIVALS[: 2 if problem in CLASSIFICATIONS else None]):
            seeds = TEST_SEEDS[: 1 if method == "muon" else None]
            is_wanted = selected([f"{problem} {method}"], options.only)
            if is_wanted and (runs := runner.each(problem, method, {}, seeds)):
                means = {name: np.mean([run[name] for run in runs]) for name in runs[0]}
                cells = (f"{means[name]:.4g}" if name in means else "" for name in names)
                rows.append([problem, method, *cells, f"{means['seconds']:.0f}"])
    if "checks" in options.only:
        for kind in (VognRegressor, VognClassifier):
            results = check_estimator(kind(effort=0.1, verbose=False), on_skip=None)
            yield f"{kind.__name__}: {Counter(result['status'] for result in results)}"
    yield tables.table(["table", "method", *names, "CPU seconds"], rows)
