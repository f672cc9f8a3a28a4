"""What a program does besides computing its results, for those who run it more than once."""

import functools
from typing import Any

from .._compat import open_jaxpr
from .equations import with_equations
from .graph import Op, Program
from .parameters import jaxprs_in, replaced
from .primitives import primitive, primitives

DEBUGGING = primitives("debug_print debug_callback inspect_sharding")


def outside_effects(program: Program) -> list[Op]:
    """The operations that act on the world, other than for debugging."""
    return [
        op
        for op in program.ops
        if op.primitive is primitive("io_callback") or op.eqn.params.get("has_side_effect")
    ]


def without_debugging(closed: Any) -> Any:
    """`closed` without its prints and debug callbacks, at any depth."""

    @functools.cache
    def silenced(jaxpr: Any) -> Any:
        if not jaxpr.effects:
            return jaxpr
        eqns = []
        for eqn in open_jaxpr(jaxpr).eqns:
            if eqn.primitive not in DEBUGGING:
                params = eqn.params
                for path, inner in jaxprs_in(params):
                    params = replaced(params, path, silenced(inner))
                eqns.append(eqn.replace(params=params))
        return with_equations(jaxpr, eqns)

    return silenced(closed)
