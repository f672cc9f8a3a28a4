"""The marks of an operation's result: those that it carries over, and those of its new axes."""

from collections.abc import Sequence
from math import prod

from jax import lax
from jax.flatten_util import ravel_pytree

from .._arrays.primitives import broadcast_p
from .._integers.arguments import Shape
from .._internals import is_vmaps_broadcast
from .._jaxpr import locations
from .._jaxpr.graph import Op
from .._jaxpr.primitives import primitives
from . import axes, marks
from .marks import Mark, Marks
from .origins import Operand, Passage, lines_up

_ADDS_AXES = primitives("reshape stack iota") | {broadcast_p}
_TAKES_A_SHAPE = frozenset({"zeros", "ones", "full", "empty"})
_COMPUTES_WITH_WEIGHTS = primitives("dot_general conv_general_dilated gather")
_NEEDS_COLUMNS = primitives("dot_general triangular_solve")
_UNRAVELS = ravel_pytree.__code__.co_filename
"""A reshape in this file gives a flattened parameter its old shape back."""


def _new_mark(op: Op, out: Shape, axis: int, passage: Passage, is_literal: bool) -> Mark:
    """The mark of a size-1 axis that `op` makes."""
    if op.primitive is lax.gather_p:
        return Mark.PLAIN
    inside = locations.inside_jax(op.eqn.source_info.traceback)
    restores = any(code.co_filename == _UNRAVELS for code in inside)
    if passage.reduced or passage.drawn or restores:
        return Mark.OWN
    asked, reshapes = marks.asked(passage.in_library), op.primitive is lax.reshape_p
    function = inside[-1].co_name if inside else ""
    leads = prod(out[op.context.vmaps : axis]) == 1 and axis < len(out) - 1
    # A library that writes `v[None]` knows its ranks. These two serve for any rank.
    if passage.in_library and leads and (reshapes or function == "expand_dims"):
        return Mark.LIBRARYS_PROMOTED
    if op.primitive in _ADDS_AXES:
        return min(asked, Mark.RESHAPED) if reshapes and axis == len(out) - 1 else asked
    if not any(x.shape for x in op.operands):  # `zeros_like` does not read what it is like
        is_copied = is_literal and out[axis] == 1 and function not in _TAKES_A_SHAPE
        return Mark.PROMOTED if is_copied else Mark.OWN
    if op.primitive is not lax.broadcast_in_dim_p:
        return Mark.OWN
    positions = op.eqn.params["broadcast_dimensions"]
    # Promotion adds axes in front, but behind those that `vmap` maps.
    mapped = op.context.vmaps * is_vmaps_broadcast(op.eqn)
    in_front = axis < positions[-1] and not any(mapped <= p < axis for p in positions)
    return Mark.PROMOTED if in_front else asked


def _weighs(x: Operand, column: Mark, mapped: int) -> bool:
    """Whether `x` looks like the `w` of `t[:, None] * w`, in a model with one input feature."""
    if prod(x.passage.aligned[mapped:]) != 1:
        return False
    if x.marks and x.passage.given and x.passage.given.shape[-1:] == (1,):
        return x.marks[-1] <= Mark.LIKELY
    return column is Mark.RESHAPED and bool(x.lineage.made_of)


def _carried(
    op: Op, operands: Sequence[Operand], number: int, axis: int, elementwise: bool
) -> Mark:
    """What `op` leaves of the mark on an operand's axis.

    A column that was made for a matmul or for a model's weights has served its purpose there.
    """
    x = operands[number]
    mark, is_last = x.marks[axis], axis == len(x.marks) - 1
    if is_last and mark in marks.ADDED:
        if number == 1 and op.primitive in _NEEDS_COLUMNS:
            return Mark.LIKELY
        others = (other for other in operands if elementwise and other is not x)
        if any(_weighs(other, mark, op.context.vmaps) for other in others):
            return Mark.LIKELY
    if mark is Mark.LIKELY and op.primitive in _COMPUTES_WITH_WEIGHTS:
        return Mark.PLAIN
    if mark is Mark.PROMOTED and not (elementwise or lines_up(op, operands)):
        return marks.asked(x.passage.in_library)
    return mark


def of_result(
    op: Op, out: Shape, operands: Sequence[Operand], passage: Passage, elementwise: bool
) -> Marks:
    aligned = passage.aligned
    if 1 not in aligned:
        return ()
    is_literal = not any(x.lineage.made_of for x in operands)
    mapped = op.context.vmaps if passage.mapped is None else passage.mapped

    def tier_of(x: Operand, axis: int) -> int:
        """Which operand's mark wins where several share the axis: the lowest tier's.

        0. An operand of the result's shape, in an elementwise operation.
        1. One that came with this axis behind a longer one, as a column of labels in `one_hot`.
        2. The same, if it is a constant.
        3. Any other.
        """
        own, given = x.passage.aligned, x.passage.given
        is_whole = own == aligned or (given and own[mapped:] == aligned[mapped:])
        if elementwise and is_whole and not x.constant:
            return 0
        had_the_axis = 1 in given.shape if given else not (elementwise or x.constant)
        return 1 + x.constant if had_the_axis and prod(own[:axis]) != 1 else 3

    def mark(axis: int, sources: list[tuple[int, int]]) -> Mark:
        tiers: list[list[Mark]] = [[], [], [], []]
        for number, source in sources:
            if (x := operands[number]).passage.aligned[source] == 1:
                carried = _carried(op, operands, number, source, elementwise)
                tiers[tier_of(x, source)].append(carried)
        return marks.agreed(tiers) if any(tiers) else _new_mark(op, out, axis, passage, is_literal)

    return marks.fitted(map(mark, range(len(out)), axes.sources(op, out)), aligned)
