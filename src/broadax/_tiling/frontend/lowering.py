"""Running a straight-line program as its platform is best served: in tiles, with planned sums."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir, partial_eval

from ..._arrays.sharding import device_count, is_whole
from ..._arrays.wide import wide_if
from ..._compat import library_may_read, lowered_as_it_is
from ..._jaxpr.duplicates import without_duplicates
from ..._jaxpr.equations import assembled, with_equations
from ..._jaxpr.graph import Op, Scope, Value, top_of
from ..._jaxpr.inlining import inlined
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import CUSTOM_CALLS
from ..analysis.precheck import precheck
from ..analysis.signatures import SIGNATURES
from ..emit.attempts import attempted, has_its_attempts
from ..emit.nests import run_nest
from ..emit.sums import planned
from ..ir.jobs import Tensor
from ..ir.loops import Nest
from ..markers import retried_p, scale_p
from ..mesh.shard_maps import OnMesh
from ..options import Options
from ..remat.crossings import without_idle_pins
from ..report import log
from ..report.decisions import UNSEEN, Decision, other_chains
from ..rewrites.expansions import without_functions
from ..rewrites.factors import with_late_factors, with_shared_powers
from ..rewrites.masks import with_masks
from ..rewrites.products import with_matmuls
from ..rewrites.rankings import with_top_k
from ..rewrites.scatters import with_neutral_tables
from ..rewrites.slices import with_early_slices
from ..rewrites.solvers import with_expansions
from ..schedule.search import FASTER, Schedule, scheduled
from ..targets import target_for
from ..targets.target import Bounds, Target
from .runs import opens, wrapped

Rule = Callable[..., Sequence[Any]]
"""From a lowering's context and MLIR's operands, to MLIR's results."""

_branch_p = core.Primitive("broadax_branch")
"""Has the results of a `Rule`. It lets `lax.platform_dependent` choose between two."""
_branch_p.multiple_results = True
_branch_p.def_abstract_eval(lambda *_, rule, avals: avals)
mlir.register_lowering(_branch_p, lambda *args, rule, avals: rule(*args), cacheable=False)


def lower(
    context: mlir.LoweringRuleContext, *operands: Any, jaxpr: core.Jaxpr, options: Options
) -> Any:
    """One rule for all platforms: JAX cannot export several rules that it may not cache."""
    platforms = set(context.platforms or context.module_context.platforms)
    kinds = ["cpu"] * ("cpu" in platforms) + sorted(platforms - {"cpu"})[:1]
    with wide_if(precheck(jaxpr).is_wide):
        jaxpr = without_functions(jaxpr)
        rules = [
            _Run(context, operands, jaxpr, options, target_for(x, options.max_bytes)).rule()
            for x in kinds
        ]
        if len(rules) == 1:
            return rules[0](context, *operands)
        cpu, other = (
            partial(_branch_p.bind, rule=x, avals=tuple(context.avals_out)) for x in rules
        )
        choice = partial(lax.platform_dependent, cpu=cpu, default=other)
        return mlir.lower_fun(choice)(context, *operands)


def _is_stored(operand: Any) -> bool:
    """Whether XLA cannot fuse what computes `operand` into its readers."""
    stores = "stablehlo.dot_general", "stablehlo.while", "stablehlo.optimization_barrier"
    return isinstance(operand.owner, ir.Block) or operand.owner.name in stores


