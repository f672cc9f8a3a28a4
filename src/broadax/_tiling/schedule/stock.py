"""What XLA does with a region that is left alone, and how much work that is. See `work.py`."""

from collections.abc import Callable, Collection
from itertools import accumulate

import numpy as np
from jax import lax

from ..._arrays.primitives import as_sum_to_shape
from ..._compat import LIBRARY_FUSES_WRONGLY, LIBRARY_STREAMS
from ..._cpu import tiles as cpu
from ..._cpu.sum_plan import MIN_RUN
from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.primitives import primitives
from ..._views.primitives import read_p
from ..analysis.fused_whole import is_fused_whole
from ..analysis.fusion import is_stored, kind_of, readers_past_moves
from ..analysis.regions import Region
from ..analysis.rules import depth_of
from ..analysis.signatures import ELEMENTWISE, is_move
from ..targets.target import MINOR, Target
from .work import Work, words_of

_LIBRARY = primitives(
    "abs add add_any div dot_general exp integer_pow log logistic max min mul neg reduce_max "
    "reduce_min reduce_sum rsqrt sqrt square stop_gradient sub tanh"
)
_REACH = 16
"""How many sinks one kernel may have, and within how many operations they must come together."""


def work_left_alone(region: Region) -> Work:
    """The CPU's kernel library takes the reductions and the matmuls, and pays for each row."""
    work, mode = Work(float), "fused" if is_one_kernel(region) else "stock"
    for op in (op for op in region.ops if not is_move(op)):
        largest = max((*op.operands, *op.results), key=lambda x: x.size)
        elements, kind = largest.size * words_of(op), kind_of(op)
        rows = elements / next((n for n in reversed(largest.shape) if n != 1), 1)
        if depth := depth_of(op):
            work["multiply-add"] += depth * op.results[0].size
            work["library multiply-add"] += depth * op.results[0].size * words_of(op)
            work[f"{mode} matmul"] += elements
        elif kind == "reduction":
            where = "along" if len(largest.shape) - 1 in op.eqn.params.get("axes", ()) else "across"
            work[f"stock reduction {where} rows"] += elements * (mode == "stock")
            work[f"stock row of a reduction {where} rows"] += rows
        else:
            kind = "arithmetic" if kind == "division" else kind
            owner = mode if kind == "arithmetic" else "stock"
            work[kind if kind == "ranking" else f"{owner} {kind}"] += elements
            work["stock row of arithmetic"] += rows
    stretched = [op.results[0] for op in region.ops if _is_stretched(op, region)]
    made = (x for op in region.ops if not is_move(op) for x in op.results)
    is_guarded = _has_a_guarded_sum(region)
    stored = [
        x
        for x in made
        if x in region.values and (is_stored(x) or _is_copied(x) or (is_guarded and depth_of(x.op)))
    ]
    work["byte"] += sum(x.footprint * (1 + len(readers_past_moves(x))) for x in stored)
    work["stock broadcast"] += sum(x.footprint for x in stretched) / 4
    if mode == "fused":  # the library holds a few rows at a time, but all of a matmul's operand
        stored = [x for x in stored if any(map(depth_of, readers_past_moves(x)))]
    cached = cpu.LARGE_BYTES if mode == "fused" else cpu.FRESH_BYTES
    if most_alive([*stored, *stretched], lambda x: x.footprint) > cached:
        work["fresh memory"] += sum(x.footprint for x in stored) / 4
    return work


def _is_copied(value: Value) -> bool:
    """Whether it is written out for the library, which cannot gather."""
    kind = value.op.primitive
    return kind is read_p or (kind is lax.gather_p and value.shape[-1] >= MIN_RUN)


def most_alive(values: Collection[Value], nbytes: Callable[[Value], int]) -> int:
    """The most bytes that they take at a time, if one may take the place of what it is made of."""
    starts = ((x.op.number, nbytes(x)) for x in values)
    read = ((x, readers_past_moves(x)) for x in values)
    ends = ((max(op.number for op in ops), -nbytes(x)) for x, ops in read if ops)
    return max(accumulate(change for _, change in sorted((*starts, *ends))), default=0)


def is_one_kernel(region: Region) -> bool:
    """Whether the CPU's library runs it as one kernel: it knows each step, and they all meet."""

    def is_known(op: Op) -> bool:
        return not _is_stretched(op, region) if is_move(op) else op.primitive in _LIBRARY

    def later(op: Op) -> list[Op]:
        near = (x for x in op.results[0].reader_ops if x.number <= last.number + _REACH)
        return list(filter(is_known, near))

    last = region.ops[-1]
    suits = region.has_long_rows and last.results[0].dtype == np.float32
    suits = suits and not _has_a_guarded_sum(region)
    if not (suits and len(region.sinks) <= _REACH and all(map(is_known, region.ops))):
        return False
    return bool(set.intersection(*(flood([sink], later) for sink in region.sinks)))


def _is_stretched(op: Op, region: Region) -> bool:
    """Whether it broadcasts a virtual value."""
    grown = (x for x in op.operands if x.size < op.results[0].size)
    return is_move(op) and not region.values.isdisjoint(grown)


def is_streamed(region: Region) -> bool:
    """Whether stock JAX is sure to hold none of it, not even inside the library."""

    def is_plain(op: Op) -> bool:
        is_source = depth_of(op) >= cpu.STREAMED_DEPTH and region.values.isdisjoint(op.operands)
        return is_source or op.primitive in ELEMENTWISE

    *inner, last = region.ops
    return (
        LIBRARY_STREAMS
        and is_one_kernel(region)
        and all(map(is_plain, inner))
        and last.eqn.params.get("axes") == (len(last.operands[0].shape) - 1,)
        and not region.stored
    )


def _has_a_guarded_sum(region: Region) -> bool:
    """An old library is not trusted to fuse a sum: see `emit/sums.py`."""
    return LIBRARY_FUSES_WRONGLY and any(as_sum_to_shape(op.eqn) is not None for op in region.ops)


def is_stored_for_a_sum(region: Region) -> bool:
    """Whether a matmul's result would be, where stock JAX may fuse it away."""
    return _has_a_guarded_sum(region) and any(map(depth_of, region.ops))


def is_sure_to_be_stored(region: Region, target: Target) -> bool:
    """Whether one of its largest values would be, if it were left alone.

    An accelerator stores a value that several read. The CPU's library may fuse even that, unless
    it is an old one, for which `sums.py` has the operand of each sum written out.
    """
    large = (x for x in region.values if MINOR * x.footprint > region.largest.footprint)
    if not target.has_kernel_library:
        return any(is_stored(x) and not is_move(x.op) for x in large)
    readers = (op for x in large for op in x.reader_ops)
    return LIBRARY_FUSES_WRONGLY and any(as_sum_to_shape(op.eqn) is not None for op in readers)


def is_fused_away(region: Region, target: Target) -> bool:
    """Whether a GPU would store none of it."""
    return target.spares_traffic and is_fused_whole(region)


def stored_in(region: Region, target: Target) -> Collection[Value]:
    """The values that it stores if it is left alone."""
    if target.has_kernel_library:
        return region.stored
    return () if is_fused_away(region, target) else region.written()
