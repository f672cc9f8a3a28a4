"""Writing random bits as an elementwise hash of `arange`s, so that a tile draws just its own."""

from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.sharding import explicit_sharding
from ..._jaxpr.graph import Op
from ..._jaxpr.inlining import traced_as
from ..analysis.random_bits import draw_p, drawing, is_counted
from .driver import Changes, Site, large, rewrite


@rewrite(large(draw_p))
def bits_as_hashes(op: Op, _: Site) -> Changes:
    if not is_counted(op):
        return {}
    eqns = []
    for eqn in traced_as(op.eqn, drawing(op), op.eqn.invars):
        is_index = eqn.primitive.name == "iota_2x32_shape"
        eqns += traced_as(eqn, partial(_flat_index, eqn.outvars[0].aval), []) if is_index else [eqn]
    return {op: eqns}


def _flat_index(aval: Any) -> list[jax.Array]:
    """The high and the low 32 bits of each element's place in an array."""
    iota = partial(
        lax.broadcasted_iota, np.uint32, aval.shape, out_sharding=explicit_sharding(aval)
    )
    strides = [divmod(prod(aval.shape[axis + 1 :]), 2**32) for axis in range(aval.ndim)]
    axes: list[Any] = [
        (iota(i), *map(np.uint32, x)) for i, x in enumerate(strides) if aval.shape[i] > 1
    ]
    lows = [counts * low for counts, _, low in axes]
    if aval.size <= 2**32:
        return [jnp.zeros_like(lows[0]), reduce(lax.add, lows)]
    highs = [counts * high + lax.mulhi(counts, low) for counts, high, low in axes]
    high, low = reduce(lax.add, highs), lows[0]
    for term in lows[1:]:
        low += term
        high += (low < term).astype(np.uint32)
    return [high, low]
