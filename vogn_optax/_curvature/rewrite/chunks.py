"""The general rule: run a tail for a few examples at a time, and add up g and g²."""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.examples import Examples
from vogn_optax._curvature.rewrite import costs
from vogn_optax._curvature.rewrite.batch_loop import MANY_ROWS, chunk_size, sum_over_chunks
from vogn_optax._curvature.rewrite.graph import Graph, Node, Op, Value
from vogn_optax._curvature.rewrite.loops import extend_into_loops
from vogn_optax._curvature.rewrite.reduction import Estimate, Formed, Sums, Target, moment_type
from vogn_optax._curvature.rewrite.rotation import AXIS_NAMES, rotate_sides, side_inputs
from vogn_optax._curvature.rewrite.tails import Tails
from vogn_optax._curvature.sums import weighted_sum
from vogn_optax._util.devices import varying_axes
from vogn_optax._util.trees import widen

# A gradient up to this size, such as a bias's, is summed as one row of a matrix product.
_ROW_BYTES = 2**16
# A leaf is reported if it takes this many times the work of its gradient, and that is more
# multiply-adds than a CPU core does in a tenth of a second.
_COSTLY_RATIO, _COSTLY_WORK = 8, 2**32
# It is also reported if it holds more than this many bytes, and twice the model's activations.
_COSTLY_BYTES = 2**28
_HOLDS_GRADIENTS = "Pass microbatch_size to bound that memory."
_IS_REPARAMETRISED = (
    "Where you can, apply masks, norms and low-rank updates to the activations in place of the "
    "weights, and loop over stacked layers with lax.scan."
)
_IS_ROTATED = (
    "Use rank=0 for such leaves, through optax.partition, or keep each matrix a plain leaf."
)


def reduce_in_chunks(
    recipes: Sequence[Formed], target: Target
) -> dict[Formed, tuple[Sums, Estimate]]:
    """The sums for recipes of one graph. Those whose tails overlap share a loop."""
    tails = recipes[0].tails
    groups: list[tuple[set[Node], list[Formed]]] = []
    for recipe in recipes:
        nodes = {node for node in tails.cut([recipe.value]).nodes if node in tails}
        members = [recipe]
        for group in [group for group in groups if group[0] & nodes]:
            groups.remove(group)
            nodes, members = nodes | group[0], group[1] + members
        groups.append((nodes, members))
    loops = [_ChunkLoop(members, tails, target) for _, members in groups]
    results: dict[Formed, tuple[Sums, Estimate]] = {}
    previous: list[Value] = []
    for loop in sorted(loops, key=lambda loop: loop.ready):
        sums = loop.emit(after=previous if loop.is_large else [])
        previous = [sums[0].second] if loop.is_large else previous
        for recipe, own in zip(loop.recipes, sums, strict=True):
            results[recipe] = own, loop.estimate(recipe)
    return results


