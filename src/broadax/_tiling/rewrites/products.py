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
from ..analysis.signatures import unstretched
from .driver import Changes, Site, large, rewrite


@rewrite(large(lax.reduce_sum_p, at=0, on=lambda setting: setting.has_library))
def products_as_matmuls(total: Op, _: Site) -> Changes:
    (x,), summed = total.operands, set(total.eqn.params["axes"])
    if x.made_by is not lax.mul_p or x.readers != [total] or as_sum_to_shape(total.eqn) is None:
        return {}
    (a, left), (b, right) = map(unstretched, x.made_from)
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
        result = jnp.einsum(a.squeeze(), left, b.squeeze(), right, kept, precision="highest")
        return result.reshape(total.results[0].shape)

    return {x.op: [], total: traced_as(total.eqn, matmul, [a.var, b.var])}
