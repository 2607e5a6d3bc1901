"""VOGN as an optax transformation."""

from typing import Any

import chex
import jax
import optax

from vogn_optax._optimizer import arguments, defaults
from vogn_optax._optimizer.algorithm import Algorithm, vogn_step
from vogn_optax._optimizer.arguments import Mask
from vogn_optax._optimizer.leaves import Run
from vogn_optax._optimizer.observation import Observation
from vogn_optax._util.checks import check_number
from vogn_optax._util.trees import Tree


# A new argument's default must not be a number: `inject_hyperparams` would add it to its state,
# and the states that users have stored would no longer fit.
def vogn(
    learning_rate: optax.ScalarOrSchedule,
    data_size: chex.Numeric,
    *,
    momentum: chex.Numeric = defaults.MOMENTUM,
    curvature_rate: chex.Numeric = defaults.CURVATURE_RATE,
    prior_precision: Tree = defaults.PRIOR_PRECISION,
    damping: chex.Numeric = defaults.DAMPING,
    tempering: optax.ScalarOrSchedule = 1.0,
    augmentation_factor: chex.Numeric = 1.0,
    initial_curvature: Tree = defaults.INITIAL_CURVATURE,
    deterministic: Mask = None,
    rank: int | None = None,
    prior_mean: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Variational Online Gauss-Newton: fits a Gaussian over the weights.

    The parameters are the mean μ. With N = ρ·`data_size` and δ̃ = τδ/N, one step is

        m ← β₁ m + ĝ + δ̃ μ
        s ← (1 − τ β₂) s + β₂ ĥ
        μ ← μ − α m / (s + δ̃ + γ)

    and the variance is 1 / (N (s + δ̃ + γ)). Call `update(ĝ, state, params, curvature=ĥ)` with
    the moments from `monte_carlo`. If ĝ or ĥ is not finite, the step is skipped and counted.
    With a `rank`, s and the division are taken in a basis that follows each layer's curvature.

    Args:
        learning_rate: α, a number or a schedule.
        data_size: The number of training examples.
        momentum: β₁, heavy-ball: no factor (1 − β₁) and no bias correction.
        curvature_rate: β₂, the weight of the new ĥ. Adam's `b2` is one minus this.
        prior_precision: δ. The prior is N(0, 1/δ) for each weight. A tree, or a prefix of one,
            gives each leaf its own number.
        damping: γ, which limits both the step and σ.
        tempering: τ, the weight of the KL term, a number or a schedule.
        augmentation_factor: ρ. Above 1 without data augmentation, it gives a cold posterior.
        initial_curvature: s₀, a number or a tree like the parameters, such as a first ĥ.
        deterministic: A tree of booleans, a prefix of one, or a function from the parameters to
            one. Leaves marked True get no prior and no noise, but are still preconditioned.
        rank: How many directions on each axis of each leaf get a variance of their own, which
            makes the posterior correlated. 16 suits most networks. 0, which None stands for, gives
            the paper's diagonal posterior.
        prior_mean: Weights on which the prior is centred in place of 0, such as pretrained ones.
            None in place of a leaf or a subtree keeps 0 there, as a new head needs.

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
    check_number("learning_rate", arguments.at_step(learning_rate, 0))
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
            rank=rank,
            prior_mean=prior_mean,
        ),
        optax.scale_by_learning_rate(learning_rate),
    )


def scale_by_vogn(
    data_size: chex.Numeric,
    *,
    momentum: chex.Numeric = defaults.MOMENTUM,
    curvature_rate: chex.Numeric = defaults.CURVATURE_RATE,
    prior_precision: Tree = defaults.PRIOR_PRECISION,
    damping: chex.Numeric = defaults.DAMPING,
    tempering: optax.ScalarOrSchedule = 1.0,
    augmentation_factor: chex.Numeric = 1.0,
    initial_curvature: Tree = defaults.INITIAL_CURVATURE,
    deterministic: Mask = None,
    rank: int | None = None,
    prior_mean: Tree = None,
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
    algorithm = Algorithm(
        data_size=data_size,
        momentum=momentum,
        curvature_rate=curvature_rate,
        prior_precision=prior_precision,
        damping=damping,
        tempering=tempering,
        augmentation_factor=augmentation_factor,
        initial_curvature=initial_curvature,
        deterministic=deterministic,
        rank=rank,
        prior_mean=prior_mean,
    )

    def step(
        run: Run, seen: list[Observation], is_usable: jax.Array, kept: chex.Numeric, measure: Any
    ) -> tuple[list[jax.Array], Run]:
        return vogn_step(run, seen, is_usable, momentum, kept * curvature_rate)

    return algorithm.transformation(step)
