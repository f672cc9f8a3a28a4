"""`Rule`: one kind of finding."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..survey import Sighting, Survey

Alarm = tuple[Sighting, str]
"""A place, and what is wrong there."""


class Rule(NamedTuple):
    find: Callable[[Survey], Iterable[Alarm]]
    advice: str
    """For whoever wrote the operation."""
    advice_to_callers: str
    """For whoever calls a library that holds it."""
    holds_in_libraries: Callable[[Sighting], bool] = lambda seen: True


def at_each_broadcast(
    problem: Callable[[Sighting], str | None],
) -> Callable[[Survey], Iterable[Alarm]]:
    return lambda survey: ((seen, text) for seen in survey.sightings if (text := problem(seen)))
