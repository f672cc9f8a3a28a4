"""How a run behaves inside `jax.checkpoint`: the policy is asked about each of its equations.

It is overruled for a virtual value that is too large to store, and for the companions of a tie.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from ..._compat import closed_jaxpr, open_jaxpr
from ..._internals import has_checkpoint_policy
from ..._jaxpr.equations import variables_in
from ..._jaxpr.graph import top_of
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import run_p
from ..analysis.precheck import precheck
from ..options import early_setting, exits_for
from ..remat.recipes import makers_of, rematerialised_in
from ..report.decisions import SAVED
from ..targets.target import Bounds
from .runs import wrapped


def _overruled(policy: Callable[..., Any], jaxpr: core.Jaxpr, bounds: Bounds) -> Any:
    """A policy is told only a primitive and its operands' types, so those stand for an equation."""
    if not precheck(jaxpr).may_tile(bounds):
        return policy
    remat = rematerialised_in(top_of(jaxpr), bounds)
    large = (value for value in remat.again if value.footprint > bounds.kept)
    ops = makers_of([*large, *(x for each in remat.companions for x in each.values)]).values()
    unsaved = {(op.eqn.primitive, *(x.var.aval for x in op.operands)) for op in ops}

    def overruled(*equation: Any, **params: Any) -> Any:
        return equation not in unsaved and policy(*equation, **params)

    return overruled


def split_by_policy(policy: Callable[..., Any], unknown: Any, needed: Any, eqn: Eqn) -> Any:
    """Into a run for the forward pass and one for the backward pass, as JAX splits a call."""
    jaxpr, options = eqn.params["jaxpr"], eqn.params["options"]
    bounds = early_setting(options._replace(steps=1)).target.bounds
    call_p = core.primitives.closed_call_p
    call = eqn.replace(primitive=call_p, params={"call_jaxpr": closed_jaxpr(jaxpr)})
    rule: Any = partial_eval.partial_eval_jaxpr_custom_rules[call_p]
    forward, backward, *rest = rule(_overruled(policy, jaxpr, bounds), unknown, needed, call)

    def as_run(half: Eqn) -> Eqn:
        body = open_jaxpr(half.params["call_jaxpr"])
        results = set(variables_in(body.outvars)).difference(variables_in(jaxpr.outvars))
        saved = {x: eqn for eqn in body.eqns for x in eqn.outvars if x in results}
        exits = options.exits + exits_for(saved, lambda *_: SAVED, bounds.least)
        own = options._replace(exits=exits, fixed=frozenset())
        return half.replace(primitive=run_p, params={"jaxpr": body, "options": own})

    return as_run(forward), as_run(backward), *rest


def bind(trace: Any, operands: Any, avals: Any, params: dict[str, Any]) -> Any:
    """With the flag `jax_remat3`, a trace applies the policy, to the matmuls that it is sent."""
    if has_checkpoint_policy(trace):
        jaxpr = wrapped(params["jaxpr"], params["options"], matmuls_apart=True)
        if any(eqn.primitive is not run_p for eqn in jaxpr.eqns):
            with core.set_current_trace(trace):
                return jax.core.eval_jaxpr(jaxpr, (), *operands)
    return core.Primitive.bind_with_trace(run_p, trace, operands, avals, params)
