"""`"outer"`: two operands stretch each other, along axes that nobody asked for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

from jax import lax

from ..._integers.arguments import Shape, Size
from ..._integers.shapes import common_shape
from ..._jaxpr.graph import Op
from ..._jaxpr.primitives import primitives
from ..lineage import Statistic
from ..marks import Mark, Marks, for_each_axis
from ..provenance import Operand
from ..survey import Sighting
from .rule import Rule, at_each_broadcast

_MASKING = primitives("lt le gt ge and or")


class _Side(NamedTuple):
    shape: Shape
    marks: Marks
    statistic: Statistic | None = None


def _could_pair(a: Shape, b: Shape) -> bool:
    return [n for n in a if n != 1] == [n for n in b if n != 1]


def _stretched(op: Op, side: _Side, by: Shape, mapped: int) -> bool:
    """Whether `by` stretches an axis of `side` that has no excuse, behind the `mapped` first."""
    excused = {Mark.ASKED, Mark.OWN}
    if op.primitive in _MASKING or not _could_pair(side.shape, by):
        excused.add(Mark.LIKELY)
    axes = range(mapped, len(by))
    sizes = [
        by[i]
        for i in axes
        if side.shape[i] == 1 and by[i] not in (0, 1) and side.marks[i] not in excused
    ]
    return bool(sizes) and not (
        op.primitive in (lax.mul_p, lax.div_p) and _normalizes(side.statistic, sizes)
    )


def _normalizes(statistic: Statistic | None, sizes: Sequence[Size]) -> bool:
    """A layer norm multiplies a standard deviation by a scale along axes that it is taken over."""
    if not statistic or not statistic.rooted:
        return False
    return prod(sizes) == prod(statistic.summed) or Counter(sizes) <= Counter(statistic.summed)


def _mutual(op: Op, a: _Side, b: _Side, mapped: int = 0) -> bool:
    return _stretched(op, a, b.shape, mapped) and _stretched(op, b, a.shape, mapped)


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
        left, right = [
            _Side(
                (1,) * (max(ranks) - rank) + x.shape[:rank],
                for_each_axis(for_each_axis(x.marks, len(x.shape))[:rank], max(ranks)),
            )
            for x, rank in zip(given, ranks, strict=True)
        ]
        batch = common_shape([left.shape, right.shape])
        inner = given[0].shape[-1] if cores[0] else 1
        free = prod(size for x, rank in zip(given, ranks, strict=True) for size in x.shape[rank:])
        fits = batch is not None and prod(batch) * free == prod(op.results[0].shape) * inner**2
        if fits and _mutual(op, left, right):
            return True
    return False


def _is_accident(op: Op, a: Operand, b: Operand) -> bool:
    if (a.passage.squeezed or b.passage.squeezed) and _in_batches(op, a, b):
        return True
    if a.lineage.parents & b.lineage.family or b.lineage.parents & a.lineage.family:
        return False  # `column - column.T`
    left, right = [_Side(x.passage.aligned, x.marks, x.lineage.statistic) for x in (a, b)]
    return op.primitive is not lax.dot_general_p and _mutual(op, left, right, op.context.vmaps)


def _problem(seen: Sighting) -> str | None:
    given = [x for x in seen.operands if x.passage.given and x.passage.aligned]
    spans_all = any(x.passage.aligned == seen.op.results[0].shape for x in seen.operands)
    if spans_all and seen.op.primitive is not lax.dot_general_p:
        return None
    if not any(_is_accident(seen.op, a, b) for a, b in combinations(given, 2)):
        return None
    operands = " and ".join(str(shape) for shape in seen.operand_shapes if shape)
    if seen.op.primitive is lax.dot_general_p:
        return (
            f"The batch axes of {operands} broadcast, so each entry of one meets all of the other."
        )
    return f"{operands} broadcast to {seen.shape}, which is larger than every operand."


def _looks_mispaired(seen: Sighting) -> bool:
    """Libraries broadcast unrelated batch shapes by design, such as `(4, 1, 2)` and `(3, 2)`."""
    if any(x.passage.squeezed for x in seen.operands):  # a matmul: compare the first batch sizes
        return len({next((n for n in s if n != 1), 1) for s in seen.operand_shapes}) == 1
    shapes = [x.passage.aligned[seen.op.context.vmaps :] for x in seen.operands]
    return any(a != b and _could_pair(a, b) for a, b in combinations(shapes, 2))


RULE = Rule(
    at_each_broadcast(_problem),
    "To pair them element by element, give them one shape: `x.squeeze(-1)`, or `y[:, None]`. If "
    "the outer product is meant, say so: add the axis yourself (`a[:, None] - b`), or call "
    "`bx.broadcast_arrays` first.",
    "To pair them element by element, pass it arrays of one shape: `x.squeeze(-1)`, or "
    "`y[:, None]`. If the outer product is meant, end your line with `# broadax: ignore[outer]`.",
    _looks_mispaired,
)
