"""Reads the trace of a marked loss, and runs it with its placeholders filled."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._curvature.rewrite import jaxprs
from vogn_optax._distributions.marking import COUNTERS, GAIN, MARKING
from vogn_optax._jaxpr.linearity import is_linear_model
from vogn_optax._jaxpr.placeholders import placeholder_name
from vogn_optax._jaxpr.walk import (
    bind,
    called_jaxpr,
    interpret,
    primitives,
    scan_counts,
    walk,
    walk_equation,
    without_dead_code,
)
from vogn_optax._util.trees import Tree

_SCRAMBLERS = np.array([0x9E3779B1, 0x85EBCA6B], np.uint32)


class Traits(NamedTuple):
    """What a loss does, as far as that decides how to measure it."""

    names_likelihood: bool
    has_convolution: bool
    has_float16: bool
    has_bfloat16: bool
    mixes_examples: bool
    is_linear: bool


class MarkedTrace:
    """A loss of weights and data, traced with marking on. `size` binds `BATCH_AXIS`."""

    def __init__(self, fn: Callable[..., jax.Array], *operands: Tree, size: int | None = None):
        with MARKING(True):
            axes = [] if size is None else [(BATCH_AXIS, size)]
            self._jaxpr = jax.make_jaxpr(fn, axis_env=axes)(*operands)
        self._num_weights = len(jax.tree.leaves(operands[0]))
        self.num_calls = sum(placeholder_name(eqn) == COUNTERS for eqn in walk(self._jaxpr))

    def traits(self) -> Traits:
        """Its traits. A likelihood that only `aux` reads does not count."""
        used, _ = without_dead_code(self._jaxpr)
        outputs = (var.aval for eqn in walk(used) for var in eqn.outvars)
        return Traits(
            any(map(placeholder_name, walk(used))),
            jaxprs.has_convolution(used),
            jaxprs.has_float16(used),
            any(getattr(aval, "dtype", None) == jnp.bfloat16 for aval in outputs),
            jaxprs.mixes_examples(used),
            is_linear_model(self._jaxpr, self._num_weights),
        )

    def __call__(
        self, key: jax.Array, gain: jax.Array, counters: jax.Array, *operands: Tree
    ) -> jax.Array:
        """Its value, with a row of `counters` for each call of `nll`, and a new key at each run."""
        words = _branched(jax.random.key_data(key)[:2], 0)
        given = {GAIN: gain, COUNTERS: counters}
        (value,) = _run(self._jaxpr, words, given, jax.tree.leaves(operands))
        return value


def _run(jaxpr: Any, words: jax.Array, given: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
    numbers, first_row = itertools.count(), 0

    def rule(eqn: Any, operands: list[Any]) -> list[Any]:
        nonlocal first_row
        number, names = next(numbers), list(map(placeholder_name, walk_equation(eqn)))
        if not any(names):
            return bind(eqn, operands)
        own = given | {COUNTERS: given[COUNTERS][first_row:]}
        first_row += names.count(COUNTERS)
        return _filled(eqn, _branched(words, number), own, operands)

    return interpret(jaxpr, inputs, rule)


def _filled(eqn: Any, words: jax.Array, given: dict[str, Any], operands: list[Any]) -> list[Any]:
    """The results of a placeholder, or of an equation that holds some."""
    primitive, params = eqn.primitive, eqn.params
    if name := placeholder_name(eqn):
        (empty,) = operands
        value = given[name] if name in given else _branched(words, _numbered(*empty.shape[:-1]))
        value = value[0] if name == COUNTERS else value
        return [0 * empty + jnp.broadcast_to(value.astype(empty.dtype), empty.shape)]
    bodies = [
        lambda words, *inputs, jaxpr=jaxpr: _run(jaxpr, words, given, inputs)
        for jaxpr in params.get("branches") or [called_jaxpr(eqn)]
    ]
    if primitive is lax.cond_p:
        return lax.switch(operands[0], bodies, words, *operands[1:])
    if primitive is lax.scan_p:
        return _scan(eqn, bodies[0], words, operands)
    if primitive is primitives.remat_p:
        options = {"policy": params["policy"], "prevent_cse": bool(params["prevent_cse"])}
        return jax.checkpoint(bodies[0], **options)(words, *operands)
    if primitive is lax.while_p or primitive.name == "shard_map":
        raise ValueError(
            f"The loss calls likelihood.nll inside a {primitive.name}, where its curvature cannot "
            "be taken. Return the outputs from there, and call nll on them outside."
        )
    return bodies[0](words, *operands)


def _scan(eqn: Any, body: Callable[..., Any], words: jax.Array, operands: list[Any]) -> list[Any]:
    params, (n_consts, n_carries) = eqn.params, scan_counts(eqn)
    consts, rest = operands[:n_consts], operands[n_consts:]

    def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(sliced[0], *consts, *carry, *sliced[1:])
        return results[:n_carries], results[n_carries:]

    stacks = [_branched(words, _numbered(params["length"])), *rest[n_carries:]]
    options = {name: params[name] for name in ("reverse", "unroll")}
    carry, stacked = lax.scan(step, rest[:n_carries], stacks, **options)
    return [*carry, *stacked]


def _branched(words: jax.Array, numbers: Any) -> jax.Array:
    """Other key words for each of `numbers`. Threefry needs its keys to differ and no more.

    `fold_in` would do, but each call of it takes long to compile.
    """
    return (words + np.uint32(1) + np.asarray(numbers, np.uint32)[..., None]) * _SCRAMBLERS


def _numbered(*shape: int) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)
