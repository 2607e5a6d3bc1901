"""The recipes that rules return: how the moments of a batched value are to be computed."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from vogn_optax._curvature.rewrite.graph import Node, Op, Type, Value
from vogn_optax._curvature.rewrite.rotation import LeafBasis, Side
from vogn_optax._curvature.rewrite.tails import Tails


class Estimate(NamedTuple):
    """What a rule expects of itself.

    Attributes:
        memory: The bytes that it holds at once, beside the result.
        remedy: What the user can do, if it is far more costly than an ordinary gradient.
    """

    rule: str
    reason: str
    memory: int
    remedy: str | None = None


class Target(NamedTuple):
    """What the rules are tuned for.

    Attributes:
        batch_size: The number of examples.
        lanes: Into how many parts the compiler may have split the batch.
        chunk_size: The user's choice of examples in a chunk, if any.
        reports_cpu: Whether estimates describe the plan for a CPU. Both plans are always built.
        model_work: The multiply-adds of an ordinary gradient of the whole model, for the batch.
    """

    batch_size: int
    lanes: int
    chunk_size: int | None
    reports_cpu: bool
    model_work: int = 0

    @property
    def lane_size(self) -> int:
        return self.batch_size // self.lanes


class Sums(NamedTuple):
    """Shared values for the weighted sums of a batched value and of its square."""

    first: Value
    second: Value


@dataclasses.dataclass(frozen=True, eq=False)
class Formed:
    """The recipe that forms `value` for a few examples at a time.

    Attributes:
        tails: Those of the graph that `value` is in.
        sides: The sides of `basis` that are rotated after the value is formed. The others were
            rotated in its factors.
    """

    value: Value
    tails: Tails
    basis: LeafBasis | None = None
    sides: Sequence[Side] = ()

    @property
    def sides_in_factors(self) -> list[Side]:
        return [side for side in self.basis.sides if side not in self.sides] if self.basis else []


@dataclasses.dataclass(frozen=True, eq=False)
class Derived:
    """The recipe whose sums are `build(*sums of the sources)`. A closed form has no sources."""

    build: Callable[..., Sums]
    sources: Sequence["Formed | Derived"] = ()
    estimate: Estimate | None = None


Recipe = Formed | Derived


def end_recipes(recipe: Recipe) -> Iterator[Recipe]:
    """The recipes, beneath this one, that do the work."""
    if isinstance(recipe, Derived) and recipe.sources:
        for source in recipe.sources:
            yield from end_recipes(source)
    else:
        yield recipe


def moment_type(value: Value) -> Type:
    """The type of the sums of `value`."""
    dtype = jnp.dtype(jnp.float64 if value.dtype == jnp.float64 else jnp.float32)
    return Type(value.shape, dtype, False)


def emit_sums(value: Value, apply: Callable[..., Any], inputs: Sequence[Value]) -> Sums:
    """The sums of `value`, whose entries `apply(examples, *inputs)` returns."""
    kind = moment_type(value)

    def typed(*operands: Any) -> list[Any]:
        return [moment.astype(kind.dtype).reshape(kind.shape) for moment in apply(*operands)]

    return Sums(*Node(Op.MOMENTS, typed, inputs, [kind, kind], pinned=True).outputs)
