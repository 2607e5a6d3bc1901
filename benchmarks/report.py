"""Each study's tables and plot. Whatever they need and the runner lacks is measured on the way."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import plots, trials
from benchmarks.classification import Problem
from benchmarks.runner import ENSEMBLE_SEEDS, TEST_SEEDS, TUNING_SEED, Runner, Scores, Settings
from benchmarks.tables import settings_cell, spread, table

BASELINE, ENSEMBLE = "Adam + L2 + temperature", "ensemble of five"
LABELS = {
    "adam": BASELINE,
    "dropout": "MC-dropout",
    "bbb": "Bayes by Backprop",
    "ivon": "IVON",
    "evon": "EVON",
    "ogn": "OGN",
    "vogn": "VOGN, rank 0",
    **{f"rank{rank}": f"VOGN, rank {rank}" for rank in (4, 16)},
}
_DIGITS = {"accuracy": 1, "nll": 3, "ece": 3, "auroc": 3}
_SCORES = ["accuracy, %", "NLL", "ECE", "AUROC"]


def _seeds(method: str) -> tuple[int, ...]:
    return ENSEMBLE_SEEDS if method == "adam" else TEST_SEEDS


def _values(runs: list[Scores], name: str, stage: str | None = None) -> list[float]:
    """A score of each run: after `calibrate` or else a temperature, unless `stage` says."""
    return [
        (run[stage] if stage else run.get("calibrate", run["temperature"]))[name] for run in runs
    ]


def _cells(runs: list[Scores]) -> list[str]:
    plain = " / ".join(f"{np.mean(_values(runs, n, 'plain')):.3f}" for n in ("nll", "auroc"))
    return [*(spread(_values(runs, name), digits) for name, digits in _DIGITS.items()), plain]


def _choose(runner: Runner, problem: Problem, method: str, tried: list[Settings]) -> Settings:
    return runner.choose(problem, method, tried, lambda s: s["runs"][0]["temperature"]["nll"])


def _test(runner: Runner, problem: Problem, method: str, settings: Settings) -> Scores:
    return runner.scores(problem, method, settings, _seeds(method), "test")


def _entries(problem: Problem, chosen: dict[str, Settings]) -> Iterator[tuple[str, str, Settings]]:
    """The label, the method and the settings of each row of a network's table."""
    for method, settings in chosen.items():
        yield LABELS[method], method, settings
    for method, source, changes in trials.VARIANTS.get(problem, ()):
        suffix = f", ρ = {changes['augmentation_factor']}" if changes else ""
        yield LABELS[method] + suffix, method, chosen[source] | changes


def classification(runner: Runner, images: Path) -> Iterator[str]:
    points, short_rows = {}, []
    for problem, tried in trials.CLASSIFICATION.items():
        methods = [name for name in tried if name != "evon" or importlib.util.find_spec("blrax")]
        chosen = {method: _choose(runner, problem, method, tried[method]) for method in methods}
        times = runner.scores(problem, "all", chosen, [TUNING_SEED], "step times")
        rows, runs = [], {}
        for label, method, settings in _entries(problem, chosen):
            scores = _test(runner, problem, method, settings)
            time = f"{times[method] / times['adam']:.1f}" if method in times else ""
            runs[label] = scores["runs"]
            rows.append([label, *_cells(runs[label]), time, settings_cell(settings)])
            if "ensemble" in scores:
                runs[ENSEMBLE] = [scores["ensemble"]]
                rows.append([ENSEMBLE, *_cells(runs[ENSEMBLE]), "5.0", ""])
        columns = [*_SCORES, "uncalibrated NLL / AUROC", "CPU time", "settings"]
        yield table([problem.network, *columns], rows)
        points[problem.network] = {
            label: tuple(np.mean(_values(own, name)) for name in ("nll", "auroc"))
            for label, own in runs.items()
        }
        if share := trials.SHORT_RUNS.get(problem):
            short = problem._replace(epochs=round(share * problem.epochs, 3))
            found = _test(runner, short, "rank16", chosen["rank16"])["runs"]
            nlls = [spread(_values(own, "nll"), 3) for own in (found, runs[BASELINE])]
            time = f"{share * times['rank16'] / times['adam']:.1f}"
            short_rows.append([problem.network, str(share), time, *nlls])
    yield table(["short run", "steps", "CPU time", "NLL", "the baseline's final NLL"], short_rows)
    plots.classification(images / "classification.png", points)


def logistic(runner: Runner, images: Path) -> Iterator[str]:
    fits = {
        label: runner.scores("cancer", method, settings, TEST_SEEDS[:1], "test")["runs"][0]
        for label, (method, settings) in trials.LOGISTIC.items()
    }
    truth, rows = fits["NUTS"], []
    for label, fit in fits.items():
        error = np.abs(np.subtract(fit["mean"], truth["mean"])) / truth["stddev"]
        low, middle, high = np.quantile(np.divide(fit["stddev"], truth["stddev"]), [0, 0.5, 1])
        ratio = f"{middle:.2f} ({low:.2f} to {high:.2f})" if high else "none"
        rows.append([label, f"{error.mean():.2f}", ratio, f"{fit['nll']:.3f}"])
    yield table(["logistic regression", "error of μ", "σ over NUTS's", "test NLL"], rows)
    shown = {LABELS[method]: fits[LABELS[method]]["stddev"] for method in ("rank16", "vogn")}
    plots.stddevs(images / "logistic.png", truth["stddev"], shown)


def continual(runner: Runner, images: Path) -> Iterator[str]:
    rows, curves = [], {}
    for label, (problem, method, settings) in trials.CONTINUAL.items():
        is_baseline = (problem, method) == ("sequence", "adam")
        seeds = ENSEMBLE_SEEDS if is_baseline else TEST_SEEDS
        scores = runner.scores(problem, method, settings, seeds, "test")
        found = {label: scores["runs"]} | ({ENSEMBLE: [scores["ensemble"]]} if is_baseline else {})
        for name, runs in found.items():
            first, *_, last = curves[name] = np.mean(runs, 0)
            cells = [spread(np.mean(runs, 1), 1), f"{first:.1f}", f"{last:.1f}"]
            rows.append([name, *cells, settings_cell(settings) if name == label else ""])
    yield table(["ten permuted tasks", "mean", "first task", "last task", "settings"], rows)
    plots.tasks(images / "continual.png", {label: curves[label] for label in trials.PLOTTED})


def merging(runner: Runner, images: Path) -> Iterator[str]:
    rows = []
    for method in ("adam", "vogn", "rank16"):
        row = ["Adam + L2, weights averaged" if method == "adam" else f"{LABELS[method]}, `merge`"]
        for problem, tried in trials.MERGING.items():
            best = runner.choose(
                problem, method, tried[method], lambda s: -s["runs"][0]["combined"]
            )
            runs = runner.scores(problem, method, best, TEST_SEEDS, "test")["runs"]
            row += [spread([run[name] for run in runs], 1) for name in ("alone", "combined")]
        rows.append(row)
    columns = [f"{problem}: {what}" for problem in trials.MERGING for what in ("one", "combined")]
    yield table(["two networks", *columns], rows)
