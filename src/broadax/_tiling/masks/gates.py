"""Finding the masks of a pass behind which nothing counts, and the blocks that they close.

NOTE [Dead blocks]. A pass runs along its *rows*, and has a second dim, its *columns*. A *gate* is
a boolean array such that, where it is *closed*, the elements add nothing to any result. A block of
rows and columns is *dead* if a gate is closed all over it. Both are shown by interval arithmetic:

- For the blocks, on the least and the largest of each small array behind the gate, in each block.
- For the results, with the gate held closed: each reduction must then get only its neutral value.

The second can depend on the data. Behind `where(mask, scores, -1e9)`, a softmax has the weight
`exp(-1e9 - row_maximum)`, which is 0 unless the whole row is masked. So the same proof runs in the
loop as a *guard*, on the rows' actual numbers. Rows that fail it run again with all their columns.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np
from jax import lax

from ..._jaxpr.graph import Op, Value
from ..analysis.random_bits import hash_p
from ..analysis.signatures import ELEMENTWISE, JOINS, REDUCERS, neutral
from ..ir.jobs import Dim, Job, Tensor, behind, flat, makers_in
from ..ir.loops import Gate
from .constants import constant_of
from .intervals import (
    COMPARISONS,
    Interval,
    anything,
    bounds_of,
    exactly,
    is_float,
    magnitude,
    module_for,
    product,
)

TYPICAL = 10
"""A mask is a gate if it would hide data of this size. So a fill of -1e4 is one, and -3 is not."""
NEAR_OVERFLOW = 1e37
"""To do without a guard, the results of matmuls may be taken to be smaller than this."""

_POINTWISE = ELEMENTWISE | {lax.iota_p, lax.bitcast_convert_type_p, hash_p}

Given: TypeAlias = Callable[[Tensor], Interval]


def _is_pointwise(job: Job) -> bool:
    return job.moves or job.op.primitive in _POINTWISE


class Grid:
    """The `jobs` of a pass, over `rows` and `columns`. Each array gets an axis for each dim."""

    def __init__(
        self, jobs: Sequence[Job], sinks: Collection[Job], rows: Dim, columns: Dim
    ) -> None:
        self.jobs, self.sinks, self.rows, self.columns = jobs, sinks, rows, columns
        self.makers, self._constants = makers_in(jobs), dict[Value, Any]()
        self._dims = list(dict.fromkeys((rows, columns, *(x for job in jobs for x in job.dims))))

    def aligned(self, x: Any, dims: Sequence[Dim]) -> Any:
        """`x`, whose axes are `dims`, with those of the grid. The rows and columns come first."""
        order = sorted(range(len(dims)), key=lambda axis: self._dims.index(dims[axis]))
        sizes = dict(zip(dims, x.shape, strict=True))
        return x.transpose(order).reshape([sizes.get(dim, 1) for dim in self._dims])

    def constant(self, x: Tensor) -> np.ndarray | None:
        """All of `x`, aligned, if that is known when planning."""
        if (
            any(dim.mesh_axes for dim in x.dims)
            or (known := constant_of(x.value, self._constants)) is None
        ):
            return None
        dims = flat(x.axes)
        whole = np.broadcast_to(known, x.value.shape).reshape([dim.full_size for dim in dims])
        return self.aligned(whole[tuple(slice(None) if y in x.dims else 0 for y in dims)], x.dims)

    def is_leaf(self, x: Tensor) -> bool:
        """Whether it is stored or small. Of a gate, all else is only bounded."""
        return x not in self.makers or not {self.rows, self.columns} <= set(x.dims)

    def cone(self, gates: Sequence[Gate]) -> list[Job]:
        """The jobs that make the masks."""
        tensors = behind((gate.mask for gate in gates), self.makers)
        return [job for job in self.jobs if job.results[0] in tensors]

    def leaves(self, gates: Sequence[Gate]) -> list[Tensor]:
        large = (job for job in self.cone(gates) if not self.is_leaf(job.results[0]))
        read = *(x for job in large for x in job.operands), *(gate.mask for gate in gates)
        return list(dict.fromkeys(filter(self.is_leaf, read)))

    def openness(self, gates: Sequence[Gate], leaf: Given) -> Interval:
        """Whether all `gates` are open, from bounds on their leaves."""
        known = {x: leaf(x) for x in self.leaves(gates)}
        for job in (job for job in self.cone(gates) if not self.is_leaf(job.results[0])):
            known[job.results[0]] = _pointwise(job, [known[x] for x in job.operands])
        masks = ((known[gate.mask], gate.closed) for gate in gates)
        each = [(~x.high, ~x.low) if closed else x for x, closed in masks]
        return Interval(*(reduce(lambda a, b: a & b, ends) for ends in zip(*each, strict=True)))

    def live(
        self, gates: Sequence[Gate], blocks: Sequence[int], array: Callable[[Tensor], Any]
    ) -> Any:
        """For each block of so many rows and columns, whether it may count.

        `array` gives all of a leaf, aligned, or `None` if that is not known.
        """

        def leaf(x: Tensor) -> Interval:
            if (whole := array(x)) is None:
                return anything(x.value.dtype)
            return _in_blocks(_in_blocks(_without_nans(whole), 0, blocks[0]), 1, blocks[1])

        may = self.openness(gates, leaf).high
        xp, shape = module_for(may), (self.rows.tiles(blocks[0]), self.columns.tiles(blocks[1]))
        return xp.broadcast_to(may.any(tuple(range(2, may.ndim))), shape)

    @cached_property
    def _masks(self) -> set[Tensor]:
        """What follows elementwise from stored arrays. Random bits would close no block."""
        found = {x for job in self.jobs for x in job.operands if x not in self.makers}
        for job in self.jobs:
            if _is_pointwise(job) and job.op.primitive is not hash_p and found >= {*job.operands}:
                found.update(job.results)
        return found

    @cached_property
    def _fills(self) -> set[Tensor]:
        """What a `where` may put in. If that is an unknown number, it is taken to be very low."""
        selections = (job for job in self.jobs if job.op.primitive is lax.select_n_p)
        return {x for job in selections for x in job.operands[1:]}

    def gates(self, meetings: Collection[Op]) -> list[Gate]:
        """Those that others do not imply. A tie among the `meetings` is never taken for one."""
        if not all(map(self._may_skip, self.jobs)):
            return []
        tensors = dict.fromkeys(x for job in self.jobs for x in job.operands)
        masks = (x for x in tensors if x.value.dtype == np.bool_ and x in self._masks)
        found: list[Gate] = []
        for mask in sorted((x for x in masks if self.columns in x.dims), key=_last_first):
            for gate in Gate(mask, False), Gate(mask, True):
                if any(job.op in meetings or self._is_one_hot(job) for job in self.cone([gate])):
                    continue
                known, checks = self._closed(gate, self._assumed(TYPICAL), TYPICAL)
                is_implied = any(x in known and known[x].equals(y).all() for x, y in found)
                if not is_implied and all(checks):
                    found.append(gate)
        return found

    def _is_one_hot(self, job: Job) -> bool:
        """Labels come in no order, so each block would have some."""
        is_equality = job.op.primitive is lax.eq_p and all(x.dims for x in job.operands)
        return is_equality and sum(x.value.made_by is lax.iota_p for x in job.operands) == 1

    def _may_skip(self, job: Job) -> bool:
        """Whether it cares nothing for the places of the columns, or the order of the rows."""
        if any(x.value.dtype.kind == "c" for x in job.operands):
            return False
        if job.reducer and not {self.rows, self.columns}.isdisjoint(job.reduced):
            return REDUCERS.get(job.op.primitive) in JOINS and not job.fused
        if self.columns not in job.dims:
            return True
        if job in self.sinks or (job.op.primitive is lax.iota_p and self.rows in job.dims):
            return False
        return _is_pointwise(job) or (REDUCERS.get(job.op.primitive) in JOINS and not job.fused)

    def is_proved(self, gates: Sequence[Gate], trusts_matmuls: bool) -> bool:
        """Whether nothing comes through `gates`, whatever the data, so that no guard is needed."""
        if all(self.guard(gate, self._assumed(np.inf)) for gate in gates):
            return True
        if not (trusts_matmuls and self._has_no_dead_row(gates)):
            return False
        unknown = self._assumed(np.inf)
        opened = {mask: exactly(np.bool_(not closed)) for mask, closed in gates}
        inside, _ = self._evaluated(opened, unknown, NEAR_OVERFLOW)
        floors = {
            job.results[0]: Interval(
                inside[job.operands[0]].low, anything(job.op.results[0].dtype)[1]
            )
            for job in self.jobs
            if job.reducer == "max" and job.reduced == (self.columns,) and job.operands[0] in inside
        }
        given = self._assumed(np.inf, floors)
        return all(all(self._closed(gate, given, NEAR_OVERFLOW)[1]) for gate in gates)

    def _has_no_dead_row(self, gates: Sequence[Gate]) -> bool:
        """It looks for an open element on the diagonals and the edges."""
        arrays = {x: self.constant(x) for x in self.leaves(gates)}
        rows, last = np.arange(self.rows.size), self.columns.size - 1

        def is_open_at(columns: np.ndarray) -> Any:
            def leaf(x: Tensor) -> Interval:
                if (whole := arrays[x]) is None:
                    return anything(x.value.dtype)
                return exactly(whole[rows % len(whole), columns % whole.shape[1]])

            return self.openness(gates, leaf).low

        guesses = rows, rows + last - rows[-1], rows * 0, rows * 0 + last
        return bool(reduce(np.logical_or, (is_open_at(x.clip(0, last)) for x in guesses)).all())

    def _assumed(self, most: float, first: Mapping[Tensor, Interval] = {}) -> Given:
        """Bounds on what has no columns, or is stored, if no float is larger than `most`."""
        found = dict(first)

        def given(x: Tensor) -> Interval:
            job = self.makers.get(x)
            if x in found:
                return found[x]
            if not x.dims and (known := self.constant(x)) is not None:
                return exactly(known.reshape(()))
            if job and _is_pointwise(job) and most == np.inf:
                return found.setdefault(x, _pointwise(job, list(map(given, job.operands))))
            is_fill = most < np.inf and not x.dims and is_float(x.value.dtype) and x in self._fills
            return exactly(anything(x.value.dtype).low) if is_fill else _within(most, x.value.dtype)

        return given

    def guard(self, gate: Gate, given: Given) -> Any:
        """Whether nothing comes through where `gate` is closed.

        `given` has bounds on each array that has no columns, and on each stored one.
        """
        return reduce(lambda a, b: a & b, self._closed(gate, given, None)[1], np.True_)

    def _closed(
        self, gate: Gate, given: Given, most: float | None
    ) -> tuple[dict[Tensor, Interval], list[Any]]:
        return self._evaluated({gate.mask: exactly(np.bool_(gate.closed))}, given, most)

    def _evaluated(
        self, masks: Mapping[Tensor, Interval], given: Given, most: float | None
    ) -> tuple[dict[Tensor, Interval], list[Any]]:
        """Bounds on the columns where `masks` hold, and whether each reduction can do without them.

        If `most` is given, no sum over features is taken to be larger.
        """
        known, checks = dict(masks), list[Any]()
        for job in (x for x in self.jobs if self.columns in x.dims and x.results[0] not in masks):
            operands, x = [known.get(y) or given(y) for y in job.operands], job.results[0]
            if self.columns in job.reduced or job in self.sinks:
                checks.append(self._changes_nothing(job, _terms(job, operands), given).all())
            elif not _is_pointwise(job):
                known[x] = self._reduced(job, _terms(job, operands), most)
            elif job.op.primitive in COMPARISONS and is_float(job.op.operands[0].dtype):
                low, high = _pointwise(job, operands)
                may_be_nan = x not in self._masks  # which compares as unequal, and nothing else
                is_ne = job.op.primitive is lax.ne_p
                widest = Interval(low, np.True_) if is_ne else Interval(np.False_, high)
                known[x] = widest if may_be_nan else Interval(low, high)
            else:
                known |= dict.fromkeys(job.results, _pointwise(job, operands))
        return known, checks

    def _changes_nothing(self, job: Job, terms: Interval, given: Given) -> Any:
        is_neutral = terms.equals(neutral(str(job.reducer), terms.low.dtype))
        if job.reduced != (self.columns,) or job.reducer not in ("max", "min"):
            return is_neutral
        others = given(job.results[0])
        return terms.high <= others.low if job.reducer == "max" else terms.low >= others.high

    def _reduced(self, job: Job, terms: Interval, most: float | None) -> Interval:
        dtype, xp = job.results[0].value.dtype, module_for(*terms)
        axes = tuple(self._dims.index(dim) for dim in job.reduced if terms.low.ndim)
        if job.reducer != "sum" or not is_float(dtype):
            return anything(dtype)
        size = magnitude(terms).astype(dtype).max(axes, keepdims=True)
        with np.errstate(all="ignore"):
            size = size * np.array(1.1 * np.prod([dim.full_size for dim in job.reduced]), dtype)
        size = size if most is None else xp.minimum(size, _within(most, dtype).high)
        return Interval(-size, size)


def _last_first(x: Tensor) -> int:
    return -x.value.maker.number if isinstance(x.value.maker, Op) else 1


def _pointwise(job: Job, operands: Sequence[Interval]) -> Interval:
    if job.op.primitive is lax.iota_p:
        return Interval(
            *np.array([0, max(job.op.results[0].shape)]).astype(job.op.results[0].dtype)
        )
    return operands[0] if job.moves else bounds_of(job.op, operands)


def _terms(job: Job, operands: Sequence[Interval]) -> Interval:
    """What a reduction or a matmul joins."""
    dtype = job.results[0].value.dtype
    first, *second = (Interval(*(end.astype(dtype) for end in x)) for x in operands)
    return product(first, second[0], dtype) if second else first


def _within(most: float, dtype: np.dtype) -> Interval:
    with np.errstate(all="ignore"):
        ends = np.array([-most, most]).astype(dtype) if is_float(dtype) else None
    return anything(dtype) if ends is None or most == np.inf else Interval(*ends)


def _without_nans(x: Any) -> Interval:
    if not is_float(x.dtype):
        return exactly(x)
    return Interval(*(module_for(x).where(x == x, x, end) for end in anything(x.dtype)))


def _in_blocks(x: Interval, axis: int, block: int) -> Interval:
    """The last block overlaps the one before, as the last tile does."""
    if (size := x.low.shape[axis]) == 1:
        return x

    def ends() -> Iterator[Any]:
        for end, name in zip(x, ("min", "max"), strict=True):
            xp = module_for(end)
            end = xp.moveaxis(end, axis, 0)
            parts = end[: size // block * block], *[end[-block:]] * bool(size % block)
            each = [getattr(y.reshape(-1, block, *end.shape[1:]), name)(1) for y in parts]
            yield xp.moveaxis(xp.concatenate(each), 0, axis)

    return Interval(*ends())


def hull(x: Any) -> Interval:
    """Of an aligned array, over its columns."""
    low, high = _without_nans(x)
    return Interval(low.min(1, keepdims=True), high.max(1, keepdims=True))
