"""A scatter-add of narrow floats that adds in float32, and rounds once.

It takes the operands and parameters of `lax.scatter_add_p`, less `update_jaxpr`. It is a primitive
so that its lowering, which alone knows whether anything is sharded, can spare a copy of the table.
"""

from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching, mlir, xla

from .._compat import Primitive, open_jaxpr
from .._internals import checkify_as
from .rounding import rounded
from .sharding import is_whole
from .wide import lowering_of

MAX_SHARE = 0.5
"""With more lookups than this share of the rows, the whole table in float32 costs no more."""


def in_float32(params: dict[str, Any]) -> dict[str, Any]:
    """The parameters of a scatter-add, for float32 operands."""
    scalar = jax.ShapeDtypeStruct((), np.float32)
    return params | {"update_jaxpr": open_jaxpr(jax.make_jaxpr(lax.add)(scalar, scalar))}


def _whole_table(table: jax.Array, indices: jax.Array, updates: jax.Array, **params: Any) -> Any:
    table32, updates32 = (lax.convert_element_type(x, np.float32) for x in (table, updates))
    total = lax.scatter_add_p.bind(table32, indices, updates32, **in_float32(params))
    return rounded(total, table.dtype)


def _touched_rows(table: jax.Array, indices: jax.Array, updates: jax.Array, **params: Any) -> Any:
    """Adds each row's updates in the place of its first update, and writes only those rows."""
    numbers = params["dimension_numbers"]
    indexed, windows = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    sizes = [table.shape[axis] for axis in indexed]
    others = [n for axis, n in enumerate(table.shape) if axis not in indexed]
    count = prod(indices.shape[:-1])
    rows = jnp.moveaxis(updates, windows, range(-len(windows), 0)).reshape(count, *others)
    indices = indices.reshape(count, len(indexed))
    mode = "clip" if params["mode"] == lax.GatherScatterMode.CLIP else "fill"

    def at(x: jax.Array, axes: tuple[int, ...]) -> tuple[Any, ...]:
        """The arguments that make `lax.gather` read, and `lax.scatter` write, rows of `x`."""
        offsets, dropped = tuple(range(1, 1 + x.ndim - len(axes))), tuple(sorted(axes))
        slices = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        read = lax.GatherDimensionNumbers(offsets, dropped, axes)
        return (read, slices), lax.ScatterDimensionNumbers(offsets, dropped, axes)

    order = jnp.zeros_like(indices, np.int32, count) + jnp.arange(count, dtype=np.int32)
    first = jnp.full_like(order, count, shape=sizes)
    read, write = at(first, tuple(range(len(sizes))))
    first = lax.scatter_min(first, indices, order, write, mode=mode)
    owners = lax.gather(first, indices, *read, mode=mode, fill_value=count)

    wide = rows.astype(np.float32)
    totals = jnp.zeros_like(wide).at[owners].add(wide, mode="drop")
    read, write = at(table, indexed)
    old = lax.gather(table, indices, *read, mode="clip").astype(np.float32)
    new = (old + totals.at[owners].get(mode="clip")).astype(table.dtype)
    return lax.scatter(table, indices, new, write, mode=mode)


def _touches_few_rows(table: Any, indices: Any, updates: Any, numbers: Any) -> bool:
    """Whether each index picks a whole row, and there are few of them."""
    if numbers.operand_batching_dims or not all(
        type(n) is int for n in table.shape + indices.shape
    ):
        return False
    indexed = numbers.scatter_dims_to_operand_dims
    kept = [axis for axis in range(table.ndim) if axis not in numbers.inserted_window_dims]
    window = dict(zip(kept, (updates.shape[i] for i in numbers.update_window_dims), strict=True))
    whole = all(window.get(i, 1) == (1 if i in indexed else n) for i, n in enumerate(table.shape))
    return whole and prod(indices.shape[:-1]) <= MAX_SHARE * prod(table.shape[i] for i in indexed)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    table, indices, updates = context.avals_in
    sparse = all(is_whole(context, aval) for aval in context.avals_in) and _touches_few_rows(
        table, indices, updates, params["dimension_numbers"]
    )
    expansion = _touched_rows if sparse else _whole_table
    return lowering_of(expansion)(context, *operands, **params)


def _type(table: Any, indices: Any, updates: Any, **params: Any) -> Any:
    table32, updates32 = (x.update(dtype=np.dtype(np.float32)) for x in (table, updates))
    total, _ = lax.scatter_add_p.abstract_eval(table32, indices, updates32, **in_float32(params))
    return total.update(dtype=table.dtype)


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    table, updates = (ad.instantiate_zeros(tangent) for tangent in tangents[::2])
    bind = partial(scatter_sum_p.bind, **params)
    return bind(*primals), bind(table, primals[1], updates)


def _transpose(ct: Any, table: Any, indices: Any, updates: Any, **params: Any) -> Any:
    if type(ct) is ad.Zero:
        return None, None, None
    zeros = [
        ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in (table, updates)
    ]
    back = jax.vjp(lambda t, u: _whole_table(t, indices, u, **params), *zeros)[1](ct)
    first, last = (
        g if ad.is_undefined_primal(x) else None
        for g, x in zip(back, (table, updates), strict=True)
    )
    return first, None, last


def _batch(axis: Any, args: Any, dims: Any, /, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return scatter_sum_p.bind(*args, **params), None
    mapped = jax.vmap(partial(_whole_table, **params), tuple(dims), spmd_axis_name=axis.spmd_name)
    return mapped(*args), 0


scatter_sum_p = Primitive("broadax_scatter_sum", _whole_table)
scatter_sum_p.def_impl(partial(xla.apply_primitive, scatter_sum_p))
scatter_sum_p.def_abstract_eval(_type)
ad.primitive_jvps[scatter_sum_p] = _jvp
ad.primitive_transposes[scatter_sum_p] = _transpose
batching.fancy_primitive_batchers[scatter_sum_p] = _batch
checkify_as(scatter_sum_p, _whole_table)
mlir.register_lowering(scatter_sum_p, _lower)
