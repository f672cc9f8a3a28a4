"""Turning what users pass as arrays into arrays, and the dtypes that they are summed in."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Operand: TypeAlias = Any
"""A `jax.Array`, a tracer, a NumPy array, a Python scalar, a nested list or a `View`."""


def as_array(x: Operand) -> jax.Array:
    if isinstance(x, jax.Array):
        return x
    if x is None or isinstance(x, str | bytes | dict | jax.ShapeDtypeStruct):
        raise TypeError(f"expected an array, a scalar, a nested list or a View, but got {x!r}")
    if hasattr(x, "todense"):
        raise TypeError(f"expected a dense array, but got a {type(x).__name__}; call `todense()`")
    return jnp.asarray(x)


def type_of(x: Operand) -> Any:
    """The shape, dtype, sharding and varying axes of `x`, without touching its data."""
    if isinstance(x, jax.Array):
        return jax.typeof(x)
    if isinstance(x, jax.ShapeDtypeStruct):
        return type_of_call(lambda a: a, x)
    if isinstance(x, np.ndarray):
        return type_of(jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)))
    return type_of_call(lambda: as_array(x))


def type_of_call(fn: Callable[..., jax.Array], *args: Any) -> Any:
    return jax.make_jaxpr(fn)(*args).out_avals[0]


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a float too short to accumulate in."""
    return jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4


def accumulator(*dtypes: DTypeLike) -> np.dtype:
    """The dtype to add in: it holds all of `dtypes`, and is no narrow float."""
    return np.result_type(*(np.float32 if is_narrow(dtype) else dtype for dtype in dtypes))
