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
    >>> vo.linen.predict(jax.random.key(2), state, batch[0], num_samples=5).shape
    (5, 4, 1)
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from jax.sharding import AbstractMesh, Mesh
from jax.tree_util import Partial
from jax.typing import ArrayLike

from vogn_optax._curvature.api import Moments
from vogn_optax._curvature.batch_loss import as_batch
from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._distributions.operations import sample
from vogn_optax._fit.api import fit_network
from vogn_optax._fit.options import FitOptions
from vogn_optax._models.flax_modes import batch_norm_over, beside_statistics, evaluation_mode
from vogn_optax._models.linen_model import LinenModel
from vogn_optax._models.model_state import in_dtypes_of
from vogn_optax._models.modules import mode_keywords
from vogn_optax._models.network import Network
from vogn_optax._optimizer.keywords import with_keywords
from vogn_optax._optimizer.posterior import current_posterior, posterior
from vogn_optax._prediction.fitted import Fitted, read_fitted
from vogn_optax._prediction.predict import predict_once
from vogn_optax._training.adapter import (
    Axes,
    Parts,
    check_model,
    holds_key,
    loss_and_aux,
    model_estimator,
    over_examples,
)
from vogn_optax._training.compiled import CompiledStep, jit_around_constants
from vogn_optax._training.estimator import Options
from vogn_optax._training.step import take_step
from vogn_optax._util.devices import AxisName, axis_tuple
from vogn_optax._util.trees import Tree, by_path, unboxed

