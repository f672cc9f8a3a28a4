"""Picking the rows of a matmul's operand and not of its result, as for `logits[masked_tokens]`.

This is `slices.py` for rows that are known only when the program runs. The derivative puts the rows
into zeros, and that moves the other way.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from ..._arrays.sharding import explicit_sharding
from ..._jaxpr.graph import Op, Value
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..analysis.rules import GROWTH, depth_of
from ..analysis.signatures import ELEMENTWISE, PLACEMENTS, indexing_of, starts_neutral
from .driver import Changes, Site, large, rewrite
from .slices import LINEAR, chain_around, follows_a_matmul, if_less_work

_PICKS, _PUTS = (lax.gather_p, lax.dynamic_slice_p), (lax.scatter_add_p, lax.dynamic_update_slice_p)
_MODES = lax.GatherScatterMode


class _Rows(NamedTuple):
    """A choice among the rows of any array whose first axes have as many elements as `shape`."""

    shape: tuple[int, ...]
    picked: tuple[int, ...]
    """What becomes of those axes."""
    indices: tuple[Value, ...]
    sizes: tuple[int, ...]
    """Of a slice along those axes."""
    numbers: Any = None
    """A gather's, for a table that has no other axes."""

    def rank_in(self, x: Value) -> int | None:
        """How many of its axes hold the rows."""
        ranks = range(1, len(x.shape) + 1)
        return next((k for k in ranks if prod(x.shape[:k]) == prod(self.shape)), None)

    def taken(self, x: jax.Array, rank: int, indices: Sequence[Any], drops: bool = False) -> Any:
        """Of `x`, which has `rank` axes of rows. One out of range is zero if it `drops` those."""
        rest = x.shape[rank:]
        x = x.reshape(*self.shape, *rest)
        if not self.numbers:
            starts = *indices, *[jnp.zeros_like(indices[0])] * len(rest)
            return lax.dynamic_slice(x, starts, self.sizes + rest, allow_negative_indices=False)
        windows = *self.numbers[0], *range(len(self.picked), len(self.picked) + len(rest))
        numbers, mode = lax.GatherDimensionNumbers(windows, *self.numbers[1:]), ["clip", "fill"]
        return lax.gather(x, indices[0], numbers, self.sizes + rest, mode=mode[drops], fill_value=0)


def _rows_of(op: Op) -> _Rows | None:
    """Those that it picks or puts, if it keeps the last axes whole."""
    table, is_put = op.operands[0], op.primitive in _PUTS
    if explicit_sharding(table.var.aval):
        return None
    if op.primitive in (lax.dynamic_slice_p, lax.dynamic_update_slice_p):
        part, starts = (op.operands[1] if is_put else op.results[0]), op.operands[1 + is_put :]
        cut = [axis for axis, n in enumerate(part.shape) if n != table.shape[axis]]
        k = max(cut, default=len(table.shape)) + 1
        rows = _Rows(table.shape[:k], part.shape[:k], tuple(starts[:k]), part.shape[:k])
        return rows if k < len(table.shape) else None
    part, (indexed, batches, windows, _) = (op.operands[2:] or op.results)[0], indexing_of(op)
    k = max((*indexed, *batches), default=len(table.shape)) + 1
    rest, rank = table.shape[k:], len(part.shape) - len(table.shape[k:])
    last = [windows.get(axis) for axis in range(k, len(table.shape))]
    if not rest or part.shape[rank:] != rest or last != list(range(rank, len(part.shape))):
        return None
    sizes = tuple(part.shape[windows[axis]] if axis in windows else 1 for axis in range(k))
    offsets, *others = op.eqn.params["dimension_numbers"]
    numbers = tuple(axis for axis in offsets if axis < rank), *others
    return _Rows(table.shape[:k], part.shape[:rank], (op.operands[1],), sizes, numbers)


@rewrite(large(*_PICKS, at=0), together=True)
def rows_before_matmuls(_: Op, site: Site) -> Changes:
    few = (op for op in site.matches if GROWTH * op.results[0].size <= op.operands[0].size)
    picks = {op: rows for op in few if follows_a_matmul(op.operands[0]) and (rows := _rows_of(op))}
    if not picks:
        return {}
    parts = _Parts(picks)
    return if_less_work({op: parts.steps(op) for op in site.scope.ops}, site)


