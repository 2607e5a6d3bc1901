"""One example's computation as an immutable graph that can be run under `vmap`.

Nothing here is changed once it is made. A rewrite builds new nodes on top of the old values, and
whatever no output depends on any longer is left out when the graph runs.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.examples import Examples


class Op(enum.Enum):
    """The operations that are this package's own. Every other one is a JAX primitive."""

    ADD_IN_PLACE = "add in place"
    BARRIER = "barrier"
    BASIS = "basis"
    CONTRACTION = "contraction"
    CONVOLUTION = "convolution"
    FACTOR = "factor"
    MASK = "mask"
    MOMENTS = "moments"
    OUTER = "outer product"
    PERMUTING_BROADCAST = "a broadcast that reorders axes"
    STEPS = "steps"


class Type(NamedTuple):
    """What is known of an array of one example.

    Attributes:
        batched: Whether it may differ between examples. If not, it is called shared.
    """

    shape: tuple[int, ...]
    dtype: Any
    batched: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array of one example.

    Attributes:
        producer: The node that computes it; None for an input or a constant.
        constant: Its contents, if it is a constant.
        step: If its producer is a loop that stacks it, the value inside that loop.
    """

    shape: tuple[int, ...]
    dtype: Any
    batched: bool
    producer: Node | None = dataclasses.field(default=None, repr=False)
    constant: Any = None
    step: Value | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * getattr(self.dtype, "itemsize", 0)

    @property
    def op(self) -> Hashable:
        return self.producer.op if self.producer else None


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An operation: `apply(examples, *arrays)` returns an array for each output.

    Attributes:
        op: The primitive that it stands for, such as `lax.mul_p`, or an `Op`.
        pinned: Whether it must run once, on the whole batch: an effect, a collective or a loop.
        serial: Nodes are made after their inputs, so this number orders any graph.
    """

    op: Hashable
    apply: Any
    inputs: Sequence[Value]
    types: Sequence[Type]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    pinned: bool = False
    serial: int = dataclasses.field(default_factory=itertools.count().__next__, init=False)

    @functools.cached_property
    def outputs(self) -> list[Value]:
        return [Value(*kind, producer=self) for kind in self.types]

    def with_inputs(self, inputs: Sequence[Value], *, shared: bool = False) -> Node:
        """The same operation on other values. With `shared`, none of them is batched."""
        types = [kind._replace(batched=False) for kind in self.types] if shared else self.types
        return dataclasses.replace(self, inputs=inputs, types=types)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Whatever `outputs` and the nodes in `effects` depend on, back to `inputs`."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    effects: Sequence[Node] = ()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The live nodes, each after those it depends on."""
        given, seen = set(self.inputs), set(self.effects)
        pending = [*self.outputs, *(value for node in self.effects for value in node.inputs)]
        while pending:
            value = pending.pop()
            if value.producer and value.producer not in seen and value not in given:
                seen.add(value.producer)
                pending.extend(value.producer.inputs)
        return sorted(seen, key=lambda node: node.serial)

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node]]:
        """Every live value, with the nodes that read it, once for each time they do."""
        readers: dict[Value, list[Node]] = {value: [] for value in self.outputs}
        for node in self.nodes:
            for value in node.inputs:
                readers.setdefault(value, []).append(node)
        return readers

    def run(self, examples: Examples, arrays: Sequence[Any]) -> list[Any]:
        """The outputs for one example."""
        known = dict(zip(self.inputs, arrays, strict=True))

        def read(values: Sequence[Value]) -> list[Any]:
            return [known[v] if v.constant is None else v.constant for v in values]

        for node in self.nodes:
            if isinstance(node, Loop):
                step = node.live_step(self.readers)
                outputs, results = step.outputs, step.run(examples, read(step.inputs))
            else:
                outputs, results = node.outputs, node.apply(examples, *read(node.inputs))
            known.update(zip(outputs, results, strict=True))
        return read(self.outputs)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Node):
    """`lax.scan`. Its inputs are the constants, the first carries and the stacked operands.

    Its `outputs` are the last carries. `stack` turns any value inside it into a further output.

    Attributes:
        body: One step. Its inputs match the loop's, and its outputs are the next carries.
    """

    body: Graph
    n_consts: int

    @property
    def length(self) -> int:
        return self.params["length"]

    @property
    def carried(self) -> slice:
        """Where the carries lie among the inputs."""
        return slice(self.n_consts, self.n_consts + len(self.types))

    @functools.cached_property
    def consts(self) -> dict[Value, Value]:
        """From the body's loop-invariant inputs to the values outside."""
        return dict(zip(self.body.inputs[: self.n_consts], self.inputs, strict=False))

    def stack(self, inner: Value) -> Value:
        """The body's value `inner` at every step, as a value outside the loop."""
        if inner not in self._stacks:
            shape = (self.length, *inner.shape)
            self._stacks[inner] = Value(shape, inner.dtype, inner.batched, self, step=inner)
        return self._stacks[inner]

    def live_step(self, wanted: Iterable[Value]) -> Step:
        """The part of the loop that the `wanted` values need."""
        own = [value for value in wanted if value.producer is self]
        stacked = {value: value.step for value in own if value.step}
        live = [last in own for last in self.outputs]
        while True:
            outputs = [*itertools.compress(self.body.outputs, live), *stacked.values()]
            read = Graph(self.body.inputs, outputs, self.body.effects).readers
            befores = self.body.inputs[self.carried]
            grown = [flag or before in read for flag, before in zip(live, befores, strict=True)]
            if grown == live:
                break
            live = grown
        kept = [True] * len(self.inputs)
        kept[self.carried] = live
        body = Graph(list(itertools.compress(self.body.inputs, kept)), outputs, self.body.effects)
        lasts = list(itertools.compress(self.outputs, live))
        return Step(self, body, list(itertools.compress(self.inputs, kept)), lasts, list(stacked))

    @functools.cached_property
    def _stacks(self) -> dict[Value, Value]:
        start = self.carried.stop
        return dict(zip(self.body.inputs[start:], self.inputs[start:], strict=True))


