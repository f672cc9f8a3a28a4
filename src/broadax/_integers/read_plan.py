"""Planning how to read a layout out of an array, with as few and as plain operations as it takes.

The base's axes are first parted into groups that the layout never crosses, so that an axis which
is only passed through is never reshaped, and keeps its sharding. Within a group, axes are peeled
off from the largest stride down by slicing and reshaping. Only overlap needs a gather.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from .arguments import Shape, Size
from .layout import Layout
from .shapes import contiguous_strides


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
class Split:
    """Replace an axis with `count` rows of `width` elements."""

    axis: int
    count: Size
    width: Size


@dataclass(frozen=True)
class Overlap:
    """Replace an axis with several that read it by `strides`."""

    axis: int
    shape: Shape
    strides: Shape

    @property
    def is_windows(self) -> bool:
        """Whether it reads (count, width) by (hop, 1), with at most count or width symbolic."""
        match self.shape, self.strides:
            case ((int(), _) | (_, int()), (int(), 1)):
                return True
        return False


Step: TypeAlias = Reshape | Slice | Pad | Split | Overlap


class Group(NamedTuple):
    """Neighbouring axes of the base, merged into one of `length`, and the axes that read it."""

    length: Size
    layout: Layout
    """Its strides are positive, and the largest comes first."""


class ReadPlan(NamedTuple):
    """Run `steps`, transpose by `order`, reverse `flips`, and broadcast from `positions`."""

    groups: tuple[Group, ...]
    steps: tuple[Step, ...]
    """From an array with one axis for each group, to one with the axes of the groups' layouts."""
    order: tuple[int, ...]
    flips: tuple[int, ...]
    positions: tuple[int, ...]
    sources: tuple[int | None, ...]
    """For each axis of the result, the base axis whose sharding it takes over, if any."""

    @property
    def overlaps(self) -> list[Overlap]:
        return [step for step in self.steps if isinstance(step, Overlap)]

    @property
    def cuts_rows(self) -> bool:
        """Whether it splits an axis, or slices one with a stride."""
        return any(
            isinstance(step, Split) or (isinstance(step, Slice) and step.step != 1)
            for step in self.steps
        )

    @property
    def lengths(self) -> Shape:
        """The shape that the steps start from."""
        return tuple(group.length for group in self.groups)

    @property
    def shapes(self) -> list[Shape]:
        """The shape before each step, and after the last."""
        return list(accumulate(self.steps, shape_after, initial=self.lengths))

    @property
    def shape(self) -> Shape:
        """The shape after the transpose."""
        sizes = [size for group in self.groups for size in group.layout.shape]
        return tuple(sizes[i] for i in self.order)


class _Axis(NamedTuple):
    size: Size
    stride: Size
    number: int


def plan_read(base: Shape, layout: Layout, max_waste: int) -> ReadPlan:
    """How to read `layout`, which is not empty and lies within an array of shape `base`.

    Windows with gaps are read whole and then thinned, if that touches at most `max_waste` times the
    elements that are needed.
    """
    positions = tuple(i for i, stride in enumerate(layout.strides) if stride != 0)
    flips = tuple(i for i in positions if layout.strides[i] < 0)
    layout = layout.flip(flips)
    axes = [_Axis(layout.shape[i], layout.strides[i], i) for i in positions]

    groups, numbers = [], []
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
        part = Layout([a.size for a in group], [a.stride for a in group], offset // block)
        groups.append(Group(prod(base[first : last + 1]), part))
        numbers += [axis.number for axis in group]
        first, offset, axes = last + 1, offset % block, within

    return ReadPlan(
        tuple(groups),
        steps_for(groups, max_waste),
        tuple(map(numbers.index, positions)),
        tuple(map(positions.index, flips)),
        positions,
        tuple(sources),
    )


def steps_for(groups: Sequence[Group], max_waste: int) -> tuple[Step, ...]:
    steps: list[Step] = []
    before: Shape = ()
    for i, (length, layout) in enumerate(groups):
        axes = list(map(_Axis, layout.shape, layout.strides, range(len(layout.shape))))
        after = tuple(group.length for group in groups[i + 1 :])
        steps += _read_group(before, length, after, layout.offset, axes, max_waste)
        before += layout.shape
    return tuple(steps)


def shape_after(shape: Shape, step: Step) -> Shape:
    match step:
        case Reshape():
            return step.shape
        case Slice(_, start, stop, stride):
            new: Shape = ((stop - start - 1) // stride + 1,)
        case Pad(axis, extra):
            new = (shape[axis] + extra,)
        case Split(_, count, width):
            new = count, width
        case Overlap():
            new = step.shape
    return *shape[: step.axis], *new, *shape[step.axis + 1 :]


def _reach(axes: list[_Axis]) -> Size:
    return 1 + sum((axis.size - 1) * axis.stride for axis in axes)


def _read_group(
    before: Shape, length: Size, after: Shape, offset: Size, axes: list[_Axis], max_waste: int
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
            Split(at, count, stride),
            *_read_group((*before, count), stride, after, offset - start, inner, max_waste),
        ]

    step = gcd(*(axis.stride for axis in axes))
    used = Slice(at, offset, offset + _reach(axes), step)
    axes = [axis._replace(stride=axis.stride // step) for axis in axes]
    (count, stride, _), *inner = axes
    width, sizes = _reach(inner), tuple(axis.size for axis in axes)
    if width > max_waste * prod(sizes[1:]):
        return [used, Overlap(at, sizes, tuple(axis.stride for axis in axes))]
    windows = Overlap(at, (count, width), (stride, 1))
    return [used, windows, *_read_group((*before, count), width, after, 0, inner, max_waste)]
