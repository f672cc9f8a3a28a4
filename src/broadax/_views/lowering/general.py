"""Carrying out a read plan, forwards and backwards, in a way that any compiler takes.

GPUs use it as it is: they fuse a gather with its indices, and a `reduce_window` with its operand.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.operands import accumulator
from ..._arrays.rounding import cast, rounded
from ..._integers.arguments import Shape, Size
from ..._integers.read_plan import Overlap, Pad, ReadPlan, Reshape, Slice, Split, Step, shape_after
from ..._integers.tap_plan import TapPlan, Term, plan_taps

Then = Callable[[jax.Array], jax.Array]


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
    return cast(x, dtype=accumulator(x.dtype))


class General:
    """A platform overrides the methods that it has a better way for."""

    max_waste = 64
    """For `plan_read`. Windows with wider gaps are gathered, and added back by a scatter."""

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
        last_sum = next(iter(plan.overlaps), None)
        for step, shape in reversed(list(zip(plan.steps, plan.shapes, strict=False))):
            x = self.give_back(x, step, shape)
            x = rounded(x, dtype) if step is last_sum else x
        return cast(x, dtype=dtype)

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
            case Overlap(axis):
                return self.add_overlap(x, step, shape[axis])
            case Reshape() | Split():
                return x.reshape(shape)

    def add_overlap(self, x: jax.Array, step: Overlap, length: Size) -> jax.Array:
        """Windows do without a scatter, which is slower, and on a GPU adds in any order."""
        if not step.is_windows:
            return scattered_sums(x, step, length)
        axis, hop = step.axis, step.strides[0]

        def joined(total: jax.Array) -> jax.Array:
            flat = total if hop == 1 else lax.collapse(total, axis, axis + 2)
            return lax.slice_in_dim(flat, 0, length, axis=axis)

        return self.add_blocks(_as_blocks(widened(x), axis, hop), step, joined)

    def add_blocks(self, blocks: jax.Array, step: Overlap, then: Then) -> jax.Array:
        return then(diagonal_sums(blocks, step.axis, np.zeros((), blocks.dtype), lax.add))

    def tries_taps(self, plan: ReadPlan) -> bool:
        """Adding back along several axes, one after another, would store each axis's result."""
        return len(plan.overlaps) > 1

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
        total = parts[0].reshape(
            [rows * hop for rows, hop in zip(taps.rows, taps.hops, strict=True)]
        )
        return lax.slice(total, [0] * total.ndim, taps.lengths)


def _as_blocks(x: jax.Array, axis: int, hop: int) -> jax.Array:
    """Windows as a matrix of blocks of `hop` elements, whose anti-diagonals are to be summed.

    Block `j` of window `i` lands on block `i + j` of the result.
    """
    before, (rows, width), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    columns = -(-width // hop)
    block = (hop, *after) if hop != 1 else after  # XLA would copy to add a size-1 axis
    blocks = pad(x, axis + 1, 0, columns * hop - width).reshape(*before, rows, columns, *block)
    # The sums are the same either way round, and are cheaper with fewer columns.
    if type(columns) is not int or (type(rows) is int and rows < columns):
        return blocks.swapaxes(axis, axis + 1)
    return blocks


def diagonal_sums(x: jax.Array, axis: int, zero: Any, add: Any) -> jax.Array:
    """In the flattened matrix, an anti-diagonal is a window with a dilation of `columns - 1`."""
    columns, flat = x.shape[axis + 1], lax.collapse(x, axis, axis + 2)

    def along_axis(value: Any, elsewhere: Any = 1) -> list[Any]:
        return [value if i == axis else elsewhere for i in range(flat.ndim)]

    return lax.reduce_window(
        flat,
        zero,
        add,
        window_dimensions=along_axis(columns),
        window_strides=along_axis(columns),
        padding=along_axis(((columns - 1) ** 2, (columns - 1) ** 2), (0, 0)),
        window_dilation=along_axis(max(columns - 1, 1)),
    )


def scattered_sums(x: jax.Array, step: Overlap, length: Size) -> jax.Array:
    x, before = widened(x), x.shape[: step.axis]
    zeros = jnp.zeros_like(x, shape=(*before, length, *x.shape[step.axis + len(step.shape) :]))
    return zeros.at[(*[slice(None)] * step.axis, positions(step.shape, step.strides))].add(x)
