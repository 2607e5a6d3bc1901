"""One look at the curvature of a loss, for a posterior around weights that are not sampled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.api import moments_of, stacked_grads
from vogn_optax._curvature.engine import BatchGradient
from vogn_optax._curvature.fisher import FisherLoss, traits_of
from vogn_optax._curvature.inputs import Loss, batch_size, checked_weights
from vogn_optax._curvature.loss_factor import slope_and_bend
from vogn_optax._curvature.traces import Traits
from vogn_optax._distributions.basis import Bases, Basis
from vogn_optax._distributions.look import Look
from vogn_optax._distributions.marking import Tally
from vogn_optax._distributions.protocol import Distribution, leaf_bases
from vogn_optax._util.checks import typed_key
from vogn_optax._util.devices import (
    AxisName,
    axis_tuple,
    cast_to_varying,
    compiler_sharded,
    varying_axes,
)
from vogn_optax._util.trees import Tree, unflatten_like, wide_dtype, widen

# Up to so many weights, and entries in all, each example's gradient is a sample by itself.
_FEW_WEIGHTS, _FEW_ENTRIES = 8192, 2**26


class Gradients(NamedTuple):
    """`squares` and `samples` of a `Look`, with the mean loss, and a likelihood's mean tally."""

    squares: Tree
    samples: Tree
    loss: jax.Array
    tally: Tally | None


class Inspector(NamedTuple):
    """A one-example loss, with the options of `grad_moments`."""

    loss: Loss
    microbatch_size: int | None = None
    clip_norm: float | None = None
    loss_scale: float | None = None

    def gradients(
        self,
        traits: Traits,
        key: jax.Array,
        params: Tree,
        bases: Bases,
        batch: Tree,
        args: tuple[Any, ...],
        weights: Any,
    ) -> Gradients:
        """The Gauss-Newton curvature if the loss names a likelihood, else its squared gradients."""
        size, dtype = batch_size(batch), wide_dtype(*jax.tree.leaves(params))
        loss: Loss = FisherLoss(*self.loss)
        clip_norm = None
        if not traits.names_likelihood:
            loss, clip_norm = Loss(self._signed_loss, True, True), self.clip_norm
        given = checked_weights(weights, size, params)
        weights = jnp.ones(size, dtype) if given is None else given
        is_plain = clip_norm is None and not (traits.has_float16 or traits.mixes_examples)
        if is_plain and self.is_tiny(params, size):
            examples = loss.keyed_examples(params, batch, key)
            found = stacked_grads(loss, params, examples, weights, args, self.microbatch_size)
            squares, samples, value, aux = _reduced(*found, bases)
        else:
            reduce = functools.partial(BatchGradient.fast_moments, chunk_size=None)
            moments = moments_of(loss, reduce, self.microbatch_size, clip_norm, self.loss_scale)
            value, grad, squares, aux = moments(
                params, batch, *args, key=key, weights=given, basis=bases
            )
            squares = squares.squares if bases else squares
            factor = _ratio(weights.sum(), jnp.linalg.norm(weights))
            samples = jax.tree.map(lambda g: factor.astype(g.dtype) * g[None], grad)
        if traits.names_likelihood:
            return Gradients(squares, samples, value, aux)
        return Gradients(squares, samples, aux, None)

    @staticmethod
    def is_tiny(params: Tree, size: int) -> bool:
        """Whether every example's gradient is cheap enough to hold."""
        count = sum(map(jnp.size, jax.tree.leaves(params)))
        return count <= _FEW_WEIGHTS and count * size <= _FEW_ENTRIES

    def _signed_loss(self, params: Tree, example: Tree, *args: Any, key: jax.Array) -> Any:
        """With random signs the products of different examples' gradients cancel on average."""
        loss, _ = self.loss.checked(params, example, key, args)
        return jnp.where(jax.random.key_data(key)[0] & 1, loss, -loss), loss


