"""Reads a value of the graph as a sum of terms, one primitive at a time."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from vogn_optax._curvature.rewrite import terms as algebra
from vogn_optax._curvature.rewrite.costs import MAX_RANK
from vogn_optax._curvature.rewrite.entrywise import keeps_order, masks
from vogn_optax._curvature.rewrite.graph import Node, Op, Value, emit, filled, free_axes
from vogn_optax._curvature.rewrite.linear import addends, is_linear, is_real, is_zero
from vogn_optax._curvature.rewrite.terms import Product, Rows, Term, as_factor, factor, ones

# A longer chain of operations, or a longer sum, is part of the model and not of a tail.
_MAX_DEPTH = 24
_MAX_TERMS = 64

Terms = list[Term] | None


class TermFinder:
    """`finder(value)` gives terms that add up to `value`, or None. It remembers its answers."""

    def __init__(self) -> None:
        self._found: dict[Value, Terms] = {}
        self._depth = 0

    def __call__(self, value: Value) -> Terms:
        if value not in self._found:
            node = value.producer
            is_candidate = value.batched and is_real(value) and 0 < value.size < 2**31
            if not (node and node.op in _READERS and is_candidate) or self._depth > _MAX_DEPTH:
                return None
            self._depth += 1
            found = _READERS[node.op](self, node, value)
            self._depth -= 1
            self._found[value] = found if found and len(found) <= _MAX_TERMS else None
        return self._found[value]


def _each(found: Terms, fn: Callable[..., Term | None], *args: Any) -> Terms:
    """`fn(term, *args)` of every term, unless it refuses one."""
    results = [result for term in found or () if (result := fn(term, *args))]
    return results if found and len(results) == len(found) else None


def _joined(parts: Iterable[Terms]) -> Terms:
    found: list[Term] = []
    for part in parts:
        if part is None:
            return None
        found += part
    return found


def _of_sum(find: TermFinder, node: Node, value: Value) -> Terms:
    parts = addends(value, lambda _: True)
    return None if value in parts else _joined(map(find, parts))


def _of_difference(find: TermFinder, node: Node, value: Value) -> Terms:
    if any(operand.shape != value.shape for operand in node.inputs):
        return None
    minus = as_factor(filled((), -1, value.dtype), len(value.shape))
    negated = _each(find(node.inputs[-1]), algebra.times, minus)
    return _joined([*map(find, node.inputs[:-1]), negated])


def _of_dot(_: TermFinder, node: Node, value: Value) -> Terms:
    summed, batch = node.params["dimension_numbers"]
    free = free_axes(node.inputs, (summed, batch))
    rank = math.prod(node.inputs[0].shape[axis] for axis in summed[0])
    lengths = [
        math.prod(v.shape[a] for a in axes) for v, axes in zip(node.inputs, free, strict=True)
    ]
    is_gradient = all(operand.batched for operand in node.inputs) and rank < max(lengths)
    if not (rank and all(map(is_real, node.inputs)) and (rank <= MAX_RANK or is_gradient)):
        return None

    def side(index: int) -> Value:
        operand = node.inputs[index]
        shape = [rank, *(operand.shape[axis] for axis in batch[index])]
        shape += [
            operand.shape[a] if other == index else 1 for other in (0, 1) for a in free[other]
        ]
        order = (*summed[index], *batch[index], *free[index])
        return factor(lambda x: x.transpose(order).reshape(shape), [operand], shape, ("dot", order))

    return [Product(side(0), side(1), precision=node.params["precision"])]


def _of_convolution(_: TermFinder, node: Node, value: Value) -> Terms:
    sizes = node.params["sizes"]
    if sizes.groups > 1 or not sizes.terms or not all(map(is_real, node.inputs)):
        return None
    shapes = sizes.factor_shapes()
    kernel = factor(sizes.kernel_factor, node.inputs[1:], shapes[0])
    patches = factor(sizes.input_factor, node.inputs[:1], shapes[1])
    return [Product(kernel, patches, precision=sizes.precision)]


def _of_outer(_: TermFinder, node: Node, value: Value) -> Terms:
    left, right, *scale = node.inputs
    return [Product(left, right, next(iter(scale), None), node.params["precision"])]


def _of_broadcast(find: TermFinder, node: Node, value: Value) -> Terms:
    if keeps_order(node):
        return _of_reshape(find, node, value)
    return [Product(as_factor(value, len(value.shape)), ones(len(value.shape)))]


def _of_multiplication(find: TermFinder, node: Node, value: Value) -> Terms:
    if not all(map(is_real, node.inputs)):
        return None
    ndim, is_division = len(value.shape), node.op is lax.div_p
    for operand, other in [node.inputs] if is_division else itertools.permutations(node.inputs):
        if operand.shape == value.shape:
            found = find(operand)
        else:
            found = [Product(as_factor(operand, ndim), ones(ndim))] if operand.batched else None
        fn, scale = jnp.divide if is_division else jnp.multiply, as_factor(other, ndim)
        if found := _each(found, algebra.times, scale, fn):
            return found
    return None


def _of_masked(find: TermFinder, node: Node, value: Value) -> Terms:
    def part(source: Value, mask: Value) -> Terms:
        mask = as_factor(mask, len(value.shape))
        return _each(find(source), algebra.times, mask, algebra.masked)

    return _joined(itertools.starmap(part, masks(node)))


def _of_reshape(find: TermFinder, node: Node, value: Value) -> Terms:
    source = node.inputs[0]
    if not keeps_order(node):
        return None
    if source.shape == value.shape:
        return find(source)
    return _each(find(source), algebra.regrouped, source.shape, value.shape)


def _of_transpose(find: TermFinder, node: Node, value: Value) -> Terms:
    return _each(find(node.inputs[0]), algebra.transposed, node.params["permutation"])


def _of_window(find: TermFinder, node: Node, value: Value) -> Terms:
    """Slices and zero padding."""
    source, params = node.inputs[0], node.params
    offsets, shape = [0] * len(source.shape), list(value.shape)
    if node.op is lax.slice_p and set(params["strides"] or ()) <= {1}:
        offsets = [-start for start in params["start_indices"]]
    elif node.op is lax.split_p:
        offsets[params["axis"]] = -int(sum(params["sizes"][: node.outputs.index(value)]))
    elif node.op is lax.unstack_p:
        offsets[params["axis"]] = -node.outputs.index(value)
        shape.insert(params["axis"], 1)
    elif node.op is lax.pad_p and is_linear(node):
        if any(interior for *_, interior in params["padding_config"]):
            return None
        offsets = [low for low, *_ in params["padding_config"]]
    else:
        return None
    found = _each(find(source), algebra.shifted, source.shape, tuple(shape), offsets)
    return _each(found, algebra.regrouped, tuple(shape), value.shape)


def _of_join(find: TermFinder, node: Node, value: Value) -> Terms:
    axis, parts, start = node.params.get("dimension", node.params.get("axis")), [], 0
    for source in node.inputs:
        length = 1 if node.op is lax.stack_p else source.shape[axis]
        shape = (*value.shape[:axis], length, *value.shape[axis + 1 :])
        offsets = [start * (other == axis) for other in range(len(shape))]
        if not is_zero(source):
            found = _each(find(source), algebra.regrouped, source.shape, shape)
            parts.append(_each(found, algebra.shifted, shape, value.shape, offsets))
        start += length
    return _joined(parts)


def _of_loop(find: TermFinder, loop: Any, value: Value) -> Terms:
    """Where a loop stacks products, it can stack their factors."""

    def stacked(inner: Value) -> Value:
        if algebra.are_same(inner, ones(len(value.shape) - 1)):
            return ones(len(value.shape))
        shape = (inner.shape[0], loop.length, *inner.shape[1:])
        return factor(lambda x: x.swapaxes(0, 1), [loop.stack(inner)], shape, "steps")

    found = find(value.step) if value.step else None
    return _each(found, lambda term: term.map(stacked) if isinstance(term, Product) else None)


def _of_scatter(find: TermFinder, node: Node, value: Value) -> Terms:
    table, indices, updates = node.inputs
    numbers = node.params["dimension_numbers"]
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    lengths = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in absent else next(lengths) for axis in range(len(value.shape)))
    count = math.prod(indices.shape[:-1])

    def flatten(x: jax.Array) -> jax.Array:
        dims = numbers.update_window_dims
        return jnp.moveaxis(x, dims, range(x.ndim - len(dims), x.ndim)).reshape(count, *window)

    def column(place: int) -> Value:
        return emit(Op.FACTOR, lambda x: x[..., place].ravel(), [indices], [count], indices.dtype)

    def position(dim: int) -> Value:
        def iota() -> jax.Array:
            return lax.broadcasted_iota(jnp.int32, indices.shape[:-1], dim).ravel()

        return emit(Op.FACTOR, iota, [], [count], jnp.int32)

    starts = {axis: column(i) for i, axis in enumerate(numbers.scatter_dims_to_operand_dims)}
    batching = zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    )
    starts |= {axis: position(dim) for axis, dim in batching}
    clips = node.params["mode"] == lax.GatherScatterMode.CLIP
    rows = _rows(value, factor(flatten, [updates], (count, *window)), starts, clips)
    return _joined([rows, *map(find, addends(table, lambda _: False))])


def _of_update(find: TermFinder, node: Node, value: Value) -> Terms:
    table, update, *starts = node.inputs
    if addends(table, lambda _: False):
        return _of_masked(find, node, value)
    columns = [emit(Op.FACTOR, jnp.ravel, [start], [1], start.dtype) for start in starts]
    updates = algebra.reshaped(update, (1, *update.shape))
    return _rows(value, updates, dict(enumerate(columns)), clips=True)


def _rows(table: Value, updates: Value, starts: dict[int, Value], clips: bool) -> Terms:
    """Windows added at `starts`, if each of their axes has length 1 or spans the table."""
    count, *window = updates.shape
    axes = [axis for axis, size in enumerate(table.shape) if window[axis] != size]
    if not (count and axes) or any(window[axis] != 1 or axis not in starts for axis in axes):
        return None
    indices: list[Value | None] = [None] * len(window)
    for axis, start in starts.items():
        index, kept = algebra.within(start, table.shape[axis] - window[axis], updates)
        indices[axis], updates = index if axis in axes else None, updates if clips else kept
    return [Rows(tuple(indices), updates)]


_READERS: dict[Hashable, Callable[[TermFinder, Node, Value], Terms]] = {
    Op.CONVOLUTION: _of_convolution,
    Op.OUTER: _of_outer,
    lax.add_p: _of_sum,
    lax.broadcast_in_dim_p: _of_broadcast,
    lax.concatenate_p: _of_join,
    lax.convert_element_type_p: _of_reshape,
    lax.copy_p: _of_reshape,
    lax.div_p: _of_multiplication,
    lax.dot_general_p: _of_dot,
    lax.dynamic_update_slice_p: _of_update,
    lax.mul_p: _of_multiplication,
    lax.neg_p: _of_difference,
    lax.pad_p: _of_window,
    lax.reduce_sum_p: _of_reshape,
    lax.reshape_p: _of_reshape,
    lax.scan_p: _of_loop,
    lax.scatter_add_p: _of_scatter,
    lax.scatter_p: _of_masked,
    lax.select_n_p: _of_masked,
    lax.slice_p: _of_window,
    lax.split_p: _of_window,
    lax.squeeze_p: _of_reshape,
    lax.stack_p: _of_join,
    lax.sub_p: _of_difference,
    lax.transpose_p: _of_transpose,
    lax.unstack_p: _of_window,
}
