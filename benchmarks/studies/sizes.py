"""`fit` with no settings, as the data grow: inside them, in a gap and beyond them.

It also optimises Hartmann's function of six inputs, and takes time and memory at 200,000 rows.
"""

import functools
import multiprocessing
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

import vogn_optax as vo
from benchmarks import deciders, tables
from benchmarks.clock import timed
from benchmarks.deciders import Net
from benchmarks.runner import Runner, Scores, Settings, selected
from vogn_optax.likelihoods import Normal

SEEDS, SIZES, NOISE = (1, 2, 3, 4, 5), (500, 2000, 5000, 20_000), 0.1
FUNCTIONS = {
    "wave": lambda x: np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2],
    "ridge": lambda x: np.exp(-2 * (x[:, 0] + x[:, 1] / 2) ** 2) + x[:, 2] ** 2 + x[:, 3] / 2,
    "growth": lambda x: np.exp(x[:, 0]) * np.cos(2 * x[:, 1]) / 2 + abs(x[:, 4]),
}
# The range of the first input's size. The data have the first.
PLACES = {"inside": (0.3, 1.0), "gap": (0.0, 0.3), "beyond": (1.3, 1.8)}
NETWORKS = {"small": Net(1, (50, 50), nn.tanh), "large": Net(1, (384, 384), nn.tanh)}

# Hartmann-6, as Dixon and Szegő (1978) give it.
_HEIGHTS, _LEAST = np.array([1.0, 1.2, 3.0, 3.2]), -3.32237
_SHARPNESS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def examples(function: str, place: str, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Five inputs. A larger set begins with the smaller ones."""
    inputs, noise = np.random.default_rng([seed, list(PLACES).index(place)]).spawn(2)
    x, (lowest, highest) = inputs.uniform(-1, 1, (size, 5)), PLACES[place]
    x[:, 0] = np.sign(x[:, 0]) * lowest + x[:, 0] * (highest - lowest)
    return x, FUNCTIONS[function](x) + NOISE * noise.normal(size=size)


def regression(network: str, function: str, size: int, seed: int) -> Scores:
    """The NLL and the coverage of 90% intervals in each place."""
    data, options = examples(function, "inside", size, seed), {"likelihood": Normal()}
    fitted = vo.linen.fit(jax.random.key(seed), NETWORKS[network], data, progress=False, **options)
    scores = {}
    for place in PLACES:
        x, y = examples(function, place, 2000, 1000 + seed)
        lower, upper = fitted.interval(x, 0.9)
        scores[place] = float(np.mean((lower < y) & (y < upper)))
        scores[f"nll {place}"] = float(-fitted.log_prob(x, y).mean())
    return scores


def hartmann(method: str, seed: int) -> Scores:
    """33 random points, then seven batches of four by the expected improvement of each batch."""

    def values(x: np.ndarray) -> np.ndarray:
        return -np.exp(-np.sum(_SHARPNESS * (x[:, None] - _CENTRES) ** 2, 2)) @ _HEIGHTS

    rng, state = np.random.default_rng(seed), None
    x, settings = rng.random((33, 6)), {"smoothness": 2.5} if method == "gp" else {}
    for turn in range(7):
        y, learn = values(x), getattr(deciders, method)
        model = learn(NETWORKS["small"], Normal(), settings, 100 * seed + turn, x, y, state)
        spreads = np.geomspace(0.02, 0.3, 1024)[:, None]
        near = x[rng.choice(y.argsort()[:3], 1024)] + spreads * rng.normal(size=(1024, 6))
        candidates = np.r_[near.clip(0, 1), rng.random((512, 6))]
        draws, state = model.draws(candidates, turn, 128)[..., 0], model.state
        best = np.full((128, 1), y.min())
        for _ in range(4):
            chosen = np.minimum(draws, best).mean(0).argmin()
            x, best = np.r_[x, candidates[[chosen]]], np.minimum(best, draws[:, [chosen]])
    return {"regret": float(values(x).min() - _LEAST)}


def cost(size: int) -> Scores:
    """Of a first fit in a process, so with compiling."""
    data, key = examples("wave", "inside", size, 1), jax.random.key(1)
    fit = functools.partial(vo.linen.fit, likelihood=Normal(), progress=False)
    fitted, seconds = timed(lambda: fit(key, NETWORKS["small"], data))
    # `getrusage` would count the peak of the process that started this one.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    nll = -fitted.log_prob(*examples("wave", "inside", 2000, 1001)).mean()
    return {"seconds": seconds, "MB": int(peak) / 1024, "nll": float(nll)}


def measure(
    options: Namespace, problem: str, method: str, _: Settings, seeds: Sequence[int], split: str
) -> Scores:
    """One run."""
    kind, *details = problem.split()
    if kind == "hartmann":
        return hartmann(method, seeds[0])
    if kind == "cost":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(cost, int(details[0])).result()
    return regression(kind, details[0], int(details[1]), seeds[0])


def signature(problem: str, method: str, split: str) -> list[float]:
    """A few steps of the same method."""
    kind = problem.split()[0]
    return [] if method == "gp" else _signature(40 if kind == "hartmann" else 200, kind == "large")


@functools.cache
def _signature(size: int, is_trained: bool) -> list[float]:
    x, y = examples("wave", "inside", size, 0)
    options = {"num_steps": 16, "num_samples": 8, "num_members": 2, "progress": False}
    options |= {"optimizer": vo.auto_vogn} if is_trained else {}
    net = Net(1, (3,), nn.tanh)
    fitted = vo.linen.fit(jax.random.key(0), net, (x, y), likelihood=Normal(), **options)
    return np.r_[fitted.predict(x[:2]), fitted.stddev(x[:1])].tolist()


def report(runner: Runner, options: Namespace) -> Iterator[str]:
    """The tables of docs/results-fit.md."""
    rows = []
    plans = [("small", size, SEEDS) for size in SIZES] + [("large", 2000, SEEDS[:1])]
    for network, size, seeds in plans:
        problems = selected([f"{network} {name} {size} " for name in FUNCTIONS], options.only)
        if runs := [r for name in problems for r in runner.each(name.strip(), "fit", {}, seeds)]:
            means = (np.mean([run[name] for run in runs]) for name in ("nll inside", *PLACES))
            rows.append([network, f"{size:,}", *(f"{mean:.3f}" for mean in means)])
    yield tables.table(["network", "rows", "NLL", "coverage inside", "gap", "beyond"], rows)
    for method in ("fit", "gp") if selected(["hartmann"], options.only) else ():
        regrets = [run["regret"] for run in runner.each("hartmann", method, {}, range(1, 11))]
        yield f"Hartmann-6, {method}: median regret {np.median(regrets):.3f}"
    for problem in selected(["cost 20000", "cost 200000"], options.only):
        for run in runner.each(problem, "fit", {}, [1]):
            yield "{}: {seconds:.0f} CPU seconds, {MB:.0f} MB, NLL {nll:.3f}".format(problem, **run)
