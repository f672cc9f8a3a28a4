"""A region as a graph of jobs over named dims, in which broadcasts and transposes have vanished."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from jax import lax

from .._jaxpr.graph import Op, Value
from .._views.primitives import add_p, read_p
from .dims import Axes, Dim, Names, Sizes, flat
from .growth import maker_of
from .regions import Region
from .signatures import (
    ELEMENTWISE,
    INDEXINGS,
    REDUCERS,
    RESHAPES,
    Signature,
    is_sparse,
    keeps_its_order,
    order_of,
)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value with names for its axes."""

    value: Value
    axes: Axes
    dims: tuple[Dim, ...]
    """Those that it varies along."""
    computed: bool = False
    """Whether each pass that needs it computes it, because it is never stored."""

    def nbytes(self, sizes: Sizes) -> int:
        """In a tile. Narrower elements are computed in four bytes."""
        return extent(self.dims, sizes) * max(self.value.dtype.itemsize, 4)


def extent(dims: Iterable[Dim], sizes: Sizes) -> int:
    return prod(sizes.get(dim, dim.size) for dim in dims)


class Softmax(NamedTuple):
    """How a sum's terms come from `exp(scores - shift)`, where `shift` is the largest score."""

    scores: Tensor
    shift: Tensor
    guarded: bool
    """Whether the shift is 0 where the largest score is not finite."""
    total: Tensor | None
    """The sum of the exponentials, if the terms are divided by it."""
    chain: tuple[Job, ...]
    """The subtraction, the exponential, all that follows, and the sum."""


@dataclass(frozen=True, eq=False)
class Job:
    """An operation with names for its axes."""

    op: Op
    region: Region
    operands: tuple[Tensor, ...]
    seen: tuple[Axes, ...]
    """The axes that it sees each operand with, after any broadcasts, transposes and reshapes."""
    results: tuple[Tensor, ...]
    dims: tuple[Dim, ...]
    whole: frozenset[Dim] = frozenset()
    """The dims that it cannot be cut along."""
    moves: bool = False
    softmax: Softmax | None = None
    """If set, it needs no shift beforehand: each tile uses its own largest score."""

    @cached_property
    def reduced(self) -> tuple[Dim, ...]:
        return tuple(x for x in self.dims if x not in self.results[0].dims and x not in self.whole)


def parts_of(job: Job) -> Sequence[Job]:
    return job.softmax.chain if job.softmax else (job,)


def picked_by(job: Job) -> Tensor | None:
    """The elements that a strided read, a gather or a scatter moves, if it is not sparse."""
    kind = job.op.primitive
    if kind not in (read_p, add_p) and (kind not in INDEXINGS or is_sparse(job.op)):
        return None
    reads = kind in (read_p, lax.gather_p)
    return job.results[0] if reads else replace(job.operands[-1], dims=flat(job.seen[-1]))


class _Naming(NamedTuple):
    op: Op
    operands: tuple[Axes, ...]
    results: tuple[Axes, ...]
    whole: frozenset[Dim]
    moves: bool


def _regrouped(dims: Sequence[Dim], shape: Sequence[int]) -> list[tuple[Dim, ...] | None]:
    """For each axis of `shape`, its share of `dims`, or `None` if it starts or ends inside one."""
    places = {prod(dim.size for dim in dims[:i]): i for i in range(len(dims) + 1)}
    ends = [(prod(shape[:i]), prod(shape[: i + 1])) for i in range(len(shape))]
    return [
        () if a == b else tuple(dims[places[a] : places[b]]) if places.keys() >= {a, b} else None
        for a, b in ends
    ]


