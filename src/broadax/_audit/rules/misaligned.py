"""`"misaligned"`: a reduction of an array meets that array with its axes on the wrong ones."""

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from ..lineage import Statistic
from ..marks import Mark
from ..notes import Advice
from ..origins import Operand
from ..sightings import Alarm, Sighting
from ..survey import Survey

_ADVICE = Advice(
    "Reduce with `keepdims=True`. If it is meant, add the axis yourself: `a / a.sum(1)[None]`.",
    "Reduce what you pass it with `keepdims=True`. If it is meant, end your line with "
    "`# broadax: ignore[misaligned]`.",
)


class _Meeting(NamedTuple):
    seen: Sighting
    small: Operand
    large: Operand
    statistic: Statistic
    axes: tuple[int, ...]
    """Those that the statistic lands on, counted from the end."""


def meetings(seen: Sighting) -> Iterator[_Meeting]:
    """Each operand that is a statistic of another."""
    for small, large in permutations(seen.operands, 2):
        statistic, shape = small.lineage.statistic, small.passage.aligned
        if statistic and statistic.of & (large.lineage.family | large.lineage.parents):
            axes = tuple(i - len(shape) for i, size in enumerate(shape) if size != 1)
            if len(axes) == len(statistic.axes):
                yield _Meeting(seen, small, large, statistic, axes)


def find(survey: Survey) -> Iterator[Alarm]:
    """Normalising a graph is meant: `a / d / d[:, None]` for `d = a.sum(1)`, or by `sqrt(d)`."""
    found = [meeting for seen in survey.sightings for meeting in meetings(seen)]
    twice = {m.statistic.name for m in found if m.statistic.name & m.large.lineage.family}
    for seen, small, large, statistic, axes in found:
        by_accident = Mark.PROMOTED in small.marks and axes != statistic.axes
        half = statistic.rooted and not statistic.of_squares
        if by_accident and small.passage.given and not (half or statistic.name in twice):
            rank = len(large.passage.aligned)
            right, wrong = (
                ", ".join(str(rank + i) for i in each) for each in (statistic.axes, axes)
            )
            problem = (
                f"{small.passage.given.shape} is a reduction of the {large.passage.aligned} that "
                f"it meets. It belongs on axis {right}, but broadcasting puts it on axis {wrong}."
            )
            yield seen.alarm(problem, _ADVICE)
