"""Dropping arrays without elements, which no tile takes. An `associative_scan` has some."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._arrays.sharding import explicit_sharding
from ..._jaxpr.graph import Op
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import primitives
from ..options import Setting
from .driver import Changes, Site, rewrite

_JOINS_OR_SPLITS = primitives("concatenate pad split")


def _has_an_empty_part(eqn: Eqn, _: Setting) -> bool:
    arrays: Any = (*eqn.invars, *eqn.outvars)
    return eqn.primitive in _JOINS_OR_SPLITS and len({x.aval.size == 0 for x in arrays}) > 1


@rewrite(_has_an_empty_part)
def empty_parts(op: Op, _: Site) -> Changes:
    eqn = op.eqn

    def filled(var: Any, fill: Any) -> Any:
        aval = var.aval
        return jnp.full(aval.shape, fill, aval.dtype, device=explicit_sharding(aval))

    def split(x: Any) -> list[Any]:
        parts = iter(lax.split(x, [n for n in eqn.params["sizes"] if n], eqn.params["axis"]))
        return [next(parts) if y.size else filled(y.var, 0) for y in op.results]

    if op.primitive is lax.concatenate_p:
        return {op: [eqn.replace(invars=[x.var for x in op.operands if x.size])]}
    if op.primitive is lax.split_p:
        return {op: traced_as(eqn, split, eqn.invars)}
    return {op: traced_as(eqn, partial(filled, eqn.outvars[0]), eqn.invars[1:])}
