"""Writing `x[arange(n), labels]` as `take_along_axis` does, and so too the scatter of its gradient.

Each row then has its own index. A tile of rows needs only those, and the scatter is elementwise.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.sharding import explicit_sharding
from ..._jaxpr.graph import Op, Value
from ..._jaxpr.inlining import traced_as
from .driver import Changes, Site, large, rewrite


def _counted_axis(value: Value) -> int | None:
    """The axis along which it counts from 0, if it is an `arange` or a broadcast of one."""
    kind, operands = value.made_by, value.made_from
    if kind is lax.iota_p:
        return value.op.eqn.params["dimension"] if value.dtype in (np.int32, np.int64) else None
    if (index := value.unwrapped_index) is not None:
        return _counted_axis(index)
    if kind is lax.convert_element_type_p and value.dtype in (np.int32, np.int64):
        return _counted_axis(operands[0])
    if kind is lax.broadcast_in_dim_p and (axis := _counted_axis(operands[0])) is not None:
        place = value.op.eqn.params["broadcast_dimensions"][axis]
        return place if value.shape[place] == operands[0].shape[axis] else None
    return None


@rewrite(large(lax.gather_p, lax.scatter_add_p, at=0, on=lambda x: x.target.spares_traffic))
def rows_as_batches(op: Op, _: Site) -> Changes:
    (table, indices, *updates), params = op.operands, op.eqn.params
    windows, dropped, indexed, batches, _index_batches = numbers = params["dimension_numbers"]
    parts, last = indices.made_from, len(indices.shape) - 1
    is_joined = indices.made_by is lax.concatenate_p and indices.op.eqn.params["dimension"] == last
    is_typed = any(explicit_sharding(x.var.aval) for x in (*op.operands, *op.results))
    if batches or is_typed or not (is_joined and len(parts) == len(indexed)):
        return {}
    rows: dict[int, int] = {}
    """For each axis of the indices that one of them counts along, the table's."""
    for axis, part in zip(indexed, parts, strict=True):
        along = _counted_axis(part)
        if along is not None and axis in dropped and part.shape[along] == table.shape[axis] > 1:
            rows.setdefault(along, axis)
    rest = {x: part for x, part in zip(indexed, parts, strict=True) if x not in rows.values()}
    if not (rows and rest):
        return {}
    own, theirs = zip(*sorted((axis, along) for along, axis in rows.items()), strict=True)
    new = type(numbers)(windows, tuple(x for x in dropped if x not in own), (*rest,), own, theirs)

    def fn(table: jax.Array, *arrays: jax.Array) -> jax.Array:
        places = jnp.concatenate(arrays[: len(rest)], last)
        if updates:
            return lax.scatter_add(table, places, arrays[-1], new, mode=params["mode"])
        sizes, fill = params["slice_sizes"], params["fill_value"]
        return lax.gather(table, places, new, sizes, mode=params["mode"], fill_value=fill)

    return {op: traced_as(op.eqn, fn, [x.var for x in (table, *rest.values(), *updates)])}
