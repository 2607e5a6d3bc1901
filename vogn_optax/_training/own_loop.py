"""Measures the loss that a user's own loop hands to `update`, as `batch_loss=` and `batch=`."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax

from vogn_optax._curvature import estimate
from vogn_optax._curvature.batch_loss import check_unstacked, example_loss, without_shared_values
from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._curvature.mixing import check_separate_examples
from vogn_optax._jaxpr.walk import without_vma_check
from vogn_optax._optimizer.keywords import Measure
from vogn_optax._optimizer.posterior import current_posterior
from vogn_optax._optimizer.tree import counters
from vogn_optax._util.containers import as_arrays
from vogn_optax._util.devices import cast_to_varying, varying_axes
from vogn_optax._util.trees import Tree, describe, masked_paths, widen

P = ParamSpec("P")
Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def takes_batch_loss(build: Callable[P, Transformation]) -> Callable[P, Transformation]:
    """Lets the `update` of what `build` returns take `batch_loss=` and `batch=` for `measure=`."""

    @functools.wraps(build)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        tx = build(*args, **kwargs)

        def update(
            updates: Tree,
            state: Any,
            params: Tree = None,
            *,
            batch_loss: Callable[..., Any] | None = None,
            batch: Tree = None,
            **extra_args: Any,
        ) -> tuple[Tree, Any]:
            if batch_loss is not None and batch is not None and params is not None:
                extra_args["measure"] = _measure(
                    batch_loss, as_arrays(batch), updates, state, params
                )
            return tx.update(updates, state, params, **extra_args)

        return Transformation(tx.init, update)

    return wrapped


def _measure(
    batch_loss: Callable[..., Any], batch: Tree, grads: Tree, state: Any, params: Tree
) -> Measure:
    if masked := masked_paths(params):
        raise ValueError(
            f"optax has masked the leaf {describe(masked[0])} out of the parameters, so the loss "
            "cannot be run on them. Wrap the whole optimizer in track_posterior, and mark the "
            "leaves that need no posterior in deterministic=."
        )

    def scalar_loss(params: Tree, batch: Tree) -> jax.Array:
        with _batch_norm_over_examples():
            result = batch_loss(params, batch)
        return result[0] if isinstance(result, tuple | list) else result

    def measured(method: Callable[..., Callable[..., Tree]]) -> Tree:
        axes = jax.sharding.get_abstract_mesh().manual_axes
        # With the check, JAX rejects a collective over the examples, as BatchNorm needs.
        with without_vma_check():
            loss, examples = without_shared_values(scalar_loss, params, batch)
            examples, at_params = (
                jax.tree.map(jnp.asarray, examples),
                functools.partial(loss, params),
            )
            one = example_loss(loss, params, examples, devices=axes)
            check_separate_examples(at_params, examples, is_strict=False, device_axes=axes)
            check_unstacked(at_params, examples)
            key = jax.random.fold_in(jax.random.key(0), counters(state)[0])
            given = key, current_posterior(state, params), examples
            devices = estimate.Devices(axes, _holds_one_model((params, grads), axes))
            found = method(one.fn)(*given, weights=one.weights, devices=devices)
        return cast_to_varying(found, varying_axes(params, state))

    return Measure(lambda: measured(estimate.curvature), lambda: measured(estimate.loss_scale))


def _holds_one_model(tree: Tree, axes: tuple[Any, ...]) -> tuple[jax.Array, ...]:
    """For each device axis, whether weights and gradients agree along it: data parallelism."""
    if not axes:
        return ()
    sizes = jnp.stack([jnp.sum(abs(widen(x)), dtype=jnp.float32) for x in jax.tree.leaves(tree)])
    # Replicas may drift apart by rounding, where a sum over devices has no fixed order.
    return tuple(jnp.allclose(lax.pmax(sizes, x), lax.pmin(sizes, x), 1e-5, 0) for x in axes)


def _batch_norm_over_examples() -> contextlib.AbstractContextManager[None]:
    # Flax takes seconds to import, and no loss can use it before it has been imported.
    if "flax.linen" not in sys.modules:
        return contextlib.nullcontext()
    from vogn_optax._models.flax_modes import batch_norm_over

    return batch_norm_over((BATCH_AXIS,))
