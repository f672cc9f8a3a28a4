"""How a run behaves under JAX's transformations: it is transformed, and wrapped again.

So a derivative that is taken outside `fast` is tiled as well as one that is taken inside.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from ..._arrays.wide import wide_enough_for, wide_if
from ..._compat import as_dce_rule, open_jaxpr, transposed
from ..._internals import checkify_as
from ..._jaxpr import equations
from ..._jaxpr.equations import outputs_reached, traced_flat, with_outputs
from ..._jaxpr.fingerprints import first_alike
from ..._jaxpr.inlining import inlined, is_plain_call
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import primitive, run_p
from ..analysis.bulk import LOOPS
from ..analysis.precheck import precheck
from ..options import Options
from . import policies
from .lowering import lower
from .runs import wrapped


def evaluate(
    closed: Any, arguments: Sequence[Any], options: Options, late: Sequence[bool] = ()
) -> list[Any]:
    jaxpr = open_jaxpr(wrapped(closed, options, late))
    return list(jax.core.eval_jaxpr(jaxpr, closed.consts, *arguments))


def _traced(fn: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return jax.make_jaxpr(lambda *flat: fn(flat))(*arguments)


def _in_its_width(rule: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*arguments: Any, jaxpr: core.Jaxpr, options: Options) -> Any:
        with wide_if(precheck(jaxpr).is_wide):
            return rule(*arguments, jaxpr=jaxpr, options=options)

    return wrapper


def _call(*operands: Any, jaxpr: core.Jaxpr, **_: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, (), *operands)


def _apply(*operands: Any, jaxpr: core.Jaxpr, options: Options) -> Any:
    """Where `debug_nans` or `debug_infs` objects, each operation runs alone, to name the cause."""
    try:
        with wide_enough_for(var.aval for var in jaxpr.invars):
            return xla.apply_primitive(run_p, *operands, jaxpr=first_alike(jaxpr), options=options)
    except FloatingPointError as error:
        found = error
    _call(*operands, jaxpr=jaxpr)
    raise found


def _checked(fn: Callable[..., Any], *operands: Any, options: Options, **_: Any) -> Any:
    """`fn` is a run's program with the checks of `checkify`, which are tiled with the rest."""
    closed, structured = traced_flat(fn, *operands)
    return structured(evaluate(closed, operands, options))


