"""Planning a sum for XLA:CPU.

XLA:CPU has two ways to reduce. A plain reduce goes to its kernel library, which is near the memory
limit for most shapes and 10 to 100 times slower for some. A reduce over a few elements can instead
be compiled as a loop, which is unrolled, vectorised along the kept axes, and fused with whatever
produces the operand. A plan sends each sum to the library unless a rule in `_suits_library` says
otherwise, and shrinks the others with loops until they do suit it.

A *run* is neighbouring axes that are all summed or all kept, taken as one: `(8, 4, 3)` summed over
its first two axes has the runs 32 and 3.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias

Ints: TypeAlias = tuple[int, ...]

SMALL = 4096
"""XLA itself keeps sums of fewer elements away from the library."""
LARGE = 2**19
"""From here on, starting a second kernel costs next to nothing."""
HUGE = 2**25
"""From here on, partial sums get fresh memory from the system on each call, which is slow."""
MAX_LOOP = 16
"""The most terms that a loop should add: with a fused producer, longer ones may not unroll."""
MIN_RUN = 32
"""The library pays a fixed cost for each innermost run, which shorter ones do not earn back."""
PEEL = 64
"""An odd kept axis is summed in two parts, of which the first is a multiple of this long."""
NEGLIGIBLE = 100
"""Partial sums that are this many times smaller than the operand go to the library, whatever their
shape. One more loop would save little, and make compiling two thirds longer."""


class Traits(NamedTuple):
    """What a plan depends on besides the shape."""

    itemsize: int
    """Bytes in an element of the operand."""
    library_reads: bool
    """Whether the library reads the operand's dtype, without a widened copy."""
    max_kept_run: float
    """The longest innermost kept run that the installed library handles at full speed."""
    in_place: bool = True
    """Whether the library may take the operand as it is, or only a copy of it."""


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
    peeled: int = 0
    """How many elements at the end of the one kept axis get a loop of their own."""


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
    if _suits_library(shape, axes, traits):
        return Reduce(shape, axes)  # not reshaped: the library then fuses what produces it
    return _shrink(shape, axes, traits, prod(shape))


def _suits_library(shape: Ints, axes: Ints, traits: Traits) -> bool:
    runs, summed = _merge(shape, axes)
    size, terms = prod(runs), prod(runs[i] for i in summed)
    if size == 0 or terms == 1:
        return True
    if not traits.library_reads:  # float16 and float8: it would store a float32 copy first
        return False
    if size < SMALL:
        return True
    if not traits.in_place or not _is_fast(runs, summed, traits):
        return False
    if len(runs) - 1 in summed:  # along rows it beats a loop
        return True
    # With a fused producer, a short last axis or a size-1 axis slows it up to four times.
    if shape[-1] < 3 or (size >= LARGE and (shape[-1] < 5 or 1 in shape)):
        return False
    # Where one loop does it all, that is twice as fast, and on a large array worth compiling.
    return terms > MAX_LOOP or size < LARGE


def _is_fast(runs: Ints, summed: Ints, traits: Traits) -> bool:
    """Whether the innermost run is neither too short nor too long for the library."""
    return runs[-1] >= MIN_RUN and (len(runs) - 1 in summed or runs[-1] <= traits.max_kept_run)


def _merge(shape: Ints, axes: Ints, *, summed_too: bool = True) -> tuple[Ints, Ints]:
    """The same sum without size-1 axes, and with neighbouring axes of a kind merged into runs."""
    runs: list[int] = []
    summed: list[int] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        same_kind = bool(runs) and (axis in axes) == (len(runs) - 1 in summed)
        if same_kind and (summed_too or axis not in axes):
            runs[-1] *= size
        else:
            summed += [len(runs)] * (axis in axes)
            runs.append(size)
    return tuple(runs), tuple(summed)


def _shrink(shape: Ints, axes: Ints, traits: Traits, original: int) -> Plan:
    """A plan that starts with a loop, for an array that is left of `original` elements.

    A loop adds whole axes, or blocks of one axis. Blocks that straddled the operand's own axes
    would cost a division for each element.
    """
    first = prod(shape) == original
    # The first loop adds enough for its float32 results to take a quarter of the operand's bytes
    # at most, and no more, since each term is a stream from memory. Later ones read from cache,
    # and add all they can, so that there are few loops to compile.
    least = 16 if first and (traits.itemsize == 1 or original >= HUGE) else 8
    counts = range(least, MAX_LOOP + 1) if first else range(MAX_LOOP, least - 1, -1)

    def loop(view: Ints, over: Ints, left: Ints) -> Loop:
        view, over = _merge(view, over, summed_too=False)
        kept = [size for i, size in enumerate(view) if i not in over]
        # With one kept axis, XLA splits that axis between threads. If its length is odd, the loop
        # gets a bounds check, and then does not vectorise loads of fewer than 4 bytes.
        peel = first and traits.itemsize < 4 and len(kept) == 1 and kept[0] % 2 == 1
        peeled = kept[0] % PEEL if peel and kept[0] > SMALL else 0
        return Loop(view, over, _finish(left, axes, traits, original), peeled)

    long = [i for i in axes if shape[i] >= least]
    if not long or prod(shape[i] for i in axes) <= MAX_LOOP:
        over = _short_axes(shape, axes, least)
        return loop(shape, over, tuple(1 if i in over else n for i, n in enumerate(shape)))

    def even_count(axis: int) -> int | None:
        return next((count for count in counts if shape[axis] % count == 0), None)

    def merit(axis: int) -> tuple[int, int]:
        """Prefers an axis with much contiguous data behind it, and then one that divides evenly."""
        count = even_count(axis)
        return min(prod(shape[axis:]), SMALL), -(counts.index(count) if count else len(counts))

    axis = max(long, key=merit)
    outer, length, inner = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])

    def fold(count: int, rows: int) -> Loop:
        """Add `count` contiguous blocks, each of `rows` rows."""
        return loop((outer, count, rows * inner), (1,), (*shape[:axis], rows, *shape[axis + 1 :]))

    count = even_count(axis) or counts[0]
    rows, spare = divmod(length, count)
    if not spare:
        return fold(count, rows)
    return Cut((outer, length * inner), count * rows * inner, fold(count, rows), fold(spare, 1))


def _short_axes(shape: Ints, axes: Ints, least: int) -> Ints:
    """Axes for one loop to add whole: all if they fit, else the longest until there are enough."""
    if prod(shape[i] for i in axes) <= MAX_LOOP:
        return axes
    chosen: list[int] = []
    for axis in sorted(axes, key=lambda i: -shape[i]):
        if prod(shape[i] for i in chosen) < least:
            chosen.append(axis)
    return tuple(sorted(chosen))


def _finish(shape: Ints, axes: Ints, traits: Traits, original: int) -> Plan | None:
    """The plan for the partial sums that a loop leaves, if any are left to add."""
    runs, summed = _merge(shape, axes)
    if not summed:
        return None
    size, terms = prod(runs), prod(runs[i] for i in summed)
    wide = len(runs) - 1 not in summed and runs[-1] > traits.max_kept_run
    cheap = size < SMALL or size * NEGLIGIBLE < original
    if terms > MAX_LOOP and not wide and (cheap or _is_fast(runs, summed, traits)):
        return Reduce(runs, summed)
    return _shrink(runs, summed, traits, original)
