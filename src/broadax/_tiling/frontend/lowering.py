"""Lowering a run: once for each platform that the program is lowered for."""

from functools import partial
from typing import Any

from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from ..._arrays.sharding import device_count, is_whole
from ..._arrays.wide import wide_if
from ..analysis.precheck import precheck
from ..emit.device import Run
from ..options import Options, Setting
from ..pipeline import lowered
from ..targets import target_for
from .runs import wrapped

_branch_p = core.Primitive("broadax_branch")
"""Has the results of a `Rule`. It lets `lax.platform_dependent` choose among them."""
_branch_p.multiple_results = True
_branch_p.def_abstract_eval(lambda *_, rule, avals: avals)
mlir.register_lowering(_branch_p, lambda *args, rule, avals: rule(*args), cacheable=False)


def lower(
    context: mlir.LoweringRuleContext, *operands: Any, jaxpr: core.Jaxpr, options: Options
) -> Any:
    """One rule for all platforms: JAX cannot export several rules that it may not cache."""
    platforms = list(dict.fromkeys(context.platforms or context.module_context.platforms))
    avals = {*context.avals_in, *context.avals_out}
    devices = None if all(is_whole(context, aval) for aval in avals) else device_count(context)
    settings = [Setting(options, target_for(x, options.max_bytes), devices) for x in platforms]
    with wide_if(precheck(jaxpr).is_wide):
        rules = [lowered(Run(context, operands, jaxpr, x), wrapped) for x in settings]
        if len(rules) == 1:
            return rules[0](context, *operands)
        branch = partial(_branch_p.bind, avals=tuple(context.avals_out))
        each = {x: partial(branch, rule=rule) for x, rule in zip(platforms, rules, strict=True)}
        choice = partial(lax.platform_dependent, **each)
        return mlir.lower_fun(choice)(context, *operands)
