"""Which values are computed again where they are needed, so that they are never passed on."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from .._jaxpr.graph import Node, Op, Scope, Value, flood, top_of
from .._jaxpr.inlining import constant_p, is_plain_call
from .._jaxpr.parameters import jaxprs_in
from .._jaxpr.wiring import WIRINGS, Body
from . import log
from .bounds import Bounds
from .regions import growth, needed_whole, regions_of, with_their_makings
from .signatures import signature_of
from .ties import ties_of

RUN = "broadax_fast"
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
"""These stay whole until the lowering, since a derivative may still need their rules."""


def obstacle(op: Op) -> str | None:
    """Why the types of `op` rule out tiles, in words for the log."""
    for value in (*op.operands, *op.results):
        if not all(type(n) is int for n in value.shape):
            return "has a symbolic size"
        if (sharding := getattr(value.var.aval, "sharding", None)) and sharding.mesh.explicit_axes:
            return log.SHARDED
    return None


def bodies_of(op: Op) -> Sequence[Body]:
    return WIRINGS[op.name](op.eqn).bodies if op.name in WIRINGS else ()


def fits_a_run(op: Op) -> bool:
    """Whether `op` may go inside `run_p`: it has no effect, and is no loop or branch."""
    calls = op.name in CUSTOM_CALLS
    plain = calls or not (bodies_of(op) or "_prim" in op.eqn.params)
    plain &= op.name in WIRINGS or not any(jaxprs_in(op.eqn.params))
    return plain and takes_arrays(op) and not op.eqn.effects and not obstacle(op)


def _may_repeat(op: Op) -> bool:
    if op.name in (*CUSTOM_CALLS, RUN) or is_plain_call(op.eqn):
        return not op.eqn.effects and all(map(_may_repeat, top_of(bodies_of(op)[0].held).ops))
    return op.name in ("custom_lin", constant_p.name) or signature_of(op) is not None


def takes_arrays(op: Op) -> bool:
    return all(type(v.var.aval).__name__ == "ShapedArray" for v in (*op.operands, *op.results))


def repeated_in(
    scope: Scope, bounds: Bounds, spared: Collection[tuple[Value, Node]] = ()
) -> dict[Value, Op]:
    """The values to compute again, with their makers. The readers in `spared` can do so too."""
    known = {op for op in scope.ops if fits_a_run(op) and _may_repeat(op)}.__contains__
    stored = with_their_makings(needed_whole(scope.ops, known, spared))
    found = growth(scope.ops, known, bounds.least, stored)
    regions = (x for x in regions_of(found, bounds.least) if x.is_worth_tiling(bounds))
    virtual = {value for region in regions for value in region.values}
    values = virtual.union(found.views, *(tie.way for tie in ties_of(scope.ops, virtual, known)))
    return {x: op for op in scope.ops if not values.isdisjoint(op.results) for x in op.results}


class Recipe(NamedTuple):
    inputs: list[Value]
    ops: list[Op]
    outputs: Sequence[Value]


def recipe_for(outputs: Sequence[Value], inside: Mapping[Value, Op]) -> Recipe:
    """How `outputs` are computed from values that are not `inside`."""

    def makers(values: Iterable[Value]) -> Iterable[Op]:
        return (inside[value] for value in values if value in inside)

    ops = sorted(flood(makers(outputs), lambda op: makers(op.operands)), key=lambda op: op.number)
    read = (*(value for op in ops for value in op.operands), *outputs)
    inputs = dict.fromkeys(x for x in read if x not in inside and not x.is_literal)
    return Recipe(list(inputs), ops, outputs)
