"""What a step asks of a loss: its moments or its plain gradient, and measurements of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from vogn_optax._curvature import estimate
from vogn_optax._curvature.api import Moments, grad_moments
from vogn_optax._curvature.inputs import Loss, batch_size
from vogn_optax._distributions.protocol import Distribution
from vogn_optax._training.monte_carlo import monte_carlo
from vogn_optax._util.checks import check_count, typed_key
from vogn_optax._util.devices import (
    AxisName,
    axis_tuple,
    compiler_sharded,
    data_axes,
    even_share,
    shard_over,
)
from vogn_optax._util.trees import Tree, widen


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords that all steps share. `vogn_optax.make_train_step` explains them."""

    num_samples: int | None = None
    microbatch_size: int | None = None
    clip_norm: float | None = None
    loss_scale: float | None = None
    gauss_newton: bool = False
    mesh: Mesh | AbstractMesh | None = None
    sample_axis: AxisName = None
    donate: bool = False

    def __post_init__(self) -> None:
        data_axes(self.mesh, self.sample_axis)
        if self.num_samples is not None:
            check_count("num_samples", self.num_samples, 0)

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "Options":
        """Picks them out of a function's arguments."""
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})

    def needs_examples(self, weights: Any) -> bool:
        """Whether even the mean gradient has to be built from the examples' own."""
        settings = weights, self.microbatch_size, self.clip_norm, self.loss_scale
        return any(setting is not None for setting in settings)


class Estimator(NamedTuple):
    """Functions of `(key, q, batch, *args, weights=None)`, each averaged over any mesh.

    Attributes:
        moments: `Moments`, under one draw unless the options say otherwise.
        gradient: The same without ĥ, and at the mean unless the options say otherwise.
        curvature: A `CurvatureEstimate`.
        loss_scale: A `LossProbe`.
    """

    options: Options
    moments: Callable[..., Moments]
    gradient: Callable[..., Moments]
    curvature: Callable[..., Any]
    loss_scale: Callable[..., Any]


def estimator(
    loss: Loss,
    batch_loss: Callable[..., tuple[jax.Array, Tree]],
    options: Options,
    on_batch: Callable[..., tuple[Callable[..., Any], Any]] | None = None,
) -> Estimator:
    """For a one-example loss, whose mean is `batch_loss(params, batch, key, *args)`.

    `on_batch(params, batch, *args)` gives the loss and the weights to measure the curvature with,
    where those depend on the whole batch.
    """
    loss_fn, has_aux, has_rng = loss
    keywords: dict[str, Any] = {"has_aux": has_aux, "has_rng": has_rng} | {
        name: getattr(options, name) for name in ("microbatch_size", "clip_norm", "loss_scale")
    }
    moments_fn = grad_moments(loss_fn, gauss_newton=options.gauss_newton, **keywords)

    def gradient_fn(params: Tree, batch: Tree, *args: Any, key: Any, weights: Any, **_: Any) -> Any:
        if options.needs_examples(weights):
            m = grad_moments(loss_fn, **keywords)(params, batch, *args, key=key, weights=weights)
            grad = jax.tree.map(lambda g, x: g.astype(jnp.result_type(x)), m.grad, params)
            return m._replace(grad=grad, curvature=None)
        differentiate = jax.value_and_grad(batch_loss, has_aux=True)
        like = (jnp.zeros(()),) * 2, params
        (loss, aux), grad = compiler_sharded(differentiate, like)(params, batch, key, *args)
        return Moments(widen(loss), grad, None, aux)

    def sampled(fn: Callable[..., Moments], default: int) -> Callable[..., Moments]:
        count = default if options.num_samples is None else options.num_samples
        return lambda *args, axis_name, weights: monte_carlo(fn, count, axis_name=axis_name)(
            *args, weights=weights
        )

    def measured(method: Callable[..., Any], on_batch: Any = None) -> Callable[..., Any]:
        def call(key: Any, q: Any, batch: Tree, *args: Any, axis_name: Any, weights: Any) -> Any:
            fn, own = on_batch(q.mean, batch, *args) if on_batch else (loss_fn, None)
            weights = own if weights is None else jnp.asarray(weights) * (1 if own is None else own)
            devices = estimate.Devices(axis_tuple(axis_name))
            return method(fn, **keywords)(key, q, batch, *args, weights=weights, devices=devices)

        return call

    functions = (
        sampled(moments_fn, 1),
        sampled(gradient_fn, 0),
        measured(estimate.curvature, on_batch),
        measured(estimate.loss_scale),
    )
    return Estimator(options, *(functools.partial(_on_mesh, fn, options) for fn in functions))


def _on_mesh(
    fn: Callable[..., Tree],
    options: Options,
    key: Any,
    q: Distribution,
    batch: Tree,
    *args: Any,
    weights: Any = None,
) -> Tree:
    """`fn` over a whole mesh. Every axis but `sample_axis` splits the batch."""
    mesh = options.mesh
    if mesh is None:
        return fn(key, q, batch, *args, weights=weights, axis_name=None)
    axes = data_axes(mesh, options.sample_axis)
    even_share("The batch size", batch_size(batch), mesh, axes)

    def local(whole: Tree, split: Tree) -> Tree:
        key, q, args = whole
        return fn(key, q, split[0], *args, weights=split[1], axis_name=tuple(mesh.axis_names))

    split = jax.tree.map(jnp.asarray, (batch, weights))
    return shard_over(mesh, local, (typed_key(key), q, args), split, axes, PartitionSpec())
