"""VOGN for unmodified `flax.nnx` models, BatchNorm and dropout included.

Examples:
    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(3, 1, rngs=rngs), nnx.BatchNorm(1, rngs=rngs))
    >>> tx = vo.vogn(1e-3, data_size=4, deterministic=vo.nnx.batch_norm_mask(model))
    >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    >>> batch = jnp.eye(4, 3), jnp.ones((4, 1))
    >>> loss_fn = lambda model, batch: jnp.mean((model(batch[0]) - batch[1]) ** 2) / 2
    >>> vo.nnx.check_loss(loss_fn, model, batch)
    >>> loss = vo.nnx.make_train_step(loss_fn)(jax.random.key(1), model, optimizer, batch)
    >>> vo.nnx.predict(jax.random.key(2), model, optimizer, batch[0], num_samples=5).shape
    (5, 4, 1)
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.tree_util import Partial
from jax.typing import ArrayLike

from vogn_optax._curvature.api import Moments
from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._fit.api import fit_network
from vogn_optax._fit.options import FitOptions
from vogn_optax._models.flax_modes import batch_norm_over, beside_statistics, evaluation_mode
from vogn_optax._models.modules import mode_keywords
from vogn_optax._models.network import Network
from vogn_optax._optimizer.posterior import posterior
from vogn_optax._prediction.fitted import Fitted, read_fitted
from vogn_optax._prediction.predict import predict_once
from vogn_optax._training.adapter import Axes, Parts, check_model, holds_key, model_estimator
from vogn_optax._training.compiled import CompiledStep, jit_around_constants
from vogn_optax._training.estimator import Options
from vogn_optax._training.step import take_step
from vogn_optax._util.devices import AxisName
from vogn_optax._util.trees import Tree, by_path, is_hijax, unflatten_like

__all__ = [
    "apply_fn",
    "batch_loss",
    "batch_norm_mask",
    "check_loss",
    "fit",
    "load",
    "make_train_step",
    "predict",
]

# Weights that are not trained stay as they are, and so do random streams.
_CONSTANT = (nnx.Param, nnx.RngState)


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
) -> Callable[..., Any]:
    """One jitted step that updates a model and its `nnx.Optimizer` in place.

    Running statistics move once, whatever `num_samples` is. Dropout draws from the step's key,
    differently for each example, and the model's own random streams stay as they are. The
    keywords are those of `vogn_optax.linen.make_train_step`.

    Args:
        loss_fn: `loss_fn(model, batch, *args)`, the mean over a batch of each example's negative
            log-likelihood. For sequences that is `(token_losses * mask).sum(-1).mean()`.
            `args` may hold NNX objects, such as `nnx.Rngs`, which are treated as the model is.

    Returns:
        `step(key, model, optimizer, batch, *args, weights=None)`, which gives the loss, or
        `(loss, aux)` with `has_aux`. The module's example shows it in use.
    """
    estimate = model_estimator(Options.among(locals()), has_aux, batched_aux, sync_batch_norm)

    def step(
        key: Any,
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        batch: Tree,
        *args: Any,
        weights: Any = None,
    ) -> Any:
        parts = _split(loss_fn, model, optimizer.wrt, args)

        def update(tx: Any, m: Moments, **extra_args: Any) -> None:
            nnx.update(model, m.aux.state["model"])
            nnx.update(args, m.aux.state["args"])
            own, optimizer.tx = optimizer.tx, tx
            optimizer.update(model, m.grad, **extra_args)
            optimizer.tx = own

        operands = key, parts.params, optimizer.opt_state, batch, parts
        _, m = take_step(estimate, optimizer.tx, update, *operands, weights=weights)
        return m.aux.result

    jitted = nnx.jit(step, donate_argnums=(1, 2) if donate else ())
    return CompiledStep(jitted, batch_position=3, mesh=mesh, call=_in_place(step, donate))


def batch_loss(loss_fn: Callable[..., Any], model: nnx.Module, *args: Any) -> Callable[..., Any]:
    """The `batch_loss=` that `track_posterior` needs, in a training step of your own.

    It runs `loss_fn(model, batch, *args)` on copies, so running statistics, metrics and random
    streams stay as they are.

    Examples:
        >>> from flax import nnx
        >>> model, batch = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), jnp.eye(3)
        >>> optimizer = nnx.Optimizer(model, vo.track_posterior(optax.sgd(0.1), 3), wrt=nnx.Param)
        >>> loss_fn = lambda model, batch: jnp.mean(model(batch) ** 2) / 2
        >>> grads, loss = nnx.grad(loss_fn)(model, batch), vo.nnx.batch_loss(loss_fn, model)
        >>> _ = optimizer.update(model, grads, batch_loss=loss, batch=batch)
    """
    graph, state = nnx.split(_without_hijax((model, args)))
    state = jax.tree.map(lambda x: x, state)

    def of_params(params: Tree, batch: Tree) -> Any:
        model, args = nnx.merge(graph, state, copy=True)
        nnx.update(model, params)
        with batch_norm_over((BATCH_AXIS,), model, args), nnx.var_defaults(hijax=False):
            return loss_fn(model, batch, *args)

    return of_params


def predict(
    key: Any,
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    /,
    *inputs: Any,
    q: Any = None,
    **options: Any,
) -> Tree:
    """Predicts under the model's posterior, in evaluation mode. It compiles once for each shape.

    Args:
        key: A random key.
        model: The model. It is not changed, and stays in the mode that it is in.
        optimizer: Its optimizer.
        *inputs: The model's inputs.
        q: A posterior to use instead of the current one, such as the one from `calibrate`.
        **options: `num_samples` (32 by default), `temperature`, which divides the outputs, and the
            keywords of `vogn_optax.predict`. Any other keyword goes to the model.

    Returns:
        The model's outputs with a leading sample axis, or their average with `average=`.
    """
    _check_optimizer(optimizer)
    q = posterior(optimizer.opt_state, nnx.state(model, optimizer.wrt)) if q is None else q
    return predict_once(key, q, apply_fn(model, wrt=optimizer.wrt), inputs, **options)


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
    """`vogn_optax.fit` for a module's `nnx.Param`s. Each member has its own running statistics.

    `build(rngs)` makes the module from an `nnx.Rngs`. A module in its place is taken as pretrained:
    all members start from its weights, and it is not changed. It is called as in `linen.fit`.

    Examples:
        >>> from flax import nnx
        >>> x, likelihood = jnp.linspace(-1, 1, 16)[:, None], vo.likelihoods.Bernoulli()
        >>> build = lambda rngs: nnx.Linear(1, 1, rngs=rngs)
        >>> fitted = vo.nnx.fit(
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
    model: nnx.Module, /, *, wrt: nnx.filterlib.Filter = nnx.Param, **keywords: Any
) -> Callable[..., Tree]:
    """The model as `fn(params, *inputs)`, for `vogn_optax.calibrate` and `vogn_optax.predict`.

    It runs a copy of the model, after `eval()`.

    Args:
        model: The model, whose present running statistics and frozen weights the function keeps.
        wrt: The filter that `nnx.Optimizer` is given. `params` is like `nnx.state(model, wrt)`.
        **keywords: Keywords for every call of the model.
    """
    graph, *states = nnx.split(_without_hijax(model), wrt, ...)
    return Partial(_evaluate, graph, jax.tree.map(lambda x: x, states[1]), **keywords)


