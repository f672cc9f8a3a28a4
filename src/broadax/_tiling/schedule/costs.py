"""The work and the memory of a nest. See `work.py`.

With a kernel library, three sorts of work are counted:

- traffic: each "byte" moved, each "row" begun, each "step" of a loop and each "multiply-add";
- the elements that go through each kind of kernel, such as "tile exp" or "sweep reduction";
- for a sweep, what there is to compile: each "operation", "total" and "operand part".
"""

from collections import defaultdict
from collections.abc import Collection, Container, Sequence

from ..._cpu import tiles as cpu
from ..._cpu.sum_plan import MIN_RUN
from ..._jaxpr.graph import Value
from ..analysis.fusion import kind_of
from ..analysis.rules import depth_of
from ..ir.jobs import Job, Sizes, Tensor, extent, makers_in, picked_by
from ..ir.loops import Loop, Nest, Place, Step, jobs_in, places_in
from ..reducers.table import reducer_for
from ..targets.target import Target
from .kernels import kernels_of_nest
from .sizing import row_bytes
from .sweeps import parts_in, steps_in, totals_in
from .work import Work, words_of

_FUSIBLE = "arithmetic", "division", "exp", "reduction"
"""The CPU's kernel library has prices of its own for these, where it fuses them."""


def work_in(nest: Nest, target: Target) -> Work:
    if not target.has_kernel_library:
        return kernels_of_nest(nest, target)
    work, places = Work(float), list(places_in(nest.steps))
    sweep = next((x for x in places if isinstance(x.step, Loop) and x.step.sweep), None)
    made = makers_in(part for job in jobs_in(nest.steps) for part in job.parts)
    work["sweep nest" if sweep else "tile nest"] += 1
    touched = defaultdict[int, set[Tensor]](set)
    for place in places:
        if isinstance(place.step, Loop):
            work["step"] += place.runs
        for job in place.step.parts if isinstance(place.step, Job) else ():
            _count_traffic(work, job, place, touched[id(place.loop)])
            _count_kernel(work, job, place, nest, made, sweep)
    if sweep:
        _count_lanes(work, sweep)
    return work


def _count_traffic(work: Work, job: Job, place: Place, touched: set[Tensor]) -> None:
    """A body moves each array once, and a total twice more. A lookup moves what it picks."""
    sizes, picked = place.sizes, picked_by(job)
    moved = [(x, 1) for x in {*job.operands, *job.results} - touched]
    touched.update(x for x, _ in moved)
    if picked:
        moved = [(min(x, picked, key=lambda x: x.nbytes(sizes)), 1) for x, _ in moved]
    elif not sizes.keys().isdisjoint(job.reduced):
        moved += ((x, 2 * reducer_for(place.step).size) for x in job.results)
    for x, times in moved:
        work["byte"] += (nbytes := place.runs * times * x.nbytes(sizes))
        if x.dims and x.dims[-1] in sizes:
            work["row"] += nbytes / 4 / sizes[x.dims[-1]]
    if depth_of(job.op):
        work["multiply-add"] += place.runs * extent(job.dims, sizes)


def _count_kernel(
    work: Work, job: Job, place: Place, nest: Nest, made: Container[Tensor], sweep: Place | None
) -> None:
    sizes, scale, mode = place.sizes, place.runs * words_of(job.op), "sweep" if sweep else "tile"
    kind, result, elements = kind_of(job.op), job.results[0], scale * extent(job.dims, sizes)
    ends = {x: scale * extent(x.dims, sizes) for x in (*job.operands, *job.results)}
    if picked := picked_by(job):
        ends = {x: min(n, scale * extent(picked.dims, sizes)) for x, n in ends.items()}
    if not sweep and depth_of(job.op) and cpu.MAX_SPLIT * max(ends.values()) < elements:
        work["library multiply-add"] += elements
        work["tile matmul"] += sum(ends.values())
        return
    elements = max(ends.values()) if kind in ("copy", "ranking") else elements
    is_fused = result.computed if sweep else extent(job.reduced, {}) <= cpu.MAX_SPLIT
    kind = "arithmetic" if kind == "reduction" and is_fused else kind
    rows = " in long rows" if nest.region.has_long_rows and not sweep else ""
    if kind == "ranking":
        work[kind] += elements
    else:
        tail = cpu.tail_cost(extent(sweep.step.sweep.lanes[-1:], sweep.sizes)) if sweep else 1
        work[f"{mode} {kind}{rows if kind in _FUSIBLE else ''}"] += tail * elements
    if kind == "reduction" and not sweep:
        work["tile row"] += elements / max(extent(job.dims[-1:], sizes), MIN_RUN)
    if result.value in nest.isolated:
        work[f"tile isolated{rows}"] += ends[result]
    if not (sweep or rows) and result.value in nest.region.stored:
        work["tile memory"] += ends[result]
    for x in (x for x in ends if x not in made and not picked):
        # What all steps of a sweep read is laid out once.
        trips = sweep.step.trips if sweep and sweep.step.dim not in x.dims else 1
        work[f"{mode} operand{rows}"] += ends[x] / trips
    if not (result.computed or picked):
        work[f"{mode} result"] += ends[result]


def _count_lanes(work: Work, place: Place) -> None:
    loop, sizes, runs, _ = place
    jobs, (folds, lanes, unrolled, shared) = loop.jobs, loop.sweep
    totals, scale = totals_in(loop.sinks, unrolled), runs * words_of(jobs[-1].op)
    if loop.is_swept:
        work["sweep lane"] += totals * scale * extent(lanes, sizes) / folds / loop.trips
    for x in {x for job in jobs for x in (*job.operands, *job.results) if not x.computed}:
        if lanes[-1] in [dim for dim in x.dims if dim in lanes][:-1]:
            work["sweep transpose"] += scale * extent(x.dims, sizes)
    read = {x for job in jobs if job not in shared for x in job.operands}
    for x in read.intersection(job.results[0] for job in shared):
        work["sweep shared"] += scale * extent(x.dims, sizes)
    # Each total and each part of an operand is compiled as a small loop of its own.
    operands = {x for job in jobs for x in job.operands if x.dims and not x.computed}
    work["operation"] += folds * steps_in(jobs, unrolled) - (folds - 1) * steps_in(shared, unrolled)
    work["total"] += totals
    work["operand part"] += sum(parts_in(x.dims, unrolled) for x in operands)


def peak_of(steps: Sequence[Step], sizes: Sizes, written: Collection[Value] | None = None) -> int:
    """The bytes of the largest tile, with what its reducers keep beside their results.

    `written` is as in `Sizing`.
    """
    peak = 0
    for loop in (step for step in steps if isinstance(step, Loop)):
        places = {job: place for place, job in enumerate(loop.jobs)}
        groups = (loop.branches.shared, *loop.branches.own) if loop.branches else [places]
        bodies = (sorted(filter(places.__contains__, x), key=places.__getitem__) for x in groups)
        rows = [row_bytes(jobs, loop.dim, sizes, written) for jobs in bodies]
        # XLA is not sure to let the branches of a `switch` share their memory.
        row = sum(rows) if loop.branches and loop.branches.shared else max(rows)
        inner = peak_of(loop.body, {**sizes, loop.dim: loop.block}, written)
        merged = (job for job in loop.sinks if loop.dim in job.reduced)
        states = sum((reducer_for(job).size - 1) * job.results[0].nbytes(sizes) for job in merged)
        peak = max(peak, max(row * loop.block, inner) + states)
    return peak
