"""Wrapping each straight run of a program's equations in one primitive.

Tiles depend on the platform, on the mesh and on the shapes after `vmap`, which only the lowering
knows. So a run waits inside `run_p` until then. Control flow and effects stand between the runs,
and a virtual value never passes from one run to the next: each computes it again.

Every program that is given to `fast` comes through here, so this works on bare equations, by their
numbers, and builds no graph unless something may be tiled.
"""

from collections import ChainMap
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from ..._compat import open_jaxpr
from ..._jaxpr.equations import assembled, dead_in, depending_on, variables_in, with_equations
from ..._jaxpr.graph import Op, Scope, Value, top_of
from ..._jaxpr.inlining import inlined
from ..._jaxpr.parameters import Eqn, replaced
from ..._jaxpr.primitives import primitives, run_p
from ..._jaxpr.wiring import bodies_of
from ..analysis.bulk import bulk_signature, is_worth_cutting
from ..analysis.precheck import fits_a_run, is_large, obstacle, precheck
from ..analysis.rules import depth_of, is_deep
from ..analysis.signatures import BULK, REDUCERS, is_move
from ..options import Options, Setting, early_setting, exits_for
from ..pipeline import prepared
from ..remat.inputs import fixed_in, repeats_of
from ..remat.recipes import Rematerialised, makers_behind, makers_of, rematerialised_in
from ..report import log
from ..report.decisions import RETURNED, SAVED, at
from ..rewrites.expansions import to_expand_for

_MATMULS = primitives("dot_general conv_general_dilated")


def _rematerialised(
    scope: Scope,
    setting: Setting,
    dead: Collection[int],
    after: Collection[core.Var],
    loops: Collection[Op],
) -> Rematerialised:
    """`after` has the variables that follow from a late input. The `loops` go inside runs."""
    bounds, ops, options = setting.target.bounds, scope.ops, setting.options
    cut = {*loops, *(op for op in ops if op.primitive in BULK and bulk_signature(op, bounds))}
    late = {op for op in ops if any(x.var in after for x in op.results)}
    spared = {(x, ops[number]) for number in dead for x in ops[number].operands}
    spared |= {(x, op) for op in ops for x in to_expand_for(op, bounds)}
    return rematerialised_in(
        scope, bounds, spared, cut, options.fixed, late, options.is_checkpointed
    )


def _residuals(remat: Rematerialised, after: Collection[core.Var]) -> int:
    """The least that stock JAX holds: the virtual results and operands of the forward matmuls.

    A gradient can take the place of one of them, unless another is still needed, as in attention,
    or unless it is the scatter of a gather.
    """

    def is_multiplied(x: Value) -> bool:
        return any(is_deep(depth_of(op)) for op in (x.op, *x.reader_ops) if is_forward(op))

    def is_forward(op: Op) -> bool:
        return op.results[0].var not in after

    forward = [x for x, op in remat.again.items() if is_forward(op) and not is_move(op)]
    sizes = [x.nbytes for x in forward if is_multiplied(x)]
    tables = (x.nbytes for x in forward if any(y.primitive is lax.gather_p for y in x.reader_ops))
    gradient = max([min(sizes) if sizes[1:] else 0, *tables])
    return sum(sizes) + gradient if sizes else 0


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
    eqns, after, dead = jaxpr.eqns, depending_on(jaxpr, late), dead_in(jaxpr)
    scope = top_of(maybe_closed) if may_tile else None
    loops = [op for op in scope.ops if is_worth_cutting(op, bounds, after)] if scope else []
    inside = {id(op.eqn) for op in loops}
    remat = _rematerialised(scope, setting, dead, after, loops) if scope else Rematerialised({}, [])
    again = {x.var for x in remat.again}
    is_fixed = fixed_in(jaxpr, options.fixed)
    residuals = max(options.residuals, options.steps * _residuals(remat, after) if after else 0)

    def stands_alone(eqn: Eqn) -> bool:
        if matmuls_apart and eqn.primitive in _MATMULS:
            arrays = variables_in((*eqn.invars, *eqn.outvars))
            if again.isdisjoint(x for x in arrays if is_large(x, bounds.least)):
                return True
        return not (fits_a_run(eqn) or id(eqn) in inside)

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
    saved: set[core.Var] = set()

    def why_it_leaves(var: core.Var, maker: Eqn) -> str:
        if (reader := wanted[var]) is None:
            return f"is a result of {at(owner)}" if owner else options.exit_of(maker) or RETURNED
        if not fits_a_run(reader):
            return f"is read whole by {at(reader)}"
        return (
            SAVED if var in saved else f"is read by {at(reader)}, after control flow or an effect"
        )

    def with_wrapped_bodies(eqn: Eqn) -> Eqn:
        if checked.is_straight or eqn.primitive is run_p or not (bodies := bodies_of(eqn)):
            return eqn
        params = eqn.params
        for body in bodies:
            steps, fixed = repeats_of(eqn, body, is_fixed)
            steps, is_checkpointed = options.steps * steps, _saves_nothing(eqn)
            inner = Options(options.max_bytes, (), steps, fixed, residuals, is_checkpointed)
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
        needed = [eqns[i] for i in group]
        if scope and again:
            needed = _needed([scope.ops[i] for i in group], outputs, dead, remat)
        if needed:
            made = {x for eqn in needed for x in eqn.outvars}
            inputs = {x: eqn for eqn in needed for x in variables_in(eqn.invars) if x not in made}
            exits = exits_for(outputs, why_it_leaves, bounds.least)
            wanted |= {x: eqn for x, eqn in inputs.items() if x not in wanted}
            saved |= set() if after.isdisjoint(made) else inputs.keys() - after
            body = assembled(list(inputs), list(map(with_wrapped_bodies, needed)), list(outputs))
            fixed = frozenset(i for i, x in enumerate(inputs) if is_fixed(x))
            own = options._replace(exits=exits, fixed=fixed, residuals=residuals)
            steps.append(_run(body, own))
    return with_equations(maybe_closed, steps[::-1])


def _saves_nothing(eqn: Eqn) -> bool:
    policy = eqn.params.get("policy")
    is_bare = policy is None or policy is jax.checkpoint_policies.nothing_saveable
    return eqn.primitive in primitives("remat2") and is_bare


def _needed(
    group: Sequence[Op], outputs: Collection[core.Var], dead: Collection[int], remat: Rematerialised
) -> list[Eqn]:
    """The equations of the run that gives `outputs`: its own, and those that it computes again."""
    makers = {x: op for op in group for x in op.results}
    ends = [op for op in group if op.number in dead or any(x.var in outputs for x in op.results)]
    while True:
        needed, count = makers_behind(ends, ChainMap(makers, remat.again)), len(makers)
        for ops, values in remat.companions:
            makers |= {} if ops.isdisjoint(needed) else makers_of(values)
        if len(makers) == count:
            return [op.eqn for op in needed]


def _run(jaxpr: core.Jaxpr, options: Options) -> Eqn:
    # Scopes and metadata stay with its equations. The run takes only their line and their mesh.
    like = jaxpr.eqns[0]
    source = like.source_info.replace(name_stack=like.source_info.name_stack[:0])
    with like.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    ends, params = (jaxpr.invars, jaxpr.outvars), {"jaxpr": jaxpr, "options": options}
    with jax.sharding.use_abstract_mesh(mesh):
        return core.new_jaxpr_eqn(*ends, run_p, params, core.no_effects, source)