def batch_norm_mask(model: nnx.Module, *, wrt: nnx.filterlib.Filter = nnx.Param) -> Tree:
    """The `deterministic` mask that leaves BatchNorm's scale and bias without prior or noise.

    Args:
        model: The model.
        wrt: The filter that `nnx.Optimizer` is given.

    Returns:
        A tree like `nnx.state(model, wrt)`.

    Examples:
        >>> from flax import nnx
        >>> jax.tree.leaves(vo.nnx.batch_norm_mask(nnx.BatchNorm(3, rngs=nnx.Rngs(0))))
        [True, True]
    """
    # Running statistics mark a BatchNorm, whether it is NNX's or linen's behind the bridge.
    statistics = by_path(nnx.as_pure(nnx.state(model, nnx.BatchStat))).keys()
    params = nnx.as_pure(nnx.state(model, wrt))
    return beside_statistics(params, statistics)


def check_loss(
    loss_fn: Callable[..., Any],
    model: nnx.Module,
    batch: Tree,
    *args: Any,
    has_aux: bool = False,
    wrt: nnx.filterlib.Filter = nnx.Param,
) -> None:
    """Raises unless running the model one example at a time gives the batched loss and gradient.

    It catches hand-written batch statistics, and a loss that is not a mean over examples. It
    cannot tell a mean over an example's tokens from the sum that a likelihood needs.

    Args:
        loss_fn: As for `make_train_step`.
        model: The model, with dropout turned off. It is not changed.
        batch: Two real examples or more.
        *args: Further arguments of the loss.
        has_aux: As for `make_train_step`.
        wrt: The filter that `nnx.Optimizer` is given.

    Raises:
        ValueError: If they differ. The module's example shows a check that passes.
    """
    check_model(_split(loss_fn, _without_hijax(model), wrt, _without_hijax(args)), batch, has_aux)


