"""Planning *sweeps*: loops that add each element to a running total, and write no tile out.

A sweep runs along the dim that its sinks reduce. On a GPU, each step is one reduction with several
results, into which XLA fuses all the arithmetic.

XLA:CPU vectorises and threads an elementwise loop well, and a reduction badly. So there a sweep
keeps a total for each element of a small tile: its *lanes*. Each step adds a few such tiles, its
*folds*, in one fused loop. The lanes are reduced at the end.
"""

from collections.abc import Collection, Iterable
from math import prod

from jax import lax

from ..._cpu import tiles as cpu
from ..._cpu.packs import PACK_BYTES
from ..analysis.signatures import ELEMENTWISE, JOINS, REDUCERS
from ..ir.jobs import Dim, Job, Sizes, extent, flat, is_thin
from ..ir.loops import Loop, Pass, Step, Sweep
from ..ir.naming import Graph
from .sizing import even_block, inside

_FINDERS = lax.argmin_p, lax.argmax_p
FUSED_TOTALS = PACK_BYTES // 4
"""On a GPU, a sink with more totals than a pack holds is reduced as one array."""
_MIN_ROWS = 64
"""A tile with so many rows spends little time on reading what they all share."""


def unrolled_in(graph: Graph) -> frozenset[Dim] | None:
    """The short dims that a sweep holds as separate arrays, or `None` if it cannot run `graph`."""
    inner = [job for job in graph.jobs if job.results[0].computed]
    seen = (flat(axes) for job in (*inner, *graph.sinks) for axes in job.seen)
    short = {dims[-1] for dims in seen if dims and dims[-1].size <= cpu.MAX_FEATURES}
    for job in graph.sinks:  # the columns of `v` in `kernel @ v`, however it is transposed
        large = {dim for x in job.operands if x.computed for dim in x.dims}
        short.update(dim for dim in job.dims if dim not in large and dim.size <= cpu.MAX_FEATURES)
    unrolled = frozenset(short.union(*(job.reduced for job in inner)))
    jobs = *inner, *graph.sinks
    if any(parts_in(job.dims, unrolled) > cpu.MAX_UNROLLED for job in jobs):
        return None
    if any(dim.size > cpu.MAX_FEATURES for dim in unrolled):
        return None
    return unrolled if all(_is_pointwise(job, unrolled) for job in jobs) else None


def _is_pointwise(job: Job, unrolled: Collection[Dim]) -> bool:
    """Whether it is elementwise work, and then perhaps a reduction by one operation."""
    kind = job.op.primitive
    if kind in _FINDERS:
        return len(job.reduced) == 1
    if kind is not lax.dot_general_p:
        return job.moves or kind in ELEMENTWISE or kind is lax.iota_p or REDUCERS.get(kind) in JOINS
    return is_thin(job, set(job.dims).difference(unrolled))


