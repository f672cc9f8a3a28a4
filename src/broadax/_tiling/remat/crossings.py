"""Securing the ties whose element crosses control flow, a collective or an unknown operation.

A later run computes the array again, but cannot pick the element again: it has gone where no tile
can follow. So the array is pinned if the element is its extreme, and otherwise stored. See
NOTE [Ties].
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ..._compat import open_jaxpr
from ..._jaxpr.equations import equation, with_equations
from ..._jaxpr.graph import Link, Node, Op, Program, Scope, Value, flood, top_of
from ..._jaxpr.inlining import is_plain_call, traced_as
from ..._jaxpr.parameters import Eqn, replaced
from ..._jaxpr.primitives import CUSTOM_CALLS, primitives
from ..analysis.rules import BROADCASTS
from ..analysis.ties import Tie, arrays_of, originals_of, picked_from, tie_of
from ..markers import pin_p, stored_p
from ..options import Setting
from .recipes import may_repeat

_SCALES = primitives("mul div")
_WEIGH = primitives("mul add_any")
_KEEP_ORDER = primitives("add convert_element_type copy stop_gradient")


class _Pin(NamedTuple):
    axes: tuple[int, ...]
    largest: bool


def crossing_ties(flat: Any, setting: Setting) -> Any:
    """Pins or stores the large arrays of such ties, in `flat` and in all its bodies."""
    if setting.is_body or all(map(may_repeat, top_of(flat).ops)):
        return flat
    program = Program(flat, warns=False)
    large, marks = _large_in(program, setting.least), dict[Value, _Pin | None]()
    results = {x for op in program.ops for x in op.results}
    for pick in (op for op in program.ops if not op.bodies):
        for value in picked_from(pick, large):
            originals = originals_of(value, large)
            tie = _tie(pick, value, originals, large)
            if any(map(_is_crossing, tie.path)) or _counts_across(tie, large):
                pins = {} if _counts_across(tie, large) else dict(_pins(tie, large, results))
                if not pins or any(marks.setdefault(x, pin) != pin for x, pin in pins.items()):
                    marks |= dict.fromkeys(_first_results(originals, large))
    return _marked(program.top, marks) if marks else flat


def _large_in(program: Program, least: int) -> set[Value]:
    """Those that could be virtual: all but the ones that only repeat a small array."""
    inputs = (x for scope in program.scopes for x in scope.inputs)
    values = {*inputs, *(x for op in program.ops for x in op.results)}

    def is_large(x: Value) -> bool:
        sources = x.sources()
        repeated = (y.op for y in sources if y.made_by in BROADCASTS)
        return x.footprint > least and all(any(map(is_large, op.operands)) for op in repeated)

    return {x for x in values if x.footprint > least and is_large(x)}


def _first_results(originals: set[Value], large: set[Value]) -> set[Value]:
    """Those to store. A derivative would drop a mark inside a custom call, so its results too."""
    calls = (x.maker.op for x in originals if isinstance(x.maker, Link))
    results = {x for op in calls if op and op.primitive in CUSTOM_CALLS for x in op.results}
    first = {x for x in originals if originals_of(x, large) == {x}}
    return {x for x in first | (results & originals) if x.dtype != bool}


def _alike(values: Iterable[Value], large: Collection[Value]) -> set[Value]:
    """`values`, and what follows from them by masks, factors, and functions of them alone."""

    def onward(x: Value) -> Iterator[Value]:
        for node in x.readers:
            others = arrays_of(node) - {x}
            scales = node.primitive in _SCALES and not any(y in large for y in others)
            if not others or scales or node.primitive in (None, lax.select_n_p):
                yield from (y for y in node.results if y in large)

    return flood(values, onward)


def _tie(pick: Op, value: Value, originals: set[Value], large: set[Value]) -> Tie:
    """The tie of `pick`. If a loop changes the array, an earlier step's element makes no tie."""
    behind = flood([value], lambda x: x.maker.operands if x.maker else ())
    links = (x.maker for x in behind if isinstance(x.maker, Link))
    changing = {link.op for link in links if link.carries or link.stacks}
    changing &= {loop for x in originals if isinstance(x.maker, Op) for loop in x.maker.loops}
    if any(isinstance(x.maker, Op) and not changing & x.maker.loops for x in originals):
        changing = set()

    def passes(node: Node) -> bool:
        if isinstance(node, Link):
            return not (node.carries and node.op in changing)
        # What an element only weighs, as in a gradient, must not cause an array to be stored.
        mixes = len(arrays_of(node)) > 1 and any(x in large for x in node.results)
        return node.primitive is not stored_p and not (mixes and node.primitive in _WEIGH)

    return tie_of(pick, value, _alike(originals, large), passes)


