"""Holding a float as a mantissa and an exponent, so that a product of many cannot overflow."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_CHUNK = 32
"""So many mantissas are multiplied at a time."""


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def decomposed(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A mantissa from 1 up to 2 in size, and an int32. A zero, an infinity or a NaN stays, with 0.

    It is for float32 and float64. Unlike `jnp.frexp`, it takes a few operations on the bits.
    """
    info, word = jnp.finfo(x.dtype), _unsigned(x.dtype).type
    bits, place, ones = lax.bitcast_convert_type(x, word), word(info.nmant), 2**info.nexp - 1
    field = (bits >> place) & word(ones)
    mantissa = (bits & ~word(ones << info.nmant)) | word(ones // 2 << info.nmant)
    is_normal = (field != word(0)) & (field != word(ones))
    exponent = jnp.where(is_normal, field.astype(np.int32) - ones // 2, 0)
    return lax.select(is_normal, lax.bitcast_convert_type(mantissa, x.dtype), x), exponent


def power_of_two(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    """Exactly, or else the nearest normal number."""
    info, word = jnp.finfo(dtype), _unsigned(dtype).type
    field = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
    return lax.bitcast_convert_type(field.astype(word) << word(info.nmant), dtype)


def multiplied(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The product of two such pairs. Its mantissa is not brought back under 2."""
    return a[0] * b[0], a[1] + b[1]


def normalised(mantissa: jax.Array, exponent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With a mantissa under 2, and an exponent of which `_CHUNK` can be added."""
    mantissa, more = decomposed(mantissa)
    return mantissa, jnp.clip(exponent + more, -(2**30) // _CHUNK, 2**30 // _CHUNK)


def product(mantissas: jax.Array, exponents: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Along the first axis."""
    while True:
        mantissas, exponents = normalised(mantissas, exponents)
        if (count := len(mantissas)) == 1:
            return mantissas[0], exponents[0]
        chunk, rest = min(count, _CHUNK), mantissas.shape[1:]
        edges = [(0, -count % chunk, 0), *[(0, 0, 0)] * len(rest)]
        mantissas, exponents = (
            lax.pad(x, np.array(neutral, x.dtype), edges).reshape(chunk, -1, *rest)
            for x, neutral in ((mantissas, 1), (exponents, 0))
        )
        mantissas, exponents = lax.reduce_prod(mantissas, (0,)), lax.reduce_sum(exponents, (0,))


def joined(mantissa: jax.Array, exponent: jax.Array) -> jax.Array:
    """`mantissa * 2**exponent`. The power takes two steps, since it alone may be out of range."""
    half = exponent >> 1
    first, second = (power_of_two(x, mantissa.dtype) for x in (half, exponent - half))
    return mantissa * first * second
