"""Writing out primitives that are defined by a JAX program, so that what they hold can be tiled.

JAX is writing more and more of `jax.numpy` as *high-level* primitives. Libraries such as lineax
have primitives of their own, which we call *foreign*. Both kinds have their own derivatives, so
they wait inside a run until it is lowered, like a function with a custom derivative.
"""

from typing import Any

from ..._jaxpr.expansions import expansion_of, hides_a_program, is_foreign, is_function
from ..._jaxpr.graph import Op, Value
from ..._jaxpr.inlining import inlined, is_plain_call, written_as
from ..._jaxpr.parameters import Eqn, primitive_of
from ..._jaxpr.primitives import CUSTOM_CALLS, primitive, run_p
from ..._jaxpr.wiring import bodies_of
from ..analysis.precheck import fits_a_run, precheck
from ..analysis.signatures import SIGNATURES
from ..options import Setting
from ..remat.inputs import has_ports
from ..targets.target import Bounds
from .driver import Changes, Site, rewrite


def _expanded(op: Op, _: Site) -> Changes:
    return {op: written_as(op.eqn, expansion_of(op.eqn), op.eqn.invars)}


@rewrite(lambda eqn, _: primitive_of(eqn) is primitive("Einsum"))
def einsums(op: Op, site: Site) -> Changes:
    """Expands these before a derivative is taken, which has to know each matmul's depth."""
    return _expanded(op, site)


def high_level_functions(jaxpr: Any, setting: Setting) -> Any:
    """Expands all, also inside calls. JAX could not lower a run that still held one."""

    def holds_one(eqn: Eqn) -> bool:
        is_call = eqn.primitive in (*CUSTOM_CALLS, run_p) or is_plain_call(eqn)
        return is_call and any(precheck(body.jaxpr).has_functions for body in bodies_of(eqn))

    if not precheck(jaxpr).has_functions:
        return jaxpr
    expand = rewrite(lambda eqn, _: is_function(eqn))(_expanded)
    new = expand(inlined(jaxpr, holds_one), setting)
    return jaxpr if new is jaxpr else high_level_functions(new, setting)


def to_expand_for(op: Op, bounds: Bounds) -> list[Value]:
    """The operands that are too large to keep, such as a matrix, if `op` may be a solver."""
    large = [x for x in op.operands if x.maker and x.footprint > bounds.kept]
    is_solver = op.primitive in CUSTOM_CALLS or is_foreign(op.eqn)
    return large if large and is_solver and fits_a_run(op.eqn) else []


@rewrite(lambda eqn, _: eqn.primitive not in SIGNATURES)
def solvers(op: Op, site: Site) -> Changes:
    """Expands a foreign primitive that reads or holds a large array. The run is then wrapped anew.

    A loop that reads a large array counts as a change too. It has come out of a custom call, and
    wrapping it anew lets it compute the array itself.
    """
    bounds = site.setting.target.bounds
    reads_much = bool(to_expand_for(op, bounds))
    closed = expansion_of(op.eqn) if reads_much or hides_a_program(op.eqn) else None
    if closed is not None and (reads_much or precheck(closed).may_tile(bounds)):
        return {op: written_as(op.eqn, closed, op.eqn.invars)}
    is_given_much = any(x.maker and x.footprint > bounds.kept for x in op.operands)
    return {op: [op.eqn]} if is_given_much and has_ports(op) else {}
