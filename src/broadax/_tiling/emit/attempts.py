"""Running a sweep a second time, with smaller terms, if one of its sums has overflowed.

Scaling all terms down would lose the tiny ones. So what the first attempt gives is kept wherever it
is finite. Both attempts are one loop, which is compiled once.

A sum can overflow here and not in stock JAX for two reasons. One of n lanes takes every n-th term,
so terms of alternating signs may not cancel. And `rewrites/factors.py` applies a factor after the
sum, and not to each term.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from ..._jaxpr.graph import Op, Scope, Value, flood
from ..ir.jobs import Tensor
from ..ir.loops import Nest, jobs_in, loops_in
from ..markers import retried_p, scale_p


def attempts(attempt: Callable[[jax.Array], Any], zeros: Any, sums: Callable[[Any], Any]) -> Any:
    """What the first and the last attempt give. Each is told whether it is the first.

    Their results are like `zeros`. There is a second if one of the first's `sums` is not finite.
    """

    def step(state: Any) -> Any:
        number, first, _ = state
        last = attempt(number == 0)
        return number + 1, jax.tree.map(partial(jnp.where, number == 0), last, first), last

    def goes_on(state: Any) -> jax.Array:
        number, first, _ = state
        finite = reduce(lax.bitwise_and, (lax.is_finite(x).all() for x in sums(first)))
        return (number == 0) | (number == 1) & ~finite

    return lax.while_loop(goes_on, step, (np.int32(0), zeros, zeros))[1:]


def scale(is_first: jax.Array, shifts: Sequence[int], dtype: Any) -> jax.Array:
    first, second = (np.array(2.0**shift, dtype) for shift in shifts)
    return jnp.where(is_first, first, second)


def _sums_in(nest: Nest) -> list[Tensor]:
    """The sums of floats that its lanes add up."""
    swept = (job for loop in loops_in(nest.steps) if loop.is_swept for job in loop.sinks)
    sums = (job.results[0] for job in swept if job.reducer == "sum")
    return [x for x in sums if jnp.issubdtype(x.value.dtype, jnp.floating)]


def has_its_attempts(scope: Scope, steps: Sequence[Op | Nest]) -> bool:
    """Whether all that follows from a `scale_p` is virtual, up to sums in sweeps."""
    nests = [step for step in steps if isinstance(step, Nest)]
    virtual = {x for nest in nests for x in nest.region.values}
    sums = {x.value for nest in nests for x in _sums_in(nest)}

    def later(x: Value) -> list[Value]:
        return [] if x in sums else [y for op in x.reader_ops for y in op.results]

    scales = {op.results[0] for op in scope.ops if op.primitive is scale_p}
    retried = {op.operands[0] for op in scope.ops if op.primitive is retried_p}
    return flood(scales, later) - scales - virtual == retried <= sums


def attempted(
    nest: Nest, run: Callable[[dict[Value, Any]], dict[Tensor, jax.Array]]
) -> dict[Value, jax.Array]:
    """The results of its sinks, and of each `retried_p` that reads one.

    `run` runs the nest, given the results of `scale_p`.
    """
    tensors = [x for job in nest.sinks for x in job.results]
    readers = ((i, op) for i, x in enumerate(tensors) for op in x.value.reader_ops)
    if not (retried := {i: op.results[0] for i, op in readers if op.primitive is retried_p}):
        return {x.value: array for x, array in run({}).items()}
    operands = {x.value for job in jobs_in(nest.steps) for x in job.operands}
    scales = {x: x.op.eqn.params for x in operands if x.made_by is scale_p}

    def attempt(is_first: jax.Array) -> list[jax.Array]:
        made = run({x: scale(is_first, **params) for x, params in scales.items()})
        return [made[x] for x in tensors]

    first, last = attempts(attempt, list(map(_zeros, tensors)), lambda xs: [xs[i] for i in retried])
    seconds = {x: last[i] for i, x in retried.items()}
    return {x.value: array for x, array in zip(tensors, first, strict=True)} | seconds


def _zeros(x: Tensor) -> jax.Array:
    """With an axis for each dim."""
    return ad.zeros_like_aval(x.value.var.aval).reshape([dim.size for dim in x.dims])
