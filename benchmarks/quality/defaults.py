"""How well each candidate set of defaults does when only α and ρ are tuned."""

from collections.abc import Callable

from benchmarks.quality import classification, small_data, tables
from benchmarks.quality.methods import DEFAULTS, Settings
from benchmarks.quality.models import MLP
from benchmarks.quality.runs import Run
from benchmarks.quality.study import Study
from benchmarks.quality.task import Task

STEPS = 1500
BATCH_SIZE = 128
CHOSEN_ON = ("fashion-1k", "tabular-8k", "fashion-16k")

_CENTRE = {
    "prior_precision": 20,
    "damping": 1e-3,
    "curvature_rate": 1e-3,
    "initial_curvature": 1e-2,
}
_CHANGES = [
    {},
    {"prior_precision": 5},
    {"prior_precision": 80},
    {"damping": 1e-4},
    {"damping": 1e-2},
    {"curvature_rate": 1e-2},
    {"initial_curvature": 1e-3},
    {"initial_curvature": 1e-1},
    {"curvature_rate": 1e-2, "initial_curvature": 1e-1},
    {"curvature_rate": 3e-3, "initial_curvature": 3e-2},
]
CANDIDATES = [_CENTRE | change for change in _CHANGES]


def task(name: str) -> Task:
    size = small_data.SIZES[name]
    return Task(name, MLP((100, 100)), size, BATCH_SIZE, STEPS // (size // BATCH_SIZE))


def tune_vogn(study: Study, name: str, candidate: Settings) -> Run:
    """Five trials, as the guide advises: three of ρ at α = 1e-3, then two more of α."""

    def run(learning_rate: float, rho: float) -> Run:
        chosen = {"learning_rate": learning_rate, "augmentation_factor": rho}
        return Run(task(name), "vogn", chosen | candidate)

    rho = study.choose([run(1e-3, rho) for rho in (3, 10, 30)]).settings["augmentation_factor"]
    return study.choose([run(rate, rho) for rate in (3e-4, 1e-3, 3e-3)])


def tune_adam(study: Study, name: str) -> Run:
    rates = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
    return study.choose([Run(task(name), "adam", {"learning_rate": r}) for r in rates])


def report(studies: Callable[[str], Study]) -> None:
    rows = []
    for change, candidate in zip(_CHANGES, CANDIDATES, strict=True):
        best = [studies(n).validation(tune_vogn(studies(n), n, candidate)) for n in CHOSEN_ON]
        label = tables.settings_cell(change or candidate)
        rows.append([label, *(f"{result['nll']:.3f}" for result in best)])
    tables.show("Validation NLL of the candidates", ["Candidate", *CHOSEN_ON], rows)

    rows = []
    for name in small_data.SIZES:
        study = studies(name)
        runs = {"VOGN, defaults": tune_vogn(study, name, DEFAULTS)}
        if name in CHOSEN_ON:
            runs["VOGN, tuned"] = study.choose([tune_vogn(study, name, c) for c in CANDIDATES])
        runs["Adam"] = tune_adam(study, name)
        for label, run in runs.items():
            results = classification.test_seeds(study, run)
            rows.append(
                [name, label, *tables.score_cells(results), tables.settings_cell(run.settings)]
            )
    header = ["Data", "Method", *tables.SCORE_NAMES.values(), "Chosen settings"]
    tables.show("The defaults on small data", header, rows)