def look(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    has_rng: bool = False,
    microbatch_size: int | None = None,
    clip_norm: float | None = None,
    loss_scale: float | None = None,
) -> Callable[..., Look]:
    """`fn(key, q, batch, *args, weights=None, axis_name=None) -> Look`, at the mean of `q`.

    The options are those of `grad_moments`, and `axis_name` is that of `monte_carlo`. Where the
    loss names a likelihood, `spread` and `bend` are 0. The exception is a Gaussian whose noise was
    not given: their ratio is then the size of the residuals.
    """
    inspector = Inspector(Loss(loss_fn, has_aux, has_rng), microbatch_size, clip_norm, loss_scale)

    def looked(
        key: Any,
        q: Distribution,
        batch: Tree,
        *args: Any,
        weights: Any = None,
        axis_name: AxisName = None,
    ) -> Look:
        traits = traits_of(inspector.loss, q.mean, batch, args)
        key, average = _across_devices(key, weights, axis_name)
        found = inspector.gradients(traits, key, q.mean, q.basis, batch, args, weights)
        if found.tally is None:
            scale = slope_and_bend(
                inspector.loss, traits, microbatch_size, key, q, batch, args, weights, average
            )
        else:
            scale = _unfitted_noise(average(found.tally))
        return Look(average(found.squares), average(found.samples, power=0.5), *scale)

    return looked


def probe(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    has_rng: bool = False,
    microbatch_size: int | None = None,
    clip_norm: float | None = None,
    loss_scale: float | None = None,
) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """As `look`, for (spread, bend) alone, to go with squared gradients of the loss itself.

    It therefore measures a loss that names a likelihood too. It takes no gradient, so `clip_norm`
    and `loss_scale` play no part.
    """
    loss = Loss(loss_fn, has_aux, has_rng)

    def probed(
        key: Any,
        q: Distribution,
        batch: Tree,
        *args: Any,
        weights: Any = None,
        axis_name: AxisName = None,
    ) -> tuple[jax.Array, jax.Array]:
        traits = traits_of(loss, q.mean, batch, args)
        key, average = _across_devices(key, weights, axis_name)
        return slope_and_bend(loss, traits, microbatch_size, key, q, batch, args, weights, average)

    return probed


def _reduced(grads: Tree, losses: jax.Array, extras: Tree, bases: Bases) -> tuple[Tree, ...]:
    """The squares, the samples, the mean loss and the mean aux, from those of every example."""
    aux, weights = extras
    shares = _ratio(weights, weights.sum())

    def weighted(factors: jax.Array, stacked: jax.Array) -> jax.Array:
        factors = lax.expand_dims(factors, range(1, stacked.ndim)).astype(wide_dtype(stacked))
        return jnp.where(factors == 0, 0, factors * widen(stacked))

    samples = jax.tree.map(lambda g: weighted(jnp.sqrt(shares), g), grads)
    squares = []
    for stack, basis in zip(jax.tree.leaves(samples), leaf_bases(bases, grads, "q"), strict=True):
        rotate = compiler_sharded(jax.vmap(Basis.rotate, (None, 0)), stack)
        rotated = rotate(basis, stack) if basis else stack
        squares.append(jnp.sum(rotated * rotated, 0))
    means = jax.tree.map(lambda x: weighted(shares, x).sum(0), (losses, aux))
    return unflatten_like(grads, squares), samples, *means


def _unfitted_noise(tally: Tally) -> tuple[jax.Array, jax.Array]:
    labels = jnp.where(tally.unfitted > 0.999 * tally.labels, tally.labels, 0)
    return jnp.sqrt(tally.squared_errors * labels), labels


def _across_devices(
    key: Any, weights: Any, axis_name: AxisName
) -> tuple[jax.Array, Callable[..., Tree]]:
    """This device's key, and a sum over devices by a power of their shares of the examples."""
    key, axes = typed_key(key), axis_tuple(axis_name)
    if not axes:
        return key, lambda tree, power=1: tree
    for axis in axes:
        key = jax.random.fold_in(key, lax.axis_index(axis))
    own = jnp.float32(1) if weights is None else jnp.sum(weights, dtype=jnp.float32)
    own = cast_to_varying(own, varying_axes(key))
    share = _ratio(own, lax.psum(own, axes))

    def average(tree: Tree, power: float = 1) -> Tree:
        return lax.psum(jax.tree.map(lambda x: x * (share**power).astype(x.dtype), tree), axes)

    return key, average


def _ratio(above: jax.Array, below: jax.Array) -> jax.Array:
    return above / jnp.where(below == 0, 1, below)
