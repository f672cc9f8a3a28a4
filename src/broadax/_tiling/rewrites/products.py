"""Writing a matmul that is spelled as a broadcast, `(x[:, None] * y).sum(-1)`, as a matmul.

The CPU library does that with a whole array, but could not with our tiles.
"""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays.primitives import as_sum_to_shape
from ..._cpu.tiles import MAX_SPLIT
from ..._jaxpr.equations import with_equations
from ..._jaxpr.graph import Op, top_of
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..analysis.values import bytes_of, unstretched


def with_matmuls(jaxpr: Any, least: int) -> Any:
    """The flat `jaxpr`, changed where the products take over `least` bytes."""
    eqns: list[Eqn] = []
    replaced: set[Any] = set()
    for op in reversed(top_of(jaxpr).ops):
        if _is_plain_sum(op) and (matmul := _as_matmul(op, least)):
            replaced.add(op.operands[0].maker)
            eqns += reversed(matmul)
        elif op not in replaced:
            eqns.append(op.eqn)
    return with_equations(jaxpr, eqns[::-1])


def _is_plain_sum(op: Op) -> bool:
    """Whether it is a `reduce_sum` that asks for no order of its additions."""
    return op.primitive is lax.reduce_sum_p and as_sum_to_shape(op.eqn) is not None


def _as_matmul(total: Op, least: int) -> list[Eqn] | None:
    (x,), summed = total.operands, set(total.eqn.params["axes"])
    if not (
        x.maker and x.maker.primitive is lax.mul_p and x.readers == [total] and bytes_of(x) > least
    ):
        return None
    (a, left), (b, right) = map(unstretched, x.maker.operands)
    kept = [axis for axis, n in enumerate(x.shape) if axis not in summed and n != 1]
    groups = summed, set(kept).difference(right), set(kept).difference(left)
    if (
        min(prod(x.shape[axis] for axis in group) for group in groups) <= MAX_SPLIT
        or any(x.shape[axis] != 1 and not (axis in left and axis in right) for axis in summed)
        or not {*left, *right}.issuperset(kept)
        or {a.dtype, b.dtype, x.dtype} not in ({jnp.dtype("float32")}, {jnp.dtype("float64")})
    ):
        return None

    def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
        result = jnp.einsum(
            a.squeeze(), left, b.squeeze(), right, kept, precision=lax.Precision.HIGHEST
        )
        return result.reshape(total.results[0].shape)

    return traced_as(total.eqn, matmul, [a.var, b.var])
