"""What a TPU needs done in another way.

It runs a gather of windows as a loop with one step for each, and takes minutes to compile a strided
slice of a long axis. So both are built by `doubling`. Each of those steps stores its result, often
padded. Where that would not fit the chip's fast memory, a loop reads a few large pieces in turn.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.operands import accumulator
from ..._integers.arguments import Shape, Size
from ..._integers.pieces import Pieces, plan_pieces
from ..._integers.read_plan import Overlap, ReadPlan, Slice, Split, Step, shape_after
from . import doubling
from .general import General, pad, scattered_sums

Sums = tuple[jax.Array, jax.Array]

FAST_MEMORY = 2**25
"""The float32 elements that fit on a v5e or a v6e."""


def _in_pieces(plan: ReadPlan) -> Pieces | None:
    # At most about this many times the result is stored at once. Cutting rows adds padded copies.
    stored = 4 if [s.strides for s in plan.overlaps] == [(1, 1)] and not plan.cuts_rows else 16
    return plan_pieces(plan, FAST_MEMORY // stored, doubling.LANES, Tpu.max_waste)


def _starts(pieces: Pieces, number: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where a piece starts in the result, and in the base."""
    start = jnp.minimum(number * pieces.size, pieces.total - pieces.size)
    return start, pieces.offset + start * pieces.stride


def _is_long(step: Slice) -> bool:
    count = (step.stop - step.start) // step.step
    return step.step != 1 and (type(count) is not int or count >= doubling.MANY_ROWS)


def _one_by_one(step: Overlap) -> bool:
    """Whether to build windows up one after another, and not column by column."""
    (count, width), (hop, _) = step.shape, step.strides
    return type(count) is int and (type(width) is not int or count * hop < width)


class Tpu(General):
    def read(self, x: jax.Array, plan: ReadPlan) -> jax.Array:
        pieces = _in_pieces(plan)
        if pieces is None:
            return super().read(x, plan)

        def write_piece(number: jax.Array, result: jax.Array) -> jax.Array:
            start, in_base = _starts(pieces, number)
            part = lax.dynamic_slice_in_dim(x, in_base, pieces.length, pieces.group)
            piece = General.read(self, part, pieces.plan)
            return lax.dynamic_update_slice_in_dim(result, piece, start, pieces.axis)

        return lax.fori_loop(0, pieces.number, write_piece, jnp.zeros_like(x, shape=plan.shape))

    def add(self, x: jax.Array, plan: ReadPlan, dtype: np.dtype) -> jax.Array:
        pieces = _in_pieces(plan)
        if pieces is None:
            return super().add(x, plan, dtype)
        wide = accumulator(x.dtype) if plan.overlaps else dtype
        group, hop = pieces.group, pieces.size * pieces.stride
        shared = max(pieces.length - hop, 0)

        def add_piece(sums: Sums, number: jax.Array) -> tuple[Sums, None]:
            """Last piece first. Sums that a piece shares with the one before go on to it, wide."""
            total, carried = sums
            start, in_base = _starts(pieces, number)
            repeated = number * pieces.size - start
            piece = lax.dynamic_slice_in_dim(x, start, pieces.size, pieces.axis)
            index = lax.broadcasted_iota(start.dtype, piece.shape, pieces.axis)
            piece = jnp.where(index >= repeated, piece, jnp.zeros_like(piece))
            part = General.add(self, piece, pieces.plan, wide)
            part += pad(carried, group, pieces.length - shared, 0)
            total = lax.dynamic_update_slice_in_dim(total, part.astype(dtype), in_base, group)
            carried = lax.dynamic_slice_in_dim(part, repeated * pieces.stride, shared, group)
            return (total, carried), None

        edge = [shared if i == group else n for i, n in enumerate(plan.lengths)]
        zeros = jnp.zeros_like(x, dtype, plan.lengths), jnp.zeros_like(x, wide, edge)
        return lax.scan(add_piece, zeros, jnp.arange(pieces.number), reverse=True)[0][0]

    def tries_taps(self, plan: ReadPlan) -> bool:
        return False  # they take more scratch here, and longer to compile

    def take(self, x: jax.Array, step: Step) -> jax.Array:
        match step:
            case Split(axis, count, width):
                return doubling.split(x, axis, count, width)
            case Slice(axis, start, stop, stride) if _is_long(step):
                count = shape_after(x.shape, step)[axis]
                rows = doubling.split(
                    lax.slice_in_dim(x, start, stop, 1, axis), axis, count, stride
                )
                return lax.index_in_dim(rows, 0, axis + 1, keepdims=False)
            case Overlap(axis, shape, strides) if step.is_windows:
                if _one_by_one(step):
                    columns = doubling.grid(x, axis, shape[::-1], strides[::-1])
                    return columns.swapaxes(axis, axis + 1)
                return doubling.grid(x, axis, shape, strides)
        return super().take(x, step)

    def give_back(self, x: jax.Array, step: Step, shape: Shape) -> jax.Array:
        match step:
            case Split(axis):
                return doubling.merge(x, axis, shape[axis])
            case Slice(axis, start, _, stride) if _is_long(step):
                rows = pad(jnp.expand_dims(x, axis + 1), axis + 1, 0, stride - 1)
                return pad(doubling.merge(rows, axis, shape[axis] - start), axis, start, 0)
        return super().give_back(x, step, shape)

    def add_overlap(self, x: jax.Array, step: Overlap, length: Size) -> jax.Array:
        if not step.is_windows:
            return scattered_sums(x, step, length)
        axis, strides = step.axis, step.strides
        if _one_by_one(step):
            x, strides = x.swapaxes(axis, axis + 1), strides[::-1]
        return doubling.add_grid(x, axis, strides, length)
