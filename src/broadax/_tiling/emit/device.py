"""Lowering a run on one device: in tiles, or as it is."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

from ..._compat import library_may_read, lowered_as_it_is
from ..._jaxpr.equations import assembled, with_equations
from ..._jaxpr.graph import Op, Scope, Value, top_of
from ..._jaxpr.parameters import Eqn
from ..analysis.precheck import precheck
from ..ir.jobs import Tensor
from ..ir.loops import Nest
from ..markers import retried_p, scale_p
from ..options import Setting
from ..report.decisions import FASTER, Decision
from ..schedule.search import Schedule
from .attempts import attempted
from .nests import run_nest
from .sums import planned

Rule: TypeAlias = Callable[..., Sequence[Any]]
"""From a lowering's context and MLIR's operands, to MLIR's results."""
Equations: TypeAlias = Callable[[Iterable[Op]], list[Eqn]]
_IN_MEMORY = "stablehlo.dot_general", "stablehlo.while", "stablehlo.optimization_barrier"


class Run(NamedTuple):
    """A run that is being lowered for one platform. Its `operands` are MLIR's values."""

    context: mlir.LoweringRuleContext
    operands: Sequence[Any]
    jaxpr: core.Jaxpr
    setting: Setting

    @property
    def may_tile(self) -> bool:
        return precheck(self.jaxpr).may_tile(self.setting.target.bounds)

    @property
    def plans_sums(self) -> bool:
        return self.setting.has_library and precheck(self.jaxpr).has_sums

    def fusible_inputs(self) -> set[int]:
        """The numbers of those that XLA may compute where they are read, and never store."""
        made = ((i, x.owner) for i, x in enumerate(self.operands))
        return {i for i, op in made if not (isinstance(op, ir.Block) or op.name in _IN_MEMORY)}

    def equations(self, scope: Scope, decisions: Iterable[Decision]) -> Equations:
        """Gives what to run for the operations of `scope` that are not in a nest."""
        if not self.plans_sums:
            return lambda ops: [op.eqn for op in ops]
        inputs = zip(scope.inputs, self.operands, strict=True)
        in_memory = {x for x, operand in inputs if library_may_read(self.context, operand)}
        alone = {op.eqn.outvars[0] for x in decisions if x.cause == FASTER for op in x.ops}
        room = self.setting.target.bounds.room
        return lambda ops: [eqn for op in ops for eqn in planned(op, in_memory, room, alone)]


def evaluating(jaxpr: core.Jaxpr) -> Rule:
    return mlir.lower_fun(partial(jax.core.eval_jaxpr, jaxpr, ()))


def untiled(run: Run, flat: core.Jaxpr, decisions: Iterable[Decision] = ()) -> Rule:
    """`flat` still has its duplicates, so XLA stores just what it would without `fast`."""
    jaxpr = flat if run.may_tile and run.setting.has_library else run.jaxpr
    if run.plans_sums:
        scope = top_of(flat)
        jaxpr = with_equations(flat, run.equations(scope, decisions)(scope.ops))
    if not precheck(run.jaxpr).is_straight:
        return evaluating(jaxpr)
    return lambda context, *operands: lowered_as_it_is(context, jaxpr, operands)


class OnOneDevice:
    """Emits a schedule. `OnMesh` has the same attributes."""

    def __init__(self, run: Run, schedule: Schedule) -> None:
        self._run, self._schedule = run, schedule
        self.decisions, self.has_tiles = schedule.decisions, bool(schedule.tilings)
        self.lower: Rule = mlir.lower_fun(self._traced)

    def _traced(self, *arguments: Any) -> list[Any]:
        scope, schedule = self._schedule.scope, self._schedule
        values = dict(zip(scope.inputs, arguments, strict=True))
        equations = self._run.equations(scope, self.decisions)

        def run(nest: Nest, given: dict[Value, Any]) -> dict[Tensor, jax.Array]:
            known = ChainMap(given, values)
            return run_nest(nest, schedule.target, lambda x: known[x.value])

        for is_plain, alike in groupby(schedule.steps, lambda x: isinstance(x, Op)):
            steps: list[Any] = list(alike)
            if is_plain:
                steps = [op for op in steps if op.primitive not in (scale_p, retried_p)]
                values |= _plainly(steps, equations(steps), values)
            for nest in () if is_plain else steps:
                made = attempted(nest, partial(run, nest))
                values |= {x: array.reshape(x.shape) for x, array in made.items()}
        values |= {x: jnp.asarray(x.var.val, x.dtype) for x in scope.outputs if x.is_literal}
        return [values[x] for x in scope.outputs]


def _plainly(ops: list[Op], eqns: list[Eqn], values: dict[Value, Any]) -> dict[Value, Any]:
    """Runs `eqns`, which stand for `ops`, on whole arrays. Gives the results that are read."""
    inputs = list(dict.fromkeys(x for op in ops for x in op.operands if x in values))
    outputs = [value for op in ops for value in op.results if value.readers]
    jaxpr = assembled([x.var for x in inputs], eqns, [x.var for x in outputs])
    results = jax.core.eval_jaxpr(jaxpr, (), *map(values.get, inputs))
    return dict(zip(outputs, results, strict=True))
