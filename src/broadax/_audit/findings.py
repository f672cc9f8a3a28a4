"""From a survey to the entries of a report: applying the rules, and placing what they find."""

from collections.abc import Collection, Hashable, Iterable
from itertools import chain

from .._jaxpr import locations
from .._jaxpr.locations import Frame
from .comments import hints, is_ignored
from .notes import Note
from .report import Broadcast, Finding
from .rules import LOW_PRECISION_SUM, RULES
from .survey import Survey


def operations_in(survey: Survey) -> int:
    return sum(not op.bodies for op in survey.program.ops)


def broadcasts_in(survey: Survey) -> list[Note]:
    return [
        Note(name, shapes, shape, op.backward, (op.user_frame,) if op.user_frame else ())
        for op, name, shapes, shape, *_ in survey.sightings
    ]


def alarms_in(survey: Survey, rules: Collection[str]) -> list[Note]:
    """The accidents in program order, and then the narrow sums."""
    alarms = [
        (op.number, note._replace(rule=name))
        for name in filter(rules.__contains__, RULES)
        for op, note in RULES[name](survey)
    ]
    # Derivatives repeat an operation's broadcast, so each operation is judged once, going forward.
    forward = {seen.op.user_frame for seen in survey.sightings if not seen.op.backward}
    first: dict[Hashable, Note] = {}
    for _, note in sorted(alarms, key=lambda alarm: alarm[0]):
        line = locations.first_of_the_users(note.frames)
        if note.rule != LOW_PRECISION_SUM and not (note.backward and line in forward):
            first.setdefault(note.callback or line, note)
    return [*first.values(), *(note for _, note in alarms if note.rule == LOW_PRECISION_SUM)]


def as_broadcast(note: Note, callers: Iterable[Frame]) -> Broadcast:
    """`callers` are the frames that have led to the program, innermost first."""
    line, _ = locations.line_and_libraries(chain(note.frames, callers))
    return Broadcast(*note[:3], *locations.file_and_line(line), note.backward)


def as_finding(note: Note) -> Finding | None:
    """The finding for a completed note; `None` if one of its lines has `# broadax: ignore`."""
    line, libraries = locations.line_and_libraries(note.frames)
    callback = note.callback if libraries and note.rule != LOW_PRECISION_SUM else None
    places = [locations.file_and_line(frame) for frame in (callback or line, line, *libraries)]
    if any(is_ignored(note.rule, *place) for place in places):
        return None
    message, library = f"{note.problem} {note.advice.to_authors}", None
    if libraries:
        named = [f for f in libraries if "<locals>" not in f[0].co_qualname]  # not decorators
        library, entry = map(locations.function_name, (libraries[0], (named or libraries)[-1]))
        by_way_of = f", by way of `{entry}`" * (entry != library)
        message = f"{note.problem} This happens in `{library}`{by_way_of}. {note.advice.to_callers}"
    message = " ".join(dict.fromkeys([message, *(x for place in places for x in hints(*place))]))
    origins = tuple(
        locations.file_and_line(origin) if isinstance(origin, tuple) else None
        for origin in note.origins
    )
    return Finding(*note[:3], *places[0], note.backward, note.rule, message, library, origins)
