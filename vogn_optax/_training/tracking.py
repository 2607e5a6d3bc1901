"""`track_posterior`."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import chex
import jax
import optax

from vogn_optax._curvature import estimate as curvatures
from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._curvature.mixing import check_separate_examples
from vogn_optax._distributions.look import Look
from vogn_optax._optimizer.aids import aids
from vogn_optax._optimizer.arguments import Mask
from vogn_optax._optimizer.posterior import current_posterior
from vogn_optax._optimizer.tracked_state import TrackedState
from vogn_optax._optimizer.tracking import Tracker
from vogn_optax._training.adapter import as_batch
from vogn_optax._util.containers import as_arrays
from vogn_optax._util.devices import unchecked
from vogn_optax._util.trees import Tree, unboxed


def track_posterior(
    optimizer: optax.GradientTransformation,
    data_size: chex.Numeric,
    *,
    period: int = 32,
    rank: int = 16,
    prior_precision: Tree = None,
    prior_mean: Tree = None,
    augmentation_factor: chex.Numeric | None = None,
    damping: chex.Numeric = 0.0,
    tempering: chex.Numeric = 1.0,
    curvature_rate: chex.Numeric | None = None,
    deterministic: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a Gaussian posterior around the weights that any optax optimizer trains.

    The weights move as they would without it. Every few steps it looks at the curvature of one
    batch, and `posterior` reads the result. By default a network's posterior is cold enough for
    its draws to predict as well as the weights themselves.

    Any `make_train_step` takes it. In a loop of your own, give `update` the loss and the batch
    whose gradient it gets: `update(grads, opt_state, params, batch_loss=fn, batch=batch)`, where
    `fn(params, batch)` is the mean loss, or a pair that starts with it. Or give it `curvature=` at
    every step, as for `vogn`. Other keywords go on to the optimizer.

    Args:
        optimizer: The optimizer. Its own state is `opt_state.inner_state`.
        data_size: The number of training examples.
        period: The steps from one look to the next. Early in a run it looks more often.
        rank: As for `vogn`.
        prior_precision: As for `vogn`. A stated prior, from here or from `with_prior`, also pulls
            the weights: its gradient is added to the loss's, so leave out the weight decay.
        prior_mean: As for `vogn`.
        augmentation_factor: As for `vogn`. With a `prior_precision` it is 1 unless it is given.
        damping: As for `vogn`.
        tempering: As for `vogn`, but no schedule.
        curvature_rate: As for `vogn`. By default s follows the last seventh of the run so far.
        deterministic: As for `vogn`. Leaves marked True, such as frozen ones, cost no memory.

    Returns:
        A transformation whose `update` needs `params`.

    Examples:
        >>> x = 1 + jax.random.normal(jax.random.key(0), (100,))
        >>> loss_fn = lambda w, x: jnp.mean((w - x) ** 2) / 2
        >>> tx, w = vo.track_posterior(optax.sgd(0.5), data_size=100), jnp.zeros(())
        >>> @jax.jit
        ... def step(w, opt_state):
        ...     grad = jax.grad(loss_fn)(w, x)
        ...     updates, opt_state = tx.update(grad, opt_state, w, batch_loss=loss_fn, batch=x)
        ...     return optax.apply_updates(w, updates), opt_state
        >>> opt_state = tx.init(w)
        >>> for _ in range(50):
        ...     w, opt_state = step(w, opt_state)
        >>> q = vo.posterior(opt_state, w)
        >>> print(f"{q.mean:.0f} ± {q.stddev:.1f}")
        1 ± 0.1
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax transformation, such as optax.adam(1e-3), got "
            f"{type(optimizer).__name__}."
        )
    tracker = Tracker(
        optimizer=optax.with_extra_args_support(optimizer),
        data_size=data_size,
        period=period,
        rank=rank,
        prior_precision=prior_precision,
        prior_mean=prior_mean,
        augmentation_factor=augmentation_factor,
        damping=damping,
        tempering=tempering,
        curvature_rate=curvature_rate,
        deterministic=deterministic,
    )

    def update(
        updates: Tree,
        state: Any,
        params: Tree = None,
        *,
        batch_loss: Callable[..., Any] | None = None,
        batch: Tree = None,
        curvature: Tree = None,
        **extra_args: Any,
    ) -> tuple[Tree, TrackedState]:
        if aids().is_bypassed:
            return updates, state
        look = aids().look
        if batch_loss is not None and batch is not None:
            look = _look_at(batch_loss, as_arrays(batch), state, params)
        if params is None or (look is None and curvature is None):
            raise ValueError(
                "track_posterior needs the parameters, the loss and the batch: call tx.update("
                "grads, opt_state, params, batch_loss=loss_fn, batch=batch), or use a "
                "make_train_step. Flax's own TrainState drops these keywords; "
                "vogn_optax.linen.TrainState passes them on."
            )
        return tracker.update(updates, state, params, curvature, look, extra_args)

    return optax.GradientTransformationExtraArgs(tracker.init, update)


def _look_at(
    batch_loss: Callable[..., Any], batch: Tree, state: TrackedState, params: Tree
) -> Callable[[], Look]:
    """A look at the loss of a user's own loop, on every device that the loop is mapped over."""

    def loss_fn(params: Tree, batch: Tree) -> jax.Array:
        with _shared_batch_norm():
            result = batch_loss(params, batch)
        return result[0] if isinstance(result, tuple | list) else result

    def look() -> Look:
        axes = jax.sharding.get_abstract_mesh().manual_axes

        def check(params: Tree, batch: Tree) -> None:
            at_params = functools.partial(loss_fn, params)
            check_separate_examples(at_params, batch, is_strict=False, device_axes=axes)

        # With check_vma, JAX rejects a collective over BATCH_AXIS.
        (functools.partial(unchecked, check) if axes else check)(params, batch)
        key = jax.random.fold_in(jax.random.key(0), unboxed(state.steps))
        looked = curvatures.look(lambda params, example: loss_fn(params, as_batch(example)))
        return looked(key, current_posterior(state, params), batch, axis_name=axes)

    return look


def _shared_batch_norm() -> contextlib.AbstractContextManager[None]:
    # Flax takes seconds to import, and no loss can use it before it has been imported.
    if "flax.linen" not in sys.modules:
        return contextlib.nullcontext()
    from vogn_optax._models.flax_modes import batch_norm_over

    return batch_norm_over((BATCH_AXIS,))
