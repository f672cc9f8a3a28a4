"""Running a straight-line program as its platform is best served: in tiles, with planned sums."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

from .._arrays.primitives import as_sum_to_shape, sum_p
from .._arrays.sharding import is_whole
from .._compat import open_jaxpr
from .._cpu import tiles as cpu
from .._jaxpr.equations import assembled
from .._jaxpr.graph import Op, top_of, Scope, Value
from .._jaxpr.inlining import inlined, is_plain_call, without_repeats
from .._jaxpr.parameters import Eqn, name_of
from . import log
from .blocks import Style, plain_reduce
from .loops import Loop
from .runs import CUSTOM_CALLS, is_run
from .schedule import Pass, Schedule, Untileable
from .signatures import SIGNATURES


def _reduce_on_cpu(name: str, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    tuned = jnp.issubdtype(x.dtype, jnp.floating) and name != "prod"
    return (cpu.reduce_floats if tuned else plain_reduce)(name, x, axes)


CPU = Style(cpu.MAX_BYTES, cpu.MAX_SPLIT, cpu.MIN_RUN, _reduce_on_cpu)
ACCELERATOR = Style(2**30, 1, 1, plain_reduce)
"""Their compilers choose layouts themselves."""


def lower(style: Style, context: mlir.LoweringRuleContext, *operands: Any, jaxpr: core.Jaxpr, max_bytes: int | None) -> Any:
    def opens(eqn: Eqn) -> bool:
        return is_plain_call(eqn) or name_of(eqn) in CUSTOM_CALLS or is_run(eqn, max_bytes)

    bound = max_bytes or style.max_bytes
    unsharded = all(is_whole(context, aval) for aval in (*context.avals_in, *context.avals_out))

    def run(*arguments: Any) -> Sequence[Any]:
        flat = inlined(jaxpr, opens)
        if unsharded:
            return _run(flat, arguments, style, bound)
        log.sharded(_scheduled(top_of(flat), bound))
        return jax.core.eval_jaxpr(jaxpr, (), *arguments)

    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _scheduled(scope: Scope, bound: int) -> Schedule:
    stored: list[Value] = []
    while True:
        try:
            return Schedule(scope, bound, stored)
        except Untileable as error:
            log.no_axis(error.values)
            stored += error.values


def _run(held: Any, arguments: Sequence[Any], style: Style, bound: int, nested: bool = False) -> list[Any]:
    scope = top_of(without_repeats(held, SIGNATURES))
    schedule = _scheduled(scope, bound)
    if not nested:
        log.stored(schedule)
    given = *getattr(held, "consts", ()), *arguments
    values = dict(zip((*scope.constants, *scope.inputs), given, strict=True))

    def read(value: Value) -> Any:
        return jnp.asarray(value.var.val, value.dtype) if value.is_literal else values[value]

    def tile(closed: Any, arguments: Sequence[Any]) -> list[Any]:
        return _run(inlined(closed, is_plain_call), arguments, style, bound, nested=True)

    for is_pass, steps in itertools.groupby(schedule.steps, lambda step: isinstance(step, Pass)):
        if is_pass:
            for step in steps:
                loop = Loop(step, schedule, style, read)
                if not nested:
                    log.tiled(loop)
                values |= loop.run(tile)
        else:
            values |= _plainly(list(steps), values, style is CPU and not nested)
    return list(map(read, scope.outputs))


def _plainly(ops: list[Op], values: dict[Value, Any], plans_sums: bool) -> dict[Value, Any]:
    inputs = list(dict.fromkeys(x for op in ops for x in op.operands if x in values))
    outputs = [value for op in ops for value in op.results if value.readers]
    eqns = [_planned(op) if plans_sums else op.eqn for op in ops]
    jaxpr = assembled([x.var for x in inputs], eqns, [x.var for x in outputs])
    results = jax.core.eval_jaxpr(jaxpr, (), *map(values.get, inputs))
    return dict(zip(outputs, results, strict=True))


def _planned(op: Op) -> Eqn:
    params = as_sum_to_shape(op.eqn) if op.name == "reduce_sum" else None
    if params is None or not jnp.issubdtype(op.results[0].dtype, jnp.floating):
        return op.eqn
    return op.eqn.replace(primitive=sum_p, params=params | {"dtype": op.results[0].dtype})
