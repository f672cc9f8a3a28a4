"""Planning a sum for XLA:CPU.

XLA:CPU has two ways to reduce. A plain reduce goes to its kernel library, which is near the memory
limit for most shapes and 10 to 100 times slower for some. A reduce over a few elements can instead
be compiled as a loop, which is unrolled, vectorised along the kept axes, and fused with whatever
produces the operand. A plan sends each sum to the library unless a rule in `_suits_library` says
otherwise, and shrinks the others with loops until they do suit it.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import NamedTuple, TypeAlias

Ints: TypeAlias = tuple[int, ...]

SMALL = 4096
"""XLA itself keeps sums of fewer elements away from the library."""
MAX_LOOP = 16
"""The most elements that one loop adds; longer loops are not unrolled, nor then vectorised."""
MIN_KEPT_RUN = 16
MIN_SUMMED_RUN = 32
"""The library pays a fixed cost for each innermost run, which shorter ones do not earn back."""


class Traits(NamedTuple):
    """What a plan depends on besides the shape."""

    itemsize: int
    """Bytes in an element of the operand."""
    library_reads: bool
    """Whether the library reads the operand's dtype, without a widened copy."""
    max_kept_run: float
    """The longest innermost kept run that the installed library handles at full speed."""


@dataclass(frozen=True)
class Reduce:
    """One plain reduce over `axes` of the operand seen as `shape`."""

    shape: Ints
    axes: Ints


@dataclass(frozen=True)
class Loop:
    """A compiled loop over `axes` of the operand seen as `shape`; `then` sums what is left."""

    shape: Ints
    axes: Ints
    then: Plan | None


@dataclass(frozen=True)
class Cut:
    """The operand seen as a matrix of `shape`, cut at column `at`; the parts' sums are added."""

    shape: Ints
    at: int
    head: Plan
    tail: Plan


Plan: TypeAlias = Reduce | Loop | Cut


def plan_sum(shape: Ints, axes: Ints, traits: Traits) -> Plan:
    """How to sum over `axes`. The result holds the kept elements in order, in any shape."""
    runs, summed = _merge(shape, axes)
    if not summed or prod(runs) < SMALL or _suits_library(runs, summed, traits):
        # The operand keeps its shape and size-1 axes are summed too. Otherwise XLA puts a reshape
        # between a fused producer and the reduce: slow in the library, and a crash in 0.10.2.
        return Reduce(shape, tuple(i for i, size in enumerate(shape) if i in axes or size == 1))
    return _shrink(runs, summed, traits)


def _merge(shape: Ints, axes: Ints) -> tuple[Ints, Ints]:
    """The same sum without size-1 axes, and with neighbouring axes of a kind merged into runs."""
    real = [(axis in axes, size) for axis, size in enumerate(shape) if size != 1]
    runs = [(kind, prod(n for _, n in run)) for kind, run in groupby(real, lambda a: a[0])]
    return tuple(n for _, n in runs), tuple(i for i, (kind, _) in enumerate(runs) if kind)


def _suits_library(runs: Ints, summed: Ints, traits: Traits) -> bool:
    if not traits.library_reads:
        return False
    if len(runs) - 1 in summed:
        return runs[-1] >= MIN_SUMMED_RUN
    return MIN_KEPT_RUN <= runs[-1] <= traits.max_kept_run


def _shrink(runs: Ints, summed: Ints, traits: Traits) -> Plan:
    """A plan that starts with a loop."""
    # Float32 partial sums of this many elements take at most a quarter of the operand's bytes.
    width = max(8, 16 // traits.itemsize)
    # The outermost long run leaves the longest contiguous stretch to vectorise over.
    axis = next((i for i in summed if runs[i] >= width), None)
    if prod(runs[i] for i in summed) <= MAX_LOOP:
        return Loop(runs, summed, None)
    if axis is None:
        # No run is long enough alone, so one loop takes the two longest.
        pair = tuple(sorted(sorted(summed, key=lambda i: runs[i])[-2:]))
        left = tuple(1 if i in pair else size for i, size in enumerate(runs))
        return Loop(runs, pair, _finish(left, summed, traits))

    outer, length, inner = prod(runs[:axis]), runs[axis], prod(runs[axis + 1 :])

    def fold(count: int, rows: int) -> Loop:
        """Add `count` contiguous blocks, each of `rows` rows."""
        left = (*runs[:axis], rows, *runs[axis + 1 :])
        return Loop((outer, count, rows * inner), (1,), _finish(left, summed, traits))

    count = next((n for n in range(width, MAX_LOOP + 1) if length % n == 0), width)
    rows, spare = divmod(length, count)
    if not spare:
        return fold(count, rows)
    return Cut((outer, length * inner), count * rows * inner, fold(count, rows), fold(spare, 1))


def _finish(shape: Ints, axes: Ints, traits: Traits) -> Plan | None:
    """The plan for the partial sums that a loop leaves, if any are left to add."""
    runs, summed = _merge(shape, axes)
    if not summed:
        return None
    return plan_sum(runs, summed, traits._replace(itemsize=4, library_reads=True))
