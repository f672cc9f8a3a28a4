"""Planning to add small windows back tap by tap, along all axes at once.

A tap is one position in the window, taken from every window. Along an axis with a hop of 2, the
taps at even offsets land on the even elements of the result, and the others on the odd ones. Those
are its two phases, and each is a sum of taps that are shifted by whole hops.
"""

from itertools import product
from math import prod
from typing import Any, NamedTuple

from .arguments import Shape
from .read_plan import Group, ReadPlan

MAX_TAPS = 256
"""The program has a few operations for each tap and each phase."""
MAX_WIDTH = 16
"""Undilated windows wider than this are faster read whole: a tap skips a window at each step."""
MAX_TERMS = 128
"""With more in one phase, adding axis by axis is faster."""


class Term(NamedTuple):
    tap: tuple[Any, ...]
    """The index that picks it out of the windows."""
    padding: tuple[tuple[Any, Any, int], ...]
    """What shifts it into place, for `lax.pad`."""


class TapPlan(NamedTuple):
    """Each shape has one size for each group of the read plan."""

    order: tuple[int, ...]
    """The transpose that puts a tap's axes in the order of the groups."""
    counts: Shape
    """The shape of a tap."""
    hops: Shape
    rows: Shape
    """The shape of a phase."""
    lengths: Shape
    phases: tuple[tuple[Term, ...], ...]
    """In row-major order over `hops`."""


def _tap_axis(group: Group) -> int | None:
    """The shorter of two axes."""
    shape = group.layout.shape
    known = [i for i, size in enumerate(shape) if type(size) is int]
    return min(reversed(known), key=shape.__getitem__) if len(shape) == 2 and known else None


def plan_taps(plan: ReadPlan) -> TapPlan | None:
    """`None` unless the layout is small windows that overlap."""
    if not plan.overlaps:
        return None
    counts, hops, tap_counts, spacings = [], [], [], []
    tap_axes: list[int | None] = []  # where each group's taps lie among the axes of the windows
    kept, first = [], 0
    for group in plan.groups:
        layout, at = group.layout, _tap_axis(group)
        axes = [
            (size, stride, plan.order.index(first + i))
            for i, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True))
        ]
        first += len(axes)
        taps, spacing, tap_axis = (1, 0, None) if at is None else axes.pop(at)
        count, hop, axis = axes.pop() if axes else (1, 1, None)
        if axes or any(type(n) is not int for n in (hop, spacing, layout.offset)):
            return None
        counts.append(count)
        hops.append(hop)
        tap_counts.append(taps)
        spacings.append(spacing)
        tap_axes.append(tap_axis)
        kept += [] if axis is None else [axis]
    total, phase_count = prod(tap_counts), prod(hops)
    wide = any(n > MAX_WIDTH and s == 1 for n, s in zip(tap_counts, spacings, strict=True))
    if wide or max(total, phase_count) > MAX_TAPS or total > MAX_TERMS * phase_count:
        return None

    lengths = plan.lengths
    rows = tuple((length + hop - 1) // hop for length, hop in zip(lengths, hops, strict=True))
    phases: dict[Shape, list[Term]] = {phase: [] for phase in product(*map(range, hops))}
    for tap in product(*map(range, tap_counts)):
        picks = dict(zip(tap_axes, tap, strict=True))
        index = tuple(picks.get(axis, slice(None)) for axis in range(first))
        starts = [
            g.layout.offset + i * s for g, i, s in zip(plan.groups, tap, spacings, strict=True)
        ]
        shifts, phase = zip(*map(divmod, starts, hops), strict=True)
        padding = tuple((s, r - s - n, 0) for s, r, n in zip(shifts, rows, counts, strict=True))
        phases[phase].append(Term(index, padding))
    order = tuple(map(sorted(kept).index, kept))
    terms = tuple(map(tuple, phases.values()))
    return TapPlan(order, tuple(counts), tuple(hops), rows, lengths, terms)
