"""Finding the virtual values that must come out bit for bit the same in each pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jax import lax

from .._jaxpr.graph import Op, Value, flood
from .._jaxpr.primitives import CUSTOM_CALLS, primitives
from .growth import SELECTIONS, is_or_holds, made_from, readers_of, size_of
from .signatures import ELEMENTWISE, REDUCERS

_INDEXINGS = primitives("slice dynamic_slice gather")
_COMPARISONS = primitives("eq ne lt le gt ge eq_to le_to lt_to")
_SHIFTS = _COMPARISONS | primitives("add sub")
_CANCELLING = _SHIFTS | primitives("div rem") | CUSTOM_CALLS
_CHEAP = ELEMENTWISE | primitives("broadcast_in_dim reshape squeeze transpose")


class Tie(NamedTuple):
    """A virtual value that meets one of its own elements, as in `x == x.max()` or `x - x.max()`.

    The gradient of `max` does the first, and `logsumexp` the second. If the two sides differed in
    their last bit, no element would match, and at a size of 1e10 `exp` would be given 1,024 for 0.
    """

    value: Value
    way: set[Value]
    """The values from the element to where it meets the whole, and the sums of what comes of it."""
    compares: bool


def _picked_from(op: Op, virtual: set[Value]) -> list[Value]:
    """The virtual operands that it takes elements of."""
    if op.primitive in _INDEXINGS:
        return [x for x in op.operands[:1] if x in virtual and op.results[0] not in virtual]
    arrays = [x for x in op.operands if x in virtual]
    return arrays if arrays and is_or_holds(op, SELECTIONS) else []


def possibly_tied(ops: Sequence[Op], virtual: set[Value]) -> set[Value]:
    """The values that could be in a tie whose other half is out of sight, as behind a `pmax`."""

    def meets_stored(op: Op) -> bool:
        stored = (x not in virtual and not x.is_literal for x in op.operands)
        return op.primitive in _SHIFTS and any(stored)

    halves = (op for op in ops if _picked_from(op, virtual) or meets_stored(op))
    return virtual.intersection(x for op in halves for x in op.operands)


def ties_of(ops: Sequence[Op], virtual: set[Value], known: Callable[[Op], bool]) -> list[Tie]:
    def original(value: Value) -> list[Value]:
        """The one array that `value` is a function of, as `d` is for `-d / 0.1`."""
        arrays = [x for x in made_from(value) if size_of(x) > 1]
        alone = len(arrays) == 1 or (value.maker and value.maker.primitive is lax.select_n_p)
        return [x for x in arrays if alone and x in virtual]

    def virtually_later(value: Value) -> Iterable[Value]:
        return (x for op in readers_of(value) for x in op.results if x in virtual)

    def follows(op: Op, value: Value) -> bool:
        """Whether `op` leads on to a sum, as `exp` does, or from it, as its reciprocal does."""
        if value in virtual:
            return len(op.operands) == 1 or op.primitive is lax.select_n_p
        return op.primitive in _CHEAP and op.results[0] not in virtual

    def following(value: Value) -> Iterable[Value]:
        ops = (op for op in readers_of(value) if known(op) and follows(op, value))
        return (result for op in ops for result in op.results)

    def tie(pick: Op, value: Value) -> Tie:
        family = flood(flood([value], original), virtually_later)
        meetings: dict[Value, Op] = {}

        def onward(element: Value) -> Iterable[Value]:
            for op in filter(known, readers_of(element)):
                others = (x for x in op.operands if x is not element)
                if op.primitive in _CANCELLING and not family.isdisjoint(others):
                    meetings.update(dict.fromkeys(op.results, op))
                elif REDUCERS.get(op.primitive) != "sum":
                    yield from op.results

        picked = flood(pick.results, onward)
        way = flood(meetings, lambda x: picked.intersection(made_from(x)))
        compares = any(op.primitive in _COMPARISONS for op in meetings.values())
        return Tie(value, flood(way, following), compares)

    found = (tie(op, value) for op in filter(known, ops) for value in _picked_from(op, virtual))
    return [each for each in found if each.way]
