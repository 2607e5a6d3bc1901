"""What every framework's adapter shares: a batched, stateful model run one example at a time.

An adapter takes its model apart into `Parts`, and says in `Parts.run` how to put it together. It
hands `take_step` the estimator from `model_estimator`, and stores the state that comes back.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from vogn_optax._curvature.api import Moments
from vogn_optax._curvature.batch_loss import as_batch, example_loss
from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._curvature.inputs import Loss, batch_size, without_padding
from vogn_optax._curvature.mixing import check_separate_examples, with_lone_axis
from vogn_optax._distributions.protocol import Distribution
from vogn_optax._models.model_state import moved_state, state_changes
from vogn_optax._training.check_loss import check_loss
from vogn_optax._training.compiled import check_numeric
from vogn_optax._training.estimator import Estimator, Options, estimator
from vogn_optax._util.checks import typed_key
from vogn_optax._util.devices import compiler_sharded, data_axes, over_arrays
from vogn_optax._util.trees import Tree, by_path, describe, widen

Axes = tuple[Any, ...]


class Run(Protocol):
    """Puts the model together and calls the user's batched loss on it."""

    def __call__(self, parts: "Parts", batch: Tree, key: jax.Array, axes: Axes) -> tuple[Any, Tree]:
        """Returns what the loss returns, and the new state.

        Every random stream must come from `key`, and BatchNorm must also average over `axes`.
        """


class Parts(NamedTuple):
    """A model taken apart.

    Attributes:
        run: How to put it together again.
        params: The weights that are trained.
        state: What a forward pass may change, such as running statistics.
        constants: Every other array that `run` needs, the loss's further arguments included.
        has_key: Whether a random key is among those arguments.
    """

    run: Run
    params: Tree
    state: Tree
    constants: Tree
    has_key: bool


class Outcome(NamedTuple):
    """The `aux` of a model's estimate.

    Attributes:
        result: What the step returns to the user: the loss, or `(loss, aux)`.
        state: The model's state after the batch.
    """

    result: Any
    state: Tree


