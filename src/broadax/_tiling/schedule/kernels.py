"""The cost model's count for an accelerator, of a nest or of a region that is left alone.

Its compiler fuses each chain of cheap operations into the *kernel* that needs its result. A kernel
multiplies matrices, moves bytes and does arithmetic all at once, so it takes as long as the slowest
of the three, or as its launch. Only that work is counted.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._arrays.operands import is_narrow
from ..._arrays.reductions import group_for
from ..._cpu.packs import PACK_BYTES
from ..._jaxpr.graph import Value, flood
from ..._jaxpr.primitives import piece_p, primitives
from ..analysis.bulk import independence_of
from ..analysis.fusion import is_fusible, kind_of
from ..analysis.regions import is_deep_product
from ..analysis.rules import depth_of, products_in
from ..ir.jobs import Job, Sizes, Tensor, behind, extent, makers_in, picked_by
from ..ir.loops import Loop, Nest, Place, places_in
from ..ir.naming import Graph
from ..reducers.matches import MATCHES
from ..targets.target import Target
from ..tiles.pieces import unrolling
from .sizing import FUSED_SOFTMAX
from .sweeps import totals_in
from .work import Work, priced, words_of

_PRODUCTS = primitives("mul square integer_pow")
RUNNING_SOFTMAX, RUNNING_COUNT = 18, 6
"""The operations for each element, where one reduction finds an extreme and a sum with it."""
UNKNOWN_STEPS = 100
"""What a `while_loop` is taken to run for, if each wait for the host counts as a few steps."""


class _Kernel(NamedTuple):
    jobs: set[Job]
    results: list[Job]
    """Those of its jobs whose results it writes."""
    place: Place


def kernels_of_nest(nest: Nest, target: Target) -> Work:
    written = () if nest.sweep else {*nest.region.written(target.spares_traffic), *nest.isolated}
    places = list(places_in(nest.steps))
    work = _counted([x for x in places if isinstance(x.step, Job)], written, target)
    for loop, sizes, runs, _ in (x for x in places if isinstance(x.step, Loop)):
        work["launch"] += runs * (2 + len(loop.sinks))  # to count, to slice, and to keep results
        if loop.sweep and 4 * totals_in(loop.sinks, loop.sweep.unrolled) > PACK_BYTES:
            uses = 1 + len({frozenset(job.reduced) for job in loop.sinks})
            pairs = extent(set(loop.sweep.lanes) - loop.sweep.unrolled, sizes)
            work["byte"] += 4 * uses * runs * pairs  # XLA stores what the totals share
    return work


def kernels_left_alone(graph: Graph, target: Target) -> Work:
    places = [Place(job, {}, 1, None) for job in graph.jobs]
    return _counted(places, graph.region.written(), target._replace(spares_traffic=False))


def _counted(places: Sequence[Place], written: Collection[Value], target: Target) -> Work:
    work = Work(float)
    for kernel in _kernels(places, written, target):
        parts = _arithmetic(kernel), *_traffic_and_products(kernel), Work(float, launch=1)
        slowest = max(parts, key=lambda x: priced(x, target.prices.running))
        for kind, amount in (*slowest.items(), *_around(kernel, target)):
            work[kind] += kernel.place.runs * amount
    return work


def _kernels(
    places: Sequence[Place], written: Collection[Value], target: Target
) -> Iterable[_Kernel]:
    """Reductions along the same dims of the same arrays share one, unless one needs the other."""
    fused: dict[Tensor, Job] = {}
    depths, kernels = Counter[Tensor](), dict[Hashable, _Kernel]()
    every = [place.step for place in places]
    spread = (x for job in every if job.results[0].computed for x in job.operands)
    repeated = behind(spread, makers_in(job for job in every if not job.reducer))
    """What is broadcast back over the tile, as a row's maximum is."""

    def fused_into(job: Job) -> Iterable[Job]:
        return (fused[x] for x in job.operands if x in fused)

    for place in places:
        job: Job = place.step
        result, is_swept = job.results[0], bool(place.loop and place.loop.sweep)
        if result.computed:
            is_fusible_here = is_swept or is_fusible(job.op, target.spares_traffic)
            is_fused = is_fusible_here and result.value not in written
        else:
            is_fused = _is_in_a_softmax(place) and result in repeated
            is_fused |= not job.reducer and is_fusible(job.op, False)
        depth = max((depths[x] for x in job.operands), default=0)
        depths.update(dict.fromkeys(job.results, depth + (not is_fused)))
        if is_fused:
            fused |= makers_in([job])
            continue
        jobs = flood([job], fused_into)
        read = frozenset(x for y in jobs for x in y.operands if x.computed and x not in fused)
        is_shared = is_swept or (kind_of(job.op) == "reduction" and not depth_of(job.op))
        alike = () if is_swept else (read, frozenset(job.reduced), depth)
        key = (id(place.loop), place.runs, alike) if is_shared else job
        kernel = kernels.setdefault(key, _Kernel(set(), [], place))
        kernel.jobs.update(jobs)
        kernel.results.append(job)
    return kernels.values()


