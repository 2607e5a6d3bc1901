"""The loops of a prediction: over posteriors, devices, draws and batches of inputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from vogn_optax._distributions.protocol import Distribution, gaussian_leaves, is_distribution
from vogn_optax._distributions.rounding import Draw, wide_draw
from vogn_optax._jaxpr.closures import retracing_jit
from vogn_optax._util.checks import check_count, typed_key
from vogn_optax._util.devices import (
    AxisName,
    axis_tuple,
    cast_to_varying,
    data_axes,
    even_share,
    shard_over,
)
from vogn_optax._util.jit_arrays import is_array
from vogn_optax._util.trees import Tree, by_path, describe, widen

Posteriors = Distribution | Sequence[Distribution]
# evaluate(draw, *inputs). It is a pytree, such as a `Partial`, whose arrays are traced.
Evaluate = Callable[..., Tree]


@dataclasses.dataclass(frozen=True)
class Loops:
    """How a prediction is run. The fields are those of `predict`, but for these two.

    Attributes:
        reduce: "stack" keeps every draw's outputs, "mean" averages them, and "log_mean" averages
            the numbers whose logarithms they are.
        mirrored: Whether the draws are offsets from the mean, in pairs of opposite signs.
    """

    num_samples: int
    reduce: Literal["stack", "mean", "log_mean"]
    batch_size: int | None = None
    mesh: Mesh | AbstractMesh | None = None
    sample_axis: AxisName = None
    mirrored: bool = False

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples, 0)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size, 1)
        data_axes(self.mesh, self.sample_axis)

    def compile(self) -> Callable[[Evaluate, Any, Posteriors, tuple[Any, ...]], Tree]:
        """`fn(evaluate, key, q, inputs)`, with a cache of compilations of its own."""
        one_posterior = retracing_jit(self._over_devices)

        def run(evaluate: Evaluate, key: Any, q: Posteriors, inputs: tuple[Any, ...]) -> Tree:
            key, count = typed_key(key), max(self.num_samples, 1)
            results = (
                one_posterior(evaluate, key, member, inputs, jnp.int32(index * count))
                for index, member in enumerate(members(q))
            )
            if is_distribution(q):
                return next(results)
            if self.reduce == "stack":
                return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)
            return self._divided(functools.reduce(self._sum, results), len(members(q)))

        return run

    def shared(self) -> Callable[..., Tree]:
        """The same as `compile`, but with one cache for all equal loops."""
        return _compile_recent(self)

    def _over_devices(
        self, evaluate: Evaluate, key: jax.Array, q: Distribution, inputs: Tree, first: jax.Array
    ) -> Tree:
        mesh, count = self.mesh, max(self.num_samples, 1)
        q = jax.tree.map(jnp.asarray, q)
        if mesh is None:
            return self._over_draws(evaluate, key, q, inputs, first, count)
        sample_axes, input_axes = axis_tuple(self.sample_axis), data_axes(mesh, self.sample_axis)
        share = even_share("num_samples", count, mesh, sample_axes)
        if input_axes:
            even_share("The number of inputs", count_inputs(inputs), mesh, input_axes)

        def local(whole: Tree, split: Tree) -> Tree:
            evaluate, key, q, unsplit, first = whole
            first += lax.axis_index(sample_axes) * share if sample_axes else 0
            result = self._over_draws(evaluate, key, q, split or unsplit, first, share)
            return result if self.reduce == "stack" else jax.tree.map(lambda x: x[None], result)

        unsplit, split = ((), inputs) if input_axes else (inputs, ())
        spec = PartitionSpec(sample_axes or None, *([input_axes] if input_axes else []))
        result = shard_over(
            mesh, local, (evaluate, key, q, unsplit, first), split, input_axes, spec
        )
        if self.reduce == "stack":
            return result
        total = jnp.sum if self.reduce == "mean" else jax.nn.logsumexp
        return self._divided(jax.tree.map(lambda x: total(x, 0), result), count // share)

    def _over_draws(
        self,
        evaluate: Evaluate,
        key: jax.Array,
        q: Distribution,
        inputs: Tree,
        first: jax.Array,
        count: int,
    ) -> Tree:
        size = self.batch_size
        rows = count_inputs(inputs) if size else 0
        is_whole = size is None or size >= rows

        def draw(index: jax.Array) -> Tree:
            return self._draw(key, q, index) if self.num_samples else (None, None)

        # The loops reuse the trace that gives the shapes.
        @jax.jit
        def outputs(drawn: Tree, start: jax.Array) -> Tree:
            part = inputs if is_whole else _rows(inputs, start, size)
            found = evaluate(Draw(q.mean, *drawn), *part)
            if self.reduce == "stack":
                return found
            # Dividing the sum instead would take a second array of its size.
            return self._divided(jax.tree.map(widen, found), count)

        shapes = outputs.eval_shape(jax.eval_shape(draw, first), jnp.int32(0))
        if not is_whole:
            _check_rows(shapes, size)
        nothing = -jnp.inf if self.reduce == "log_mean" else 0
        empty = functools.partial(_filled, shapes, nothing, None if is_whole else rows)
        add = (lambda _, new: new) if self.reduce == "stack" else self._sum

        def added(total: Tree, index: jax.Array) -> Tree:
            part = functools.partial(outputs, draw(index))
            if is_whole:
                return add(total, part(jnp.int32(0)))
            return _added_in_batches(add, total, part, rows, size)

        indices = first + jnp.arange(count, dtype=jnp.int32)
        if self.reduce == "stack":
            return lax.map(lambda index: added(None if is_whole else empty(), index), indices)
        return lax.scan(lambda total, index: (added(total, index), None), empty(), indices)[0]

    def _draw(self, key: jax.Array, q: Distribution, index: jax.Array) -> Tree:
        key = jax.random.fold_in(key, index // 2 if self.mirrored else index)
        value = wide_draw(key, q, centred=self.mirrored)
        if self.mirrored:
            value = jax.tree.map(lambda x: jnp.where(index % 2, -x, x), value)
        return value, key

    def _sum(self, first: Tree, second: Tree) -> Tree:
        return jax.tree.map(jnp.add if self.reduce == "mean" else jnp.logaddexp, first, second)

    def _divided(self, total: Tree, count: int) -> Tree:
        is_log = self.reduce == "log_mean"
        return jax.tree.map(lambda x: x - math.log(count) if is_log else x / count, total)


# Bounded, because an entry keeps alive whatever its model closes over.
@functools.lru_cache(maxsize=8)
def _compile_recent(loops: Loops) -> Callable[..., Tree]:
    return loops.compile()


def members(q: Posteriors) -> list[Distribution]:
    """One posterior or an ensemble of them, as a checked list."""
    is_ensemble = isinstance(q, list | tuple) and any(map(is_distribution, q))
    found: Any = list(q) if is_ensemble else [q]  # type: ignore[arg-type]
    for member in found:
        gaussian_leaves(member)
    return found


def count_inputs(inputs: Tree) -> int:
    """The length of the first axis, which all the arrays among `inputs` must share."""
    shapes = {path: leaf.shape for path, leaf in by_path(inputs).items() if is_array(leaf)}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            "The inputs are split along their first axis, so they must be arrays that share it; "
            f"got the shapes {list(shapes.values())}. Pass what all inputs share by keyword."
        )
    return lengths.pop()[0]


def _rows(tree: Tree, start: jax.Array, size: Any) -> Tree:
    return jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, start, size) if is_array(x) else x, tree
    )


def _check_rows(shapes: Tree, size: Any) -> None:
    for path, leaf in by_path(shapes).items():
        if leaf.shape[:1] != (size,):
            raise ValueError(
                f"With batch_size, every output needs a row for each input, but the output "
                f"{describe(path)} has shape {leaf.shape} for {size} inputs. Broadcast it."
            )


def _added_in_batches(
    add: Callable[[Tree, Tree], Tree],
    total: Tree,
    part: Callable[[jax.Array], Tree],
    rows: int,
    size: Any,
) -> Tree:
    """`total` with `part(start)` added to each `size` of its rows, in place."""

    def store(total: Tree, done: jax.Array) -> tuple[Tree, None]:
        # The last batch overlaps the one before it, so that all have one shape and none is padded.
        start = jnp.minimum(done, rows - size)
        is_new = start + jnp.arange(size, dtype=jnp.int32) >= done

        def write(whole: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            new = jnp.where(lax.expand_dims(is_new, range(1, new.ndim)), new, old)
            return lax.dynamic_update_slice_in_dim(whole, new, start, 0)

        before = _rows(total, start, size)
        return jax.tree.map(write, total, before, add(before, part(start))), None

    return lax.scan(store, total, jnp.arange(0, rows, size, dtype=jnp.int32))[0]


def _filled(shapes: Tree, value: float, rows: int | None) -> Tree:
    """Arrays of the types in `shapes`, to start a loop with. `rows` replaces their first length."""

    def fill(kind: jax.ShapeDtypeStruct) -> jax.Array:
        aval = jax.typeof(kind)
        shape = aval.shape if rows is None else (rows, *aval.shape[1:])
        sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
        array = jnp.zeros(shape, aval.dtype, out_sharding=sharding) + jnp.asarray(value, aval.dtype)
        return cast_to_varying(array, aval.manual_axis_type.varying)

    return jax.tree.map(fill, shapes)
