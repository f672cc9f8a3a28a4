"""Turning passes into loops: how much of its dim a tile takes, and which loops run inside it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import isqrt
from typing import NamedTuple

from ..._cpu.tiles import MAX_SPLIT
from ..._jaxpr.graph import Value
from ..analysis.rules import depth_of, is_deep
from ..analysis.signatures import ELEMENTWISE
from ..ir.jobs import Dim, Job, Sizes, Tensor, extent, flat, makers_in
from ..ir.loops import Loop, Pass, Step
from ..reducers.table import reducer_for
from ..targets.target import MINOR, Target
from .anchors import anchor_bytes, anchors_for
from .ordering import Ordering, Rules
from .rounds import apart, lagged_in, rounds_of, with_forms

FUSED_SOFTMAX = 16_384
"""A GPU runs a softmax along rows of up to this length as one kernel."""
PIECES = 8
"""So many pieces of a matmul's share take as much as a tile."""


def row_bytes(
    jobs: Sequence[Job], dim: Dim, sizes: Sizes, written: Collection[Value] | None
) -> int:
    """The most that is alive at a time for each element of `dim`. `written` is as in `Sizing`."""
    sizes = {**sizes, dim: 1}
    if written is not None:
        made = (x for job in jobs for part in job.parts for x in part.results if dim in x.dims)
        kept = {x.value: x for x in made if x.value in written or not x.computed}
        return max(sum(extent(x.dims, sizes) * x.value.dtype.itemsize for x in kept.values()), 1)
    alive: dict[Tensor, int] = {}
    total = peak = 0
    for job in reversed([part for each in jobs for part in each.parts]):
        for x in job.operands:
            if dim in x.dims and x not in alive:
                alive[x] = x.nbytes(sizes)
                total += alive[x]
        own = sum(x.nbytes(sizes) for x in job.results if dim in x.dims)
        # A job that sees a broadcast may have to write it out.
        seen = (4 * extent(flat(axes), sizes) for axes in job.seen if dim in flat(axes))
        peak = max(peak, total, own, *(() if job.op.primitive in ELEMENTWISE else seen))
        total -= sum(alive.pop(x, 0) for x in job.results)
    return max(peak, 1)