class Graph:
    """The `jobs` that a tile of a region may run, in program order, and which are its `sinks`.

    Besides the `computed` values, a tile may make the `nearby` ones, which follow from sinks. It
    may make the `local` ones, of local ties, with whichever dims their readers ask for.
    """

    def __init__(
        self,
        region: Region,
        signatures: Mapping[Op, Signature],
        computed: Collection[Value],
        nearby: Callable[[Value], bool],
        all_sinks: Collection[Op],
        local: Collection[Value] = (),
    ) -> None:
        self.region, self._signatures, self._computed = region, signatures, computed
        self._nearby, self._all_sinks, self._local = nearby, all_sinks, local
        self._names = Names(region, signatures)
        self._twins: dict[Dim, Dim] = {}
        self._tensors: dict[tuple[Value, Axes], Tensor] = {}
        jobs = map(self._job, reversed(self._namings()))
        self.jobs = [job for job in jobs if job]
        ends = (job for job in self.jobs if job.op in region.sinks)
        self.sinks = [x for x in ends if x.results[0].axes == self.usual_axes(x.results[0].value)]

    def behind(self, values: Collection[Value]) -> set[Value]:
        """The values that jobs make for `values`: `k` for `k.T`."""
        return {tensor.value for (value, _), tensor in self._tensors.items() if value in values}

    def usual_axes(self, value: Value) -> Axes:
        return tuple(self._names.dims(value, i, n) for i, n in enumerate(value.shape))

    def _namings(self) -> list[_Naming]:
        """From the sinks backwards, each operation with the dims that its readers ask for."""
        asked: defaultdict[Op, dict[tuple[Value, Axes], None]] = defaultdict(dict)
        for op in self.region.sinks:
            asked[op][op.results[0], self.usual_axes(op.results[0])] = None
        waiting = sorted((-op.number, op) for op in asked)
        namings = []
        while waiting:
            _, op = heapq.heappop(waiting)
            served: set[tuple[Value, Axes]] = set()
            for value, axes in asked[op]:
                naming = self._named(op, value, axes)
                if (value, axes) in served or not (naming.moves or self._is_job(value, axes)):
                    continue
                served.update(zip(op.results, naming.results, strict=True))
                namings.append(naming)
                for x, seen in zip(op.operands, naming.operands, strict=True):
                    if isinstance(maker := x.maker, Op) and self._may_open(x):
                        if maker not in asked:
                            heapq.heappush(waiting, (-maker.number, maker))
                        asked[maker][x, seen] = None
        return namings

    def _may_open(self, value: Value) -> bool:
        op = maker_of(value)
        if value in self._local:
            return op in self.region.sinks or op not in self._all_sinks
        if op not in self._signatures or op in self._all_sinks:
            return False
        moves = self._signatures[op].moves or op.primitive in RESHAPES
        return moves or value in self._computed or self._nearby(value)

    def _is_job(self, value: Value, axes: Axes) -> bool:
        always = value.maker in self.region.sinks or value in self._local
        return always or value in self._computed or (self._nearby(value) and any(axes))

    def _named(self, op: Op, result: Value, axes: Axes) -> _Naming:
        """All axes of `op`, given those of one result."""
        signature, taken = self._signatures[op], set(flat(axes))

        def new(owner: Op | Value, place: int, size: int) -> tuple[Dim, ...]:
            dims = list(self._names.dims(owner, place, size))
            for i in range(len(dims)):
                while dims[i] in taken:
                    dims[i] = self._twins.setdefault(dims[i], Dim(dims[i].size))
            taken.update(dims)
            return tuple(dims)

        if op.primitive in RESHAPES:
            (x,), order = op.operands, order_of(op)
            shares = sorted(
                zip(order, _regrouped(flat(axes), [x.shape[i] for i in order]), strict=True)
            )
            seen = tuple(new(x, i, x.shape[i]) if dims is None else dims for i, dims in shares)
            mixed = frozenset(flat(axes)).symmetric_difference(flat(seen))
            return _Naming(op, (seen,), (axes,), mixed, not mixed)

        own = list(zip(signature.results[op.results.index(result)], axes, strict=True))
        labelled = {label: dims for label, dims in own if label is not None}
        taken = set(flat(labelled.values()))
        for value, labels in zip(op.operands, signature.operands, strict=True):
            for label, size in zip(labels, value.shape, strict=True):
                if label is not None and label not in labelled:
                    labelled[label] = new(op, label, size)
        cuttable = set(flat(labelled.values()))

        def axes_of(value: Value, labels: Sequence[int | None]) -> Axes:
            taken.intersection_update(cuttable)
            return tuple(
                new(value, i, size) if label is None else labelled[label]
                for i, (label, size) in enumerate(zip(labels, value.shape, strict=True))
            )

        operands = tuple(map(axes_of, op.operands, signature.operands))
        pairs = zip(op.results, signature.results, strict=True)
        results = tuple(
            axes if x is result or op.primitive in REDUCERS else axes_of(x, labels)
            for x, labels in pairs
        )
        whole = {dim for each in (*operands, *results) for dim in flat(each)} - cuttable
        whole.update(flat(dims for label, dims in own if label is None))
        if op.primitive is lax.top_k_p:  # equal elements are ranked in the order of the tiles
            ranked = operands[0][op.eqn.params["axis"]]
            whole.update(ranked[1:])
        if keeps_its_order(op) and len(operands[1]) > 1 and operands[1][0] not in operands[0]:
            whole.update(operands[1][0][1:])
        return _Naming(op, operands, results, frozenset(whole), signature.moves)

    def _job(self, naming: _Naming) -> Job | None:
        """`None` for a move, whose readers read its operand instead."""
        op, seen, results, whole, moves = naming
        operands = tuple(
            self._tensors.setdefault((x, axes), Tensor(x, axes, flat(axes)))
            for x, axes in zip(op.operands, seen, strict=True)
        )
        is_sink = op in self.region.sinks
        if moves and not is_sink:
            self._tensors[op.results[0], results[0]] = operands[0]
            return None
        pointwise = moves or op.primitive in ELEMENTWISE
        dims = tuple(dict.fromkeys(flat(map(flat, results if pointwise else (*seen, *results)))))
        if op.primitive is lax.gather_p and op.results[0] in self._computed:
            # An index that is only repeated, as at the start of a search, is looked up once.
            repeats = set(flat(seen[1][:-1])).difference(operands[1].dims, flat(seen[0]))
            seen = seen[0], tuple(tuple(x for x in axis if x not in repeats) for axis in seen[1])
            dims = tuple(dim for dim in dims if dim not in repeats)
        if op.primitive is lax.iota_p:
            dims = results[0][op.eqn.params["dimension"]]
        elif pointwise and op.results[0] in self._computed:
            dims = tuple(dim for dim in dims if any(dim in x.dims for x in operands))
        made = tuple(
            Tensor(x, axes, tuple(dim for dim in flat(axes) if dim in dims), x in self._computed)
            for x, axes in zip(op.results, results, strict=True)
        )
        self._tensors.update(((x.value, x.axes), x) for x in made)
        return Job(op, self.region, operands, seen, made, dims, whole, moves)
