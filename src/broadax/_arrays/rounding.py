"""The cast that ends a wide sum.

Given a float32 sum and a plain cast to bfloat16, a TPU's compiler moves the cast into the sum, and
so adds across devices in 16 bits. It does not look through `reduce_precision`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .linear import linear_primitive, lower_as
from .operands import is_narrow


def rounded(total: jax.Array, dtype: np.dtype) -> jax.Array:
    """`total` as `dtype`. Unlike `astype`, it keeps the weak type where there is nothing to do."""
    if total.dtype == dtype:
        return total
    if is_narrow(dtype) and jnp.issubdtype(total.dtype, jnp.floating):
        return round_p.bind(total, dtype=np.dtype(dtype))
    return lax.convert_element_type(total, dtype)


def _cast(x: jax.Array, *, dtype: np.dtype) -> jax.Array:
    return lax.convert_element_type(x, dtype)


def _cast_on_tpu(x: jax.Array, *, dtype: np.dtype) -> jax.Array:
    if dtype == jnp.bfloat16:
        x = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return lax.convert_element_type(x, dtype)


def _batch(_: Any, x: jax.Array, dim: int, *, dtype: np.dtype) -> tuple[jax.Array, int]:
    return round_p.bind(x, dtype=dtype), dim


round_p = linear_primitive(
    "broadax_round",
    _cast,
    lambda x, dtype: x.update(dtype=dtype, weak_type=False),
    lambda ct, x, dtype: _cast(ct, dtype=x.dtype),
    _batch,
)
lower_as(round_p, _cast_on_tpu, "tpu")
