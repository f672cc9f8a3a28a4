"""Grouping virtual values into regions, which are tiled in full or left alone in full.

An operation that reads a virtual value and makes none is a *sink*. Most sinks are reductions.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from jax import lax

from ..._cpu.tiles import LONG_ROW, MIN_ROWS
from ..._jaxpr.graph import Node, Op, Value, flood
from ..._views.primitives import read_p
from ..targets.target import Bounds
from .fusion import FUSED, is_shared_comparison, is_stored, is_written, readers_past_moves
from .growth import Growth
from .rules import GROWTH, depth_of, has_grown, is_deep, least_for

COSTLY_DEPTH = 64
"""A matmul that sums over so many features costs more than the arithmetic on its result."""


def needed_whole(
    ops: Sequence[Op], known: Callable[[Op], bool], spared: Collection[tuple[Value, Node]] = ()
) -> set[Value]:
    """The results that leave these operations, or that one which is not `known` reads."""
    return {
        value
        for op in ops
        for value in op.results
        if not all(
            (isinstance(node, Op) and known(node)) or (value, node) in spared
            for node in value.readers
        )
    }


@dataclass(frozen=True, eq=False)
class Region:
    """Virtual values that are computed from or with each other."""

    values: frozenset[Value]
    ops: tuple[Op, ...]
    """Those that make or read them, in program order."""
    sinks: frozenset[Op]
    largest: Value
    """The largest that has grown. On a tie, a deep matmul's result, or else the shortest rows."""
    rival: Value | None
    """A stored value beside which tiles would save too little, if there is one."""

    @cached_property
    def has_long_rows(self) -> bool:
        """Whether a tile's last axis can be long. Windows are read in an order that makes it so."""
        has_windows = any(op.primitive is read_p for op in self.ops)
        return has_windows or is_deep_product(self.largest) or _row_of(self.largest) >= LONG_ROW

    @cached_property
    def stored(self) -> frozenset[Value]:
        """Its values that XLA writes out, whether they are whole or in tiles."""
        return frozenset(filter(is_stored, self.values))

    def written(self, selects: bool = False) -> frozenset[Value]:
        """Its values that a GPU writes out. `selects` is as for `is_written`."""
        return self._written[selects]

    @cached_property
    def _written(self) -> list[frozenset[Value]]:
        is_deep = is_deep_product(self.largest)
        full = (x for x in self.values if x.size == self.largest.size and not is_deep)
        compared = frozenset(filter(is_shared_comparison, full))
        return [
            compared.union(x for x in self.values if is_written(x, is_deep, selects))
            for selects in (False, True)
        ]

    def tile_bytes(self, bounds: Bounds) -> int:
        return bounds.product_tile if is_deep_product(self.largest) else bounds.tile

    @property
    def has_costly_matmul(self) -> bool:
        """If so, a larger tile is worth its memory where it saves computing that twice."""
        return depth_of(self.largest.op) >= COSTLY_DEPTH

    def is_large(self, bounds: Bounds, share: float = 1) -> bool:
        """For a device that has this `share` of it."""
        return share * self.largest.footprint > least_for(depth_of(self.largest.op), bounds)

    def is_worth_repeating(self, bounds: Bounds) -> bool:
        """Whether a backward pass computes it again. That is decided before any cost is known."""
        x, (few_rows, product) = self.largest, bounds.repeated
        if is_deep_product(x):
            return x.footprint > product
        return x.size > MIN_ROWS * _row_of(x) or bounds.steps * x.footprint > few_rows


def _row_of(value: Value) -> int:
    return next((n for n in reversed(value.shape) if n != 1), 1)


def is_deep_product(value: Value) -> bool:
    return is_deep(depth_of(value.op))


def regions_of(found: Growth, least: int) -> list[Region]:
    """Those whose largest value takes over `least` bytes, in program order."""

    def neighbours(value: Value) -> Iterable[Value]:
        near = (x for op in (value.op, *value.reader_ops) for x in (*op.operands, *op.results))
        return found.virtual.intersection(near)

    regions, left = [], set(found.virtual)
    while left:
        values = flood([left.pop()], neighbours)
        left -= values
        if any(x.footprint > least for x in values & found.grown):
            regions.append(region_of(values, found))
    return sorted(regions, key=lambda region: region.ops[0].number)


def region_of(values: set[Value], found: Growth) -> Region:
    def rank(value: Value) -> tuple[int, ...]:
        return value.footprint, is_deep_product(value), -_row_of(value), -value.op.number

    largest = max(values & found.grown, key=rank)
    ops = sorted({op for x in values for op in (x.op, *x.reader_ops)}, key=lambda op: op.number)
    sinks = frozenset(op for op in ops if values.isdisjoint(op.results))
    rival = next(_rivals(ops, largest, found), None)
    return Region(frozenset(values), tuple(ops), sinks, largest, rival)


def _rivals(ops: Sequence[Op], largest: Value, found: Growth) -> Iterator[Value]:
    """The arrays of about the size of `largest` that tiles would leave in memory, or put there.

    A loop stores its operands and results, where XLA could have fused them away. Those of a matmul
    or of control flow are stored in any case. They count only if a matmul's result has grown too
    and is computed on, since that chain then needs all the memory that it needs in stock JAX.
    """
    for x in (op.results[0] for op in ops if depth_of(op) and op.results[0] not in found.virtual):
        is_square = all(y.shape == largest.shape for y in (x, *x.made_from))
        grows = is_square or has_grown(x.size, found.source(largest))
        if grows and readers_past_moves(x) and x.nbytes >= largest.nbytes:
            yield x
    for op in (op for op in filter(found.known, ops) if op.primitive is not lax.dot_general_p):
        for x in op.results:
            if x not in found.virtual and GROWTH * x.nbytes > largest.nbytes:
                yield x
        for x in op.operands:
            if not (x in found.virtual or x in found.views or x in found.lazy):
                fusible = x in found.unstored or (x.made_from and x.op.primitive in FUSED)
                if (GROWTH if fusible else 1) * x.nbytes > largest.footprint:
                    yield x
