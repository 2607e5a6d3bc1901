"""VOGN for unmodified `flax.linen` models, BatchNorm and dropout included.

Examples:
    >>> import flax.linen as nn
    >>> model = nn.Sequential([nn.Dense(8), nn.BatchNorm(use_running_average=False), nn.Dense(1)])
    >>> batch = jnp.eye(4, 3), jnp.ones((4, 1))
    >>> variables = model.init(jax.random.key(0), batch[0])
    >>> tx = vo.vogn(1e-3, data_size=4, deterministic=vo.linen.batch_norm_mask(variables))
    >>> state = vo.linen.TrainState.create(
    ...     apply_fn=model.apply, params=variables.pop("params"), variables=variables, tx=tx
    ... )
    >>> loss_fn = lambda model, batch: jnp.mean((model(batch[0]) - batch[1]) ** 2) / 2
    >>> vo.linen.check_loss(loss_fn, state, batch)
    >>> state, loss = vo.linen.make_train_step(loss_fn)(jax.random.key(1), state, batch)
    >>> int(state.step)
    1
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import optax
from flax import struct
from flax.training import train_state
from jax.sharding import AbstractMesh, Mesh

from vogn_optax._inference.posterior import posterior
from vogn_optax._moments.examples import BATCH_AXIS
from vogn_optax._training.model_state import (
    MASKED_BATCH_NORM,
    Run,
    as_batch,
    batch_norm_axes,
    check_run,
    stateful_estimator,
)
from vogn_optax._util.devices import AxisName, axis_tuple
from vogn_optax._util.trees import Tree, by_path, unflatten_like

__all__ = ["TrainState", "batch_norm_mask", "check_loss", "make_train_step", "per_example"]


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, which here passes the curvature on to the optimizer.

    Attributes:
        variables: The model's collections other than "params", such as "batch_stats".

    Examples:
        >>> state = vo.linen.TrainState.create(
        ...     apply_fn=None, params={"w": jnp.zeros(2)}, tx=vo.vogn(1e-3, data_size=10)
        ... )
        >>> ones = {"w": jnp.ones(2)}
        >>> int(state.apply_gradients(grads=ones, curvature=ones).step)
        1
    """

    variables: Any = struct.field(default_factory=dict)

    def apply_gradients(self, *, grads: Tree, curvature: Tree = None, **kwargs: Any) -> Self:
        """The state after one update. `kwargs` replace other fields, as in Flax."""
        updates, opt_state = optax.with_extra_args_support(self.tx).update(
            grads, self.opt_state, self.params, curvature=curvature
        )
        params = optax.apply_updates(self.params, updates)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)


def make_train_step(
    loss_fn: Callable[..., Any],
    *,
    num_samples: int = 1,
    has_aux: bool = False,
    microbatch_size: int | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    sample_axis: AxisName = None,
    sync_batch_norm: bool = False,
) -> Callable[..., tuple[TrainState, Any]]:
    """One jitted step for a `TrainState`. Running statistics move once, whatever `num_samples` is.

    Args:
        loss_fn: `loss_fn(model, batch)`, the ordinary mean loss of a batch. `model(...)` calls
            `apply_fn` with sampled weights, the state's variables and fresh random streams.
        num_samples: As for `vogn_optax.make_train_step`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. `aux` is averaged like the loss.
        microbatch_size: As for `vogn_optax.make_train_step`.
        mesh: As for `vogn_optax.make_train_step`.
        sample_axis: As for `vogn_optax.make_train_step`.
        sync_batch_norm: Whether BatchNorm averages over all devices' examples, or each device's.

    Returns:
        `step(key, state, batch, *, weights=None)`, which gives `(state, loss)`, or
        `(state, (loss, aux))` with `has_aux`. The module's example shows it in use.
    """
    estimate = stateful_estimator(
        num_samples=num_samples,
        has_aux=has_aux,
        microbatch_size=microbatch_size,
        mesh=mesh,
        sample_axis=sample_axis,
        sync_batch_norm=sync_batch_norm,
    )

    @jax.jit
    def step(key: Any, state: TrainState, batch: Tree, *, weights: Any = None) -> Any:
        run, q = _runner(loss_fn, state), posterior(state.opt_state, state.params)
        m, result, variables = estimate(run, key, q, batch, state.variables, None, weights)
        state = state.apply_gradients(grads=m.grad, curvature=m.curvature, variables=variables)
        return state, result

    return step


