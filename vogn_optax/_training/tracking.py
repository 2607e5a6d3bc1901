"""`track_posterior`."""

import chex
import optax

from vogn_optax._optimizer.arguments import Mask
from vogn_optax._optimizer.keywords import with_keywords
from vogn_optax._optimizer.tracking import Tracker
from vogn_optax._training.own_loop import takes_batch_loss
from vogn_optax._util.trees import Tree


@takes_batch_loss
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

    The weights move as they would without it. Every few steps it estimates the curvature on one
    batch, and `posterior` reads the result. By default a network's posterior is cold enough for
    its draws to predict as well as the weights themselves.

    Any `make_train_step` takes it. In a loop of your own, give `update` the loss and the batch
    whose gradient it gets: `update(grads, opt_state, params, batch_loss=fn, batch=batch)`, where
    `fn(params, batch)` is the mean loss, or a pair that starts with it. It may close over anything
    but the examples. Or give it `curvature=` at every step, as for `vogn`. Other keywords go on to
    the optimizer.

    Args:
        optimizer: The optimizer. Its own state is `opt_state.inner_state`.
        data_size: The number of training examples.
        period: The steps from one estimate to the next. Early in a run they are fewer.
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
        optimizer=with_keywords(optimizer),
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
    return optax.GradientTransformationExtraArgs(tracker.init, tracker.update)
