"""Writing out other libraries' primitives when a run is lowered, to tile what they hold."""

from jax.extend import core

from ..._jaxpr.equations import with_equations
from ..._jaxpr.expansions import expansion_of, hides_a_program, is_foreign
from ..._jaxpr.graph import Op, Value, top_of
from ..._jaxpr.inlining import written_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import CUSTOM_CALLS
from ..analysis.precheck import fits_a_run, precheck
from ..analysis.values import bytes_of
from ..remat.inputs import has_ports
from ..targets.target import Bounds


def to_expand_for(op: Op, bounds: Bounds) -> list[Value]:
    """The operands that are too large to keep, such as a matrix, if `op` may be a solver."""
    large = [x for x in op.operands if x.maker and bytes_of(x) > bounds.kept]
    is_solver = op.primitive in CUSTOM_CALLS or is_foreign(op.eqn)
    return large if large and is_solver and fits_a_run(op.eqn) else []


def with_expansions(flat: core.Jaxpr, bounds: Bounds) -> core.Jaxpr | None:
    """`None` if that would change nothing. The calls in `flat` are inlined, custom ones too."""

    def expanded(op: Op) -> list[Eqn] | None:
        reads_much = bool(to_expand_for(op, bounds))
        closed = expansion_of(op.eqn) if reads_much or hides_a_program(op.eqn) else None
        if closed is None or not (reads_much or precheck(closed).may_tile(bounds)):
            return None
        return written_as(op.eqn, closed, op.eqn.invars)

    steps = {op: expanded(op) for op in top_of(flat).ops}
    eqns = [eqn for op, new in steps.items() for eqn in new or [op.eqn]]
    # A loop can be here only from a custom call, and has not yet been given the run's values.
    loops = (op for op in steps if has_ports(op))
    passed = any(x.maker and bytes_of(x) > bounds.kept for op in loops for x in op.operands)
    return with_equations(flat, eqns) if passed or any(steps.values()) else None
