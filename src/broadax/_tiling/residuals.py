"""Keeping virtual values from crossing into or out of a `scan`, a `cond` or a `shard_map`.

A derivative splits each of these in two, and passes what the first half computed to the second:
from a `scan`, for every step. It also lifts what does not change out of a loop. In both cases we
pass the small arrays behind such a value, and compute it again where it is read.

For example, the forward `scan` of a gradient stacks `x[:, None] - y` for all its steps. Afterwards
it stacks `x` and `y`, and each backward step subtracts them again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from .._jaxpr.equations import assembled, with_steps
from .._jaxpr.graph import Op, Scope, Value, top_of
from .._jaxpr.inlining import constant, spliced
from .._jaxpr.ports import Port, Ports
from .._jaxpr.primitives import primitive
from .._jaxpr.wiring import bodies_of
from .bounds import MAX_PASSES, Bounds
from .growth import bytes_of, readers_of
from .rematerialisation import Recipe, recipe_for, rematerialised_in, takes_arrays

Flatten = Callable[[Any], Any]


def without_large_residuals(held: Any, flatten: Flatten, bounds: Bounds) -> Any:
    """The jaxpr `held`, whose calls are inlined already. `flatten` does that for its bodies."""
    scope = top_of(held)
    if not any(map(_has_ports, scope.ops)):
        return held
    scope = top_of(_with_ports(scope, _entering(scope, flatten, bounds)))
    return _with_ports(scope, _passed_between(scope, flatten, bounds))


def _has_ports(op: Op) -> bool:
    """Whether `Ports` can change what `op` takes and gives."""
    known = op.primitive in (lax.scan_p, lax.cond_p, primitive("shard_map"))
    return known and "branches_platforms" not in op.eqn.params and takes_arrays(op)


def _ports_of(op: Op, flatten: Flatten) -> Ports:
    return Ports(op.eqn, [flatten(body.held) for body in bodies_of(op.eqn)])


def _with_ports(scope: Scope, changed: dict[Op, Ports]) -> Any:
    eqns = [changed[op].equation() if op in changed else op.eqn for op in scope.ops]
    return with_steps(scope.body.held, eqns)


def _compute_inside(
    ports: Ports, old: Sequence[Any], recipes: Sequence[Recipe], given: Sequence[Sequence[Port]]
) -> None:
    """Replaces the inputs `old`: each body computes them by its recipe, from what it is given."""
    dropped = [port for port in ports.inputs if any(port.outer is var for var in old)]
    ports.inputs = [port for port in ports.inputs if not any(port is x for x in dropped)]
    places = [next(i for i, var in enumerate(old) if var is port.outer) for port in dropped]
    taken = {port.outer: port for each in given for port in each}
    inner = {outer: ports.take(port) for outer, port in taken.items()}
    for body, (recipe, each) in enumerate(zip(recipes, given, strict=True)):
        jaxpr = assembled(
            [value.var for value in recipe.inputs],
            [op.eqn for op in recipe.ops],
            [recipe.outputs[i].var for i in places],
        )
        opening = [eqn for port in each for eqn in inner[port.outer][1]]
        inputs = [inner[port.outer][0][body] for port in each]
        targets = [port.inner[body] for port in dropped]
        ports.eqns[body][:0] = [*opening, *spliced(ports.eqn, jaxpr, inputs, targets)]


def _entering(scope: Scope, flatten: Flatten, bounds: Bounds) -> dict[Op, Ports]:
    """Has each `cond` and `scan` compute its large constants itself, and gives those that change.

    A long loop would do so in each step. So it gets only masks, bare broadcasts, and what is too
    large to store.
    """
    spared: dict[Op, list[Value]] = {}
    for op in scope.ops:
        if _has_ports(op) and op.primitive is not primitive("shard_map"):
            inputs = Ports(op.eqn, [body.held for body in bodies_of(op.eqn)]).inputs
            others = {id(port.outer) for port in inputs if port.role in ("carry", "stacked")}
            seldom = op.eqn.params.get("length", 1) <= MAX_PASSES
            spared[op] = [
                value
                for value in dict.fromkeys(op.operands)
                if bytes_of(value) > bounds.least and id(value.var) not in others
                if seldom
                or bytes_of(value) > bounds.kept
                or value.dtype == bool
                or _is_broadcast(value)
            ]
    if not any(spared.values()):
        return {}
    readings = {(x, op) for op, xs in spared.items() for x in xs}
    repeated = rematerialised_in(scope, bounds, readings).makers()
    changed = {}
    for op, values in spared.items():
        if values := [value for value in values if value in repeated]:
            ports = changed[op] = _ports_of(op, flatten)
            recipe, role = (
                recipe_for(values, repeated),
                "constant" if op.primitive is lax.scan_p else None,
            )
            given = [Port(value.var, [value.var], role) for value in recipe.inputs]
            count = len(ports.eqns)
            _compute_inside(ports, [x.var for x in values], [recipe] * count, [given] * count)
    return changed


def _is_broadcast(value: Value) -> bool:
    return value.maker is not None and value.maker.primitive is lax.broadcast_in_dim_p


def _second_half(first: Op, value: Value, port: Port, ports: Callable[[Op], Ports]) -> Op | None:
    """The one reader of `value`, if it is the backward twin of `first`.

    That is an equation of the same kind, in which each step, branch or device reads what the
    matching one of `first` has made.
    """
    second, *others = readers_of(value) or [first]
    if second is first or len(value.readers) != 1 + others.count(second):
        return None
    if second.primitive is not first.primitive or not _has_ports(second) or port.role == "carry":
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


def _passed_between(scope: Scope, flatten: Flatten, bounds: Bounds) -> dict[Op, Ports]:
    """Changes each pair of halves that passes a virtual value, and gives those that change."""
    opened: dict[Op, Ports] = {}
    changed: dict[Op, Ports] = {}

    def ports(op: Op) -> Ports:
        if op not in opened:
            opened[op] = _ports_of(op, flatten)
        return opened[op]

    for first in filter(_has_ports, scope.ops):
        if not any(bytes_of(value) > bounds.least and readers_of(value) for value in first.results):
            continue
        seconds = {
            value.var: second
            for value, port in zip(first.results, ports(first).outputs, strict=True)
            if (second := _second_half(first, value, port, ports))
        }
        if seconds and _pass_recipes(
            ports(first), {x: ports(op) for x, op in seconds.items()}, bounds
        ):
            changed |= {op: ports(op) for op in (first, *seconds.values())}
    return changed


def _pass_recipes(first: Ports, seconds: dict[Any, Ports], bounds: Bounds) -> bool:
    """Replaces the outputs of `first` that the equations in `seconds` can compute again."""
    outputs = list(first.outputs)
    places = [i for i, port in enumerate(outputs) if port.outer in seconds]
    scopes = [
        top_of(
            assembled([p.inner[body] for p in first.inputs], eqns, [p.inner[body] for p in outputs])
        )
        for body, eqns in enumerate(first.eqns)
    ]
    repeated = [
        rematerialised_in(
            scope, bounds, {(scope.outputs[i], scope.exits[i]) for i in places}
        ).makers()
        for scope in scopes
    ]
    found = [
        (i, scope.outputs[i])
        for scope, inside in zip(scopes, repeated, strict=True)
        for i in places
        if scope.outputs[i] in inside
    ]
    if not any(bytes_of(value) > bounds.least for _, value in found):
        return False
    places = sorted({i for i, _ in found})
    first.outputs = [port for i, port in enumerate(outputs) if i not in places]
    given: dict[Value, Port] = {}
    # What is the same in each step of a `scan` need not be stacked.
    fixed = (x for x in first.inputs if x.role == "constant" and isinstance(x.outer, core.Var))
    constants = {port.inner[0]: port for port in fixed}
    for second in {id(x): x for x in (seconds[outputs[i].outer] for i in places)}.values():
        own = [i for i in places if seconds[outputs[i].outer] is second]
        recipes = [
            recipe_for([scope.outputs[i] for i in own], inside)
            for scope, inside in zip(scopes, repeated, strict=True)
        ]
        for body, recipe in enumerate(recipes):
            for value in recipe.inputs:
                if value not in given:
                    port = constants.get(value.var)
                    given[value] = port or first.give(_in_each_body(first, body, value.var))
        each = [[given[value] for value in recipe.inputs] for recipe in recipes]
        _compute_inside(second, [outputs[i].outer for i in own], recipes, each)
    return True


def _in_each_body(ports: Ports, own: int, var: Any) -> list[Any]:
    """`var` in the body `own`, and zeros in the other branches."""
    variables = [var if body == own else core.Var(var.aval) for body in range(len(ports.eqns))]
    zeros = np.broadcast_to(np.zeros((), var.aval.dtype), var.aval.shape)
    for eqns, x in zip(ports.eqns, variables, strict=True):
        if x is not var:
            eqns.append(constant(ports.eqn, zeros, x))
    return variables
