"""Marks: why a size-1 axis is there, and so whether stretching it can be an accident.

A jaxpr does not say whether an axis was added by `[:, None]`, by `keepdims=True` or by an
operator's own rank promotion: all three are a `broadcast_in_dim`. What differs is what else the
same call into JAX does. So two of the marks hold only inside the call that made the axis.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import dropwhile

from .._integers.arguments import Shape


class Mark(IntEnum):
    PLAIN = 0
    """Nobody added it in order to broadcast: a layer's one output, a slice, a `keepdims`."""
    LIKELY = 1
    """Somebody typed it, perhaps to broadcast: in a random draw, a mask, or `A @ v[:, None]`."""
    ASKED = 2
    """It was added on purpose, as by `a[:, None]`."""
    PROMOTED = 3
    """This call has put it in front, or copied it from another array's shape. If the call then
    returns, that was its job: `a[None]`, `ones_like(a)`."""
    OWN = 4
    """This call has made it, and knows what it does. To the caller it is plain."""


Marks = tuple[Mark, ...]
"""For the last axes of a shape. The others, and all that are not of size 1, are plain."""


def fitted(marks: Iterable[Mark], shape: Shape) -> Marks:
    """`marks` in the one way to write them for `shape`."""
    pairs = zip(for_each_axis(tuple(marks), len(shape)), shape, strict=True)
    return tuple(dropwhile(Mark.PLAIN.__eq__, (m if n == 1 else Mark.PLAIN for m, n in pairs)))


def for_each_axis(marks: Marks, rank: int) -> Marks:
    return ((Mark.PLAIN,) * rank + marks)[len(marks) :]


def of_input(shape: Shape) -> Marks:
    """An argument shaped like `(batch, 1, 1, keys)` may be a mask that someone has aligned."""
    is_mask = len(shape) == 4 and shape[1:3] == (1, 1) and shape[3] != 1
    return fitted([Mark.LIKELY] * 4, shape) if is_mask else ()


def returned(marks: Marks, shape: Shape, drawn: bool, before: Sequence[Marks]) -> Marks:
    """The marks of what a call returns. `before` has those of its arguments of the same shape.

    A call that keeps a shape keeps its marks, even if it flattens the array on the way.
    """
    if before:
        columns = zip(*(for_each_axis(each, len(shape)) for each in (marks, *before)), strict=True)
        return fitted(map(min, columns), shape)
    outside = {Mark.PROMOTED: Mark.ASKED, Mark.OWN: Mark.LIKELY if drawn else Mark.PLAIN}
    return fitted((outside.get(mark, mark) for mark in marks), shape)


def agreed(deciding: Sequence[Mark], others: Sequence[Mark]) -> Mark:
    """The mark of an axis that several operands share. One plain column among them makes it plain.

    `others` are those of constants and of operands that are stretched, which do not take a mark
    away. Nor does what the call itself has made.
    """
    if lasting := [mark for mark in deciding if mark <= Mark.ASKED]:
        return min(lasting)
    if lasting := [mark for mark in others if mark <= Mark.ASKED]:
        return max(lasting)
    return max(deciding or others)
