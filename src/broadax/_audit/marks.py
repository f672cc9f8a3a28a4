"""Marks: why a size-1 axis is there, and so whether stretching it can be an accident.

A jaxpr does not say whether an axis was added by `[:, None]`, by `keepdims=True` or by an
operator's own rank promotion: all three are a `broadcast_in_dim`. What differs is what else the
same call into JAX does. So `PROMOTED` and `OWN` hold only inside the call that made the axis. The
three `LIBRARYS_` marks hold only inside libraries, which line up their caller's arrays as JAX does.

The order matters: up to `ASKED`, a higher mark is surer that the axis is meant.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import dropwhile

from .._integers.arguments import Shape


class Mark(IntEnum):
    PLAIN = 0
    """Nobody added it in order to broadcast: a layer's one output, a slice, a `keepdims`."""
    LIBRARYS_PLAIN = 1
    """The same, but a library has made it, and still works on it. To the user it is plain."""
    LIKELY = 2
    """Somebody typed it, perhaps to broadcast: in a random draw, a mask, or `A @ v[:, None]`."""
    LIBRARYS_PROMOTED = 3
    """A library has put it in front to match ranks, not knowing if it was passed a stray column."""
    LIBRARYS_ASKED = 4
    """A library has added it in any other way."""
    RESHAPED = 5
    """It is from `reshape(-1, 1)`: added to broadcast, or else to make one feature for a model."""
    ASKED = 6
    """It was added on purpose, as by `a[:, None]`."""
    PROMOTED = 7
    """This call into JAX has put it in front, as `a - v` does to `v`, or copied it from a shape.
    If the call returns it, as `a[None]` and `ones_like(a)` do, it becomes `ASKED`."""
    OWN = 8
    """This call into JAX has made it for its own use, as `softmax` does. Returned, it is plain."""


Marks = tuple[Mark, ...]
"""For the last axes of a shape. The others, and all that are not of size 1, are plain."""

ADDED = frozenset({Mark.LIBRARYS_PROMOTED, Mark.LIBRARYS_ASKED, Mark.RESHAPED, Mark.ASKED})
"""Somebody has added the axis on purpose."""

FOR_THE_USER = {
    Mark.LIBRARYS_PLAIN: Mark.PLAIN,
    Mark.LIBRARYS_PROMOTED: Mark.ASKED,
    Mark.LIBRARYS_ASKED: Mark.ASKED,
}
"""What a library's marks are in the user's own operations."""


def fitted(marks: Iterable[Mark], shape: Shape) -> Marks:
    """`marks` in canonical form: plain where `shape` is not 1, and without leading plain ones."""
    pairs = zip(for_each_axis(tuple(marks), len(shape)), shape, strict=True)
    return tuple(dropwhile(Mark.PLAIN.__eq__, (m if n == 1 else Mark.PLAIN for m, n in pairs)))


def for_each_axis(marks: Marks, rank: int) -> Marks:
    return ((Mark.PLAIN,) * rank + marks)[len(marks) :]


def of_input(shape: Shape) -> Marks:
    """An argument shaped like `(batch, 1, 1, keys)` may be a mask that someone has aligned."""
    is_mask = len(shape) == 4 and shape[1:3] == (1, 1) and shape[3] != 1
    return fitted([Mark.LIKELY] * 4, shape) if is_mask else ()


def asked(in_library: bool) -> Mark:
    return Mark.LIBRARYS_ASKED if in_library else Mark.ASKED


def for_the_user(marks: Marks, shape: Shape) -> Marks:
    return fitted((FOR_THE_USER.get(mark, mark) for mark in marks), shape)


def returned(
    marks: Marks, shape: Shape, drawn: bool, in_library: bool, before: Sequence[Marks]
) -> Marks:
    """The marks of what a call returns. `before` has those of its arguments of the same shape.

    A call that keeps a shape keeps its marks, even if it flattens the array on the way.
    """
    if before:
        columns = zip(*(for_each_axis(each, len(shape)) for each in (marks, *before)), strict=True)
        return fitted(map(min, columns), shape)
    plain = Mark.LIBRARYS_PLAIN if in_library else Mark.PLAIN
    outside = {Mark.PROMOTED: asked(in_library), Mark.OWN: Mark.LIKELY if drawn else plain}
    return fitted((outside.get(mark, mark) for mark in marks), shape)


def agreed(tiers: Iterable[Sequence[Mark]]) -> Mark:
    """The mark of an axis that several operands share. The first of the `tiers` with one decides.

    In the very first, the lowest wins: `x[:, None] + column` is as plain as `column`. In the
    others, the highest does. `PROMOTED` and `OWN` count only if there is nothing else.
    """
    deciding, *others = tiers
    for tier, choose in ((deciding, min), *((tier, max) for tier in others)):
        if lasting := [mark for mark in tier if mark <= Mark.ASKED]:
            return choose(lasting)
    return max(deciding or [mark for tier in others for mark in tier])
