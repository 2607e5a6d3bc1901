"""The three plots. Correlated posteriors are red, the diagonal one blue, and the rivals grey."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def classification(path: Path, networks: dict[str, dict[str, tuple[float, float]]]) -> None:
    """For each network, each method's (NLL, AUROC) as a pair of dots in its own row."""
    heights = [len(methods) + 1 for methods in networks.values()]
    figure = Figure((7.5, 0.27 * sum(heights) + 0.9), layout="constrained")
    rows = figure.subplots(len(networks), 2, sharey="row", height_ratios=heights, squeeze=False)
    for pair, (network, methods) in zip(rows, networks.items(), strict=True):
        labels = sorted(methods, key=methods.get, reverse=True)
        for column, title in enumerate(("NLL (lower is better)", "AUROC (higher is better)")):
            values = [methods[label][column] for label in labels]
            pair[column].scatter(values, labels, c=[_colour(label) for label in labels], zorder=2)
            pair[column].set_title(f"{network}: {title}", fontsize=10, loc="left")
            pair[column].grid(axis="y", color="0.92")
            pair[column].margins(0.1, 0.5 / len(labels))
            pair[column].locator_params("x", nbins=5)
    _save(figure, path)


def stddevs(path: Path, truth: list[float], methods: dict[str, list[float]]) -> None:
    figure, axes = _one_plot("σ by NUTS", "σ by the method")
    axes.axline((0, 0), slope=1, color="0.7", linewidth=1)
    for label, stddev in methods.items():
        axes.scatter(truth, stddev, s=18, color=_colour(label), label=label)
    axes.legend(frameon=False)
    _save(figure, path)


def tasks(path: Path, methods: dict[str, np.ndarray]) -> None:
    figure, axes = _one_plot("task, in the order of learning", "accuracy after the last task, %")
    for label, accuracies in methods.items():
        numbers = np.arange(len(accuracies)) + 1
        axes.plot(numbers, accuracies, color=_colour(label))
        axes.text(0.85, accuracies[0], label, color=_colour(label), ha="right", va="center")
    axes.set(xticks=numbers, xlim=(-3.5, len(numbers) + 0.2))
    _save(figure, path)


def _colour(label: str) -> str:
    return "tab:blue" if "rank 0" in label else "tab:red" if "rank" in label else "0.35"


def _one_plot(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure((6.5, 3.8), layout="constrained")
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
