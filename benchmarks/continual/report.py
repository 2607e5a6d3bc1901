"""The tables and the figure of docs/continual.md."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.continual.study import Outcome

Results = dict[str, dict[str, Outcome]]

COLOURS = {"Adam": "#999999", "EWC": "#e69f00", "VCL": "#009e73", "VOGN": "#0072b2"}


def table(results: Results) -> str:
    """Final accuracies in percent, as the mean and the standard deviation over the seeds."""
    lines = [f"| method | {' | '.join(results)} |", "|---" * (len(results) + 1) + "|"]
    for label in next(iter(results.values())):
        cells = [_cell(outcomes[label]) for outcomes in results.values()]
        lines.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _cell(outcome: Outcome) -> str:
    final = 100 * outcome.curves[:, -1]
    return f"{final.mean():.1f} ± {final.std(ddof=1):.1f}"


def chosen_settings(results: Results) -> str:
    lines = ["| problem | method | trials | settings |", "|---|---|---|---|"]
    for problem, outcomes in results.items():
        for label, outcome in outcomes.items():
            settings = ", ".join(f"{name} {value:g}" for name, value in outcome.settings.items())
            lines.append(f"| {problem} | {label} | {outcome.trials} | {settings} |")
    return "\n".join(lines)


def plot(results: Results, path: Path) -> None:
    """Mean accuracy on the tasks seen so far; a band spans the seeds."""
    figure = Figure(figsize=(2 + 4.3 * len(results), 3.8), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    legend = {}
    for axes, (problem, outcomes) in zip(panels, results.items(), strict=True):
        for label, outcome in outcomes.items():
            curves = 100 * outcome.curves
            if label == "Joint training":
                axes.axhline(curves.mean(), color="black", linestyle=":", label=label)
                continue
            stages = np.arange(1, curves.shape[1] + 1)
            colour = COLOURS[label.split(",")[0]]
            style = "--" if label.endswith("rule") else "-"
            axes.plot(stages, curves.mean(0), style, color=colour, marker=".", label=label)
            axes.fill_between(stages, curves.min(0), curves.max(0), color=colour, alpha=0.12, lw=0)
            axes.set_xticks(stages)
        axes.set(title=f"{problem.capitalize()} Fashion-MNIST", xlabel="tasks learnt")
        axes.set_ylabel("test accuracy on those tasks (%)")
        axes.spines[["top", "right"]].set_visible(False)
        legend |= {line.get_label(): line for line in axes.get_lines()}
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
