"""Unrolling a short loop that carries the pairs, as `searchsorted`, `interp` and `polyval` do.

What a loop carries is stored. Written out, its steps are elementwise work like any other.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._compat import open_jaxpr, scan_counts
from ..._internals import HIGH_LEVEL
from ..._jaxpr.equations import with_equations
from ..._jaxpr.graph import Op, top_of
from ..._jaxpr.inlining import called_as, inlined, is_plain_call
from ..._jaxpr.parameters import Eqn, primitive_of
from ..._jaxpr.primitives import CUSTOM_CALLS, primitive, primitives
from ..analysis.growth import BROADCASTS
from ..analysis.precheck import is_large, obstacle
from ..analysis.signatures import ELEMENTWISE, RESHAPES
from ..analysis.values import bytes_of
from ..remat.recipes import rematerialised_in, takes_arrays
from ..targets.target import Bounds

MAX_OPERATIONS = 800
"""The most that a loop may become."""
_POINTWISE = ELEMENTWISE | BROADCASTS | RESHAPES | CUSTOM_CALLS | primitives("gather transpose")


def with_short_loops_unrolled(jaxpr: Any, bounds: Bounds) -> Any:
    """The flat `jaxpr`, changed where that makes a loop's carry virtual."""
    eqns = [x for eqn in open_jaxpr(jaxpr).eqns for x in _with_its_loop_shown(eqn, bounds.least)]
    if not any(eqn.primitive is lax.scan_p for eqn in eqns):
        return jaxpr
    scope = top_of(with_equations(jaxpr, eqns))
    if not (loops := {op for op in scope.ops if _is_short(op, bounds.least)}):
        return jaxpr
    virtual = rematerialised_in(scope, bounds, unrolled=loops).again
    if not (loops := {op for op in loops if op.results[0] in virtual}):
        return jaxpr
    steps = (_unrolled(op.eqn) if op in loops else [op.eqn] for op in scope.ops)
    return with_equations(jaxpr, [eqn for eqns in steps for eqn in eqns])


def _with_its_loop_shown(eqn: Eqn, least: int) -> list[Eqn]:
    """`searchsorted` may be a high-level primitive. It has no derivative that this could lose."""
    if primitive_of(eqn) is primitive("SearchSorted") and is_large(eqn.outvars[0], least):
        return called_as(eqn, eqn.params[HIGH_LEVEL].expand)
    return [eqn]


def _is_short(op: Op, least: int) -> bool:
    """Whether it is a short `scan` with a large carry, whose elements do not meet each other."""
    if op.primitive is not lax.scan_p or op.eqn.effects or obstacle(op.eqn) or not takes_arrays(op):
        return False
    params, (_, carries) = op.eqn.params, scan_counts(op.eqn.params)
    if not any(bytes_of(x) > least for x in op.results[:carries]):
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