def model_estimator(
    options: Options, has_aux: bool, batched_aux: bool, sync_batch_norm: bool
) -> Estimator:
    """The estimator for `(key, q, batch, parts)`, whose moments have an `Outcome` as `aux`."""
    if batched_aux and not has_aux:
        raise ValueError("batched_aux=True needs has_aux=True, and a loss that returns aux.")
    synced = data_axes(options.mesh, options.sample_axis) if sync_batch_norm else ()
    is_one_pass = options.mesh is None and not options.num_samples

    def run(parts: Parts, batch: Tree, key: jax.Array, axes: Axes, keeps_aux: bool) -> Any:
        result, state = parts.run(parts, batch, key, axes)
        loss, aux = loss_and_aux(result, has_aux)
        return loss, (aux if keeps_aux else None, state_changes(parts.state, state))

    def loss_fn(params: Tree, example: Tree, parts: Parts, key: jax.Array) -> Any:
        axes = BATCH_AXIS, *synced
        return run(parts._replace(params=params), as_batch(example), key, axes, not batched_aux)

    def batch_loss(params: Tree, batch: Tree, key: jax.Array, parts: Parts) -> Any:
        operands = parts._replace(params=params), jax.tree.map(jnp.asarray, batch), key, synced
        return with_lone_axis(BATCH_AXIS, run, *operands, is_one_pass or not batched_aux)

    def on_batch(params: Tree, batch: Tree, parts: Parts) -> Any:
        def loss(params: Tree, batch: Tree, parts: Parts, key: jax.Array) -> jax.Array:
            return run(parts._replace(params=params), batch, key, (BATCH_AXIS, *synced), False)[0]

        batch = jax.tree.map(jnp.asarray, batch)
        one = example_loss(loss, params, batch, parts, jax.random.key(0), devices=())
        return lambda *given, key: (one.fn(*given, key), None), one.weights

    inner = estimator(Loss(loss_fn, has_aux=True, has_rng=True), batch_loss, options, on_batch)

    def with_parts(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda key, q, batch, parts, weights: fn(
            key, q, batch, parts._replace(params=None), weights=weights
        )

    def estimate(
        is_tracked: bool, key: Any, q: Distribution, batch: Tree, parts: Parts, weights: Any
    ) -> Moments:
        if parts.has_key and not is_tracked:
            raise ValueError(
                "A random key is among the loss's arguments. VOGN runs one example at a time, so "
                "all would get the same noise. Draw from the model's random streams, or in Equinox "
                "pass has_rng=True and take key=. Put noise that they should share in an array."
            )
        m = with_parts(inner.gradient if is_tracked else inner.moments)(
            key, q, batch, parts, weights
        )
        check_separate_examples(
            lambda batch: run(parts, batch, typed_key(key), (BATCH_AXIS,), False)[0],
            batch,
            is_strict=not is_tracked,
            device_axes=() if options.mesh is None else options.mesh.axis_names,
        )
        aux, changes = m.aux
        if batched_aux and aux is None:
            aux = _batched_aux(parts, batch, key, weights)
        elif not batched_aux and batch_size(batch) > 1:
            _warn_of_averaged_outputs(aux)
        is_usable = jnp.isfinite(m.loss)
        if weights is not None:
            is_usable &= jnp.any(jnp.asarray(weights) != 0)
        state = moved_state(parts.state, changes, is_usable)
        return m._replace(aux=Outcome((m.loss, aux) if has_aux else m.loss, state))

    moments, gradient = (functools.partial(estimate, is_tracked) for is_tracked in (False, True))
    return Estimator(
        options, moments, gradient, with_parts(inner.curvature), with_parts(inner.loss_scale)
    )


def check_model(parts: Parts, batch: Tree, has_aux: bool) -> None:
    """`check_loss` for a model in parts. It also compares the state that the two forms leave."""

    def run(parts: Parts, batch: Tree, key: jax.Array, axes: Axes) -> Any:
        result, state = parts.run(parts, batch, key, axes)
        return loss_and_aux(result, has_aux)[0], state_changes(parts.state, state)

    def on_whole(parts: Parts, batch: Tree, key: jax.Array) -> Any:
        return with_lone_axis(BATCH_AXIS, run, parts, batch, key, ())

    def both(parts: Parts, batch: Tree, key: jax.Array) -> Any:
        one = functools.partial(run, axes=(BATCH_AXIS,))
        _, changes = over_examples(one, lambda x, _: x.mean(0), parts, batch, key, None)
        return on_whole(parts, batch, key), changes

    check_numeric(batch)
    batch, key = jax.tree.map(jnp.asarray, batch), jax.random.key(0)
    call, arrays = over_arrays(both, parts, batch, key)
    compiled = jax.jit(call)
    with jax.default_matmul_precision("highest"):
        (loss, expected), changes = compiled(*arrays)
        (other_loss, _), _ = compiled(*arrays[:-1], jax.random.key(1))
    if abs(loss - other_loss) > 0:
        raise ValueError(
            "The loss is random, so its two forms cannot be compared. Turn dropout off for this "
            "check, and leave BatchNorm in training mode."
        )
    check_loss(
        lambda p, x, parts: run(parts._replace(params=p), as_batch(x), key, (BATCH_AXIS,))[0],
        lambda p, x, parts: on_whole(parts._replace(params=p), x, key)[0],
        parts.params,
        batch,
        parts._replace(params=None),
    )
    for path, change, wanted in zip(by_path(parts.state), changes, expected, strict=True):
        if change is None or wanted is None:
            continue
        if jnp.linalg.norm(change - wanted) > 0.05 * jnp.linalg.norm(wanted) + 1e-5:
            warnings.warn(
                f"The model's state {describe(path)} moves differently one example at a time than "
                "on the whole batch, because a step applies the mean of the examples' changes. "
                "Compute a sum or a maximum with lax.psum or lax.pmax over vogn_optax.BATCH_AXIS.",
                stacklevel=3,
            )


def over_examples(
    fn: Callable[[Parts, Tree, jax.Array], Tree],
    reduce: Callable[[jax.Array, Any], jax.Array],
    parts: Parts,
    batch: Tree,
    key: jax.Array,
    weights: Any,
) -> Tree:
    """`reduce(leaf, weights)` of `fn(parts, batch_of_one, key)`, stacked over the examples.

    Real examples stand in for padding.
    """

    def reduced(parts: Parts, batch: Tree, key: jax.Array, weights: Any) -> Tree:
        examples = batch if weights is None else without_padding(batch, weights)
        mapped = jax.vmap(lambda x, key: fn(parts, as_batch(x), key), axis_name=BATCH_AXIS)
        stacked = mapped(examples, jax.random.split(key, batch_size(batch)))
        return jax.tree.map(lambda leaf: reduce(leaf, weights), stacked)

    batch = jax.tree.map(jnp.asarray, batch)
    weights = None if weights is None else jnp.asarray(weights)
    return compiler_sharded(reduced, jnp.zeros(()))(parts, batch, typed_key(key), weights)


def holds_key(tree: Tree) -> bool:
    """Whether any leaf is a random key, typed or raw."""
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
    return any(
        jnp.issubdtype(x.dtype, jax.dtypes.prng_key) or (x.dtype, x.shape) == (jnp.uint32, (2,))
        for x in arrays
    )


def loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Tree]:
    """What a batched loss has returned, checked. `aux` is None without `has_aux`."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if is_pair != has_aux:
        raise TypeError(
            "With has_aux=True, loss_fn must return a pair (loss, aux)."
            if has_aux
            else "loss_fn returned a pair. To return (loss, aux), pass has_aux=True."
        )
    loss, aux = result if has_aux else (result, None)
    if getattr(loss, "shape", ()) != ():
        raise TypeError(
            f"loss_fn must return a scalar, got shape {loss.shape}. Sum over each example's "
            "tokens or outputs, and then take the mean over the examples."
        )
    return loss, aux


def _batched_aux(parts: Parts, batch: Tree, key: jax.Array, weights: Any) -> Tree:
    """`aux` at the posterior's mean. A leaf with a batch axis is joined, and any other averaged."""

    def aux(parts: Parts, one: Tree, key: jax.Array) -> Tree:
        return parts.run(parts, one, key, (BATCH_AXIS,))[0][1]

    def join(leaf: jax.Array, weights: jax.Array | None) -> jax.Array:
        return leaf[:, 0] if leaf.shape[1:2] == (1,) else jnp.average(widen(leaf), 0, weights)

    return over_examples(aux, join, parts, batch, key, weights)


def _warn_of_averaged_outputs(aux: Tree) -> None:
    for path, leaf in by_path(aux).items():
        if leaf.ndim > 1 and len(leaf) == 1:
            warnings.warn(
                f"The aux leaf {describe(path)} seems to have a batch axis, but aux is averaged "
                f"over the examples, to shape {leaf.shape}. Pass batched_aux=True to get a row "
                "for each example, or take the mean inside the loss.",
                stacklevel=2,
            )
