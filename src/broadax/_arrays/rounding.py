"""Keeping XLA from changing how a value is rounded.

Given a float32 sum and a plain cast to bfloat16, a TPU's compiler moves the cast into the sum, and
so adds across devices in 16 bits. It does not look through `reduce_precision`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .linear import linear_primitive, lower_as


def rounded(total: jax.Array, dtype: np.dtype) -> jax.Array:
    """`total` as `dtype`. A traced float32 result is guarded too, since the caller may cast it."""
    guard = total.dtype == np.float32 and isinstance(total, jax.core.Tracer)
    if guard and jnp.issubdtype(dtype, jnp.floating):
        return round_p.bind(total, dtype=np.dtype(dtype))
    return cast(total, dtype=dtype)


def cast(x: jax.Array, *, dtype: np.dtype) -> jax.Array:
    """Unlike `astype`, keeps the weak type where there is nothing to do."""
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def _cast_on_tpu(x: jax.Array, *, dtype: np.dtype) -> jax.Array:
    mantissa_bits = 7 if dtype == jnp.bfloat16 else 23  # no fewer than the cast keeps
    return cast(lax.reduce_precision(x, 8, mantissa_bits), dtype=dtype)


def _batch(_: Any, x: jax.Array, dim: int, *, dtype: np.dtype) -> tuple[jax.Array, int]:
    return round_p.bind(x, dtype=dtype), dim


round_p = linear_primitive(
    "broadax_round",
    cast,
    lambda x, dtype: x.update(dtype=dtype, weak_type=x.weak_type and dtype == x.dtype),
    lambda ct, x, dtype: cast(ct, dtype=x.dtype),
    _batch,
)
lower_as(round_p, _cast_on_tpu, "tpu")


def hidden_zero() -> jax.Array:
    """-0.0, which changes nothing that it is added to. So a fused `a * b + zero` is `a * b`.

    It comes out of a loop, since jaxlib 0.10 drops barriers before it fuses. XLA would unroll a
    loop of one step.
    """
    zero = lax.optimization_barrier(np.float32(0))
    return lax.fori_loop(np.int32(0), np.int32(3), lambda _, x: -x, zero)


def rounded_as_stored(x: jax.Array) -> jax.Array:
    """XLA may otherwise keep a 16-bit float in float32 between two operations."""
    if not (jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 2):
        return x
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