__all__ = [
    "TrainState",
    "apply_fn",
    "batch_norm_mask",
    "check_loss",
    "fit",
    "load",
    "make_train_step",
    "per_example",
    "predict",
]


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, which here passes the curvature on to the optimizer.

    Attributes:
        variables: The model's collections other than "params", such as "batch_stats" or frozen
            weights. A step copies only those that it changes.

    Examples:
        >>> state = vo.linen.TrainState.create(
        ...     apply_fn=None, params={"w": jnp.zeros(2)}, tx=vo.vogn(1e-3, data_size=10)
        ... )
        >>> ones = {"w": jnp.ones(2)}
        >>> int(state.apply_gradients(grads=ones, curvature=ones).step)
        1
    """

    variables: Any = struct.field(default_factory=dict)

    def apply_gradients(
        self,
        *,
        grads: Tree,
        curvature: Tree = None,
        value: Any = None,
        num_examples: Any = None,
        batch_loss: Callable[..., Any] | None = None,
        batch: Tree = None,
        **kwargs: Any,
    ) -> Self:
        """The state after one update.

        `value` is the loss, for transformations that read it. `num_examples` is for
        `vogn_optax.accumulate`, and `batch_loss` and `batch` are for `vogn_optax.track_posterior`.
        `kwargs` replace other fields, as in Flax. New `variables` take the dtypes of the old ones,
        so an averaged counter stays whole.
        """
        optional = {"value": value, "num_examples": num_examples}
        optional |= {"batch_loss": batch_loss, "batch": batch}
        extra_args = {"curvature": curvature} | {k: v for k, v in optional.items() if v is not None}
        updates, opt_state = with_keywords(self.tx).update(
            grads, self.opt_state, self.params, **extra_args
        )
        if "variables" in kwargs:
            kwargs["variables"] = in_dtypes_of(self.variables, kwargs["variables"])
        params = optax.apply_updates(self.params, updates)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)


def make_train_step(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    batched_aux: bool = False,
    sync_batch_norm: bool = False,
    num_samples: int | None = None,
    microbatch_size: int | None = None,
    clip_norm: float | None = None,
    loss_scale: float | None = None,
    gauss_newton: bool = False,
    mesh: Mesh | AbstractMesh | None = None,
    sample_axis: AxisName = None,
    donate: bool = False,
) -> Callable[..., tuple[TrainState, Any]]:
    """One jitted step for a `TrainState`. Running statistics move once, whatever `num_samples` is.

    The keywords from `num_samples` on are those of `vogn_optax.make_train_step`.

    Args:
        loss_fn: `loss_fn(model, batch, *args)`, the mean over a batch of each example's negative
            log-likelihood. For sequences that is `(token_losses * mask).sum(-1).mean()`.
            `model(...)` calls `apply_fn` with sampled weights, the state's variables and fresh
            random streams. It takes `rngs=` and `mutable=` as `apply` does.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. `aux` is averaged like the loss.
        batched_aux: Whether `aux` keeps a row for each example instead, as logits for a metric
            must. That costs VOGN one more forward pass.
        sync_batch_norm: Whether BatchNorm averages over all devices' examples.

    Returns:
        `step(key, state, batch, *args, weights=None)`, which gives `(state, loss)`, or
        `(state, (loss, aux))` with `has_aux`. The module's example shows it in use.
    """
    estimate = model_estimator(Options.among(locals()), has_aux, batched_aux, sync_batch_norm)

    def step(key: Any, state: TrainState, batch: Tree, *args: Any, weights: Any = None) -> Any:
        parts = _split(loss_fn, state, args)

        def update(tx: optax.GradientTransformation, m: Moments, **extra_args: Any) -> TrainState:
            variables = m.aux.state
            if OVERWRITE_WITH_GRADIENT in variables:
                q = current_posterior(state.opt_state, state.params, with_tracked=False)
                drawn = parts._replace(params=sample(key, q))
                scales = _fp8_scales(drawn, batch, key, weights, has_aux, m.loss)
                variables = type(variables)({**variables, OVERWRITE_WITH_GRADIENT: scales})
            moved = state.replace(tx=tx).apply_gradients(
                grads=m.grad, variables=variables, **extra_args
            )
            return moved.replace(tx=state.tx)

        operands = key, state.params, state.opt_state, batch, parts
        new_state, m = take_step(estimate, state.tx, update, *operands, weights=weights)
        return new_state, m.aux.result

    def apart(state: Any, variables: Tree, key: Any, batch: Tree, args: Any, weights: Any) -> Any:
        state, result = step(key, state.replace(variables=variables), batch, *args, weights=weights)
        return (state.replace(variables=None), result), state.variables

    advance = jit_around_constants(apart, donate)

    def call(key: Any, state: TrainState, batch: Tree, *args: Any, weights: Any = None) -> Any:
        _check_state(state)
        trained = state.replace(variables=None)
        (trained, result), variables = advance(trained, state.variables, key, batch, args, weights)
        return trained.replace(variables=jax.tree.map(jnp.asarray, variables)), result

    jitted = jax.jit(step, donate_argnums=1 if donate else ())
    return CompiledStep(jitted, batch_position=2, mesh=mesh, call=call)


def predict(key: Any, state: TrainState, /, *inputs: Any, q: Any = None, **options: Any) -> Tree:
    """Predicts under the state's posterior, in evaluation mode. It compiles once for each shape.

    Args:
        key: A random key.
        state: The training state.
        *inputs: The model's inputs. Give a flag of its own by keyword, as in `train=False`.
        q: A posterior to use instead of the current one, such as the one from `calibrate`.
        **options: `num_samples` (32 by default), `temperature`, which divides the outputs, and the
            keywords of `vogn_optax.predict`. Any other keyword goes to the model.

    Returns:
        The model's outputs with a leading sample axis, or their average with `average=`.
    """
    model = apply_fn(state)
    q = posterior(state.opt_state, state.params) if q is None else q
    return predict_once(key, q, model, inputs, **options)


def fit(
    key: Any,
    module: Any,
    data: Any,
    *,
    likelihood: Likelihood,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    validation: Any = None,
    standardize: bool = True,
    start: Fitted | None = None,
    optimizer: Any = None,
    num_members: int | None = None,
    num_samples: int | None = None,
    train_samples: int | None = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    data_size: int | None = None,
    checkpoint: Any = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Fitted:
    """`vogn_optax.fit` for a module. Each member has its own running statistics.

    The module is called on a batch of inputs. If its call has a parameter named `train`,
    `training`, `is_training` or `deterministic`, that is set for the mode.

    Examples:
        >>> import flax.linen as nn
        >>> x, likelihood = jnp.linspace(-1, 1, 16)[:, None], vo.likelihoods.Bernoulli()
        >>> fitted = vo.linen.fit(
        ...     jax.random.key(0), nn.Dense(1), (x, x > 0), likelihood=likelihood, progress=False
        ... )
        >>> print(fitted.predict(jnp.array([[-1.0], [1.0]])).round().ravel())
        [0. 1.]
    """
    parts = (Partial(fn, module) for fn in (_init_module, _train_module, _evaluate_module))
    return fit_network(key, Network(*parts), data, FitOptions.among(locals()))


def load(path: Any, module: Any) -> Fitted:
    """What `Fitted.save` stored, for the module that `fit` was given."""
    return read_fitted(path, Partial(_evaluate_module, module), None, None)


def apply_fn(state: TrainState, /, **keywords: Any) -> Callable[..., Tree]:
    """The model as `fn(params, *inputs)`, for `vogn_optax.calibrate` and `vogn_optax.predict`.

    Flax's dropout is off and its BatchNorm uses the running statistics, whatever they are told.

    Args:
        state: The training state, whose present `variables` the function keeps.
        **keywords: Keywords for every call of the model, such as `train=False`.
    """
    _check_state(state)
    return Partial(_evaluate, state.apply_fn, state.variables, **keywords)


def per_example(
    batched_loss_fn: Callable[..., Any], *, sync_axis: AxisName = None
) -> Callable[..., Any]:
    """A batched loss as a one-example loss, for `grad_moments` in a loop of your own.

    The example becomes a batch of one, and every Flax BatchNorm averages over `BATCH_AXIS`.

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
        with batch_norm_over((BATCH_AXIS, *axis_tuple(sync_axis))):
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
    return beside_statistics(variables["params"], by_path(variables.get("batch_stats", {})).keys())


