"""What XLA:CPU wants of a tile: its size, its layout, and how to reduce it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._compat import written_out
from .sums import plan_for, run_plan

MAX_BYTES = 8 * 2**20
"""Smaller tiles fit a nearer cache, but their kernels are too short to share between threads."""
MAX_SPLIT = 4
"""Coordinates are best kept as separate arrays: all work on them then fuses into plain loops."""
MIN_RUN = 32
"""A loop along a shorter last axis is hardly vectorised."""


def reduce_floats(name: str, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The "sum", "max", "min", "argmax" or "argmin" of a tile, in any shape."""
    if name == "sum":
        return run_plan(plan_for(x.shape, axes, x.dtype, in_place=False), x, in_place=False)
    x = written_out(x)  # twice as fast as letting the library compute it
    extreme = lax.reduce_max(x, axes) if name.endswith("max") else lax.reduce_min(x, axes)
    if not name.startswith("arg"):
        return extreme
    # XLA's own `argmin` is a scalar loop. The library finds the least position six times faster.
    (axis,) = axes
    if x.shape[axis] > 2**24:
        return getattr(jnp, name)(x, axis)
    found = (x == lax.expand_dims(extreme, axes)) | jnp.isnan(x)
    places = jnp.where(found, lax.broadcasted_iota(np.float32, x.shape, axis), np.inf)
    return lax.reduce_min(written_out(places), axes)
