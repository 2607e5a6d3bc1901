"""Prints the tables of docs/results.md and docs/continual.md, and draws their plots."""

import argparse
from pathlib import Path

from benchmarks import classification, continual, logistic, merging, report
from benchmarks.runner import RESULTS, Runner

STUDIES = {
    "classification": classification,
    "logistic": logistic,
    "continual": continual,
    "merging": merging,
}


def runner(study: str, folder: Path = RESULTS) -> Runner:
    return Runner(folder / f"{study}.jsonl", STUDIES[study].measure, STUDIES[study].signature)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of finished runs")
    parser.add_argument("--images", type=Path, default=Path(__file__).parents[1] / "docs" / "img")
    options = parser.parse_args()
    for study in options.studies:
        for table in getattr(report, study)(runner(study, options.results), options.images):
            print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
