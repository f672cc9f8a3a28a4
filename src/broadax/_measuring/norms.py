"""Relative L2 errors, in parts that can be added up over steps, devices and arrays."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays.operands import accumulator
from .._arrays.sharding import completed


class Distance(NamedTuple):
    """How far an array is from its reference. Each field is the logarithm of a sum."""

    difference: float
    """The squares of the differences."""
    size: float
    """The squares of the reference."""
    overflowed: float
    """The elements that are finite in the reference alone."""
    unknown: float
    """The elements that differ from a reference which is not finite. They count nowhere else."""

    @property
    def overflows(self) -> bool:
        return self.overflowed > -math.inf

    @property
    def known(self) -> "Distance":
        return self._replace(unknown=-math.inf)

    @property
    def error(self) -> float:
        """NaN if the unknown elements are all that there is to go by."""
        if self.overflows:
            return math.inf
        if self.difference == -math.inf:
            return math.nan if self.size == -math.inf < self.unknown else 0.0
        with np.errstate(over="ignore"):
            return float(np.exp((self.difference - self.size) / 2))


def together(readings: Any) -> Distance:
    """The distance of several arrays as one, from the rows that `compare` gave for each."""
    rows = np.asarray(readings, np.float64).reshape(-1, len(Distance._fields))
    return Distance(*map(float, np.logaddexp.reduce(rows, 0, initial=-np.inf)))


def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x.real) & jnp.isfinite(x.imag) if jnp.iscomplexobj(x) else lax.is_finite(x)


def compare(got: jax.Array, reference: jax.Array) -> jax.Array:
    """The fields of a `Distance`, on the device."""
    dtype = accumulator(got.dtype, reference.dtype)
    got, reference = (completed(lax.convert_element_type(x, dtype)) for x in (got, reference))
    known = _is_finite(reference)
    counted = known & _is_finite(got)
    counts = known & ~counted, ~known & (got != reference)
    got, reference = (jnp.where(counted, x, 0) for x in (got, reference))
    # Squares of gradients would underflow. XLA divides by way of a reciprocal, which must not.
    limits = jnp.finfo(dtype)
    largest = jnp.max(jnp.maximum(abs(got), abs(reference)), initial=0)
    scale = jnp.clip(largest, limits.tiny, float(limits.max) ** 0.75).astype(limits.dtype)
    got, reference = (x / scale.astype(dtype) for x in (got, reference))
    squares = (
        jnp.log(jnp.sum(abs(x) ** 2)) + 2 * jnp.log(scale) for x in (got - reference, reference)
    )
    logs = (jnp.log(jnp.sum(x, dtype=np.float32)) for x in counts)
    return jnp.stack([x.astype(np.float32) for x in (*squares, *logs)])


def as_stored(x: jax.Array, dtype: Any) -> jax.Array:
    """`x`, a narrow float, in float32, with the rounding that XLA may skip between two casts."""
    limits = jnp.finfo(dtype)
    wide = lax.convert_element_type(x, np.float32)
    if has_unreduced_axes(wide):
        return wide
    wide = lax.reduce_precision(wide, 8, limits.nmant)
    if not overflows_early(dtype):
        return wide
    return jnp.where(abs(wide) > float(limits.max), wide * np.float32(np.inf), wide)


def has_unreduced_axes(x: jax.Array) -> bool:
    aval = jax.typeof(x)
    return bool(aval.mat.unreduced or aval.sharding.spec.unreduced)


def overflows_early(dtype: Any) -> bool:
    """Whether it has less range than float32, as float16 has and bfloat16 has not."""
    return bool(jnp.finfo(dtype).maxexp < np.finfo(np.float32).maxexp)
