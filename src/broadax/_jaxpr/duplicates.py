"""Dropping the equations that repeat an earlier one."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from .._compat import open_jaxpr
from .equations import with_equations, with_variables
from .parameters import Eqn


def without_duplicates(maybe_closed: Any, primitives: Collection[Any]) -> Any:
    """A copy in which equal equations of these primitives are computed once."""
    jaxpr = open_jaxpr(maybe_closed)
    same: dict[Any, Any] = {}
    first: dict[Hashable, Eqn] = {}
    eqns = []

    def renamed(variables: Sequence[Any]) -> list[Any]:
        return [v if isinstance(v, core.Literal) else same.get(v, v) for v in variables]

    def identity(v: Any) -> Hashable:
        return (v.aval, np.asarray(v.val).tobytes()) if isinstance(v, core.Literal) else v

    for eqn in jaxpr.eqns:
        eqn = twin = with_variables(eqn, renamed(eqn.invars), eqn.outvars, eqn.params)
        if eqn.primitive in primitives and not eqn.effects:
            key = eqn.primitive, eqn.ctx, *map(identity, eqn.invars), *sorted(eqn.params.items())
            twin = first.setdefault(key, eqn)
        if twin is eqn:
            eqns.append(eqn)
        else:
            same.update(zip(eqn.outvars, twin.outvars, strict=True))
    return with_equations(maybe_closed, eqns, renamed(jaxpr.outvars))
