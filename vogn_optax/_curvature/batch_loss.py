"""Makes one example's loss out of a loss that was written for a whole batch.

Each example is run as a batch of one. That needs care where the batch holds values that its
examples share, where the loss divides by a count over the batch, and where it is summed over
devices.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._curvature.inputs import batch_size
from vogn_optax._curvature.mixing import is_plainly_separable, with_lone_axis
from vogn_optax._jaxpr.walk import (
    Tags,
    axis_names,
    bind,
    interpret_inline,
    propagate,
    walk,
    without_dead_code,
)
from vogn_optax._util.trees import Tree, by_path, describe, unflatten_like, widen

BatchLoss = Callable[[Tree, Tree], jax.Array]

_WEIGHTS, _BATCH, _UNCOUNTED = "weights", "batch", "not yet divided by a count"
# No array that a loss closes over has this many rows by chance.
_UNUSUAL_SIZE = 1013


class ExampleLoss(NamedTuple):
    """`fn(params, example, *args)`, whose mean under `weights` is the loss of the batch."""

    fn: Callable[..., jax.Array]
    weights: jax.Array | None


def as_batch(example: Tree) -> Tree:
    """A batch of one."""
    return jax.tree.map(lambda x: x[None], example)


def without_shared_values(loss: BatchLoss, params: Tree, batch: Tree) -> tuple[BatchLoss, Tree]:
    """The leaves of `batch` that have a row for each example, and the loss as a function of them.

    Where the leaves differ in length, the examples are the rows whose number the loss leaves free.
    """
    leaves = by_path(batch)
    lengths = {np.shape(x)[:1] for x in leaves.values()} - {()}
    if not lengths or any(path[-1:] == ("1",) and _is_list(path, leaves) for path in leaves):
        batch_size(batch)

    def split(length: tuple[int, ...]) -> tuple[BatchLoss, Tree]:
        def of_examples(params: Tree, examples: Tree) -> jax.Array:
            return loss(params, unflatten_like(batch, (leaves | by_path(examples)).values()))

        return of_examples, jax.tree.map(lambda x: x if np.shape(x)[:1] == length else None, batch)

    def entries(length: tuple[int, ...]) -> int:
        return sum(map(np.size, jax.tree.leaves(split(length)[1])))

    options = [split(length) for length in sorted(lengths, key=entries, reverse=True)]
    if options[1:]:
        separable = (
            x for x in options if is_plainly_separable(functools.partial(x[0], params), x[1])
        )
        options = [next(separable, options[0])]
    _check_reads_batch(*options[0], params)
    return options[0]


def example_loss(
    loss: Callable[..., jax.Array], params: Tree, batch: Tree, *args: Any, devices: tuple[Any, ...]
) -> ExampleLoss:
    """For `loss(params, batch, *args)`, on a batch that the axes `devices` have split."""

    def first(count: int) -> Tree:
        return jax.tree.map(lambda x: jnp.repeat(x[:1], count, 0), batch)

    def counts_of(batch: Tree) -> list[jax.Array]:
        trace = _Trace(loss, params, batch, args)
        return with_lone_axis(BATCH_AXIS, lambda: trace.run(devices)[1])

    single = _Trace(loss, params, first(1), args)
    single.check_whole_model(devices)
    if not (single.has_counts or single.sums_over(devices)):
        return ExampleLoss(lambda params, x, *args: loss(params, as_batch(x), *args), None)

    weights, size = None, batch_size(batch)
    if single.has_counts and single.is_all_counted:

        def adds_to_a_count(example: Tree) -> jax.Array:
            # A count is often kept from 0, as in max(count, 1), so it is compared and not read.
            twice = jax.tree.map(lambda x: jnp.stack([x, x]), example)
            return jnp.any(jnp.array(counts_of(twice)) != jnp.array(counts_of(as_batch(example))))

        weights = widen(jax.vmap(adds_to_a_count)(batch))
        # Where no count grows with the batch, as a greatest value does not, nothing is padding.
        weights = jnp.where(weights.any(), weights, 1)
    real = size if weights is None else weights.sum()
    shares = [count / real for count in counts_of(batch)] if single.has_counts else None

    def fn(params: Tree, example: Tree, *args: Any) -> jax.Array:
        return _Trace(loss, params, as_batch(example), args).run(devices, shares)[0]

    return ExampleLoss(fn, weights)


def check_unstacked(loss: Callable[[Tree], jax.Array], batch: Tree) -> None:
    """Raises if the batch may be several, stacked: each would be taken for one example."""
    shapes = [np.shape(x) for x in jax.tree.leaves(batch)]
    leading = shapes[0][:2]
    is_grid = len(leading) == 2 and leading[1] > 1 and all(x[:2] == leading for x in shapes)
    if is_grid and max(map(len, shapes)) > 2 and is_plainly_separable(loss, batch, axis=1):
        raise ValueError(
            f"The batch starts with the axes {leading}, and the loss treats both alike, so it may "
            f"hold {leading[0]} examples or {math.prod(leading)}. If it is stacked in pieces, pass "
            "one piece as batch=. Otherwise join the two axes, and count their entries in "
            "data_size."
        )


class _Trace:
    """The jaxpr of a loss, and the counts in it: scalar divisors that the batch alone decides."""

    def __init__(self, loss: Callable[..., jax.Array], params: Tree, batch: Tree, args: Tree):
        self._inputs = jax.tree.leaves((params, batch))
        self._jaxpr = jax.make_jaxpr(
            lambda *given: loss(*given, *args), axis_env=[(BATCH_AXIS, 2)]
        )(params, batch)
        self._used, _ = without_dead_code(self._jaxpr)
        self._counted: set[int] = set()
        self._exchanged: set[Any] = set()
        num_weights = len(jax.tree.leaves(params))
        tags = [frozenset([_WEIGHTS])] * num_weights
        tags += [frozenset([_BATCH, _UNCOUNTED])] * (len(self._inputs) - num_weights)
        (result,) = propagate(self._jaxpr, tags, self._after)
        self.has_counts = any(isinstance(tag, int) for tag in result)
        self.is_all_counted = _UNCOUNTED not in result
        self._counted &= result

    def sums_over(self, devices: tuple[Any, ...]) -> bool:
        """Whether the loss, or a count, is summed over some of `devices`."""
        return any(_is_scalar_sum(eqn, devices) for eqn in walk(self._used))

    def check_whole_model(self, devices: tuple[Any, ...]) -> None:
        """Raises if weights or activations pass between `devices`, except in BatchNorm."""
        if axes := sorted(self._exchanged.intersection(devices)):
            raise ValueError(
                f"The loss exchanges weights or activations over the device axis {axes[0]!r}, so "
                "no device holds the whole model or an example's whole gradient. Split the model "
                "with jax.jit and shardings, or call the optimizer's update outside shard_map."
            )

    def run(
        self, devices: tuple[Any, ...], counts: list[jax.Array] | None = None
    ) -> tuple[jax.Array, list[jax.Array]]:
        """This device's loss with `counts` in place of its own, and its own."""
        own: list[jax.Array] = []

        def rule(eqn: Any, inputs: list[Any]) -> list[Any]:
            if _is_scalar_sum(eqn, devices):
                return [x * math.prod(map(lax.axis_size, axis_names(eqn))) for x in inputs]
            if id(eqn) in self._counted:
                own.append(inputs[1])
                if counts:
                    return [inputs[0] / counts[len(own) - 1].astype(inputs[0].dtype)]
            return bind(eqn, inputs)

        (value,) = interpret_inline(self._jaxpr, self._inputs, rule)
        return value, own

    def _after(self, eqn: Any, inputs: list[Tags]) -> Tags:
        joined, axes = frozenset().union(*inputs), axis_names(eqn)
        is_array = any(var.aval.shape for var in eqn.invars)
        if _WEIGHTS in joined and is_array and BATCH_AXIS not in axes and _is_collective(eqn):
            self._exchanged.update(axes)
        if eqn.primitive.name == "div" and not eqn.outvars[0].aval.shape:
            above, below = inputs
            if _WEIGHTS in above and _BATCH in below and _WEIGHTS not in below:
                self._counted.add(id(eqn))
                return joined - {_UNCOUNTED} | {id(eqn)}
        return joined


