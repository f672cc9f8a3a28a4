"""The steps of reading windows and adding them back that XLA:CPU does better in its own way."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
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


def _sliced_axes(plan: ReadPlan) -> dict[int, int]:
    """The last axes of the result that are one slice of the base, by the group that each is in."""
    ends = accumulate(len(group.layout.shape) for group in plan.groups)
    inner = {end - 1: i for i, end in enumerate(ends) if plan.groups[i].layout.strides[-1:] == (1,)}
    sliced: dict[int, int] = {}
    for axis, number in reversed(list(enumerate(plan.order))):
        if number not in inner or any(group < inner[number] for group in sliced):
            break
        sliced[inner[number]] = axis
    return sliced


def are_patches(plan: ReadPlan) -> bool:
    """Whether it reads windows along several axes, each of which is one slice of the base."""
    windows = (i for i, group in enumerate(plan.groups) if len(group.layout.shape) > 1)
    static = all(type(n) is int for n in (*plan.lengths, *plan.shape))
    return len(plan.overlaps) > 1 and static and _sliced_axes(plan).keys() >= set(windows)


def slice_patches(x: jax.Array, plan: ReadPlan) -> jax.Array:
    """One gather. Read axis by axis, they would be stored again in another order."""
    sliced, dtype = _sliced_axes(plan), canonicalize_dtype(int)
    counts, places = plan.shape[: -len(sliced)], iter(np.argsort(plan.order).tolist())
    starts, batches = dict[int, jax.Array](), dict[int, int]()
    for i, (length, layout) in enumerate(plan.groups):
        steps = [(next(places), stride) for stride in layout.strides]
        terms = [n * lax.broadcasted_iota(dtype, counts, at) for at, n in steps if at < len(counts)]
        if layout.shape != (length,):
            starts[i] = sum(terms, jnp.full(counts, layout.offset, dtype))
        elif terms:  # an axis that is passed through so keeps its sharding
            batches[i] = steps[0][0]
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(len(counts), len(plan.shape))),
        collapsed_slice_dims=tuple(i for i in starts if i not in sliced),
        start_index_map=tuple(starts),
        operand_batching_dims=tuple(batches),
        start_indices_batching_dims=tuple(batches.values()),
    )
    sizes = [plan.shape[sliced[i]] if i in sliced else 1 for i in range(x.ndim)]
    indices = jnp.stack(list(starts.values()), -1)
    return lax.gather(x, indices, numbers, sizes, mode="promise_in_bounds")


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
