"""Finding where a virtual value meets one of its own elements.

NOTE [Ties]. A *tie* is such a meeting: `d == d.max()` in the gradient of `max`, or `d - d.max()` in
`logsumexp`. If the two sides differed in their last bit, no element would match, and at a size of
1e10 `exp` would be given 1,024 for 0. Stock JAX computes `d` once. We compute it in each pass, and
each *place* in the compiled program may round it in its own way. So one of these holds for a tie:

1. `d` is *repeatable*: it comes from operations that IEEE 754 rounds in one way, in an order that
   we fix. All places then agree. See `repeatable.py`.
2. The tie is *local*: each pass that needs the element picks it from its own tiles. If that takes
   all tiles first, the one loop runs again, in *rounds*. See `ordering.py` and `rounds.py`. For an
   extreme, each tile can instead keep an *anchor* for a second loop. See `emit/anchors.py`.
3. `d` is *pinned*: its extreme has gone through control flow or a collective, so each later place
   puts that number where its own extreme lies. See `crossings.py`.
4. `d` is stored.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..._jaxpr.graph import Node, Op, Value, flood
from ..._jaxpr.primitives import primitive, primitives
from ..markers import pin_p
from .growth import Growth
from .regions import Region
from .repeatable import products_behind, unordered_behind, unrepeatable_behind
from .rules import SELECTIONS, held_in
from .signatures import ELEMENTWISE, FACTORISATIONS, POOLINGS, REDUCERS, SIGNATURES, is_move

_INDEXINGS = primitives("slice dynamic_slice gather")
_COMPARISONS = primitives("eq ne lt le gt ge eq_to le_to lt_to")
_SHIFTS = _COMPARISONS | primitives("add sub")
_CANCELLING = _SHIFTS | primitives("div rem") | {pin_p}
_MOVES = primitives("broadcast_in_dim reshape squeeze transpose")
_CONVOLUTION = primitives("conv_general_dilated")
_PLAIN_BULK = _CONVOLUTION | POOLINGS | FACTORISATIONS
_CHEAP = ELEMENTWISE | _MOVES
_KEEP_ELEMENTS = (
    _MOVES | _INDEXINGS | SELECTIONS | primitives("convert_element_type neg select_n stop_gradient")
)


class Tie(NamedTuple):
    """In `d - d.max()`, the `value` is `d`, the `pick` is `max`, and the subtraction a meeting."""

    value: Value
    pick: Op
    meetings: set[Op]
    path: set[Value]
    """The element in each of its forms, from the pick's results to the meetings' operands."""

    @property
    def compares(self) -> bool:
        return any(op.primitive in _COMPARISONS for op in self.meetings)


def _sources(value: Value) -> list[Value]:
    """What it is made from, also through control flow."""
    return value.maker.operands if value.maker else []


def arrays_of(node: Node) -> set[Value]:
    return {x for x in node.operands if x.size > 1}


def picked_from(op: Op, virtual: Collection[Value]) -> list[Value]:
    """The virtual operands that it takes elements of."""
    if op.primitive in _INDEXINGS:
        return [x for x in op.operands[:1] if x in virtual and op.results[0] not in virtual]
    if REDUCERS.get(op.primitive) == "sum":
        return [x for x in _under_a_one_hot(op) if x in virtual]
    arrays = [x for x in op.operands if x in virtual]
    return arrays if arrays and held_in(op, SELECTIONS) else []


def _under_a_one_hot(total: Op) -> list[Value]:
    """The arrays that it picks from by a mask, as in `(d * one_hot(labels, n)).sum(1)`."""
    factors, terms = total.operands, total.operands[0]
    if len(factors) == 1:
        factors = terms.made_from if terms.made_by in (lax.mul_p, lax.select_n_p) else []

    def is_one_hot(x: Value) -> bool:
        while x.made_by in (*_MOVES, lax.convert_element_type_p):
            x = x.made_from[0]
        return x.made_by is lax.eq_p

    others = [x for x in factors if not is_one_hot(x)]
    return others if len(others) < len(factors) else []


def originals_of(value: Value, virtual: Collection[Value]) -> set[Value]:
    """`value`, and the virtual values that it is a function of alone, as `d` for `-d / 0.1`."""

    def before(x: Value) -> Iterable[Value]:
        arrays = arrays_of(x.maker) if x.maker else set()
        alone = len(arrays) == 1 or (x.made_by is lax.select_n_p)
        return (each for each in arrays if alone and each in virtual)

    return flood([value], before)


def _later(values: Iterable[Value], virtual: Collection[Value]) -> set[Value]:
    """`values`, and the virtual values that are computed from them."""
    return flood(values, lambda x: (y for op in x.reader_ops for y in op.results if y in virtual))


def tie_of(pick: Op, value: Value, whole: Collection[Value], passes: Callable[[Node], bool]) -> Tie:
    """Follows the element that `pick` takes from `value`, through the nodes that `passes` allows,
    to the operations that combine it with an array of `whole`."""
    meetings: dict[Op, list[Value]] = {}

    def onward(element: Value) -> Iterator[Value]:
        for node in filter(passes, element.readers):
            meets = any(x in whole and x is not element for x in node.operands)
            if isinstance(node, Op) and _may_cancel(node, meets):
                meetings.setdefault(node, []).append(element)
            elif REDUCERS.get(node.primitive) != "sum" and node.primitive not in _CONVOLUTION:
                yield from node.results

    picked = flood(pick.results, onward)
    ends = (x for elements in meetings.values() for x in elements)
    return Tie(value, pick, set(meetings), flood(ends, lambda x: picked.intersection(_sources(x))))


def _may_cancel(op: Op, reads_the_whole: bool) -> bool:
    """The backward rule of a `custom_vjp` is not traced yet, and may compute the whole itself."""
    hides_more = op.primitive not in SIGNATURES and op.primitive not in _PLAIN_BULK
    cancels = reads_the_whole and (op.primitive in _CANCELLING or hides_more)
    return cancels or op.primitive is primitive("custom_lin")


def ties_of(ops: Sequence[Op], virtual: set[Value], known: Callable[[Op], bool]) -> list[Tie]:
    """Those of a straight-line program that go through `known` operations only."""

    def passes(node: Node) -> bool:
        return isinstance(node, Op) and known(node)

    found = (
        tie_of(op, value, _later(originals_of(value, virtual), virtual), passes)
        for op in filter(known, ops)
        for value in picked_from(op, virtual)
    )
    return [tie for tie in found if tie.meetings]


def companions_of(
    tie: Tie, virtual: Collection[Value], known: Callable[[Op], bool], weighted: bool = False
) -> set[Value]:
    """The values that must be computed anew whenever the tied array is, so that they fit it.

    For `d == d.max()` they are the maximum and the count of matches, and for `exp(d - d.max())` the
    maximum and the sum. With `weighted`, so are sums such as `((d == d.max()) * w).sum()`.
    """
    joins = {lax.select_n_p, *(primitives("mul and scatter-add") if weighted else ())}

    def follows(op: Op, value: Value) -> bool:
        """Whether `op` leads on to a sum, as `exp` does, or from it, as its reciprocal does."""
        if value in virtual:
            return len(op.operands) == 1 or op.primitive in joins
        is_squeeze = op.primitive is lax.reduce_sum_p and op.results[0].size == value.size
        return (op.primitive in _CHEAP or is_squeeze) and op.results[0] not in virtual

    def following(value: Value) -> Iterable[Value]:
        ops = (op for op in value.reader_ops if known(op) and follows(op, value))
        return (result for op in ops for result in op.results)

    def functions_of(element: Value) -> Iterable[Value]:
        """Such as `2 * m` for `m = d.max()`. A backward pass with these needs no forward pass."""
        ops = (op for op in element.reader_ops if known(op) and op.primitive in _CHEAP)
        alone = (op for op in ops if all(x is element or x.is_literal for x in op.operands))
        return (x for op in alone for x in op.results if x not in virtual)

    met = (x for op in tie.meetings for x in op.results)
    return flood(tie.path, functions_of) | flood(met, following)


def _local_reads(
    tie: Tie, virtual: set[Value], known: Callable[[Op], bool]
) -> set[tuple[Op, Value]]:
    """If `tie` is local: each operation, with the operand that has to come from its own pass."""
    met = _later((x for op in tie.meetings for x in op.results if x in virtual), virtual)
    small = companions_of(tie, virtual, known, weighted=True) - virtual | tie.path
    readers = tie.meetings.union(*(x.reader_ops for x in met))
    # A gradient may cancel the matches against their sum, which it has spread over the array.
    joined = flood(met, lambda x: virtual.intersection(x.made_from))
    spreading = (op for x in small for op in x.reader_ops if op.results[0] in virtual)
    readers.update(x for x in spreading if x.primitive is lax.gather_p or x.results[0] in joined)
    ends = (x for op in readers for x in op.operands if x in small)
    needed = flood(ends, lambda x: small.intersection(x.made_from))

    def moved(x: Value) -> Iterable[Value]:
        """A job reads the operand of a broadcast or a transpose in the place of its result."""
        return needed.intersection(x.made_from) if is_move(x.op) else ()

    readers |= {x.op for x in needed}
    return {(op, x) for op in readers for x in flood(needed.intersection(op.operands), moved)}


class Pair(NamedTuple):
    """Two picks whose elements meet each other, as in `d.min(1) == d.min()`."""

    value: Value
    picks: frozenset[Op]


def _pairs_of(ops: Sequence[Op], virtual: set[Value]) -> Iterator[Pair]:
    def before(x: Value) -> list[Value]:
        keeps = x.made_by in _KEEP_ELEMENTS and x not in virtual
        return [y for y in x.made_from if keeps and y.dtype != bool and y not in virtual]

    def picks(x: Value) -> list[tuple[Op, Value]]:
        makers = (y.maker for y in flood([x], before) if jnp.issubdtype(y.dtype, jnp.floating))
        return [(op, y) for op in makers if isinstance(op, Op) for y in picked_from(op, virtual)]

    for op in ops:
        may_cancel = op.primitive in _CANCELLING and len(op.operands) == 2
        if may_cancel and virtual.isdisjoint(op.operands):
            for left, x in picks(op.operands[0]):
                for right, y in picks(op.operands[1]):
                    if left is not right and originals_of(x, virtual) & originals_of(y, virtual):
                        yield from (Pair(each, frozenset({left, right})) for each in (x, y))


def _possibly_tied(ops: Sequence[Op], virtual: set[Value]) -> set[Value]:
    """The values that could be in a tie whose other half is out of sight, as behind a `pmax`."""

    def meets_stored(op: Op) -> bool:
        stored = (x not in virtual and not x.is_literal for x in op.operands)
        return op.primitive in _SHIFTS and any(stored)

    halves = (op for op in ops if picked_from(op, virtual) or meets_stored(op))
    return virtual.intersection(x for op in halves for x in op.operands)


class Ties(NamedTuple):
    """What the ties of one region need. The examples are for `d - d.max()`, with `d = x @ y.T`."""

    values: Collection[Value]
    """The tied values: `d`."""
    local: Collection[tuple[Op, Value]]
    """If the ties are local, each of these operations needs this operand from its own pass."""
    meetings: Collection[Op]
    """The subtraction."""
    pairs: Collection[Pair]
    compared: Collection[Value]
    """The tied values that are compared. They are cheaper stored in a tile than fused."""
    unrepeatable: Collection[Value]
    """The values behind the tied ones whose bits could vary: `d` itself."""
    unordered: Collection[Value]
    """The results of scatters behind the tied values."""
    repeat_in_sweeps: bool
    """Whether the tied values are repeatable in a sweep, which fixes the order of more sums."""
    rounded: Collection[Value]
    """The products behind them, which must not be fused with an addition."""


def ties_in(found: Growth, regions: Sequence[Region]) -> dict[Region, Ties]:
    if not (virtual := {x for region in regions for x in region.values}):
        return {}
    computed = virtual | found.views | found.lazy
    ties, pairs = ties_of(found.ops, virtual, found.known), list(_pairs_of(found.ops, virtual))
    tied = {x.value for x in ties} | {x.value for x in pairs}
    rounded = products_behind(tied | _possibly_tied(found.ops, virtual), computed)

    def of_region(region: Region) -> Ties:
        own, values = [tie for tie in ties if tie.value in region.values], tied & region.values
        return Ties(
            values,
            {x for tie in own for x in _local_reads(tie, virtual, found.known)},
            {op for tie in own for op in tie.meetings},
            [pair for pair in pairs if pair.value in values],
            {tie.value for tie in own if tie.compares},
            unrepeatable_behind(values, computed),
            unordered_behind(values, computed),
            not unrepeatable_behind(values, computed, in_sweeps=True),
            rounded,
        )

    return {region: of_region(region) for region in regions}
