"""Writing a matmul that is spelled as a broadcast, `(x[:, None] * y).sum(-1)`, as a matmul.

The CPU library does that with a whole array, but could not with our tiles.
"""

from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays.primitives import as_sum_to_shape
from ..._cpu.tiles import MAX_SPLIT
from ..._jaxpr.graph import Op
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..analysis.precheck import is_large
from ..analysis.values import maker_of, unstretched
from ..options import Setting
from .driver import Changes, Site, rewrite


def _is_large_sum(eqn: Eqn, setting: Setting) -> bool:
    """And one that asks for no order of its additions."""
    is_sum = eqn.primitive is lax.reduce_sum_p and is_large(eqn.invars[0], setting.least)
    return setting.has_library and is_sum and as_sum_to_shape(eqn) is not None


@rewrite(_is_large_sum)
def products_as_matmuls(total: Op, _: Site) -> Changes:
    (x,), summed = total.operands, set(total.eqn.params["axes"])
    if not (x.maker and x.maker.primitive is lax.mul_p and x.readers == [total]):
        return {}
    (a, left), (b, right) = map(unstretched, x.maker.operands)
    kept = [axis for axis, n in enumerate(x.shape) if axis not in summed and n != 1]
    groups = summed, set(kept).difference(right), set(kept).difference(left)
    if (
        min(prod(x.shape[axis] for axis in group) for group in groups) <= MAX_SPLIT
        or any(x.shape[axis] != 1 and not (axis in left and axis in right) for axis in summed)
        or not {*left, *right}.issuperset(kept)
        or {a.dtype, b.dtype, x.dtype} not in ({jnp.dtype("float32")}, {jnp.dtype("float64")})
    ):
        return {}

    def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
        result = jnp.einsum(
            a.squeeze(), left, b.squeeze(), right, kept, precision=lax.Precision.HIGHEST
        )
        return result.reshape(total.results[0].shape)

    return {maker_of(x): [], total: traced_as(total.eqn, matmul, [a.var, b.var])}
