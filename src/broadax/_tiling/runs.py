"""Wrapping each straight run of a program's equations in one primitive.

Tiles depend on the platform, on the mesh and on the shapes after `vmap`, which only the lowering
knows. So a run waits inside `run_p` until then. Control flow and effects stand between the runs,
and a virtual value never passes from one run to the next: each computes it again.
"""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend import core

from .._jaxpr.equations import assembled, with_steps
from .._jaxpr.graph import Op, Value, flood, top_of
from .._jaxpr.inlining import inlined, is_plain_call
from .._jaxpr.parameters import Eqn, replaced
from .._jaxpr.primitives import run_p
from .._jaxpr.wiring import bodies_of
from . import log
from .bounds import bounds_for
from .crossings import without_large_crossings
from .regions import readers_of
from .repeats import fits_a_run, obstacle, recipe_for, repeated_in
from .signatures import COMBINES


def is_run(eqn: Eqn, max_bytes: int | None) -> bool:
    """Whether it is a run that can be merged into one with this bound."""
    return eqn.primitive is run_p and eqn.params["max_bytes"] in (None, max_bytes)


def depending_on(values: Iterable[Value]) -> set[Value]:
    return flood(values, lambda value: (x for op in readers_of(value) for x in op.results))


def wrapped(held: Any, max_bytes: int | None, late: Sequence[bool] = ()) -> Any:
    """The jaxpr `held` in runs.

    `late` marks inputs, such as tangents, whose dependants get runs of their own. JAX can then
    separate the forward pass from its derivative without opening a run.
    """

    def flattened(held: Any) -> Any:
        return inlined(held, lambda eqn: is_plain_call(eqn) or is_run(eqn, max_bytes))

    bounds = bounds_for(max_bytes, on_cpu=True)  # the lowest of any platform
    flat = without_large_crossings(flattened(held), flattened, bounds)
    scope = top_of(flat)
    repeated = repeated_in(scope, bounds)
    after = depending_on(x for x, is_late in zip(scope.inputs, late, strict=False) if is_late)

    groups: list[Op | list[Op]] = []
    for is_late in (False, True):
        groups.append([])
        for op in scope.ops:
            if after.isdisjoint(op.operands) == is_late:
                continue
            if fits_a_run(op):
                groups[-1].append(op)  # type: ignore[union-attr]
            else:
                groups += [op, []]

    wanted, eqns = set(scope.outputs), []
    for group in reversed(groups):
        if isinstance(group, Op):
            if group.eqn.effects or not wanted.isdisjoint(group.results):
                wanted.update(group.operands)
                eqns.append(_with_wrapped_bodies(group, max_bytes))
                if group.primitive in COMBINES and (reason := obstacle(group)):
                    log.left_alone(group.operands[0], reason)
        elif outputs := [value for op in group for value in op.results if value in wanted]:
            inputs, eqn = _run(group, outputs, repeated, max_bytes)
            wanted.update(inputs)
            eqns.append(eqn)
    return with_steps(flat, eqns[::-1])


def _with_wrapped_bodies(op: Op, max_bytes: int | None) -> Eqn:
    params = op.eqn.params
    if op.eqn.primitive is not run_p:
        for body in bodies_of(op.eqn):
            params = replaced(params, body.path, wrapped(body.held, max_bytes))
    return op.eqn.replace(params=params)


def _run(
    own: list[Op], outputs: list[Value], repeated: dict[Value, Op], max_bytes: int | None
) -> tuple[list[Value], Eqn]:
    """The inputs and the equation of the run that computes `outputs`."""
    inside = ChainMap({value: op for op in own for value in op.results}, repeated)
    inputs, ops, _ = recipe_for(outputs, inside)
    invars, outvars = ([value.var for value in values] for values in (inputs, outputs))
    jaxpr = assembled(invars, [_with_wrapped_bodies(op, max_bytes) for op in ops], outvars)
    # The run has no scopes of its own: those of its equations say which pass each belongs to.
    like = own[0].eqn
    source = like.source_info.replace(name_stack=like.source_info.name_stack[:0])
    params = {"jaxpr": jaxpr, "max_bytes": max_bytes}
    return inputs, core.new_jaxpr_eqn(
        invars, outvars, run_p, params, core.no_effects, source, like.ctx
    )
