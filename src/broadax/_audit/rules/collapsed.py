"""`"collapsed"`: an outer product of two equal lengths loses both axes to a sum or a mean."""

from collections.abc import Iterator

from ..notes import Advice
from ..sightings import Alarm
from ..survey import Survey

_IF_MEANT = "If all pairs are meant, end your line with `# broadax: ignore[collapsed]`."
_ADVICE = Advice(
    f"To pair them element by element, give them one shape: drop the size-1 axis. {_IF_MEANT}",
    f"To pair them element by element, pass it arrays of one shape. {_IF_MEANT}",
)


def find(survey: Survey) -> Iterator[Alarm]:
    return ((op, note._replace(advice=_ADVICE)) for op, note in survey.collapses)
