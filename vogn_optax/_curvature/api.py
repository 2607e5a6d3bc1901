"""`grad_moments` and `per_example_grads`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from vogn_optax._curvature.clipping import Reduce, clipped_moments
from vogn_optax._curvature.engine import BatchGradient
from vogn_optax._curvature.fisher import FisherLoss
from vogn_optax._curvature.inputs import (
    Loss,
    batch_size,
    checked_bases,
    checked_weights,
    without_padding,
)
from vogn_optax._curvature.loss_scale import first_scale, unscaled_moments
from vogn_optax._curvature.placement import run_placed, spec_of
from vogn_optax._distributions.basis import Bases
from vogn_optax._distributions.rotated_curvature import RotatedCurvature
from vogn_optax._util.checks import check_count, check_number
from vogn_optax._util.devices import accumulate, mesh_of, partitioned_ways
from vogn_optax._util.trees import Tree, wide_dtype


class Moments(NamedTuple):
    """Weighted means over examples, all in float32 or wider.

    Attributes:
        loss: The mean loss.
        grad: ĝ, the mean gradient, shaped like the parameters.
        curvature: ĥ, the mean of the squared per-example gradients. With `basis=` it is a record
            that the optimizer reads, whose `squares` are taken in that basis.
        aux: The mean of what the loss returns beside itself; None without `has_aux`.

    Examples:
        >>> vo.grad_moments(lambda w, x: w * x)(1.0, jnp.array([1.0, 3.0]))._fields
        ('loss', 'grad', 'curvature', 'aux')
    """

    loss: jax.Array
    grad: Tree
    curvature: Tree
    aux: Tree = None


def grad_moments(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    has_rng: bool = False,
    method: str = "auto",
    microbatch_size: int | None = None,
    chunk_size: int | None = None,
    clip_norm: float | None = None,
    loss_scale: float | None = None,
    gauss_newton: bool = False,
) -> Callable[..., Moments]:
    """The mean gradient and the mean squared per-example gradient of a loss.

    Like `jax.grad`, the result is traced anew at each call unless it runs under `jax.jit`.

    Args:
        loss_fn: `loss_fn(params, example, *args)` gives one example's negative log-likelihood.
        has_aux: Whether it returns `(loss, aux)`. `aux` is averaged like the loss.
        has_rng: Whether it takes `key=`, which is then distinct for each example.
        method: "auto" avoids holding every example's gradient; "vmap" is the plain reference.
        microbatch_size: Runs the whole model on this many examples at a time, to save memory.
            The result is the same, except that BatchNorm then normalises each micro-batch.
        chunk_size: How many examples "auto" reduces at a time, after the whole batch has gone
            through the model. By default the shapes and the back end decide. It changes
            speed and memory, never the result.
        clip_norm: Shortens each example's gradient, over all leaves together, to this norm at
            most before it enters ĝ and ĥ. The loss and `aux` are not affected.
        loss_scale: The first factor to try on the loss, so that a backward pass in float16 stays
            in range. By default it is 256 if the loss computes in float16, and there is none
            otherwise. The pass is repeated with another factor if it overflows or underflows, and
            the result never holds the factor. 1 turns all that off.
        gauss_newton: Whether ĥ is the Gauss-Newton curvature of the `likelihood.nll` that the loss
            is built on. It is an unbiased estimate that needs `key=` and a second backward pass.
            It counts each label once that the loss counts at all, and ignores the residuals, the
            loss's factors, its other terms and `clip_norm`. ĝ stays the loss's own gradient.

    Returns:
        `fn(params, batch, *args, key=None, weights=None, basis=None) -> Moments`. `batch` is a
        tree whose leaves share their first axis. `args` reach the loss unbatched and
        undifferentiated. `weights` says how many times each example counts; 0 marks padding, and
        a batch that is all padding gives zeros. `basis` is `q.basis` of a correlated posterior:
        each example's gradient is rotated into it before it is squared. `monte_carlo` passes it.

    Examples:
        >>> m = vo.grad_moments(lambda w, x: w * x)(1.0, jnp.array([1.0, 3.0]))
        >>> float(m.grad), float(m.curvature)
        (2.0, 5.0)
    """
    if method not in ("auto", "vmap"):
        raise ValueError(f"method must be 'auto' or 'vmap', got {method!r}.")
    for name, size in (("microbatch_size", microbatch_size), ("chunk_size", chunk_size)):
        if size is not None:
            check_count(name, size, 1)
    for name, number in (("clip_norm", clip_norm), ("loss_scale", loss_scale)):
        if number is not None:
            check_number(name, number, positive=True)
    loss = Loss(loss_fn, has_aux, has_rng)
    reduce: Reduce = BatchGradient.reference_moments
    if method == "auto":
        reduce = functools.partial(BatchGradient.fast_moments, chunk_size=chunk_size)
    plain = moments_of(loss, reduce, microbatch_size, clip_norm, loss_scale)
    if not gauss_newton:
        return plain
    fisher = moments_of(FisherLoss(*loss), reduce, microbatch_size, None, loss_scale)

    def moments(
        params: Tree,
        batch: Tree,
        *args: Any,
        key: Any = None,
        weights: Any = None,
        basis: Bases | None = None,
    ) -> Moments:
        found = fisher(params, batch, *args, key=key, weights=weights, basis=basis)
        curvature = jax.tree.map(lambda h: h / found.aux.unit.astype(h.dtype), found.curvature)
        return plain(params, batch, *args, key=key, weights=weights)._replace(curvature=curvature)

    return moments


def moments_of(
    loss: Loss,
    reduce: Reduce,
    microbatch_size: int | None,
    clip_norm: float | None,
    loss_scale: float | None,
) -> Callable[..., Moments]:
    """`grad_moments`, of checked arguments."""

    def means(params: Tree, weighted: Tree, shared: tuple[Any, ...]) -> Any:
        (examples, weights), (args, bases) = weighted, shared
        size = batch_size(examples)
        part_size = min(size, microbatch_size or size)
        total = size if weights is None else weights.sum()
        dtype = wide_dtype(*jax.tree.leaves(params))

        def sums(examples: Tree, weights: jax.Array | None) -> Any:
            if weights is None:
                shares = jnp.full(part_size, 1 / total, dtype)
            else:
                shares = weights / jnp.where(total == 0, 1, total)
                examples = without_padding(examples, weights)

            def traced(scale: jax.Array | None) -> BatchGradient:
                return BatchGradient(loss.gradient(params, args, scale), examples, shares, weights)

            def reduced(gradient: BatchGradient, scale: Any) -> Any:
                if clip_norm is None:
                    return reduce(gradient, bases)
                return clipped_moments(reduce, gradient, bases, jnp.asarray(clip_norm * scale))

            gradient = traced(None)
            if part_size < size and gradient.mixes_examples():
                warnings.warn(
                    "With microbatch_size, statistics over BATCH_AXIS such as BatchNorm's come "
                    f"from {part_size} examples, not from the whole batch.",
                    stacklevel=2,
                )
            if (first := first_scale(loss_scale, gradient, dtype)) is None:
                grad, curvature, (value, aux) = reduced(gradient, 1)
            else:
                grad, curvature, (value, aux) = unscaled_moments(
                    lambda scale: reduced(traced(scale), scale), first, gradient.collective_axes()
                )
            result = (grad, curvature), value, aux
            if weights is None:
                return result
            return jax.tree.map(lambda x: jnp.where(weights.sum() == 0, 0, x), result)

        if part_size == size:
            return sums(examples, weights)
        if weights is None and size % part_size:
            weights = jnp.ones(size, dtype)
        parts = _microbatches(examples, weights, part_size)
        return accumulate(lambda index: sums(*parts(index)), -(-size // part_size))

    def moments(
        params: Tree,
        batch: Tree,
        *args: Any,
        key: Any = None,
        weights: Any = None,
        basis: Bases | None = None,
    ) -> Moments:
        examples = loss.keyed_examples(params, batch, key)
        weights = checked_weights(weights, batch_size(examples), params)

        def specs() -> Any:
            return (jax.tree.map(spec_of, params),) * 2, PartitionSpec(), PartitionSpec()

        def mixes(params: Tree, weighted: Tree, shared: tuple[Any, ...]) -> bool:
            return _mixes_examples(loss, params, weighted[0], shared[0])

        operands = params, (examples, weights), (args, checked_bases(basis, params))
        (grad, curvature), value, aux = run_placed(means, *operands, specs, mixes)
        if basis:
            curvature = RotatedCurvature(curvature, tuple(sorted(basis)))
        return Moments(value, grad, curvature, aux)

    return moments


def per_example_grads(
    loss_fn: Callable[..., Any], *, has_aux: bool = False, has_rng: bool = False
) -> Callable[..., Tree]:
    """Each example's gradient, by `vmap`. It needs batch size × parameters of memory.

    With BatchNorm over `BATCH_AXIS`, an example's gradient is its contribution to the batch's.

    Args:
        loss_fn: As for `grad_moments`.
        has_aux: Whether it returns `(loss, aux)`.
        has_rng: Whether it takes `key=`.

    Returns:
        `fn(params, batch, *args, key=None)`, which gives a tree like `params` with a leading batch
        axis. With `has_aux` it gives `(grads, aux)`, and `aux` has that axis too.

    Examples:
        >>> print(vo.per_example_grads(lambda w, x: w * x)(1.0, jnp.array([1.0, 3.0])))
        [1. 3.]
    """
    loss = Loss(loss_fn, has_aux, has_rng)

    def grads(params: Tree, batch: Tree, *args: Any, key: Any = None) -> Tree:
        examples = loss.keyed_examples(params, batch, key)
        gradients, _, (aux, _) = stacked_grads(loss, params, examples, None, args)
        return (gradients, aux) if has_aux else gradients

    return grads


def stacked_grads(
    loss: Loss,
    params: Tree,
    examples: Tree,
    weights: jax.Array | None,
    args: tuple[Any, ...],
    microbatch_size: int | None = None,
) -> tuple[Tree, jax.Array, Tree]:
    """Each keyed example's gradient, loss and (aux, weight). Micro-batches may add padding."""

    def stacked(params: Tree, weighted: Tree, args: tuple[Any, ...]) -> Any:
        def of_part(examples: Tree, weights: jax.Array | None) -> Any:
            examples = examples if weights is None else without_padding(examples, weights)
            shares = jnp.ones(batch_size(examples))
            gradient = BatchGradient(loss.gradient(params, args), examples, shares, None)
            grads, (value, aux) = gradient.stacked()
            return grads, value, (aux, weights)

        size = batch_size(weighted[0])
        if microbatch_size is None or microbatch_size >= size:
            return of_part(*weighted)
        parts = _microbatches(weighted[0], weighted[1], microbatch_size)
        found = jax.lax.map(lambda i: of_part(*parts(i)), jnp.arange(-(-size // microbatch_size)))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), found)

    def specs() -> Any:
        return PartitionSpec(spec_of(jax.tree.leaves(examples)[0])[0])

    def mixes(params: Tree, weighted: Tree, args: tuple[Any, ...]) -> bool:
        return _mixes_examples(loss, params, weighted[0], args)

    return run_placed(stacked, params, (examples, weights), args, specs, mixes)


def _mixes_examples(loss: Loss, params: Tree, examples: Tree, args: tuple[Any, ...]) -> bool:
    shares = jnp.ones(batch_size(examples))
    return BatchGradient(loss.gradient(params, args), examples, shares, None).mixes_examples()


def _microbatches(
    examples: Tree, weights: jax.Array | None, part_size: int
) -> Callable[[jax.Array], Tree]:
    """The function from an index to that micro-batch's examples and weights."""
    size = batch_size(examples)
    count = -(-size // part_size)
    if weights is not None and (extra := count * part_size - size):
        examples = jax.tree.map(lambda x: jnp.concatenate([x, x[:extra]]), examples)
        weights = jnp.pad(weights, (0, extra))
    # Where the compiler has split the batch, each micro-batch takes a piece from every device.
    ways = partitioned_ways(mesh_of(examples))
    lanes = ways if part_size % ways == 0 else 1

    def part(index: jax.Array, leaf: jax.Array) -> jax.Array:
        pieces = leaf.reshape(lanes, count, part_size // lanes, *leaf.shape[1:])
        return pieces[:, index].reshape(part_size, *leaf.shape[1:])

    return lambda index: jax.tree.map(lambda leaf: part(index, leaf), (examples, weights))
