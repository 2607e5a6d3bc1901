"""Markdown tables, as docs/results.md has them."""

from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.quality.methods import DEFAULTS, Settings

_SYMBOLS = {
    "learning_rate": "α",
    "augmentation_factor": "ρ",
    "prior_precision": "δ",
    "damping": "γ",
    "curvature_rate": "β₂",
    "initial_curvature": "s₀",
    "initial_stddev": "σ₀",
    "initial_hessian": "h₀",
    "hessian_rate": "β₂",
    "weight_decay": "L2",
    "dropout_rate": "p",
}
SCORE_NAMES = {"accuracy": "Accuracy %", "nll": "NLL", "ece": "ECE", "auroc": "AUROC"}


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    print("", f"### {title}", "", *lines, sep="\n", flush=True)


def spread(values: Sequence[float], digits: int, *, of_mean: bool = False) -> str:
    """Mean ± standard deviation, or ± the standard error if `of_mean`."""
    error = np.std(values, ddof=1) / (np.sqrt(len(values)) if of_mean else 1)
    return f"{np.mean(values):.{digits}f} ± {error:.{digits}f}"


def score_cells(results: Sequence[dict]) -> list[str]:
    """One cell for each of `SCORE_NAMES`, over seeds."""
    cells = [spread([100 * r["accuracy"] for r in results], 2)]
    for name in ("nll", "ece", "auroc"):
        cells.append(spread([r[name] for r in results], 3) if name in results[0] else "")
    return cells


def settings_cell(settings: Settings) -> str:
    """The settings in short. Those of VOGN's that are at their defaults are left out."""
    if "damping" in settings and "learning_rate" in settings:
        settings = {k: v for k, v in settings.items() if v != DEFAULTS.get(k)}
    return ", ".join(f"{_SYMBOLS[name]} {value:g}" for name, value in settings.items())