class _Parts:
    """Makes the equations for rows of values. Those that nothing needs are dropped afterwards."""

    def __init__(self, picks: dict[Op, _Rows]) -> None:
        self._picks, self._chain = picks, chain_around([op.operands[0] for op in picks])
        self._shapes = {op.operands[0].shape for op in picks}
        self._parts: dict[Hashable, Any] = {}
        self._put: dict[Value, tuple[_Rows, Any]] = {}
        """The values that are zeros with some rows added, and the variable of those."""

    def steps(self, op: Op) -> list[Eqn]:
        """What takes the place of `op`. The operations come in program order."""
        self._like, self._eqns = op.eqn, list[Eqn]()
        if rows := self._picks.get(op):
            filled = partial(
                _filled, rows, op.eqn.params.get("mode"), op.eqn.params.get("fill_value")
            )
            self._traced(filled, [self._part(op.operands[0], rows)], rows, op.results[0].var)
        elif not self._passes_zeros(op):
            self._eqns.append(op.eqn)
            if op.primitive in _PUTS and op.results[0].shape in self._shapes:
                self._note_zeros(op)
        return self._eqns

    def _traced(
        self, fn: Callable[..., Any], inputs: Sequence[Any], rows: _Rows, var: Any = None
    ) -> Any:
        """The variable of `fn(indices, *inputs)`."""
        count, inputs = len(rows.indices), [*(x.var for x in rows.indices), *inputs]

        def flat(*arrays: jax.Array) -> Any:
            return fn(arrays[:count], *arrays[count:])

        with self._like.ctx.manager:
            var = var or core.Var(jax.make_jaxpr(flat)(*(x.aval for x in inputs)).out_avals[0])
        self._eqns += traced_as(self._like.replace(outvars=[var]), flat, inputs)
        return var

    def _part(self, x: Value, rows: _Rows, lead: tuple[int, ...] | None = None) -> Any:
        """The rows of `x`, whose first axes broadcast to `lead`."""
        lead = lead or x.shape[: rows.rank_in(x)]

        def taken(indices: Any, x: jax.Array) -> Any:
            rest = x.shape[len(lead) :]
            if prod(x.shape[: len(lead)]) == 1:
                return x.reshape(*[1] * len(rows.picked), *rest) if x.shape else x
            return rows.taken(jnp.broadcast_to(x, lead + rest), len(lead), indices)

        if (key := (x, rows, lead)) not in self._parts:
            is_own = x in self._chain and x.shape[: len(lead)] == lead
            made = is_own and self._on_rows(x.op, rows, {})
            self._parts[key] = made or self._traced(taken, [x.var], rows)
        return self._parts[key]

    def _on_rows(self, op: Op, rows: _Rows, given: dict[Value, Any]) -> Any:
        """The rows of its result from those of its operands, unless it mixes rows."""
        (first, *others), result, kind = op.operands, op.results[0], op.primitive
        rank, own, params = rows.rank_in(result), rows.rank_in(first), op.eqn.params
        if not rank:
            return None
        lead, shift = result.shape[:rank], len(rows.picked) - rank
        params = params | dict.fromkeys(params.keys() & {"sharding", "out_sharding"})
        shape, is_alike = rows.picked + result.shape[rank:], first.shape[:rank] == lead
        fn: Any = None
        if kind in ELEMENTWISE:
            parts = [given.get(x) or self._part(x, rows, lead) for x in op.operands]
            fn = (lambda x: x) if kind in PLACEMENTS else partial(kind.bind, **params)
            return self._traced(lambda _, *xs: jnp.broadcast_to(fn(*xs), shape), parts, rows)
        if kind is lax.reshape_p and own and not params["dimensions"]:
            fn = partial(lax.reshape, new_sizes=shape)
        elif (
            kind in (lax.reduce_sum_p, lax.reduce_max_p) and min(params["axes"], default=0) >= rank
        ):
            fn = partial(kind.bind, **params | {"axes": tuple(i + shift for i in params["axes"])})
        elif kind is lax.broadcast_in_dim_p and is_alike:
            places = params["broadcast_dimensions"]
            later = *range(len(rows.picked)), *(i + shift for i in places[rank:])
            is_kept = tuple(places[:rank]) == tuple(range(rank))
            fn = is_kept and partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=later)
        elif kind is lax.dot_general_p and is_alike and given.keys().isdisjoint(others):
            (summed, right), batches = params["dimension_numbers"]
            numbers = (tuple(i + shift for i in summed), right), batches
            is_free = min(summed, default=0) >= rank and not batches[0]
            fn = is_free and partial(kind.bind, **params | {"dimension_numbers": numbers})
        if not fn:
            return None
        inputs = [given.get(first) or self._part(first, rows), *(x.var for x in others)]
        return self._traced(lambda _, *xs: fn(*xs), inputs, rows)

    def _note_zeros(self, put: Op) -> None:
        if starts_neutral(put, "sum") and (rows := _rows_of(put)):
            is_scatter = put.primitive is lax.scatter_add_p
            drops = is_scatter and put.eqn.params["mode"] != _MODES.CLIP
            filled = partial(_filled, rows, _MODES.FILL_OR_DROP if drops else None, 0)
            part = self._traced(filled, [put.operands[1 + is_scatter].var], rows)
            self._put[put.results[0]] = rows, part

    def _passes_zeros(self, op: Op) -> bool:
        """If `op` is linear in such a value, runs it on the rows alone."""
        given = {x: self._put[x][1] for x in op.operands if x in self._put}
        places = [i for i, x in enumerate(op.operands) if x in given]
        adds = op.name in ("add", "add_any") and len(places) == 2
        is_linear = op.primitive in LINEAR and len(places) == 1
        scales = is_linear and not (op.primitive is lax.div_p and places != [0])
        if not (adds or scales) or len(choices := {self._put[x][0] for x in given}) > 1:
            return False
        (rows,), (result,) = choices, op.results
        if self._sums_rows(op, rows, given):
            return True
        if not (part := self._on_rows(op, rows, given)):
            return False

        def put(indices: Any, part: jax.Array) -> Any:
            whole, rank = (
                jax.ShapeDtypeStruct(result.shape, result.dtype),
                rows.rank_in(result) or 0,
            )
            take = partial(rows.taken, rank=rank, indices=indices)
            return jax.linear_transpose(take, whole)(part)[0]

        self._traced(put, [part], rows, result.var)
        if not depth_of(op):
            self._put[result] = rows, part
        return True

    def _sums_rows(self, op: Op, rows: _Rows, given: dict[Value, Any]) -> bool:
        """If `op` sums over all rows, as for a weight's gradient, sums over those that count."""
        params, picked = op.eqn.params, tuple(range(len(rows.picked)))
        axes = [tuple(range(rows.rank_in(x) or 0)) for x in op.operands]
        if op.primitive is lax.reduce_sum_p and [tuple(params["axes"])] == axes:
            params = params | {"axes": picked}
        elif depth_of(op) and all(axes) and params["dimension_numbers"] == ((*axes,), ((), ())):
            params = params | {"dimension_numbers": ((picked, picked), ((), ()))}
        else:
            return False
        parts = [given.get(x) or self._part(x, rows) for x in op.operands]
        self._eqns.append(op.eqn.replace(invars=parts, params=params))
        return True


def _filled(rows: _Rows, mode: Any, fill: Any, indices: Any, part: jax.Array) -> jax.Array:
    """`part`, with what a gather of this `mode` gives for a row that is out of range.

    One that was promised to be in range is clamped, and has no derivative.
    """
    if mode in (None, _MODES.CLIP):
        return part
    inside = rows.taken(jnp.ones(rows.shape, bool), len(rows.shape), indices, drops=True)
    other = jnp.full_like(part, fill) if mode == _MODES.FILL_OR_DROP else lax.stop_gradient(part)
    return lax.select(lax.broadcast_in_dim(inside, part.shape, range(inside.ndim)), part, other)
