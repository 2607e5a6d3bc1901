"""Each method on one network: choose on the validation split, test over seeds, report."""

import dataclasses
from pathlib import Path

import numpy as np

from benchmarks.quality import plots, scores, tables, timing
from benchmarks.quality.runs import Run
from benchmarks.quality.study import Study
from benchmarks.quality.trials import Comparison

SEEDS = range(3)
_POST_HOC = ("temperature", "laplace")


def chosen_runs(study: Study, comparison: Comparison) -> dict[str, Run]:
    return {
        label: study.choose([Run(comparison.task, method, s) for s in trials], by)
        for label, (method, trials, by) in comparison.entries.items()
    }


def test_seeds(study: Study, run: Run) -> list[dict]:
    score = scores.full if run.task.curves else scores.brief
    return [study.test(run._replace(seed=seed), score) for seed in SEEDS]


def against(results: list[dict], baseline: list[dict]) -> list[str]:
    """Differences and ratios of the means, each with whether it meets the project's target."""
    ours, theirs = (
        {name: np.mean([r[name] for r in side]) for name in tables.SCORE_NAMES}
        for side in (results, baseline)
    )
    points, auroc = 100 * (ours["accuracy"] - theirs["accuracy"]), ours["auroc"] - theirs["auroc"]
    nll, ece = ours["nll"] / theirs["nll"], ours["ece"] / theirs["ece"]
    cells = [
        (f"{points:+.2f}", points >= -0.3),
        (f"{nll:.3f}", nll <= 0.92),
        (f"{ece:.2f}", ece <= 0.5),
        (f"{auroc:+.3f}", auroc >= 0.05),
    ]
    return [text if met else f"{text} (missed)" for text, met in cells]


def epoch_seconds(study: Study, runs: dict[str, Run]) -> dict[str, float]:
    task = next(iter(runs.values())).task
    key = {"task": task.name, "part": "step seconds", "methods": list(runs)}
    seconds = study.store.cached(
        key, lambda: timing.step_seconds(list(runs.values()), study.load().train)
    )
    return {label: s * task.steps_per_epoch for label, s in zip(runs, seconds, strict=True)}


def trained(runs: dict[str, Run]) -> dict[str, Run]:
    """One run for each way of training. A comma marks a second choice from the same trials."""
    return {k: run for k, run in runs.items() if "," not in k and run.method not in _POST_HOC}


def report(study: Study, comparison: Comparison, images: Path) -> None:
    study = dataclasses.replace(study, num_samples=comparison.num_samples)
    task, runs = comparison.task, chosen_runs(study, comparison)
    tests = {label: test_seeds(study, run) for label, run in runs.items()}
    seconds = epoch_seconds(study, trained(runs))
    tables.show(
        task.name,
        ["Method", *tables.SCORE_NAMES.values(), "s/epoch", "Chosen settings"],
        [
            [
                label,
                *tables.score_cells(tests[label]),
                f"{seconds[label]:.1f}" if label in seconds else "",
                tables.settings_cell(run.settings),
            ]
            for label, run in runs.items()
        ],
    )
    tables.show(
        f"{task.name} against the targets",
        ["Row", "Against", "Accuracy ≥ −0.3", "NLL ≤ 0.92", "ECE ≤ 0.5", "AUROC ≥ +0.05"],
        [
            [ours, theirs, *against(tests[ours], tests[theirs])]
            for ours in runs
            for theirs in runs
            if (runs[ours].method, runs[theirs].method) == ("vogn", "adam")
        ],
    )
    if not task.curves:
        return
    curves = {label: study.curve(run) for label, run in trained(runs).items()}
    plots.curves(images / f"quality_{task.name}_curves.png", curves, seconds)
    shown = {label: results for label, results in tests.items() if "," not in label}
    for plot in (plots.reliability, plots.entropy, plots.rotation):
        plot(images / f"quality_{task.name}_{plot.__name__}.png", shown)