def per_example(
    batched_loss_fn: Callable[..., Any], *, sync_axis: AxisName = None
) -> Callable[..., Any]:
    """A batched loss as a one-example loss, for `grad_moments` in a loop of your own.

    The example becomes a batch of one, and every `nn.BatchNorm` averages over `BATCH_AXIS`.

    Args:
        batched_loss_fn: `batched_loss_fn(params, batch, *args, **kwargs)`.
        sync_axis: The `shard_map` or `pmap` axes that BatchNorm also averages over.

    Returns:
        The same function of `(params, example, *args, **kwargs)`.

    Examples:
        >>> import flax.linen as nn
        >>> norm, x = nn.BatchNorm(use_running_average=False), jnp.array([[0.0], [2.0]])
        >>> variables = norm.init(jax.random.key(0), x)
        >>> def batched(params, x):
        ...     y, _ = norm.apply({**variables, "params": params}, x, mutable=["batch_stats"])
        ...     return jnp.mean(y**2)
        >>> moments_fn = vo.grad_moments(vo.linen.per_example(batched))
        >>> round(float(moments_fn(variables["params"], x).loss))
        1
    """

    def loss_fn(params: Tree, example: Tree, *args: Any, **kwargs: Any) -> Any:
        with _batch_norm_over((BATCH_AXIS, *axis_tuple(sync_axis))):
            return batched_loss_fn(params, as_batch(example), *args, **kwargs)

    return loss_fn


def batch_norm_mask(variables: Mapping[str, Tree]) -> Tree:
    """The `deterministic` mask that leaves BatchNorm's scale and bias without prior or noise.

    Args:
        variables: All that `model.init` returns.

    Returns:
        A tree like `variables["params"]`.

    Examples:
        >>> import flax.linen as nn
        >>> variables = nn.BatchNorm(False).init(jax.random.key(0), jnp.ones((2, 3)))
        >>> vo.linen.batch_norm_mask(variables)
        {'bias': True, 'scale': True}
    """
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError('variables must be all that model.init returns, with its key "params".')
    params, statistics = variables["params"], by_path(variables.get("batch_stats", {}))
    flags = [
        {(*path[:-1], "mean"), (*path[:-1], "var")} <= set(statistics) for path in by_path(params)
    ]
    return unflatten_like(params, flags)


def check_loss(
    loss_fn: Callable[..., Any], state: TrainState, batch: Tree, *, has_aux: bool = False
) -> None:
    """Raises unless running the model one example at a time gives the batched loss and gradient.

    It catches hand-written batch statistics, and a loss that is not a mean over examples.

    Args:
        loss_fn: As for `make_train_step`, with dropout turned off.
        state: The training state.
        batch: Two real examples or more.
        has_aux: As for `make_train_step`.

    Raises:
        ValueError: If they differ. The module's example shows a check that passes.
    """
    check_run(_runner(loss_fn, state), state.params, batch, state.variables, None, has_aux)


def _runner(loss_fn: Callable[..., Any], state: TrainState) -> Run:
    if not isinstance(state, TrainState):
        raise TypeError(f"state must be a vogn_optax.linen.TrainState, got {type(state).__name__}.")
    if "params" in state.variables or "params" in state.params:
        raise ValueError(
            'Create the state with params=variables["params"], and with variables= holding only '
            "the other collections."
        )
    apply_fn = state.apply_fn

    def run(params: Tree, batch: Tree, state: Tree, fixed: Tree, key: Any, axes: Any) -> Any:
        variables, calls = dict(state), itertools.count()

        def model(*args: Any, **kwargs: Any) -> Any:
            # Flax falls back to the "params" stream for any that it is not given.
            rngs = {"params": jax.random.fold_in(key, next(calls))}
            output, changed = apply_fn(
                {"params": params, **variables}, *args, rngs=rngs, mutable=list(state), **kwargs
            )
            variables.update(changed)
            return output

        with _batch_norm_over(axes) if axes else contextlib.nullcontext():
            result = loss_fn(model, batch)
        new = by_path(variables)
        return result, unflatten_like(state, [new[path] for path in by_path(state)])

    return run


def _batch_norm_over(axes: tuple[Any, ...]) -> contextlib.AbstractContextManager[None]:
    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if not isinstance(module, nn.BatchNorm) or context.method_name != "__call__":
            return call(*args, **kwargs)
        if kwargs.get("mask") is not None:
            raise ValueError(MASKED_BATCH_NORM)
        # Modules are frozen, and a bound one cannot be cloned without losing its variables.
        original = module.axis_name
        object.__setattr__(module, "axis_name", batch_norm_axes(module, axes))
        try:
            return call(*args, **kwargs)
        finally:
            object.__setattr__(module, "axis_name", original)

    return nn.intercept_methods(intercept)
