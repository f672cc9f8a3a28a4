"""What XLA:CPU wants of a tile: its size, its layout, and how to reduce it."""

import functools
from collections.abc import Iterable
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._compat import LIBRARY_DROPS_NANS, LIBRARY_FUSES_WRONGLY, MAX_KEPT_RUN, written_out
from .sums import plan_for, run_plan

MIN_BYTES = 2**20
"""For a smaller array, no loop is worth its cost."""
MIN_PRODUCT_BYTES = 64 * 2**20
"""A matmul is *deep* if it sums over more than `MAX_SPLIT` features. Its result is costly to
compute again, so it is tiled only to save memory."""
FRESH_BYTES = 32 * 2**20
"""A larger piece of memory comes fresh from the system on each call."""
LARGE_BYTES = 256 * 2**20
"""From this size on, keeping an array out of memory is worth a little time."""
MIN_ROWS = 50_000
"""XLA's kernel library has a fixed cost for each row, that is each stretch of the last axis. From
so many rows on, even a small array is faster computed again for a backward pass than kept."""
TILE_BYTES = 16 * 2**20
"""Smaller tiles fit a nearer cache, but their kernels are too short to share between threads."""
PRODUCT_TILE_BYTES = 32 * 2**20
"""The library packs a matmul's other operand anew for each tile, so those tiles are larger."""
ROOM_BYTES = 256 * 2**20
"""Enough for 128 rows of logits over a vocabulary of 160,000."""
LONG_ROW = 256
"""From this length on, and after a deep matmul, the library does best to fuse all that it can."""
MAX_SPLIT = 4
"""Coordinates are best kept as separate arrays: all work on them then fuses into plain loops."""
LANES_BYTES = 3 * 2**18
"""The lanes that one loop updates: enough to be shared between threads, and still in a cache."""
MIN_TERMS = 16
"""Each lane should add up so many terms."""
VECTOR = 8
MAX_TAIL_COST = 1.5
"""A sweep vectorises along a dim that it keeps, if that has no higher `tail_cost`."""
MIN_VECTOR = 128
"""Otherwise it vectorises along the swept dim, and takes at least so much of it in a step."""
MAX_FOLDS = 8
"""More folds spare loads and stores of the lanes, and make more operations to compile."""
MAX_FEATURES, MAX_UNROLLED = 16, 32
"""The longest dim that a sweep unrolls, and the most parts that it holds one value in."""
STREAMED_DEPTH = 32
"""The library fuses a matmul over so many features with its reader. It may store a thinner one."""
MAX_FUSED_STEPS = 4
"""Up to so many elementwise operations are fused into the loop that sums them, which is twice as
fast as storing their result. With more, the loop is not vectorised, and up to ten times slower."""
SLOW_FUNCTIONS = frozenset({lax.cos_p, lax.sin_p})
"""XLA takes these for cheap, and repeats them for each reader. But it does not vectorise them."""
UNSHARED = 3, 5, 7, 9
"""XLA shares a loop between two threads by its first axis, but not one of these lengths."""
MAX_JOINED = 64
"""Up to so many rows are joined by one loop, where the library is slow for their length."""


def reduce_floats(
    name: str, x: jax.Array, axes: tuple[int, ...], steps: int, long_rows: bool
) -> jax.Array:
    """The "sum", "max", "min", "argmax" or "argmin" of a tile that `steps` operations compute.

    With `long_rows`, the library computes the tile too, wherever it can be trusted to.
    """
    if long_rows and not (LIBRARY_FUSES_WRONGLY or name.startswith("arg")):
        if name == "sum":
            return run_plan(plan_for(x.shape, axes, x.dtype), x)
        return getattr(lax, f"reduce_{name}")(x, axes)
    if name == "sum" and axes[-1] == x.ndim - 1 and 0 < steps <= MAX_FUSED_STEPS:
        return run_plan(plan_for(x.shape, axes, x.dtype, in_place=False), x, in_place=False)
    # Otherwise one plain loop computes the tile, and the library reduces it from the cache.
    x = written_out(x)
    if name == "sum":
        return run_plan(plan_for(x.shape, axes, x.dtype), x)
    extreme = _extreme(name.removeprefix("arg"), x, axes)
    if not name.startswith("arg"):
        if LIBRARY_DROPS_NANS and not _is_joined(x, axes):
            # A sum of magnitudes is a NaN only if a term is.
            return jnp.where(jnp.isnan(lax.reduce_sum(abs(x), axes)), np.nan, extreme)
        return extreme
    # XLA's own `argmin` is a scalar loop. The library finds the least position six times faster.
    (axis,), count = axes, x.shape[axes[0]]
    if count > 2**24:
        return getattr(jnp, name)(x, axis)
    places = lax.broadcasted_iota(np.float32, x.shape, axis)
    found = jnp.where(x == lax.expand_dims(extreme, axes), places, np.inf)
    first = _extreme("min", written_out(jnp.where(jnp.isnan(x), places - count, found)), axes)
    return jnp.where(first < 0, first + count, first)


def _is_joined(x: jax.Array, axes: tuple[int, ...]) -> bool:
    run = prod(x.shape[axes[-1] + 1 :])
    return len(axes) == 1 and x.shape[axes[0]] <= MAX_JOINED and run > MAX_KEPT_RUN


def _extreme(name: str, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    if _is_joined(x, axes):
        return functools.reduce(getattr(lax, name), jnp.unstack(x, axis=axes[0]))
    return getattr(lax, f"reduce_{name}")(x, axes)


def once_ready(number: np.ndarray, arrays: Iterable[jax.Array]) -> jax.Array:
    """`number`, which seems to depend on `arrays`.

    XLA:CPU starts all that it can at once. It would fill the results of every loop in a model
    before the first layer runs, and keep them all that time.
    """
    never, held = lax.optimization_barrier((False, list(arrays)))
    for x in held:
        never &= x[(0,) * x.ndim].astype(bool)
    return jnp.where(never, never.astype(number.dtype), number)


def tail_cost(length: int) -> float:
    """How many times as long a loop takes for being so short, and not a whole number of vectors."""
    vectors, tail = divmod(length, VECTOR)
    return (vectors + tail + 0.5) * VECTOR / length
