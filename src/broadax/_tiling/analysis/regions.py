"""Grouping virtual values into regions, which are tiled in full or left alone in full.

An operation that reads a virtual value and makes none is a *sink*. Most sinks are reductions.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from jax import lax

from ..._cpu.tiles import LONG_ROW, MIN_ROWS
from ..._jaxpr.graph import Node, Op, Value, flood
from ..._views.primitives import read_p
from ..targets.target import Bounds
from .fusion import FUSED
from .growth import Growth
from .rules import GROWTH, has_grown, is_deep, least_for
from .signatures import is_move
from .values import bytes_of, depth_of, made_from, maker_of, readers_of, size_of, stored_bytes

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

    @property
    def has_long_rows(self) -> bool:
        """Or may have: windows are read in the order that gives the longest."""
        has_windows = any(op.primitive is read_p for op in self.ops)
        return has_windows or is_deep_product(self.largest) or _row_of(self.largest) >= LONG_ROW

    def tile_bytes(self, bounds: Bounds) -> int:
        return bounds.product_tile if is_deep_product(self.largest) else bounds.tile

    @property
    def has_costly_matmul(self) -> bool:
        """If so, a larger tile is worth its memory where it saves computing that twice."""
        return depth_of(maker_of(self.largest)) >= COSTLY_DEPTH

    def is_large(self, bounds: Bounds, share: float = 1) -> bool:
        """For a device that has this `share` of it."""
        return share * bytes_of(self.largest) > least_for(depth_of(maker_of(self.largest)), bounds)

    def is_worth_repeating(self, bounds: Bounds) -> bool:
        """That is decided when a derivative is taken, before any cost is known."""
        x, (few_rows, product) = self.largest, bounds.repeated
        if is_deep_product(x):
            return bytes_of(x) > product
        return size_of(x) > MIN_ROWS * _row_of(x) or bounds.steps * bytes_of(x) > few_rows


def _row_of(value: Value) -> int:
    return next((n for n in reversed(value.shape) if n != 1), 1)


def is_deep_product(value: Value) -> bool:
    return is_deep(depth_of(maker_of(value)))


def regions_of(found: Growth, least: int) -> list[Region]:
    """Those whose largest value takes over `least` bytes, in program order."""

    def touching(value: Value) -> list[Op]:
        return [maker_of(value), *readers_of(value)]

    def neighbours(value: Value) -> Iterable[Value]:
        return (
            x for op in touching(value) for x in (*op.operands, *op.results) if x in found.virtual
        )

    def rank(value: Value) -> tuple[int, ...]:
        return bytes_of(value), is_deep_product(value), -_row_of(value), -maker_of(value).number

    regions, left = [], set(found.virtual)
    while left:
        values = flood([left.pop()], neighbours)
        left -= values
        largest = max(values & found.grown, key=rank)
        if bytes_of(largest) > least:
            ops = sorted({op for x in values for op in touching(x)}, key=lambda op: op.number)
            sinks = frozenset(op for op in ops if values.isdisjoint(op.results))
            rival = next(_rivals(ops, largest, found), None)
            regions.append(Region(frozenset(values), tuple(ops), sinks, largest, rival))
    return sorted(regions, key=lambda region: region.ops[0].number)


def _rivals(ops: Sequence[Op], largest: Value, found: Growth) -> Iterator[Value]:
    """A loop's operands and results lie in memory, whereas XLA could have fused them away.

    Those of a matmul lie in memory anyway, as do those of control flow. But where a matmul's result
    has grown too, the chain goes on untiled, and needs all that it needs in stock JAX.
    """
    for x in (op.results[0] for op in ops if depth_of(op) and op.results[0] not in found.virtual):
        grows = has_grown(size_of(x), found.source(largest))
        goes_on = any(not is_move(op) for op in readers_of(x))
        if grows and goes_on and stored_bytes(x) >= stored_bytes(largest):
            yield x
    for op in (op for op in filter(found.known, ops) if op.primitive is not lax.dot_general_p):
        for x in op.results:
            if x not in found.virtual and GROWTH * stored_bytes(x) > stored_bytes(largest):
                yield x
        for x in op.operands:
            if not (x in found.virtual or x in found.views or x in found.lazy):
                fusible = x in found.unstored or (made_from(x) and maker_of(x).primitive in FUSED)
                if (GROWTH if fusible else 1) * stored_bytes(x) > bytes_of(largest):
                    yield x
