"""Reading one axis by overlapping strides, and adding the reads back: two more primitives.

Both take `axis`, and the `shape` and positive `strides` of the axes that stand in its place.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays.cpu_sum import add_in_a_loop, apart, loop_sum, opaque_zero
from .._arrays.operands import accumulator
from .._arrays.primitives import linear_primitive
from .._arrays.sharding import explicit_sharding, laid_out_by_compiler, partitions, with_partitions
from .._compat import Primitive
from .._integers.arguments import Shape
from .._integers.layout import Layout, span
from .._integers.sum_plan import MAX_LOOP, MIN_RUN


def _retyped(x: Any, axis: int, old: int, new: Shape) -> Any:
    """The type `x` with `old` axes at `axis` replaced by unsharded ones of sizes `new`."""
    parts = partitions(x.sharding, x.ndim)
    sharding = with_partitions(
        x.sharding, (*parts[:axis], *[None] * len(new), *parts[axis + old :])
    )
    return x.update(shape=(*x.shape[:axis], *new, *x.shape[axis + old :]), sharding=sharding)


def _read_type(x: Any, *, axis: int, shape: Shape, strides: Shape) -> Any:
    return _retyped(x, axis, 1, shape)


def _add_type(x: Any, *, axis: int, shape: Shape, strides: Shape) -> Any:
    return _retyped(x, axis, len(shape), span(Layout(shape, strides))[1:])


def _are_windows(shape: Shape, strides: Shape) -> bool:
    return len(shape) == 2 and strides[1] == 1


def positions(shape: Shape, strides: Shape) -> jax.Array:
    """Computed in the program from iotas, so that no table is stored in it."""
    dtype = jax.dtypes.canonicalize_dtype(int)
    terms = [lax.broadcasted_iota(dtype, shape, i) * stride for i, stride in enumerate(strides)]
    return sum(terms, jnp.zeros((), dtype))


def _read(x: jax.Array, *, axis: int, shape: Shape, strides: Shape) -> jax.Array:
    if not _are_windows(shape, strides):
        return jnp.take(x, positions(shape, strides), axis, mode="clip")
    read: Any = jax.vmap(partial(lax.dynamic_slice_in_dim, slice_size=shape[1]), (None, 0))
    # Each row gets its own starts, or XLA lays the result out window-major, and then copies it.
    for _ in range(axis):
        read = jax.vmap(read)
    return read(x, lax.broadcast(positions(shape[:1], strides[:1]), x.shape[:axis]))


def _add(x: jax.Array, *, axis: int, shape: Shape, strides: Shape) -> jax.Array:
    wide = lax.convert_element_type(x, accumulator(x.dtype))
    result = _add_type(jax.typeof(x), axis=axis, shape=shape, strides=strides)
    if _are_windows(shape, strides) and 0 not in x.shape:
        total = _add_windows(wide, axis, strides[0], result.shape[axis])
    else:
        index = (*[slice(None)] * axis, positions(shape, strides))
        total = jnp.zeros_like(wide, shape=result.shape).at[index].add(wide)
    return lax.convert_element_type(total, x.dtype)


def _add_windows(x: jax.Array, axis: int, hop: int, length: int) -> jax.Array:
    """Overlap-add without a scatter, which is 3 to 10 times slower on the CPU.

    Cut into blocks of `hop`, block `j` of window `i` lands on block `i + j` of the result. So the
    result is the sums along the anti-diagonals of a matrix of blocks.
    """
    before, (rows, width), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    columns = -(-width // hop)
    padding = [(0, columns * hop - width if i == axis + 1 else 0) for i in range(x.ndim)]
    block = (hop, *after) if hop != 1 else after  # XLA would copy to add a size-1 axis
    blocks = jnp.pad(x, padding).reshape(*before, rows, columns, *block)
    if type(rows) is type(columns) is int and rows < columns:  # the work is columns * diagonals
        blocks, rows, columns = blocks.swapaxes(axis, axis + 1), columns, rows

    def joined(total: jax.Array) -> jax.Array:
        flat = total.reshape(*before, (rows + columns - 1) * hop, *after)
        return lax.slice_in_dim(flat, 0, length, axis=axis)

    if hop >= MIN_RUN and type(columns) is int and columns <= MAX_LOOP:
        return apart(joined, _diagonal_sums_by_index(blocks, axis), batch=axis)
    return joined(_diagonal_sums_by_window(blocks, axis))


def _diagonal_sums_by_index(x: jax.Array, axis: int) -> jax.Array:
    """For a few long blocks: one vectorised loop, which fuses the padding of the last block."""
    rows, columns = x.shape[axis : axis + 2]
    grid = columns, rows + columns - 1
    column = positions(grid, (1, 0))
    row = positions(grid, (-1, 1))
    index = (*[slice(None)] * axis, jnp.clip(row, 0, rows - 1), column)
    picked = x.at[index].get(mode="promise_in_bounds")
    inside = lax.broadcast_in_dim((row >= 0) & (row < rows), picked.shape, (axis, axis + 1))
    return loop_sum(jnp.where(inside, picked, np.zeros((), x.dtype)), (axis,))


def _diagonal_sums_by_window(x: jax.Array, axis: int) -> jax.Array:
    """In the flattened matrix, an anti-diagonal is a window with a dilation of `columns - 1`."""
    columns, flat = x.shape[axis + 1], lax.collapse(x, axis, axis + 2)

    def along_axis(value: Any, elsewhere: Any = 1) -> list[Any]:
        return [value if i == axis else elsewhere for i in range(flat.ndim)]

    return lax.reduce_window(
        flat,
        opaque_zero(x.dtype),
        add_in_a_loop,
        window_dimensions=along_axis(columns),
        window_strides=along_axis(columns),
        padding=along_axis(((columns - 1) ** 2, (columns - 1) ** 2), (0, 0)),
        window_dilation=along_axis(jax.core.max_dim(columns - 1, 1)),
    )


def _primitive(name: str, compute: Any, result_type: Any, transpose: Any) -> Primitive:
    def expansion(x: jax.Array, **params: Any) -> jax.Array:
        sharding = explicit_sharding(result_type(jax.typeof(x), **params))
        length = span(Layout(params["shape"], params["strides"]))[1]
        beyond_int32 = type(length) is int and length > np.iinfo(np.int32).max
        with jax.enable_x64(beyond_int32 or jax.enable_x64.value):
            return laid_out_by_compiler(partial(compute, **params), x, sharding)

    def batch(_: Any, x: jax.Array, dim: int, *, axis: int, **params: Any) -> tuple[jax.Array, int]:
        return primitive.bind(jnp.moveaxis(x, dim, 0), axis=axis + 1, **params), 0

    primitive = linear_primitive(
        name, expansion, result_type, lambda ct, _, **params: transpose().bind(ct, **params), batch
    )
    return primitive


overlap_read_p: Primitive = _primitive(
    "broadax_overlap_read", _read, _read_type, lambda: overlap_add_p
)
overlap_add_p: Primitive = _primitive(
    "broadax_overlap_add", _add, _add_type, lambda: overlap_read_p
)
