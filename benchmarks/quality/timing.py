"""Seconds for one training step. Methods take turns, so a busy machine slows them alike."""

import time
from collections.abc import Sequence

import jax
import numpy as np

from benchmarks.quality import training
from benchmarks.quality.data import Split
from benchmarks.quality.runs import Run


def step_seconds(
    runs: Sequence[Run], train: Split, rounds: int = 25, steps: int = 20
) -> list[float]:
    """For each run the median over `rounds`, after one round that compiles."""
    data, key = jax.device_put((train.x, train.y)), jax.random.key(0)
    setups = [(run.task, run.method, training.traced(run.settings)) for run in runs]
    states = [training.start(*setup, key, data[0]) for setup in setups]
    batches = training.batches(runs[0].task, 0)[0, :steps]
    seconds = np.zeros((rounds + 1, len(runs)))
    for turn, index in np.ndindex(seconds.shape):
        started = time.perf_counter()
        for rows in batches:
            states[index], key = training.step(*setups[index], states[index], key, data, rows)
        jax.block_until_ready(states[index])
        seconds[turn, index] = (time.perf_counter() - started) / steps
    return np.median(seconds[1:], axis=0).tolist()