def _merged(marked: Sequence[bool], these: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with `these` in the marked places."""
    supply = iter(these)
    return [next(supply) if mark else x for mark, x in zip(marked, others, strict=True)]


def _jvp(primals: Any, tangents: Any, *, jaxpr: core.Jaxpr, options: Options) -> Any:
    """An output without a tangent gets a symbolic zero. A computed one could meet an infinity."""
    moving = [type(t) is not ad.Zero and t.dtype != jax.dtypes.float0 for t in tangents]
    count = len(primals)

    def both(flat: Sequence[Any]) -> list[Any]:
        def fn(*these: Any) -> Any:
            return jax.core.eval_jaxpr(jaxpr, (), *_merged(moving, these, flat[:count]))

        if any(eqn.primitive in LOOPS for eqn in jaxpr.eqns):  # which `jvp` would not split in two
            values, linear = jax.linearize(fn, *compress(flat, moving))
            return [*values, *linear(*flat[count:])]
        values, slopes = jax.jvp(fn, tuple(compress(flat, moving)), tuple(flat[count:]))
        return [*values, *slopes]

    arguments = [*primals, *compress(tangents, moving)]
    late = [i >= count for i in range(len(arguments))]
    closed = inlined(_traced(both, arguments), is_plain_call)
    outputs = len(jaxpr.outvars)
    moved = outputs_reached(closed, late)[outputs:]
    options = options.for_inputs([*range(count), *compress(range(count), moving)])
    results = evaluate(with_outputs(closed, [True] * outputs + moved), arguments, options, late)
    zeros = [ad.Zero(var.aval.to_tangent_aval()) for var in jaxpr.outvars]
    return results[:outputs], _merged(moved, results[outputs:], zeros)


def _without_linear_rules(jaxpr: core.Jaxpr, linear: Sequence[bool]) -> core.Jaxpr:
    """JAX drops a `custom_jvp` of linear inputs before it transposes, and 0.11 fails on one."""
    after = equations.depending_on(jaxpr, linear)

    def is_linear_call(eqn: Eqn) -> bool:
        is_call = eqn.primitive is primitive("custom_jvp_call") or is_plain_call(eqn)
        return is_call and not after.isdisjoint(equations.variables_in(eqn.invars))

    opened = inlined(jaxpr, is_linear_call)
    return jaxpr if opened.eqns == jaxpr.eqns else _without_linear_rules(opened, linear)


def _transpose(cts: Any, *operands: Any, jaxpr: core.Jaxpr, options: Options) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    fixed = [not mark for mark in linear]
    marks = zip(cts, outputs_reached(jaxpr, linear), strict=True)
    given = [type(ct) is not ad.Zero and mark for ct, mark in marks]
    needed, _ = partial_eval.dce_jaxpr(jaxpr, given, instantiate=True)
    needed, count = _without_linear_rules(needed, linear), sum(fixed)

    def back(flat: Sequence[Any]) -> Any:
        return transposed(needed, _merged(fixed, flat[:count], operands), flat[count:])

    arguments = [*compress(operands, fixed), *compress(cts, given)]
    closed = _traced(back, arguments)
    reached = outputs_reached(closed, [i >= count for i in range(len(arguments))])
    options = options.for_inputs(compress(range(len(operands)), fixed))
    results = evaluate(with_outputs(closed, reached), arguments, options)
    nothing = [None] * len(operands)
    return _merged(linear, _merged(reached, results, nothing[: len(reached)]), nothing)


def _batch(axis: Any, operands: Any, dims: Any, /, *, jaxpr: core.Jaxpr, options: Options) -> Any:
    mapped = [dim is not None for dim in dims]
    out_dims = [0 if mark else None for mark in outputs_reached(jaxpr, mapped)]
    if not any(mapped):
        return run_p.bind(*operands, jaxpr=jaxpr, options=options), out_dims
    fn = jax.vmap(
        lambda flat: jax.core.eval_jaxpr(jaxpr, (), *flat),
        (tuple(dims),),
        out_dims,
        axis_name=axis.name,
        spmd_axis_name=axis.spmd_name,
    )
    options = options._replace(residuals=axis.size * options.residuals)
    return evaluate(_traced(fn, operands), operands, options), out_dims


def _partial_eval(trace: Any, *tracers: Any, jaxpr: core.Jaxpr, options: Options) -> Any:
    """The part that is known is run now. That is how `scan` lifts constant work out of its loop."""
    split = wrapped(jaxpr, options, [not tracer.is_known() for tracer in tracers])
    values = dict(zip(split.invars, tracers, strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

    for eqn in split.eqns:
        results = trace.default_process_primitive(eqn.primitive, read(eqn.invars), eqn.params)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(split.outvars)


def _without_dead_code(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    jaxpr, needed = partial_eval.dce_jaxpr(eqn.params["jaxpr"], used)
    invars, outvars = list(compress(eqn.invars, needed)), list(compress(eqn.outvars, used))
    options = eqn.params["options"].for_inputs(compress(range(len(needed)), needed))
    new = eqn.replace(invars=invars, outvars=outvars, params={"jaxpr": jaxpr, "options": options})
    return needed, new if outvars else None


run_p.def_impl(_apply)
run_p.def_bind_with_trace(policies.bind)
run_p.def_abstract_eval(lambda *_, jaxpr, options: [var.aval for var in jaxpr.outvars])
ad.primitive_jvps[run_p] = _in_its_width(_jvp)
ad.primitive_transposes[run_p] = _in_its_width(_transpose)
batching.fancy_primitive_batchers[run_p] = _in_its_width(_batch)
partial_eval.custom_partial_eval_rules[run_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[run_p] = policies.split_by_policy
partial_eval.dce_rules[run_p] = as_dce_rule(_without_dead_code)
checkify_as(run_p, _call, _checked)
mlir.register_lowering(run_p, lower, cacheable=False)
