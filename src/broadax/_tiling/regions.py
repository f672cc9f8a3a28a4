"""Finding the large values that need never be stored.

A value is *virtual* if it has grown from much smaller arrays, and all that reads it is virtual too,
or shrinks it again. An operation that does so is a *sink*. A *view* only repeats a stored array, or
counts along an axis, and costs nothing. Both can be computed again wherever they are needed.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from math import prod
from typing import NamedTuple

from jax import lax

from .._arrays.primitives import broadcast_p
from .._cpu.tiles import LONG_ROW, MAX_SPLIT, MIN_ROWS
from .._jaxpr.graph import Node, Op, Value, flood
from .bounds import Bounds
from .signatures import ELEMENTWISE

GROWTH = 2
"""How many times larger than its sources a value has grown, or than its sink's result."""
MINOR = 16
"""A value that is this many times under the bound is simply stored."""

_BROADCASTS = frozenset({lax.broadcast_in_dim_p, broadcast_p, lax.iota_p})
_KEEP_VIEWS = ELEMENTWISE | {lax.transpose_p, lax.squeeze_p}


def size_of(value: Value) -> int:
    return prod(value.shape) if all(type(n) is int for n in value.shape) else 0


def bytes_of(value: Value) -> int:
    """Narrower elements are computed in four bytes."""
    return size_of(value) * max(getattr(value.dtype, "itemsize", 0), 4)


def readers_of(value: Value) -> list[Op]:
    return [node for node in value.readers if isinstance(node, Op)]


def made_from(value: Value) -> list[Value]:
    return value.maker.operands if isinstance(value.maker, Op) else []


class Growth(NamedTuple):
    views: set[Value]
    virtual: set[Value]
    grown: set[Value]
    """The virtual values that are large by broadcasting alone, and not by a large operand."""


def growth(
    ops: Sequence[Op], known: Callable[[Op], bool], bound: int, stored: Collection[Value]
) -> Growth:
    """The views and virtual values that `known` operations make. None in `stored` is virtual."""
    found = Growth(set(), set(), set())
    sources: dict[Value, int] = {}
    """For each view and virtual value, the size of the largest stored array behind it."""
    for op in filter(known, ops):
        arrays = [value for value in op.operands if value.shape]
        source = max((sources.get(value, size_of(value)) for value in arrays), default=1)
        size = max(map(size_of, op.results), default=0)
        inherited = [size_of(value) for value in arrays if value in found.virtual]
        repeats = op.primitive in _KEEP_VIEWS and len(arrays) == 1 and arrays[0] in found.views
        if op.primitive is lax.iota_p:
            source = op.results[0].shape[op.eqn.params["dimension"]]
        if (op.primitive in _BROADCASTS and not inherited) or (repeats and size >= GROWTH * source):
            found.views.update(op.results)
        elif any(bytes_of(v) * MINOR > bound for v in op.results) and not any(
            v in stored for v in op.results
        ):
            if size >= GROWTH * source:
                found.grown.update(op.results)
            elif not inherited or size < max(inherited):
                continue
            found.virtual.update(op.results)
        else:
            continue
        sources.update(dict.fromkeys(op.results, source))
    return found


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


def with_their_makings(stored: Iterable[Value]) -> set[Value]:
    """`stored`, and the values of about their size that they are computed from.

    If `exp(d)` is stored anyway, tiling `d` saves nothing.
    """

    def as_large(value: Value) -> list[Value]:
        op = value.maker
        if not isinstance(op, Op):
            return []
        size = sum(map(size_of, op.results))
        return [x for x in op.operands if size_of(x) < GROWTH * size]

    return flood(stored, as_large)


class Region(NamedTuple):
    """Virtual values that are computed from or with each other."""

    values: set[Value]
    sinks: list[Op]
    largest: Value
    """The largest that has grown. On a tie, a deep matmul's result, or else the shortest rows."""

    @property
    def has_long_rows(self) -> bool:
        return _is_deep_product(self.largest) or _row_of(self.largest) >= LONG_ROW

    def tile_bytes(self, bounds: Bounds) -> int:
        return bounds.product_tile if _is_deep_product(self.largest) else bounds.tile

    def is_worth_tiling(self, bounds: Bounds) -> bool:
        x = self.largest
        if _is_deep_product(x):
            return bytes_of(x) > bounds.least_product
        many_rows = size_of(x) > MIN_ROWS * _row_of(x)
        return bytes_of(x) > (bounds.least if many_rows else bounds.least_long)


def _row_of(value: Value) -> int:
    return next((n for n in reversed(value.shape) if n != 1), 1)


def _is_deep_product(value: Value) -> bool:
    op = value.maker
    if not isinstance(op, Op) or op.primitive is not lax.dot_general_p:
        return False
    (summed, _), _ = op.eqn.params["dimension_numbers"]
    return prod(op.operands[0].shape[axis] for axis in summed) > MAX_SPLIT


def regions_of(found: Growth, least: int) -> list[Region]:
    """Those over `least` bytes that are as large as what they read, so that tiles save memory."""

    def touching(value: Value) -> list[Op]:
        assert isinstance(value.maker, Op)
        return [value.maker, *readers_of(value)]

    def neighbours(value: Value) -> Iterable[Value]:
        return (
            x for op in touching(value) for x in (*op.operands, *op.results) if x in found.virtual
        )

    def rank(value: Value) -> tuple[int, ...]:
        return bytes_of(value), _is_deep_product(value), -_row_of(value), -touching(value)[0].number

    regions, left = [], set(found.virtual)
    while left:
        values = flood([left.pop()], neighbours)
        left -= values
        ops = {op for value in values for op in touching(value)}
        read = (x for op in ops for x in op.operands if x not in values and x not in found.views)
        largest = max(values & found.grown, key=rank, default=None)
        if largest and bytes_of(largest) >= max([least + 1, *map(bytes_of, read)]):
            sinks = [op for op in ops if values.isdisjoint(op.results)]
            regions.append(Region(values, sorted(sinks, key=lambda op: op.number), largest))
    return regions
