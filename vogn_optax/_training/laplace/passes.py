"""The passes over the batches: for the bases, for the scale of the loss, and for the curvature."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._curvature.estimate import Inspector
from vogn_optax._data.batches import WeightedBatch, cycled
from vogn_optax._distributions import search
from vogn_optax._distributions.basis import Bases
from vogn_optax._distributions.layout import first_bases
from vogn_optax._distributions.marking import LabelSums
from vogn_optax._distributions.protocol import LeafGaussian
from vogn_optax._optimizer.loss_factor import loss_factor
from vogn_optax._training.laplace.problem import Leaves, Problem, Searches, named_leaves
from vogn_optax._util.devices import compiler_sharded
from vogn_optax._util.hosts import to_numpy
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import wide_zeros

# The bases come from this many batches, which are held until their curvature has been added.
HELD_BATCHES = 32
_PROBES_FOR_EACH_DIRECTION = 2
# A likelihood's curvature is a random estimate. Small data are read again until it has this many.
_LEAST_EXAMPLES, _MOST_ROUNDS = 4096, 32
# The scale of a loss is measured along this many lines. So many allow a tighter tolerance.
_LINES, _TOLERATED_FACTOR = 16, 1.4
# (residual / signal)² of a fit whose residuals are only rounding.
_EXACT_FIT = 1e-10
# Up to this many weights the whole matrix is summed, for an exact evidence.
_DENSE_WEIGHTS = 1024
# A larger model's gradients are folded to that length: so many entries at a time, and in all.
_FOLDED_AT_ONCE, _FOLDED_IN_ALL = 2**24, 2**33


class Curvature(NamedTuple):
    """Sums over all the data.

    Attributes:
        diagonal: The curvature along the bases.
        modes: The eigenvalues of the whole matrix over the prior's precision, if they were found.
        sums: Those of the likelihood. For any other loss, each example is one label.
        examples: Their number.
        unit: What `Problem.nll` gives for one nat of `sums.nll`.
    """

    diagonal: Leaves
    modes: np.ndarray | None
    sums: LabelSums
    examples: float
    unit: float


def find_bases(problem: Problem, rank: int, held: Sequence[WeightedBatch]) -> Bases:
    """Half a pass turns random probes towards the top directions, and a whole one sorts them."""
    room = jax.eval_shape(
        lambda: first_bases(problem.mean, None, _PROBES_FOR_EACH_DIRECTION * rank)
    )
    if not room:
        return {}
    length = len(held) * _rounds(problem, held)
    if not Inspector.is_tiny(problem.mean, len(held[0].weights)):
        # Each batch gives one sample, which for a vector is only one direction.
        length = max(length, min(rank, HELD_BATCHES))
    batches, searched = cycled(held, length), jit_arrays(Problem.searched)
    searches = jax.jit(lambda: {name: search.start(basis) for name, basis in room.items()})()
    for part in (batches[::2], batches):
        for batch in part:
            searches = searched(problem, searches, batch)
        bases, searches = _restarted(searches, rank, np.uint32(0))
    return bases


def find_factor(problem: Problem, held: Sequence[WeightedBatch]) -> float:
    """The c for which the loss is c times a negative log-likelihood; 1 if it names one."""
    if problem.traits and problem.traits.names_likelihood:
        return 1.0
    batches, probed = cycled(held, max(len(held), _LINES)), jit_arrays(Problem.probed)
    total = np.sum([np.asarray(probed(problem, batch), float) for batch in batches], 0)
    slope, second = total / (sum(batch.size for batch in batches) or 1)
    if second > 0 and slope < _EXACT_FIT * second**2:
        raise ValueError(
            "The weights fit the data exactly, so the loss's gradients say nothing of its "
            "curvature or of the noise. Build the loss on a likelihood that states the noise, "
            "such as vo.likelihoods.Normal(0.1).nll."
        )
    return float(loss_factor(slope / second, _TOLERATED_FACTOR)) if second > 0 else 1.0


def sum_curvature(
    problem: Problem,
    bases: Bases,
    prior: dict[str, LeafGaussian],
    held: Sequence[WeightedBatch],
    rest: Iterable[WeightedBatch],
    data_size: float | None,
    factor: float,
) -> Curvature:
    """The curvature of all the data, and of a loss that is divided by `factor`."""
    total, rounds = jax.tree.map(wide_zeros, named_leaves(problem.mean)), _rounds(problem, held)
    summed, size = jit_arrays(Problem.summed), sum(h.size for h in total.values())
    dense = np.zeros((size, size)) if size <= _DENSE_WEIGHTS else None
    sums, count = np.zeros(len(LabelSums._fields)), 0.0
    for batch in itertools.chain(cycled(held, rounds * len(held)), rest):
        total, means, rows = summed(problem, total, bases, {} if dense is None else prior, batch)
        sums, count = sums + batch.size * np.array(means, float), count + batch.size
        if not np.isfinite(sums).all():
            raise ValueError(
                f"The loss of batch {batch.number} is not finite. Check it and the parameters for "
                "NaN, and give padding a weight of 0 through weights=."
            )
        if dense is not None:
            # In float32, the rounding of the greatest eigenvalue would pass for many small ones.
            rows = to_numpy(rows).astype(float)
            dense += batch.size * (rows.T @ rows)
    if not count:
        raise ValueError("batches gave no example: every weight is 0.")
    examples, unit = data_size or count / rounds, LabelSums(*sums.tolist()).unit
    gain = examples / count / unit
    total, are_finite = _scaled(total, gain, factor)
    for name, is_finite in are_finite.items():
        if not is_finite:
            raise ValueError(
                f"The squared gradients of the leaf {name[1:]!r} are not finite, though the loss "
                "is. Look for an overflow, or for a square root or a norm of 0."
            )
    found = LabelSums(*(gain * sums).tolist())
    if dense is not None:
        dense *= gain / factor**2
    elif found.unfitted:
        dense = gain * count * _folded_mean(problem, prior, cycled(held, rounds * len(held)), size)
    modes = None if dense is None else np.linalg.eigvalsh(dense).clip(0)
    return Curvature(total, modes, found._replace(nll=found.nll / factor), examples, factor * unit)


def _folded_mean(
    problem: Problem, prior: dict[str, LeafGaussian], batches: Sequence[WeightedBatch], size: int
) -> np.ndarray:
    """A small matrix with about the top eigenvalues of one example's mean curvature.

    The noise level needs them. Leaf by leaf, one change of the outputs is counted many times over,
    as if the weights had used up all the data, and the noise comes out several times too large.
    """
    folded, total = jit_arrays(Problem.folded), np.zeros((_DENSE_WEIGHTS, _DENSE_WEIGHTS))
    length, count = min(max(_FOLDED_AT_ONCE // size, 1), len(batches[0].weights)), 0.0
    length = min(length, problem.microbatch_size or length)
    parts = ((b, start) for b in batches for start in range(0, len(b.weights), length))
    for batch, start in itertools.islice(parts, max(_FOLDED_IN_ALL // (size * length), 1)):
        places = np.arange(start, start + length, dtype=np.int32)
        rows = to_numpy(folded(problem, prior, batch, places, _DENSE_WEIGHTS)).astype(float)
        total += rows.T @ rows
        count += batch.weights[start : start + length].sum()
    return total / (count or 1)


def _rounds(problem: Problem, held: Sequence[WeightedBatch]) -> int:
    """How often to read the held batches. It is more than once only if they are all the data."""
    if len(held) == HELD_BATCHES or not (problem.traits and problem.traits.names_likelihood):
        return 1
    examples = sum(int((batch.weights > 0).sum()) for batch in held)
    return min(-(-_LEAST_EXAMPLES // max(examples, 1)), _MOST_ROUNDS)


@functools.partial(jax.jit, static_argnums=1)
def _restarted(searches: Searches, rank: int, opaque: jax.Array) -> tuple[Bases, Searches]:
    def restart(searches: Searches, opaque: jax.Array) -> tuple[Bases, Searches]:
        pairs = search.restart(list(searches.values()), rank, opaque)
        bases, emptied = (dict(zip(searches, x, strict=True)) for x in zip(*pairs, strict=True))
        return bases, emptied

    return compiler_sharded(restart, opaque)(searches, opaque)


@jax.jit
def _scaled(total: Leaves, gain: float, factor: float) -> tuple[Leaves, Leaves]:
    """The curvature, and whether each leaf of it is finite."""
    total = {name: h * (gain / factor) / factor for name, h in total.items()}
    return total, {name: jnp.isfinite(h).all() for name, h in total.items()}
