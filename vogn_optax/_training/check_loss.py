"""Compares a one-example loss with the batched loss that it is meant to equal."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from vogn_optax._curvature.api import grad_moments
from vogn_optax._curvature.inputs import batch_size
from vogn_optax._training.compiled import check_numeric
from vogn_optax._util.devices import over_arrays
from vogn_optax._util.trees import Tree, by_path, describe, widen


def check_loss(
    loss_fn: Callable[..., Any],
    batched_loss_fn: Callable[..., Any],
    params: Tree,
    batch: Tree,
    *args: Any,
    has_aux: bool = False,
    tolerance: float | None = None,
) -> None:
    """Raises unless the one-example loss averages to the batched loss, and its gradient too.

    This catches statistics over the batch that do not name `BATCH_AXIS`: given one example at a
    time, they silently become statistics of that example. Turn dropout off, and use real data.

    It cannot see a wrong scale that both losses share. An example's loss must be the sum over its
    tokens or outputs, and the batched loss `(token_losses * mask).sum(-1).mean()`.

    Args:
        loss_fn: One example's loss, as for `grad_moments`.
        batched_loss_fn: `batched_loss_fn(params, batch, *args)`, the mean loss as Adam sees it.
        params: The parameters.
        batch: Two examples or more.
        *args: Further arguments of both losses.
        has_aux: Whether both return `(loss, aux)`.
        tolerance: The relative difference allowed. By default 0.001, or 0.05 with 16-bit arrays.

    Raises:
        ValueError: If they differ.

    Examples:
        >>> centred = lambda w, x: jnp.mean((w * (x - x.mean())) ** 2)
        >>> right = lambda w, x: (w * (x - jax.lax.pmean(x, vo.BATCH_AXIS))) ** 2
        >>> vo.check_loss(right, centred, 1.0, jnp.arange(4.0))
        >>> vo.check_loss(centred, centred, 1.0, jnp.arange(4.0))
        Traceback (most recent call last):
        ValueError: The one-example loss averages to 0, but the batched loss is 1.25. ...
    """
    check_numeric(batch)
    if batch_size(batch) < 2:
        raise ValueError("batch must hold two examples or more, to show how they interact.")
    if tolerance is None:
        is_half = any(jnp.result_type(x).itemsize == 2 for x in jax.tree.leaves((params, batch)))
        tolerance = 0.05 if is_half else 1e-3

    def both(params: Tree, batch: Tree, args: tuple[Any, ...]) -> Any:
        value, grad = jax.value_and_grad(batched_loss_fn, has_aux=has_aux)(params, batch, *args)
        moments = grad_moments(loss_fn, has_aux=has_aux)(params, batch, *args)
        return moments, value[0] if has_aux else value, grad

    call, arrays = over_arrays(both, *jax.tree.map(jnp.asarray, (params, batch)), args)
    with jax.default_matmul_precision("highest"):
        moments, expected, grad = jax.jit(call)(*arrays)
    remedy = (
        "The batched loss must be a plain mean over examples: sum each example's tokens, and do "
        "not divide by the batch's count of tokens. Every statistic over the batch must be "
        "written as lax.pmean(..., vogn_optax.BATCH_AXIS) in the one-example loss."
    )
    loss, expected = float(moments.loss), float(expected)
    if not math.isfinite(expected):
        raise ValueError(
            f"The batched loss is {expected}, so nothing can be compared with it. Check the batch "
            "for NaN and for labels out of range, and leave padded examples out of it."
        )
    if not abs(loss - expected) <= tolerance * max(abs(loss), abs(expected), 1e-3):
        if math.isclose(loss * batch_size(batch), expected, rel_tol=tolerance):
            remedy = "It seems to be a sum. Take the mean over examples."
        raise ValueError(
            f"The one-example loss averages to {loss:.6g}, but the batched loss is "
            f"{expected:.6g}. {remedy}"
        )
    leaves = zip(by_path(grad).items(), *map(jax.tree.leaves, moments[1:3]), strict=True)
    # Rounding scales with the examples' gradients, even in a leaf whose true gradient is 0.
    floor = 0.01 * jnp.sqrt(optax.tree.sum(moments.curvature))
    for (path, wanted), mean, square in leaves:
        gap, scale = jnp.linalg.norm((mean - widen(wanted)).ravel()), jnp.sqrt(square.sum())
        if not gap <= tolerance * (scale + floor):
            raise ValueError(
                f"The losses agree, but their gradients differ by {gap / scale:.2%} at the leaf "
                f"{describe(path)}. {remedy}"
            )
