"""Fashion-MNIST on three networks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import vogn_optax as vo
from benchmarks import data, signatures, training
from benchmarks.methods import Vogn
from benchmarks.runner import Scores, Settings
from benchmarks.scores import fit_temperature, score
from benchmarks.training import Fit, Protocol
from vogn_optax._command.models import LeNet, Mlp, ResNet

NETWORKS = {"MLP": Mlp(10), "LeNet-5": LeNet(10), "ResNet-8": ResNet(10, (8, 16, 32))}
# A whole number of refreshes, for VOGN and for EVON.
_TIMED_STEPS = 50


class Problem(NamedTuple):
    network: str
    epochs: float
    samples: int
    side: int = 14
    batch_size: int = 128


def measure(
    problem: Problem, method: str, settings: Any, seeds: Sequence[int], split: str
) -> Scores:
    """Each seed's scores as trained, with a temperature and after `calibrate`, and the ensemble's.

    For the split "step times", `settings` holds those of every method, and `step_times` answers.
    """
    if split == "step times":
        return step_times(problem, settings)
    protocol = _protocol(problem)
    train, validation = (data.images(part, problem.side) for part in ("train", "validation"))
    x, y = data.images(split, problem.side)
    if split == "test":
        x = np.concatenate([x, data.digits(problem.side)])
    runs, members = [], []
    for seed in seeds:
        fit = training.train(protocol, method, settings, seed, train)
        held_out = training.predict(fit, validation.x, problem.samples)
        logits = training.predict(fit, x, problem.samples) if split == "test" else held_out
        temperature = fit_temperature(held_out, validation.y)
        members.append((held_out, logits))
        run = {"seconds": round(fit.seconds, 2), "plain": score(logits, y)}
        runs.append(run | {"temperature": score(logits / temperature, y)})
        if split == "test" and isinstance(fit.method, Vogn) and fit.method.stochastic:
            runs[-1]["calibrate"] = score(calibrated(fit, validation, x, problem.samples), y)
    if method != "adam" or len(seeds) == 1:
        return {"runs": runs}
    # One temperature for the whole ensemble, since one for each member leaves it underconfident.
    held_out, logits = (np.concatenate(part) for part in zip(*members, strict=True))
    ensemble = {
        "seconds": round(sum(run["seconds"] for run in runs), 2),
        "plain": score(logits, y),
        "temperature": score(logits / fit_temperature(held_out, validation.y), y),
    }
    return {"runs": runs, "ensemble": ensemble}


def calibrated(fit: Fit, validation: data.Examples, x: np.ndarray, samples: int) -> np.ndarray:
    """The logits of `x` after `vo.calibrate`. A `Partial` lets all the seeds share one program."""
    apply_fn = jax.tree_util.Partial(Vogn.apply, fit.method, fit.state.statistics)
    q, key = jax.jit(Vogn.posterior)(fit.method, fit.state), jax.random.key(0)
    q, temperature = vo.calibrate(
        key, q, apply_fn, *validation, num_samples=samples, batch_size=500
    )
    logits = training.in_batches(lambda key, x: _sampled(key, q, apply_fn, x), x, samples)
    return logits / temperature


@jax.jit
def _sampled(key: jax.Array, q: Any, apply_fn: jax.tree_util.Partial, x: np.ndarray) -> jax.Array:
    return apply_fn(vo.sample(key, q), x)


def signature(problem: Sequence[Any], method: str, split: str) -> list[float]:
    problem = Problem(*problem)
    if split == "step times":
        return signature(problem, "rank16", "validation")
    network = signatures.of_network(NETWORKS[problem.network], problem.side)
    calibrates = split == "test" and method.startswith(("vogn", "rank"))
    return (
        signatures.of_method(method) + network + (signatures.of_calibrate() if calibrates else [])
    )


def step_times(problem: Problem, methods: dict[str, Settings], rounds: int = 5) -> Scores:
    """CPU milliseconds a step. The methods take turns, so that a busy machine slows them alike."""
    train = data.images("train", problem.side).take(slice((_TIMED_STEPS + 1) * problem.batch_size))
    protocol = _protocol(problem)._replace(epochs=1)
    seconds = [
        [training.train(protocol, *method, 0, train).seconds for method in methods.items()]
        for _ in range(rounds)
    ]
    return dict(
        zip(methods, signatures.rounded(1e3 * np.median(seconds, 0) / _TIMED_STEPS), strict=True)
    )


def _protocol(problem: Problem) -> Protocol:
    model = NETWORKS[problem.network]
    return Protocol(model, problem.side, problem.batch_size, problem.epochs, problem.samples)
