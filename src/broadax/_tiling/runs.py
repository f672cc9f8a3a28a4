"""Wrapping each straight run of a program's equations in one primitive.

Tiles depend on the platform, on the mesh and on the shapes after `vmap`, which only the lowering
knows. So a run waits inside `run_p` until then. Control flow and effects stand between the runs,
and a virtual value never passes from one run to the next: each computes it again.
"""

from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jax.extend import core

from .._compat import open_jaxpr
from .._cpu.tiles import MIN_BYTES
from .._jaxpr.equations import assembled, with_equations
from .._jaxpr.graph import Op, Scope, Value, flood, top_of
from .._jaxpr.inlining import constant_p, inlined, is_plain_call
from .._jaxpr.parameters import Eqn, jaxprs_in, replaced
from .._jaxpr.wiring import WIRINGS, Body
from . import log
from .regions import growth, needed_whole, readers_of, regions_of, ties_of, with_their_makings
from .signatures import COMBINES, signature_of

run_p = core.Primitive("broadax_fast")
"""Calls `jaxpr`, which has no effects, with `max_bytes` as its bound."""
run_p.multiple_results = True

CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
"""These stay whole until the lowering, since a derivative may still need their rules."""


def is_run(eqn: Eqn, max_bytes: int | None) -> bool:
    """Whether it is a run that can be merged into one with this bound."""
    return eqn.primitive is run_p and eqn.params["max_bytes"] in (None, max_bytes)


def depending_on(values: Iterable[Value]) -> set[Value]:
    return flood(values, lambda value: (x for op in readers_of(value) for x in op.results))


def _obstacle(op: Op) -> str | None:
    for value in (*op.operands, *op.results):
        if not all(type(n) is int for n in value.shape):
            return "has a symbolic size"
        if (sharding := getattr(value.var.aval, "sharding", None)) and sharding.mesh.explicit_axes:
            return log.SHARDED
    return None


def _bodies(op: Op) -> Sequence[Body]:
    return WIRINGS[op.name](op.eqn).bodies if op.name in WIRINGS else ()


def _fits_a_run(op: Op) -> bool:
    calls = op.name in CUSTOM_CALLS
    plain = calls or not (_bodies(op) or "_prim" in op.eqn.params)
    plain &= op.name in WIRINGS or not any(jaxprs_in(op.eqn.params))
    arrays = all(type(v.var.aval).__name__ == "ShapedArray" for v in (*op.operands, *op.results))
    return plain and arrays and not op.eqn.effects and not _obstacle(op)


def _may_repeat(op: Op) -> bool:
    if op.name in CUSTOM_CALLS or is_plain_call(op.eqn) or op.eqn.primitive is run_p:
        return not op.eqn.effects and all(map(_may_repeat, top_of(_bodies(op)[0].held).ops))
    return op.name in ("custom_lin", constant_p.name) or signature_of(op) is not None


def _repeated(scope: Scope, fitting: Collection[Op], bound: int) -> dict[Value, Op]:
    """The values that each run computes for itself, with their makers."""
    known = {op for op in fitting if _may_repeat(op)}.__contains__
    found = growth(scope.ops, known, bound, with_their_makings(needed_whole(scope.ops, known)))
    virtual = {value for region in regions_of(found, bound) for value in region.values}
    values = virtual.union(found.views, *(tie.way for tie in ties_of(scope.ops, virtual, known)))
    return {x: op for op in scope.ops if not values.isdisjoint(op.results) for x in op.results}


def wrapped(held: Any, max_bytes: int | None, late: Sequence[bool] = ()) -> Any:
    """The jaxpr `held` in runs. What depends on an input that `late` marks gets runs of its own."""
    flat = inlined(held, lambda eqn: is_plain_call(eqn) or is_run(eqn, max_bytes))
    scope = top_of(flat)
    fitting = set(filter(_fits_a_run, scope.ops))
    repeated = _repeated(scope, fitting, max_bytes or MIN_BYTES)
    after = depending_on(x for x, is_late in zip(scope.inputs, late, strict=False) if is_late)

    groups: list[Op | list[Op]] = []
    for is_late in (False, True):
        groups.append([])
        for op in scope.ops:
            if after.isdisjoint(op.operands) == is_late:
                continue
            if op in fitting:
                groups[-1].append(op)  # type: ignore[union-attr]
            else:
                groups += [op, []]

    wanted, eqns = set(scope.outputs), []
    for group in reversed(groups):
        if isinstance(group, Op):
            if group.eqn.effects or not wanted.isdisjoint(group.results):
                wanted.update(group.operands)
                eqns.append(_with_wrapped_bodies(group, max_bytes))
                if group.name in COMBINES and (reason := _obstacle(group)):
                    log.left_alone(group.operands[0], reason)
        elif outputs := [value for op in group for value in op.results if value in wanted]:
            inputs, eqn = _run(group, outputs, repeated, max_bytes)
            wanted.update(inputs)
            eqns.append(eqn)
    jaxpr = open_jaxpr(flat)
    return with_equations(flat, [*jaxpr.constvars, *jaxpr.invars], eqns[::-1], jaxpr.outvars)


def _with_wrapped_bodies(op: Op, max_bytes: int | None) -> Eqn:
    params = op.eqn.params
    if op.eqn.primitive is not run_p:
        for body in _bodies(op):
            params = replaced(params, body.path, wrapped(body.held, max_bytes))
    return op.eqn.replace(params=params)


def _run(
    own: list[Op], outputs: list[Value], repeated: dict[Value, Op], max_bytes: int | None
) -> tuple[list[Value], Eqn]:
    """The inputs and the equation of the run that computes `outputs`."""
    inside = ChainMap({value: op for op in own for value in op.results}, repeated)

    def makers(values: Iterable[Value]) -> Iterable[Op]:
        return (inside[value] for value in values if value in inside)

    ops = sorted(flood(makers(outputs), lambda op: makers(op.operands)), key=lambda op: op.number)
    operands = (value for op in ops for value in op.operands)
    inputs = list(dict.fromkeys(x for x in operands if x not in inside and not x.is_literal))
    invars, outvars = ([value.var for value in values] for values in (inputs, outputs))
    jaxpr = assembled(invars, [_with_wrapped_bodies(op, max_bytes) for op in ops], outvars)
    # The run has no scopes of its own: those of its equations say which pass each belongs to.
    like = own[0].eqn
    source = like.source_info.replace(name_stack=like.source_info.name_stack[:0])
    params = {"jaxpr": jaxpr, "max_bytes": max_bytes}
    return inputs, core.new_jaxpr_eqn(
        invars, outvars, run_p, params, core.no_effects, source, like.ctx
    )
