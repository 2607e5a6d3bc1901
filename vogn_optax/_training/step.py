"""The one training step, and its ready-made form for a plain tree of parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh

from vogn_optax._curvature.api import Moments
from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._curvature.inputs import Loss, batch_size, check_averageable
from vogn_optax._distributions.protocol import Distribution
from vogn_optax._optimizer.accumulation import accumulates
from vogn_optax._optimizer.keywords import Measure, with_keywords
from vogn_optax._optimizer.pipelines import check_pipeline
from vogn_optax._optimizer.posterior import current_posterior
from vogn_optax._optimizer.tree import is_only_tracked, may_freeze, moved_paths
from vogn_optax._training.compiled import CompiledStep
from vogn_optax._training.estimator import Estimator, Options, estimator
from vogn_optax._util.checks import typed_key
from vogn_optax._util.devices import AxisName
from vogn_optax._util.trees import Path, Tree, by_path, unflatten_like, widen

# update(tx, moments, **extra_args) applies the updates that `tx` makes of `moments.grad`.
Update = Callable[..., Any]


def take_step(
    estimator: Estimator,
    tx: optax.GradientTransformation,
    update: Update,
    key: jax.Array,
    params: Tree,
    opt_state: Tree,
    batch: Tree,
    *args: Any,
    weights: Any = None,
) -> tuple[Any, Moments]:
    """Estimates the moments under the posterior, and returns them after what `update` returns."""
    tx, paths = with_keywords(tx), moved_paths(opt_state)
    q = current_posterior(opt_state, params, with_tracked=bool(estimator.options.num_samples))
    estimate = estimator.gradient if is_only_tracked(opt_state) else estimator.moments
    m = estimate(key, q, batch, *args, weights=weights)

    def on_demand(fn: Callable[..., Tree], posterior: Callable[[], Distribution]) -> Any:
        return lambda: fn(own_key(0), posterior(), batch, *args, weights=weights)

    def own_key(use: int) -> jax.Array:
        return jax.random.fold_in(typed_key(key), 2**31 + use)

    def informed(grad: Tree, state: Tree, params: Tree, **extra_args: Any) -> tuple[Tree, Tree]:
        if paths:
            check_pipeline(tx, state, params, paths, may_freeze(opt_state))
        measure = Measure(
            on_demand(estimator.curvature, lambda: current_posterior(opt_state, q.mean)),
            on_demand(estimator.loss_scale, lambda: q),
        )
        updates, state = tx.update(
            grad, state, params, measure=measure, unclipped=grad, **extra_args
        )
        return _dithered(own_key(1), updates, params, paths), state

    extra_args = {"curvature": m.curvature, "value": m.loss}
    if accumulates(opt_state):
        count = batch_size(batch) if weights is None else jnp.sum(weights, dtype=m.loss.dtype)
        extra_args["num_examples"] = count
    return update(optax.GradientTransformationExtraArgs(tx.init, informed), m, **extra_args), m


def optax_update(params: Tree, opt_state: Tree) -> Update:
    """The update that returns the new parameters and the new state."""

    def update(tx: Any, m: Moments, **extra_args: Any) -> tuple[Tree, Tree]:
        updates, new_state = tx.update(m.grad, opt_state, params, **extra_args)
        return optax.apply_updates(params, updates), new_state

    return update


def _dithered(key: jax.Array, updates: Tree, params: Tree, paths: list[Path]) -> Tree:
    """The updates plus noise with which 16-bit weights, once rounded, move by them on average."""
    steps, means = by_path(updates), by_path(params)
    for index, path in enumerate(paths):
        limits, step = jnp.finfo(jnp.result_type(means[path])), steps[path]
        if limits.bits < 32:
            _, exponent = jnp.frexp(jnp.maximum(jnp.abs(widen(means[path]) + step), limits.tiny))
            noise = jax.random.uniform(jax.random.fold_in(key, index), step.shape, jnp.float32)
            spacing = jnp.ldexp(jnp.float32(limits.eps), exponent - 1)
            steps[path] = step + jnp.where(step == 0, 0, (noise - 0.5) * spacing)
    return unflatten_like(updates, steps.values())


def make_train_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    has_rng: bool = False,
    num_samples: int | None = None,
    microbatch_size: int | None = None,
    clip_norm: float | None = None,
    loss_scale: float | None = None,
    gauss_newton: bool = False,
    mesh: Mesh | AbstractMesh | None = None,
    sample_axis: AxisName = None,
    donate: bool = False,
) -> Callable[..., tuple[Tree, Tree, Any]]:
    """One jitted step: sample weights, estimate the moments, and update.

    For an optimizer inside `track_posterior` it takes the ordinary gradient instead.

    Args:
        loss_fn: `loss_fn(params, example, *args)`, one example's negative log-likelihood, summed
            over its tokens, pixels or outputs.
        tx: A transformation with `vogn`, `auto_vogn` or `track_posterior` in it. Its update is also
            given the loss as `value=`, which `optax.contrib.reduce_on_plateau` reads.
        has_aux: As for `grad_moments`.
        has_rng: As for `grad_moments`.
        num_samples: The draws on each device. By default 1, and 0 for `track_posterior`.
        microbatch_size: As for `grad_moments`, counted on one device.
        clip_norm: As for `grad_moments`.
        loss_scale: As for `grad_moments`.
        gauss_newton: As for `grad_moments`.
        mesh: Spreads the step over these devices, each of which draws its own weights.
        sample_axis: The axes of `mesh` that only add draws. Its other axes split the batch.
        donate: Writes the results over the weights and the state, whose old arrays are lost.

    Returns:
        `step(key, params, opt_state, batch, *args, weights=None)`, which gives
        `(params, opt_state, loss)`, or `(params, opt_state, (loss, aux))` with `has_aux`.
        Pass a new key at each step.

    Examples:
        >>> tx = vo.vogn(0.01, data_size=100)
        >>> step = vo.make_train_step(lambda w, x: (w - x) ** 2 / 2, tx)
        >>> params = jnp.array(0.0)
        >>> params, opt_state, loss = step(jax.random.key(0), params, tx.init(params), jnp.ones(8))
        >>> bool(params > 0)
        True
    """
    checked, loss = Options.among(locals()), Loss(loss_fn, has_aux, has_rng)

    def batch_loss(params: Tree, batch: Tree, key: jax.Array, *args: Any) -> Any:
        mapped = jax.vmap(lambda x, key: loss.checked(params, x, key, args), axis_name=BATCH_AXIS)
        results = mapped(*loss.keyed_examples(params, batch, key))
        check_averageable(results[1])
        return jax.tree.map(lambda x: widen(x).mean(0), results)

    estimate = estimator(loss, batch_loss, checked)

    def step(
        key: jax.Array, params: Tree, opt_state: Tree, batch: Tree, *args: Any, weights: Any = None
    ) -> tuple[Tree, Tree, Any]:
        update = optax_update(params, opt_state)
        (params, opt_state), m = take_step(
            estimate, tx, update, key, params, opt_state, batch, *args, weights=weights
        )
        return params, opt_state, (m.loss, m.aux) if has_aux else m.loss

    jitted = jax.jit(step, donate_argnums=(1, 2) if checked.donate else ())
    return CompiledStep(jitted, batch_position=3, mesh=checked.mesh)
