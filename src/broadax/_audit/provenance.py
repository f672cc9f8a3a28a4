"""What is known of how each value came about, worked out one operation at a time.

The unit of meaning is the *call into JAX*, such as `a - b` or `jnp.polyfit(x, y, 2)`: all of its
equations have one call site. Only what the caller has passed in can meet by accident there.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._arrays.primitives import broadcast_p
from .._integers.arguments import Shape
from .._integers.shapes import common_shape
from .._jaxpr import locations
from .._jaxpr.graph import Op, Value
from .._jaxpr.primitives import primitives
from . import axes, lineage, marks
from .lineage import Lineage
from .marks import Mark, Marks

_ADDS_AXES = primitives("reshape stack iota") | {broadcast_p}
_TAKES_A_SHAPE = frozenset({"zeros", "ones", "full", "empty"})
_COMPUTES_WITH_WEIGHTS = primitives("dot_general conv_general_dilated gather")


class Given(NamedTuple):
    """An array as the caller passed it."""

    shape: Shape
    marks: Marks


class Passage(NamedTuple):
    """What has happened to a value inside the call that made it."""

    site: locations.Frame | None
    aligned: Shape
    """Its shape, with a 1 for each axis that this call has stretched."""
    given: Given | None = None
    """What it is a form of, element by element."""
    entered: frozenset[Given] = frozenset()
    """The arguments that it is computed from in any way, if they have a size-1 axis."""
    squeezed: bool = False
    """Whether it has lost a size-1 axis of that, as the batch axes of a matmul do."""
    reduced: bool = False
    """Whether the call has reduced or sorted on the way, so that a new axis is a `keepdims`."""
    drawn: bool = False


class Origin(NamedTuple):
    marks: Marks = ()
    constant: bool = False
    """Whether it is one number, repeated."""
    lineage: Lineage = Lineage()
    passage: Passage | None = None


class Operand(NamedTuple):
    """An `Origin`, as an operation sees it."""

    marks: Marks
    """One for each axis."""
    constant: bool
    lineage: Lineage
    passage: Passage


def of_input(shape: Shape) -> Origin:
    return Origin(marks.of_input(shape))


def founded(origin: Origin, shape: Shape) -> Origin:
    return origin._replace(lineage=lineage.founded(origin.lineage, shape))


def returned(origin: Origin, shape: Shape) -> Origin:
    """`origin`, outside the call that made the value."""
    passage, ancestry = origin.passage, origin.lineage
    if passage is None:
        return origin
    before = [given.marks for given in passage.entered if given.shape == shape]
    kept = marks.returned(origin.marks, shape, passage.drawn, before)
    if passage.aligned != shape:
        ancestry = ancestry._replace(statistic=None)
    return Origin(kept, origin.constant, ancestry)


def as_operand(origin: Origin, shape: Shape, site: locations.Frame | None) -> Operand:
    passage = origin.passage
    if passage is None or passage.site != site:
        origin = returned(origin, shape)
        given = Given(shape, origin.marks)
        entered = frozenset([given] if 1 in shape and not origin.constant else ())
        passage = Passage(site, shape, given, entered)
    own = marks.for_each_axis(origin.marks, len(shape))
    return Operand(own, origin.constant or prod(shape) == 1, origin.lineage, passage)


def passed(origins: Sequence[Origin], sources: Sequence[Value], value: Value) -> Origin:
    """The origin of `value`, which control flow has made of one of `sources`."""
    shape = value.shape
    if all(o == origins[0] and s.shape == shape for o, s in zip(origins, sources, strict=True)):
        return origins[0]
    outside = [returned(o, s.shape) for o, s in zip(origins, sources, strict=True)]
    deciding = [origin for origin in outside if not origin.constant] or outside
    columns = zip(*(marks.for_each_axis(o.marks, len(shape)) for o in deciding), strict=True)
    return founded(Origin(marks.fitted(map(min, columns), shape)), shape)


def _aligned(op: Op, out: Shape, operands: Sequence[Operand], elementwise: bool) -> Shape:
    shapes = [x.passage.aligned for x in operands]
    if op.primitive is lax.broadcast_in_dim_p:
        sizes = dict(zip(op.eqn.params["broadcast_dimensions"], shapes[0], strict=True))
        return tuple(sizes.get(i, 1) for i in range(len(out)))
    return (common_shape(shapes) or out) if elementwise else out


def _is_key(value: Value) -> bool:
    return value.dtype is not None and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _passage(op: Op, out: Shape, operands: Sequence[Operand], elementwise: bool) -> Passage:
    passages = [x.passage for x in operands]
    aligned, given, squeezed = _aligned(op, out, operands, elementwise), None, False
    if elementwise or op.primitive in (lax.broadcast_in_dim_p, lax.squeeze_p):
        carriers = [p for p in passages if p.given and p.given.shape]
        if carriers and all(p.given == carriers[0].given for p in carriers):
            given = carriers[0].given
            squeezed = op.primitive is lax.squeeze_p or any(p.squeezed for p in carriers)
        elif carriers:
            given = Given(aligned, ())
    reduced = (
        op.primitive in axes.REDUCTIONS
        or op.primitive is lax.sort_p
        or any(p.reduced for p in passages)
    )
    drawn = any(map(_is_key, op.operands)) or any(p.drawn for p in passages)
    entered = frozenset().union(*(p.entered for p in passages))
    return Passage(op.call_site, aligned, given, entered, squeezed, reduced, drawn)


def _new_mark(op: Op, out: Shape, axis: int, passage: Passage) -> Mark:
    """The mark of a size-1 axis that `op` makes."""
    if op.primitive is lax.gather_p:
        return Mark.PLAIN
    if passage.reduced or passage.drawn:
        return Mark.OWN
    if op.primitive in _ADDS_AXES:
        return Mark.ASKED
    if not any(x.shape for x in op.operands):  # `zeros_like` does not read what it is like
        typed = locations.jax_function(op.eqn.source_info.traceback) in _TAKES_A_SHAPE
        return Mark.OWN if typed or out[axis] != 1 else Mark.PROMOTED
    if op.primitive is not lax.broadcast_in_dim_p:
        return Mark.OWN
    positions = op.eqn.params["broadcast_dimensions"]
    # Promotion adds axes in front, but behind those that `vmap` maps.
    in_front = axis < positions[-1] and not any(op.context.vmaps <= p < axis for p in positions)
    return Mark.PROMOTED if in_front else Mark.ASKED


def _marks(
    op: Op, out: Shape, operands: Sequence[Operand], passage: Passage, elementwise: bool
) -> Marks:
    aligned = passage.aligned
    if 1 not in aligned:
        return ()
    stays_in_front = elementwise or op.primitive is lax.broadcast_in_dim_p

    def carried(mark: Mark, is_column: bool) -> Mark:
        if (
            mark is Mark.ASKED
            and is_column
            and op.primitive in primitives("dot_general triangular_solve")
        ):
            return Mark.LIKELY
        if mark is Mark.LIKELY and op.primitive in _COMPUTES_WITH_WEIGHTS:
            return Mark.PLAIN
        return Mark.ASKED if mark is Mark.PROMOTED and not stays_in_front else mark

    def mark(axis: int, sources: list[tuple[int, int]]) -> Mark:
        deciding: list[Mark] = []
        others: list[Mark] = []
        for number, source in sources:
            x = operands[number]
            if x.passage.aligned[source] == 1:
                decides = elementwise and not x.constant and x.passage.aligned == aligned
                is_column = number == 1 and source == len(x.marks) - 1
                (deciding if decides else others).append(carried(x.marks[source], is_column))
        return (
            marks.agreed(deciding, others)
            if deciding or others
            else _new_mark(op, out, axis, passage)
        )

    return marks.fitted(map(mark, range(len(out)), axes.sources(op, out)), aligned)


def of_result(op: Op, out: Shape, operands: Sequence[Operand], elementwise: bool) -> Origin:
    """The origin of the result of `op` that has the shape `out`."""
    passage = _passage(op, out, operands, elementwise)
    constant = (elementwise or op.primitive in (lax.broadcast_in_dim_p, lax.reshape_p)) and all(
        x.constant for x in operands
    )
    sizes = [prod(x.passage.aligned) for x in operands] if elementwise else None
    ranked = bool(operands) and operands[0].passage.reduced
    ancestry = lineage.of_result(op, out, [x.lineage for x in operands], sizes, ranked)
    return Origin(_marks(op, out, operands, passage, elementwise), constant, ancestry, passage)
