"""What XLA:CPU does better in another way."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.dtypes import canonicalize_dtype

from ..._arrays.cpu_sum import add_in_a_loop, apart, loop_sum, opaque_zero
from ..._integers.read_plan import Overlap, ReadPlan, Step
from ..._integers.sum_plan import MAX_LOOP, MIN_RUN
from .general import General, Then, diagonal_sums, positions


class Cpu(General):
    max_waste = 4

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
        """Plain windows along the last axis are as fast by `add_blocks`, which compiles sooner."""
        return not (
            len(plan.overlaps) == 1
            and plan.groups[-1].layout.strides[1:] == (1,)
            and list(plan.order) == sorted(plan.order)
        )

    def add_blocks(self, blocks: jax.Array, step: Overlap, then: Then) -> jax.Array:
        axis, hop, columns = step.axis, step.strides[0], blocks.shape[step.axis + 1]
        if hop >= MIN_RUN and columns <= MAX_LOOP:
            # A few long blocks: one vectorised loop, which fuses the padding of the last block.
            return apart(then, loop_sum(_diagonals(blocks, axis), (axis,)), batch=axis)
        return then(diagonal_sums(blocks, axis, opaque_zero(blocks.dtype), add_in_a_loop))


def _diagonals(x: jax.Array, axis: int) -> jax.Array:
    """The matrix at `axis`, with its anti-diagonals as columns, and zeros where they are short."""
    rows, columns = x.shape[axis : axis + 2]
    grid = columns, rows + columns - 1
    column, diagonal = (lax.broadcasted_iota(canonicalize_dtype(int), grid, i) for i in (0, 1))
    row = diagonal - column
    index = (*[slice(None)] * axis, jnp.clip(row, 0, rows - 1), column)
    picked = x.at[index].get(mode="promise_in_bounds")
    inside = lax.broadcast_in_dim((row >= 0) & (row < rows), picked.shape, (axis, axis + 1))
    return jnp.where(inside, picked, np.zeros((), x.dtype))
