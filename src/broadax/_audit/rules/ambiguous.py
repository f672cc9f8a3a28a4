"""`"ambiguous"`: an operand gained leading axes, and would fit in another place too."""

from collections.abc import Iterator
from itertools import permutations

from ..._integers.errors import placements
from ..marks import ADDED, Mark
from ..notes import Advice
from ..sightings import Alarm, Sighting
from ..survey import Survey
from .misaligned import meetings

_ADVICE = Advice(
    "Say which you mean by adding the axes yourself: `v[None, :]`, or `v[:, None]`.",
    "Pass it arrays of one rank: `v[None, :]`, or `v[:, None]`. If it is right as it is, end your "
    "line with `# broadax: ignore[ambiguous]`.",
)


def _problem(seen: Sighting) -> str | None:
    mapped, placed = seen.op.context.vmaps, [meeting.small for meeting in meetings(seen)]
    for small, large in permutations((x for x in seen.operands if x.passage.given), 2):
        marks, target = small.marks[mapped:], large.passage.aligned[mapped:]
        if Mark.PROMOTED not in marks or small in placed:  # a statistic's place is known
            continue
        last_added = len(marks) - marks[::-1].index(Mark.PROMOTED)
        shape = small.passage.aligned[mapped + last_added :]
        # A size-1 axis that was asked for says where the others go.
        if not ADDED.intersection(marks) and len(placements(shape, target)) > 1:
            return f"{shape} is put on the last axes of {target}, but would fit on others too."
    return None


def find(survey: Survey) -> Iterator[Alarm]:
    return (seen.alarm(text, _ADVICE) for seen in survey.sightings if (text := _problem(seen)))
