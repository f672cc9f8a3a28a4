"""Counting the work in a region's tiles or sweeps on the CPU. `_cpu/prices.py` prices it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import prod
from typing import TypeAlias

from ..._cpu import tiles as cpu
from ..._cpu.prices import PRICES
from ..._cpu.sum_plan import MIN_RUN
from ..._jaxpr.graph import Op, Value
from ..analysis.fusion import is_stored, kind_of
from ..analysis.values import depth_of
from ..ir.dims import Sizes
from ..ir.jobs import Job, extent, picked_by
from ..ir.loops import Loop, Step, Sweep, loops_in, places_in
from .sweeps import parts_in, steps_in, totals_in

Work: TypeAlias = defaultdict[str, float]
"""How much there is of each kind that has a price. An element of 8 bytes counts twice."""

_FUSIBLE = "arithmetic", "division", "exp", "reduction"
"""The library has prices of its own for these, where it fuses them."""


def seconds_of(work: Work) -> float:
    return 1e-9 * sum(PRICES.get(name, 0) * amount for name, amount in work.items())


def words_of(op: Op) -> float:
    return max(1, *(x.dtype.itemsize / 4 for x in (*op.operands, *op.results)))


def work_in(nest: Sequence[Step], isolated: Collection[Value]) -> Work:
    work, places = (
        Work(float),
        [(y, s, n) for x, s, n, _ in places_in(nest) for y in getattr(x, "parts", [x])],
    )
    sweeps = [(x, x.sweep, at, n) for x, at, n in places if isinstance(x, Loop) and x.sweep]
    way = "sweep" if sweeps else "tile"
    made = {x for job, _, _ in places if isinstance(job, Job) for x in job.results}
    work[f"{way} nest"] += 1
    tail = max((_count_lanes(work, *each) for each in sweeps), default=1)
    for step, sizes, times in places:
        if isinstance(step, Loop):
            continue
        scale, kind, result = times * words_of(step.op), kind_of(step.op), step.results[0]
        ends = {x: scale * extent(x.dims, sizes) for x in (*step.operands, *step.results)}
        if picked := picked_by(step):
            ends = {x: min(n, scale * extent(picked.dims, sizes)) for x, n in ends.items()}
        elements = scale * extent(step.dims, sizes)
        if way == "tile" and depth_of(step.op) and cpu.MAX_SPLIT * max(ends.values()) < elements:
            work["multiply-add"] += elements
            work["tile matmul"] += sum(ends.values())
            continue
        elements = max(ends.values()) if kind in ("copy", "ranking") else elements
        fused = result.computed if way == "sweep" else extent(step.reduced, {}) <= cpu.MAX_SPLIT
        kind = "arithmetic" if kind == "reduction" and fused else kind
        rows = " in long rows" * (way == "tile" and step.region.has_long_rows)
        if kind == "ranking":
            work[kind] += elements
        else:
            work[f"{way} {kind}{rows * (kind in _FUSIBLE)}"] += tail * elements
        if kind == "reduction" and way == "tile":
            last = step.dims[-1]
            work["tile row"] += elements / max(sizes.get(last, last.size), MIN_RUN)
        if result.value in isolated:
            work[f"tile isolated{rows}"] += ends[result]
        if way + rows == "tile" and result.value in step.region.values and is_stored(result.value):
            work["tile memory"] += ends[result]
        for x in (x for x in ends if x not in made and not picked):
            # A sweep lays out once what all its steps read.
            steps = prod(loop.trips for loop, *_ in sweeps if loop.dim not in x.dims)
            work[f"{way} operand{rows}"] += ends[x] / steps
        work[f"{way} result"] += ends[result] * (not (result.computed or picked))
    return work


def _count_lanes(work: Work, loop: Loop, sweep: Sweep, sizes: Sizes, times: float) -> float:
    """Gives the `tail_cost` of its loops."""
    jobs = [job for job in loop.body if isinstance(job, Job)]
    totals, scale = totals_in(loop.sinks, sweep.unrolled), times * words_of(jobs[-1].op)
    is_swept = loop.dim in loop.sinks[0].reduced
    lanes = totals * scale * extent(sweep.lanes, sizes) / sweep.folds / loop.trips
    work["sweep lane"] += is_swept * lanes
    for x in {x for job in jobs for x in (*job.operands, *job.results) if not x.computed}:
        own = [dim for dim in x.dims if dim in sweep.lanes]
        if sweep.lanes[-1] in own[:-1]:
            work["sweep transpose"] += scale * extent(x.dims, sizes)
    read = {x for job in jobs if job not in sweep.shared for x in job.operands}
    for x in (job.results[0] for job in sweep.shared):
        work["sweep shared"] += (x in read) * scale * extent(x.dims, sizes)
    return cpu.tail_cost(extent(sweep.lanes[-1:], sizes))


def seconds_to_compile(nest: Sequence[Step]) -> float:
    """Roughly, for a sweep. Each total and each part of an operand has a small loop of its own."""
    *_, loop = loops_in(nest)
    assert loop.sweep
    jobs, unrolled = [job for job in loop.body if isinstance(job, Job)], loop.sweep.unrolled
    shared = steps_in(loop.sweep.shared, unrolled)
    operands = {x for job in jobs for x in job.operands if x.dims and not x.computed}
    return (
        0.1
        + 0.0004 * (loop.sweep.folds * (steps_in(jobs, unrolled) - shared) + shared)
        + 0.025 * totals_in(loop.sinks, unrolled)
        + 0.01 * sum(parts_in(x.dims, unrolled) for x in operands)
    )