def even_block(size: int, most: int, least: int = 1) -> int:
    """Up to `most`: a near divisor of `size` if there is one, and whole vectors if many.

    It is never under `least`, and is over `most` only for that reason.
    """
    if most >= size or size < 2 * least:
        return size
    count = max(-(-size // most), 1)
    if -(-size // count) < least:
        return -(-size // (size // least))
    for unit in 128, 16, 1:
        blocks = range(most // unit * unit, max(most // 2, least - 1), -unit)
        if (unit > 1 or most < 32) and (exact := next((n for n in blocks if size % n == 0), 0)):
            return exact
    block = -(-size // count)
    return rounded if (rounded := -(-block // 16) * 16) <= most and block >= 32 else block


class Sizing(NamedTuple):
    """One way to choose blocks."""

    tile: int
    """The bytes that a tile's intermediates should take."""
    room: int
    """The bytes that they may take before the tile is cut along another dim too."""
    matmul_rows: int
    rows: int
    """The least block of any other loop. If over 1, tiles that are cut twice are about square."""
    target: Target
    written: Collection[Value] | None = None
    """If given, only these virtual values take memory. Otherwise all do, in 32 bits or more."""


def _least_block(job: Job, dim: Dim, sizes: Sizes, sizing: Sizing) -> int:
    if is_deep(depth_of(job.op)):
        left, right = (set(flat(axes)) for axes in job.seen)
        for side, other in (left - right, right - left), (right - left, left - right):
            if dim in side and extent(other, {}) > MAX_SPLIT:  # else it is a few weighted sums
                return -(-sizing.matmul_rows // extent(side - {dim}, sizes))
    is_cut = job.reducer and dim in job.reduced
    return max(sizing.rows, reducer_for(job).least_block() if is_cut else 1)


def _blocks(
    passes: Sequence[Sequence[Job]], dim: Dim, rules: Rules, sizing: Sizing, sizes: Sizes
) -> tuple[int, int | None]:
    """The block for `dim`. If that is too large, also one for a tile that is cut again."""
    row = max(row_bytes(jobs, dim, sizes, sizing.written) for jobs in passes)
    jobs = {job for each in passes for job in each if dim in job.dims}
    least = min(max(_least_block(job, dim, sizes, sizing) for job in jobs), dim.size)
    block = even_block(dim.size, max(sizing.tile // row, least), least)
    if block in sizing.target.slow_blocks and least < block < dim.size:
        block -= 1
    if least * row <= (sizing.room if least > 1 else sizing.tile):
        return block, None
    others = (x.size for x in rules.order if x is not dim and x not in sizes)
    side = isqrt(sizing.tile * max(others, default=1) // row) if sizing.rows > 1 else 1
    return block, even_block(dim.size, max(least, side), least)


def as_loops(
    passes: Sequence[Pass], rules: Rules, sizing: Sizing, sizes: Sizes
) -> dict[Pass, tuple[Step, ...]]:
    """For each pass of one region, its loop, after the jobs that are the same in all its tiles."""
    groups, loops = defaultdict(list), {}
    for each in passes:
        if lagged_in(each.jobs, [each.dim]):
            loops[each] = _in_rounds(each, rules, sizing, sizes)
        else:
            groups[each.dim].append(each)
    for dim, group in groups.items():
        block, outer = _blocks([each.jobs for each in group], dim, rules, sizing, sizes)
        if outer and (bodies := _nested(group, rules, sizing, {**sizes, dim: outer})):
            block = outer
        else:
            inner = {**sizes, dim: block}
            forms = [
                _with_running_sums(each.jobs, each.sinks, rules, sizing, inner) for each in group
            ]
            bodies = [[in_pieces(job, sizing, inner) for job in jobs] for jobs, _ in forms]
        for each, body in zip(group, bodies, strict=True):
            loops[each] = hoisted(Loop(dim, block, tuple(body), each.sinks))
    return {each: loops[each] for each in passes}


def _with_running_sums(
    jobs: Sequence[Job], sinks: Sequence[Job], rules: Rules, sizing: Sizing, sizes: Sizes
) -> tuple[tuple[Job, ...], tuple[Job, ...]]:
    """With each long sum of a softmax in its online form, which reads a tile once and not twice."""
    forms = {}
    for job, form in rules.online.items() if sizing.target.spares_traffic else ():
        is_last = form.operands[0].dims[-1] in job.reduced
        is_long = not is_last or extent(job.reduced, {}) > FUSED_SOFTMAX
        if is_long and len(form.operands) == 1 and sizes.keys().isdisjoint(job.reduced):
            forms[job] = form
    return with_forms(jobs, sinks, forms)


def _in_rounds(each: Pass, rules: Rules, sizing: Sizing, sizes: Sizes) -> tuple[Step, ...]:
    """The loops of a pass with rounds. All its jobs are in the innermost body, however many dims
    are cut, so that each is compiled once."""
    (dim, jobs, sinks), cut, tile = each, dict[Dim, int](), sizes
    while dim not in cut:
        block, outer = _blocks([jobs], dim, rules, sizing, tile)
        others = (x for x in rules.order if may_cut(jobs, x, [*cut, dim], sizes))
        inner = next(others, None) if outer else None
        cut[dim] = outer if inner and outer else block
        tile, dim = {**sizes, **cut}, inner or dim
        online = {job: form for job, form in rules.online.items() if inner in job.reduced}
        whole = {job: form for job, form in online.items() if not sizes.keys() & job.reduced}
        jobs, sinks = with_forms(jobs, sinks, whole)
    jobs, sinks = _with_running_sums(jobs, sinks, rules, sizing, tile)
    rounds, branches = rounds_of(jobs, sinks, cut, rules.isolated)
    skips = sizing.target.has_cheap_branches
    if not skips:
        own_rounds, own_branches = apart(jobs, sinks, cut)
        anchors = anchors_for(jobs, own_rounds, cut, rules.ties)
        if anchors is not None and sum(anchor_bytes(x, cut, sizes) for x in anchors) <= sizing.tile:
            rounds, branches, skips = own_rounds._replace(anchors=anchors), own_branches, True
    ends = tuple(dict.fromkeys((*sinks, *(job for own in rounds.lagged for job in own))))
    copies = dict(rounds.copies)
    body = tuple(in_pieces(job, sizing, tile) for job in jobs if job not in copies)
    loop = Loop(dim, cut.pop(dim), body, ends, branches=branches if skips else None)
    inner_sinks = tuple(job for job in ends if job not in copies)
    for dim, block in reversed(cut.items()):
        loop = Loop(dim, block, (loop._replace(sinks=inner_sinks),), ends)
    return hoisted(loop._replace(rounds=rounds))


def may_cut(jobs: Sequence[Job], dim: Dim, cut: Sequence[Dim], around: Sizes) -> bool:
    """Whether one body can run `jobs` with `dim` cut too. No total may get a share twice."""
    if dim in cut or dim in around or not any(dim in job.dims for job in jobs):
        return False
    for job in jobs:
        is_total = any(x is dim or x in cut or x in around for x in job.reduced)
        if dim in job.whole or (dim in job.reduced and job.results[0].computed):
            return False
        if is_total and not {dim, *cut}.issubset(job.dims):
            return False
    return True


def in_pieces(job: Job, sizing: Sizing, sizes: Sizes) -> Step:
    """`job`, or a loop over it: a tile's share of a weight's gradient is as large as the weight."""
    (result, *_), is_share = job.results, not sizes.keys().isdisjoint(job.reduced)
    uncut = [dim for dim in result.dims if dim not in sizes]
    nbytes = result.nbytes(sizes)
    is_large_share = is_share and uncut and depth_of(job.op) and nbytes > sizing.tile
    if sizing.target.adds_in_place or job.fused or not is_large_share:
        return job
    dim = max(uncut, key=lambda dim: dim.size)
    most = max(sizing.tile // PIECES * dim.size // nbytes, sizing.matmul_rows)
    return Loop(dim, even_block(dim.size, most), (job,), (job,))


def _nested(
    group: Sequence[Pass], rules: Rules, sizing: Sizing, sizes: Sizes
) -> list[Sequence[Step]] | None:
    """The bodies of passes whose tiles are tiled again, or `None` if one cannot be."""

    def is_large(dims: Sequence[Dim]) -> bool:
        return 4 * extent(dims, sizes) * MINOR > sizing.tile and not sizes.keys() >= set(dims)

    makers = (job for each in group for job in each.jobs if job.results[0].computed)
    large = (job for job in makers if any(is_large(x.dims) for x in job.results))
    is_computed = {x for job in large for x in job.results}.__contains__

    def is_sink(job: Job) -> bool:
        seen = zip(job.op.operands, job.seen, strict=True)
        views = (flat(axes) for x, axes in seen if x in job.region.values)
        reads = any(is_large([x for x in dims if x in job.dims]) for dims in views)
        reads |= any(map(is_computed, job.operands))
        return reads and not is_computed(job.results[0])

    def may_hold(x: Tensor) -> bool:
        return rules.may_hold(x) or x.nbytes(sizes) <= sizing.tile

    inner, bodies = {group[0].jobs[0].region: rules._replace(may_hold=may_hold)}, []
    for each in group:
        ordering = Ordering(each.jobs, set(filter(is_sink, each.jobs)), is_computed, inner, sizes)
        if ordering.blockers:
            return None
        bodies.append(ordering.steps(x.value for job in each.sinks for x in job.results))
    if not (passes := [step for body in bodies for step in body if isinstance(step, Pass)]):
        return None
    loops = as_loops(passes, rules, sizing, sizes)
    return [
        list(dict.fromkeys(x for step in body for x in loops.get(step, (step,))))  # type: ignore
        for body in bodies
    ]


def hoisted(loop: Loop) -> tuple[Step, ...]:
    """The jobs that are the same in all its tiles, and then the loop without them."""
    before, body = [], []
    varying = {x for jobs in loop.lagged for x in makers_in(jobs)}
    for step in loop.body:
        if type(step) is Job and loop.dim not in step.dims and varying.isdisjoint(step.operands):
            before.append(step)
        else:
            body.append(step)
            jobs = step.sinks if isinstance(step, Loop) else [step]
            varying.update(x for job in jobs for x in job.results)
    return (*before, loop._replace(body=tuple(body)))


def inside(blocks: Sizes, loop: Loop) -> tuple[Step, ...]:
    """`loop`, inside one for each dim that `blocks` cut."""
    steps = hoisted(loop)
    for dim, block in blocks.items():
        if block < dim.size:
            steps = hoisted(Loop(dim, block, steps, loop.sinks))
    return steps