class _ChunkLoop:
    """One loop over the batch, for the values of some recipes."""

    def __init__(self, recipes: list[Formed], tails: Tails, target: Target):
        self.recipes, self._tails, self._target = recipes, tails, target
        self._tail = tail = extend_into_loops(tails.cut(r.value for r in recipes), tails)
        self._batched = [value for value in tail.inputs if value.batched]
        self.is_large = costs.expands(tail) or costs.multiply_adds(tail) > 0
        # The place in the backward pass where its inputs are all there.
        self.ready = max((v.producer.serial for v in self._batched if v.producer), default=0)

    def emit(self, after: list[Value]) -> list[Sums]:
        """The node for the loop. On an accelerator it waits for the values in `after`."""
        matrices = [value for recipe in self.recipes for value in side_inputs(recipe.sides)]
        inputs = list(dict.fromkeys([*self._tail.inputs, *matrices, *after]))

        def apply(examples: Examples, *arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(inputs, arrays, strict=True))
            stacked = examples.stack([given[value] for value in self._batched])

            def on(platform: Examples) -> list[jax.Array]:
                waits = [] if platform.is_cpu else [given[value] for value in after]
                return self._sums(platform, given, _once_ready(stacked, waits))

            return examples.on_each_platform(on)

        types = [moment_type(recipe.value) for recipe in self.recipes for _ in range(2)]
        outputs = Node(Op.MOMENTS, apply, inputs, types, pinned=True).outputs
        return list(map(Sums, outputs[::2], outputs[1::2]))

    def estimate(self, recipe: Formed) -> Estimate:
        """What `explain` says of one of the recipes."""
        tail, target = self._tail, self._target
        own = self._tails.cut([tail.outputs[self.recipes.index(recipe)]])
        size = self._size(target.reports_cpu)
        held = costs.held_bytes(own.inputs)
        working = max(costs.peak_bytes(own), recipe.value.nbytes) * (1 + bool(recipe.sides))
        ops = {node.op for node in own.nodes}
        if not ops and own.outputs[0].op in costs.LOOPS:
            rule, reason = "direct", "a loop holds every example's gradient"
        elif not self.is_large:
            rule, reason = "direct", "each example's gradient is no larger than its inputs"
        else:
            rule, reason = (
                "chunks",
                f"{_why_formed(own)}; {size} of {target.lane_size} examples at a time",
            )
        if in_factors := recipe.sides_in_factors:
            reason += (
                f"; {' and '.join(AXIS_NAMES[s.axis] for s in in_factors)} rotated in the factors"
            )
        if recipe.sides:
            reason += (
                f"; {' and '.join(AXIS_NAMES[s.axis] for s in recipe.sides)} rotated once formed"
            )
        memory = size * working + target.batch_size * held
        return Estimate(rule, reason, memory, self._remedy(recipe, own, held))

    def _remedy(self, recipe: Formed, tail: Graph, held: int) -> str | None:
        tails, batch_size = self._tails, self._target.batch_size
        if batch_size * held > _COSTLY_BYTES:
            others = [value for value in tails.graph.readers if not tails.owns(value)]
            if held > 2 * costs.batched_bytes(others):
                return _HOLDS_GRADIENTS
        products, size = costs.multiply_adds(tail), costs.formed_size(tail)
        # An ordinary gradient takes three products for each weight's use, and reads the factors.
        plain = 3 * products + costs.PASS * sum(
            value.size for value in tail.inputs if value.batched
        )
        plain += costs.PASS * recipe.value.size // batch_size
        rotation = sum(costs.PASS + 2 * side.thin[0].shape[2] for side in recipe.sides)
        work = products + costs.PASS * size + rotation * recipe.value.size
        if work < _COSTLY_RATIO * plain or batch_size * work < _COSTLY_WORK:
            return None
        return _IS_ROTATED if recipe.sides else _IS_REPARAMETRISED

    def _size(self, is_cpu: bool) -> int:
        if self.is_large:
            return chunk_size(costs.peak_bytes(self._tail), self._target, is_cpu)
        result_bytes = sum(value.nbytes for value in self._tail.outputs)
        at_least = MANY_ROWS if result_bytes <= _ROW_BYTES else 1
        return chunk_size(result_bytes, self._target._replace(chunk_size=None), is_cpu, at_least)

    def _sums(
        self, examples: Examples, given: dict[Value, jax.Array], stacked: list[jax.Array]
    ) -> list[jax.Array]:
        # A scan stacks its steps before the examples. Slicing there saves a transposed copy.
        axes = tuple(int(value.step is not None) for value in self._batched)

        def one(*own: jax.Array) -> list[jax.Array]:
            arrays = given | dict(zip(self._batched, own, strict=True))
            return self._tail.run(examples, [arrays[value] for value in self._tail.inputs])

        def moments(shares: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
            if len(shares) == 1:
                grads = [grad[None] for grad in one(*map(jnp.squeeze, inputs, axes))]
            else:
                grads = jax.vmap(one, axes)(*inputs)
            sums = []
            for recipe, grad in zip(self.recipes, map(widen, grads), strict=True):
                rotated = grad
                if recipe.basis:
                    matrices = [given[value] for value in side_inputs(recipe.sides)]
                    rotated = grad.reshape(len(grad), *recipe.basis.matrix_shape)
                    rotated = rotate_sides(rotated, recipe.sides, matrices).reshape(grad.shape)
                sums += [
                    weighted_sum(shares, x, examples.is_cpu) for x in (grad, rotated * rotated)
                ]
            return sums

        stacked = [jnp.moveaxis(x, 0, axis) for x, axis in zip(stacked, axes, strict=True)]
        size = self._size(bool(examples.is_cpu))
        return sum_over_chunks(moments, examples.shares, stacked, axes, size, self._target)


def _once_ready(arrays: list[jax.Array], others: list[jax.Array]) -> list[jax.Array]:
    """`arrays`, which nothing can read before `others` are computed.

    Each loop waits for the one before it, so that only one holds its chunk at a time.
    """
    # A barrier would give its operands each other's varying axes, which their readers may refuse.
    if not others or not varying_axes(others) <= varying_axes(arrays):
        return arrays
    return lax.optimization_barrier((arrays, lax.stop_gradient(others)))[0]


def _why_formed(tail: Graph) -> str:
    ops = {node.op for node in tail.nodes}
    if Op.CONVOLUTION in ops:
        return "a convolution sums over positions before the square"
    if costs.multiply_adds(tail) > tail.outputs[0].size:
        return "a product sums over positions or uses before the square"
    names = {op.value if isinstance(op, enum.Enum) else str(op) for op in ops - {Op.FACTOR}}
    return f"no closed form for {', '.join(sorted(names)) or 'these rows'}"
