"""Narrows a posterior until its draws fit the training data nearly as well as its mean.

Laplace's approximation takes the loss for a quadratic. Along a network's many flat directions it is
none, and the prior with the most evidence lets draws go far along them.
"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from vogn_optax._curvature.estimate import Inspector
from vogn_optax._data.batches import WeightedBatch, cycled
from vogn_optax._distributions.operations import sample
from vogn_optax._distributions.protocol import Distribution
from vogn_optax._training.laplace.passes import Curvature
from vogn_optax._training.laplace.problem import Problem
from vogn_optax._util.jit_arrays import jit_arrays

# The rise is measured with a pair of opposite draws for each batch. A small model needs more of
# them, since a few of its directions make up the rise, and so do small batches.
_PAIRS, _MANY_PAIRS, _SMALL_BATCH = 6, 48, 32
# The allowed rise of a label's NLL is a share of that NLL, within bounds. An average over draws
# loses less than one draw does.
_SHARE, _LEAST_RISE, _USUAL_RISE, _SAFE_SHARE = 0.1, 1e-3, 0.01, 0.01
# A small network's draws all shift its outputs one way, which adds to the error of its mean.
_TINY_SHARE = 0.25
# A loss is quadratic if a short step predicts the rise to this factor. Under an exact posterior the
# rise is below half a nat for each label.
_SHORT_STEP, _QUADRATIC, _GREATEST_RISE = 1 / 8, 1.25, 0.5
_GREATEST_COLDNESS, _HALVINGS = 1e6, 6


def least_coldness(
    problem: Problem,
    noise_at: Callable[[float], Distribution],
    held: Sequence[WeightedBatch],
    curvature: Curvature,
    unit: float,
) -> float:
    """The least ρ of 1 or more at which draws fit.

    Args:
        problem: The loss.
        noise_at: From ρ to the posterior, with a mean of 0.
        held: Training batches.
        curvature: The sums over all the data.
        unit: What `Problem.nll` gives for one nat.
    """
    real = [batch for batch in held if batch.size] or held
    size = len(real[0].weights)
    is_tiny = Inspector.is_tiny(problem.mean, size)
    pairs = _MANY_PAIRS if is_tiny or size < _SMALL_BATCH else _PAIRS
    batches, nll = cycled(real, pairs), jit_arrays(Problem.nll)
    keys = [jax.random.key(number) for number in range(pairs)]
    sums = curvature.sums
    labels = sums.labels / curvature.examples * sum(batch.size for batch in batches)
    if not labels:
        return 1.0

    def mean_nll(coldness: float, offsets: Sequence[float]) -> float:
        q, total = noise_at(coldness), 0.0
        for key, batch in zip(keys, batches, strict=True):
            line = sample(key, q)
            total += sum(float(nll(problem, line, np.float32(x), batch)) for x in offsets)
        return total / (len(offsets) * labels * unit)

    at_mean = mean_nll(_GREATEST_COLDNESS, [0])

    def rise(coldness: float, step: float = 1.0) -> float:
        return (mean_nll(coldness, [-step, step]) - at_mean) / step**2

    # A fitted Gaussian's NLL is half a nat, and a term that depends on the units.
    usual = 0.5 if sums.unfitted else sums.nll / sums.labels
    allowed = np.clip(_SHARE * usual, _LEAST_RISE, max(_USUAL_RISE, _SAFE_SHARE * usual))
    first = rise(1.0)
    if first <= allowed or first <= min(_QUADRATIC * rise(1.0, _SHORT_STEP), _GREATEST_RISE):
        return 1.0
    allowed *= _TINY_SHARE if is_tiny else 1
    ends = [1.0, _GREATEST_COLDNESS]
    for _ in range(_HALVINGS):
        middle = math.sqrt(math.prod(ends))
        ends[bool(rise(middle) <= allowed)] = middle
    return ends[1]
