"""A tile of `sliding_window_view`, or of any strided read: the same read of a slice of the base."""

import functools
import itertools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from ..._compat import unfused
from ..._integers.layout import Layout
from ..._integers.shapes import contiguous_strides
from ..._views.lowering.general import pad
from ..._views.reading import add_back, read
from ..analysis.signatures import Strides
from ..ir.dims import Axes, Dim, flat
from ..targets.target import Target
from .blocks import Extents
from .spans import Spans, extents_of, index_type, is_cut, start_of

MAX_COPIES = 64


class Patch(NamedTuple):
    """The part of the base that a tile covers."""

    lengths: Sequence[int]
    """The shape that the base is seen in."""
    starts: Sequence[Any]
    sizes: tuple[int, ...]
    layout: Layout
    """Of the tile, within the patch."""
    target: Target

    def apart(self, x: jax.Array) -> jax.Array:
        """XLA:CPU would fuse the sums with their neighbours, into a loop that is not vectorised."""
        return unfused(x) if self.target.needs_layouts else x

    def _of(self, base: jax.Array) -> jax.Array:
        return lax.dynamic_slice(base.reshape(self.lengths), self.starts, self.sizes)

    def read(self, base: jax.Array) -> jax.Array:
        return read(self._of(base), self.layout)

    def added(self, base: jax.Array, tile: jax.Array) -> jax.Array:
        """`base`, with each element of `tile` added where it would be read."""
        tile, layout = self.apart(tile), self.layout
        while self.target.needs_layouts and (pair := _shifted_copies(layout)):
            tile, layout = _added_along(tile, layout, *pair)
        patch = self._of(base) + self.apart(add_back(tile, layout, self.sizes))
        new = lax.dynamic_update_slice(base.reshape(self.lengths), patch, self.starts)
        return new.reshape(base.shape)


def _shifted_copies(layout: Layout) -> tuple[int, int] | None:
    """A short axis, and a later and longer one with the same stride."""
    for short, long in itertools.combinations(range(len(layout.shape)), 2):
        is_short = 1 < layout.shape[short] <= min(MAX_COPIES, layout.shape[long])
        if is_short and layout.strides[short] == layout.strides[long]:
            return short, long
    return None


def _added_along(x: jax.Array, layout: Layout, short: int, long: int) -> tuple[jax.Array, Layout]:
    """One loop adds the copies, where `add_back` would first transpose them."""
    last = layout.shape[short] - 1
    copies = (pad(lax.index_in_dim(x, i, short), long, i, last - i) for i in range(last + 1))
    total = unfused(functools.reduce(lax.add, copies))
    return total, Layout(total.shape, layout.strides, layout.offset)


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
    return Patch(lengths, starts, tuple(sizes), layout, target)