def check_loss(
    loss_fn: Callable[..., Any], state: TrainState, batch: Tree, *args: Any, has_aux: bool = False
) -> None:
    """Raises unless running the model one example at a time gives the batched loss and gradient.

    It catches hand-written batch statistics, and a loss that is not a mean over examples. It
    cannot tell a mean over an example's tokens from the sum that a likelihood needs.

    Args:
        loss_fn: As for `make_train_step`, with dropout turned off.
        state: The training state.
        batch: Two real examples or more.
        *args: Further arguments of the loss.
        has_aux: As for `make_train_step`.

    Raises:
        ValueError: If they differ. The module's example shows a check that passes.
    """
    check_model(_split(loss_fn, state, args), batch, has_aux)


def _split(loss_fn: Callable[..., Any], state: TrainState, args: tuple[Any, ...]) -> Parts:
    _check_state(state)
    apply_fn = state.apply_fn

    def run(parts: Parts, batch: Tree, key: jax.Array, axes: Axes) -> tuple[Any, Tree]:
        model = LinenModel(apply_fn, {"params": parts.params}, parts.state, key)
        with batch_norm_over(axes):
            return loss_fn(model, batch, *parts.constants), model.variables

    return Parts(run, state.params, state.variables, args, holds_key(args))


def _evaluate(
    apply: Callable[..., Any], variables: Tree, params: Tree, /, *inputs: Any, **keywords: Any
) -> Tree:
    with evaluation_mode():
        return apply({"params": params, **variables}, *inputs, **keywords)


def _init_module(module: Any, key: jax.Array, x: Tree) -> tuple[Tree, Tree]:
    with evaluation_mode():
        variables = unboxed(dict(module.init(key, x, **mode_keywords(module, True))))
    return variables.pop("params"), variables


def _train_module(module: Any, params: Tree, state: Tree, x: Tree, key: Any, axes: Axes) -> Any:
    model = LinenModel(module.apply, {"params": params}, state or {}, key)
    with batch_norm_over(axes):
        return model(x, **mode_keywords(module, True)), model.variables


def _evaluate_module(module: Any, params: Tree, state: Tree, x: Tree) -> Tree:
    return _evaluate(module.apply, state or {}, params, x, **mode_keywords(module, False))


def _check_state(state: TrainState) -> None:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"state must be a vogn_optax.linen.TrainState, got {type(state).__module__}."
            f"{type(state).__name__}. Create or subclass that one, which passes the curvature on."
        )
    if "params" in state.variables or "params" in state.params:
        raise ValueError(
            'Create the state with params=variables["params"], and with variables= holding only '
            "the other collections."
        )


def _fp8_scales(
    parts: Parts, batch: Tree, key: jax.Array, weights: Any, has_aux: bool, loss: jax.Array
) -> Tree:
    """The new scales of fp8 layers, which Flax returns in the place of their gradient.

    They record a maximum over the examples, which the moments cannot give, so they take a pass of
    their own.
    """

    def gradient(parts: Parts, one: Tree, key: jax.Array) -> Tree:
        def loss_fn(scales: Tree) -> jax.Array:
            scaled = parts._replace(state={**parts.state, OVERWRITE_WITH_GRADIENT: scales})
            return loss_and_aux(parts.run(scaled, one, key, (BATCH_AXIS,))[0], has_aux)[0]

        return jax.grad(loss_fn)(parts.state[OVERWRITE_WITH_GRADIENT])

    old = parts.state[OVERWRITE_WITH_GRADIENT]
    new = over_examples(gradient, lambda x, _: x.max(0), parts, batch, key, weights)
    is_usable = jnp.isfinite(loss + optax.tree.sum(new))
    return optax.tree.where(is_usable, new, old)
