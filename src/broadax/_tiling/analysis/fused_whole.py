"""Telling whether a GPU's compiler would fuse a region into its reductions, and store none of it.

It does for `((x[:, None] - y) ** 2).sum(-1).min(1)`. No loop is faster than that. The rules are
from compiling for an H100, and err towards no, since a wrong yes costs the memory.
"""

from collections.abc import Collection, Hashable

from ..._jaxpr.graph import Op, Value, flood
from .fusion import kind_for_fusion, kind_of, readers_past_moves
from .regions import Region
from .rules import depth_of
from .signatures import ELEMENTWISE, REDUCERS, is_move

FUSED_TERMS = 16
"""A reduction of fewer terms is fused into another."""
ARGMIN_TERMS, ARGMIN_ROW = 64, 256
"""Into an `argmin`, so are up to so many, if its rows are so many times as long."""
_COSTS = {"arithmetic": 1, "reduction": 1, "exp": 12, "division": 40, "function": 40}
"""About what XLA reckons that an element costs, in additions."""
_BYTE_COST = 2
"""The least that it reckons for writing or reading a byte."""
_DISTANCE_COST = 11
"""With a reduction in it, XLA repeats little more than a distance in three dimensions, and once."""


def is_fused_whole(region: Region) -> bool:
    reductions = all(map(_is_reduction, region.sinks))
    inner = [op for op in region.ops if op not in region.sinks]
    if not (reductions and all(_is_fused(op, region) for op in inner)):
        return False
    shared = (x for x in region.values if len(readers_past_moves(x)) > 1 and not is_move(x.op))
    return all(_is_repeated(x, region) for x in shared)


def _is_reduction(op: Op) -> bool:
    return kind_of(op) in ("reduction", "argmin") and not depth_of(op)


def _terms(reduction: Op) -> int:
    return reduction.operands[0].size // reduction.results[0].size


def _is_fused(op: Op, region: Region) -> bool:
    """XLA stores a value of the pairs that is broadcast along their features."""
    if _is_reduction(op):
        rows = [_terms(x) for x in region.sinks if kind_of(x) == "argmin"]
        is_long = ARGMIN_ROW * _terms(op) <= min(rows, default=0)
        is_found = is_long and len(_kernels(region.sinks)) == 1
        return _terms(op) <= ARGMIN_TERMS if is_found else _terms(op) < FUSED_TERMS
    is_pointwise = op.primitive in ELEMENTWISE or is_move(op)
    virtual = region.values.intersection(op.operands)
    return is_pointwise and all(x.size == op.results[0].size for x in virtual)


def _kernels(sinks: Collection[Op]) -> set[Hashable]:
    """A minimum and its place are found together."""
    names = ((op, REDUCERS[op.primitive].removeprefix("arg")) for op in sinks)
    return {(name, *op.operands, op.eqn.params.get("axes")) for op, name in names}


def _is_repeated(value: Value, region: Region) -> bool:
    """Whether computing it for each reduction that needs it is cheaper than storing it."""

    def onward(x: Value) -> Collection[Value]:
        return region.values.intersection(y for op in x.reader_ops for y in op.results)

    later = flood([value], onward)
    uses = len(_kernels(region.sinks.intersection(op for x in later for op in x.reader_ops)))
    chain = flood([value], lambda x: region.values.intersection(x.made_from))
    ops = [x.op for x in chain if not is_move(x.op)]
    sizes = ((op, max(x.size for x in (*op.operands, *op.results))) for op in ops)
    work = sum(_COSTS.get(kind_for_fusion(op), 1) * size for op, size in sizes)
    if uses > 1 and any(x.dtype == bool for x in chain):  # which are cheap to store
        return False
    if uses > 1 and any(_is_reduction(op) and _terms(op) > 1 for op in ops):
        return uses == 2 and work <= _DISTANCE_COST * value.size
    return work * (uses - 1) <= _BYTE_COST * value.nbytes * (uses + 1)
