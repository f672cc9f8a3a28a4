"""The public sums: the transposes of the broadcasts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from .._integers.arguments import AxesLike, Shape, ShapeLike, as_shape
from .._integers.shapes import place
from .operands import Operand, accumulator, as_array, type_of
from .primitives import sum_p
from .rounding import cast, rounded
from .sharding import cotangent_across_devices, explicit_sharding, placed_like


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a sum of `dtype`."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    if not (jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_):
        raise TypeError(f"cannot sum an array of dtype {dtype}")
    return jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((), dtype)).dtype


def _sum(
    x: jax.Array,
    shape: Shape,
    positions: tuple[int, ...],
    dtype: np.dtype | None,
    sharding: NamedSharding | None = None,
) -> jax.Array:
    natural = sum_dtype(x.dtype)
    dtype = natural if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if dtype == np.bool_:
        return _sum(cast(x, dtype=dtype), shape, positions, np.dtype(int), sharding) != 0
    if not (jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.floating)):
        x = cast(x, dtype=accumulator(dtype))
    if x.shape == shape and sharding in (None, jax.typeof(x).sharding):
        return cast(x, dtype=dtype)
    return sum_p.bind(x, shape=shape, positions=positions, sharding=sharding, dtype=dtype)


_sum_compiled = jax.jit(_sum, static_argnums=(1, 2, 3), inline=True)


def sum_to_shape(
    x: Operand, shape: ShapeLike, *, axes: AxesLike = None, dtype: DTypeLike | None = None
) -> jax.Array:
    """`x` summed down to `shape`: the transpose of `broadcast_to`.

    Floats of 16 bits or fewer are accumulated in float32 and rounded once. An empty sum is 0.

    Args:
        x: The array to sum.
        shape: The result's shape, which must broadcast to `x.shape`.
        axes: Where the axes of `shape` sit in `x.shape`, as in `broadcast_to`.
        dtype: The result's dtype. By default that of `x`, or `jnp.sum`'s for bool and integers.

    Raises:
        BroadcastError: If `shape` does not broadcast to `x.shape`.

    Examples:
        >>> bx.sum_to_shape(jnp.ones((4, 2, 3)), (2, 1))
        Array([[12.],
               [12.]], dtype=float32)
        >>> bx.sum_to_shape(jnp.ones(70000, jnp.float16), (), dtype=jnp.float32)
        Array(70000., dtype=float32)
    """
    x, shape = as_array(x), as_shape(shape)
    positions = place(shape, x.shape, axes, summing=True)
    run = _sum if isinstance(x, jax.core.Tracer) else _sum_compiled  # one dispatch outside `jit`
    return run(x, shape, positions, None if dtype is None else np.dtype(dtype))


def sum_like(x: Operand, other: Operand, *, axes: AxesLike = None) -> jax.Array:
    """`x` summed into a valid cotangent for `other`: the one line of a `custom_vjp` backward rule.

    The result has the shape, dtype and sharding of `other`. Under `shard_map` with
    `check_vma=True`, it is also summed over the mesh axes that `other` is replicated on. It is
    rounded once, at the end. For a real `other`, the real part of a complex `x` is taken.

    Args:
        x: The cotangent of the broadcast value.
        other: The operand that was broadcast, or a `jax.ShapeDtypeStruct`. Its values are not read.
        axes: Where the axes of `other` sit in `x.shape`, as in `broadcast_to`.

    Examples:
        >>> bx.sum_like(jnp.ones((4, 3)), jnp.zeros(3, jnp.bfloat16))
        Array([4, 4, 4], dtype=bfloat16)
    """
    x, primal = placed_like(as_array(x), other), type_of(other)
    if jnp.iscomplexobj(x) and not jnp.issubdtype(primal.dtype, jnp.complexfloating):
        x = x.real
    inexact = [dtype for dtype in (x.dtype, primal.dtype) if jnp.issubdtype(dtype, jnp.inexact)]
    wide = accumulator(*inexact) if inexact else None
    positions = place(primal.shape, x.shape, axes, summing=True)
    total = _sum(x, primal.shape, positions, wide, explicit_sharding(primal.to_ct_aval()))
    return rounded(cotangent_across_devices(total, primal), primal.dtype)
