"""Runs the continual-learning and merging benchmarks, then writes their tables and figure."""

import argparse
from pathlib import Path

from benchmarks.continual import report, study
from benchmarks.store import RESULTS, Store

FIGURE = Path(__file__).parents[2] / "docs" / "img" / "continual_accuracy.png"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.continual", description=__doc__)
    parser.add_argument(
        "--store",
        type=Path,
        default=RESULTS / "continual.jsonl",
        help="the finished runs, which are not repeated; name a new file to start afresh",
    )
    parser.add_argument("--figure", type=Path, default=FIGURE, help="where to draw the curves")
    arguments = parser.parse_args()
    store = Store(arguments.store)
    sequences = {name: study.outcomes(store, name) for name in ("permuted", "split")}
    merges = {name: study.outcomes(store, name) for name in ("random halves", "class halves")}
    tables = [report.table(sequences), report.table(merges)]
    text = "\n\n".join([*tables, report.chosen_settings(sequences | merges)])
    arguments.store.with_suffix(".md").write_text(text + "\n")
    report.plot(sequences, arguments.figure)
    print(text)


if __name__ == "__main__":
    main()
