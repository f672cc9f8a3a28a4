"""Reading the NumPy constants that masks are made of."""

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


def _constants(closed: Any) -> list[tuple[Any, np.ndarray]]:
    pairs = zip(open_jaxpr(closed).constvars, getattr(closed, "consts", ()), strict=False)
    return [(var, x) for var, x in pairs if isinstance(x, np.ndarray)]


def _reading(eqn: Any, new: dict[Any, Any]) -> Any:
    operands = [x if isinstance(x, core.Literal) else new.get(x, x) for x in eqn.invars]
    return eqn.replace(invars=operands)


def _counts(x: np.ndarray) -> bool:
    is_long = x.dtype.kind == "i" and max(x.shape, default=0) == x.size >= _LEAST
    return is_long and np.array_equal(np.ravel(x), np.arange(x.size))


def ranges_as_iotas(closed: Any, _: Setting) -> Any:
    """A mask of `np.arange` or `range` is then known when planning, like one of `jnp.arange`."""
    if not (ranges := {var for var, x in _constants(closed) if _counts(x)}):
        return closed
    eqns, new = [], dict[Any, Any]()
    for eqn in open_jaxpr(closed).eqns:
        for var in (x for x in variables_in(eqn.invars) if x in ranges and x not in new):
            aval: Any = var.aval
            new[var] = core.Var(aval)
            iota = partial(lax.broadcasted_iota, aval.dtype, aval.shape, int(np.argmax(aval.shape)))
            eqns += traced_as(eqn.replace(outvars=[new[var]]), iota, [])
        eqns.append(_reading(eqn, new))
    return with_equations(closed, eqns)


def equal_masks(closed: Any, _: Setting) -> Any:
    """Each call of `np.tri` makes a new constant. A pass skips only what one mask hides."""
    first, same = dict[Any, Any](), {}
    for var, x in _constants(closed):
        if x.dtype == bool and (twin := first.setdefault((var.aval, x.tobytes()), var)) is not var:
            same[var] = twin
    if not same:
        return closed
    return with_equations(closed, [_reading(eqn, same) for eqn in open_jaxpr(closed).eqns])
