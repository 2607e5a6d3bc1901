"""The one way to walk and to run a jaxpr, on every version of JAX that the package supports."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax._src import config
from jax.extend import core
from jax.extend.core import primitives as primitives
from jax.interpreters import partial_eval

# rule(equation, inputs) gives one value for each of the equation's outputs.
Rule = Callable[[Any, list[Any]], Sequence[Any]]
# What is known of a value, such as the inputs that it depends on.
Tags = frozenset[Hashable]


def open_jaxpr(jaxpr: Any) -> Any:
    """A jaxpr without its constants, whether it was closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def inner_jaxprs(eqn: Any) -> list[Any]:
    """The jaxprs that an equation calls."""
    return list(core.jaxprs_in_params(eqn.params))


def called_jaxpr(eqn: Any) -> Any:
    """The body of a `jit`, a `remat`, a `scan` or a custom derivative, or else None."""
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))


def walk(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a jaxpr, and of all that it calls."""
    for eqn in open_jaxpr(jaxpr).eqns:
        yield from walk_equation(eqn)


def walk_equation(eqn: Any) -> Iterator[Any]:
    """An equation, and every equation of the jaxprs that it calls."""
    yield eqn
    for inner in inner_jaxprs(eqn):
        yield from walk(inner)


def interpret(
    jaxpr: Any,
    inputs: Sequence[Any],
    rule: Rule,
    constant: Callable[[Any, Any], Any] = lambda atom, value: value,
) -> list[Any]:
    """The jaxpr's outputs, when `rule` computes each equation from the values of its inputs.

    The values may be arrays, or facts about them. `constant(atom, value)` gives the value of a
    literal or a constant.
    """
    body = open_jaxpr(jaxpr)
    values = dict(zip(body.invars, inputs, strict=True))
    constants = getattr(jaxpr, "consts", [None] * len(body.constvars))
    for var, value in zip(body.constvars, constants, strict=True):
        values[var] = constant(var, value)

    def read(atom: Any) -> Any:
        return constant(atom, atom.val) if is_literal(atom) else values[atom]

    for eqn in body.eqns:
        values.update(zip(eqn.outvars, rule(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, body.outvars))


def interpret_inline(jaxpr: Any, inputs: Sequence[Any], rule: Rule) -> list[Any]:
    """`interpret`, where `rule` also gets the equations inside each `jit`."""

    def inlining(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive is primitives.jit_p:
            return interpret_inline(called_jaxpr(eqn), operands, rule)
        return rule(eqn, operands)

    return interpret(jaxpr, inputs, inlining)


def propagate(
    jaxpr: Any, inputs: Sequence[Tags], rule: Callable[[Any, list[Tags]], Tags]
) -> list[Tags]:
    """The tags of the outputs, when `rule` gives those of each equation that calls no other.

    Tags pass into calls, around loops until they settle, and out of every branch.
    """

    def union(*lists: Sequence[Tags]) -> list[Tags]:
        return [frozenset().union(*tags) for tags in zip(*lists, strict=True)]

    def around(body: Any, given: list[Tags], carried: slice) -> list[Tags]:
        found = propagate(body, given, rule)
        carry = union(given[carried], found[: len(given[carried])])
        if carry == given[carried]:
            return carry + found[len(carry) :]
        return around(body, given[: carried.start] + carry + given[carried.stop :], carried)

    def through(eqn: Any, given: list[Tags]) -> list[Tags]:
        body, params = called_jaxpr(eqn), eqn.params
        if eqn.primitive is primitives.scan_p:
            constants, carries = scan_counts(eqn)
            return around(body, given, slice(constants, constants + carries))
        if eqn.primitive is primitives.while_p:
            given = given[params["cond_nconsts"] :]
            return around(params["body_jaxpr"], given, slice(params["body_nconsts"], len(given)))
        if eqn.primitive is primitives.cond_p:
            return union(*(propagate(branch, given[1:], rule) for branch in params["branches"]))
        sizes = len(given), len(eqn.outvars)
        if body and (len(open_jaxpr(body).invars), len(open_jaxpr(body).outvars)) == sizes:
            return propagate(body, given, rule)
        return [rule(eqn, given)] * len(eqn.outvars)

    return interpret(jaxpr, inputs, through, lambda atom, value: frozenset())


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    """The rule that computes an equation as JAX does."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def is_literal(atom: Any) -> bool:
    """Whether an equation's input is a value that is written into the jaxpr."""
    return isinstance(atom, core.Literal)


def as_function(jaxpr: Any) -> Any:
    """A closed jaxpr as a function of two lists: its constants, and its inputs."""
    return lambda constants, inputs: core.jaxpr_as_fun(jaxpr.replace(consts=constants))(*inputs)


def without_dead_code(jaxpr: Any) -> tuple[Any, list[bool]]:
    """The open jaxpr with only what its outputs need, and which of its inputs those read."""
    body = open_jaxpr(jaxpr)
    return partial_eval.dce_jaxpr(body, [True] * len(body.outvars))


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a `scan`'s inputs are constants, and how many of the next are carried."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    # Newer JAX describes the operands by a tree.
    constants, carries, _ = eqn.params["ft_in"].update(range(len(eqn.invars))).unpack()
    return len(list(constants)), len(list(carries))


def axis_names(eqn: Any) -> tuple[Any, ...]:
    """The named axes of a collective."""
    axes = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    axes = axes if isinstance(axes, tuple | list) else (axes,)
    return tuple(axis for axis in axes if isinstance(axis, str))


def without_vma_check() -> AbstractContextManager[None]:
    """Inside this context, a `shard_map` behaves as if it had `check_vma=False`."""
    return config._check_vma(False)


def multiply_adds(jaxpr: Any) -> int:
    """The arithmetic of the products and convolutions, which is the same on every platform."""
    total = 0
    for eqn in open_jaxpr(jaxpr).eqns:
        if eqn.primitive.name == "dot_general":
            (summed, _), _ = eqn.params["dimension_numbers"]
            shape = eqn.invars[0].aval.shape
            total += eqn.outvars[0].aval.size * math.prod(shape[axis] for axis in summed)
        elif eqn.primitive.name == "conv_general_dilated":
            kernel, features = eqn.invars[1].aval, eqn.params["dimension_numbers"].rhs_spec[0]
            total += eqn.outvars[0].aval.size * kernel.size // kernel.shape[features]
        total += eqn.params.get("length", 1) * sum(map(multiply_adds, inner_jaxprs(eqn)))
    return total
