"""One batch's estimate of the curvature, which `track_posterior` and `laplace` accumulate."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from vogn_optax._curvature.api import moments_of, stacked_grads
from vogn_optax._curvature.engine import BatchGradient
from vogn_optax._curvature.fisher import FisherLoss, traits_of
from vogn_optax._curvature.inputs import Loss, batch_size, checked_weights
from vogn_optax._curvature.probe import probe_loss
from vogn_optax._curvature.traces import Traits
from vogn_optax._distributions.basis import Bases, Basis
from vogn_optax._distributions.marking import LabelSums
from vogn_optax._distributions.protocol import Distribution, leaf_bases
from vogn_optax._optimizer.keywords import CurvatureEstimate
from vogn_optax._optimizer.loss_factor import LossProbe
from vogn_optax._util.checks import typed_key
from vogn_optax._util.devices import (
    compiler_sharded,
)
from vogn_optax._util.trees import Tree, unflatten_like, wide_dtype, widen

# Up to so many weights, and entries in all, each example's gradient is a sample by itself.
_FEW_WEIGHTS, _FEW_ENTRIES = 8192, 2**26


class Gradients(NamedTuple):
    """Those of a `CurvatureEstimate`, with the mean loss, and a likelihood's mean sums."""

    squares: Tree
    samples: Tree
    loss: jax.Array
    sums: LabelSums | None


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


class Devices(NamedTuple):
    """The device axes to average over. Where an axis's flag is False, each device keeps its own."""

    axes: tuple[Any, ...] = ()
    are_shared: tuple[Any, ...] | None = None

    def own_key(self, key: Any) -> jax.Array:
        """Another key for each device that shares the model."""
        key = typed_key(key)
        for axis, is_shared in self._pairs():
            other = jax.random.fold_in(key, lax.axis_index(axis))
            key = other if is_shared is True else jnp.where(is_shared, other, key)
        return key

    def average(self, weights: Any, tree: Tree, power: float = 1) -> Tree:
        """The sum over devices, by a power of their shares of the examples."""
        if not self.axes:
            return tree
        own = jnp.float32(1) if weights is None else jnp.sum(weights, dtype=jnp.float32)
        share = _ratio(own, self._sum(own)) ** power
        return self._sum(jax.tree.map(lambda x: x * share.astype(x.dtype), tree))

    def _sum(self, tree: Tree) -> Tree:
        for axis, is_shared in self._pairs():
            total = lax.psum(tree, axis)
            tree = total if is_shared is True else optax.tree.where(is_shared, total, tree)
        return tree

    def _pairs(self) -> Iterable[tuple[Any, Any]]:
        return zip(self.axes, self.are_shared or [True] * len(self.axes), strict=True)


ONE_DEVICE = Devices()


def curvature(
    loss_fn: Callable[..., Any], *, has_aux: bool = False, has_rng: bool = False, **options: Any
) -> Callable[..., CurvatureEstimate]:
    """`fn(key, q, batch, *args, weights=None, devices=ONE_DEVICE)`, at the mean of `q`.

    `options` are the fields of `Inspector`. Where the loss names a likelihood, the probe is 0. The
    exception is a Gaussian whose noise was not given: its ratio is then the size of the residuals.
    """
    inspector = Inspector(Loss(loss_fn, has_aux, has_rng), **options)

    def estimate(
        key: Any,
        q: Distribution,
        batch: Tree,
        *args: Any,
        weights: Any = None,
        devices: Devices = ONE_DEVICE,
    ) -> CurvatureEstimate:
        traits = traits_of(inspector.loss, q.mean, batch, args)
        keys, average = (
            (typed_key(key), devices.own_key(key)),
            functools.partial(devices.average, weights),
        )
        found = inspector.gradients(traits, keys[1], q.mean, q.basis, batch, args, weights)
        squares, samples = average(found.squares), average(found.samples, power=0.5)
        if found.sums is None:
            given = keys, q, batch, args, weights, average
            probe = probe_loss(inspector.loss, traits, inspector.microbatch_size, *given)
        else:
            sums = average(found.sums)
            squares = jax.tree.map(lambda h: h / sums.unit.astype(h.dtype), squares)
            samples = jax.tree.map(lambda g: g * lax.rsqrt(sums.unit).astype(g.dtype), samples)
            probe = _unfitted_noise(sums)
        return CurvatureEstimate(squares, samples, probe, jnp.asarray(traits.is_linear))

    return estimate


def loss_scale(
    loss_fn: Callable[..., Any], *, has_aux: bool = False, has_rng: bool = False, **options: Any
) -> Callable[..., LossProbe]:
    """As `curvature`, for the probe alone, to go with squared gradients of the loss itself.

    It therefore measures a loss that names a likelihood too.
    """
    loss, microbatch_size, *_ = Inspector(Loss(loss_fn, has_aux, has_rng), **options)

    def probe(
        key: Any,
        q: Distribution,
        batch: Tree,
        *args: Any,
        weights: Any = None,
        devices: Devices = ONE_DEVICE,
    ) -> LossProbe:
        traits = traits_of(loss, q.mean, batch, args)
        keys, average = (
            (typed_key(key), devices.own_key(key)),
            functools.partial(devices.average, weights),
        )
        return probe_loss(loss, traits, microbatch_size, keys, q, batch, args, weights, average)

    return probe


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


def _unfitted_noise(sums: LabelSums) -> LossProbe:
    labels = jnp.where(sums.unfitted > 0.999 * sums.labels, sums.labels, 0)
    return LossProbe(jnp.sqrt(sums.squared_errors) * jnp.sqrt(labels), labels)


def _ratio(above: jax.Array, below: jax.Array) -> jax.Array:
    return above / jnp.where(below == 0, 1, below)
