"""A region as a graph of jobs over named dims, in which broadcasts and transposes have vanished."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from jax import lax

from ..._jaxpr.graph import Op, Value
from ..analysis.bridges import bridge_of, nearby_in
from ..analysis.growth import Growth
from ..analysis.regions import Region
from ..analysis.signatures import (
    ELEMENTWISE,
    REDUCERS,
    RESHAPES,
    Signature,
    keeps_its_order,
    order_of,
    reducer_name,
    reduces,
)
from ..analysis.ties import Ties
from .jobs import Axes, Dim, Job, Tensor, flat


@dataclass(eq=False)
class _Axis:
    """An entry of a union-find forest. It is merged with one other, or split in two."""

    dim: Dim
    owners: set[Hashable]
    """The values and operations that have it. No two axes of one owner are merged."""
    stands_for: list[_Axis] = field(default_factory=list)

    def factors(self) -> list[_Axis]:
        return [x for axis in self.stands_for for x in axis.factors()] or [self]

    def split(self, major: int) -> None:
        sizes = major, self.dim.size // major
        self.stands_for = [_Axis(Dim(size), set(self.owners)) for size in sizes]


def _unify(left: Sequence[_Axis], right: Sequence[_Axis]) -> None:
    """Merges the axes of two shapes of one size, as far as their sizes divide each other."""
    stacks, passed = (list(left[::-1]), list(right[::-1])), [1, 1]
    while all(stacks):
        for stack in stacks:
            stack += reversed(stack.pop().factors())
        small, large = sorted((stack[-1] for stack in stacks), key=lambda axis: axis.dim.size)
        if passed[0] != passed[1] or large.dim.size % small.dim.size:
            behind = passed.index(min(passed))
            passed[behind] *= stacks[behind].pop().dim.size
        elif large.dim.size != small.dim.size:
            large.split(small.dim.size)
        else:
            young, old = sorted((stack.pop() for stack in stacks), key=lambda x: len(x.owners))
            if young.owners.isdisjoint(old.owners):
                young.stands_for = [old]
                old.owners |= young.owners


def _counts(value: Value, reach: int = 3) -> bool:
    """Whether it is a number, an `arange`, or made of those in a few steps."""
    if not value.shape or value.made_by is lax.iota_p:
        return True
    return bool(reach and value.made_from) and all(_counts(x, reach - 1) for x in value.made_from)


def _bridging(value: Value, region: Region, signatures: Mapping[Op, Signature]) -> Sequence[int]:
    """The axes that a bridge carries on: all but those that a scatter adds to anywhere.

    If such an axis had the name of the scatter's updates, these could not be cut along it.
    """
    if not (value.maker in region.sinks and reduces(value.op)):
        return range(len(value.shape))
    labels = signatures[value.op].results[value.op.results.index(value)]
    return [i for i, label in enumerate(labels) if label is not None]


class Names:
    """The usual dims of each label and axis in a region.

    They are only a preference: in `k * k.T`, one of the two readings needs `k` with others.
    """

    def __init__(
        self, region: Region, signatures: Mapping[Op, Signature], bridge: Collection[Value]
    ) -> None:
        self._axes: dict[Hashable, _Axis] = {}
        self.masks = masks = set[Value]()
        """The results that follow from `arange`s and numbers alone."""
        later: list[tuple[_Axis, _Axis]] = []
        across = {x.op for x in bridge if x.op in signatures}.difference(region.ops)
        for op in *region.ops, *sorted(across, key=lambda op: op.number):
            signature = signatures[op]
            if all(x in masks or _counts(x) for x in op.operands):
                masks.update(op.results)
            # A stored array links no two of its readers: `x[:, None] - x` has two dims.
            owners = [x if x in region.values else (op, i) for i, x in enumerate(op.operands)]
            arrays = [
                [self._axis(owner, i, n) for i, n in enumerate(value.shape)]
                for owner, value in zip(
                    [*owners, *op.results], [*op.operands, *op.results], strict=True
                )
            ]
            for value, axes in zip(op.operands, arrays, strict=False):
                for i in _bridging(value, region, signatures) if value in bridge else ():
                    later.append((axes[i], self._axis(value, i, axes[i].dim.size)))
            if op.primitive in RESHAPES:
                sides = [arrays[0][i] for i in order_of(op)], arrays[1]
                before, after = ([x for x in axes if x.dim.size > 1] for axes in sides)
                _unify(before, after)
            all_labels = *signature.operands, *signature.results
            for x, axes, labels in zip([*owners, *op.results], arrays, all_labels, strict=True):
                for axis, label in zip(axes, labels, strict=True):
                    if label is not None and x in masks:
                        later.append((self._axis(op, label, axis.dim.size), axis))
                    elif label is not None:
                        _unify([self._axis(op, label, axis.dim.size)], [axis])
        # A mask of `arange`s comes last: if `s` and `s.T` share one, it is the one to be renamed.
        # So does a bridge.
        for own, axis in later:
            _unify([own], [axis])

    def _axis(self, owner: Hashable, place: int, size: int) -> _Axis:
        if (owner, place) not in self._axes:
            self._axes[owner, place] = _Axis(Dim(size), {owner})
        return self._axes[owner, place]

    def dims(self, owner: Op | Value, place: int, size: int) -> tuple[Dim, ...]:
        """Of an operation's label, or of a value's axis."""
        factors = self._axis(owner, place, size).factors()
        return tuple(axis.dim for axis in factors if size > 1)


def graphs_of(
    found: Growth, ties: Mapping[Region, Ties], signatures: Mapping[Op, Signature]
) -> list[Graph]:
    computed = found.views.union(found.lazy, *(region.values for region in ties))
    sinks, nearby = {op for x in ties for op in x.sinks}, nearby_in(found, ties)
    graphs = []
    for region, own in ties.items():
        local = {x for _, x in own.local if own.unrepeatable}
        graphs.append(Graph(region, signatures, computed, nearby[region], sinks, local))
    return graphs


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

    A tile makes the `computed` values. It may also make the `nearby` ones, which follow from sinks,
    as the logarithm of a row's sum does, and the `local` ones: the elements of local ties. Beside
    those, it may make the sums of a mask with whichever dims their readers ask for.
    """

    def __init__(
        self,
        region: Region,
        signatures: Mapping[Op, Signature],
        computed: Collection[Value],
        nearby: Collection[Value],
        all_sinks: Collection[Op],
        local: Collection[Value] = (),
    ) -> None:
        self.region, self._signatures, self._computed = region, signatures, computed
        self._names = Names(region, signatures, bridge_of(region, nearby))
        self._nearby, self._all_sinks = nearby, all_sinks
        self._local = {*local, *(x for x in self._names.masks if local and x.op in region.sinks)}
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
        op = value.op
        if value in self._local:
            return op in self.region.sinks or op not in self._all_sinks
        if op not in self._signatures or op in self._all_sinks:
            return False
        moves = self._signatures[op].moves or op.primitive in RESHAPES
        return moves or value in self._computed or value in self._nearby

    def _is_job(self, value: Value, axes: Axes) -> bool:
        always = value.maker in self.region.sinks or value in self._local
        return always or value in self._computed or (value in self._nearby and any(axes))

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
            regrouped = _regrouped(flat(axes), [x.shape[i] for i in order])
            shares = sorted(zip(order, regrouped, strict=True))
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
        are_alike = op.primitive in REDUCERS
        results = tuple(axes if x is result or are_alike else axes_of(x, own) for x, own in pairs)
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
        reducer = reducer_name(op) if reduces(op) else None
        return Job(op, self.region, operands, seen, made, dims, whole, moves, reducer)
