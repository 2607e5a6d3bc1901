"""A ready-made training step, built from the public pieces."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import AbstractMesh, Mesh

from vogn_optax._inference.posterior import posterior
from vogn_optax._moments.api import grad_moments
from vogn_optax._training.monte_carlo import on_mesh
from vogn_optax._util.devices import AxisName
from vogn_optax._util.trees import Tree


def make_train_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    num_samples: int = 1,
    has_aux: bool = False,
    has_rng: bool = False,
    microbatch_size: int | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    sample_axis: AxisName = None,
) -> Callable[..., tuple[Tree, Tree, Any]]:
    """One jitted step: sample weights, estimate the moments, and update.

    Args:
        loss_fn: One example's loss, as for `grad_moments`.
        tx: A transformation with `vogn` or `scale_by_vogn` in it.
        num_samples: The draws on each device, as for `monte_carlo`.
        has_aux: As for `grad_moments`.
        has_rng: As for `grad_moments`.
        microbatch_size: As for `grad_moments`, counted on one device.
        mesh: Spreads the step over these devices, each of which draws its own weights.
        sample_axis: The axes of `mesh` along which devices see the same examples, and so only
            add samples. Its other axes split the batch.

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
    moments_fn = grad_moments(
        loss_fn, has_aux=has_aux, has_rng=has_rng, microbatch_size=microbatch_size
    )
    estimate = on_mesh(moments_fn, num_samples, mesh, sample_axis)

    @jax.jit
    def step(
        key: jax.Array, params: Tree, opt_state: Tree, batch: Tree, *args: Any, weights: Any = None
    ) -> tuple[Tree, Tree, Any]:
        m = estimate(key, posterior(opt_state, params), batch, *args, weights=weights)
        updates, opt_state = tx.update(m.grad, opt_state, params, curvature=m.curvature)
        params = optax.apply_updates(params, updates)
        return params, opt_state, (m.loss, m.aux) if has_aux else m.loss

    return step
