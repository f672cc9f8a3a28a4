"""Wrapping each straight run of a program's equations in one primitive.

Tiles depend on the platform, on the mesh and on the shapes after `vmap`, which only the lowering
knows. So a run waits inside `run_p` until then. Control flow and effects stand between the runs,
and a virtual value never passes from one run to the next: each computes it again.

Every program that is given to `fast` comes through here, so this works on bare equations, by their
numbers, and builds no graph unless something may be tiled.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from ..._compat import open_jaxpr
from ..._jaxpr.equations import assembled, depending_on, variables_in, with_equations
from ..._jaxpr.graph import Op, Value, flood, top_of
from ..._jaxpr.inlining import inlined
from ..._jaxpr.parameters import Eqn, replaced
from ..._jaxpr.primitives import primitives, run_p
from ..._jaxpr.wiring import bodies_of
from ..analysis.precheck import fits_a_run, is_large, obstacle, precheck
from ..analysis.signatures import REDUCERS
from ..options import Options, early_setting, exits_for
from ..pipeline import prepared
from ..remat.inputs import fixed_in, repeats_of
from ..remat.recipes import makers_of, rematerialised_in
from ..report import log
from ..report.decisions import RETURNED, SAVED, at
from ..rewrites.expansions import to_expand_for
from ..targets.target import Bounds

_MATMULS = primitives("dot_general conv_general_dilated")


def _dead_in(jaxpr: core.Jaxpr) -> set[int]:
    """The equations that lead to no output and no effect."""
    live, dead = set(variables_in(jaxpr.outvars)), set()
    for number, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            live.update(variables_in(eqn.invars))
        else:
            dead.add(number)
    return dead


class _Again(NamedTuple):
    """`Rematerialised`, in variables and the numbers of equations."""

    makers: Mapping[core.Var, int]
    companions: Sequence[tuple[Collection[int], Mapping[core.Var, int]]]
    """For each `Companions`, its operations, and the makers of its values."""


def _again(
    flat: Any, bounds: Bounds, dead: Collection[int], fixed: Collection[int], after: Collection[Any]
) -> _Again:
    """`after` has the variables that follow from a late input."""
    scope = top_of(flat)
    late = {op for op in scope.ops if any(x.var in after for x in op.results)}
    spared = {(x, scope.ops[number]) for number in dead for x in scope.ops[number].operands}
    spared |= {(x, op) for op in scope.ops for x in to_expand_for(op, bounds)}
    found = rematerialised_in(scope, bounds, spared, fixed=fixed, late=late)

    def numbered(makers: Mapping[Value, Op]) -> dict[core.Var, int]:
        return {value.var: op.number for value, op in makers.items()}

    companions = [
        ({op.number for op in x.ops}, numbered(makers_of(x.values))) for x in found.companions
    ]
    return _Again(numbered(found.again), companions)


def wrapped(
    maybe_closed: Any,
    options: Options,
    late: Sequence[bool] = (),
    matmuls_apart: bool = False,
    owner: Eqn | None = None,
) -> Any:
    """A jaxpr, wrapped in runs. `owner` is the equation that it is a body of, if any.

    `late` marks inputs, such as tangents, whose dependants get runs of their own. JAX can then
    separate the forward pass from its derivative without opening a run. With `matmuls_apart`, a
    matmul or a convolution stands between two runs, unless it reads or makes a virtual value.
    """
    setting, checked = early_setting(options, is_body=owner is not None), precheck(maybe_closed)
    bounds = setting.target.bounds
    constants = [x for i, x in enumerate(open_jaxpr(maybe_closed).invars) if i in options.fixed]
    may_tile = checked.may_tile(bounds) or any(is_large(x, bounds.least) for x in constants)
    is_one_run = checked.is_straight and not matmuls_apart
    if may_tile or any(late) or not is_one_run:
        maybe_closed = inlined(maybe_closed, options.opens)
    if may_tile:
        maybe_closed = prepared(maybe_closed, setting)
    jaxpr = open_jaxpr(maybe_closed)
    eqns, after, dead = jaxpr.eqns, depending_on(jaxpr, late), _dead_in(jaxpr)
    again = _again(maybe_closed, bounds, dead, options.fixed, after) if may_tile else _Again({}, ())
    is_fixed = fixed_in(jaxpr, options.fixed)

    def stands_alone(eqn: Eqn) -> bool:
        if matmuls_apart and eqn.primitive in _MATMULS:
            arrays = variables_in((*eqn.invars, *eqn.outvars))
            if again.makers.keys().isdisjoint(x for x in arrays if is_large(x, bounds.least)):
                return True
        return not fits_a_run(eqn)

    halves: tuple[list[Any], list[Any]] = [[]], [[]]
    for number, eqn in enumerate(eqns):
        is_late = bool(after) and not after.isdisjoint(variables_in(eqn.invars))
        # Dead code is dropped only when it is lowered, since `checkify` checks it too.
        if not (is_late and number in dead):
            if is_one_run or not stands_alone(eqn):
                halves[is_late][-1].append(number)
            else:
                halves[is_late].extend([number, []])

    wanted: dict[core.Var, Eqn | None] = dict.fromkeys(variables_in(jaxpr.outvars))
    """Each value that something later needs, and an equation that reads it."""

    def why_it_leaves(var: core.Var, maker: Eqn) -> str:
        if (reader := wanted[var]) is None:
            return f"is a result of {at(owner)}" if owner else options.exit_of(maker) or RETURNED
        if not fits_a_run(reader):
            return f"is read whole by {at(reader)}"
        is_saved = var not in after and not after.isdisjoint(variables_in(reader.invars))
        return SAVED if is_saved else f"is read by {at(reader)}, after control flow or an effect"

    def with_wrapped_bodies(eqn: Eqn) -> Eqn:
        if checked.is_straight or eqn.primitive is run_p or not (bodies := bodies_of(eqn)):
            return eqn
        params = eqn.params
        for body in bodies:
            steps, fixed = repeats_of(eqn, body, is_fixed)
            inner = Options(options.max_bytes, (), options.steps * steps, fixed)
            params = replaced(params, body.path, wrapped(body.jaxpr, inner, owner=eqn))
        return eqn.replace(params=params)

    steps = []
    for group in reversed([*halves[False], *halves[True]]):
        if isinstance(group, int):
            eqn = eqns[group]
            if eqn.effects or group in dead or not wanted.keys().isdisjoint(eqn.outvars):
                wanted |= dict.fromkeys(variables_in(eqn.invars), eqn)
                steps.append(with_wrapped_bodies(eqn))
                if eqn.primitive in REDUCERS and (reason := obstacle(eqn)):
                    log.never_run(eqn, reason)
            continue
        outputs = {x: eqns[i] for i in group for x in eqns[i].outvars if x in wanted}
        if needed := _needed(eqns, group, outputs, dead, again):
            made = {x for eqn in needed for x in eqn.outvars}
            inputs = {x: eqn for eqn in needed for x in variables_in(eqn.invars) if x not in made}
            exits = exits_for(outputs, why_it_leaves, bounds.least)
            wanted |= {x: eqn for x, eqn in inputs.items() if x not in wanted}
            body = assembled(list(inputs), list(map(with_wrapped_bodies, needed)), list(outputs))
            fixed = frozenset(i for i, x in enumerate(inputs) if is_fixed(x))
            steps.append(_run(body, Options(options.max_bytes, exits, options.steps, fixed)))
    return with_equations(maybe_closed, steps[::-1])


def _needed(
    eqns: Sequence[Eqn],
    group: Sequence[int],
    outputs: Collection[core.Var],
    dead: Collection[int],
    again: _Again,
) -> list[Eqn]:
    """The equations of the run that gives `outputs`: its own, and those that it computes again."""
    if not again.makers:
        return [eqns[number] for number in group]
    makers = {x: number for number in group for x in eqns[number].outvars}
    ends = [*map(makers.__getitem__, outputs), *(number for number in group if number in dead)]

    def before(number: int) -> Iterable[int]:
        found = (makers.get(x, again.makers.get(x)) for x in variables_in(eqns[number].invars))
        return (number for number in found if number is not None)

    while True:
        needed, count = flood(ends, before), len(makers)
        for ops, values in again.companions:
            makers |= {} if needed.isdisjoint(ops) else values
        if len(makers) == count:
            return [eqns[number] for number in sorted(needed)]


def _run(jaxpr: core.Jaxpr, options: Options) -> Eqn:
    # Scopes and metadata stay with its equations. The run takes only their line and their mesh.
    like = jaxpr.eqns[0]
    source = like.source_info.replace(name_stack=like.source_info.name_stack[:0])
    with like.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    params = {"jaxpr": jaxpr, "options": options}
    with jax.sharding.use_abstract_mesh(mesh):
        return core.new_jaxpr_eqn(
            jaxpr.invars, jaxpr.outvars, run_p, params, core.no_effects, source
        )
