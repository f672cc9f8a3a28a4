"""Running a straight-line program as its platform is best served: in tiles, with planned sums."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir, partial_eval

from .._arrays.sharding import is_whole
from .._arrays.wide import wide_enough_for
from .._compat import library_may_read
from .._cpu import tiles as cpu
from .._cpu.sum_plan import MIN_RUN
from .._jaxpr.duplicates import without_duplicates
from .._jaxpr.equations import assembled
from .._jaxpr.graph import Op, Scope, Value, top_of
from .._jaxpr.inlining import inlined, is_plain_call
from .._jaxpr.parameters import Eqn, types_in
from .._jaxpr.primitives import CUSTOM_CALLS
from . import log
from .blocks import Reduce, Style, plain_reduce
from .bounds import Bounds, bounds_for
from .loops import Loop
from .products import with_matmuls
from .runs import is_run
from .schedule import Schedule, Slab, Untileable
from .signatures import SIGNATURES
from .sums import planned


def _for_floats(tuned: Reduce) -> Reduce:
    def reduce(name: str, x: jax.Array, axes: tuple[int, ...], steps: int) -> jax.Array:
        suits = jnp.issubdtype(x.dtype, jnp.floating) and name != "prod"
        return (tuned if suits else plain_reduce)(name, x, axes, steps)

    return reduce


CPU = Style(cpu.MAX_SPLIT, MIN_RUN, _for_floats(cpu.reduce_floats))
CPU_LONG_ROWS = Style(1, MIN_RUN, _for_floats(cpu.reduce_long_rows))
ACCELERATOR = Style(1, 1, plain_reduce)
"""GPU and TPU compilers choose layouts themselves, so their tiles keep the program's axis order."""


def lower(
    context: mlir.LoweringRuleContext, *operands: Any, jaxpr: core.Jaxpr, max_bytes: int | None
) -> Any:
    """One rule for all platforms: JAX cannot export several rules that it may not cache."""

    def opens(eqn: Eqn) -> bool:
        return is_plain_call(eqn) or eqn.primitive in CUSTOM_CALLS or is_run(eqn, max_bytes)

    def run(style: Style, *arguments: Any) -> Sequence[Any]:
        outputs = [True] * len(jaxpr.outvars)
        flat, _ = partial_eval.dce_jaxpr(inlined(jaxpr, opens), outputs, instantiate=True)
        bounds = bounds_for(max_bytes, style is CPU)
        if all(is_whole(context, aval) for aval in (*context.avals_in, *context.avals_out)):
            stored = [library_may_read(context, x) for x in operands]
            flat = with_matmuls(flat, bounds.least) if style is CPU else flat
            return _run(flat, arguments, style, bounds, stored)
        if log.is_on():
            log.sharded(_scheduled(top_of(flat), bounds))
        return jax.core.eval_jaxpr(jaxpr, (), *arguments)

    on_cpu, elsewhere = partial(run, CPU), partial(run, ACCELERATOR)
    platforms = set(context.platforms or context.module_context.platforms)
    fn: Callable[..., Any] = on_cpu if "cpu" in platforms else elsewhere
    if platforms > {"cpu"}:
        fn = partial(lax.platform_dependent, cpu=on_cpu, default=elsewhere)
    with wide_enough_for(types_in(jaxpr)):
        return mlir.lower_fun(fn, multiple_results=True)(context, *operands)


def _scheduled(scope: Scope, bounds: Bounds) -> Schedule:
    """A value that turns out to be untileable, also with other cuts before it, is stored."""
    stored: list[Value] = []
    avoided: dict[Value, Slab] = {}
    while True:
        try:
            return Schedule(scope, bounds, stored, set(avoided.values()))
        except Untileable as error:
            if untried := {slab.value: slab for slab in error.fixed if slab.value not in avoided}:
                avoided |= untried
                continue
            avoided = {}
            for value in error.values:
                log.left_alone(value, error.reason)
            stored += error.values


def _run(
    held: Any, arguments: Sequence[Any], style: Style, bounds: Bounds, stored: list[bool] | None
) -> list[Any]:
    """`stored` says which arguments lie in memory in full. It is `None` inside another tile."""
    nested = stored is None
    scope = top_of(without_duplicates(held, SIGNATURES))
    schedule = _scheduled(scope, bounds)
    if not nested:
        log.stored(schedule)
    given = *getattr(held, "consts", ()), *arguments
    values = dict(zip((*scope.constants, *scope.inputs), given, strict=True))

    def read(value: Value) -> Any:
        return jnp.asarray(value.var.val, value.dtype) if value.is_literal else values[value]

    def tile(closed: Any, arguments: Sequence[Any]) -> list[Any]:
        return _run(inlined(closed, is_plain_call), arguments, style, bounds, None)

    in_memory = set(itertools.compress(scope.inputs, stored or ()))
    plain: list[Op] = []
    for step in (*schedule.steps, None):
        if isinstance(step, Op):
            plain.append(step)
            continue
        eqns = [planned(op, in_memory) if style is CPU else op.eqn for op in plain]
        values |= _plainly(plain, eqns, values)
        plain = []
        if step:
            long = style is CPU and step.region.has_long_rows
            loop = Loop(step, schedule, CPU_LONG_ROWS if long else style, read)
            if not nested:
                log.tiled(loop)
            values |= loop.run(tile)
    return list(map(read, scope.outputs))


def _plainly(ops: list[Op], eqns: list[Eqn], values: dict[Value, Any]) -> dict[Value, Any]:
    """Runs `eqns`, which stand for `ops`, on whole arrays. Gives the results that are read."""
    inputs = list(dict.fromkeys(x for op in ops for x in op.operands if x in values))
    outputs = [value for op in ops for value in op.results if value.readers]
    jaxpr = assembled([x.var for x in inputs], eqns, [x.var for x in outputs])
    results = jax.core.eval_jaxpr(jaxpr, (), *map(values.get, inputs))
    return dict(zip(outputs, results, strict=True))
