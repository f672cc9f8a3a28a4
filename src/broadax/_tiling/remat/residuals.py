"""Keeping virtual values from crossing between the two halves of a `scan`, `cond` or `shard_map`.

A derivative splits each of these in two, and passes what the first half computed to the second:
from a `scan`, for every step. We pass the small arrays behind such a value, and compute it again
where it is read.

For example, the forward `scan` of a gradient stacks `x[:, None] - y` for all its steps. Afterwards
it stacks `x` and `y`, and each backward step subtracts them again.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any

from jax import lax
from jax.extend import core

from ..._jaxpr.equations import with_equations
from ..._jaxpr.graph import Op, Scope, Value, top_of
from ..._jaxpr.ports import Port, Ports
from ..._jaxpr.wiring import bodies_of
from ..options import Setting
from .inputs import HALVED, Enclosure, compute_inside, constants_inside, has_ports, with_ports
from .outputs import results_outside
from .recipes import makers_of, recipe_for


def control_flow(flat: Any, setting: Setting) -> Any:
    """Passes small arrays in place of each virtual value that enters or leaves control flow."""
    options = setting.options
    return _uncrossed(flat, Enclosure(options, setting.target.bounds, options.fixed))


def _uncrossed(jaxpr: Any, enclosure: Enclosure) -> Any:
    if not any(map(has_ports, top_of(jaxpr).ops)):
        return jaxpr
    jaxpr = _with_recipes_passed(jaxpr, enclosure)
    new = results_outside(jaxpr, enclosure, _uncrossed)
    # A residual that follows from a result is virtual only once that result has gone.
    return jaxpr if new is jaxpr else _uncrossed(new, enclosure)


def _with_recipes_passed(jaxpr: Any, enclosure: Enclosure) -> Any:
    scope = top_of(constants_inside(jaxpr, enclosure))
    return with_ports(scope, _passed_between(scope, enclosure))


def _second_half(first: Op, value: Value, port: Port, ports: Callable[[Op], Ports]) -> Op | None:
    """The one reader of `value`, if it is the backward twin of `first`.

    That is an equation of the same kind, in which each step, branch or device reads what the
    matching one of `first` has made.
    """
    second, *others = value.reader_ops or [first]
    if second is first or len(value.readers) != 1 + others.count(second):
        return None
    if second.primitive is not first.primitive or not has_ports(second) or port.role == "carry":
        return None
    keys = "mesh", "newly_manual_axes", "check_vma"
    if any(first.eqn.params.get(key) != second.eqn.params.get(key) for key in keys):
        return None
    if first.primitive is lax.cond_p and (
        first.operands[0] is not second.operands[0]
        or len(bodies_of(first.eqn)) != len(bodies_of(second.eqn))
    ):
        return None
    roles = [each.role for each in ports(second).inputs if each.outer is value.var]
    return second if roles and all(role == port.role for role in roles) else None


def _passed_between(scope: Scope, enclosure: Enclosure) -> dict[Op, Ports]:
    """Changes each pair of halves that passes a virtual value, and gives those that change."""
    opened: dict[Op, Ports] = {}
    changed: dict[Op, Ports] = {}

    def ports(op: Op) -> Ports:
        if op not in opened:
            opened[op] = enclosure.ports(op)
        return opened[op]

    for first in (op for op in scope.ops if op.primitive in HALVED and has_ports(op)):
        if not any(enclosure.is_large(value) and value.reader_ops for value in first.results):
            continue
        seconds = {
            value.var: second
            for value, port in zip(first.results, ports(first).outputs, strict=True)
            if (second := _second_half(first, value, port, ports))
        }
        if seconds and _pass_recipes(
            ports(first),
            {x: ports(op) for x, op in seconds.items()},
            enclosure.within(scope, ports(first)),
        ):
            changed |= {op: ports(op) for op in (first, *seconds.values())}
    return changed


def _pass_recipes(first: Ports, seconds: dict[Any, Ports], enclosure: Enclosure) -> bool:
    """Replaces the outputs of `first` that the equations in `seconds` can compute again."""
    outputs = list(first.outputs)
    places = [i for i, port in enumerate(outputs) if port.outer in seconds]
    bodies = [_with_recipes(x, places, enclosure) for x in first.bodies()]
    scopes = [scope for scope, _ in bodies]
    found = [(i, x.outputs[i]) for x, inside in bodies for i in places if x.outputs[i] in inside]
    if not any(enclosure.is_large(value) for _, value in found):
        return False
    places = sorted({i for i, _ in found})
    first.eqns = [[op.eqn for op in scope.ops] for scope in scopes]
    ends = zip(outputs, *(scope.outputs for scope in scopes), strict=True)
    outputs = [port._replace(inner=[x.var for x in inner]) for port, *inner in ends]
    first.outputs = [port for i, port in enumerate(outputs) if i not in places]
    given: dict[Value, Port] = {}
    at_hand = first.at_hand()
    for second in {id(x): x for x in (seconds[outputs[i].outer] for i in places)}.values():
        own = [i for i in places if seconds[outputs[i].outer] is second]
        recipes = [recipe_for([x.outputs[i] for i in own], inside) for x, inside in bodies]
        for body, recipe in enumerate(recipes):
            for value in recipe.inputs:
                if value not in given:
                    port = at_hand.get(value.var)
                    given[value] = port or first.give_from(body, value.var)
        each = [[given[value] for value in recipe.inputs] for recipe in recipes]
        compute_inside(second, [outputs[i].outer for i in own], recipes, each)
    return True


def _with_recipes(
    body: Any, places: Collection[int], enclosure: Enclosure
) -> tuple[Scope, dict[Value, Op]]:
    """`body`, and the makers that can run elsewhere, if its outputs at `places` are not needed.

    A `scan` or `cond` inside it is first given a twin that only passes its large results on. The
    twin then takes over their recipes, like any second half, and is one of those makers.
    """
    scope, eqns, renamed = top_of(body), [], dict[int, Any]()
    enclosure = enclosure._replace(spared=places)
    leaving = {scope.outputs[i] for i in places if enclosure.is_large(scope.outputs[i])}
    for op in scope.ops:
        eqns.append(op.eqn)
        if op.primitive in (lax.scan_p, lax.cond_p) and has_ports(op):
            twin = enclosure.ports(op).twin([x.var for x in op.results if x in leaving])
            eqns += [twin.equation()] if twin.outputs else []
            pairs = zip(twin.inputs, twin.outputs, strict=True)
            renamed |= {id(old.outer): new.outer for old, new in pairs}
    outputs = [renamed.get(id(x), x) if i in places else x for i, x in enumerate(body.outvars)]
    body = _with_recipes_passed(with_equations(body, eqns, outputs), enclosure)
    scope = top_of(_without_detours(body, set(renamed.values()), enclosure))
    twinned = (x for x in scope.outputs if not x.is_literal and x.var in renamed.values())
    return scope, enclosure.remakers(scope) | makers_of(twinned)


def _without_detours(body: core.Jaxpr, results: set[Any], enclosure: Enclosure) -> core.Jaxpr:
    """The twins that give `results` keep only those for which they have got a recipe."""
    eqns, direct = [], {}
    for op in top_of(body).ops:
        if results.isdisjoint(op.eqn.outvars):
            eqns.append(op.eqn)
            continue
        twin = enclosure.ports(op)
        for old, new in itertools.product(list(twin.inputs), list(twin.outputs)):
            if old.inner[0] is new.inner[0]:
                direct[id(new.outer)] = old.outer
                twin.inputs = [port for port in twin.inputs if port is not old]
                twin.outputs = [port for port in twin.outputs if port is not new]
        eqns += [twin.equation()] if twin.outputs else []
    return with_equations(body, eqns, [direct.get(id(x), x) for x in body.outvars])