def as_sweep(
    each: Pass, limits: Sizes, unrolled: frozenset[Dim], tile: int, operations: int
) -> tuple[Step, ...]:
    """Its loops, whose lanes and intermediates take about `tile` bytes at most.

    It has as many folds as give XLA up to so many `operations` to compile. No block is over its
    `limits`.
    """
    dim, is_swept = each.dim, each.dim in each.sinks[0].reduced
    *outer, vector = order = _order_of(each, unrolled)
    shared = _shared_in(each, unrolled) if is_swept and packs_in(each.sinks, unrolled) > 1 else ()
    steps = steps_in(set(each.jobs).difference(shared), unrolled)
    # Along the swept dim, XLA vectorises one fold only.
    most_folds = min(cpu.MAX_FOLDS, dim.size // 2) if is_swept and vector is not dim else 1
    folds = max(min(operations // steps, most_folds), 1)
    totals = totals_in(each.sinks, unrolled)
    width = max(4, *(x.value.dtype.itemsize for job in each.jobs for x in job.results))
    pack = min(totals * width, PACK_BYTES)
    room = max(min(cpu.LANES_BYTES // pack, tile // (folds + totals) // width), 1)
    left, blocks = room // (min(cpu.MIN_VECTOR, dim.size) if vector is dim else 1), {}
    for other in (x for x in reversed(order) if x is not dim):
        blocks[other] = even_block(other.size, max(min(left, limits.get(other, left)), 1))
        left //= blocks[other]
    most = max(min(room // prod(blocks.values()), limits.get(dim, dim.size * folds) // folds), 1)
    if is_swept and vector is not dim:
        lines = _lines(dim.size, min(most, max(dim.size // cpu.MIN_TERMS, 1)), folds)
    else:
        lines = even_block(dim.size, most)
    # XLA shares a loop by its first axis that has more than one element.
    outer.sort(key=lambda x: blocks.get(x, lines) in cpu.UNSHARED)
    sweep = Sweep(folds, (*outer, vector), unrolled, shared)
    return inside(blocks, Loop(dim, folds * lines, each.jobs, each.sinks, sweep))


def as_reduction(
    each: Pass, limits: Sizes, unrolled: frozenset[Dim], tile: int
) -> tuple[Step, ...]:
    """Its loops on a GPU. If XLA does store two arrays of a tile, they take `tile` bytes."""
    dims = {x: None for job in each.jobs for x in job.dims}
    others = sorted((x for x in dims if x not in (each.dim, *unrolled)), key=lambda x: x.size)
    is_wide = any(parts_in(job.results[0].dims, unrolled) > FUSED_TOTALS for job in each.sinks)
    short = [x for x in dims if x in unrolled and is_wide]
    width = max(4, *(x.value.dtype.itemsize for job in each.jobs for x in job.results))
    room = max(tile // (2 * width), 1)
    block = even_block(each.dim.size, max(room // min(extent(others, {}), _MIN_ROWS), 1))
    left, blocks = room // block, {}
    for other in reversed(others):
        blocks[other] = even_block(other.size, max(min(left, limits.get(other, left)), 1))
        left //= blocks[other]
    sweep = Sweep(1, (*short, *others, each.dim), unrolled, ())
    return inside(blocks, Loop(each.dim, block, each.jobs, each.sinks, sweep))


def _shared_in(each: Pass, unrolled: frozenset[Dim]) -> tuple[Job, ...]:
    """The jobs that XLA would repeat in the loop of each pack, as for a pair's distance."""
    inner = (job for job in each.jobs if job.results[0].computed and each.dim in job.dims)
    return tuple(job for job in inner if unrolled.isdisjoint(job.results[0].dims))


def _order_of(each: Pass, unrolled: frozenset[Dim]) -> list[Dim]:
    """The dims of its lanes, the one that is vectorised last."""
    dims = dict.fromkeys(x for job in each.jobs for x in job.dims if x not in unrolled)
    for x in (x for job in each.jobs for x in (*job.operands, *job.results) if not x.computed):
        own = [dim for dim in x.dims if dim in dims]
        if len(own) == len(dims) and own and cpu.tail_cost(own[-1].size) < cpu.MAX_TAIL_COST:
            return own  # an array as large as the lanes would cost much to transpose
    others = sorted((x for x in dims if x is not each.dim), key=lambda x: x.size)
    if others and each.dim in each.sinks[0].reduced:
        size = others[-1].size
        if size >= each.dim.size or cpu.tail_cost(size) < cpu.MAX_TAIL_COST:
            return [*others[:-1], each.dim, others[-1]]
    return [*others, each.dim]


def parts_in(dims: Iterable[Dim], unrolled: frozenset[Dim]) -> int:
    """In how many arrays a sweep holds a value with these `dims`."""
    return extent(unrolled.intersection(dims), {})


def totals_in(sinks: Iterable[Job], unrolled: frozenset[Dim]) -> int:
    """How many running totals each lane has. An `argmin` has two: a value and its place."""
    arrays = (
        (job.results[0], 2 if job.op.primitive in _FINDERS or job.fused else 1) for job in sinks
    )
    return sum(count * parts_in(x.dims, unrolled) for x, count in arrays)


def packs_in(sinks: Collection[Job], unrolled: frozenset[Dim]) -> int:
    """In how many loops a step updates its totals."""
    width = max(4, *(job.op.operands[0].dtype.itemsize for job in sinks))
    return -(-totals_in(sinks, unrolled) * width // PACK_BYTES)


def steps_in(jobs: Iterable[Job], unrolled: frozenset[Dim]) -> int:
    """About how many operations XLA compiles for them."""
    return sum(parts_in(job.dims, unrolled) for job in jobs)


def _lines(size: int, most: int, folds: int) -> int:
    """How much of `size` a fold takes: up to `most`, and so that the last block overlaps least."""
    most = min(most, size // folds)
    lengths = range(most, min(3 * most // 4, max(most - 2, 0)), -1)
    return min(lengths, key=lambda n: (n in cpu.UNSHARED, -size % (n * folds) * 64 // size))