def _split(
    loss_fn: Callable[..., Any], model: nnx.Module, wrt: nnx.filterlib.Filter, args: tuple[Any, ...]
) -> Parts:
    graph, *states = nnx.split(model, wrt, nnx.RngKey, _CONSTANT, ...)
    params, keys, frozen, state = states
    args_graph, *states = nnx.split(args, nnx.RngKey, _CONSTANT, nnx.Variable, ...)
    args_keys, args_fixed, args_state, args_arrays = states

    def run(parts: Parts, batch: Tree, key: jax.Array, axes: Axes) -> tuple[Any, Tree]:
        streams, frozen, args_constants = parts.constants
        keys, args_keys = _fresh_keys(key, streams)
        model = nnx.merge(graph, parts.params, keys, frozen, parts.state["model"], copy=True)
        args = nnx.merge(args_graph, args_keys, *args_constants, parts.state["args"], copy=True)
        with batch_norm_over(axes, model, args), nnx.var_defaults(hijax=False):
            result = loss_fn(model, batch, *args)
        return result, {"model": nnx.state(model), "args": nnx.state(args)}

    constants = (keys, args_keys), frozen, (args_fixed, args_arrays)
    return Parts(
        run, params, {"model": state, "args": args_state}, constants, holds_key(args_arrays)
    )


def _network(build: Any) -> Network:
    if isinstance(build, nnx.Module):
        build = Partial(_copy, *nnx.split(build))
    return Network(*(Partial(fn, build) for fn in (_init_module, _train_module, _evaluate_module)))


