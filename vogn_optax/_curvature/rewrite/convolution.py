"""A convolution whose kernel differs between examples.

A weight's gradient is such a convolution: the activations are its input and the cotangent is its
kernel. `vmap` turns it into a grouped convolution. An accelerator's library runs that, but it is
slow on CPU, and XLA's partitioner gets it wrong when the batch is sharded. In those two cases it
becomes patches times a matrix.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vogn_optax._curvature.examples import Examples
from vogn_optax._curvature.rewrite.graph import Node, Op, Type, Value
from vogn_optax._util.devices import accumulate

# Beyond this many on an axis, one gather compiles faster than a slice for each.
_MAX_SLICES = 16
# Patches with more entries than this are made for a few of the kernel's taps at a time.
_MAX_PATCH_SIZE = 2**22


class _Axis(NamedTuple):
    """One spatial axis: out[p] = Σₖ padded[p·stride + k·dilation] · kernel[k]."""

    length: int
    taps: int
    low: int
    high: int
    input_dilation: int
    stride: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def positions(self) -> int:
        dilated = max(0, (self.length - 1) * self.input_dilation + 1)
        return max(0, (dilated + self.low + self.high - self.reach) // self.stride + 1)


class Convolution(NamedTuple):
    """The sizes of a convolution. In each group it maps `rows` images to `columns` features."""

    axes: tuple[_Axis, ...]
    numbers: lax.ConvDimensionNumbers
    groups: int
    has_batch_groups: bool
    rows: int
    columns: int
    depth: int
    precision: Any
    dtype: Any

    @property
    def terms(self) -> int:
        """How many products are added up in each entry of the result."""
        return self.depth * math.prod(axis.taps for axis in self.axes)

    @property
    def patch_size(self) -> int:
        """The number of entries in the input's patches."""
        return self.groups * self.terms * self.rows * math.prod(a.positions for a in self.axes)

    @property
    def block_taps(self) -> int:
        """How many taps of the first axis are taken at a time."""
        taps = self.axes[0].taps if self.axes else 1
        return max(1, min(taps, taps * _MAX_PATCH_SIZE // max(1, self.patch_size)))

    @property
    def scratch_size(self) -> int:
        """The number of entries in the patches that exist at once."""
        taps = self.axes[0].taps if self.axes else 1
        return self.patch_size * self.block_taps // max(1, taps)

    def factor_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of `kernel_factor` and `input_factor`."""
        positions = [axis.positions for axis in self.axes]
        shapes = [1, self.columns] + [1] * len(positions), [self.rows, 1, *positions]
        order = np.argsort(self.numbers.out_spec)
        return tuple((self.terms, *(shape[axis] for axis in order)) for shape in shapes)

    def kernel_factor(self, kernel: jax.Array) -> jax.Array:
        """With one group, the result is Σₖ kernel_factor[k] · input_factor[k]."""
        return _kernel_matrix(self, _grouped_kernel(self, kernel), 0).reshape(
            self.factor_shapes()[0]
        )

    def input_factor(self, x: jax.Array) -> jax.Array:
        """The input's patches, with their axes where the result has them."""
        patches = _patches(self, _grouped_input(self, x), 0)
        patches = patches.reshape(self.terms, *(a.positions for a in self.axes), self.rows, 1)
        patches = jnp.moveaxis(patches, (-2, -1), (1, 2))
        return patches.transpose(0, *(np.argsort(self.numbers.out_spec) + 1))


def per_example_convolution(
    inputs: Sequence[Value], params: Mapping[str, Any], result: Type
) -> Value:
    """The value of `conv_general_dilated(*inputs, **params)`."""
    (lhs, rhs), (lhs_spec, rhs_spec, _) = inputs, params["dimension_numbers"]
    axes = tuple(
        _Axis(
            length=lhs.shape[lhs_spec[2 + i]],
            taps=rhs.shape[rhs_spec[2 + i]],
            low=low,
            high=high,
            input_dilation=params["lhs_dilation"][i],
            stride=params["window_strides"][i],
            dilation=params["rhs_dilation"][i],
        )
        for i, (low, high) in enumerate(params["padding"])
    )
    batch_groups = params["batch_group_count"]
    groups = batch_groups * params["feature_group_count"]
    sizes = Convolution(
        axes,
        params["dimension_numbers"],
        groups,
        has_batch_groups=batch_groups > 1,
        rows=lhs.shape[lhs_spec[0]] // batch_groups,
        columns=rhs.shape[rhs_spec[0]] // groups,
        depth=rhs.shape[rhs_spec[1]],
        precision=params["precision"],
        dtype=result.dtype,
    )

    def apply(examples: Examples, x: jax.Array, kernel: jax.Array) -> list[jax.Array]:
        def on(platform: Examples) -> list[jax.Array]:
            if platform.is_cpu or platform.may_be_partitioned:
                return [_by_patches(sizes, x, kernel)]
            return [lax.conv_general_dilated(x, kernel, **params)]

        return on(examples) if examples.may_be_partitioned else examples.on_each_platform(on)

    return Node(Op.CONVOLUTION, apply, inputs, [result], {"sizes": sizes}).outputs[0]


@functools.partial(jax.jit, static_argnums=0)
def _by_patches(sizes: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
    x, kernel = _grouped_input(sizes, x), _grouped_kernel(sizes, kernel)
    is_large = sizes.scratch_size < sizes.patch_size
    product = (_product_in_blocks if is_large else _product)(sizes, x, kernel)
    product = product.reshape(sizes.rows, sizes.groups * sizes.columns, *product.shape[3:])
    return product.transpose(np.argsort(sizes.numbers.out_spec)).astype(sizes.dtype)


def _grouped_input(sizes: Convolution, x: jax.Array) -> jax.Array:
    """The input as (groups, depth, *lengths, rows)."""
    x = x.transpose(sizes.numbers.lhs_spec)
    if sizes.has_batch_groups:
        x = x.reshape(sizes.groups, sizes.rows, sizes.depth, *x.shape[2:])
    else:
        x = x.reshape(sizes.rows, sizes.groups, sizes.depth, *x.shape[2:]).swapaxes(0, 1)
    return jnp.moveaxis(x, 1, -1)


def _grouped_kernel(sizes: Convolution, kernel: jax.Array) -> jax.Array:
    """The kernel as (groups, depth, *taps, columns)."""
    kernel = kernel.transpose(sizes.numbers.rhs_spec)
    return jnp.moveaxis(kernel.reshape(sizes.groups, sizes.columns, *kernel.shape[1:]), 1, -1)


def _product(sizes: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The result as (rows, groups, columns, *positions), from grouped operands."""
    shifts = int(_shifts_kernel(sizes))
    lead = int(sizes.groups > 1)
    product = lax.dot_general(
        _kernel_matrix(sizes, kernel, shifts),
        _patches(sizes, x, shifts),
        (((lead,), (lead,)), (tuple(range(lead)),) * 2),
        sizes.precision,
        sizes.dtype,
    )
    positions = [axis.positions for axis in sizes.axes]
    shape = (sizes.groups, *positions[:shifts], sizes.columns, *positions[shifts:], sizes.rows)
    return jnp.moveaxis(product.reshape(shape), (-1, 1 + shifts), (0, 2))


def _product_in_blocks(sizes: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`_product`, as a sum over blocks of the first axis's taps."""
    first, taps = sizes.axes[0], sizes.block_taps
    count = -(-first.taps // taps)
    extra = count * taps - first.taps
    x = _padded(x, 2, first.low, first.high + extra * first.dilation, first.input_dilation)
    kernel = _padded(kernel, 2, 0, extra, 1)
    length = (first.positions - 1) * first.stride + (taps - 1) * first.dilation + 1
    axis = _Axis(length, taps, 0, 0, 1, first.stride, first.dilation)
    block = sizes._replace(
        axes=(axis, *sizes.axes[1:]), dtype=jnp.promote_types(sizes.dtype, jnp.float32)
    )

    def term(index: jax.Array) -> jax.Array:
        window = lax.dynamic_slice_in_dim(x, index * taps * first.dilation, length, 2)
        return _product(block, window, lax.dynamic_slice_in_dim(kernel, index * taps, taps, 2))

    return accumulate(term, count)


def _patches(sizes: Convolution, x: jax.Array, shifts: int) -> jax.Array:
    for index in reversed(range(shifts, len(sizes.axes))):
        x = _windows(x, 2 + index, sizes.axes[index], 2 + len(sizes.axes))
    return _as_matrices(sizes, x)


def _kernel_matrix(sizes: Convolution, kernel: jax.Array, shifts: int) -> jax.Array:
    return _as_matrices(sizes, _shifted_copies(kernel, sizes.axes[0]) if shifts else kernel)


def _as_matrices(sizes: Convolution, x: jax.Array) -> jax.Array:
    # With one group, an axis for it would only steer XLA to a slower batched product.
    groups, split = (sizes.groups,) if sizes.groups > 1 else (), 2 + len(sizes.axes)
    return x.reshape(*groups, math.prod(x.shape[1:split]), math.prod(x.shape[split:]))


def _shifts_kernel(sizes: Convolution) -> bool:
    """Whether to cover the first axis by shifting the kernel instead of the input.

    For a 3×3 layer that copies each operand three times, not the input nine times, and gives a
    squarer product. It costs more arithmetic where the input is longer than the kernel.
    """
    if len(sizes.axes) < 2:
        return False
    first = sizes.axes[0]
    if first.input_dilation != 1 or not 1 < first.positions <= _MAX_SLICES:
        return False
    width = sizes.rows * math.prod(axis.positions for axis in sizes.axes[1:])
    plain = first.taps * (first.positions * width + sizes.columns)
    shifted = first.length * (width + first.positions * sizes.columns)
    return shifted < plain and first.length <= 1.5 * first.taps


def _windows(x: jax.Array, dim: int, axis: _Axis, position_dim: int) -> jax.Array:
    """Turns `dim` into the kernel's taps, and inserts the output positions at `position_dim`."""
    x = _padded(x, dim, axis.low, axis.high, axis.input_dilation)
    starts = range(0, axis.positions * axis.stride, axis.stride)
    offsets = range(0, axis.reach, axis.dilation)
    if 0 < len(starts) <= _MAX_SLICES:
        slices = [lax.slice_in_dim(x, i, i + axis.reach, axis.dilation, dim) for i in starts]
        return jnp.stack(slices, position_dim)
    if starts and 0 < len(offsets) <= _MAX_SLICES:
        slices = [lax.slice_in_dim(x, i, i + starts[-1] + 1, axis.stride, dim) for i in offsets]
        windows = jnp.stack(slices, dim)
    else:
        indices = np.array(offsets, int)[:, None] + np.array(starts, int)
        windows = jnp.take(x, indices, dim, mode="clip")
    return jnp.moveaxis(windows, dim + 1, position_dim)


def _shifted_copies(kernel: jax.Array, axis: _Axis) -> jax.Array:
    """The kernel laid over the input's first axis once for each position, before its columns."""
    offsets = [position * axis.stride - axis.low for position in range(axis.positions)]
    copies = [_padded(kernel, 2, i, axis.length - i - axis.reach, axis.dilation) for i in offsets]
    return jnp.stack(copies, -2)


def _padded(x: jax.Array, dim: int, low: int, high: int, dilation: int) -> jax.Array:
    padding = [(0, 0, 0)] * x.ndim
    padding[dim] = (low, high, dilation - 1)
    return lax.pad(x, np.zeros((), x.dtype), padding)