class Step(NamedTuple):
    """A loop without its dead carries. `inputs` and `outputs` match the body's, from outside."""

    loop: Loop
    body: Graph
    inputs: list[Value]
    lasts: list[Value]
    stacked: list[Value]

    @property
    def outputs(self) -> list[Value]:
        return self.lasts + self.stacked

    def run(self, examples: Examples, arrays: list[Any]) -> list[Any]:
        """The outputs for one example."""
        consts, rest = arrays[: self.loop.n_consts], arrays[self.loop.n_consts :]
        count = len(self.lasts)

        def step(carry: list[Any], sliced: Any) -> tuple[list[Any], list[Any]]:
            index, xs = sliced
            results = self.body.run(examples.at_step(index), [*consts, *carry, *xs])
            return results[:count], results[count:]

        indices = jnp.arange(self.loop.length, dtype=jnp.int32)
        last, ys = lax.scan(step, rest[:count], (indices, rest[count:]), **self.loop.params)
        return [*last, *ys]

    def rebuilt(self, body: Graph, inputs: Sequence[Value]) -> tuple[Loop, list[Value]]:
        """A loop like this one around another body, and its values in place of `outputs`."""
        count, start = len(self.lasts), self.loop.n_consts
        types = [
            Type(last.shape, last.dtype, before.batched)
            for last, before in zip(self.lasts, body.inputs[start:], strict=False)
        ]
        carries = Graph(body.inputs, body.outputs[:count], body.effects)
        loop = dataclasses.replace(self.loop, inputs=inputs, types=types, body=carries)
        return loop, [*loop.outputs, *map(loop.stack, body.outputs[count:])]


# (a node, its outputs) -> the values to use in their place
Rewrite = Callable[[Node, list[Value]], list[Value]]