def _copy(graph: Any, state: Tree, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.merge(graph, state, copy=True)


def _arrays(model: nnx.Module) -> tuple[Tree, Tree]:
    params, _, state = nnx.state(model, nnx.Param, nnx.RngState, ...)
    return nnx.as_pure(params), nnx.as_pure(state)


def _rebuilt(build: Any, params: Tree, state: Tree, key: jax.Array) -> nnx.Module:
    """A new module with these arrays. The compiler drops those that it was built with."""
    model = build(nnx.Rngs(key))
    nnx.update(model, params, state or {}, _fresh_keys(key, nnx.state(model, nnx.RngKey)))
    return model


def _init_module(build: Any, key: jax.Array, x: Tree) -> tuple[Tree, Tree]:
    return _arrays(build(nnx.Rngs(key)))


def _train_module(build: Any, params: Tree, state: Tree, x: Tree, key: Any, axes: Axes) -> Any:
    model = _rebuilt(build, params, state, key)
    model.train()
    with batch_norm_over(axes, model):
        return model(x, **mode_keywords(model, True)), _arrays(model)[1]


def _evaluate_module(build: Any, params: Tree, state: Tree, x: Tree) -> Tree:
    model = _rebuilt(build, params, state, jax.random.key(0))
    with evaluation_mode(model):
        return model(x, **mode_keywords(model, False))


def _evaluate(graph: Any, rest: Tree, params: Tree, /, *inputs: Any, **keywords: Any) -> Tree:
    model = nnx.merge(graph, params, rest, copy=True)
    with evaluation_mode(model):
        return model(*inputs, **keywords)


def _in_place(step: Callable[..., Any], donate: bool) -> Callable[..., Any]:
    """`nnx.jit(step)`, but frozen weights are no outputs, so they are not copied at each step."""

    def split(nodes: Any) -> Any:
        is_trained = nnx.filterlib.to_predicate(nodes[1].wrt)

        def can_change(path: Any, leaf: Any) -> bool:
            if path[0] == 0 and is_trained(path[1:], leaf):
                return True
            is_state = path[0] != 2 or isinstance(leaf, nnx.Variable)
            return is_state and not isinstance(leaf, _CONSTANT)

        return nnx.split(nodes, can_change, ...)

    def apart(changing: Tree, fixed: Tree, graph: Any, key: Any, batch: Tree, weights: Any) -> Any:
        model, optimizer, args = nodes = nnx.merge(graph, changing, fixed, copy=True)
        return (step(key, model, optimizer, batch, *args, weights=weights), split(nodes)[1]), None

    advance = jit_around_constants(apart, donate)

    def call(
        key: Any, model: Any, optimizer: Any, batch: Tree, *args: Any, weights: Any = None
    ) -> Any:
        _check_optimizer(optimizer)
        # NNX would keep a Python number in the graph, and so compile anew for each value.
        args = jax.tree.map(lambda x: x if _is_node(x) else jnp.asarray(x), args, is_leaf=_is_node)
        graph, changing, fixed = split((model, optimizer, args))
        (result, changed), _ = advance(*_ordinary((changing, fixed)), graph, key, batch, weights)
        olds, news = (jax.tree.leaves(state, is_leaf=_is_node) for state in (changing, changed))
        if all(map(_is_node, olds)):
            # The state holds the model's own variables, so no second walk of the graph is needed.
            for old, new in zip(olds, news, strict=True):
                old.update_from_state(new)
        else:
            nnx.update((model, optimizer, args), changed)
        return result

    return call


def _ordinary(state: Tree) -> Tree:
    """Hijax variables as ordinary ones, since a trace must not hold reads and writes of them."""

    def copied(x: Any) -> Any:
        return x.type.from_metadata(x.get_raw_value(), x.get_metadata() | {"hijax": False})

    if not any(map(is_hijax, jax.tree.leaves(state, is_leaf=_is_node))):
        return state
    return jax.tree.map(lambda x: copied(x) if is_hijax(x) else x, state)


def _without_hijax(node: Any) -> Any:
    graph, state = nnx.split(node)
    return nnx.merge(graph, _ordinary(state))


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _fresh_keys(key: jax.Array, streams: Tree) -> Tree:
    fresh = [
        jax.random.split(jax.random.fold_in(key, index), old.shape)
        for index, old in enumerate(jax.tree.leaves(streams))
    ]
    return unflatten_like(streams, fresh)


def _check_optimizer(optimizer: nnx.Optimizer) -> None:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"optimizer must be an nnx.Optimizer, got {type(optimizer).__name__}. Create it with "
            "nnx.Optimizer(model, tx, wrt=nnx.Param), and pass it right after the model."
        )
