"""The two primitives, broadcast and sum, each the transpose of the other.

Both take `shape` (of their result), `positions` (where the small array's axes sit in the large
one) and `sharding` (of their result on an explicit mesh, or `None`).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from .._compat import LIBRARY_FUSES_WRONGLY, axes_to_reduce, library_may_read, written_out
from .._cpu.sums import kept_from_readers, plan_for, run_plan
from .._integers.arguments import Shape
from .._integers.shapes import stretched_axes
from .linear import linear_primitive, lower_as
from .operands import accumulator, is_narrow
from .rounding import rounded
from .sharding import explicit_sharding, insert_mapped_axis, is_whole, partitions, with_partitions
from .wide import lowering_of

Positions = tuple[int, ...]


def insert(values: Sequence[Any], index: int, value: Any) -> tuple[Any, ...]:
    return (*values[:index], value, *values[index:])


def _with_mapped_axis(positions: Positions, small: int, large: int) -> Positions:
    """`positions` once both arrays have gained an axis, at `small` and at `large`."""
    return insert([i + (i >= large) for i in positions], small, large)


def _broadcast(
    x: jax.Array, *, shape: Shape, positions: Positions, sharding: NamedSharding | None
) -> jax.Array:
    return lax.broadcast_in_dim(x, shape, positions, out_sharding=sharding)


def _broadcast_type(
    x: Any, *, shape: Shape, positions: Positions, sharding: NamedSharding | None
) -> Any:
    return lax.broadcast_in_dim_p.abstract_eval(
        x, shape=shape, broadcast_dimensions=positions, sharding=sharding
    )[0]


def _broadcast_transpose(ct: jax.Array, x: Any, *, positions: Positions, **_: Any) -> jax.Array:
    return sum_p.bind(
        ct, shape=x.shape, positions=positions, sharding=explicit_sharding(x), dtype=x.dtype
    )


def _broadcast_batch(
    axis: Any,
    x: jax.Array,
    dim: int,
    *,
    shape: Shape,
    positions: Positions,
    sharding: NamedSharding | None,
) -> tuple[jax.Array, int]:
    out_dim = positions[dim - 1] + 1 if dim else 0
    out = broadcast_p.bind(
        x,
        shape=insert(shape, out_dim, x.shape[dim]),
        positions=_with_mapped_axis(positions, dim, out_dim),
        sharding=insert_mapped_axis(sharding, out_dim, axis),
    )
    return out, out_dim


def _sum(
    x: jax.Array,
    *,
    shape: Shape,
    positions: Positions,
    sharding: NamedSharding | None,
    dtype: np.dtype,
) -> jax.Array:
    """One wide reduce, which neither slices nor reshapes its operand."""
    wanted = partitions(sharding, len(shape))
    axes = axes_to_reduce(x.shape, stretched_axes(shape, x.shape, positions))
    kept = [i for i, position in enumerate(positions) if position not in axes]
    if sharding is not None:
        sharding = with_partitions(sharding, [wanted[i] for i in kept])
    wide = lax.convert_element_type(x, accumulator(x.dtype, dtype))
    if sharding is not None and sharding.spec.reduced:  # which `reduce_sum` refuses to produce
        total = jax.reshard(lax.reduce_sum(wide, axes), sharding)
    else:
        total = lax.reduce_sum(wide, axes, out_sharding=sharding)
    return lax.expand_dims(rounded(total, dtype), [i for i in range(len(shape)) if i not in kept])


def _planned_sum(
    x: jax.Array, *, shape: Shape, positions: Positions, dtype: np.dtype, in_place: bool, **_: Any
) -> jax.Array:
    plan = plan_for(x.shape, stretched_axes(shape, x.shape, positions), x.dtype, in_place)
    total = run_plan(plan, lax.convert_element_type(x, accumulator(x.dtype, dtype)), in_place)
    total = lax.convert_element_type(total, dtype)
    if is_narrow(x.dtype):
        total = kept_from_readers(total, plan)
    return total.reshape(shape)


def _unplanned_sum(x: jax.Array, *, in_place: bool, **params: Any) -> jax.Array:
    return _sum(x if in_place else written_out(x), **params)


def _lower_sum(context: Any, x: Any, **params: Any) -> Any:
    """Notes what produces the operand, which the cached rules of `lowered_sum_p` cannot see."""
    bind = partial(lowered_sum_p.bind, in_place=library_may_read(context, x))
    return lowering_of(bind)(context, x, **params)


def _lower_sum_on_cpu(context: Any, x: Any, *, in_place: bool, **params: Any) -> Any:
    (operand,) = context.avals_in
    floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in (operand.dtype, params["dtype"]))
    plannable = (
        floats and is_whole(context, operand) and all(type(size) is int for size in operand.shape)
    )
    expansion = partial(
        _planned_sum if plannable else _unplanned_sum, in_place=in_place or not floats
    )
    return lowering_of(expansion)(context, x, **params)


def _sum_type(
    x: Any, *, shape: Shape, positions: Positions, sharding: NamedSharding | None, dtype: np.dtype
) -> Any:
    if sharding is None:
        held = partitions(x.sharding, x.ndim)
        summed = stretched_axes(shape, x.shape, positions)
        sharding = with_partitions(
            x.sharding, [None if i in summed else held[i] for i in positions]
        )
    weak_type = x.weak_type and dtype == x.dtype
    return x.update(shape=shape, dtype=dtype, weak_type=weak_type, sharding=sharding)


def _sum_transpose(ct: jax.Array, x: Any, *, positions: Positions, **_: Any) -> jax.Array:
    if ct.dtype != x.dtype:
        ct = lax.convert_element_type(ct, x.dtype)
    return broadcast_p.bind(ct, shape=x.shape, positions=positions, sharding=explicit_sharding(x))


def _sum_batch(
    axis: Any,
    x: jax.Array,
    dim: int,
    *,
    shape: Shape,
    positions: Positions,
    sharding: NamedSharding | None,
    dtype: np.dtype,
) -> tuple[jax.Array, int]:
    out_dim = sum(i < dim for i in positions)
    out = sum_p.bind(
        x,
        shape=insert(shape, out_dim, x.shape[dim]),
        positions=_with_mapped_axis(positions, out_dim, dim),
        sharding=insert_mapped_axis(sharding, out_dim, axis),
        dtype=dtype,
    )
    return out, out_dim


broadcast_p = linear_primitive(
    "broadax_broadcast", _broadcast, _broadcast_type, _broadcast_transpose, _broadcast_batch
)
sum_p = linear_primitive("broadax_sum", _sum, _sum_type, _sum_transpose, _sum_batch)
mlir.register_lowering(sum_p, _lower_sum, cacheable=not LIBRARY_FUSES_WRONGLY)

lowered_sum_p = core.Primitive("broadax_sum")
"""`sum_p` while it is lowered. `in_place` says whether the CPU library may compute its operand."""
lowered_sum_p.def_abstract_eval(lambda x, in_place, **params: _sum_type(x, **params))
lower_as(lowered_sum_p, lambda x, in_place, **params: _sum(x, **params))
mlir.register_lowering(lowered_sum_p, _lower_sum_on_cpu, platform="cpu")


def as_sum_to_shape(eqn: Any) -> dict[str, Any] | None:
    """The parameters of `sum_p`, less `dtype`, for a sum that asks for no more than that does."""
    params = eqn.params
    if eqn.primitive is sum_p:
        return dict(params)
    if eqn.primitive is not lax.reduce_sum_p or set(params) != {"axes", "out_sharding"}:
        return None
    return {
        "shape": eqn.outvars[0].aval.shape,
        "positions": tuple(i for i in range(eqn.invars[0].aval.ndim) if i not in params["axes"]),
        "sharding": params["out_sharding"],
    }
