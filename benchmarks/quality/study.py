"""Tuning and scoring of classifiers. Every figure passes through a store, so runs resume."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.quality import post_hoc, prediction, scores
from benchmarks.quality.data import Dataset
from benchmarks.quality.methods import Fit
from benchmarks.quality.runs import Run
from benchmarks.store import Store

CURVE_IMAGES = 2000
CURVE_SAMPLES = 10


@dataclasses.dataclass(frozen=True)
class Study:
    store: Store
    cache: Path
    load: Callable[[], Dataset]
    num_samples: int = 20

    def fit(self, run: Run) -> Fit:
        train, validation, _ = self.load()
        if run.method == "temperature":
            fit = self.fit(run._replace(method="adam"))
            logits = prediction.outputs(run.task.model, fit, validation.x, 1)[0]
            return fit._replace(temperature=post_hoc.best_temperature(logits, validation.y))
        if run.method == "laplace":
            settings = dict(run.settings)
            precision = settings.pop("prior_precision")
            fit = self.fit(run._replace(method="adam_l2", settings=settings))
            return post_hoc.laplace(run.task, fit, train, precision)
        return run.fits(train, self.cache)[-1]

    def _cached(self, run: Run, part: str, compute: Callable[[], Any]) -> Any:
        return self.store.cached({**run.identity, "part": part}, compute)

    def validation(self, run: Run) -> dict[str, float]:
        def compute() -> dict[str, float]:
            split = self.load().validation
            return scores.brief(run.task.model, self.fit(run), split, self.num_samples)

        return self._cached(run, "validation", compute)

    def test(self, run: Run, score: Callable[..., dict] = scores.full) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            return score(run.task.model, self.fit(run), self.load().test, self.num_samples)

        return self._cached(run, "test", compute)

    def curve(self, run: Run) -> list[dict[str, float]]:
        """Scores after each epoch, on part of the validation split."""

        def compute() -> list[dict[str, float]]:
            train, (x, y, _), _ = self.load()
            split = type(train)(x[:CURVE_IMAGES], y[:CURVE_IMAGES])
            fits = run.fits(train, self.cache)
            return [scores.brief(run.task.model, fit, split, CURVE_SAMPLES) for fit in fits]

        return self._cached(run, "curve", compute)

    def by_samples(self, run: Run, counts: Sequence[int]) -> list[dict[str, float]]:
        """Validation scores with each number of weight samples."""

        def compute() -> list[dict[str, float]]:
            split = self.load().validation
            seen, unseen = scores.both_logits(run.task.model, self.fit(run), split, max(counts))
            return [scores.summarise(seen[:n], split.y, unseen[:n]) for n in counts]

        return self._cached(run, f"samples {list(counts)}", compute)

    def choose(self, trials: Sequence[Run], by: str = "nll") -> Run:
        """The trial with the best validation score. One that diverged comes last."""

        def cost(run: Run) -> float:
            value = self.validation(run)[by]
            if math.isnan(value):
                return math.inf
            return -value if by in ("accuracy", "auroc") else value

        return min(trials, key=cost)
