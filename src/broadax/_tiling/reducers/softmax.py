"""Recognising the sums of `logsumexp` and of a softmax, so that they need no maximum beforehand.

Such a sum can run along with the maximum: each tile shifts by its own, and is rescaled when it is
merged. That is the online softmax of Milakov and Gimelshein (2018), on which flash attention rests.

A tile that is all masked gives each of its terms a weight of 1, where the whole row gives it none.
So a sum is taken this way only if that cannot overflow: the sum of the exponentials themselves, or
a mean of one other array.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jaxpr.primitives import primitives
from ..analysis.signatures import PLACEMENTS, REDUCERS
from ..ir.dims import Dim
from ..ir.jobs import Job, Softmax, Tensor

_SAME = primitives("stop_gradient copy pvary name") | PLACEMENTS
_KEEP = _SAME | {lax.convert_element_type_p}
_MAX_CHAIN = 8


def _is_literal(tensor: Tensor, number: float) -> bool:
    return tensor.value.is_literal and bool(np.asarray(tensor.value.var.val) == number)


def _is_float(tensor: Tensor) -> bool:
    dtype = tensor.value.dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def online_forms(jobs: Sequence[Job], sinks: Sequence[Job]) -> dict[Job, Job]:
    """For each sink that is such a sum, a job with the same result that does without the shift."""
    makers = {x: job for job in jobs for x in job.results}

    def source(x: Tensor, through: frozenset[object]) -> Tensor:
        while (job := makers.get(x)) and job.op.primitive in through and _is_float(x):
            x = job.operands[0]
        return x

    def maximum(x: Tensor, guarded: bool = False) -> tuple[Job, bool] | None:
        """The `max` that gives `x`, and whether `x` is 0 where that is not finite."""
        if not (job := makers.get(source(x, _SAME))):
            return None
        match job.op.primitive, job.operands:
            case lax.reduce_max_p, _:
                return job, guarded
            case lax.max_p, (a, b) if _is_literal(a, -np.inf) or _is_literal(b, -np.inf):
                return maximum(a if _is_literal(b, -np.inf) else b, guarded)
            case lax.select_n_p, (test, zero, rest) if _is_literal(zero, 0) and test in makers:
                check = makers[test]
                if check.op.primitive is lax.is_finite_p and check.operands == (rest,):
                    return maximum(rest, True)
        return None

    def adds_up(x: Tensor, powers: Tensor, over: set[Dim]) -> bool:
        job = makers.get(source(x, _KEEP))
        if not job or job.op.primitive is lax.dot_general_p or set(job.reduced) != over:
            return False
        return REDUCERS.get(job.op.primitive) == "sum" and source(job.operands[0], _KEEP) is powers

    def chains(job: Job, later: tuple[Job, ...]) -> Iterator[tuple[Job, ...]]:
        """The ways from an exponential to `job` along which the result is linear in it."""
        kind, chain = job.op.primitive, (job, *later)
        if kind is lax.exp_p:
            yield chain
        elif len(chain) < _MAX_CHAIN and (not later or kind in _KEEP | {lax.mul_p, lax.div_p}):
            for x in job.operands[: 1 if kind is lax.div_p else 2]:
                if x.computed and x in makers and _is_float(x) and job.operands.count(x) == 1:
                    yield from chains(makers[x], chain)

    def online(chain: tuple[Job, ...]) -> Job | None:
        exp, *_, sink = chain
        sub, over = makers.get(exp.operands[0]), set(sink.reduced)
        if not sub or sub.op.primitive is not lax.sub_p or not over <= set(sub.operands[0].dims):
            return None
        scores, shift = sub.operands
        found = maximum(shift)
        if not found or found[0].operands != (scores,) or set(found[0].reduced) != over:
            return None
        divisors = (job.operands[1] for job in chain if job.op.primitive is lax.div_p)
        total = next((x for x in divisors if adds_up(x, exp.results[0], over)), None)
        others = [x for job in chain[1:] for x in job.operands]
        for x in (*(job.results[0] for job in chain[:-1]), *([total] if total else [])):
            others.remove(x)
        own = {shift, total, *(job.results[0] for job in (sub, *chain))}
        if not own.isdisjoint(others) or len(others) != (total is not None):
            return None
        softmax = Softmax(scores, shift, found[1], total, (sub, *chain))
        return replace(sink, operands=(scores, *others), softmax=softmax)

    sums = (x for x in sinks if REDUCERS.get(x.op.primitive) == "sum" and _is_float(x.results[0]))
    forms = ((sink, online(chain)) for sink in sums for chain in chains(sink, ()))
    return {sink: form for sink, form in forms if form}
