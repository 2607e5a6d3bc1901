"""The settings that each method tries on the validation images: never more than the baseline."""

from benchmarks.classification import Problem
from benchmarks.runner import Settings


def grid(names: str, *trials: tuple[float, ...]) -> list[Settings]:
    """Settings for each tuple of values of the space-separated `names`."""
    return [dict(zip(names.split(), values, strict=True)) for values in trials]


def _warmer(augmentation_factor: float) -> Settings:
    return {"augmentation_factor": augmentation_factor, "prior_precision": 20}


_L2 = "learning_rate l2"
_BBB = "learning_rate stddev_rate augmentation_factor prior_precision initial_stddev"
_IVON = "learning_rate augmentation_factor l2 initial_hessian hessian_rate"
_VOGN = "learning_rate augmentation_factor prior_precision curvature_rate initial_curvature"
_BAYES = "learning_rate prior_precision curvature_rate initial_curvature"

MLP = Problem("MLP", epochs=10, samples=32)
LENET = Problem("LeNet-5", epochs=4, samples=12)
RESNET = Problem("ResNet-8", epochs=3, samples=12)

CLASSIFICATION = {
    MLP: {
        "adam": grid(_L2, (3e-3, 1e-4), (3e-3, 4e-4), (6e-3, 1e-4), (6e-3, 2e-4), (0.01, 7e-5)),
        "dropout": grid(
            f"{_L2} dropout_rate",
            (3e-3, 1e-5, 0.1),
            (3e-3, 1e-4, 0.05),
            (6e-3, 5e-5, 0.05),
            (4e-3, 5e-5, 0.02),
            (6e-3, 2e-5, 0.05),
        ),
        "bbb": grid(
            _BBB,
            (3e-3, 3e-3, 5, 50, 0.01),
            (3e-3, 0.01, 20, 50, 0.01),
            (6e-3, 0.01, 20, 100, 0.01),
            (6e-3, 3e-3, 10, 50, 0.01),
            (9e-3, 3e-3, 10, 30, 0.01),
        ),
        "ivon": grid(
            _IVON,
            (0.2, 3, 2e-4, 0.5, 1e-5),
            (0.03, 3, 2e-4, 0.1, 1e-3),
            (0.06, 5, 1e-4, 0.1, 3e-4),
            (0.02, 10, 2e-4, 0.03, 1e-3),
            (0.3, 5, 1e-4, 0.3, 1e-4),
        ),
        "evon": grid(
            _IVON,
            (0.02, 3, 2e-4, 0.3, 2e-3),
            (5e-3, 3, 2e-4, 0.1, 0.01),
            (0.03, 3, 2e-4, 0.1, 2e-4),
            (0.05, 8, 1e-4, 0.1, 2e-4),
            (0.1, 8, 1e-4, 0.1, 1e-4),
        ),
        "ogn": grid(
            _VOGN,
            (1e-3, 5, 100, 1e-3, 0.01),
            (2e-3, 5, 50, 0.01, 0.1),
            (2e-3, 5, 50, 1e-3, 0.01),
            (6e-4, 5, 50, 1e-3, 0.01),
            (1e-3, 10, 100, 3e-4, 0.01),
        ),
        "vogn": grid(
            _VOGN,
            (1e-3, 10, 100, 1e-3, 0.01),
            (2e-3, 10, 50, 0.01, 0.1),
            (2e-3, 10, 50, 1e-3, 0.01),
            (6e-4, 15, 100, 1e-3, 0.01),
            (1e-3, 15, 100, 3e-4, 0.01),
        ),
        "rank16": grid(
            _VOGN, (1e-3, 15, 70, 0.01, 0.1), (2e-3, 10, 50, 0.01, 0.1), (1e-3, 8, 40, 0.01, 0.1)
        ),
    },
    LENET: {
        "adam": grid(_L2, (4e-3, 1e-4), (8e-3, 3e-5), (0.013, 2e-5)),
        "rank16": grid(_VOGN, (1.5e-3, 15, 30, 0.01, 0.1)),
    },
    RESNET: {
        "adam": grid(_L2, (0.01, 1e-4), (0.025, 2e-5), (0.04, 5e-6)),
        "rank16": grid(_VOGN, (8e-3, 30, 50, 3e-3, 0.03), (5e-3, 40, 50, 0.01, 0.1)),
    },
}
# The share of the steps that rank 16 gets in a second run, with its schedule shortened to match.
SHORT_RUNS = {MLP: 0.4}
# Further rows, as (method, the method whose chosen settings it takes, changes to them).
VARIANTS = {
    MLP: [
        ("rank4", "rank16", {}),
        ("rank16", "rank16", _warmer(4)),
        ("rank16", "rank16", _warmer(1)),
        ("vogn", "vogn", _warmer(1)),
    ],
    LENET: [("rank16", "rank16", _warmer(4))],
}

_UNIT_PRIOR = {"learning_rate": 1e-3, "prior_precision": 1}
LOGISTIC = {
    "NUTS": ("nuts", {}),
    "Adam + L2": ("adam", {"learning_rate": 1e-2, "l2": 1 / 400}),
    "exact mean-field VI": ("mean field", {}),
    "VOGN, rank 0": ("vogn", _UNIT_PRIOR),
    "VOGN, rank 16": ("rank16", _UNIT_PRIOR),
    "VOGN, rank 16, no damping": ("rank16", _UNIT_PRIOR | {"damping": 0}),
}

# One setting each, since a run is ten trainings. docs/continual.md says how they were chosen.
CONTINUAL = {
    "Adam + L2": ("sequence", "adam", *grid(_L2, (7e-5, 1e-4))),
    "EWC": ("sequence", "ewc", *grid(f"{_L2} strength", (2e-3, 0, 9))),
    "VCL": ("sequence", "bbb", *grid(_BBB, (1e-3, 0.1, 1, 30, 0.02))),
    "VOGN, rank 0": ("sequence", "vogn", *grid(_BAYES, (2e-4, 10, 2e-3, 1e-3))),
    "VOGN, rank 16": ("sequence", "rank16", *grid(_BAYES, (4e-3, 10, 0.01, 0.1))),
    "joint training": ("joint", "adam", *grid(_L2, (3e-3, 1e-5))),
}
PLOTTED = ("Adam + L2", "EWC", "VOGN, rank 0", "VOGN, rank 16", "joint training")

MERGING = {
    "random halves": {
        "adam": grid(_L2, (1e-3, 1e-4), (3e-3, 1e-4)),
        "vogn": grid(_VOGN, (1e-3, 1, 10, 0.01, 0.01), (1e-3, 10, 10, 0.01, 0.01)),
        "rank16": grid(_VOGN, (1e-3, 1, 10, 0.01, 0.1), (1e-3, 10, 10, 0.01, 0.1)),
    },
    "class halves": {
        "adam": grid(_L2, (3e-4, 1e-4), (1e-3, 1e-4)),
        "vogn": grid(_VOGN, (1e-3, 1, 10, 0.01, 0.01), (1e-3, 10, 10, 0.01, 0.01)),
        "rank16": grid(_VOGN, (1e-3, 1, 10, 0.01, 0.1), (1e-3, 10, 10, 0.01, 0.1)),
    },
}
