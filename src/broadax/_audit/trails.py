"""Trails: the user's source lines that a finding needs to know of a value.

One is the line that gave it its shape, for `Finding.origins`. Another is the line that last passed
it to a library, which is where to report an accident that the library has with it later.

A jitted function is read once, for all its calls. So a summary refers to the lines that only a
call can know by number, and a `Call` looks them up.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._jaxpr import locations
from .._jaxpr.locations import Frame

Line = Frame | int | None
"""A frame of the user's; a number for `Call.look_up`; or `None`, for an input."""

CALLING_LINE = -1
"""The number of the user's line that has led to the program."""


class Handling(NamedTuple):
    """An operation that has made a value, or read it inside a library."""

    line: Frame
    """The user's innermost."""
    frames: tuple[Frame, ...]


class Trail(NamedTuple):
    shaped: Line = None
    """The line that gave it its shape."""
    given: Line = None
    """The same for `Passage.given`: in `a - v`, the line that shaped `v`, not this one."""
    handling: Handling | None = None
    """The last one. But one inside a NumPyro model, say, outlasts those of the `svi.run` around."""


def numbered(operand: int) -> Trail:
    """What stands for the trail of a call's operand, in a summary."""
    return Trail(2 * operand, 2 * operand + 1)


def called_back(trails: Iterable[Trail], line: Frame | None) -> Handling | None:
    """The deepest handling in a function of the user's that was called by way of `line`.

    NumPyro runs a model, and only then computes with the arrays that the model has handed it. By
    then the user's innermost line is `svi.run(...)`, but the model's line is the one to look at.
    """
    inside = (
        handling
        for *_, handling in trails
        if handling and handling.line != line and (line is None or line in handling.frames)
    )
    return max(inside, key=lambda handling: len(handling.frames), default=None)


def handled(trail: Trail, handling: Handling | None) -> Trail:
    """`trail`, once a library has read its value."""
    if handling is None or called_back([trail], handling.line):
        return trail
    return trail._replace(handling=handling)


class Call:
    """One call of a program that has been read.

    Args:
        frames: Those that have led to it, innermost first.
        trails: Those of its operands.
    """

    def __init__(self, frames: Sequence[Frame], trails: Sequence[Trail] = ()) -> None:
        self.frames, self.trails = tuple(frames), trails
        self.line = locations.line_and_libraries(frames)[0]
        self.handling = Handling(self.line, self.frames)
        self.callback = called_back(trails, self.line)

    def look_up(self, line: Line) -> Frame | None:
        if not isinstance(line, int):
            return line
        if line == CALLING_LINE:
            return self.line
        trail = self.trails[line // 2]
        return self.look_up(trail.given if line % 2 else trail.shaped)

    def completed(self, trail: Trail) -> Trail:
        """The trail of a result, given that in the summary."""
        handling, inner = self.callback or self.handling, trail.handling
        if inner and inner.line != self.line:
            handling = inner._replace(frames=inner.frames + self.frames)
        return Trail(self.look_up(trail.shaped), self.look_up(trail.given), handling)
