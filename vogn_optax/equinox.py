"""VOGN for unmodified Equinox models, BatchNorm and dropout included.

Equinox is not installed with this package: add it with `pip install equinox`.

Examples:
    >>> import equinox as eqx
    >>> model = eqx.nn.MLP(3, "scalar", 8, 1, key=jax.random.key(0))
    >>> tx = vo.vogn(1e-3, data_size=4)
    >>> opt_state = tx.init(eqx.filter(model, eqx.is_inexact_array))
    >>> batch = jnp.eye(4, 3), jnp.ones(4)
    >>> loss_fn = lambda model, batch: jnp.mean((jax.vmap(model)(batch[0]) - batch[1]) ** 2) / 2
    >>> vo.equinox.check_loss(loss_fn, model, batch)
    >>> step = vo.equinox.make_train_step(loss_fn, tx)
    >>> model, opt_state, loss = step(jax.random.key(1), model, opt_state, batch)
    >>> vo.equinox.predict(jax.random.key(2), model, opt_state, batch[0], num_samples=5).shape
    (5, 4)
"""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh
from jax.tree_util import Partial
from jax.typing import ArrayLike

from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._fit.api import fit_network
from vogn_optax._fit.options import FitOptions
from vogn_optax._models.network import Network
from vogn_optax._optimizer.posterior import posterior
from vogn_optax._prediction.fitted import Fitted, read_fitted
from vogn_optax._prediction.predict import predict_once
from vogn_optax._storage.migrations import unit_axis_shape
from vogn_optax._training.adapter import Axes, Parts, check_model, holds_key, model_estimator
from vogn_optax._training.compiled import BatchReader, check_numeric
from vogn_optax._training.estimator import Options
from vogn_optax._training.step import optax_update, take_step
from vogn_optax._util.devices import AxisName, axis_tuple
from vogn_optax._util.trees import Tree, unflatten_like

__all__ = [
    "apply_fn",
    "batch_norm_mask",
    "check_loss",
    "fit",
    "load",
    "make_train_step",
    "predict",
    "upgrade_filter_spec",
]


def make_train_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    wrt: Any = eqx.is_inexact_array,
    has_rng: bool = False,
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
) -> Callable[..., tuple[Any, ...]]:
    """One jitted step for a model. Running statistics move once, whatever `num_samples` is.

    A model with an `eqx.nn.State` passes it to the step as `state=`. The loss then takes `state=`
    too, and returns the new state last: `(loss, state)`, or `(loss, aux, state)` with `has_aux`.
    The keywords from `has_aux` on are those of `vogn_optax.linen.make_train_step`.

    Args:
        loss_fn: `loss_fn(model, batch, *args)`, the mean over a batch of each example's negative
            log-likelihood. For sequences that is `(token_losses * mask).sum(-1).mean()`. It maps
            the model over the batch itself, under the `axis_name` that its BatchNorm uses.
        tx: As for `vogn_optax.make_train_step`. Initialise it on `eqx.filter(model, wrt)`.
        wrt: The filter that picks the trained weights. The others cost no state, noise or copy.
        has_rng: Whether `loss_fn` takes `key=`. Draw dropout from it: VOGN refuses a key among
            `args`, which would give every example the same mask.

    Returns:
        `step(key, model, opt_state, batch, *args, state=None, weights=None)`, which gives
        `(model, opt_state, loss)`, with `(loss, aux)` for the loss under `has_aux`. Given a
        `state`, it gives `(model, opt_state, loss, state)`.
    """
    estimate = model_estimator(Options.among(locals()), has_aux, batched_aux, sync_batch_norm)
    read = BatchReader(mesh)

    @eqx.filter_jit(donate="all-except-first" if donate else "none")
    def advance(kept: Any, params: Tree, opt_state: Tree, state: Any) -> Any:
        key, rest, batch, args, weights = kept
        parts = _parts(loss_fn, params, rest, state, args, has_aux, has_rng)
        update = optax_update(params, opt_state)
        updated, m = take_step(
            estimate, tx, update, key, params, opt_state, batch, parts, weights=weights
        )
        return *updated, *m.aux

    def step(
        key: Any,
        model: Tree,
        opt_state: Tree,
        batch: Tree,
        *args: Any,
        state: eqx.nn.State | None = None,
        weights: Any = None,
    ) -> tuple[Any, ...]:
        batch = read(batch)
        check_numeric(batch)
        params, rest = eqx.partition(model, wrt)
        # Equinox would compile anew for each value of a Python float, such as an annealed weight.
        args = tuple(jnp.asarray(arg) if isinstance(arg, float) else arg for arg in args)
        kept = key, rest, batch, args, None if weights is None else jnp.asarray(weights)
        params, opt_state, result, state = advance(kept, params, opt_state, state)
        return eqx.combine(params, rest), opt_state, result, *(() if state is None else (state,))

    return step


