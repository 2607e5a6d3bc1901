"""VOGN for unmodified `flax.nnx` models, BatchNorm and dropout included.

Examples:
    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(3, 1, rngs=rngs), nnx.BatchNorm(1, rngs=rngs))
    >>> tx = vo.vogn(1e-3, data_size=4, deterministic=vo.nnx.batch_norm_mask(model))
    >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    >>> batch = jnp.eye(4, 3), jnp.ones((4, 1))
    >>> loss_fn = lambda model, batch: jnp.mean((model(batch[0]) - batch[1]) ** 2) / 2
    >>> vo.nnx.check_loss(loss_fn, model, batch)
    >>> loss = vo.nnx.make_train_step(loss_fn)(jax.random.key(1), model, optimizer, batch)
    >>> int(optimizer.step[...])
    1
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

from vogn_optax._inference.posterior import posterior
from vogn_optax._training.model_state import (
    MASKED_BATCH_NORM,
    Run,
    batch_norm_axes,
    check_run,
    stateful_estimator,
)
from vogn_optax._util.devices import AxisName
from vogn_optax._util.trees import Tree, by_path, is_below, unflatten_like

__all__ = ["batch_norm_mask", "check_loss", "make_train_step"]


def make_train_step(
    loss_fn: Callable[..., Any],
    *,
    num_samples: int = 1,
    has_aux: bool = False,
    microbatch_size: int | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    sample_axis: AxisName = None,
    sync_batch_norm: bool = False,
) -> Callable[..., Any]:
    """One jitted step that updates a model and its `nnx.Optimizer` in place.

    Running statistics move once, whatever `num_samples` is. Dropout draws from the step's key,
    differently for each example, and the model's own random streams stay as they are.

    Args:
        loss_fn: `loss_fn(model, batch)`, the ordinary mean loss of a batch.
        num_samples: As for `vogn_optax.make_train_step`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. `aux` is averaged like the loss.
        microbatch_size: As for `vogn_optax.make_train_step`.
        mesh: As for `vogn_optax.make_train_step`.
        sample_axis: As for `vogn_optax.make_train_step`.
        sync_batch_norm: Whether BatchNorm averages over all devices' examples, or each device's.

    Returns:
        `step(key, model, optimizer, batch, *, weights=None)`, which gives the loss, or
        `(loss, aux)` with `has_aux`. The module's example shows it in use.
    """
    estimate = stateful_estimator(
        num_samples=num_samples,
        has_aux=has_aux,
        microbatch_size=microbatch_size,
        mesh=mesh,
        sample_axis=sample_axis,
        sync_batch_norm=sync_batch_norm,
    )

    @nnx.jit
    def step(
        key: Any, model: nnx.Module, optimizer: nnx.Optimizer, batch: Tree, *, weights: Any = None
    ) -> Any:
        run, params, state, fixed = _runner(loss_fn, model, optimizer.wrt)
        q = posterior(optimizer.opt_state, params)
        m, result, state = estimate(run, key, q, batch, state, fixed, weights)
        optimizer.update(model, m.grad, curvature=m.curvature)
        nnx.update(model, state)
        return result

    return step


def batch_norm_mask(model: nnx.Module, *, wrt: nnx.filterlib.Filter = nnx.Param) -> Tree:
    """The `deterministic` mask that leaves BatchNorm's scale and bias without prior or noise.

    Args:
        model: The model.
        wrt: The filter that `nnx.Optimizer` is given.

    Returns:
        A tree like `nnx.state(model, wrt)`.

    Examples:
        >>> from flax import nnx
        >>> jax.tree.leaves(vo.nnx.batch_norm_mask(nnx.BatchNorm(3, rngs=nnx.Rngs(0))))
        [True, True]
    """
    norms = [tuple(map(str, path)) for path, _ in _batch_norms(model)]
    params = nnx.as_pure(nnx.state(model, wrt))
    return unflatten_like(params, [is_below(path, norms) for path in by_path(params)])


def check_loss(
    loss_fn: Callable[..., Any], model: nnx.Module, batch: Tree, *, has_aux: bool = False
) -> None:
    """Raises unless running the model one example at a time gives the batched loss and gradient.

    It catches hand-written batch statistics, and a loss that is not a mean over examples.

    Args:
        loss_fn: As for `make_train_step`.
        model: The model, with dropout turned off. It is not changed.
        batch: Two real examples or more.
        has_aux: As for `make_train_step`.

    Raises:
        ValueError: If they differ. The module's example shows a check that passes.
    """
    run, params, state, fixed = _runner(loss_fn, model, nnx.Param)
    check_run(run, params, batch, state, fixed, has_aux)


def _runner(
    loss_fn: Callable[..., Any], model: nnx.Module, wrt: nnx.filterlib.Filter
) -> tuple[Run, Tree, Tree, Tree]:
    """How to run the model; its trained weights, its changing state, and the rest."""
    graph, *parts = nnx.split(model, wrt, nnx.RngKey, (nnx.Param, nnx.RngState), ...)
    params, keys, frozen, state = parts

    def run(params: Tree, batch: Tree, state: Tree, fixed: Tree, key: Any, axes: Any) -> Any:
        keys, frozen = fixed
        fresh = [
            jax.random.split(jax.random.fold_in(key, index), old.shape)
            for index, old in enumerate(jax.tree.leaves(keys))
        ]
        copy = nnx.merge(graph, params, unflatten_like(keys, fresh), frozen, state, copy=True)
        for _, norm in _batch_norms(copy) if axes else ():
            norm.axis_name = batch_norm_axes(norm, axes)
            norm.__class__ = _refusing_masks(norm.__class__)
        result = loss_fn(copy, batch)
        new = by_path(nnx.state(copy))
        return result, unflatten_like(state, [new[path] for path in by_path(state)])

    return run, params, state, (keys, frozen)


def _batch_norms(model: nnx.Module) -> list[tuple[Any, Any]]:
    return [pair for pair in nnx.iter_modules(model) if isinstance(pair[1], nnx.BatchNorm)]


@functools.cache
def _refusing_masks(base: Any) -> Any:
    class Guarded(base):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("mask") is not None:
                raise ValueError(MASKED_BATCH_NORM)
            return super().__call__(*args, **kwargs)

    return Guarded
