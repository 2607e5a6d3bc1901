"""Rough estimates, for one example, of the work and the memory that a tail takes."""

import math
from collections.abc import Iterable

from jax import lax

from vogn_optax._curvature.rewrite.graph import Graph, Loop, Node, Op, Value

# One pass over an array in memory takes as long as about this many multiply-adds for each entry.
PASS = 25
# Squaring a sum of k outer products by pairs costs k(k + 1) / 2 matrix products, and forming it
# costs k products and a pass. On CPU the two meet at about this k.
MAX_RANK = 8
LOOPS = frozenset({lax.scan_p, lax.while_p, lax.cond_p})


def multiply_adds(tail: Graph) -> int:
    """The arithmetic in the tail's products of batched values."""
    return sum(_terms(node) * node.outputs[0].size for node in tail.nodes if node.outputs)


def all_multiply_adds(graph: Graph) -> int:
    """The arithmetic in every product with a batched result, those with the weights included."""
    total = 0
    for node in graph.nodes:
        if isinstance(node, Loop):
            total += node.length * all_multiply_adds(node.live_step(graph.readers).body)
        elif node.outputs and node.outputs[0].batched:
            total += node.outputs[0].size * (_summed_length(node) or _terms(node))
    return total


def peak_bytes(tail: Graph) -> int:
    """The largest batched array that the tail computes."""
    sizes = [v.nbytes for node in tail.nodes for v in node.outputs if v.batched]
    for node in tail.nodes:
        if node.op is Op.CONVOLUTION:
            sizes.append(node.params["sizes"].scratch_size * node.inputs[0].dtype.itemsize)
        elif node.op is Op.STEPS:
            sizes.append(peak_bytes(node.params["tail"]))
    return max(sizes, default=0)


def formed_size(tail: Graph) -> int:
    """The entries in the largest batched array, once for each step of a loop that computes it."""
    sizes = [v.size for node in tail.nodes for v in node.outputs if v.batched]
    loops = [node.params for node in tail.nodes if node.op is Op.STEPS]
    return max([0, *sizes, *(loop["length"] * formed_size(loop["tail"]) for loop in loops)])


def batched_bytes(values: Iterable[Value]) -> int:
    """The memory of those values that differ between examples."""
    return sum(value.nbytes for value in values if value.batched)


def expands(tail: Graph) -> bool:
    """Whether the tail makes something larger than what it reads."""
    return peak_bytes(tail) > batched_bytes(tail.inputs)


def held_bytes(values: Iterable[Value]) -> int:
    """What loops must keep for these values: what they stack, and twice what they carry.

    An ordinary gradient adds a weight's uses up as the loop runs, and needs neither.
    """
    sources, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.producer and value.op is Op.FACTOR:
            pending.extend(value.producer.inputs)
        elif value.batched and value.op in LOOPS:
            sources.add(value)
    return sum(value.nbytes * (1 if value.step else 2) for value in sources)


def _summed_length(node: Node) -> int:
    """How many products make each entry of a `dot_general` or a convolution, and else 0."""
    if node.op is lax.dot_general_p:
        summed = node.params["dimension_numbers"][0][0]
        return math.prod(node.inputs[0].shape[axis] for axis in summed)
    if node.op is lax.conv_general_dilated_p:
        _, *summed = node.params["dimension_numbers"].rhs_spec
        return math.prod(node.inputs[1].shape[axis] for axis in summed)
    return 0


def _terms(node: Node) -> int:
    """How many products of batched values are added up in each entry of the node's result."""
    if node.op is lax.dot_general_p and all(value.batched for value in node.inputs):
        return _summed_length(node)
    if node.op is Op.OUTER:
        return node.inputs[0].shape[0]
    if node.op is Op.CONVOLUTION:
        return node.params["sizes"].terms
    if node.op is Op.STEPS:
        total = node.params["length"] * multiply_adds(node.params["tail"])
        return total // max(1, node.outputs[0].size)
    return 0
