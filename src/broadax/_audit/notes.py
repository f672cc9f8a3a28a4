"""`Note`: a broadcast or a finding that has not been given its line yet.

It holds nothing of its program. So the notes on a jitted function can be kept, and placed anew
wherever it is called.
"""

from typing import NamedTuple

from .._integers.arguments import Shape
from .._jaxpr.locations import Frame
from .trails import Call, Line


class Advice(NamedTuple):
    to_authors: str = ""
    """For whoever wrote the operation."""
    to_callers: str = ""
    """For whoever calls a library that holds it."""


class Note(NamedTuple):
    operation: str
    operand_shapes: tuple[Shape, ...]
    shape: Shape
    backward: bool
    frames: tuple[Frame, ...]
    """The calls that lead to it, innermost first, as far as the program knows them."""
    origins: tuple[Line, ...] = ()
    callback: Frame | None = None
    """The user's line inside a function that a library called back, such as a NumPyro model."""
    rule: str = ""
    problem: str = ""
    advice: Advice = Advice()
    is_complete: bool = False

    def completed(self, call: Call) -> "Note":
        """With the frames and lines that only one `call` of a cached program can supply."""
        if self.is_complete:
            return self
        return self._replace(
            frames=(*self.frames, *call.frames),
            origins=tuple(map(call.look_up, self.origins)),
            callback=self.callback or (call.callback.line if call.callback else None),
            is_complete=True,
        )
