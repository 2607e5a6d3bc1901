"""The settings tried on the validation images: as many for one method as for another.

Most were chosen after seeing the same method's earlier trials. Those of VCL and VOGN are shared
between plain Bayes' rule and a weighted hand-over.
"""

from benchmarks.continual.methods import Settings


def adam(learning_rate: float, weight_decay: float = 0.0) -> Settings:
    return {"learning_rate": learning_rate, "weight_decay": weight_decay}


def ewc(learning_rate: float, strength: float, **changes: float) -> Settings:
    rest = {"fisher_floor": 0.0, "online": 1}
    return {"learning_rate": learning_rate, "strength": strength} | rest | changes


def vcl(learning_rate: float, prior_precision: float, **changes: float) -> Settings:
    rest = {"stddev_rate": 0.1, "initial_stddev": 0.02, "reset_stddev": 1, "augmentation_factor": 1}
    return {"learning_rate": learning_rate, "prior_precision": prior_precision} | rest | changes


def vogn(learning_rate: float, prior_precision: float, **changes: float) -> Settings:
    rest = {
        "curvature_rate": 0.01,
        "damping": 1e-3,
        "augmentation_factor": 1,
        "initial_curvature": 0.01,
    }
    return {"learning_rate": learning_rate, "prior_precision": prior_precision} | rest | changes


_LONG_AVERAGE = {"curvature_rate": 2e-3, "initial_curvature": 1e-3}

TRIALS = {
    "permuted": {
        "adam": [
            *(adam(rate) for rate in (1e-4, 2e-5, 5e-5, 1e-3, 2e-4, 3.5e-5, 7e-5, 4e-4)),
            adam(5e-5, 0.1),
            adam(5e-5, 1.0),
        ],
        "ewc": [
            ewc(1e-3, 10),
            ewc(1e-3, 100),
            ewc(1e-3, 3),
            ewc(3e-3, 7),
            ewc(3e-3, 15),
            ewc(3e-3, 10, online=0),
            ewc(1e-3, 7, fisher_floor=1e-4),
            ewc(5e-4, 7),
            ewc(3e-4, 10, online=0, fisher_floor=1e-4),
            ewc(2e-3, 9),
        ],
        "vcl": [
            vcl(2e-3, 10, stddev_rate=0.03, reset_stddev=0),
            vcl(2e-3, 100, stddev_rate=0.03, reset_stddev=0),
            vcl(2e-3, 30, reset_stddev=0),
            vcl(1e-3, 100, stddev_rate=0.01),
            vcl(1e-3, 100, stddev_rate=0.003),
            vcl(1e-3, 30),
            vcl(1e-3, 5, initial_stddev=0.05),
            vcl(2e-3, 30, evidence_weight=3),
            vcl(4e-3, 5, evidence_weight=4),
            vcl(8e-3, 2, evidence_weight=5),
        ],
        "vogn": [
            vogn(1e-3, 50, augmentation_factor=10),
            vogn(5e-4, 10),
            vogn(2e-4, 10, **_LONG_AVERAGE),
            vogn(5e-4, 3, augmentation_factor=0.3, **_LONG_AVERAGE),
            vogn(1e-3, 300, **_LONG_AVERAGE),
            vogn(4e-3, 1),
            vogn(2e-3, 30, reset_mean=1),
            vogn(1e-3, 30, evidence_weight=5, **_LONG_AVERAGE),
            vogn(2e-3, 5, evidence_weight=4),
            vogn(2e-3, 2, evidence_weight=7),
        ],
        "joint": [
            *(adam(rate) for rate in (2e-3, 1e-3, 4e-3, 3e-3, 8e-3)),
            *(adam(rate, 0.1) for rate in (2e-3, 1e-3)),
            *(adam(rate, 0.03) for rate in (2e-3, 3e-3, 5e-3)),
        ],
    },
    "split": {
        "adam": [adam(rate) for rate in (1e-4, 1e-3, 3e-5, 3e-4, 2e-4, 6e-5, 5e-4, 1e-5)],
        "ewc": [
            ewc(1e-3, 100),
            ewc(1e-3, 3e3),
            ewc(3e-4, 3e3),
            ewc(1e-3, 3e4),
            ewc(1e-3, 3e5),
            ewc(3e-3, 3e4),
            ewc(3e-3, 3e5),
            ewc(6e-3, 3e4),
        ],
        "vcl": [
            vcl(2e-3, 30),
            vcl(5e-4, 10),
            vcl(4e-3, 30, stddev_rate=0.03),
            vcl(2e-3, 30, evidence_weight=10),
            vcl(5e-4, 10, evidence_weight=3),
            vcl(4e-3, 30, evidence_weight=3),
            vcl(2e-3, 30, evidence_weight=100),
            vcl(2e-3, 30, evidence_weight=1000),
        ],
        "vogn": [
            vogn(2e-3, 10, curvature_rate=0.02),
            vogn(2e-4, 100, curvature_rate=0.02),
            vogn(1e-4, 10, curvature_rate=0.02),
            vogn(2e-3, 10, curvature_rate=0.02, evidence_weight=10),
            vogn(2e-4, 10, curvature_rate=0.02, evidence_weight=10),
            vogn(1e-4, 10, curvature_rate=0.02, evidence_weight=30),
            vogn(2e-4, 10, curvature_rate=0.02, evidence_weight=1000),
            vogn(1e-3, 10, curvature_rate=0.02, evidence_weight=1000),
        ],
        "joint": [adam(rate, decay) for rate in (3e-3, 1e-3, 1e-2, 5e-3) for decay in (0.0, 0.1)],
    },
    "random halves": {
        "adam": [adam(rate) for rate in (1e-3, 3e-4, 3e-3, 6e-4)],
        "vogn": [
            vogn(1e-3, 10),
            *(vogn(1e-3, precision, augmentation_factor=10) for precision in (10, 100, 1)),
        ],
    },
    "class halves": {
        "adam": [adam(rate) for rate in (1e-3, 3e-4, 1e-4, 3e-3)],
        "vogn": [
            vogn(1e-3, 10),
            vogn(1e-3, 10, augmentation_factor=10),
            vogn(1e-3, 2),
            vogn(3e-4, 10),
        ],
    },
}
