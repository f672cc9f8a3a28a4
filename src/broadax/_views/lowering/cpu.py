"""What XLA:CPU does better in another way."""

from functools import partial
from typing import Any

import jax
from jax import lax

from ..._arrays.cpu_sum import add_in_a_loop, apart, loop_sum, opaque_zero
from ..._integers.arguments import Size
from ..._integers.read_plan import Overlap, ReadPlan, Step
from ..._integers.sum_plan import MAX_LOOP, MIN_RUN
from .general import General, as_blocks, diagonals, joined, positions


class Cpu(General):
    def take(self, x: jax.Array, step: Step) -> jax.Array:
        if not (isinstance(step, Overlap) and step.is_windows):
            return super().take(x, step)
        (count, width), (hop, _) = step.shape, step.strides
        read: Any = jax.vmap(partial(lax.dynamic_slice_in_dim, slice_size=width), (None, 0))
        # Each row gets its own starts, or XLA lays the result out window-major, and then copies it.
        for _ in range(step.axis):
            read = jax.vmap(read)
        return read(x, lax.broadcast(positions((count,), (hop,)), x.shape[: step.axis]))

    def tries_taps(self, plan: ReadPlan) -> bool:
        """Plain windows along the last axis are as fast by `add_windows`, which compiles sooner."""
        return not (
            len(plan.overlaps) == 1
            and plan.groups[-1].layout.strides[1:] == (1,)
            and list(plan.order) == sorted(plan.order)
        )

    def add_windows(self, x: jax.Array, axis: int, hop: int, length: Size) -> jax.Array:
        """A scatter would be 3 to 10 times slower."""
        blocks, join = as_blocks(x, axis, hop), partial(joined, axis=axis, hop=hop, length=length)
        columns = blocks.shape[axis + 1]
        if hop >= MIN_RUN and type(columns) is int and columns <= MAX_LOOP:
            # A few long blocks: one vectorised loop, which fuses the padding of the last block.
            return apart(join, loop_sum(diagonals(blocks, axis), (axis,)), batch=axis)
        return join(_diagonal_sums(blocks, axis))


def _diagonal_sums(x: jax.Array, axis: int) -> jax.Array:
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
