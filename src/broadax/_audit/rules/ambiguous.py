"""`"ambiguous"`: an operand gained leading axes, and would fit in another place too."""

from itertools import permutations

from ..._integers.errors import placements
from ..marks import Mark
from ..survey import Sighting
from .misaligned import meetings
from .rule import Rule, at_each_broadcast


def _problem(seen: Sighting) -> str | None:
    mapped, placed = seen.op.context.vmaps, [meeting.small for meeting in meetings(seen)]
    for small, large in permutations((x for x in seen.operands if x.passage.given), 2):
        marks, target = small.marks[mapped:], large.passage.aligned[mapped:]
        if Mark.PROMOTED not in marks or small in placed:  # a statistic's place is known
            continue
        last_added = len(marks) - marks[::-1].index(Mark.PROMOTED)
        shape = small.passage.aligned[mapped + last_added :]
        # A size-1 axis that was asked for says where the others go.
        if Mark.ASKED not in marks and len(placements(shape, target)) > 1:
            return f"{shape} is put on the last axes of {target}, but would fit on others too."
    return None


RULE = Rule(
    at_each_broadcast(_problem),
    "Say which you mean by adding the axes yourself: `v[None, :]`, or `v[:, None]`.",
    "Pass it arrays of one rank: `v[None, :]`, or `v[:, None]`. If it is right as it is, end your "
    "line with `# broadax: ignore[ambiguous]`.",
)
