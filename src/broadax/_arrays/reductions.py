"""Reductions that read their operand once, where the plain ones read it twice or sort it."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MIN_GROUP = 32


def peak_and_weight(x: jax.Array, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """The maximum of floats, and `exp(x - maximum).sum()`. If it is not finite, `exp(x).sum()`."""

    def joined(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        is_higher, scale = a[0] > b[0], jnp.where(a[0] == b[0], 1, jnp.exp(-abs(a[0] - b[0])))
        higher, lower = lax.select(is_higher, a[1], b[1]), lax.select(is_higher, b[1], a[1])
        return lax.max(a[0], b[0]), higher + scale * lower

    start = np.array(-np.inf, x.dtype), np.zeros((), x.dtype)
    peak, weight = lax.reduce((x, jnp.ones_like(x)), start, joined, axes)
    return peak, jnp.where(jnp.isfinite(peak), weight, jnp.exp(peak))


def joined_counts(
    pick: Callable[[Any, Any], jax.Array], a: Sequence[jax.Array], b: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The extreme of two parts and how many equal it, from the same of each part."""
    extreme = pick(a[0], b[0])
    return extreme, lax.add(*(jnp.where(x == extreme, count, 0) for x, count in (a, b)))


def extreme_and_count(
    x: jax.Array, axes: Sequence[int], largest: bool
) -> tuple[jax.Array, jax.Array]:
    """The maximum or the minimum of floats, and how many equal it."""
    joined = partial(joined_counts, lax.max if largest else lax.min)
    start = np.array(-np.inf if largest else np.inf, x.dtype), np.int32(0)
    extreme, count = lax.reduce((x, jnp.ones_like(x, np.int32)), start, joined, axes)
    return extreme, count.astype(x.dtype)


def _in_total_order(x: jax.Array) -> jax.Array:
    """Integers in the order that `top_k` gives floats, with -0.0 under 0.0 and NaNs at the ends."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        return x
    bits = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def group_for(size: int, k: int, dtype: np.dtype) -> int | None:
    """How many elements of a row `top_k_by_groups` takes together, if that spares much."""
    group = max(2 ** isqrt(size // max(k, 1)).bit_length() // 2, MIN_GROUP)
    suits = jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
    return group if suits and dtype.itemsize > 1 and 0 < 4 * k * group <= size < 2**30 else None


def top_k_by_groups(
    rows: jax.Array, k: int, group: int, top_k: Callable[[jax.Array], Any]
) -> list[jax.Array]:
    """`top_k` of a matrix, with the same order of ties. It ranks only the `k` best groups of a row.

    Each of the `k` best elements lies in a group whose own best is at least as good, and so in one
    of those. They are put back in order, so that of equal elements the first still wins.
    """
    (count, size), keys = rows.shape, _in_total_order(rows)
    lowest = np.array(jnp.iinfo(keys.dtype).min, keys.dtype)
    padded = lax.pad(keys, lowest, [(0, 0, 0), (0, -size % group, 0)])
    groups = jnp.sort(top_k(lax.reduce_max(padded.reshape(count, -1, group), (2,)))[1])
    offsets = lax.broadcasted_iota(groups.dtype, (1, 1, group), 2)
    places = (groups[..., None] * group + offsets).reshape(count, k * group)
    values = jnp.take_along_axis(rows, places, 1, mode="clip")
    _, best = top_k(jnp.where(places < size, _in_total_order(values), lowest))
    return [jnp.take_along_axis(x, best, 1, mode="promise_in_bounds") for x in (values, places)]