def _is_collective(eqn: Any) -> bool:
    return eqn.primitive.name != "pvary"


def _is_scalar_sum(eqn: Any, devices: tuple[Any, ...]) -> bool:
    is_sum = eqn.primitive.name.startswith("psum") and not any(x.aval.shape for x in eqn.invars)
    return is_sum and bool(axis_names(eqn)) and set(axis_names(eqn)) <= set(devices)


def _is_list(path: Any, leaves: dict[Any, Any]) -> bool:
    """Whether `path` lies in a Python list of numbers, which is no set of shared values."""
    siblings = itertools.takewhile(
        leaves.__contains__, ((*path[:-1], str(i)) for i in itertools.count())
    )
    return all(not np.shape(leaves[sibling]) for sibling in siblings)


def _check_reads_batch(loss: BatchLoss, examples: Tree, params: Tree) -> None:
    """Raises unless the examples reach the loss through its argument, and through that alone."""
    remedy = "Let batch_loss(params, batch) read every input, label and mask from its argument."
    resized = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((_UNUSUAL_SIZE, *x.shape[1:]), jax.typeof(x).dtype), examples
    )
    trace = jax.make_jaxpr(lambda x: loss(params, x), axis_env=[(BATCH_AXIS, 2)])
    try:
        jaxpr = trace(resized)
    except (TypeError, ValueError) as error:
        trace(examples)
        raise ValueError(
            f"batch_loss runs on {batch_size(examples)} examples and not on other numbers, but the "
            f"curvature takes one at a time. {remedy} Let it take the batch's size from there too."
        ) from error
    if not any(without_dead_code(jaxpr)[1][-len(jax.tree.leaves(examples)) :]):
        name = describe(next(iter(by_path(examples))))
        raise ValueError(f"batch_loss ignores its batch, such as the leaf {name}. {remedy}")
