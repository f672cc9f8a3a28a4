"""Planning how to read a layout out of an array, with as few and as plain operations as it takes.

The base's axes are first parted into groups that the layout never crosses, so that an axis which
is only passed through is never reshaped, and keeps its sharding. Within a group, axes are peeled
off from the largest stride down by slicing and reshaping. Only overlap needs a gather.
"""

from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from .arguments import Shape, Size
from .layout import Layout
from .shapes import contiguous_strides

MAX_WASTE = 4
"""How many times more elements than it needs a read of whole windows may touch."""


@dataclass(frozen=True)
class Reshape:
    shape: Shape


@dataclass(frozen=True)
class Slice:
    axis: int
    start: Size
    stop: Size
    step: Size


@dataclass(frozen=True)
class Pad:
    """Lengthen an axis so that it splits into whole rows. The padding is never read."""

    axis: int
    extra: Size


@dataclass(frozen=True)
class Overlap:
    """Replace an axis with several that read it by `strides`."""

    axis: int
    shape: Shape
    strides: Shape


Step: TypeAlias = Reshape | Slice | Pad | Overlap


class ReadPlan(NamedTuple):
    """Run `steps`, transpose by `order`, reverse `flips`, and broadcast from `positions`."""

    steps: tuple[Step, ...]
    order: tuple[int, ...]
    flips: tuple[int, ...]
    positions: tuple[int, ...]
    sources: tuple[int | None, ...]
    """For each axis of the result, the base axis that it runs along first, if any."""


class _Axis(NamedTuple):
    size: Size
    stride: Size
    number: int


def plan_read(base: Shape, layout: Layout) -> ReadPlan:
    """How to read `layout`, which is not empty and lies within an array of shape `base`."""
    positions = tuple(i for i, stride in enumerate(layout.strides) if stride != 0)
    flips = tuple(i for i in positions if layout.strides[i] < 0)
    layout = layout.flip(flips)
    axes = [_Axis(layout.shape[i], layout.strides[i], i) for i in positions]

    lengths, groups = [], []
    sources: list[int | None] = [None] * len(layout.shape)
    first, offset = 0, layout.offset
    for last, block in enumerate(contiguous_strides(base)):
        within = [axis for axis in axes if axis.stride % block != 0]
        if offset % block + _reach(within) > block:
            continue
        group = [a._replace(stride=a.stride // block) for a in axes if a not in within]
        group.sort(key=lambda axis: -axis.stride)
        if group:
            sources[group[0].number] = first
        lengths.append(prod(base[first : last + 1]))
        groups.append((offset // block, group))
        first, offset, axes = last + 1, offset % block, within

    steps: list[Step] = [Reshape(tuple(lengths))]
    read: list[_Axis] = []
    for i, (offset, group) in enumerate(groups):
        before, after = tuple(axis.size for axis in read), tuple(lengths[i + 1 :])
        steps += _read_group(before, lengths[i], after, offset, group)
        read += group
    numbers = [axis.number for axis in read]
    order = tuple(map(numbers.index, positions))
    return ReadPlan(
        tuple(steps), order, tuple(map(positions.index, flips)), positions, tuple(sources)
    )


def _reach(axes: list[_Axis]) -> Size:
    return 1 + sum((axis.size - 1) * axis.stride for axis in axes)


def _read_group(
    before: Shape, length: Size, after: Shape, offset: Size, axes: list[_Axis]
) -> list[Step]:
    """Steps that turn the axis of `length`, between `before` and `after`, into `axes`."""
    at = len(before)
    if not axes:
        return [Slice(at, offset, offset + 1, 1), Reshape(before + after)]
    (count, stride, _), *inner = axes
    if not inner:
        return [Slice(at, offset, offset + _reach(axes), stride)]

    width, missing = _reach(inner), count * stride - length
    if width <= stride and type(missing) is int:
        # Rows of `stride` elements. Starting early makes room for a last row that is incomplete.
        missing = max(missing, 0)
        start = min(offset, length + missing - count * stride)
        return [
            Pad(at, missing),
            Slice(at, start, start + count * stride, 1),
            Reshape((*before, count, stride, *after)),
            *_read_group((*before, count), stride, after, offset - start, inner),
        ]

    step = gcd(*(axis.stride for axis in axes))
    used = Slice(at, offset, offset + _reach(axes), step)
    axes = [axis._replace(stride=axis.stride // step) for axis in axes]
    (count, stride, _), *inner = axes
    width, sizes = _reach(inner), tuple(axis.size for axis in axes)
    if width > MAX_WASTE * prod(sizes[1:]):
        return [used, Overlap(at, sizes, tuple(axis.stride for axis in axes))]
    windows = Overlap(at, (count, width), (stride, 1))
    return [used, windows, *_read_group((*before, count), width, after, 0, inner)]
