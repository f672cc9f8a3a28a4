"""Running a straight-line program as its platform is best served: in tiles, with planned sums."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir, partial_eval

from .._arrays.sharding import is_whole
from .._arrays.wide import wide_enough_for
from .._compat import library_may_read
from .._cpu import tiles as cpu
from .._cpu.sum_plan import MIN_RUN
from .._jaxpr.duplicates import without_duplicates
from .._jaxpr.equations import assembled
from .._jaxpr.graph import Op, Value, top_of
from .._jaxpr.inlining import inlined
from .._jaxpr.parameters import Eqn, types_in
from .._jaxpr.primitives import CUSTOM_CALLS
from . import log
from .bounds import Bounds, bounds_for
from .decisions import SHARDED, Decision, other_chains
from .emit.blocks import Reduce, Style, plain_reduce
from .emit.tiles import run_nest
from .planner import Schedule, scheduled
from .products import with_matmuls
from .runs import opens
from .signatures import SIGNATURES
from .sums import planned
from .terms import Terms


def _for_floats(tuned: Reduce) -> Reduce:
    def reduce(name: str, x: jax.Array, axes: tuple[int, ...], steps: int) -> jax.Array:
        suits = jnp.issubdtype(x.dtype, jnp.floating) and name != "prod"
        return (tuned if suits else plain_reduce)(name, x, axes, steps)

    return reduce


CPU = Style(cpu.MAX_SPLIT, MIN_RUN, _for_floats(cpu.reduce_floats), True)
CPU_LONG_ROWS = Style(1, MIN_RUN, _for_floats(cpu.reduce_long_rows), True)
ACCELERATOR = Style(1, 1, plain_reduce, False)
"""GPU and TPU compilers choose layouts themselves, so their tiles keep the program's axis order."""


class _Origin(NamedTuple):
    """What is known of an argument from the operation that gives it."""

    is_stored: bool
    library_may_read: bool


def _is_stored(operand: Any) -> bool:
    stores = "stablehlo.dot_general", "stablehlo.while", "stablehlo.optimization_barrier"
    return isinstance(operand.owner, ir.Block) or operand.owner.name in stores


def lower(
    context: mlir.LoweringRuleContext, *operands: Any, jaxpr: core.Jaxpr, terms: Terms
) -> Any:
    """One rule for all platforms: JAX cannot export several rules that it may not cache."""

    def is_call(eqn: Eqn) -> bool:
        return eqn.primitive in CUSTOM_CALLS or opens(eqn, terms.max_bytes)

    def run(style: Style, *arguments: Any) -> Sequence[Any]:
        outputs = [True] * len(jaxpr.outvars)
        flat, _ = partial_eval.dce_jaxpr(inlined(jaxpr, is_call), outputs, instantiate=True)
        bounds = bounds_for(terms.max_bytes, style is CPU)
        if all(is_whole(context, aval) for aval in (*context.avals_in, *context.avals_out)):
            origins = [_Origin(_is_stored(x), library_may_read(context, x)) for x in operands]
            flat = with_matmuls(flat, bounds.least) if style is CPU else flat
            return _run(flat, arguments, style, bounds, origins, terms)
        if log.is_on():
            decisions = scheduled(top_of(flat), bounds).decisions
            log.tell((x._replace(cause=x.cause or SHARDED, tile=None) for x in decisions), terms)
        return jax.core.eval_jaxpr(jaxpr, (), *arguments)

    on_cpu, elsewhere = partial(run, CPU), partial(run, ACCELERATOR)
    platforms = set(context.platforms or context.module_context.platforms)
    fn: Callable[..., Any] = on_cpu if "cpu" in platforms else elsewhere
    if platforms > {"cpu"}:
        fn = partial(lax.platform_dependent, cpu=on_cpu, default=elsewhere)
    with wide_enough_for(types_in(jaxpr)):
        return mlir.lower_fun(fn, multiple_results=True)(context, *operands)


def _run(
    held: Any,
    arguments: Sequence[Any],
    style: Style,
    bounds: Bounds,
    origins: list[_Origin],
    terms: Terms,
) -> list[Any]:
    scope = top_of(without_duplicates(held, SIGNATURES))
    inputs = list(zip(scope.inputs, origins, strict=True))
    schedule = scheduled(scope, bounds, {x for x, origin in inputs if not origin.is_stored})
    if log.is_on():
        log.tell(_decisions(schedule, bounds, terms), terms)
    given = *getattr(held, "consts", ()), *arguments
    values = dict(zip((*scope.constants, *scope.inputs), given, strict=True))

    def read(value: Value) -> Any:
        return jnp.asarray(value.var.val, value.dtype) if value.is_literal else values[value]

    in_memory = {x for x, origin in inputs if origin.library_may_read}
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
            values |= run_nest(step, schedule, CPU_LONG_ROWS if long else style, read)
    return list(map(read, scope.outputs))


def _decisions(schedule: Schedule, bounds: Bounds, terms: Terms) -> list[Decision]:
    others = other_chains(schedule.stored_by(), schedule.decisions, bounds.tile, terms)
    return [*schedule.decisions, *others]


def _plainly(ops: list[Op], eqns: list[Eqn], values: dict[Value, Any]) -> dict[Value, Any]:
    """Runs `eqns`, which stand for `ops`, on whole arrays. Gives the results that are read."""
    inputs = list(dict.fromkeys(x for op in ops for x in op.operands if x in values))
    outputs = [value for op in ops for value in op.results if value.readers]
    jaxpr = assembled([x.var for x in inputs], eqns, [x.var for x in outputs])
    results = jax.core.eval_jaxpr(jaxpr, (), *map(values.get, inputs))
    return dict(zip(outputs, results, strict=True))
