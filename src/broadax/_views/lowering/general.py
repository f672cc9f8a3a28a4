"""Carrying out a read plan, forwards and backwards, in a way that any compiler takes.

GPUs use it as it is: they fuse a gather with its indices and with the sum that reads it.
"""

from collections.abc import Sequence
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.operands import accumulator
from ..._integers.arguments import Shape, Size
from ..._integers.read_plan import Overlap, Pad, ReadPlan, Reshape, Slice, Split, Step, shape_after
from ..._integers.tap_plan import TapPlan, Term, plan_taps


def positions(shape: Shape, strides: Shape) -> jax.Array:
    """Computed in the program from iotas, so that no table is stored in it."""
    dtype = jax.dtypes.canonicalize_dtype(int)
    terms = [lax.broadcasted_iota(dtype, shape, i) * stride for i, stride in enumerate(strides)]
    return sum(terms, jnp.zeros((), dtype))


def pad(x: jax.Array, axis: int, before: Size, after: Size, between: Size = 0) -> jax.Array:
    """`x` with zeros along one axis. A negative amount cuts."""
    if (before, after, between) == (0, 0, 0):
        return x
    padding = [(before, after, between) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, lax.full_like(x, 0, shape=()), padding)


def widened(x: jax.Array) -> jax.Array:
    wide = accumulator(x.dtype)
    return x if x.dtype == wide else lax.convert_element_type(x, wide)


class General:
    """A platform overrides the methods that it has a better way for."""

    def read(self, x: jax.Array, plan: ReadPlan) -> jax.Array:
        """From one axis for each group, to the axes that the layout moves along, in its order."""
        for step in plan.steps:
            x = self.take(x, step)
        return lax.transpose(x, plan.order)

    def add(self, x: jax.Array, plan: ReadPlan, dtype: np.dtype) -> jax.Array:
        """The transpose of `read`, rounded once to `dtype`."""
        if self.tries_taps(plan) and (taps := plan_taps(plan)):
            return self.add_taps(x, taps, dtype)
        x = lax.transpose(x, np.argsort(plan.order).tolist())
        shapes = accumulate(plan.steps, shape_after, initial=plan.lengths)
        last_sum = next(iter(plan.overlaps), None)
        for step, shape in reversed(list(zip(plan.steps, shapes, strict=False))):
            x = self.give_back(x, step, shape)
            x = x.astype(dtype) if step is last_sum else x
        return x.astype(dtype)

    def take(self, x: jax.Array, step: Step) -> jax.Array:
        match step:
            case Slice(axis, start, stop, stride):
                whole = (start, stop, stride) == (0, x.shape[axis], 1)
                return x if whole else lax.slice_in_dim(x, start, stop, stride, axis)
            case Pad(axis, extra):
                return pad(x, axis, 0, extra)
            case Overlap(axis, shape, strides):
                return jnp.take(x, positions(shape, strides), axis, mode="clip")
        return x.reshape(shape_after(x.shape, step))

    def give_back(self, x: jax.Array, step: Step, shape: Shape) -> jax.Array:
        """The transpose of `take` from an array of `shape`. Sums are left wide."""
        match step:
            case Slice(axis, start, _, stride):
                end = start + (x.shape[axis] - 1) * stride + 1
                return pad(x, axis, start, shape[axis] - end, stride - 1)
            case Pad(axis, extra):
                return pad(x, axis, 0, -extra)
            case Overlap(axis, _, (hop, _)) if step.is_windows:
                return self.add_windows(widened(x), axis, hop, shape[axis])
            case Overlap(axis, sizes, strides):
                index = (*[slice(None)] * axis, positions(sizes, strides))
                return jnp.zeros_like(widened(x), shape=shape).at[index].add(widened(x))
            case Reshape() | Split():
                return x.reshape(shape)

    def add_windows(self, x: jax.Array, axis: int, hop: int, length: Size) -> jax.Array:
        """Overlap-add without a scatter, whose additions would come in any order."""
        total = lax.reduce_sum(diagonals(as_blocks(x, axis, hop), axis), (axis,))
        return joined(total, axis, hop, length)

    def tries_taps(self, plan: ReadPlan) -> bool:
        return True

    def add_taps(self, x: jax.Array, taps: TapPlan, dtype: np.dtype) -> jax.Array:
        """One fused pass over all axes: each phase of the result is a sum of shifted slices."""

        def phase(terms: Sequence[Term]) -> jax.Array:
            total = None
            for index, padding in terms:
                tap = widened(lax.transpose(x[index], taps.order).reshape(taps.counts))
                tap = lax.pad(tap, np.zeros((), tap.dtype), padding)
                total = tap if total is None else total + tap
            return jnp.zeros_like(x, dtype, taps.rows) if total is None else total.astype(dtype)

        parts = list(map(phase, taps.phases))
        # From the last group to the first, each run of `hop` phases is stacked into one part.
        for axis, hop in reversed(list(enumerate(taps.hops))):
            if hop > 1:
                parts = [jnp.stack(parts[i : i + hop], axis + 1) for i in range(0, len(parts), hop)]
        (total,) = parts
        for axis, (rows, hop) in enumerate(zip(taps.rows, taps.hops, strict=True)):
            if hop > 1:
                shape = *total.shape[:axis], rows * hop, *total.shape[axis + 2 :]
                total = self.give_back(total, Split(axis, rows, hop), shape)
        return lax.slice(total, [0] * total.ndim, taps.lengths)


def as_blocks(x: jax.Array, axis: int, hop: int) -> jax.Array:
    """Windows as a matrix of blocks of `hop` elements, whose anti-diagonals are to be summed.

    Block `j` of window `i` lands on block `i + j` of the result.
    """
    before, (rows, width), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    columns = -(-width // hop)
    block = (hop, *after) if hop != 1 else after  # XLA would copy to add a size-1 axis
    blocks = pad(x, axis + 1, 0, columns * hop - width).reshape(*before, rows, columns, *block)
    if type(rows) is type(columns) is int and rows < columns:  # the work is columns * diagonals
        return blocks.swapaxes(axis, axis + 1)
    return blocks


def diagonals(x: jax.Array, axis: int) -> jax.Array:
    """The matrix at `axis`, with its anti-diagonals as columns, and zeros where they are short."""
    rows, columns = x.shape[axis : axis + 2]
    grid = columns, rows + columns - 1
    column, row = positions(grid, (1, 0)), positions(grid, (-1, 1))
    index = (*[slice(None)] * axis, jnp.clip(row, 0, rows - 1), column)
    picked = x.at[index].get(mode="promise_in_bounds")
    inside = lax.broadcast_in_dim((row >= 0) & (row < rows), picked.shape, (axis, axis + 1))
    return jnp.where(inside, picked, np.zeros((), x.dtype))


def joined(blocks: jax.Array, axis: int, hop: int, length: Size) -> jax.Array:
    """Blocks of `hop` elements, end to end."""
    flat = blocks if hop == 1 else lax.collapse(blocks, axis, axis + 2)
    return lax.slice_in_dim(flat, 0, length, axis=axis)
