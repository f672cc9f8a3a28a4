"""`"outer"`: two operands stretch each other, along axes that nobody asked for."""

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
from ..provenance import Operand
from ..sightings import Alarm, Sighting, stretched_axes
from ..survey import Survey

SHORT = 4
"""Axes up to this length are often equal by chance, as in batches of `(2, 3, 1)` and `(3,)`. In a
library, they count as equal only if all of the two arrays' lengths are."""

_MASKING = primitives("lt le gt ge and or")
_UNASKED = {Mark.PLAIN, Mark.LIBRARYS_PLAIN, Mark.LIKELY, Mark.PROMOTED}
_CALLERS_STRAY = {Mark.PLAIN, Mark.LIKELY}


class _Side(NamedTuple):
    shape: Shape
    marks: Marks
    statistic: Statistic | None = None


def _stretched(op: Op, side: _Side, by: Shape, mapped: int) -> list[tuple[Size, Mark]]:
    """The length that `by` gives each axis of `side` behind the `mapped` first, and its mark."""
    found = [(by[i], side.marks[i]) for i in stretched_axes(side.shape, by, mapped)]
    unasked = [size for size, mark in found if mark in _UNASKED]
    scales = op.primitive in (lax.mul_p, lax.div_p) and _normalizes(side.statistic, unasked)
    return [] if scales else found


def _normalizes(statistic: Statistic | None, sizes: Sequence[Size]) -> bool:
    """A layer norm multiplies a standard deviation by a scale along axes that it is taken over."""
    if not statistic or not statistic.rooted:
        return False
    return prod(sizes) == prod(statistic.summed) or Counter(sizes) <= Counter(statistic.summed)


def _mutual(op: Op, a: Operand, b: Operand, sides: Sequence[_Side], mapped: int = 0) -> set[bool]:
    """For each two axes that stretch each other by accident, whether their lengths are equal.

    Lengths that differ could not have been paired, so their product is nearly always meant, as in
    `times * frequencies`. Only a difference is suspect then: a residual of the wrong two arrays.
    """
    left, right = sides
    is_mask_or_kernel = op.primitive in _MASKING or a.lineage.sources == b.lineage.sources
    is_residual = op.primitive is lax.sub_p and not a.passage.in_library

    def is_suspect(marks: set[Mark], equal: bool) -> bool:
        if not equal:
            return is_residual and marks <= {Mark.PLAIN, Mark.PROMOTED}
        if Mark.LIKELY in marks and is_mask_or_kernel:
            return False
        if Mark.LIBRARYS_PROMOTED in marks:
            return bool(marks & _CALLERS_STRAY)
        return marks <= _UNASKED

    axes = _stretched(op, left, right.shape, mapped), _stretched(op, right, left.shape, mapped)
    alike = [n for n in left.shape[mapped:] if n != 1] == [
        n for n in right.shape[mapped:] if n != 1
    ]
    by_chance = range(0 if alike or not a.passage.in_library else SHORT + 1)
    pairs = (({i, j}, m == n and m not in by_chance) for (m, i), (n, j) in product(*axes))
    return {equal for marks, equal in pairs if is_suspect(marks, equal)}


def _cores(op: Op) -> Iterator[tuple[int, int]]:
    """How many last axes of each given array may be other than batch axes."""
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
        if fits and True in _mutual(op, a, b, sides):
            return True
    return False


def _accidents(op: Op, a: Operand, b: Operand, mapped: int) -> set[bool]:
    """As `_mutual` gives them."""
    if (a.passage.squeezed or b.passage.squeezed) and _in_batches(op, a, b):
        return {True}
    turned = a.lineage.parents & b.lineage.family or b.lineage.parents & a.lineage.family
    if turned or op.primitive is lax.dot_general_p:  # the first is `column - column.T`
        return set()
    sides = [_Side(x.passage.aligned, x.marks, x.lineage.statistic) for x in (a, b)]
    return _mutual(op, a, b, sides, mapped)


_IF_MEANT = (
    "If the outer product is meant, say so: add the axis yourself (`a[:, None] - b`), or call "
    "`bx.broadcast_arrays` first."
)
_PAIR_THEM = Advice(
    "To pair them element by element, give them one shape: `x.squeeze(-1)`, or `y[:, None]`. "
    + _IF_MEANT,
    "To pair them element by element, pass it arrays of one shape: `x.squeeze(-1)`, or "
    "`y[:, None]`. If the outer product is meant, end your line with `# broadax: ignore[outer]`.",
)
_CHECK_THEM = Advice(
    *[f"{_IF_MEANT} If not, one is the wrong array: lengths that differ cannot be paired."] * 2
)


def _alarm(seen: Sighting) -> Alarm | None:
    op, is_matmul = seen.op, seen.op.primitive is lax.dot_general_p
    if seen.has_a_whole_operand() and not is_matmul:
        return None
    meetings = combinations(seen.given(), 2)
    found = set().union(*(_accidents(op, a, b, seen.mapped()) for a, b in meetings))
    if not found:
        return None
    problem = f"{seen.shapes()} broadcast to {seen.shape}, which is larger than every operand."
    if op.primitive in (lax.dot_general_p, lax.gather_p):
        problem = (
            f"The batch axes of {seen.shapes()} broadcast, so each entry of one meets all of the "
            "other."
        )
    return seen.alarm(problem, _PAIR_THEM if True in found else _CHECK_THEM)


def find(survey: Survey) -> Iterator[Alarm]:
    return filter(None, map(_alarm, survey.sightings))
