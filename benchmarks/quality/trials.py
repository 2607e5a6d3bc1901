"""The classification tasks, and the settings that each method tries on them."""

from typing import NamedTuple

from benchmarks.quality import data, models
from benchmarks.quality.methods import DEFAULTS, Settings, grid
from benchmarks.quality.task import Task

_SIZE = 60_000 - data.VALIDATION_SIZE


class Entry(NamedTuple):
    """One row of a table: the trial with the best validation score `by` is tested."""

    method: str
    trials: list[Settings]
    by: str = "nll"


class Comparison(NamedTuple):
    task: Task
    entries: dict[str, Entry]
    num_samples: int = 20


_VOGN = "learning_rate augmentation_factor prior_precision"
_IVON = "learning_rate augmentation_factor weight_decay"
_BBB = "learning_rate augmentation_factor prior_precision initial_stddev"
_DROPOUT = "learning_rate dropout_rate"
_L2 = "learning_rate weight_decay"
_IVON_FIXED = {"initial_hessian": 0.5, "hessian_rate": 1e-5}


def _vogn_rows(trials: list[Settings]) -> dict[str, Entry]:
    """VOGN's choice among all its trials, and among those that set only α and ρ."""
    at_defaults = [trial for trial in trials if DEFAULTS.items() <= trial.items()]
    return {"VOGN": Entry("vogn", trials), "VOGN, defaults": Entry("vogn", at_defaults)}


def _adam_rows(*learning_rates: float) -> dict[str, Entry]:
    trials = [{"learning_rate": rate} for rate in learning_rates]
    return {"Adam": Entry("adam", trials), "Adam, by accuracy": Entry("adam", trials, "accuracy")}


_MLP_ADAM = _adam_rows(2e-4, 3e-4, 4e-4, 5e-4, 6e-4, 1e-3, 2e-3, 3e-3)
MLP = Comparison(
    Task("mlp", models.ImageMLP((200, 200)), _SIZE, batch_size=256, epochs=20, curves=True),
    {
        **_vogn_rows(
            grid(
                _VOGN,
                *((5e-4, 5, 20), (5e-4, 10, 20), (1e-3, 5, 20), (1e-3, 7, 60)),
                *((3e-4, 7, 100), (4e-4, 10, 150), (5e-4, 15, 400)),
                **DEFAULTS,
            )
            + grid(f"{_VOGN} damping", (2e-3, 1.5, 20, 1e-2), **DEFAULTS)
        ),
        "OGN": Entry(
            "ogn",
            grid(
                _VOGN,
                *((3e-4, 2, 20), (3e-4, 5, 200), (3e-4, 5, 400), (5e-4, 5, 300)),
                *((1.5e-4, 5, 200), (5e-4, 5, 450), (1e-3, 5, 300), (1e-3, 5, 150)),
                **DEFAULTS,
            ),
        ),
        **_MLP_ADAM,
        "Adam + temperature": Entry("temperature", _MLP_ADAM["Adam"].trials),
        "Adam + L2": Entry(
            "adam_l2",
            grid(
                _L2,
                *((1e-3, 4e-4), (1e-3, 1e-3), (5e-4, 1e-3), (2e-3, 6e-4)),
                *((1e-3, 2e-3), (1e-3, 1.4e-3), (2e-3, 1.2e-3), (3e-3, 8e-4)),
            ),
        ),
        "MC-dropout": Entry(
            "dropout",
            grid(
                _DROPOUT,
                *((1e-3, 0.2), (2e-3, 0.3), (1.5e-3, 0.2), (1e-3, 0.1)),
                *((1e-3, 0.3), (1.5e-3, 0.1), (7e-4, 0.1), (1e-3, 0.05)),
            ),
        ),
        "Laplace": Entry(
            "laplace",
            grid(
                "prior_precision",
                *((precision,) for precision in (30, 100, 300, 1e3, 2e3, 4e3, 1e4, 3e4)),
                learning_rate=2e-3,
                weight_decay=1.2e-3,
            ),
        ),
        "Bayes by Backprop": Entry(
            "bbb",
            grid(
                _BBB,
                *((1e-3, 10, 50, 0.01), (2e-3, 5, 50, 0.02), (2e-3, 5, 100, 0.03)),
                *((1e-3, 3, 50, 0.03), (2e-3, 10, 150, 0.02), (2e-3, 10, 300, 0.01)),
                *((2e-3, 5, 100, 0.01), (3e-3, 10, 100, 0.02)),
            ),
        ),
        "IVON": Entry(
            "ivon",
            grid(
                _IVON,
                *((0.2, 3, 1e-4), (0.2, 1, 2e-4), (0.1, 1, 2e-4), (0.2, 1, 6e-4)),
                *((0.4, 0.5, 3e-4), (0.4, 0.5, 6e-4), (0.4, 1, 1e-3), (0.4, 0.25, 3e-4)),
                **_IVON_FIXED,
            ),
        ),
    },
)
LENET = Comparison(
    Task("lenet", models.LeNet5(), _SIZE, batch_size=128, epochs=20, curves=True),
    {
        **_vogn_rows(
            grid(_VOGN, (7e-4, 3, 20), (1e-3, 5, 20), (5e-4, 5, 80), (4e-4, 3, 20), **DEFAULTS)
        ),
        **_adam_rows(6e-4, 1e-3, 1.4e-3, 2e-3),
        "MC-dropout": Entry(
            "dropout", grid(_DROPOUT, (2e-3, 0.2), (2e-3, 0.35), (3e-3, 0.2), (1.4e-3, 0.15))
        ),
        "IVON": Entry(
            "ivon",
            grid(
                _IVON,
                *((0.3, 1, 2e-4), (0.2, 1, 6e-4), (0.3, 1, 1.2e-3), (0.3, 0.4, 6e-4)),
                **_IVON_FIXED,
            ),
        ),
    },
)
_RESNET_VOGN = grid(
    _VOGN, (2e-3, 5, 20), (2e-3, 10, 150), (1e-3, 4, 60), (2e-3, 10, 20), (3e-3, 6, 40), **DEFAULTS
)
RESNET = Comparison(
    Task("resnet", models.ResNet8(), _SIZE, batch_size=128, epochs=15, augment=data.augment),
    {
        **_vogn_rows(_RESNET_VOGN),
        "VOGN, by AUROC": Entry("vogn", _RESNET_VOGN, "auroc"),
        **_adam_rows(5e-3, 7e-3, 1e-2, 1.5e-2, 3e-2),
    },
    num_samples=10,
)
