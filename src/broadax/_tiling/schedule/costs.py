"""What a way to tile a region costs, in bytes moved."""

from collections.abc import Iterable, Sequence
from math import inf

from ..analysis.values import depth_of
from ..ir.dims import Sizes
from ..ir.jobs import Job, Tensor, extent, picked_by
from ..ir.loops import Loop, Step
from ..reducers.table import reducer_for
from ..targets.target import Target
from .sizing import row_bytes

STEP = 2**16
"""What a step of a loop costs by itself."""
ROW = 32
"""Starting on a row of an array costs as much as so many of its elements."""


def _moved(x: Tensor, sizes: Sizes) -> float:
    last = sizes.get(x.dims[-1]) if x.dims else None
    return x.nbytes(sizes) * (1 + ROW / last if last else 1)


def cost_of(
    steps: Iterable[Step], target: Target, sizes: Sizes, around: Loop | None = None
) -> float:
    """A tile writes each result, reads what it has not made, and updates its totals."""
    total, known = 0.0, set[Tensor]()
    for step in steps:
        if isinstance(step, Loop):
            body = cost_of(step.body, target, {**sizes, step.dim: step.block}, step)
            cost = step.trips * (len(step.lagged) + 1) * (STEP + body)
        else:
            cost = _cost_of_job(step, target, sizes, known)
        total += cost * (around.share_of(step) if around else 1)
    return total


def _cost_of_job(step: Job, target: Target, sizes: Sizes, known: set[Tensor]) -> float:
    """Its arrays join those that are `known`, which cost nothing more."""
    cost = 0.0
    for job in step.parts:
        new = {*job.operands, *job.results} - known
        known |= new
        picked = picked_by(job)
        most = _moved(picked, sizes) if picked else inf
        cost += sum(min(_moved(x, sizes), most) for x in new)
        if most == inf and not sizes.keys().isdisjoint(job.reduced):
            cost += (2 * reducer_for(step).size if step.reducer else 2) * sum(
                _moved(x, sizes) for x in job.results
            )
        if depth_of(job.op):
            cost += extent(job.dims, sizes) * target.multiply_add
    return cost


def peak_of(steps: Sequence[Step], sizes: Sizes) -> int:
    """The bytes of the largest tile, with what an online softmax keeps beside its result."""
    peak = 0
    for loop in steps:
        if isinstance(loop, Loop):
            jobs = [x for x in loop.body if isinstance(x, Job)]
            # XLA is not sure to let the branches of the rounds share their memory.
            groups = (loop.branches.shared, *loop.branches.own) if loop.branches else (set(jobs),)
            row = sum(row_bytes([x for x in jobs if x in each], loop.dim, sizes) for each in groups)
            tile = max(row * loop.block, peak_of(loop.body, {**sizes, loop.dim: loop.block}))
            online = (job for job in loop.sinks if job.fused and loop.dim in job.reduced)
            peak = max(peak, tile + sum(2 * job.results[0].nbytes(sizes) for job in online))
    return peak
