"""Rows and windows from reshapes, slices and concatenations alone, and their transposes."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ..._integers.arguments import Shape, Size
from .general import pad, widened

LANES = 128
"""A TPU pads an array's last axis to a multiple of this: rows of 3 take 43 times their size."""
MANY_ROWS = 8 * LANES
RADIX = 4
"""How many shifted copies of narrower windows make up wider ones."""


def _with_axes(x: jax.Array, axis: int, *new: Size) -> jax.Array:
    return x.reshape(*x.shape[:axis], *new, *x.shape[axis + 1 :])


def _has_short_rows(count: Size, width: Size) -> bool:
    return type(count) is type(width) is int and 1 < width < LANES and count >= MANY_ROWS


def split(x: jax.Array, axis: int, count: Size, width: Size) -> jax.Array:
    """The first `count` rows of `width` elements, padded if the last is incomplete."""
    if not _has_short_rows(count, width):
        return _with_axes(pad(x, axis, 0, count * width - x.shape[axis]), axis, count, width)
    # In two steps, which the barriers keep apart, the compiler has a long axis to put last.
    x = lax.optimization_barrier(split(x, axis, -(-count // LANES), LANES * width))
    x = lax.optimization_barrier(_with_axes(x, axis + 1, LANES, width))
    return lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, count, axis=axis)


def merge(x: jax.Array, axis: int, length: Size) -> jax.Array:
    """The transpose of `split` from an axis of `length`."""
    count, width = x.shape[axis : axis + 2]
    if _has_short_rows(count, width):
        x = lax.optimization_barrier(split(x, axis, -(-count // LANES), LANES))
        x = lax.optimization_barrier(lax.collapse(x, axis + 1, axis + 3))
    x = lax.collapse(x, axis, axis + 2)
    return pad(x, axis, 0, length - x.shape[axis])


def _parts(size: int, block: int) -> tuple[int, range]:
    """`size` cut into at most `RADIX` parts of whole blocks: a part's size, and their starts."""
    part = block * -(-size // (block * RADIX))
    return part, range(0, size, part)


def grid(x: jax.Array, axis: int, shape: Shape, strides: Shape) -> jax.Array:
    """`x[i * strides[0] + j * strides[1]]`, where one stride is 1, built up along `j`.

    Columns that lie a multiple of `strides[0]` apart are the same, but for a shift of the rows.
    """
    (rows, columns), (block, spacing) = shape, strides
    if columns <= block:
        return lax.slice_in_dim(split(x, axis, rows, block), 0, columns, axis=axis + 1)
    part, starts = _parts(columns, block)
    narrow = grid(x, axis, (rows + starts[-1] * spacing // block, part), strides)
    copies = []
    for start in starts:
        shift = start * spacing // block
        copy = lax.slice_in_dim(narrow, shift, shift + rows, axis=axis)
        copies.append(lax.slice_in_dim(copy, 0, min(part, columns - start), axis=axis + 1))
    return jnp.concatenate(copies, axis + 1)


def add_grid(x: jax.Array, axis: int, strides: Shape, length: Size) -> jax.Array:
    """The transpose of `grid`."""
    columns, (block, spacing) = x.shape[axis + 1], strides
    if columns <= block:
        return merge(pad(x, axis + 1, 0, block - columns), axis, length)
    part, starts = _parts(columns, block)
    copies = []
    for start in starts:
        copy = widened(lax.slice_in_dim(x, start, min(start + part, columns), axis=axis + 1))
        copy = pad(copy, axis + 1, 0, part - copy.shape[axis + 1])
        copies.append(pad(copy, axis, *(n * spacing // block for n in (start, starts[-1] - start))))
    return add_grid(functools.reduce(lax.add, copies), axis, strides, length)
