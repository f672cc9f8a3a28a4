"""Auditing one operation that is about to run.

What is found is a `Summary`. That of a jitted function is cached, and so holds nothing that belongs
to one call: `_in_general` takes that out of the operands' origins, and `_in_particular` puts it
back into the results'.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from .._jaxpr import locations
from .._jaxpr.parameters import jaxprs_in
from .._jaxpr.primitives import primitives, run_p
from .._jaxpr.tap import Event
from . import trails
from .findings import alarms_in, broadcasts_in, operations_in
from .lineage import Lineage, Tokens, new_token
from .marks import Mark
from .memory import origin_of, recall, remember, shape_of
from .notes import Note
from .origins import LITERAL, Origin, of_input, returned
from .survey import survey
from .trails import Call, Trail

MAX_RELATED = 4
"""For a call with more operands, we keep their marks but drop their lineages. This is enough for
`jnp` functions, and keeps a training step's many arrays cheap to look up."""

_REUSED = primitives("jit scan while cond remat2 closed_call eval_jaxpr") | {run_p}
"""Their jaxprs fix their shapes, and JAX hands out the same ones again."""
_NO_TRAIL = Trail()


@dataclass(eq=False)
class Summary:
    broadcasts: list[Note]
    alarms: list[Note]
    results: dict[int, Origin]
    """By the result's number. Of a training step's many, only those with a size-1 axis."""
    operations: int


_SUMMARIES: weakref.WeakKeyDictionary[Any, dict[Hashable, Summary]] = weakref.WeakKeyDictionary()


def _recall_constant(x: Any) -> Origin | None:
    """The origin of an array that a jaxpr closes over, without its `handling`, which is stale."""
    origin = recall(x)
    return origin and origin._replace(trail=origin.trail._replace(handling=None))


def _read(
    event: Event, inputs: Sequence[Origin | None], rules: frozenset[str], located: bool
) -> Summary:
    """A summary that is not `located` leaves out the calling line, so that it can be cached."""
    program = event.program(located)
    if program is None:
        return Summary([], [], {}, 0)
    if not located and any(op.call_site for op in program.ops):  # it is no function of JAX's own
        inputs = [None if origin == LITERAL else origin for origin in inputs]
    numbered = [
        (origin or of_input(value.shape))._replace(trail=trails.numbered(i))
        for i, (origin, value) in enumerate(zip(inputs, program.top.inputs, strict=True))
    ]
    surveyed = survey(program, numbered, _recall_constant, locations.in_library(event.call_site))
    results, is_a_step = {}, min(len(inputs), len(program.top.outputs)) > MAX_RELATED
    for i, value in enumerate(program.top.outputs):
        origin = surveyed.origin_of(value)
        if not located and origin.passage and origin.passage.site is not None:
            origin = returned(origin, value.shape)
        if len(inputs) > MAX_RELATED:
            origin = origin._replace(lineage=Lineage())
        if 1 in value.shape or not is_a_step:
            results[i] = origin
    # The literals of `2 * x` and `jnp.zeros` arrive as scalars like any other.
    broadcasts = [n for n in broadcasts_in(surveyed) if set(n.operand_shapes) - {(), n.shape}]
    return Summary(broadcasts, alarms_in(surveyed, rules), results, operations_in(surveyed))


def read(event: Event, rules: frozenset[str]) -> tuple[Summary, Call, dict[int, Origin]]:
    """What the rules make of an operation, what only this call knows, and its results' origins."""
    is_reused, related = event.primitive in _REUSED, len(event.operands) <= MAX_RELATED
    origins = list(map(origin_of if related or not is_reused else recall, event.operands))
    call = Call(event.callers(), [origin.trail if origin else _NO_TRAIL for origin in origins])
    in_library = locations.in_library(event.call_site)
    for x, origin in zip(event.operands, origins if in_library else (), strict=False):
        if origin:
            remember(x, origin._replace(trail=trails.handled(origin.trail, call.handling)))
    if not is_reused:
        summary = _read(event, origins, rules, located=True)
        return summary, call, {i: _completed(x, call) for i, x in summary.results.items()}
    inputs, tokens = _in_general(event, origins, related)
    params = event.params
    first, *more = [params["jaxpr"]] if "jaxpr" in params else (j for _, j in jaxprs_in(params))
    key = (
        event.primitive,
        *map(weakref.ref, more),
        params.get("length"),
        inputs,
        event.name_stack,
        in_library,
        rules,
    )
    summaries = _SUMMARIES.setdefault(first, {})
    if key not in summaries:
        summaries[key] = _read(event, inputs, rules, located=False)
    summary = summaries[key]
    results = {i: _in_particular(x, event, tokens) for i, x in summary.results.items()}
    return summary, call, {i: _completed(x, call) for i, x in results.items()}


def _completed(origin: Origin, call: Call) -> Origin:
    pairs = origin.pairs and origin.pairs._replace(note=origin.pairs.note.completed(call))
    return origin._replace(pairs=pairs, trail=call.completed(origin.trail))


def _in_general(
    event: Event, origins: Sequence[Origin | None], related: bool
) -> tuple[tuple[Origin | None, ...], defaultdict[int, Tokens]]:
    """The operands' origins as a cache key, and the tokens that the key's numbers stand for.

    Each new array has new tokens, but a summary depends only on who shares them. So a token becomes
    a negative number whose bits say which operands hold it, and this call's site becomes `None`.
    """
    holders: defaultdict[int, int] = defaultdict(int)
    families = (f for origin in origins if related and origin for f in origin.lineage.token_sets())
    for bit, family in enumerate(families):
        for token in family:
            holders[token] -= 1 << bit

    def general(origin: Origin, x: Any) -> Origin | None:
        if origin.passage and origin.passage.site == event.call_site:
            origin = origin._replace(passage=origin.passage._replace(site=None))
        elif Mark.PROMOTED not in origin.marks:  # `grad` hoists a promotion out of its `scan`
            origin = returned(origin, shape_of(x))
        if related:
            lineage = origin.lineage.renamed(lambda token: [holders[token]])
            return origin._replace(lineage=lineage, trail=_NO_TRAIL)
        origin = origin._replace(lineage=Lineage(), pairs=None, trail=_NO_TRAIL)
        return origin if origin.marks or origin.passage else None

    tokens: defaultdict[int, Tokens] = defaultdict(new_token)
    for token, number in holders.items():
        tokens[number] = tokens.get(number, frozenset()) | {token}
    return tuple(o and general(o, x) for o, x in zip(origins, event.operands, strict=True)), tokens


def _in_particular(origin: Origin, event: Event, tokens: defaultdict[int, Tokens]) -> Origin:
    """Undoes `_in_general`, for a result of this call."""
    passage = origin.passage and origin.passage._replace(site=event.call_site)
    return origin._replace(lineage=origin.lineage.renamed(tokens.__getitem__), passage=passage)
