"""Writing a reduction over the pairs of a triangle as a masked one over all pairs.

In `f(d[triu_indices(n, 1)]).sum()`, each array with an axis of `n * (n - 1) / 2` pairs gets one of
`n * n`. The gather is then a reshape, `x[i]` a broadcast, and the sum leaves out the other pairs.
That holds only if no step depends on where a pair lies, as a sort or an `argmin` would.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ..._arrays.sharding import explicit_sharding
from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import primitives
from ..._views.primitives import add_p, read_p
from ..analysis import signatures
from ..analysis.signatures import INDEXINGS, JOINS, REDUCERS, RESHAPES, SCATTERS
from .driver import Changes, Site, large, rewrite
from .triangles import triangle_p

_BY_CHANCE = 32
"""The axis of the pairs is known by its size, which so short an axis may have by chance."""
_SHAPES = "shape", "new_sizes", "limit_indices", "reps"
"""The parameters that give a size for each axis of the result."""
_PROMISES = "unique_indices", "indices_are_sorted"
_KEEP_INDICES = RESHAPES | primitives("broadcast_in_dim copy pvary")


@rewrite(large(triangle_p))
def triangles_as_masks(triangle: Op, site: Site) -> Changes:
    count, scope = triangle.results[0].size, site.scope

    def has_pairs(*values: Value) -> bool:
        return any(count in x.shape for x in values)

    def suits(op: Op) -> bool:
        is_twin = op.primitive is triangle_p and op.eqn.params == triangle.eqn.params
        return is_twin or _takes_any_pairs(op, count)

    ops = [op for op in scope.ops if has_pairs(*op.operands, *op.results)]
    if count <= _BY_CHANCE or has_pairs(*scope.inputs, *scope.outputs) or not all(map(suits, ops)):
        return {}
    square = _Square(count, triangle)
    return {op: square.steps(op) for op in ops}


@rewrite(large(lax.scatter_p))
def filled_triangles(op: Op, _: Site) -> Changes:
    """`x.at[triu_indices(n)].set(number)` is a `where`, and so is its derivative."""
    (table, indices, updates), coordinates = op.operands, _coordinates(op.operands[1])
    number = signatures.unstretched(updates)[0]
    if not coordinates or number.size != 1 or not signatures.signature_of(op):
        return {}
    behind = flood([indices], lambda x: x.made_from)
    triangle, *others = (x.op for x in behind if x.made_by is triangle_p)
    square = _Square(triangle.results[0].size, triangle)
    if any(x.eqn.params != triangle.eqn.params for x in others) or not (axes := square.axes(op)):
        return {}
    place = signatures.indexing_of(op).places[0]

    def filled(x: jax.Array, fill: jax.Array) -> jax.Array:
        rows, columns = (
            lax.broadcasted_iota(np.int32, x.shape, axes.index(place + i)) for i in (0, 1)
        )
        return jnp.where(square.has(rows, columns), fill.reshape(()), x)

    is_plain = len(coordinates) == 2 and not explicit_sharding(table.var.aval)
    return {op: traced_as(op.eqn, filled, [table.var, number.var])} if is_plain else {}


def _takes_any_pairs(op: Op, count: int) -> bool:
    """Whether it treats each place on the axis of `count` pairs alike, or reduces over them all."""
    arrays, signature = (*op.operands, *op.results), signatures.signature_of(op)
    if not signature or any(
        x.shape.count(count) > 1 or explicit_sharding(x.var.aval) for x in arrays
    ):
        return False
    if op.primitive in RESHAPES:
        before = {prod(x.shape[: x.shape.index(count)]) if count in x.shape else 0 for x in arrays}
        transposes = op.primitive is lax.reshape_p and op.eqn.params["dimensions"]
        return len(before) == 1 and not transposes
    if op.primitive is lax.iota_p:
        return op.results[0].shape[op.eqn.params["dimension"]] != count
    if op.primitive in INDEXINGS and count in (
        arrays[0].shape[i] for i in signatures.indexing_of(op).indexed
    ):
        return False
    if op.primitive in (read_p, add_p):
        return False
    if op.primitive in SCATTERS and count not in op.results[0].shape:
        return count in op.operands[1].shape
    sides = zip(arrays, (*signature.operands, *signature.results), strict=True)
    labels = {labels[x.shape.index(count)] for x, labels in sides if count in x.shape}
    if len(labels) > 1 or None in labels:
        return False
    kept = all(count in x.shape for x in op.results)
    return kept or REDUCERS.get(op.primitive) in JOINS


def _coordinates(indices: Value) -> tuple[int, ...]:
    """For each component, 0 if it is the triangle's row and 1 if its column. Or else nothing."""
    if not isinstance(op := indices.maker, Op):
        return ()
    if op.primitive is triangle_p:
        return (op.results.index(indices),)
    if op.primitive is lax.concatenate_p and op.eqn.params["dimension"] == 1:
        parts = list(map(_coordinates, op.operands))
        return sum(parts, ()) if all(parts) else ()
    if (index := indices.unwrapped_index) is not None:
        return _coordinates(index)
    widens = op.primitive is lax.convert_element_type_p and indices.dtype in (np.int32, np.int64)
    same = (widens or op.primitive in _KEEP_INDICES) and op.operands[0].size == indices.size
    return _coordinates(op.operands[0]) if same and len(_coordinates(op.operands[0])) == 1 else ()


