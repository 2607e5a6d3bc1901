"""Algorithm 1 of Osawa et al. (2019) as an optax transformation."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from vogn_optax._optimizer import defaults
from vogn_optax._optimizer.record import LeafState, VognState, leaf_states
from vogn_optax._util.checks import check_number
from vogn_optax._util.fusion import prevent_fusion
from vogn_optax._util.trees import (
    Tree,
    align,
    align_shapes,
    by_path,
    check_real,
    describe,
    is_traced,
    unflatten_like,
    wide_dtype,
    wide_zeros,
)

Mask = Tree | Callable[[Tree], Tree]


def vogn(
    learning_rate: optax.ScalarOrSchedule,
    data_size: chex.Numeric,
    *,
    momentum: chex.Numeric = defaults.MOMENTUM,
    curvature_rate: chex.Numeric = defaults.CURVATURE_RATE,
    prior_precision: chex.Numeric = defaults.PRIOR_PRECISION,
    damping: chex.Numeric = defaults.DAMPING,
    tempering: optax.ScalarOrSchedule = 1.0,
    augmentation_factor: chex.Numeric = 1.0,
    initial_curvature: Tree = defaults.INITIAL_CURVATURE,
    deterministic: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """Variational Online Gauss-Newton: fits a diagonal Gaussian over the weights.

    The parameters are the mean μ. With N = ρ·`data_size` and δ̃ = τδ/N, one step is

        m ← β₁ m + ĝ + δ̃ μ
        s ← (1 − τ β₂) s + β₂ ĥ
        μ ← μ − α m / (s + δ̃ + γ)

    and the variance is 1 / (N (s + δ̃ + γ)). Call `update(ĝ, state, params, curvature=ĥ)` with
    the moments from `monte_carlo`. If ĝ or ĥ is not finite, the step is skipped and counted.

    Args:
        learning_rate: α, a number or a schedule.
        data_size: The number of training examples.
        momentum: β₁, heavy-ball: no factor (1 − β₁) and no bias correction.
        curvature_rate: β₂, the weight of the new ĥ. Adam's `b2` is one minus this.
        prior_precision: δ. The prior is N(0, 1/δ) for each weight.
        damping: γ, which limits both the step and σ.
        tempering: τ, the weight of the KL term, a number or a schedule.
        augmentation_factor: ρ. Above 1 without data augmentation, it gives a cold posterior.
        initial_curvature: s₀, a number or a tree like the parameters, such as a first ĥ.
        deterministic: A tree of booleans, a prefix of one, or a function from the parameters to
            one. Leaves marked True get no prior and no noise, but are still preconditioned.

    Returns:
        A transformation whose `update` needs `params` and `curvature=`.

    Examples:
        >>> params = jnp.zeros(3)
        >>> tx = vo.vogn(0.1, data_size=100, curvature_rate=1.0, prior_precision=100, damping=0)
        >>> grad, curvature = jnp.ones(3), jnp.ones(3)
        >>> updates, opt_state = tx.update(grad, tx.init(params), params, curvature=curvature)
        >>> print(optax.apply_updates(params, updates))
        [-0.05 -0.05 -0.05]
    """
    check_number("learning_rate", _at_step(learning_rate, 0))
    return optax.chain(
        scale_by_vogn(
            data_size,
            momentum=momentum,
            curvature_rate=curvature_rate,
            prior_precision=prior_precision,
            damping=damping,
            tempering=tempering,
            augmentation_factor=augmentation_factor,
            initial_curvature=initial_curvature,
            deterministic=deterministic,
        ),
        optax.scale_by_learning_rate(learning_rate),
    )


def scale_by_vogn(
    data_size: chex.Numeric,
    *,
    momentum: chex.Numeric = defaults.MOMENTUM,
    curvature_rate: chex.Numeric = defaults.CURVATURE_RATE,
    prior_precision: chex.Numeric = defaults.PRIOR_PRECISION,
    damping: chex.Numeric = defaults.DAMPING,
    tempering: optax.ScalarOrSchedule = 1.0,
    augmentation_factor: chex.Numeric = 1.0,
    initial_curvature: Tree = defaults.INITIAL_CURVATURE,
    deterministic: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`vogn` without the learning rate: its updates are m / (s + δ̃ + γ).

    The arguments are those of `vogn`.

    Examples:
        >>> tx = optax.chain(
        ...     vo.scale_by_vogn(data_size=100),
        ...     optax.clip(1.0),
        ...     optax.scale_by_learning_rate(0.5),
        ... )
        >>> params = jnp.zeros(2)
        >>> updates, _ = tx.update(jnp.ones(2), tx.init(params), params, curvature=jnp.ones(2))
        >>> print(updates)
        [-0.5 -0.5]
    """
    check_number("data_size", data_size, positive=True)
    check_number("momentum", momentum, below=1)
    check_number("curvature_rate", curvature_rate)
    check_number("prior_precision", prior_precision, positive=True)
    check_number("damping", damping)
    check_number("augmentation_factor", augmentation_factor, positive=True)
    _check_tempering(tempering, curvature_rate)
    _check_initial_curvature(initial_curvature)

    def settings(count: jax.Array, task_size: jax.Array) -> dict[str, Any]:
        # Read anew at each step, because `inject_hyperparams` may change them.
        dtype = task_size.dtype
        return {
            "data_size": jnp.where(task_size > 0, task_size, jnp.array(data_size, dtype)),
            "augmentation_factor": jnp.array(augmentation_factor, dtype),
            "tempering": jnp.array(_at_step(tempering, count), dtype),
            "damping": jnp.array(damping, dtype),
            "prior_precision": jnp.array(prior_precision, dtype),
        }

    def init(params: Tree) -> VognState:
        check_real(params)
        dtype = wide_dtype(*jax.tree.leaves(params))
        count, task_size = jnp.zeros((), jnp.int32), jnp.zeros((), dtype)
        is_guess = jax.tree_util.all_leaves([initial_curvature]) and not jnp.ndim(initial_curvature)
        return VognState(
            count=count,
            skipped=jnp.zeros((), jnp.int32),
            momentum=jax.tree.map(wide_zeros, params),
            curvature=_first_curvature(initial_curvature, params),
            sampled=_sampled_flags(deterministic, params),
            task_size=task_size,
            task_mean=jnp.zeros((), dtype),
            task_precision=jnp.zeros((), dtype),
            guess=jnp.array(initial_curvature if is_guess else 0, dtype),
            guess_weight=jnp.array(is_guess, dtype),
            **settings(count, task_size),
        )

    def update(
        updates: Tree, state: Any, params: Tree = None, *, curvature: Tree = None, **unused: Any
    ) -> tuple[Tree, VognState]:
        grads, squares = _checked_moments(updates, state, params, curvature)
        state = state._replace(**settings(state.count, state.task_size))
        usable = prevent_fusion(_all_usable(grads, squares), state.count)
        steps = [
            _step_leaf(*leaf, usable, momentum, curvature_rate)
            for leaf in zip(
                leaf_states(state), jax.tree.leaves(params), grads, squares, strict=True
            )
        ]
        directions, momenta, curvatures = ([step[i] for step in steps] for i in range(3))
        count = optax.safe_increment(state.count)
        kept = 1 - state.tempering * jnp.asarray(curvature_rate, state.tempering.dtype)
        return unflatten_like(updates, directions), state._replace(
            count=count,
            skipped=jnp.where(usable, state.skipped, optax.safe_increment(state.skipped)),
            momentum=unflatten_like(state.momentum, momenta),
            curvature=unflatten_like(state.curvature, curvatures),
            guess_weight=state.guess_weight * jnp.where(usable, kept, 1),
            **settings(count, state.task_size),
        )

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _step_leaf(
    leaf: LeafState,
    mean: jax.Array,
    grad: jax.Array,
    square: jax.Array,
    usable: jax.Array,
    momentum: chex.Numeric,
    curvature_rate: chex.Numeric,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The direction, m and s after one step."""
    dtype = leaf.curvature.dtype
    beta1, beta2, mu, g, h = (
        jnp.asarray(value, dtype) for value in (momentum, curvature_rate, mean, grad, square)
    )
    m = beta1 * leaf.momentum + g + leaf.decay * (mu - leaf.prior_mean)
    s = (1 - leaf.tempering * beta2) * leaf.curvature + beta2 * h
    m = jnp.where(usable, m, leaf.momentum)
    s = jnp.where(usable, s, leaf.curvature)
    scale = s + (leaf.decay + leaf.damping)
    # The scale is 0 only for an undamped deterministic weight that has had no gradient.
    direction = jnp.where(usable & (scale != 0), m / scale, 0)
    return direction.astype(jnp.result_type(grad)), m, s


def _all_usable(grads: list[jax.Array], squares: list[jax.Array]) -> jax.Array:
    """Whether every ĝ is finite, and every ĥ finite and not negative."""
    return jnp.isfinite(sum(map(_probe, grads, squares), start=jnp.float32(0)))


@jax.jit
def _probe(grad: jax.Array, square: jax.Array) -> jax.Array:
    # Scaled so that no sum of finite values overflows. It is cheaper than a reduction of flags.
    dtype = wide_dtype(grad, square)
    scale = float(np.finfo(dtype).max) ** -0.5
    total = jnp.sum(jnp.asarray(grad, dtype) * scale + jnp.sqrt(jnp.asarray(square, dtype)))
    return (total * scale).astype(jnp.float32)


def _checked_moments(
    updates: Tree, state: VognState, params: Tree, curvature: Tree
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The leaves of ĝ and ĥ."""
    if params is None:
        raise ValueError(
            "VOGN's update needs params: call tx.update(grad, opt_state, params, curvature=...)."
        )
    if curvature is None:
        raise ValueError(
            "VOGN's update needs curvature=, the mean of the squared per-example gradients: call "
            "tx.update(m.grad, opt_state, params, curvature=m.curvature) with m from grad_moments "
            "or monte_carlo. optax.lookahead, optax.contrib.sam and Flax's own TrainState drop "
            "this keyword; vogn_optax.linen.TrainState passes it on."
        )
    align_shapes(params, state.curvature, "params", "Pass the parameters that init was given.")
    remedy = (
        "Pass the field of Moments from grad_moments or monte_carlo, which is shaped like params; "
        "not per-example gradients. VOGN cannot run inside optax.flatten."
    )
    return (
        align_shapes(updates, params, "updates", remedy),
        align_shapes(curvature, params, "curvature", remedy),
    )


def _first_curvature(initial_curvature: Tree, params: Tree) -> Tree:
    remedy = "Give one number, or a tree shaped like params."
    values = align_shapes(initial_curvature, params, "initial_curvature", remedy, prefix=True)
    leaves = [
        wide_zeros(param) + jnp.asarray(value, wide_dtype(param))
        for param, value in zip(jax.tree.leaves(params), values, strict=True)
    ]
    return unflatten_like(params, leaves)


def _sampled_flags(deterministic: Mask, params: Tree) -> jax.Array:
    if deterministic is None or not jax.tree.leaves(params):
        return jnp.ones((), bool)
    # An Equinox model filled with booleans is callable too, but it is the mask itself.
    is_function = any(callable(leaf) for leaf in jax.tree.leaves(deterministic)) or (
        callable(deterministic) and not jax.tree.leaves(deterministic)
    )
    mask = deterministic(params) if is_function else deterministic
    remedy = "Give one boolean for each leaf or subtree of params."
    flags = align(mask, params, "deterministic", remedy, prefix=True)
    for path, flag in zip(by_path(params), flags, strict=True):
        if getattr(flag, "dtype", type(flag)) not in (bool, jnp.bool_) or jnp.ndim(flag):
            raise TypeError(f"deterministic holds {flag!r} for the leaf {describe(path)}. {remedy}")
    return ~jnp.array(flags, bool)


def _at_step(value: Any, count: Any) -> Any:
    return value(count) if callable(value) else value


def _check_tempering(tempering: optax.ScalarOrSchedule, curvature_rate: Any) -> None:
    # A schedule is checked where it starts and where it settles.
    for count in (0, np.iinfo(np.int32).max // 2):
        tau = _at_step(tempering, count)
        check_number("tempering", tau, positive=not callable(tempering))
        if not (is_traced(tau) or is_traced(curvature_rate)):
            product = float(tau) * float(curvature_rate)
            if product > 1:
                raise ValueError(
                    f"tempering × curvature_rate must be at most 1, got {product:g}: the "
                    "curvature would turn negative. Lower one of them, or cap the schedule."
                )


def _check_initial_curvature(initial_curvature: Tree) -> None:
    if initial_curvature is None:
        raise TypeError("initial_curvature must be a number or a tree like params, got None.")
    for path, leaf in by_path(initial_curvature).items():
        if is_traced(leaf):
            continue
        name = f"initial_curvature (the leaf {describe(path)})" if path else "initial_curvature"
        with jax.ensure_compile_time_eval():
            extremes = (leaf.min(), leaf.max()) if np.ndim(leaf) and np.size(leaf) else (leaf,)
        for value in extremes if np.size(leaf) else ():
            check_number(name, value)
