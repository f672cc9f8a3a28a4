"""Cutting a large read into a few pieces, so that its intermediates are a piece's size."""

from math import prod
from typing import NamedTuple

from .layout import Layout, span
from .read_plan import Group, ReadPlan, steps_for

PIECES = 16
"""How many pieces there are. A plan that reads four times what it keeps gets four times as many."""


class Pieces(NamedTuple):
    """Equal pieces along one axis of the result. The last may repeat some of the one before."""

    plan: ReadPlan
    """How to read a piece from its own part of the base."""
    number: int
    axis: int
    size: int
    """A piece's length along `axis`."""
    total: int
    """The result's length along `axis`."""
    group: int
    """The axis of the base along which piece `i` starts at `offset + i * size * stride`."""
    offset: int
    stride: int

    @property
    def length(self) -> int:
        """The length of a piece's part of the base."""
        return self.plan.lengths[self.group]


def plan_pieces(plan: ReadPlan, least: int, multiple: int, max_waste: int) -> Pieces | None:
    """`None` for a read that touches fewer than `least` elements, or has nothing to cut.

    Long pieces are a `multiple` long. Axes that only pass through stay whole: they may be sharded.
    """
    layouts = [group.layout for group in plan.groups]
    if not is_static(plan) or (touched := max(map(prod, plan.shapes))) < least:
        return None
    axes = [(g, i) for g, layout in enumerate(layouts) for i in range(len(layout.shape))]
    extents = {
        (g, i): layouts[g].shape[i] * layouts[g].strides[i]
        for g, i in axes
        if layouts[g].strides != (1,) and layouts[g].shape[i] >= 4
    }
    if not extents:
        return None
    group, at = max(extents, key=extents.__getitem__)
    whole = layouts[group]
    total = whole.shape[at]
    waste = touched // max(prod(plan.shape), prod(plan.lengths))
    size = max(-(-total // (PIECES * waste)), 2)
    size += -size % multiple if size > 4 * multiple else 0

    piece = Layout([size if i == at else n for i, n in enumerate(whole.shape)], whole.strides)
    groups = *plan.groups[:group], Group(span(piece)[1], piece), *plan.groups[group + 1 :]
    return Pieces(
        plan._replace(groups=groups, steps=steps_for(groups, max_waste)),
        number=-(-total // size),
        axis=plan.order.index(axes.index((group, at))),
        size=size,
        total=total,
        group=group,
        offset=whole.offset,
        stride=whole.strides[at],
    )


def is_static(plan: ReadPlan) -> bool:
    return all(
        type(n) is int
        for length, layout in plan.groups
        for n in (length, layout.offset, *layout.shape, *layout.strides)
    )
