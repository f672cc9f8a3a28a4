"""Carrying out a sum plan."""

import functools
from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._compat import MAX_KEPT_RUN, axes_to_reduce, written_out
from .sum_plan import SMALL, Cut, Loop, Plan, Reduce, Traits, plan_sum

_LIBRARY_DTYPES = (jnp.bfloat16, jnp.float32, jnp.float64)


def plan_for(
    shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype, in_place: bool = True
) -> Plan:
    traits = Traits(dtype.itemsize, dtype in _LIBRARY_DTYPES, MAX_KEPT_RUN, in_place)
    return plan_sum(shape, axes, traits)


def run_plan(plan: Plan, x: jax.Array, in_place: bool = True) -> jax.Array:
    """The sums of `x`, in any shape.

    The caller should cast `x` to float32 beforehand, or XLA will not fuse its producer through a
    `Cut`. It should cast the result back before reshaping it, because a fused kernel loops over the
    shape of its last operation.
    Unless `in_place`, the library is given a copy of `x`, never `x` itself.
    """
    x = x.reshape(plan.shape)
    match plan:
        case Reduce(axes=axes):
            copy = not in_place and any(x.shape[axis] > 1 for axis in axes)
            return lax.reduce_sum(written_out(x) if copy else x, axes_to_reduce(x.shape, axes))
        case Cut(at=at, head=head, tail=tail):
            total = run_plan(head, x[:, :at], in_place)
            return total + run_plan(tail, x[:, at:], in_place).reshape(total.shape)
        case Loop(axes=(), then=then):  # a remainder of one row, which no loop needs to add
            return x if then is None else run_plan(then, x, in_place)
        case Loop(axes=axes, then=then, peeled=peeled):
            if peeled:
                (kept,) = set(range(x.ndim)) - set(axes)
                end = x.shape[kept]
                parts = (0, end - peeled), (end - peeled, end)
                partial = jnp.concatenate(
                    [loop_sum(lax.slice_in_dim(x, *part, axis=kept), axes) for part in parts]
                )
            else:
                partial = loop_sum(x, axes)
            if then is None:
                return partial
            if isinstance(then, Reduce) and partial.size >= SMALL:  # the library fuses no loop
                return run_plan(then, lax.optimization_barrier(partial))
            return apart(functools.partial(run_plan, then), partial)


def kept_from_readers(total: jax.Array, plan: Plan) -> jax.Array:
    """The result of `plan`, which the library will not fuse with whatever reads it.

    If it did, it would store the other 16-bit operands of those readers in float32, broadcasts
    included. In a softmax's gradient, that is two copies of the scores for each layer.
    """
    one_loop = isinstance(plan, Loop) and plan.then is None
    return total if one_loop or prod(plan.shape) < SMALL else written_out(total)


def loop_sum(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """XLA unrolls a reduce over one axis only, so the shorter axes are added slice by slice."""
    for axis in sorted(axes, key=lambda i: x.shape[i])[:-1]:
        slices = (lax.index_in_dim(x, i, axis) for i in range(x.shape[axis]))
        x = functools.reduce(lax.add, slices)
    return lax.reduce(x, opaque_zero(x.dtype), add_in_a_loop, axes)


def opaque_zero(dtype: np.dtype) -> jax.Array:
    """With a plain zero, XLA would interpret a loop over constants while compiling, for seconds."""
    return lax.optimization_barrier(np.zeros((), dtype))


def add_in_a_loop(a: jax.Array, b: jax.Array) -> jax.Array:
    """Exactly `a + b`. XLA hands a reduce to its library only when it sees a bare addition."""
    return a - (-b)


def apart(then: Callable[[jax.Array], jax.Array], partial: jax.Array, batch: int = 0) -> jax.Array:
    """`then(partial)`, with `partial` stored in memory first.

    `partial` comes from a loop, which XLA would not vectorise if it fused it with `then`.
    The first `batch` axes pass through `then`, and may be sharded.
    """
    partial, always = lax.optimization_barrier((partial, True))
    result = then(partial)
    # jaxlib 0.10 fuses across a barrier, but not a reduce that is read twice.
    again = partial[(..., *[0] * (partial.ndim - batch))]
    return jnp.where(always, result, lax.broadcast_in_dim(again, result.shape, range(batch)))