class _Square:
    """Rewrites the operations on the `count` pairs of `triangle`, for all its rows and columns."""

    def __init__(self, count: int, triangle: Op) -> None:
        self.count, self.params = count, triangle.eqn.params
        self.shape = self.params["shape"]
        self.variables: dict[Value, Any] = {}

    def _sizes(self, sizes: Iterable[int], *pairs: int) -> tuple[int, ...]:
        pairs = pairs or (prod(self.shape),)
        return tuple(x for n in sizes for x in (pairs if n == self.count else [n]))

    def _variable(self, x: Value) -> Any:
        if self.count in x.shape and x not in self.variables:
            self.variables[x] = core.Var(x.var.aval.update(shape=self._sizes(x.shape)))
        return self.variables.get(x, x.var)

    def _indices(self, dtype: np.dtype) -> list[jax.Array]:
        return [lax.broadcasted_iota(dtype, self.shape, axis).ravel() for axis in (0, 1)]

    def has(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        return (lax.ge if self.params["upper"] else lax.le)(columns, rows + self.params["offset"])

    def _masked(self, x: jax.Array, axis: int, name: str) -> jax.Array:
        inside = self.has(*self._indices(np.dtype(np.int32)))
        return jnp.where(
            lax.broadcast_in_dim(inside, x.shape, [axis]), x, signatures.neutral(name, x.dtype)
        )

    def _parameters(self, op: Op) -> dict[str, Any]:
        params = op.eqn.params | dict.fromkeys(op.eqn.params.keys() & _PROMISES, False)
        for key in params.keys() & {*_SHAPES, "slice_sizes"}:
            shape = (op.results if key in _SHAPES else op.operands)[0].shape
            axes = zip(params[key], shape, strict=True)
            params[key] = tuple(prod(self.shape) if n == m == self.count else n for n, m in axes)
        return params

    def steps(self, op: Op) -> list[Eqn]:
        operands, results = (list(map(self._variable, xs)) for xs in (op.operands, op.results))
        eqn = op.eqn.replace(invars=operands, outvars=results)
        if op.primitive is triangle_p:
            return traced_as(eqn, lambda: self._indices(op.results[0].dtype), [])
        eqn = eqn.replace(params=self._parameters(op))
        if op.primitive in (lax.gather_p, lax.scatter_add_p) and (axes := self.axes(op)):
            return self._without_indices(op, eqn, axes)
        if self.count in op.results[0].shape:
            return [eqn]
        before = []
        for i, x in enumerate(op.operands):
            if self.count in x.shape and not (op.primitive in SCATTERS and i == 1):
                new = core.Var(operands[i].aval)
                masked = partial(
                    self._masked, axis=x.shape.index(self.count), name=signatures.reducer_name(op)
                )
                before += traced_as(eqn.replace(outvars=[new]), masked, [operands[i]])
                operands[i] = new
        return [*before, eqn.replace(invars=operands)]

    def axes(self, op: Op) -> Sequence[int] | None:
        """Where each axis of the table lies in what is picked, whose pairs count as two axes.

        `None` unless the indices are the triangle's own, and span the table.
        """
        (table, indices, *updates), (indexed, _, windows, places) = (
            op.operands,
            signatures.indexing_of(op),
        )
        picked, coordinates = (updates or op.results)[0], _coordinates(indices)
        if indices.shape != (self.count, len(set(coordinates))) or not coordinates:
            return None
        axes = {axis: at + (at > places[0]) for axis, at in windows.items()}
        axes |= {axis: places[0] + i for axis, i in zip(indexed, coordinates, strict=True)}
        order, square = [axes[i] for i in range(len(axes))], self._sizes(picked.shape, *self.shape)
        whole = tuple(square[at] for at in order) == table.shape
        takes_one = all(picked.shape[windows[i]] == 1 for i in indexed if i in windows)
        return order if whole and takes_one else None

    def _without_indices(self, op: Op, eqn: Eqn, axes: Sequence[int]) -> list[Eqn]:
        picked = op.results[0] if op.primitive is lax.gather_p else op.operands[2]
        square, order = self._sizes(picked.shape, *self.shape), np.argsort(axes).tolist()

        def gather(table: jax.Array) -> jax.Array:
            pairs = lax.broadcast_in_dim(table.transpose(order), square, sorted(axes))
            return pairs.reshape(self._sizes(picked.shape))

        def scatter(table: jax.Array, updates: jax.Array) -> jax.Array:
            pairs = self._masked(updates, picked.shape.index(self.count), "sum").reshape(square)
            others = tuple(axis for axis in range(len(square)) if axis not in axes)
            return table + pairs.sum(others, table.dtype).transpose(np.argsort(order).tolist())

        return traced_as(eqn, gather if op.primitive is lax.gather_p else scatter, eqn.invars[::2])
