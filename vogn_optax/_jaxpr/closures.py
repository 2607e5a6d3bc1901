"""Compiled programs that never go stale.

`jax.jit` traces a function once, so it misses a later change to a global, an attribute or an array
that the function closes over. Here the function is traced anew, and a compiled program is used
again only if the jaxpr has the same equations.
"""

import dataclasses
import functools
import hashlib
import uuid
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from vogn_optax._jaxpr.walk import as_function, is_literal, open_jaxpr
from vogn_optax._util.jit_arrays import is_array, static_part
from vogn_optax._util.trees import Tree, is_traced, unflatten_like

# These parameters of an equation are functions that each trace makes anew. They say how to
# differentiate it, and do not change what it computes.
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class TraceKey:
    """Equal for two traces that compute the same. Among the arguments of `jit` it is static."""

    contents: Hashable
    jaxpr: Any = dataclasses.field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A jaxpr cannot be pickled. The copy equals no other key, so its function is traced anew.
        return TraceKey, (uuid.uuid4(),)


@dataclasses.dataclass(frozen=True)
class _ByIdentity:
    address: int
    value: Any = dataclasses.field(compare=False)  # While it lives, no other has its address.


def retracing_jit(fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """`jit_arrays(fn)`, but traced at every call, and compiled only if the jaxpr is a new one.

    The arrays that `fn` closes over are arguments of the program, so new values need no compiling.
    """

    def call(*args: Any) -> Tree:
        jaxpr, arrays, shapes = _trace(fn, args)
        # The cache must not keep the constants alive, since they may be a model's frozen weights.
        bare = jaxpr.replace(consts=[None] * len(jaxpr.consts))
        program: Callable[..., Any]
        if any(map(is_traced, jaxpr.consts)):
            program = jax.jit(as_function(bare))
        elif any(map(is_traced, arrays)):
            # `jax.grad` runs the derivative rules, which belong to one function and its constants.
            program = _compiled(TraceKey((_contents(jaxpr), static_part(args)), bare))
        else:
            program = _compiled(TraceKey(_equations(jaxpr), bare))
        return unflatten_like(shapes, program(jaxpr.consts, arrays))

    return call


def trace_key(fn: Callable[..., Tree], *args: Any) -> TraceKey:
    """What `fn` computes now on arguments of these types, with the values of its constants."""
    jaxpr = _trace(fn, args)[0]
    return TraceKey(_contents(jaxpr), jaxpr)


def keyed(key: TraceKey, fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """`fn` for arguments of any shape, as a pytree that holds `key` from `trace_key`.

    A jitted function that is given the result compiles again if what `fn` reads has changed.
    """
    return Partial(_call, key, fn)


def _call(key: TraceKey, fn: Callable[..., Tree], /, *args: Any, **keywords: Any) -> Tree:
    return fn(*args, **keywords)


@functools.lru_cache(maxsize=64)
def _compiled(key: TraceKey) -> Callable[..., Any]:
    return jax.jit(as_function(key.jaxpr))


def _trace(fn: Callable[..., Tree], args: tuple[Any, ...]) -> tuple[Any, list[Any], Tree]:
    """The jaxpr of `fn` as a function of the arrays in `args`, those arrays, and its outputs."""
    leaves = jax.tree.leaves(args)
    arrays = list(filter(is_array, leaves))

    def of_arrays(*tracers: jax.Array) -> Tree:
        supply = iter(tracers)
        return fn(*unflatten_like(args, [next(supply) if is_array(x) else x for x in leaves]))

    jaxpr, shapes = jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)
    return jaxpr, arrays, shapes


def _equations(jaxpr: Any) -> Hashable:
    """A jaxpr without the values of its constants, and with its variables numbered."""
    body, numbers = open_jaxpr(jaxpr), dict[Any, int]()

    def define(variables: list[Any]) -> Hashable:
        return tuple((numbers.setdefault(var, len(numbers)), var.aval) for var in variables)

    def read(atoms: list[Any]) -> Hashable:
        return tuple((x.aval, _contents(x.val)) if is_literal(x) else numbers[x] for x in atoms)

    def equation(eqn: Any) -> Hashable:
        params = {name: x for name, x in eqn.params.items() if name not in _DERIVATIVE_RULES}
        return eqn.primitive, eqn.ctx, _contents(params), read(eqn.invars), define(eqn.outvars)

    inputs = define(body.constvars), define(body.invars)
    return inputs, tuple(map(equation, body.eqns)), read(body.outvars)


def _contents(value: Any) -> Hashable:
    """A jaxpr, a constant or an equation's parameter, as something that compares by value."""
    if isinstance(value, np.ndarray | np.generic | float | complex):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    if hasattr(value, "eqns"):
        return _equations(value), _contents(getattr(value, "consts", ()))
    if isinstance(value, dict):
        return tuple((name, _contents(part)) for name, part in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(_contents, value))
    # A JAX array cannot change, and may be too large to read.
    is_opaque = isinstance(value, jax.Array) or not isinstance(value, Hashable)
    return _ByIdentity(id(value), value) if is_opaque else value
