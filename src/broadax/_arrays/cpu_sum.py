"""Carrying out a sum plan."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._compat import MAX_KEPT_RUN
from .._integers.sum_plan import Cut, Loop, Plan, Reduce, Traits, plan_sum

_LIBRARY_DTYPES = (jnp.bfloat16, jnp.float32, jnp.float64)


def plan_for(shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype) -> Plan:
    return plan_sum(shape, axes, Traits(dtype.itemsize, dtype in _LIBRARY_DTYPES, MAX_KEPT_RUN))


def run_plan(plan: Plan, x: jax.Array) -> jax.Array:
    """The sums of `x`, flat. Widen `x` first: XLA then fuses its producer through a `Cut`."""
    x = x.reshape(plan.shape)
    match plan:
        case Reduce(axes=axes):
            return lax.reduce_sum(x, axes).ravel()
        case Cut(at=at, head=head, tail=tail):
            return run_plan(head, x[:, :at]) + run_plan(tail, x[:, at:])
        case Loop(axes=axes, then=then):
            partial = lax.reduce(x, np.zeros((), x.dtype), add_in_a_loop, axes)
            return partial.ravel() if then is None else _run_apart(then, partial)


def add_in_a_loop(a: jax.Array, b: jax.Array) -> jax.Array:
    """Exactly `a + b`. XLA hands a reduce to its library only when it sees a bare addition."""
    return a - (-b)


def _run_apart(plan: Plan, partial: jax.Array) -> jax.Array:
    """`run_plan`, with `partial` stored first: nested in one kernel, loops are not vectorised."""
    partial, always = lax.optimization_barrier((partial, True))
    total = run_plan(plan, partial)
    if isinstance(plan, Reduce):
        return total
    # jaxlib 0.10 fuses across a barrier, but not a reduce that is read twice.
    return jnp.where(always, total, partial.ravel()[0])
