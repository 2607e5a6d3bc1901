"""Changes how Flax's layers behave for a while, in linen, in NNX, and across their bridge."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Set
from typing import Any

import flax.linen as nn

from vogn_optax._util.devices import axis_tuple
from vogn_optax._util.trace_mode import TRACE_MODE
from vogn_optax._util.trees import Path, Tree, by_path, unflatten_like

_EVALUATION_FLAGS = {
    nn.BatchNorm: "use_running_average",
    nn.Dropout: "deterministic",
    nn.MultiHeadDotProductAttention: "deterministic",
}


@contextlib.contextmanager
def batch_norm_over(axes: tuple[Any, ...], *nnx_copies: Any) -> Iterator[None]:
    """Inside this context, BatchNorm also averages over `axes`.

    That holds for every linen module, for the NNX modules that linen wraps, and for
    `nnx_copies`, which are changed for good.
    """
    if not axes:
        yield
        return

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        changes: dict[str, Any] = {}
        if context.method_name == "__call__" and isinstance(module, nn.BatchNorm):
            _refuse_mask(kwargs)
            changes["axis_name"] = _joined_axes(module, axes)
        elif context.method_name == "__call__" and _wraps_nnx(module):
            build = module.nnx_class
            changes["nnx_class"] = lambda *a, **k: _with_axes(build(*a, **k), axes)
        with _replaced_fields(module, changes):
            return call(*args, **kwargs)

    if nnx_copies:
        _with_axes(nnx_copies, axes)
    with TRACE_MODE(axes), nn.intercept_methods(intercept):
        yield


@contextlib.contextmanager
def evaluation_mode(*nnx_copies: Any) -> Iterator[None]:
    """Inside this context, Flax's dropout is off and its BatchNorm uses its running statistics.

    It reaches the same modules as `batch_norm_over`.
    """

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        changes: dict[str, Any] = {}
        flags = [flag for kind, flag in _EVALUATION_FLAGS.items() if isinstance(module, kind)]
        if context.method_name == "__call__" and flags:
            # The flag may be a field or an argument, and Flax refuses to have both.
            bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
            if bound.arguments.get(flags[0]) is None:
                changes[flags[0]] = True
            else:
                bound.arguments[flags[0]] = True
                args, kwargs = bound.args, bound.kwargs
        elif context.method_name == "__call__" and _wraps_nnx(module):
            build = module.nnx_class
            changes["nnx_class"] = lambda *a, **k: _evaluating(build(*a, **k))
        with _replaced_fields(module, changes):
            return call(*args, **kwargs)

    for copy in nnx_copies:
        _evaluating(copy)
    with TRACE_MODE("evaluation"), nn.intercept_methods(intercept):
        yield


def beside_statistics(params: Tree, statistics: Set[Path]) -> Tree:
    """For each leaf of `params`, whether its module keeps a running mean and variance."""
    flags = [{(*path[:-1], "mean"), (*path[:-1], "var")} <= statistics for path in by_path(params)]
    return unflatten_like(params, flags)


@contextlib.contextmanager
def _replaced_fields(module: nn.Module, changes: dict[str, Any]) -> Iterator[None]:
    # Modules are frozen, and a bound one cannot be cloned without losing its variables.
    originals = {name: getattr(module, name) for name in changes}
    vars(module).update(changes)
    try:
        yield
    finally:
        vars(module).update(originals)


def _wraps_nnx(module: nn.Module) -> bool:
    # NNX is slow to load and reads JAX's internals, so it can fail where linen works.
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(module, nnx.bridge.ToLinen)


def _evaluating(model: Any) -> Any:
    from flax import nnx

    model.eval()
    # `nnx.view` would do this to a copy.
    for _, layer in nnx.iter_graph(model):
        if hasattr(layer, "set_view"):
            known = inspect.signature(layer.set_view).parameters
            takes_any = any(p.kind is p.VAR_KEYWORD for p in known.values())
            if flags := {f: True for f in _EVALUATION_FLAGS.values() if takes_any or f in known}:
                layer.set_view(**flags)
    return model


def _with_axes(node: Any, axes: tuple[Any, ...]) -> Any:
    from flax import nnx

    norms: list[Any] = [part for _, part in nnx.iter_graph(node) if isinstance(part, nnx.BatchNorm)]
    for norm in norms:
        norm.axis_name = _joined_axes(norm, axes)
        norm.__class__ = _refusing_masks(norm.__class__)
    return node


def _joined_axes(norm: Any, axes: tuple[Any, ...]) -> tuple[Any, ...]:
    if norm.axis_index_groups is not None:
        raise ValueError(
            "BatchNorm with axis_index_groups is not supported. Give the groups a mesh axis of "
            "their own, and name it in axis_name."
        )
    return tuple(dict.fromkeys((*axes, *axis_tuple(norm.axis_name))))


def _refuse_mask(kwargs: dict[str, Any]) -> None:
    if kwargs.get("mask") is not None:
        raise ValueError(
            "BatchNorm with mask= cannot be run one example at a time: it would weight every "
            "example alike. Mark padded examples with weights= instead. For padded tokens, use "
            "LayerNorm, or write the masked statistics with lax.pmean over vogn_optax.BATCH_AXIS."
        )


@functools.cache
def _refusing_masks(base: Any) -> Any:
    class Guarded(base):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            _refuse_mask(kwargs)
            return super().__call__(*args, **kwargs)

    return Guarded
