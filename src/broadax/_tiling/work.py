"""Counting the work in each way to run a region on the CPU. `_cpu/prices.py` prices it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np
from jax import lax

from .._compat import LIBRARY_STREAMS
from .._cpu import tiles as cpu
from .._cpu.prices import PRICES
from .._cpu.sum_plan import MIN_RUN
from .._jaxpr.graph import Op, Value, flood
from .._jaxpr.primitives import primitives
from .dims import Sizes
from .growth import bytes_of, depth_of, maker_of, readers_of, size_of
from .jobs import Job, extent
from .loops import Loop, Step, Sweep, parts_of
from .regions import Region
from .signatures import ELEMENTWISE, PLACEMENTS, REDUCERS, is_move
from .sweeps import parts_in, steps_in, totals_in

Work: TypeAlias = defaultdict[str, float]
"""How much there is of each kind that has a price. An element of 8 bytes counts twice."""

_KINDS = {
    **dict.fromkeys(ELEMENTWISE, "function"),
    **dict.fromkeys(REDUCERS, "reduction"),
    **dict.fromkeys(
        PLACEMENTS
        | primitives(
            "abs add add_any and ceil clamp convert_element_type copy eq floor ge gt integer_pow "
            "is_finite le lt max min mul name ne neg not or pvary round select_n sign square "
            "stop_gradient sub xor"
        ),
        "arithmetic",
    ),
    **dict.fromkeys(primitives("div rem sqrt rsqrt"), "division"),
    **dict.fromkeys(primitives("exp exp2 log tanh logistic erf"), "exp"),
    **dict.fromkeys(primitives("argmin argmax"), "argmin"),
    **dict.fromkeys(primitives("top_k sort"), "ranking"),
    lax.gather_p: "copy",
}
_FUSIBLE = "arithmetic", "division", "exp", "reduction"
"""The library has prices of its own for these, where it fuses them."""
_LIBRARY = primitives(
    "abs add add_any div dot_general exp integer_pow log logistic max min mul neg reduce_max "
    "reduce_min reduce_sum rsqrt sqrt square stop_gradient sub tanh"
)


def seconds_of(work: Work) -> float:
    return 1e-9 * sum(PRICES.get(name, 0) * amount for name, amount in work.items())


def _kind(op: Op) -> str:
    return _KINDS.get(op.primitive, "copy")


def _words(op: Op) -> float:
    return max(1, *(x.dtype.itemsize / 4 for x in (*op.operands, *op.results)))


def _placed(steps: Sequence[Step], sizes: Sizes, times: int) -> Iterator[tuple[Step, Sizes, int]]:
    """Each job and each loop, with the blocks that it runs on, and how often it runs."""
    for step in steps:
        if isinstance(step, Loop):
            inner = {**sizes, step.dim: step.block}, times * step.count
            yield step, *inner
            yield from _placed(step.body, *inner)
        else:
            yield from ((part, sizes, times) for part in parts_of(step))


def work_in(nest: Sequence[Step], isolated: Collection[Value]) -> Work:
    work, places = Work(float), list(_placed(nest, {}, 1))
    sweeps = [(x, x.sweep, at, n) for x, at, n in places if isinstance(x, Loop) and x.sweep]
    way = "sweep" if sweeps else "tile"
    made = {x for job, _, _ in places if isinstance(job, Job) for x in job.results}
    work[f"{way} nest"] += 1
    tail = max((_count_lanes(work, *each) for each in sweeps), default=1)
    for step, sizes, times in places:
        if isinstance(step, Loop):
            continue
        scale, kind, result = times * _words(step.op), _kind(step.op), step.results[0]
        ends = {x: scale * extent(x.dims, sizes) for x in (*step.operands, *step.results)}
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
        if way == "tile" and result.value in step.region.values and _is_stored(result.value):
            work[f"tile memory{rows}"] += ends[result]
        work[f"{way} operand{rows}"] += sum(n for x, n in ends.items() if x not in made)
        work[f"{way} result"] += ends[result] * (not result.computed)
    return work


def _count_lanes(work: Work, loop: Loop, sweep: Sweep, sizes: Sizes, times: int) -> float:
    """Gives the `tail_cost` of its loops."""
    jobs = [job for job in loop.body if isinstance(job, Job)]
    totals, scale = totals_in(loop.sinks, sweep.unrolled), times * _words(jobs[-1].op)
    is_swept = loop.dim in loop.sinks[0].reduced
    lanes = totals * scale * extent(sweep.lanes, sizes) / sweep.folds / loop.count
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
    *_, loop = (x for x, _, _ in _placed(nest, {}, 1) if isinstance(x, Loop))
    assert loop.sweep
    jobs, unrolled = [job for job in loop.body if isinstance(job, Job)], loop.sweep.unrolled
    shared = steps_in(loop.sweep.shared, unrolled)
    operands = {x for job in jobs for x in job.operands if x.dims and not x.computed}
    return (
        0.14
        + 0.0007 * (loop.sweep.folds * (steps_in(jobs, unrolled) - shared) + shared)
        + 0.018 * totals_in(loop.sinks, unrolled)
        + 0.009 * sum(parts_in(x.dims, unrolled) for x in operands)
    )


def work_left_alone(region: Region) -> Work:
    """XLA stores a value that has several readers, or one that it cannot fuse it with.

    Its kernel library takes the reductions and the matmuls, and pays for each row.
    """
    work, way = Work(float), "fused" if _is_one_kernel(region) else "stock"
    for op in (op for op in region.ops if not is_move(op)):
        largest = max((*op.operands, *op.results), key=size_of)
        elements, kind = size_of(largest) * _words(op), _kind(op)
        rows = elements / next((n for n in reversed(largest.shape) if n != 1), 1)
        if depth := depth_of(op):
            work["multiply-add"] += depth * size_of(op.results[0]) * _words(op)
            work[f"{way} matmul"] += elements
        elif kind == "reduction":
            where = "along" if len(largest.shape) - 1 in op.eqn.params.get("axes", ()) else "across"
            work[f"stock reduction {where} rows" if way == "stock" else "fused reduction"] += (
                elements
            )
            work[f"stock row of a reduction {where} rows"] += rows
        else:
            kind = "arithmetic" if kind == "division" else kind
            work[kind if kind == "ranking" else f"{way} {kind}"] += elements
            work["stock row of arithmetic"] += rows
    stretched = [op.results[0] for op in region.ops if _is_stretched(op, region)]
    made = (x for op in region.ops if not is_move(op) for x in op.results)
    stored = [x for x in made if x in region.values and _is_stored(x)]
    work["stock broadcast"] += sum(map(bytes_of, stretched)) / 4
    if way == "fused":  # the library holds a few rows at a time, but all of a matmul's operand
        stored = [x for x in stored if any(map(depth_of, _readers(x)))]
    cached = cpu.LARGE_BYTES if way == "fused" else cpu.FRESH_BYTES
    memory = "fresh" if _peak([*stored, *stretched]) > cached else "cached"
    work[f"{memory} memory"] += sum(map(bytes_of, stored)) / 4
    return work


def _peak(values: Collection[Value]) -> int:
    """The most bytes that they take at a time, if one may take the place of what it is made of."""
    starts = ((maker_of(x).number, bytes_of(x)) for x in values)
    ends = ((max(op.number for op in _readers(x)), -bytes_of(x)) for x in values if _readers(x))
    return max(accumulate(change for _, change in sorted((*starts, *ends))), default=0)


def _is_one_kernel(region: Region) -> bool:
    """The library fuses all that leads to one result, if it knows each step."""

    def is_known(op: Op) -> bool:
        return not _is_stretched(op, region) if is_move(op) else op.primitive in _LIBRARY

    def makers(op: Op) -> list[Op]:
        made = (x.maker for x in op.operands if isinstance(x.maker, Op))
        return [each for each in made if each.number >= region.ops[0].number]

    last = region.ops[-1]
    suits = region.has_long_rows and last.results[0].dtype == np.float32
    return suits and all(map(is_known, region.ops)) and region.sinks <= flood([last], makers)


def _is_stretched(op: Op, region: Region) -> bool:
    """Whether it broadcasts a virtual value."""
    grown = (x for x in op.operands if size_of(x) < size_of(op.results[0]))
    return is_move(op) and not region.values.isdisjoint(grown)


def is_streamed(region: Region) -> bool:
    """Whether stock JAX is sure to hold none of it, not even inside the library."""

    def is_plain(op: Op) -> bool:
        is_source = depth_of(op) >= cpu.STREAMED_DEPTH and region.values.isdisjoint(op.operands)
        return is_source or op.primitive in ELEMENTWISE

    *inner, last = region.ops
    return (
        LIBRARY_STREAMS
        and _is_one_kernel(region)
        and all(map(is_plain, inner))
        and last.eqn.params.get("axes") == (len(last.operands[0].shape) - 1,)
        and not any(map(_is_stored, region.values))
    )


def _readers(value: Value) -> set[Op]:
    """Past any moves."""
    direct = readers_of(value)
    return {x for op in direct for x in (_readers(op.results[0]) if is_move(op) else [op])}


def _is_stored(value: Value) -> bool:
    readers = _readers(value)
    fuses = (op.primitive in ELEMENTWISE or _kind(op) == "reduction" for op in readers)
    return len(readers) > 1 or not all(fuses) or any(map(depth_of, readers))