def _is_in_a_softmax(place: Place) -> bool:
    """Whether it reduces whole rows of a matmul's result, so short that a kernel can hold one."""
    job: Job = place.step
    is_plain = kind_of(job.op) == "reduction" and not (depth_of(job.op) or job.fused)
    is_of_rows = is_plain and job.reduced == job.operands[0].dims[-1:]
    is_whole = place.sizes.keys().isdisjoint(job.reduced)
    is_short = is_whole and extent(job.reduced, {}) <= FUSED_SOFTMAX
    return is_of_rows and is_short and is_deep_product(job.region.largest)


def _is_matmul(job: Job, place: Place) -> bool:
    return bool(depth_of(job.op)) and not (place.loop and place.loop.sweep)


def _arithmetic(kernel: _Kernel) -> Work:
    work, sizes = Work(float), kernel.place.sizes
    for job in (job for job in kernel.jobs if not _is_matmul(job, kernel.place)):
        kind = kind_of(job.op)
        if job.fused:
            operations = RUNNING_COUNT if job.reducer in MATCHES else RUNNING_SOFTMAX
            work["arithmetic"] += operations * extent(job.dims, sizes)
        elif kind in ("copy", "ranking"):
            work["copy"] += extent((picked_by(job) or job.results[0]).dims, sizes)
        else:  # the addition of a sum is fused with the product before it
            is_free = job.reducer == "sum" and job.op.operands[0].made_by in _PRODUCTS
            work[kind] += 0 if is_free else words_of(job.op) * extent(job.dims, sizes)
    return work


def _around(kernel: _Kernel, target: Target) -> Iterator[tuple[str, float]]:
    """The work of the further kernels that its job takes."""
    job, sizes = kernel.results[0], kernel.place.sizes
    if kind_of(job.op) == "ranking":
        yield from (("ranking", _ranked(job, sizes, target)), ("launch", 8))
    elif job.fused and job.operands[1:]:  # it finds the peak, and writes out the weights
        yield from (("byte", 3 * _nbytes(job.operands[0], sizes)), ("launch", 4))
    elif job.op.primitive is piece_p:
        yield from _inside_a_piece(job, sizes, target)
    elif job.reducer and not _is_matmul(job, kernel.place):
        yield "launch", 2
    elif job.results[0].dims[2:] and not sizes.keys().isdisjoint(job.reduced):
        yield "byte", 2 * job.results[0].nbytes(sizes)  # such a share is transposed, and then added


def _inside_a_piece(job: Job, sizes: Sizes, target: Target) -> Iterator[tuple[str, float]]:
    """Unrolled steps share a few kernels, but each has its own for a matmul or a factorisation."""
    jaxpr, dims = job.op.eqn.params["jaxpr"], job.results[0].dims
    length, share = jaxpr.eqns[-1].params.get("length"), extent(dims, sizes) / extent(dims, {})
    steps, together = (length, unrolling(job, sizes, target)) if length else (UNKNOWN_STEPS, 1)
    yield "launch", 5 * steps / together
    for op in (op for op in independence_of(jaxpr).inner_ops if not is_fusible(op, False)):
        yield "launch", 2 * steps
        yield "byte", steps * share * sum(x.nbytes for x in (*op.operands, *op.results))
        yield "multiply-add", steps * share * products_in(op)


def _ranked(job: Job, sizes: Sizes, target: Target) -> float:
    """How many elements go through a sort or a `top_k`. Few do in `top_k_by_groups`."""
    count, k = extent(job.operands[0].dims, sizes), job.op.eqn.params.get("k", 0)
    row = extent(job.reduced, sizes)
    group = group_for(row, k, job.op.operands[0].dtype) if target.spares_traffic else None
    return count / group + count / row * k * group if group else count


def _traffic_and_products(kernel: _Kernel) -> list[Work]:
    jobs, results, place = kernel
    sizes, made = place.sizes, makers_in(jobs)
    traffic, products = Work(float), Work(float)
    for x in {x for job in jobs for x in job.operands if x not in made}:
        lookups = [job for job in jobs if x in job.operands]
        is_looked_up = all(kind_of(job.op) == "copy" and job.reducer == "pick" for job in lookups)
        traffic["byte"] += 0 if is_looked_up else _nbytes(x, sizes)
    for job in results:
        is_total = not sizes.keys().isdisjoint(job.reduced)
        for x in job.results:  # a total is read and written, in float32
            traffic["byte"] += 2 * x.nbytes(sizes) if is_total else _nbytes(x, sizes)
        if _is_matmul(job, place):
            narrow = "narrow " * all(is_narrow(x.dtype) for x in job.op.operands)
            products[f"{narrow}multiply-add"] += extent(job.dims, sizes)
    return [traffic, products]


def _nbytes(x: Tensor, sizes: Sizes) -> int:
    return extent(x.dims, sizes) * x.value.dtype.itemsize