def _is_crossing(value: Value) -> bool:
    """Whether no run can compute it from what it is made of."""
    node = value.maker
    if isinstance(node, Link):
        return not (node.op and (is_plain_call(node.op.eqn) or node.op.primitive in CUSTOM_CALLS))
    return node is not None and not may_repeat(node)


def _counts_across(tie: Tie, large: Collection[Value]) -> bool:
    """Whether the matches of a comparison are counted, and meet that count after a collective."""

    def onward(x: Value) -> Iterator[Value]:
        ops = (op for op in x.readers if isinstance(op, Op))
        return (y for op in ops for y in op.results if y not in large or x in matches)

    met = (x for op in tie.meetings for x in op.results)
    matches = _alike(met, large) if tie.compares else set()
    crossed = flood(filter(_is_crossing, flood(matches, onward) - matches), onward)
    return any(not matches.isdisjoint(op.operands) for x in crossed for op in x.readers)


def _pins(
    tie: Tie, large: Collection[Value], results: Collection[Value]
) -> Iterator[tuple[Value, _Pin]]:
    """For an extreme: the nearest array in the same or the reverse order that all meetings read."""
    if tie.pick.primitive not in (lax.reduce_max_p, lax.reduce_min_p):
        return
    value, largest = tie.value, tie.pick.primitive is lax.reduce_max_p
    while value.maker and jnp.issubdtype(value.dtype, jnp.floating):
        alike = _alike([value], large)
        if value in results and all(alike & {*op.operands} for op in tie.meetings):
            yield value, _Pin(tuple(tie.pick.eqn.params["axes"]), largest)
            return
        (source, *others), sign = arrays_of(value.maker) or [value], _sign_of(value.maker)
        if others or not sign or source.shape != value.shape or source is value:
            return
        value, largest = source, largest == (sign > 0)


def _sign_of(node: Node) -> int:
    """1 if it keeps the order of its one array, -1 if it reverses that, and otherwise 0."""
    if isinstance(node, Link) or node.primitive in _KEEP_ORDER:
        return 1
    if node.primitive in _SCALES:
        first, last = node.operands
        factor = first if first.is_literal and node.primitive is lax.mul_p else last
        return int(np.sign(factor.var.val)) if factor.is_literal else 0
    return -1 if node.primitive is lax.neg_p else 0


def _marked(scope: Scope, marks: Mapping[Value, _Pin | None]) -> Any:
    """Its jaxpr, with each of these values pinned, or stored if it has no pin."""
    eqns = []
    for op in scope.ops:
        params = op.eqn.params
        for inner in op.bodies:
            if (body := _marked(inner, marks)) is not inner.body.jaxpr:
                params = replaced(params, inner.body.path, body)
        raw = {x: core.Var(x.var.aval) for x in op.results if x in marks}
        outvars = [raw.get(x, x.var) for x in op.results]
        changes = raw or params is not op.eqn.params
        eqns.append(op.eqn.replace(outvars=outvars, params=params) if changes else op.eqn)
        eqns += [eqn for x, var in raw.items() for eqn in _marking(op.eqn, var, x.var, marks[x])]
    jaxpr = scope.body.jaxpr
    return jaxpr if eqns == list(open_jaxpr(jaxpr).eqns) else with_equations(jaxpr, eqns)


def _marking(like: Eqn, source: Any, target: Any, pin: _Pin | None) -> list[Eqn]:
    if pin is None:
        return [equation(like, stored_p, source, target)]

    def pinned(x: jax.Array) -> jax.Array:
        extreme = lax.reduce_max if pin.largest else lax.reduce_min
        own = extreme(lax.stop_gradient(x), pin.axes)
        both = (lax.expand_dims(each, pin.axes) for each in (own, stored_p.bind(own)))
        return pin_p.bind(x, *both, largest=pin.largest)

    return traced_as(like.replace(outvars=[target]), pinned, [source])
