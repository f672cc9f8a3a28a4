"""Finding the virtual values that must come out bit for bit the same in each pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jax import lax

from .._jaxpr.graph import Op, Value, flood
from .._jaxpr.primitives import primitives
from .regions import readers_of

COMPARISONS = primitives("eq ne lt le gt ge eq_to le_to lt_to")
SELECTIONS = primitives("reduce_max reduce_min top_k sort")


class Tie(NamedTuple):
    """A virtual value that is compared with one of its own elements, as in `x == x.max()`.

    The gradients of `max` and `min` do that. It only works if `x` has the same bits each time.
    """

    value: Value
    way: set[Value]
    """The values from the selected element to the comparisons, and what counts their matches."""


def ties_of(ops: Sequence[Op], virtual: set[Value], known: Callable[[Op], bool]) -> list[Tie]:
    def later(value: Value) -> Iterable[Value]:
        ops = (
            op for op in readers_of(value) if known(op) and op.primitive is not lax.dot_general_p
        )
        return (result for op in ops for result in op.results)

    def virtually_later(value: Value) -> Iterable[Value]:
        return (x for op in readers_of(value) for x in op.results if x in virtual)

    def earlier(value: Value) -> list[Value]:
        return value.maker.operands if isinstance(value.maker, Op) else []

    def counted(value: Value) -> Iterable[Value]:
        ops = (op for op in readers_of(value) if len(op.operands) == 1 and value in virtual)
        return (result for op in ops if known(op) for result in op.results)

    ties = []
    for op in ops:
        if op.primitive in SELECTIONS and (x := op.operands[0]) in virtual:
            tests = {
                test
                for value in flood([x], virtually_later)
                for test in readers_of(value)
                if test.primitive in COMPARISONS
            }
            derived = flood(op.results, later) if tests else set()
            if matches := [t.results[0] for t in tests if not derived.isdisjoint(t.operands)]:
                way = flood(matches, lambda v, d=derived: d.intersection(earlier(v)))  # type: ignore[misc]
                ties.append(Tie(x, way | flood(matches, counted)))
    return ties
