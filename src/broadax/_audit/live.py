"""Auditing one operation that is about to run, and reading each jitted function once."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from .._jaxpr.parameters import jaxprs_in
from .._jaxpr.primitives import primitives, run_p
from .._jaxpr.tap import Event
from . import provenance
from .lineage import Family, Lineage, new_token
from .marks import Mark
from .memory import origin_of, recall, shape_of
from .notes import Note, alarms_in, broadcasts_in
from .provenance import Origin
from .survey import survey

MAX_RELATED = 4
"""A call with more operands is told their marks, but not how they are related. That is enough for
`jnp` functions, and keeps a training step's many arrays cheap to look up."""

_REUSED = primitives("jit scan while cond remat2 closed_call eval_jaxpr") | {run_p}
"""Their jaxprs fix their shapes, and JAX hands out the same ones again."""


@dataclass(eq=False)
class Reading:
    broadcasts: list[Note]
    alarms: list[Note]
    results: dict[int, Origin]
    """By the result's number, where there is something to know."""


_READINGS: weakref.WeakKeyDictionary[Any, dict[Hashable, Reading]] = weakref.WeakKeyDictionary()


def _read(
    event: Event, inputs: Sequence[Origin | None], rules: frozenset[str], located: bool
) -> Reading:
    """A reading that is not `located` leaves out the calling line, so that it can be cached."""
    program = event.program(located)
    if program is None:
        return Reading([], [], {})
    surveyed = survey(program, inputs, recall)
    results = {}
    for i, (origin, value) in enumerate(zip(surveyed.outputs, program.top.outputs, strict=True)):
        if not located and origin.passage and origin.passage.site is not None:
            origin = provenance.returned(origin, value.shape)
        if len(inputs) > MAX_RELATED:
            origin = origin._replace(lineage=Lineage())
        if origin != Origin():
            results[i] = origin
    # The literals of `2 * x` and `jnp.zeros` arrive as scalars like any other.
    broadcasts = [n for n in broadcasts_in(surveyed) if set(n.operand_shapes) - {(), n.shape}]
    return Reading(broadcasts, alarms_in(surveyed, rules), results)


def read(event: Event, rules: frozenset[str]) -> tuple[Reading, dict[int, Origin]]:
    """What the rules make of an operation, and the origins of its results."""
    if event.primitive not in _REUSED:
        reading = _read(event, list(map(origin_of, event.operands)), rules, located=True)
        return reading, reading.results
    inputs, tokens = _in_general(event)
    params = event.params
    first, *more = [params["jaxpr"]] if "jaxpr" in params else (j for _, j in jaxprs_in(params))
    key = (
        event.primitive,
        *map(weakref.ref, more),
        params.get("length"),
        inputs,
        event.name_stack,
        rules,
    )
    readings = _READINGS.setdefault(first, {})
    if key not in readings:
        readings[key] = _read(event, inputs, rules, located=False)
    reading = readings[key]
    return reading, {i: _in_particular(x, event, tokens) for i, x in reading.results.items()}


def _in_general(event: Event) -> tuple[tuple[Origin | None, ...], defaultdict[int, Family]]:
    """The operands' origins as a cache key, and the tokens that the key's numbers stand for.

    Each new array has new tokens, but a reading depends only on who shares them. So a token becomes
    a negative number whose bits say which operands hold it, and this call's site becomes `None`.
    """
    related = len(event.operands) <= MAX_RELATED
    origins = list(map(origin_of if related else recall, event.operands))
    holders: defaultdict[int, int] = defaultdict(int)
    for i, origin in enumerate(origins if related else ()):
        assert origin
        for j, family in enumerate(origin.lineage.families()):
            for token in family:
                holders[token] -= 1 << (4 * i + j)

    def general(origin: Origin, x: Any) -> Origin:
        if origin.passage and origin.passage.site == event.call_site:
            origin = origin._replace(passage=origin.passage._replace(site=None))
        elif Mark.PROMOTED not in origin.marks:  # `grad` hoists a promotion out of its `scan`
            origin = provenance.returned(origin, shape_of(x))
        lineage = origin.lineage.renamed(lambda token: [holders[token]]) if related else Lineage()
        return origin._replace(lineage=lineage)

    tokens: defaultdict[int, Family] = defaultdict(new_token)
    for token, number in holders.items():
        tokens[number] = tokens.get(number, frozenset()) | {token}
    return tuple(o and general(o, x) for o, x in zip(origins, event.operands, strict=True)), tokens


def _in_particular(origin: Origin, event: Event, tokens: defaultdict[int, Family]) -> Origin:
    """Undoes `_in_general`, for a result of this call."""
    passage = origin.passage and origin.passage._replace(site=event.call_site)
    return origin._replace(lineage=origin.lineage.renamed(tokens.__getitem__), passage=passage)
