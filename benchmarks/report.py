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
    **{f"rank{rank}": f"VOGN, rank {rank}" for rank in (4, 16, 64)},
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


def classification(runner: Runner, images: Path) -> Iterator[str]:
    points, summary = {}, []
    for problem, tried in trials.CLASSIFICATION.items():
        methods = [name for name in tried if name != "evon" or importlib.util.find_spec("blrax")]
        chosen = {method: _choose(runner, problem, method, tried[method]) for method in methods}
        times = runner.scores(problem, "all", chosen, [TUNING_SEED], "step times")
        rows, runs = [], {}
        for method, settings in chosen.items():
            label, scores = LABELS[method], _test(runner, problem, method, settings)
            runs[label], time = scores["runs"], times[method] / times["adam"]
            rows.append([label, *_cells(runs[label]), f"{time:.1f}", settings_cell(settings)])
            if "ensemble" in scores:
                runs[ENSEMBLE] = [scores["ensemble"]]
                rows.append([ENSEMBLE, *_cells(runs[ENSEMBLE]), "5.0", ""])
        columns = [*_SCORES, "uncalibrated NLL / AUROC", "CPU time", "settings"]
        yield table([problem.network, *columns], rows)
        points[problem.network] = found = {
            label: tuple(np.mean(_values(own, name)) for name in ("nll", "auroc"))
            for label, own in runs.items()
        }
        nll, auroc = found[LABELS["rank16"]]
        row = [problem.network]
        for rival in (BASELINE, ENSEMBLE):
            row.append(f"{nll / found[rival][0]:.3f}, {auroc - found[rival][1]:+.3f}")
        share = trials.SHORT_RUNS[problem]
        short = problem._replace(epochs=round(share * problem.epochs, 3))
        short_nll = _values(_test(runner, short, "rank16", chosen["rank16"])["runs"], "nll")
        row += [f"{share}", f"{np.mean(short_nll) / found[BASELINE][0]:.3f}"]
        summary.append([*row, f"{share * times['rank16'] / times['adam']:.1f}"])
    against = [f"against {name}: NLL ratio, AUROC" for name in ("one network", "five")]
    yield table(
        ["rank 16", *against, "a short run: steps", "its NLL ratio", "its CPU time"], summary
    )
    plots.classification(images / "classification.png", points)


def rank(runner: Runner, images: Path) -> Iterator[str]:
    """The MLP at other ranks, with the settings of rank 16, and at ρ = 1."""
    problem, rows = trials.MLP, []
    tried = trials.CLASSIFICATION[problem]
    for method in ("adam", "vogn", "rank4", "rank16", "rank64"):
        tuned = method if method in tried else "rank16"
        scores = _test(runner, problem, method, _choose(runner, problem, tuned, tried[tuned]))
        rows.append([LABELS[method], *_cells(scores["runs"])])
        if "ensemble" in scores:
            rows.append([ENSEMBLE, *_cells([scores["ensemble"]])])
    for method, tried in trials.BAYES.items():
        scores = _test(runner, problem, method, _choose(runner, problem, method, tried))
        rows.append([f"{LABELS[method]}, ρ = 1", *_cells(scores["runs"])])
    yield table(["posterior", *_SCORES, "uncalibrated NLL / AUROC"], rows)


def logistic(runner: Runner, images: Path) -> Iterator[str]:
    fits = {
        label: runner.scores("breast cancer", method, settings, TEST_SEEDS[:1], "test")["runs"][0]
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
