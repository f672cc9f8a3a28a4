"""From a survey to the entries of a report: applying the rules, and placing what they find.

A `Note` holds nothing of its program, and may not know its line yet. So the notes on a jitted
function can be kept, and placed anew wherever it is called.
"""

import re
from collections.abc import Collection, Iterable
from itertools import chain
from typing import NamedTuple

from .._drawing.words import source_line
from .._integers.arguments import Shape
from .._jaxpr import locations
from .._jaxpr.locations import Frame
from .report import Broadcast, Finding
from .rules import LOW_PRECISION_SUM, RULES
from .survey import Sighting, Survey

_IGNORE = re.compile(r"#\s*broadax:\s*ignore(?:\s*\[([^]]*)\]|(?![\w\[-]))")


class Note(NamedTuple):
    operation: str
    operand_shapes: tuple[Shape, ...]
    shape: Shape
    backward: bool
    frames: tuple[Frame, ...]
    """The calls that lead to it, innermost first, as far as the program knows them."""
    rule: str = ""
    problem: str = ""
    holds_in_libraries: bool = True


def _note(seen: Sighting, frames: Iterable[Frame], backward: bool) -> Note:
    return Note(seen.operation, seen.operand_shapes, seen.shape, backward, tuple(frames))


def broadcasts_in(survey: Survey) -> list[Note]:
    return [
        _note(seen, filter(None, [seen.op.user_frame]), seen.op.backward)
        for seen in survey.sightings
    ]


def alarms_in(survey: Survey, rules: Collection[str]) -> list[Note]:
    """The accidents in program order, and then the narrow sums."""
    accidents, sums = [], []
    for name in filter(rules.__contains__, RULES):
        rule, is_sum = RULES[name], name == LOW_PRECISION_SUM
        for seen, problem in rule.find(survey):
            note = _note(seen, seen.op.frames(), is_sum or seen.op.backward)._replace(
                rule=name, problem=problem, holds_in_libraries=rule.holds_in_libraries(seen)
            )
            if is_sum:
                sums.append(note)
            else:
                accidents.append((seen.op, note))
    # Derivatives repeat an operation's broadcast, so each operation is judged once, going forward.
    forward = {seen.op.user_frame for seen in survey.sightings if not seen.op.backward}
    first: dict[tuple[Frame | None, bool], Note] = {}
    for op, note in sorted(accidents, key=lambda accident: accident[0].number):
        if not (op.backward and op.user_frame in forward):
            first.setdefault((op.user_frame, note.holds_in_libraries), note)
    return [*first.values(), *sums]


def _is_ignored(rule: str, frame: Frame) -> bool:
    found = _IGNORE.search(source_line(*locations.file_and_line(frame)))
    return bool(found and (found[1] is None or rule in re.findall(r"[\w-]+", found[1])))


def as_broadcast(note: Note, callers: Iterable[Frame]) -> Broadcast:
    """`callers` are the frames that have led to the program, innermost first."""
    line, _ = locations.line_and_libraries(chain(note.frames, callers))
    return Broadcast(*note[:3], *locations.file_and_line(line), note.backward)


def as_finding(note: Note, callers: Iterable[Frame]) -> Finding | None:
    """`None` if a comment on the way says to ignore it, or if a library may do what it does."""
    line, libraries = locations.line_and_libraries(chain(note.frames, callers))
    ignored = any(_is_ignored(note.rule, frame) for frame in (line, *libraries))
    if ignored or (libraries and not note.holds_in_libraries):
        return None
    rule, library = RULES[note.rule], None
    message = f"{note.problem} {rule.advice}"
    if libraries:
        named = [f for f in libraries if "<locals>" not in f[0].co_qualname]  # not decorators
        library, entry = map(locations.function_name, (libraries[0], (named or libraries)[-1]))
        by_way_of = f", by way of `{entry}`" * (entry != library)
        message = f"{note.problem} This happens in `{library}`{by_way_of}. {rule.advice_to_callers}"
    place = locations.file_and_line(line)
    return Finding(*note[:3], *place, note.backward, note.rule, message, library)
