"""`"outer"`: two operands stretch each other to one length, along axes that nobody asked for.

Lengths that differ could not have been paired, so their product is taken as meant: `times * rates`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from math import prod
from typing import NamedTuple

from jax import lax

from ..._integers.arguments import Shape, Size
from ..._integers.shapes import common_shape
from ..._jaxpr.graph import Op
from ..._jaxpr.primitives import primitives
from ..lineage import Statistic
from ..marks import Mark, Marks, for_each_axis
from ..notes import Advice
from ..origins import Operand
from ..sightings import Alarm, Sighting, stretched_axes
from ..survey import Survey

SHORT = 3
"""Axes up to this length are often equal by chance, as in batches of `(2, 3, 1)` and `(3,)`. In a
library, they count as equal only if all of the two arrays' lengths are."""

_MASKING = primitives("lt le gt ge and or")
_UNASKED = {Mark.PLAIN, Mark.LIBRARYS_PLAIN, Mark.LIKELY, Mark.PROMOTED}
_IN_FRONT = {Mark.PROMOTED, Mark.LIBRARYS_PROMOTED}
_CALLERS_STRAY = {Mark.PLAIN, Mark.LIKELY}
_ADVICE = Advice(
    "To pair them element by element, give them one shape: `x.squeeze(-1)`, or `y[:, None]`. If "
    "the outer product is meant, say so: add the axis yourself (`a[:, None] - b`), or call "
    "`bx.broadcast_arrays` first.",
    "To pair them element by element, pass it arrays of one shape: `x.squeeze(-1)`, or "
    "`y[:, None]`. If the outer product is meant, end your line with `# broadax: ignore[outer]`.",
)


class _Side(NamedTuple):
    shape: Shape
    marks: Marks
    statistic: Statistic | None = None


def _stretched(op: Op, side: _Side, by: Shape, mapped: int) -> list[tuple[Size, Mark]]:
    """For each axis of `side` that `by` stretches, its new length and its mark."""
    found = [(by[i], side.marks[i]) for i in stretched_axes(side.shape, by, mapped)]
    unasked = [size for size, mark in found if mark in _UNASKED]
    scales = op.primitive in (lax.mul_p, lax.div_p) and _normalizes(side.statistic, unasked)
    return [] if scales else found


def _normalizes(statistic: Statistic | None, sizes: Sequence[Size]) -> bool:
    """A layer norm multiplies a standard deviation by a scale along axes that it is taken over."""
    if not statistic or not statistic.rooted:
        return False
    return prod(sizes) == prod(statistic.summed) or Counter(sizes) <= Counter(statistic.summed)


def _is_unasked(op: Op, a: Operand, b: Operand, marks: set[Mark]) -> bool:
    """Whether nobody has asked that two axes with these marks stretch each other."""
    fewer, more = sorted((a.lineage.made_of, b.lineage.made_of), key=len)
    # Without a rank promotion, these are meant: `column - column.T`, and the indices of `np.ix_`.
    is_grid = (fewer and fewer <= more) or op.primitive is lax.concatenate_p
    if is_grid and marks.isdisjoint(_IN_FRONT):
        return False
    if Mark.LIKELY in marks and (op.primitive in _MASKING or fewer == more):
        return False
    if Mark.LIBRARYS_PROMOTED in marks:
        return bool(marks & _CALLERS_STRAY)
    return marks <= _UNASKED


def _mutual(op: Op, a: Operand, b: Operand, sides: Sequence[_Side], mapped: int = 0) -> bool:
    left, right = sides
    lengths = [[n for n in side.shape[mapped:] if n != 1] for side in sides]
    by_chance = range(SHORT + 1 if a.passage.in_library and lengths[0] != lengths[1] else 0)
    axes = _stretched(op, left, right.shape, mapped), _stretched(op, right, left.shape, mapped)
    return any(
        m == n and m not in by_chance and _is_unasked(op, a, b, {first, second})
        for (m, first), (n, second) in product(*axes)
    )


def _cores(op: Op) -> Iterator[tuple[int, int]]:
    """Guesses at how many last axes of the two arrays are no batch axes: `(2, 2)` for matrices."""
    if op.primitive is not lax.dot_general_p:
        yield 0, 0
        return
    (_, right), _ = op.eqn.params["dimension_numbers"]
    by_vector = tuple(right) == (len(op.operands[1].shape) - 1,)
    yield 2, 2
    if by_vector:
        yield 1, 1
    if op.context.vmaps:  # `matvec` and `vecmat`
        yield (2, 1) if by_vector else (1, 2)


def _in_batches(op: Op, a: Operand, b: Operand) -> bool:
    """`matmul` and `vectorize` drop a size-1 batch axis instead of stretching it."""
    given = [x.passage.given for x in (a, b) if x.passage.given]
    for cores in _cores(op):
        ranks = [len(x.shape) - core for x, core in zip(given, cores, strict=True)]
        if min(ranks) < 1:
            continue
        sides = [
            _Side(
                (1,) * (max(ranks) - rank) + x.shape[:rank],
                for_each_axis(for_each_axis(x.marks, len(x.shape))[:rank], max(ranks)),
            )
            for x, rank in zip(given, ranks, strict=True)
        ]
        batch = common_shape([side.shape for side in sides])
        inner = given[0].shape[-1] if cores[0] else 1
        free = prod(size for x, rank in zip(given, ranks, strict=True) for size in x.shape[rank:])
        fits = batch is not None and prod(batch) * free == prod(op.results[0].shape) * inner**2
        if fits and _mutual(op, a, b, sides):
            return True
    return False


def _is_accident(op: Op, a: Operand, b: Operand, mapped: int) -> bool:
    if (a.passage.squeezed or b.passage.squeezed) and _in_batches(op, a, b):
        return True
    sides = [_Side(x.passage.aligned, x.marks, x.lineage.statistic) for x in (a, b)]
    return op.primitive is not lax.dot_general_p and _mutual(op, a, b, sides, mapped)


def _problem(seen: Sighting) -> str | None:
    op = seen.op
    if seen.has_a_whole_operand() and op.primitive is not lax.dot_general_p:
        return None
    if not any(_is_accident(op, a, b, seen.mapped()) for a, b in combinations(seen.given(), 2)):
        return None
    if op.primitive in (lax.dot_general_p, lax.gather_p):
        meeting = "so each entry of one meets all of the other"
        return f"The batch axes of {seen.shapes()} broadcast, {meeting}."
    return f"{seen.shapes()} broadcast to {seen.shape}, which is larger than every operand."


def find(survey: Survey) -> Iterator[Alarm]:
    return (seen.alarm(text, _ADVICE) for seen in survey.sightings if (text := _problem(seen)))
