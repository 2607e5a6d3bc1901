"""Reads from a model's last operations whether an output is positive, or a probability.

Values could not tell: logits may happen to lie between 0 and 1, and a log-variance to be positive.
"""

import enum
from collections.abc import Callable
from typing import Any

import jax

from vogn_optax._jaxpr.walk import called_jaxpr, interpret
from vogn_optax._util.trees import Tree


class Range(enum.Enum):
    """What is known of a value, whatever the weights."""

    FIXED = enum.auto()
    POSITIVE = enum.auto()
    POSITIVE_SUM = enum.auto()
    PROBABILITY = enum.auto()
    ANY = enum.auto()


_POSITIVE = {"exp", "exp2", "sqrt", "abs", "square", "softplus"}
_COMBINING = {"add", "mul", "div", "min", "concatenate"}
_REARRANGING = {
    *("broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "gather", "reshape"),
    *("slice", "split", "squeeze", "stop_gradient", "transpose", "sharding_constraint", "reshard"),
}
_CALLS = {"jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


def output_ranges(fn: Callable[[Tree], Tree], params: Tree) -> Tree:
    """A `Range` for each output of `fn(params)`."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(params)
    ranges = _through(closed.jaxpr, [Range.ANY] * len(closed.jaxpr.invars))
    return jax.tree.unflatten(jax.tree.structure(shapes), ranges)


def _through(jaxpr: Any, inputs: list[Range]) -> list[Range]:
    def rule(eqn: Any, given: list[Range]) -> list[Range]:
        name = eqn.primitive.name
        if name in _CALLS and (name := eqn.params.get("name")) not in _POSITIVE:
            return _through(called_jaxpr(eqn), given)
        return [_after(name, given)] * len(eqn.outvars)

    return interpret(jaxpr, inputs, rule, lambda atom, value: Range.FIXED)


def _after(name: str, given: list[Range]) -> Range:
    if set(given) <= {Range.FIXED}:
        return Range.FIXED
    if name in _REARRANGING:
        return given[0]
    if name == "logistic" or (name == "div" and given == [Range.POSITIVE, Range.POSITIVE_SUM]):
        return Range.PROBABILITY
    if name == "reduce_sum" and given == [Range.POSITIVE]:
        return Range.POSITIVE_SUM
    is_kept = name in _COMBINING | {"max"} and Range.ANY not in given
    return Range.POSITIVE if is_kept or name in _POSITIVE else Range.ANY
