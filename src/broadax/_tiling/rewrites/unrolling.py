"""Unrolling a short loop that carries the pairs, as `searchsorted`, `interp` and `polyval` do.

What a loop carries is stored. Written out, its steps are elementwise work like any other.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._compat import open_jaxpr, scan_counts
from ..._internals import HIGH_LEVEL
from ..._jaxpr.graph import Op
from ..._jaxpr.inlining import called_as, inlined, is_plain_call
from ..._jaxpr.parameters import Eqn, primitive_of
from ..._jaxpr.primitives import CUSTOM_CALLS, primitive, primitives
from ..analysis.precheck import obstacle
from ..analysis.rules import BROADCASTS
from ..analysis.signatures import ELEMENTWISE, RESHAPES
from ..options import Setting
from ..remat.recipes import rematerialised_in, takes_arrays
from .driver import Changes, Site, rewrite

MAX_OPERATIONS = 800
"""The most that a loop may become."""
_POINTWISE = ELEMENTWISE | BROADCASTS | RESHAPES | CUSTOM_CALLS | primitives("gather transpose")


def short_loops(flat: Any, setting: Setting) -> Any:
    """Unrolls them. A high-level `searchsorted` is expanded only if its loop is then unrolled."""
    shown = _searches(flat, setting)
    return flat if (new := _scans(shown, setting)) is shown else new


@rewrite(lambda eqn, _: primitive_of(eqn) is primitive("SearchSorted"))
def _searches(op: Op, site: Site) -> Changes:
    """Shows the loop in a `searchsorted`, which has no custom derivative to lose."""
    is_large = op.results[0].footprint > site.setting.least
    return {op: called_as(op.eqn, op.eqn.params[HIGH_LEVEL].expand)} if is_large else {}


@rewrite(lambda eqn, _: eqn.primitive is lax.scan_p, together=True)
def _scans(_: Op, site: Site) -> Changes:
    """Unrolls those whose carry is virtual once they all are."""
    if not (loops := {op for op in site.matches if _is_short(op, site.setting.least)}):
        return {}
    virtual = rematerialised_in(site.scope, site.setting.target.bounds, cut=loops).again
    return {op: _unrolled(op.eqn) for op in loops if op.results[0] in virtual}


def _is_short(op: Op, least: int) -> bool:
    """Whether it is a short loop with a large carry, whose elements do not meet each other."""
    if op.eqn.effects or obstacle(op.eqn) or not takes_arrays(op):
        return False
    params, (_, carries) = op.eqn.params, scan_counts(op.eqn.params)
    if not any(x.footprint > least for x in op.results[:carries]):
        return False
    eqns: list[Eqn] = open_jaxpr(inlined(params["jaxpr"], is_plain_call)).eqns
    # A backward pass sums up the gradients of its coefficients.
    others = (eqn for eqn in eqns if eqn.primitive not in _POINTWISE)
    return 0 < params["length"] * len(eqns) <= MAX_OPERATIONS and all(
        eqn.primitive is lax.reduce_sum_p and eqn.outvars[0].aval.size == 1 for eqn in others
    )


def _unrolled(scan: Eqn) -> list[Eqn]:
    params, (constants, carries) = scan.params, scan_counts(scan.params)
    body, order = params["jaxpr"], -1 if params["reverse"] else 1

    def fn(*operands: jax.Array) -> list[jax.Array]:
        fixed, (*carry,) = operands[:constants], operands[constants : constants + carries]
        outputs = []
        for step in range(params["length"])[::order]:
            inputs = (
                lax.index_in_dim(x, step, keepdims=False) for x in operands[len(fixed) + carries :]
            )
            results = jax.core.eval_jaxpr(open_jaxpr(body), body.consts, *fixed, *carry, *inputs)
            carry = results[:carries]
            outputs.append(results[carries:])
        return [*carry, *map(jnp.stack, zip(*outputs[::order], strict=True))]

    return called_as(scan, fn)
