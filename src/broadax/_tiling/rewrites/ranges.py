"""Counting where the program holds a constant that counts, as `np.arange` or `range` makes one.

A mask of such constants is then known when planning, like one of `jnp.arange`.
"""

from functools import partial
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from ..._compat import open_jaxpr
from ..._jaxpr.equations import variables_in, with_equations
from ..._jaxpr.inlining import traced_as
from ..options import Setting

_LEAST = 32


def _counts(x: Any) -> bool:
    is_long = (
        isinstance(x, np.ndarray) and x.dtype.kind == "i" and max(x.shape, default=0) == x.size
    )
    return is_long and x.size >= _LEAST and np.array_equal(np.ravel(x), np.arange(x.size))


def ranges_as_iotas(closed: Any, _: Setting) -> Any:
    jaxpr = open_jaxpr(closed)
    constants = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False)
    if not (ranges := {var for var, x in constants if _counts(x)}):
        return closed
    eqns, new = [], dict[Any, Any]()
    for eqn in jaxpr.eqns:
        for var in (x for x in variables_in(eqn.invars) if x in ranges and x not in new):
            aval: Any = var.aval
            new[var] = core.Var(aval)
            iota = partial(lax.broadcasted_iota, aval.dtype, aval.shape, int(np.argmax(aval.shape)))
            eqns += traced_as(eqn.replace(outvars=[new[var]]), iota, [])
        eqns.append(
            eqn.replace(
                invars=[x if isinstance(x, core.Literal) else new.get(x, x) for x in eqn.invars]
            )
        )
    return with_equations(closed, eqns)