class _Run(NamedTuple):
    """A run that is being lowered for one platform."""

    context: mlir.LoweringRuleContext
    operands: Sequence[Any]
    jaxpr: core.Jaxpr
    options: Options
    target: Target

    @property
    def bounds(self) -> Bounds:
        return self.target.bounds

    def rule(self) -> Rule:
        checked, avals = precheck(self.jaxpr), {*self.context.avals_in, *self.context.avals_out}
        may_tile = checked.may_tile(self.bounds)
        if (
            may_tile
            and checked.has_solvers
            and (opened := with_expansions(self._flat(), self.bounds))
        ):
            return mlir.lower_fun(partial(jax.core.eval_jaxpr, wrapped(opened, self.options), ()))
        if all(is_whole(self.context, aval) for aval in avals):
            return self._on_one_device(
                may_tile, self.target.has_kernel_library and checked.has_sums
            )
        return self._on_a_mesh(may_tile)

    def _on_one_device(self, may_tile: bool, plans_sums: bool) -> Rule:
        if not (may_tile or plans_sums or log.is_on()):
            return self._plain(self.jaxpr)
        flat = self._flat()
        flat = (
            with_matmuls(flat, self.bounds.least)
            if may_tile and self.target.has_kernel_library
            else flat
        )
        alone: set[core.Var] = set()
        if may_tile or log.is_on():
            scope, schedule = self._scheduled(flat, on_mesh=False)
            self._tell(schedule, schedule.decisions, may_tile)
            stock = (op for x in schedule.decisions if x.cause == FASTER for op in x.ops)
            alone = {op.eqn.outvars[0] for op in stock}
            if may_tile and schedule.tilings:
                equation = self._planner_of_sums(scope, alone) if plans_sums else lambda op: op.eqn
                return mlir.lower_fun(partial(_in_tiles, scope, schedule, equation))
        if not plans_sums:
            return self._plain(flat if may_tile and self.target.has_kernel_library else self.jaxpr)
        # Without tiles, duplicates stay: XLA then stores just what it would without `fast`.
        scope = top_of(flat)
        return self._plain(
            with_equations(flat, list(map(self._planner_of_sums(scope, alone), scope.ops)))
        )

    def _on_a_mesh(self, may_tile: bool) -> Rule:
        if not (may_tile or log.is_on()):
            return self._plain(self.jaxpr)
        scope, schedule = self._scheduled(self._flat(), on_mesh=True)
        mesh = OnMesh(self.context, scope, schedule, self.options)
        self._tell(
            schedule, [*mesh.decisions, *(x for x in schedule.decisions if x.cause)], may_tile
        )
        return mesh.lower if may_tile and mesh.may_tile else self._plain(self.jaxpr)

    def _plain(self, jaxpr: core.Jaxpr) -> Rule:
        if precheck(self.jaxpr).is_straight:
            return lambda context, *operands: lowered_as_it_is(context, jaxpr, operands)
        return mlir.lower_fun(partial(jax.core.eval_jaxpr, jaxpr, ()))

    def _flat(self) -> core.Jaxpr:
        def is_call(eqn: Eqn) -> bool:
            return eqn.primitive in CUSTOM_CALLS or opens(eqn, self.options.max_bytes)

        flat, outputs = inlined(self.jaxpr, is_call), [True] * len(self.jaxpr.outvars)
        if flat is self.jaxpr and precheck(flat).is_straight and not log.is_on():
            return flat  # JAX has dropped its dead code already
        return without_idle_pins(partial_eval.dce_jaxpr(flat, outputs, instantiate=True)[0])

    def _scheduled(self, flat: core.Jaxpr, on_mesh: bool) -> tuple[Scope, Schedule]:
        least = self.bounds.least
        one_cpu, flat = self.target.has_kernel_library and not on_mesh, with_masks(flat, least)
        flat = with_neutral_tables(with_top_k(flat, least) if one_cpu else flat, least)
        flat = without_duplicates(with_early_slices(flat, least), SIGNATURES)
        if one_cpu:
            flat = with_shared_powers(flat, least)
            if (late := with_late_factors(flat, least)) is not flat:
                scope, schedule = self._planned(late, on_mesh)
                if has_its_attempts(scope, schedule.steps):
                    return scope, schedule
        return self._planned(flat, on_mesh)

    def _planned(self, flat: core.Jaxpr, on_mesh: bool) -> tuple[Scope, Schedule]:
        scope = top_of(flat)
        inputs = zip(scope.inputs, self.operands, strict=True)
        devices = device_count(self.context) if on_mesh else None
        unstored = {x for x, operand in inputs if not _is_stored(operand)}
        return scope, scheduled(scope, self.target, unstored, devices)

    def _tell(self, schedule: Schedule, decisions: Sequence[Decision], may_tile: bool) -> None:
        """Unless it `may_tile`, the schedule was made only for its reasons, and does not run."""
        if log.is_on():
            decisions = [x if may_tile or x.cause else Decision(*x[:2], UNSEEN) for x in decisions]
            stored = schedule.stored_by()
            others = other_chains(stored, schedule.decisions, self.bounds.tile, self.options)
            log.tell([*decisions, *others], self.options)

    def _planner_of_sums(self, scope: Scope, alone: set[core.Var]) -> Callable[[Op], Eqn]:
        inputs = zip(scope.inputs, self.operands, strict=True)
        in_memory = {x for x, operand in inputs if library_may_read(self.context, operand)}
        return partial(planned, in_memory=in_memory, room=self.bounds.room, left_alone=alone)


def _in_tiles(
    scope: Scope, schedule: Schedule, equation: Callable[[Op], Eqn], *arguments: Any
) -> list[Any]:
    """`equation` gives that of each operation outside the nests."""
    values = dict(zip(scope.inputs, arguments, strict=True))

    def read(value: Value) -> Any:
        return jnp.asarray(value.var.val, value.dtype) if value.is_literal else values[value]

    def run(nest: Nest, given: Mapping[Value, Any]) -> dict[Tensor, jax.Array]:
        def stored(x: Tensor) -> Any:
            return given[x.value] if x.value in given else read(x.value)

        return run_nest(nest, schedule, stored)

    for is_plain, group in itertools.groupby(schedule.steps, lambda x: isinstance(x, Op)):
        steps: list[Any] = list(group)
        if is_plain:
            steps = [op for op in steps if op.primitive not in (scale_p, retried_p)]
            values |= _plainly(steps, list(map(equation, steps)), values)
            continue
        for nest in steps:
            made = attempted(nest, partial(run, nest))
            values |= {x: array.reshape(x.shape) for x, array in made.items()}
    return list(map(read, scope.outputs))


def _plainly(ops: list[Op], eqns: list[Eqn], values: dict[Value, Any]) -> dict[Value, Any]:
    """Runs `eqns`, which stand for `ops`, on whole arrays. Gives the results that are read."""
    inputs = list(dict.fromkeys(x for op in ops for x in op.operands if x in values))
    outputs = [value for op in ops for value in op.results if value.readers]
    jaxpr = assembled([x.var for x in inputs], eqns, [x.var for x in outputs])
    results = jax.core.eval_jaxpr(jaxpr, (), *map(values.get, inputs))
    return dict(zip(outputs, results, strict=True))
