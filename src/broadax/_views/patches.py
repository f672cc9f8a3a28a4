"""A part of a strided read, as the same read of a slice of the base, and its transpose."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from .._compat import unfused
from .._integers.arguments import Shape
from .._integers.layout import Layout
from .._integers.read_plan import plan_read
from .lowering.general import pad
from .reading import add_back, read

MAX_COPIES = 64
"""Up to so many shifted copies are added in one loop."""


class Strides(NamedTuple):
    """A layout, over a base whose axes are merged into groups that it never crosses."""

    lengths: Sequence[int]
    offsets: Sequence[int]
    """For each group, where in it the first element lies."""
    steps: dict[int, tuple[int, int]]
    """For each axis of the layout that moves, its group, and its stride in that."""


def strides_of(layout: Layout, base: Shape) -> Strides:
    plan = plan_read(base, layout, max_waste=1)
    moves = [(i, stride) for i, x in enumerate(plan.groups) for stride in x.layout.strides]
    offsets, steps = [group.layout.offset for group in plan.groups], {}
    for axis, number in zip(plan.positions, plan.order, strict=True):
        group, stride = moves[number]
        if layout.strides[axis] < 0:
            offsets[group] += (layout.shape[axis] - 1) * stride
        steps[axis] = group, stride if layout.strides[axis] > 0 else -stride
    return Strides(plan.lengths, offsets, steps)


class Patch(NamedTuple):
    """The part of the base that a tile covers."""

    lengths: Sequence[int]
    """The shape that the base is seen in."""
    starts: Sequence[Any]
    sizes: tuple[int, ...]
    layout: Layout
    """Of the tile, within the patch."""
    needs_layouts: bool

    def apart(self, x: jax.Array) -> jax.Array:
        """XLA:CPU would fuse the sums with their neighbours, into a loop that is not vectorised."""
        return unfused(x) if self.needs_layouts else x

    def _of(self, base: jax.Array) -> jax.Array:
        return lax.dynamic_slice(base.reshape(self.lengths), self.starts, self.sizes)

    def read(self, base: jax.Array) -> jax.Array:
        return read(self._of(base), self.layout)

    def added(self, base: jax.Array, tile: jax.Array) -> jax.Array:
        """`base`, with each element of `tile` added where it would be read."""
        tile, layout = self.apart(tile), self.layout
        while self.needs_layouts and (pair := _shifted_copies(layout)):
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
