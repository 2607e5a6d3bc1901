"""Which training examples made an answer: influence functions with the posterior's curvature."""

from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from tqdm import tqdm

from vogn_optax._curvature.inputs import Loss, batch_size
from vogn_optax._data.batches import check_iterable, weighted_batches
from vogn_optax._distributions.protocol import Distribution, LeafGaussian, gaussian_leaves
from vogn_optax._jaxpr.closures import keyed, trace_key
from vogn_optax._jaxpr.linearity import is_linear_model
from vogn_optax._util.checks import check_count, check_number
from vogn_optax._util.containers import as_arrays
from vogn_optax._util.devices import compiler_sharded, shard_over
from vogn_optax._util.hosts import to_numpy
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import Tree, take, widen

# A network's curvature is damped by this share of each leaf's mean, in leaves of so many weights.
_DAMPING, _DAMPED_SIZE = 0.03, 64
# The examples' gradients that exist at one time have about so many entries.
_ENTRIES = 2**23


class TopInfluence(NamedTuple):
    """For each query, the scores of greatest size in falling order, and their examples' numbers."""

    scores: np.ndarray
    indices: np.ndarray


def influence(
    loss_fn: Callable[..., jax.Array],
    q: Distribution,
    queries: Tree,
    batches: Iterable[Tree],
    *args: Any,
    top_k: int | None = None,
    root_errors: bool = False,
    damping: float | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """How much each query's loss would rise if a training example were left out.

    A score is ∇ℓ(query)ᵀ Σ ∇ℓ(example). It is positive if the example supports the query's label,
    and negative if it speaks against it. For a linear model with a stated prior, it is that rise
    in nats, to first order. For a network it is in proportion to the rise: compare scores, and do
    not read their size.

    Args:
        loss_fn: `loss_fn(params, example, *args)`, one example's loss, as for `laplace`.
        q: The posterior. Leaves that have no width count for nothing.
        queries: A batch of examples, with the labels to explain, such as the model's own answers.
            Each takes the memory of one copy of the weights.
        batches: The training data, as a list or an iterator of batches. It is read once.
        *args: Further arguments of the loss, such as frozen weights.
        top_k: Keeps only so many scores for each query, so memory does not grow with the data.
        root_errors: For a classifier's cross-entropy. Each gradient then has the size of the root
            of its error 1 − p, so that a few hard examples do not top every list.
        damping: The share of each leaf's mean curvature that replaces the prior in Σ. By default
            it is 0.03 for a network, and a linear model keeps its prior.
        mesh: Splits each batch over these devices.
        progress: False hides the progress bar.

    Returns:
        The scores, shaped (queries, examples), with the examples in the order of `batches`. With
        `top_k`, a pair `(scores, indices)` of those of greatest size, each shaped (queries, k).

    Examples:
        >>> def loss_fn(mean, y):
        ...     return (mean - y) ** 2 / 2
        >>> data = jnp.array([-2.0, 0.5, 1.5])
        >>> q = vo.Gaussian(data.mean(), jnp.sqrt(1 / 3))
        >>> print(vo.influence(loss_fn, q, jnp.array([3.0]), [data], progress=False).round(2))
        [[-2.   0.5  1.5]]
    """
    check_iterable(batches)
    gaussian_leaves(q)
    if top_k is not None:
        check_count("top_k", top_k, 1)
    if damping is not None:
        check_number("damping", damping, positive=True)
    queries = as_arrays(queries)
    size = batch_size(queries)
    trace = trace_key(_first_loss, loss_fn, q.mean, queries, args)
    if damping is None and not is_linear_model(trace.jaxpr, len(jax.tree.leaves(q.mean))):
        damping = _DAMPING
    loss = keyed(trace, loss_fn), args, root_errors
    directions = _directions(loss, q, queries, damping)
    scores, indices, done = [np.zeros((size, 0), "f")], np.zeros((size, 0), int), 0
    total = len(batches) if isinstance(batches, Sized) else None
    stream = weighted_batches(enumerate(batches), None, q.mean)
    for batch in tqdm(stream, "influence", total, unit="batch", disable=not progress):
        found = to_numpy(_scores(loss, q.mean, directions, batch.examples, mesh))
        scores.append(found[: round(batch.size)].T)
        if top_k is not None:
            numbers = np.broadcast_to(done + np.arange(round(batch.size)), scores[-1].shape)
            joined, indices = np.concatenate(scores, 1), np.concatenate([indices, numbers], 1)
            kept = np.argsort(-abs(joined), 1)[:, :top_k]
            scores, indices = (
                [np.take_along_axis(joined, kept, 1)],
                np.take_along_axis(indices, kept, 1),
            )
        done += round(batch.size)
    if not done:
        raise ValueError("The data hold no batches. Has the iterator been used already?")
    if top_k is None:
        return np.concatenate(scores, 1)
    order = np.argsort(-scores[0], 1)
    return TopInfluence(*(np.take_along_axis(x, order, 1) for x in (scores[0], indices)))


def _first_loss(loss_fn: Any, params: Tree, batch: Tree, args: tuple[Any, ...]) -> jax.Array:
    return Loss(loss_fn, False, False).checked(params, take(batch, 0), None, args)[0]


def _gradient(loss: Any, params: Tree, example: Tree) -> list[jax.Array]:
    loss_fn, args, root_errors = loss
    value, grad = jax.value_and_grad(loss_fn)(params, example, *args)
    # The error is read from the loss, which float32 resolves down to about this.
    factor = lax.rsqrt(jnp.maximum(-jnp.expm1(-widen(value)), 1e-7)) if root_errors else 1
    return [factor * widen(leaf) for leaf in jax.tree.leaves(grad)]


def _variances(scale: jax.Array, damping: float | None) -> jax.Array:
    """A leaf's variances in its basis, with `damping` in place of its prior.

    Where a network fits its data exactly, the prior is far greater than the curvature, and Σ would
    be a multiple of the identity. The prior is the least of a leaf's precisions.
    """
    variances = widen(scale) ** 2
    if damping is None or scale.size < _DAMPED_SIZE:
        return variances
    widest = variances.max()
    curvature = widest / variances - 1
    return jnp.where(
        curvature.mean() > 0, widest / (curvature + damping * curvature.mean()), variances
    )


@jit_arrays
def _directions(loss: Any, q: Distribution, queries: Tree, damping: float | None) -> Any:
    """Σ times each query's gradient."""

    def times_covariance(leaf: LeafGaussian, grad: jax.Array) -> jax.Array:
        scaled = _variances(leaf.scale, damping) * (leaf.basis.rotate(grad) if leaf.basis else grad)
        return leaf.basis.unrotate(scaled) if leaf.basis else scaled

    def of_all(q: Distribution, queries: Tree) -> list[jax.Array]:
        def one(query: Tree) -> list[jax.Array]:
            return list(map(times_covariance, gaussian_leaves(q), _gradient(loss, q.mean, query)))

        return lax.map(one, queries)

    return compiler_sharded(of_all, [jnp.zeros(())] * len(jax.tree.leaves(q.mean)))(q, queries)


@jit_arrays
def _scores(loss: Any, params: Tree, directions: Any, batch: Tree, mesh: Mesh | None) -> jax.Array:
    """Shaped (examples, queries). One gradient of an example serves all the queries."""
    at_once = max(_ENTRIES // sum(map(jnp.size, jax.tree.leaves(params))), 1)

    def local(whole: Tree, batch: Tree) -> jax.Array:
        loss, params, directions = whole

        def one(example: Tree) -> Any:
            pairs = zip(directions, _gradient(loss, params, example), strict=True)
            return sum(jnp.tensordot(direction, grad, grad.ndim) for direction, grad in pairs)

        return lax.map(one, batch, batch_size=at_once)

    whole = loss, params, directions
    if mesh is None:
        return compiler_sharded(lambda arrays, batch: local((loss, *arrays), batch), jnp.zeros(()))(
            whole[1:], batch
        )
    size, axes = batch_size(batch), tuple(mesh.axis_names)
    batch = take(batch, np.arange(-(-size // mesh.size) * mesh.size) % size)
    return shard_over(mesh, local, whole, batch, axes, PartitionSpec(axes))
