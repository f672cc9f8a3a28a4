"""Wrapping each straight run of a program's equations in one primitive.

Tiles depend on the platform, on the mesh and on the shapes after `vmap`, which only the lowering
knows. So a run waits inside `run_p` until then. Control flow and effects stand between the runs,
and a virtual value never passes from one run to the next: each computes it again.
"""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core

from .._jaxpr.equations import assembled, with_steps
from .._jaxpr.graph import Op, Scope, Value, flood, top_of
from .._jaxpr.inlining import inlined, is_choice_for_kernels, is_plain_call
from .._jaxpr.parameters import Eqn, replaced
from .._jaxpr.primitives import primitives, run_p
from .._jaxpr.wiring import bodies_of
from . import log
from .bounds import bounds_for
from .decisions import SAVED, at
from .growth import bytes_of, made_from, readers_of
from .rematerialisation import (
    Recipe,
    Rematerialised,
    fits_a_run,
    makers_of,
    obstacle,
    recipe_for,
    rematerialised_in,
)
from .residuals import without_large_residuals
from .signatures import REDUCERS
from .terms import Terms, exits_for

_MATMULS = primitives("dot_general conv_general_dilated")


def opens(eqn: Eqn, max_bytes: int | None) -> bool:
    """Whether the equations that it holds can be merged into a run with this bound."""
    if eqn.primitive is run_p:
        return eqn.params["terms"].max_bytes in (None, max_bytes)
    return is_plain_call(eqn) or is_choice_for_kernels(eqn)


def depending_on(values: Iterable[Value]) -> set[Value]:
    return flood(values, lambda value: (x for op in readers_of(value) for x in op.results))


def _dead_in(scope: Scope) -> set[Op]:
    """The operations that lead to no output and no effect."""
    acting = (op for op in scope.ops if op.eqn.effects)
    live = flood([*scope.outputs, *(x for op in acting for x in op.operands)], made_from)
    return {op for op in scope.ops if not op.eqn.effects and live.isdisjoint(op.results)}


def wrapped(
    held: Any,
    terms: Terms,
    late: Sequence[bool] = (),
    matmuls_apart: bool = False,
    owner: Op | None = None,
) -> Any:
    """The jaxpr `held` in runs. `owner` is the operation that it is a body of, if any.

    `late` marks inputs, such as tangents, whose dependants get runs of their own. JAX can then
    separate the forward pass from its derivative without opening a run. With `matmuls_apart`, a
    matmul or a convolution stands between two runs, unless it reads or makes a virtual value.
    """
    max_bytes = terms.max_bytes

    def flattened(held: Any) -> Any:
        return inlined(held, partial(opens, max_bytes=max_bytes))

    bounds = bounds_for(max_bytes, on_cpu=True)  # the lowest of any platform
    flat = without_large_residuals(flattened(held), flattened, bounds)
    scope = top_of(flat)
    after = depending_on(x for x, is_late in zip(scope.inputs, late, strict=False) if is_late)
    dead = _dead_in(scope)
    remat = rematerialised_in(scope, bounds, {(x, op) for op in dead for x in op.operands})
    # Dead code is dropped only when it is lowered, since `checkify` checks it too.
    kept = {op for op in dead if after.isdisjoint(op.operands)}

    def is_apart(op: Op) -> bool:
        large = (x for x in (*op.operands, *op.results) if bytes_of(x) > bounds.least)
        return matmuls_apart and op.primitive in _MATMULS and remat.again.keys().isdisjoint(large)

    groups: list[Op | list[Op]] = []
    for is_late in (False, True):
        groups.append([])
        for op in scope.ops:
            if after.isdisjoint(op.operands) == is_late:
                continue
            if fits_a_run(op) and not is_apart(op):
                groups[-1].append(op)  # type: ignore[union-attr]
            else:
                groups += [op, []]

    wanted, eqns = dict[Value, Op | None].fromkeys(scope.outputs), []
    """Each value that something later needs, and an operation that reads it."""

    def why_it_leaves(value: Value) -> str | None:
        if reader := wanted[value]:
            if not fits_a_run(reader):
                return f"is read whole by {at(reader)}"
            is_saved = value not in after and not after.isdisjoint(reader.operands)
            return (
                SAVED if is_saved else f"is read by {at(reader)}, after control flow or an effect"
            )
        return f"is a result of {at(owner)}" if owner else terms.exit_of(value)

    for group in reversed(groups):
        if isinstance(group, Op):
            if group.eqn.effects or group in kept or not wanted.keys().isdisjoint(group.results):
                wanted |= dict.fromkeys(group.operands, group)
                eqns.append(_with_wrapped_bodies(group, max_bytes))
                if group.primitive in REDUCERS and (reason := obstacle(group)):
                    log.stays(group.operands[0], reason)
            continue
        outputs = [value for op in group for value in op.results if value in wanted]
        unread = [value for op in group if op in kept for value in op.results]
        if outputs or unread:
            inputs, ops, _ = _recipe([*outputs, *unread], group, remat)
            exits = exits_for((x, why_it_leaves(x)) for x in outputs if x.shape)
            readers = {x: op for op in ops for x in op.operands}
            wanted |= {x: readers.get(x) for x in inputs if x not in wanted}
            eqns.append(_run(Recipe(inputs, ops, outputs), Terms(max_bytes, exits)))
    return with_steps(flat, eqns[::-1])


def _recipe(outputs: list[Value], own: list[Op], remat: Rematerialised) -> Recipe:
    inside = ChainMap({x: op for op in own for x in op.results}, remat.again)
    while True:
        recipe = recipe_for(outputs, inside)
        ops = set(recipe.ops)
        ways = (x for tie in remat.ties if tie.value.maker in ops for x in tie.way)
        if not (more := makers_of(x for x in ways if x not in inside)):
            return recipe
        inside.update(more)


def _with_wrapped_bodies(op: Op, max_bytes: int | None) -> Eqn:
    params = op.eqn.params
    if op.eqn.primitive is not run_p:
        for body in bodies_of(op.eqn):
            params = replaced(params, body.path, wrapped(body.held, Terms(max_bytes), owner=op))
    return op.eqn.replace(params=params)


def _run(recipe: Recipe, terms: Terms) -> Eqn:
    invars, outvars = ([x.var for x in values] for values in (recipe.inputs, recipe.outputs))
    eqns = [_with_wrapped_bodies(op, terms.max_bytes) for op in recipe.ops]
    # Scopes and metadata stay with its equations. The run takes only their line and their mesh.
    like = recipe.ops[0].eqn
    source = like.source_info.replace(name_stack=like.source_info.name_stack[:0])
    with like.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    params = {"jaxpr": assembled(invars, eqns, outvars), "terms": terms}
    with jax.sharding.use_abstract_mesh(mesh):
        return core.new_jaxpr_eqn(invars, outvars, run_p, params, core.no_effects, source)
