"""A tile of `sliding_window_view`, or of any strided read: the same read of a slice of the base."""

from math import prod
from typing import Any

import numpy as np

from ..._integers.layout import Layout
from ..._integers.shapes import contiguous_strides
from ..._views.patches import Patch, Strides
from ..ir.jobs import Axes, Dim, flat
from ..targets.target import Target
from .blocks import Extents
from .spans import Spans, extents_of, index_type, is_cut, start_of


def in_reading_order(strides: Strides, axes: Axes, extents: Extents) -> Extents:
    """The dims of a tile, so that its last are one slice of the base, and as long as can be.

    For windows that move by one element, the places in a window come first. The tile is then a
    stack of shifted copies.
    """
    longest: dict[int, Dim] = {}
    for axis, (group, stride) in sorted(strides.steps.items(), key=lambda item: item[1]):
        if stride == 1 and axes[axis]:
            dim = axes[axis][-1]
            longest[group] = max(longest.get(group, dim), dim, key=lambda dim: dim.size)
    last = longest.values()
    return {dim: extents[dim] for dim in (*(x for x in extents if x not in last), *last)}


def patch_for(
    strides: Strides, base: Axes, axes: Axes, tile: Extents, spans: Spans, target: Target
) -> Patch:
    """`axes` are those of the strided array. A tile has their dims in the order of `tile`."""
    lengths, dtype = list(strides.lengths), index_type(max(strides.lengths))
    starts: list[Any] = [np.array(offset, dtype) for offset in strides.offsets]
    sizes, before = [1] * len(lengths), [0] * len(lengths)
    steps: dict[Dim, tuple[int, int]] = {}
    for axis, (group, stride) in strides.steps.items():
        shared = not set(axes[axis]).isdisjoint(flat(base))
        if shared:  # of which the tile has its part of the base already
            lengths[group] = prod(extents_of(axes[axis], spans).values())
        for dim in reversed(axes[axis]):
            steps[dim], reach = (group, stride), (tile[dim] - 1) * stride
            sizes[group] += abs(reach)
            before[group] -= min(reach, 0)
            if not shared and is_cut([dim], spans):
                starts[group] += start_of(dim, spans, dtype) * stride
            stride *= tile[dim] if shared else dim.full_size
    units = contiguous_strides(tuple(sizes))
    layout = Layout(
        tuple(tile.values()),
        tuple(units[steps[dim][0]] * steps[dim][1] if dim in steps else 0 for dim in tile),
        sum(n * unit for n, unit in zip(before, units, strict=True)),
    )
    starts = [start - np.array(n, dtype) for start, n in zip(starts, before, strict=True)]
    return Patch(lengths, starts, tuple(sizes), layout, target.needs_layouts)