def predict(
    key: Any,
    model: Tree,
    opt_state: Tree,
    /,
    *inputs: Any,
    state: eqx.nn.State | None = None,
    wrt: Any = eqx.is_inexact_array,
    q: Any = None,
    **options: Any,
) -> Tree:
    """Predicts under the model's posterior, in inference mode. It compiles once for each shape.

    Args:
        key: A random key.
        model: The model, which takes one example.
        opt_state: The state of its optimizer.
        *inputs: The model's inputs, each with a leading batch axis.
        state: As for `apply_fn`.
        wrt: As for `make_train_step`.
        q: A posterior to use instead of the current one, such as the one from `calibrate`.
        **options: `num_samples` (32 by default), `temperature`, which divides the outputs, and the
            keywords of `vogn_optax.predict`. Any other keyword goes to the model.

    Returns:
        The model's outputs with a leading sample axis, or their average with `average=`.
    """
    q = posterior(opt_state, eqx.filter(model, wrt)) if q is None else q
    return predict_once(key, q, apply_fn(model, state=state, wrt=wrt), inputs, **options)


def fit(
    key: Any,
    build: Any,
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
    """`vogn_optax.fit` for a model of one example. Each member has its own running statistics.

    `build(key)` gives the model, or `(model, state)` as `eqx.nn.make_with_state` does. Either in
    its place is taken as pretrained: all members start from its weights. The model is called as in
    `apply_fn`, and with `key=` if its call has that parameter.

    Examples:
        >>> import equinox as eqx
        >>> x, likelihood = jnp.linspace(-1, 1, 16)[:, None], vo.likelihoods.Bernoulli()
        >>> build = lambda key: eqx.nn.Linear(1, 1, key=key)
        >>> fitted = vo.equinox.fit(
        ...     jax.random.key(0), build, (x, x > 0), likelihood=likelihood, progress=False
        ... )
        >>> print(fitted.predict(jnp.array([[-1.0], [1.0]])).round().ravel())
        [0. 1.]
    """
    return fit_network(key, _network(build), data, FitOptions.among(locals()))


def load(path: Any, build: Any) -> Fitted:
    """What `Fitted.save` stored, for the `build` that `fit` was given."""
    network = _network(build)
    templates = jax.eval_shape(lambda: network.init(jax.random.key(0), None))
    return read_fitted(path, network.evaluate, *templates)


def apply_fn(
    model: Tree,
    /,
    *,
    state: eqx.nn.State | None = None,
    wrt: Any = eqx.is_inexact_array,
    **keywords: Any,
) -> Callable[..., Tree]:
    """The model as `fn(params, *inputs)`, for `vogn_optax.calibrate` and `vogn_optax.predict`.

    It maps the model over the inputs' first axis, in `eqx.nn.inference_mode`.

    Args:
        model: The model, whose present frozen weights the function keeps.
        state: The model's state, if it has one. The model is then called as
            `outputs, state = model(*inputs, state)`.
        wrt: As for `make_train_step`. `params` is like `eqx.filter(model, wrt)`.
        **keywords: Keywords for every call of the model, such as `key=None`.
    """
    return Partial(_evaluate, eqx.filter(model, wrt, inverse=True), state, **keywords)


def batch_norm_mask(model: Tree, *, wrt: Any = eqx.is_inexact_array) -> Tree:
    """The `deterministic` mask that leaves BatchNorm's scale and bias without prior or noise.

    Args:
        model: The model.
        wrt: As for `make_train_step`.

    Returns:
        A tree like `eqx.filter(model, wrt)`.

    Examples:
        >>> import equinox as eqx
        >>> norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
        >>> jax.tree.leaves(vo.equinox.batch_norm_mask(norm))
        [True, True]
    """

    def flags(node: Any) -> Tree:
        return jax.tree.map(lambda _: _is_batch_norm(node), node)

    return jax.tree.map(flags, eqx.filter(model, wrt), is_leaf=_is_batch_norm)


def check_loss(
    loss_fn: Callable[..., Any],
    model: Tree,
    batch: Tree,
    *args: Any,
    state: eqx.nn.State | None = None,
    has_aux: bool = False,
    has_rng: bool = False,
    wrt: Any = eqx.is_inexact_array,
) -> None:
    """Raises unless running the model one example at a time gives the batched loss and gradient.

    It catches hand-written batch statistics, and a loss that is not a mean over examples. It
    cannot tell a mean over an example's tokens from the sum that a likelihood needs.

    Args:
        loss_fn: As for `make_train_step`.
        model: The model, with dropout turned off.
        batch: Two real examples or more.
        *args: Further arguments of the loss.
        state: The model's state, if it has one. It stays usable.
        has_aux: As for `make_train_step`.
        has_rng: As for `make_train_step`.
        wrt: As for `make_train_step`.

    Raises:
        ValueError: If they differ. The module's example shows a check that passes.
    """
    parts = _parts(loss_fn, *eqx.partition(model, wrt), state, args, has_aux, has_rng)
    check_model(parts, batch, has_aux)


def upgrade_filter_spec(file: Any, leaf: Any) -> Any:
    """The `filter_spec` with which `eqx.tree_deserialise_leaves` reads a file of any release.

    Release 0.2 stored empty arrays for the basis of a vector or of a layer with one output. A state
    or a posterior now has zeros there, and Equinox refuses another shape.

    Args:
        file: The open file.
        leaf: The template's next leaf.

    Examples:
        >>> import io, equinox as eqx
        >>> opt_state, file = vo.vogn(1e-3, 100, rank=2).init(jnp.ones((4, 1))), io.BytesIO()
        >>> eqx.tree_serialise_leaves(file, opt_state)
        >>> _ = file.seek(0)
        >>> found = eqx.tree_deserialise_leaves(file, opt_state, vo.equinox.upgrade_filter_spec)
        >>> bool(eqx.tree_equal(found, opt_state))
        True
    """
    found = eqx.default_deserialise_filter_spec(file, leaf)
    if eqx.is_array(found) and unit_axis_shape(found.shape) == leaf.shape:
        return (np if isinstance(leaf, np.ndarray) else jnp).zeros(leaf.shape, found.dtype)
    return found


def _parts(
    loss_fn: Callable[..., Any],
    params: Tree,
    rest: Tree,
    state: eqx.nn.State | None,
    args: tuple[Any, ...],
    has_aux: bool,
    has_rng: bool,
) -> Parts:
    def run(parts: Parts, batch: Tree, key: jax.Array, axes: Axes) -> tuple[Any, Tree]:
        rest, args = parts.constants
        model, args = _with_axes((eqx.combine(parts.params, rest), args), axes)
        keywords = {"key": key} if has_rng else {}
        if parts.state is None:
            result = loss_fn(model, batch, *args, **keywords)
            if any(map(_is_state, jax.tree.leaves(result, is_leaf=_is_state))):
                raise TypeError(
                    "loss_fn returned an eqx.nn.State, which would be averaged as aux. Pass the "
                    "state by keyword, as state=, and return it last from the loss."
                )
            return result, None
        # Equinox uses a state up when it is set, so the loss gets a copy.
        copy = jax.tree.map(lambda x: x, parts.state)
        result = loss_fn(model, batch, *args, state=copy, **keywords)
        if not (isinstance(result, tuple) and len(result) == 2 + has_aux and _is_state(result[-1])):
            wanted = "(loss, aux, state)" if has_aux else "(loss, state)"
            raise TypeError(f"Given state=, loss_fn must return {wanted}.")
        return result[:2] if has_aux else result[0], result[-1]

    return Parts(run, params, state, (rest, args), holds_key(args))


def _evaluate(rest: Tree, state: Any, params: Tree, /, *inputs: Any, **keywords: Any) -> Tree:
    model = eqx.nn.inference_mode(eqx.combine(params, rest))

    def one(*example: Any) -> Tree:
        if state is None:
            return model(*example, **keywords)
        return model(*example, jax.tree.map(lambda x: x, state), **keywords)[0]

    return eqx.filter_vmap(one)(*inputs)


def _network(build: Any) -> Network:
    if isinstance(build, eqx.Module | tuple):
        build = Partial(_given, build)
    return Network(*(Partial(fn, build) for fn in (_init_model, _run_model, _evaluate_model)))


def _given(model: Tree, key: jax.Array) -> Tree:
    return model


def _built(build: Any, key: jax.Array) -> tuple[Tree, Any]:
    built = build(key)
    return built if isinstance(built, tuple) else (built, None)


def _init_model(build: Any, key: jax.Array, x: Tree) -> tuple[Tree, Tree]:
    model, state = _built(build, key)
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    return params, jax.tree.leaves((eqx.filter(rest, eqx.is_array), state))


def _run_model(build: Any, params: Tree, arrays: Any, x: Tree, key: Any, axes: Axes | None) -> Any:
    """The outputs and the new arrays of the state. Without `axes` it runs in inference mode."""
    # The compiler drops the weights of the new model, which gives only its structure.
    model, state = _built(build, key)
    like, rest = eqx.partition(model, eqx.is_inexact_array)
    fixed, state = unflatten_like((eqx.filter(rest, eqx.is_array), state), arrays or [])
    model = eqx.combine(unflatten_like(like, jax.tree.leaves(params)), fixed, rest)
    norms = filter(_is_batch_norm, jax.tree.leaves(model, is_leaf=_is_batch_norm))
    name = next((axis_tuple(norm.axis_name)[0] for norm in norms), None)
    model = _with_axes(eqx.nn.inference_mode(model, axes is None), axes or ())
    takes_key = "key" in inspect.signature(type(model).__call__).parameters

    def one(example: Tree, key: jax.Array) -> tuple[Tree, Any]:
        keywords = {"key": key} if takes_key else {}
        if state is None:
            return model(example, **keywords), None
        return model(example, jax.tree.map(lambda x: x, state), **keywords)

    keys = jax.random.split(key, jax.tree.leaves(x)[0].shape[0])
    outputs, moved = jax.vmap(one, out_axes=(0, None), axis_name=name)(x, keys)
    return outputs, jax.tree.leaves((fixed, moved))


def _evaluate_model(build: Any, params: Tree, arrays: Any, x: Tree) -> Tree:
    return _run_model(build, params, arrays, x, jax.random.key(0), None)[0]


def _with_axes(tree: Tree, axes: Axes) -> Tree:
    """`tree` with each BatchNorm in it averaging over `axes` too."""

    def widen_norm(node: Any) -> Any:
        if not _is_batch_norm(node):
            return node
        own = axis_tuple(node.axis_name)
        if BATCH_AXIS in own:
            raise ValueError(
                "BatchNorm's axis_name must be that of the loss's own vmap, such as 'batch'. "
                "vogn_optax.BATCH_AXIS is for a one-example loss, and this adapter adds it itself."
            )
        return eqx.tree_at(lambda norm: norm.axis_name, node, tuple(dict.fromkeys(own + axes)))

    return jax.tree.map(widen_norm, tree, is_leaf=_is_batch_norm)


def _is_batch_norm(node: Any) -> bool:
    return isinstance(node, eqx.nn.BatchNorm)


def _is_state(node: Any) -> bool:
    return isinstance(node, eqx.nn.State)