def transform(
    graph: Graph,
    rewrite: Rewrite = lambda _, outputs: outputs,
    inputs: Sequence[Value] | None = None,
    *,
    shared: bool = False,
) -> Graph:
    """A copy of `graph` in which `rewrite` has seen every node, those inside a loop before it.

    The copy reads `inputs`, if they are given. With `shared`, none of its values is batched.
    """
    if inputs is None:
        inputs = [Value(v.shape, v.dtype, False) if shared else v for v in graph.inputs]
    values, copies = dict(zip(graph.inputs, inputs, strict=True)), {}

    def read(originals: Sequence[Value]) -> list[Value]:
        return [values.get(value, value) for value in originals]

    for node in graph.nodes:
        copy: Node
        if isinstance(node, Loop):
            step = node.live_step(graph.readers)
            body = transform(step.body, rewrite, shared=shared)
            originals, (copy, outputs) = step.outputs, step.rebuilt(body, read(step.inputs))
        else:
            copy = node.with_inputs(read(node.inputs), shared=shared)
            originals, outputs = node.outputs, copy.outputs
        copies[node] = copy
        values.update(zip(originals, rewrite(copy, outputs), strict=True))
    return Graph(inputs, read(graph.outputs), [copies[node] for node in graph.effects])


def emit(
    op: Hashable,
    fn: Callable[..., jax.Array],
    inputs: Sequence[Value],
    shape: Sequence[int],
    dtype: Any,
    **params: Any,
) -> Value:
    """A new value, `fn` of `inputs`. `params` describe the operation to the rules."""
    kind = Type(tuple(shape), jnp.dtype(dtype), any(value.batched for value in inputs))

    def apply(_: Examples, *arrays: Any) -> list[jax.Array]:
        return [jnp.asarray(fn(*map(jnp.asarray, arrays)), dtype)]

    return Node(op, apply, inputs, [kind], params).outputs[0]


def filled(shape: tuple[int, ...], number: int, dtype: Any) -> Value:
    """A shared array that holds one number."""
    scalar = Value((), jnp.dtype(dtype), False, constant=jnp.dtype(dtype).type(number))
    fill = functools.partial(jnp.broadcast_to, shape=shape)
    return emit(lax.broadcast_in_dim_p, fill, [scalar], shape, dtype, broadcast_dimensions=())


def emit_sum(terms: Sequence[Value]) -> Value:
    """The sum of values of one shape."""
    return functools.reduce(lambda a, b: emit(lax.add_p, jnp.add, [a, b], a.shape, a.dtype), terms)


def emit_dot(lhs: Value, rhs: Value, dimension_numbers: Any, precision: Any, dtype: Any) -> Value:
    """A new `dot_general`."""
    params = {"dimension_numbers": dimension_numbers, "precision": precision}
    shape = [lhs.shape[axis] for axis in dimension_numbers[1][0]]
    for operand, free in zip((lhs, rhs), free_axes([lhs, rhs], dimension_numbers), strict=True):
        shape += [operand.shape[axis] for axis in free]
    dot = functools.partial(lax.dot_general, preferred_element_type=dtype, **params)
    return emit(lax.dot_general_p, dot, [lhs, rhs], shape, dtype, **params)


def emit_transpose(value: Value, order: Sequence[int]) -> Value:
    """A new `transpose`."""
    shape = [value.shape[axis] for axis in order]
    transpose = functools.partial(lax.transpose, permutation=order)
    return emit(lax.transpose_p, transpose, [value], shape, value.dtype, permutation=tuple(order))


def free_axes(operands: Sequence[Value], dimension_numbers: Any) -> list[list[int]]:
    """For each operand of a `dot_general`, the axes that are neither summed nor batch axes."""
    return [
        [axis for axis in range(len(operand.shape)) if axis not in (*summed, *kept)]
        for operand, summed, kept in zip(operands, *dimension_numbers, strict=True)
    ]
