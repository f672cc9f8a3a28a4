"""Writing out other libraries' primitives when a run is lowered, to tile what they hold."""

from jax.extend import core

from .._jaxpr.equations import with_steps
from .._jaxpr.expansions import expansion_of, hides_a_program, is_foreign
from .._jaxpr.graph import Op, Value, top_of
from .._jaxpr.inlining import written_as
from .._jaxpr.parameters import Eqn
from .bounds import Bounds
from .glance import fits_a_run, glance_at
from .growth import bytes_of


def to_expand_for(op: Op, bounds: Bounds) -> list[Value]:
    """The operands of a foreign `op` that are too large to keep, such as a solver's matrix."""
    large = [x for x in op.operands if x.maker and bytes_of(x) > bounds.kept]
    return large if large and is_foreign(op.eqn.primitive) and fits_a_run(op.eqn) else []


def with_expansions(flat: core.Jaxpr, bounds: Bounds) -> core.Jaxpr | None:
    """`None` if none is worth it."""

    def expanded(op: Op) -> list[Eqn] | None:
        reads_much = bool(to_expand_for(op, bounds))
        closed = expansion_of(op.eqn) if reads_much or hides_a_program(op.eqn) else None
        if closed is None or not (reads_much or glance_at(closed).may_tile(bounds)):
            return None
        return written_as(op.eqn, closed, op.eqn.invars)

    steps = {op: expanded(op) for op in top_of(flat).ops}
    eqns = [eqn for op, new in steps.items() for eqn in new or [op.eqn]]
    return with_steps(flat, eqns) if any(steps.values()) else None
