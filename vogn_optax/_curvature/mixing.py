"""Finds a batched loss whose examples affect one another, while a step is being traced.

Run one example at a time, such a loss would silently train another model. Reading its trace costs
next to nothing, and clears nearly every loss. One that looks suspicious is then tried on made-up
numbers, so that no harmless one is refused.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._curvature.inputs import batch_size
from vogn_optax._jaxpr.walk import as_function, inner_jaxprs
from vogn_optax._util.trees import Tree, is_traced

# A prime number of examples, so that any axis that it divides comes from the batch.
_MARK = 1009
_LINEAR = frozenset(
    [
        "add",
        "add_any",
        "sub",
        "neg",
        "copy",
        "convert_element_type",
        "reduce_sum",
        "reshape",
        "broadcast_in_dim",
        "squeeze",
        "concatenate",
        "stack",
        "transpose",
        "slice",
        "pvary",
    ]
)
_REORDERING = frozenset(["rev", "sort", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"])
_SHIFTING = frozenset(["slice", "pad", "reduce_window_sum", "reduce_window_max", "fft"])
_TRIALS = 4


def check_separate_examples(
    loss_fn: Callable[[Tree], Any], batch: Tree, *, is_strict: bool, device_axes: Sequence[Any]
) -> None:
    """Raises unless `loss_fn(batch)` is a sum over examples, but for statistics over `BATCH_AXIS`.

    Unless `is_strict`, the examples may share a normaliser, such as the batch's count of tokens.
    """
    if batch_size(batch) == 1:
        return
    for axis in device_axes:
        loss_fn = functools.partial(with_lone_axis, axis, loss_fn)

    if _is_suspicious(loss_fn, _resized(batch, 0, _MARK), is_strict) and not _is_additive(
        loss_fn, _resized(batch, 0, 2, 2), is_strict
    ):
        on_tokens = (
            " Sum over an example's tokens before the mean over examples, or keep a mean over all "
            "the tokens and wrap your own optimizer in track_posterior."
        )
        raise ValueError(
            "The examples of a batch affect one another in this loss, so they have no gradients "
            "of their own. Write a statistic over the batch as lax.pmean(x.mean(0), "
            "vogn_optax.BATCH_AXIS), and give each example of a contrastive loss its own negatives."
            + on_tokens
            * is_strict
        )


def is_plainly_separable(loss_fn: Callable[[Tree], Any], batch: Tree, axis: int = 0) -> bool:
    """Whether the trace shows that `axis` may have any length, and that its entries never meet."""
    try:
        return not _is_suspicious(loss_fn, _resized(batch, axis, _MARK), is_strict=False)
    except Exception:  # A model may refuse a shape in any way.
        return False


def with_lone_axis(name: Any, fn: Callable[..., Tree], *operands: Tree) -> Tree:
    """`fn(*operands)` under an axis of size 1, so that a collective over it changes nothing."""
    return jax.vmap(lambda: fn(*operands), axis_size=1, axis_name=name, out_axes=None)()


def _resized(batch: Tree, axis: int, *lengths: int) -> Tree:
    def resized(x: Any) -> jax.ShapeDtypeStruct:
        shape = *np.shape(x)[:axis], *lengths, *np.shape(x)[axis + 1 :]
        return jax.ShapeDtypeStruct(shape, jax.typeof(x).dtype)

    return jax.tree.map(resized, batch)


def _is_suspicious(loss_fn: Callable[[Tree], Any], shapes: Tree, is_strict: bool) -> bool:
    reader = _Reader(is_strict)
    reader.read(jax.make_jaxpr(loss_fn, axis_env=[(BATCH_AXIS, 2)])(shapes), [])
    return reader.is_suspicious


class _Reader:
    """Follows the values that are pooled over the batch, and notes any use but their sum."""

    def __init__(self, is_strict: bool):
        self.is_suspicious, self._is_strict = False, is_strict

    def read(self, jaxpr: Any, given: Sequence[bool]) -> list[bool]:
        """Which outputs are pooled, given that of the last inputs."""
        body = getattr(jaxpr, "jaxpr", jaxpr)
        pooled = {id(v) for v, flag in zip(body.invars[::-1], given[::-1], strict=False) if flag}
        for eqn in body.eqns:
            flags = self._equation(eqn, [id(v) in pooled for v in eqn.invars])
            pooled |= {id(v) for v, flag in zip(eqn.outvars, flags, strict=True) if flag}
        return [id(v) in pooled for v in body.outvars]

    def _equation(self, eqn: Any, pooled: list[bool]) -> list[bool]:
        name, params = eqn.primitive.name, eqn.params
        inputs, outputs = ([_batch_axes(v) for v in side] for side in (eqn.invars, eqn.outvars))
        if name.startswith(("psum", "pmax", "pmin")) and BATCH_AXIS in params["axes"]:
            return [False] * len(outputs)
        if bodies := inner_jaxprs(eqn):
            found = [self.read(body, pooled) for body in bodies]
            self.is_suspicious |= params.get("length") == _MARK
            if len(found) == 1 and len(found[0]) == len(outputs):
                return found[0]
        elif any(pooled):
            is_scaling = (name == "mul" and not all(pooled)) or (name == "div" and not pooled[1])
            is_linear = name in _LINEAR or is_scaling
            self.is_suspicious |= any(outputs) or (self._is_strict and not is_linear)
        if name in _REORDERING:
            moved = params.get("dimensions", [params.get("dimension", params.get("axis"))])
            self.is_suspicious |= bool(set(inputs[0]) & set(moved))
        if name == "gather":
            self.is_suspicious |= any(
                params["slice_sizes"][axis] < _MARK
                for axis in set(inputs[0]) - set(params["dimension_numbers"].operand_batching_dims)
            )
        if name == "conv_general_dilated":
            self.is_suspicious |= bool(set(inputs[0]) & set(params["dimension_numbers"][0][1:]))
        if name in _SHIFTING and inputs[0] and not outputs[0]:
            self.is_suspicious = True
        self.is_suspicious |= any(len(axes) > 1 for axes in outputs)
        return [not axes and (any(pooled) or any(inputs)) for axes in outputs]


def _batch_axes(variable: Any) -> list[int]:
    shape = getattr(variable.aval, "shape", ())
    return [axis for axis, size in enumerate(shape) if size and size % _MARK == 0]


def _is_additive(loss_fn: Callable[[Tree], Any], shapes: Tree, is_strict: bool) -> bool:
    """Whether f(a, b) + f(c, d) = f(a, d) + f(c, b), with statistics over all four examples."""
    traced = jax.make_jaxpr(jax.vmap(loss_fn, axis_name=BATCH_AXIS))(shapes)
    arrays = *traced.consts, *jax.tree.leaves(shapes)
    is_half = any(x.dtype.itemsize == 2 for x in (*arrays, *traced.out_avals))
    tolerance, rng = 0.03 if is_half else 1e-4, np.random.default_rng(0)
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        constants = [_made_up(rng, x) if is_traced(x) else x for x in traced.consts]
        losses = jax.jit(as_function(traced), out_shardings=_on_devices(traced.out_avals[0]))
        for trial in range(_TRIALS):
            leaves = [_examples(rng, x, trial, is_strict) for x in jax.tree.leaves(shapes)]
            swapped = [np.stack([x[:, 0], x[::-1, 1]], 1) for x in leaves]
            one, other = (np.asarray(losses(constants, xs)[0], float) for xs in (leaves, swapped))
            if abs(one.sum() - other.sum()) > tolerance * np.abs([one, other]).mean():
                return False
    return True


def _on_devices(result: Any) -> jax.NamedSharding | None:
    """A program whose types name an Explicit mesh compiles only for as many devices."""
    mesh = result.sharding.mesh
    if not mesh.explicit_axes or mesh.manual_axes:
        return None
    devices = np.reshape(jax.devices()[: mesh.size], mesh.axis_sizes)
    return jax.NamedSharding(jax.sharding.Mesh(devices, mesh.axis_names, mesh.axis_types), jax.P())


def _made_up(rng: np.random.Generator, like: Any) -> Any:
    """Weights of a usual size. A vector may be a scale or a variance, so it is positive."""
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0, dtype=like.dtype), like.shape)
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return rng.integers(2, size=like.shape).astype(like.dtype)
    if like.ndim < 2:
        return rng.uniform(0.5, 1, like.shape).astype(like.dtype)
    return (rng.standard_normal(like.shape, np.float32) * like.shape[-2] ** -0.5).astype(like.dtype)


def _examples(rng: np.random.Generator, like: Any, trial: int, is_strict: bool) -> np.ndarray:
    """Four examples' values. Unless `is_strict` they differ only in order, so masks count alike."""
    if jnp.issubdtype(like.dtype, jnp.floating):
        values = rng.uniform(-2 * (trial % 2), 2, like.shape)
    else:
        values = rng.choice([0, 1, -100] if trial % 2 else [0, 1], like.shape)
    if not is_strict:
        values = rng.permuted(np.tile(values[0, 0].ravel(), (4, 1)), axis=1).reshape(like.shape)
    return values.astype(like.dtype)
