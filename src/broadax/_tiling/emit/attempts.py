"""Running a sweep a second time, with smaller terms, if one of its sums has overflowed.

A lane adds every so-manyth term. If the signs alternate, it can overflow where a sum in order would
not. Scaling all terms down would lose the tiny ones. So the first attempt scales nothing, and what
it gives is kept wherever that is finite. Both attempts are one loop, which is compiled once.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from ..._jaxpr.graph import Scope, Value, flood
from ..growth import maker_of, readers_of
from ..jobs import Tensor
from ..loops import Loop, counted, placed
from ..planner import Nest, Schedule
from ..signatures import reducer_name

scale_p = core.Primitive("broadax_scale")
"""A scalar: 2 to the power of the first of `shifts`, or in the second attempt, of the second."""
scale_p.def_abstract_eval(lambda *, shifts, dtype: jax.core.ShapedArray((), dtype))

retried_p = core.Primitive("broadax_retried")
"""What the second attempt gives for a sum. It means something only where the sum is not finite."""
retried_p.def_abstract_eval(lambda total: total)

Run = Callable[[Mapping[Value, Any], Any], dict[Tensor, jax.Array]]
"""Runs a nest, given the results of `scale_p`, and the factor for the terms of its lanes."""


def _sums_in(nest: Nest) -> list[Tensor]:
    """The sums of floats that its lanes add up."""
    loops = (x for x, _, _ in counted(nest.steps) if isinstance(x, Loop) and x.sweep)
    swept = (job for loop in loops for job in loop.sinks if loop.dim in job.reduced)
    sums = (job.results[0] for job in swept if reducer_name(job.op) == "sum")
    return [x for x in sums if jnp.issubdtype(x.value.dtype, jnp.floating)]


def has_its_attempts(scope: Scope, schedule: Schedule) -> bool:
    """Whether all that follows from a `scale_p` is virtual, up to sums in sweeps."""
    nests = [step for step in schedule.steps if isinstance(step, Nest)]
    virtual = {x for nest in nests for x in nest.region.values}
    sums = {x.value for nest in nests for x in _sums_in(nest)}

    def later(x: Value) -> list[Value]:
        return [] if x in sums else [y for op in readers_of(x) for y in op.results]

    scales = {op.results[0] for op in scope.ops if op.primitive is scale_p}
    retried = {op.operands[0] for op in scope.ops if op.primitive is retried_p}
    return flood(scales, later) - scales - virtual == retried <= sums


def attempted(nest: Nest, run: Run) -> dict[Value, jax.Array]:
    """The results of its sinks, and of each `retried_p` that reads one."""
    if not (sums := _sums_in(nest)):
        return {x.value: array for x, array in run({}, None).items()}
    operands = {x.value for job, _ in placed(nest.steps, {}) for x in job.operands}
    scales = [x for x in operands if x.maker and x.maker.primitive is scale_p]
    retried = {x: op for x in sums for op in readers_of(x.value) if op.primitive is retried_p}
    tensors = [x for job in nest.sinks for x in job.results]
    most = max(prod(dim.size for dim in job.reduced) for job in nest.sinks)

    def chosen(is_first: Any, shifts: Any, dtype: Any) -> jax.Array:
        return jnp.where(is_first, *(np.array(2.0**shift, dtype) for shift in shifts))

    def attempt(state: Any) -> Any:
        number, before, _ = state
        is_first = number == 0
        given = {x: chosen(is_first, **maker_of(x).eqn.params) for x in scales}
        made = run(given, chosen(is_first, (0, -most.bit_length()), np.float32))
        second = [made[x] for x in retried]
        for x, old in zip(tensors, before, strict=True):
            if x in sums:
                is_kept = True if x in retried else lax.is_finite(old)
                made[x] = jnp.where(~is_first & is_kept, old, made[x])
        return number + 1, [made[x] for x in tensors], second

    def goes_on(state: Any) -> jax.Array:
        number, arrays, _ = state
        totals = (array for x, array in zip(tensors, arrays, strict=True) if x in sums)
        are_finite = reduce(lax.bitwise_and, (lax.is_finite(x).all() for x in totals))
        return (number == 0) | (number == 1) & ~are_finite

    start = np.int32(0), *([_zeros(x) for x in each] for each in (tensors, retried))
    _, arrays, second = lax.while_loop(goes_on, attempt, start)
    values = *(x.value for x in tensors), *(op.results[0] for op in retried.values())
    return dict(zip(values, (*arrays, *second), strict=True))


def _zeros(x: Tensor) -> jax.Array:
    """With an axis for each dim."""
    return ad.zeros_like_aval(x.value.var.aval).reshape([dim.size for dim in x.dims])
