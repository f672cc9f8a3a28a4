"""Running a straight-line program as its platform is best served: in tiles, with planned sums."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir, partial_eval

from .._arrays.sharding import is_whole
from .._arrays.wide import wide_if
from .._compat import library_may_read, lowered_as_it_is
from .._cpu import tiles as cpu
from .._cpu.sum_plan import MIN_RUN
from .._jaxpr.duplicates import without_duplicates
from .._jaxpr.equations import assembled, with_steps
from .._jaxpr.graph import Op, Value, flood, top_of
from .._jaxpr.inlining import inlined
from .._jaxpr.parameters import Eqn
from .._jaxpr.primitives import CUSTOM_CALLS
from . import log
from .bounds import Bounds, bounds_for
from .decisions import other_chains
from .emit.blocks import Reduce, Style, plain_reduce
from .emit.tiles import run_nest
from .glance import glance_at
from .growth import maker_of
from .jobs import Tensor
from .mesh.nests import OnMesh
from .planner import scheduled
from .products import with_matmuls
from .runs import opens
from .signatures import SIGNATURES
from .slices import with_early_slices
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


def lower(
    context: mlir.LoweringRuleContext, *operands: Any, jaxpr: core.Jaxpr, terms: Terms
) -> Any:
    """One rule for all platforms: JAX cannot export several rules that it may not cache."""
    platforms = set(context.platforms or context.module_context.platforms)
    styles = [CPU] * ("cpu" in platforms) + [ACCELERATOR] * (platforms != {"cpu"})
    with wide_if(glance_at(jaxpr).is_wide):
        first, *other = (_Run(context, operands, jaxpr, terms, style) for style in styles)
        if not (other or first.tiles) and glance_at(jaxpr).is_straight:
            return lowered_as_it_is(context, first.plain(), operands)
        fn = partial(lax.platform_dependent, cpu=first, default=other[0]) if other else first
        return mlir.lower_fun(fn, multiple_results=True)(context, *operands)


def _is_stored(operand: Any) -> bool:
    """Whether XLA cannot fuse what computes `operand` into its readers."""
    stores = "stablehlo.dot_general", "stablehlo.while", "stablehlo.optimization_barrier"
    return isinstance(operand.owner, ir.Block) or operand.owner.name in stores


class _Run:
    """A run as it is planned for one platform. Calling it traces it."""

    def __init__(
        self,
        context: mlir.LoweringRuleContext,
        operands: Sequence[Any],
        jaxpr: core.Jaxpr,
        terms: Terms,
        style: Style,
    ) -> None:
        self.jaxpr, self.terms, self.style = jaxpr, terms, style
        glance, bounds = glance_at(jaxpr), bounds_for(terms.max_bytes, style.on_cpu)
        whole = all(is_whole(context, aval) for aval in {*context.avals_in, *context.avals_out})
        self.room = bounds.room
        may_tile, self.tiles = glance.may_tile(bounds), False
        self.plans_sums = whole and style.on_cpu and glance.has_sums
        if not (may_tile or self.plans_sums or log.is_on()):
            return
        flat = self._flat()
        if may_tile and style.on_cpu and whole:
            flat = self.jaxpr = with_matmuls(flat, bounds.least)
        if may_tile or log.is_on():
            self.scope = top_of(
                without_duplicates(with_early_slices(flat, bounds.least), SIGNATURES)
            )
            inputs = zip(self.scope.inputs, operands, strict=True)
            unstored = {x for x, operand in inputs if not _is_stored(operand)}
            self.schedule = scheduled(self.scope, bounds, unstored, not whole)
            self.mesh = None if whole else OnMesh(context, self.scope, self.schedule, bounds, terms)
            self.tiles = may_tile and (
                self.mesh.may_tile if self.mesh else bool(self.schedule.tilings)
            )
            self._tell(bounds)
        if self.plans_sums:
            # Without tiles, duplicates stay: XLA then stores just what it would without `fast`.
            self.scope = self.scope if self.tiles else top_of(flat)
            inputs = zip(self.scope.inputs, operands, strict=True)
            self.in_memory = {x for x, operand in inputs if library_may_read(context, operand)}

    def _flat(self) -> core.Jaxpr:
        def is_call(eqn: Eqn) -> bool:
            return eqn.primitive in CUSTOM_CALLS or opens(eqn, self.terms.max_bytes)

        flat, outputs = inlined(self.jaxpr, is_call), [True] * len(self.jaxpr.outvars)
        if flat is self.jaxpr and glance_at(flat).is_straight and not log.is_on():
            return flat  # JAX has dropped its dead code already
        return partial_eval.dce_jaxpr(flat, outputs, instantiate=True)[0]

    def _tell(self, bounds: Bounds) -> None:
        if log.is_on():
            decisions = self.schedule.decisions
            others = other_chains(self.schedule.stored_by(), decisions, bounds.tile, self.terms)
            if self.mesh:
                decisions = *self.mesh.decisions, *(x for x in decisions if x.cause)
            log.tell([*decisions, *others], self.terms)

    def _equations(self, ops: Sequence[Op]) -> list[Eqn]:
        return [planned(op, self.in_memory, self.room) if self.plans_sums else op.eqn for op in ops]

    def plain(self) -> core.Jaxpr:
        """Its program, given that it has no tiles."""
        if not self.plans_sums:
            return self.jaxpr
        return with_steps(self.scope.body.held, self._equations(self.scope.ops))

    def __call__(self, *arguments: Any) -> list[Any]:
        if not self.tiles:
            return jax.core.eval_jaxpr(self.plain(), (), *arguments)
        values = dict(zip(self.scope.inputs, arguments, strict=True))

        spare: dict[Value, Any] = {}
        """What no step computes, and yet a nest on a mesh wants whole."""

        def stored(x: Tensor) -> Any:
            return values[x.value]

        def whole(wanted: Sequence[Value]) -> list[Any]:
            def makers(xs: Iterable[Value]) -> Iterable[Op]:
                return (maker_of(x) for x in xs if x.maker and x not in values and x not in spare)

            missing = flood(makers(wanted), lambda op: makers(op.operands))
            ops, known = sorted(missing, key=lambda op: op.number), ChainMap(values, spare)
            spare.update(_plainly(ops, [op.eqn for op in ops], known) if ops else {})
            return [jnp.asarray(x.var.val, x.dtype) if x.is_literal else known[x] for x in wanted]

        for is_plain, group in itertools.groupby(self.schedule.steps, lambda x: isinstance(x, Op)):
            steps: list[Any] = list(group)
            if is_plain:
                values |= _plainly(steps, self._equations(steps), values)
                continue
            for nest in steps:
                long = self.style.on_cpu and nest.region.has_long_rows
                style = CPU_LONG_ROWS if long else self.style
                if self.mesh:
                    values |= self.mesh.run(nest, style, whole)
                else:
                    made = run_nest(nest, self.schedule, style, stored)
                    values |= {x.value: array.reshape(x.value.shape) for x, array in made.items()}
        return whole(self.scope.outputs)


def _plainly(ops: list[Op], eqns: list[Eqn], values: Mapping[Value, Any]) -> dict[Value, Any]:
    """Runs `eqns`, which stand for `ops`, on whole arrays. Gives the results that are read."""
    inputs = list(dict.fromkeys(x for op in ops for x in op.operands if x in values))
    outputs = [value for op in ops for value in op.results if value.readers]
    jaxpr = assembled([x.var for x in inputs], eqns, [x.var for x in outputs])
    results = jax.core.eval_jaxpr(jaxpr, (), *map(values.get, inputs))
    return dict(zip(outputs, results, strict=True))
