"""The steps of reading windows and adding them back that XLA:CPU does better in its own way."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.dtypes import canonicalize_dtype

from .._integers.arguments import Size
from .._integers.read_plan import ReadPlan
from .sum_plan import MAX_LOOP, MIN_RUN
from .sums import apart, loop_sum

MAX_WASTE = 4
"""Windows with gaps are read whole if that touches at most so many times the elements needed.
Beyond it, a scatter adds them back faster."""


def slice_windows(x: jax.Array, axis: int, starts: jax.Array, width: Size) -> jax.Array:
    """One slice for each window."""
    read: Any = jax.vmap(partial(lax.dynamic_slice_in_dim, slice_size=width), (None, 0))
    # Each row gets its own starts, or XLA lays the result out window-major, and then copies it.
    for _ in range(axis):
        read = jax.vmap(read)
    return read(x, lax.broadcast(starts, x.shape[:axis]))


def taps_pay(plan: ReadPlan) -> bool:
    """Plain windows along the last axis are as fast in blocks, which compile sooner."""
    return not (
        len(plan.overlaps) == 1
        and plan.groups[-1].layout.strides[1:] == (1,)
        and list(plan.order) == sorted(plan.order)
    )


def suits_one_loop(hop: Size, columns: Size) -> bool:
    """Whether each window is a few long blocks."""
    return hop >= MIN_RUN and columns <= MAX_LOOP


def add_in_one_loop(
    blocks: jax.Array, axis: int, then: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """One vectorised loop, which fuses the padding of the last block."""
    return apart(then, loop_sum(_diagonals(blocks, axis), (axis,)), batch=axis)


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
