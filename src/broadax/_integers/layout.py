"""`Layout`: all stride arithmetic. Pickles name this module, so it must stay where it is."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

from .arguments import (
    AxesLike,
    Shape,
    ShapeLike,
    Size,
    as_axes,
    as_integer,
    as_integers,
    as_shape,
    as_strides,
    check_rank,
)
from .indexing import basic_index, position_in
from .shapes import contiguous_strides, place, placed_strides


@dataclass(frozen=True, init=False)
class Layout:
    """Where each element of a view lies in flat storage. Immutable and hashable.

    Element `index` lies at `offset + sum(index * strides)`. Strides and offset count elements.
    Size-1 axes always get stride 0, so layouts that read the same elements are equal. Every move
    returns a new layout, and so does basic indexing: ints, slices, `None` and `...`.

    Examples:
        >>> bx.Layout.contiguous((2, 3))[:, ::-1].broadcast_to((4, 2, 3))
        Layout(shape=(4, 2, 3), strides=(0, 3, -1), offset=2)
    """

    shape: Shape
    strides: Shape
    offset: Size

    def __init__(self, shape: ShapeLike, strides: ShapeLike, offset: int = 0) -> None:
        shape = as_shape(shape)
        strides = placed_strides(shape, as_strides(strides, shape), len(shape), range(len(shape)))
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "strides", strides)
        object.__setattr__(self, "offset", as_integer(offset, "offset"))

    @classmethod
    def contiguous(cls, shape: ShapeLike) -> Layout:
        """The row-major layout of `shape`."""
        return cls(shape, contiguous_strides(shape))

    def position(self, index: Any) -> Any:
        """Where in storage an element lies.

        Args:
            index: A tuple with one index per axis, or one row-major index. Each is an int or an
                integer array; negative ones count from the end.

        Raises:
            IndexError: If an index is out of range. Traced indices cannot be checked, and wrap.

        Examples:
            >>> layout = bx.Layout((2, 3), (1, 2))
            >>> layout.position((1, 2)), layout.position(np.arange(6))
            (5, array([0, 2, 4, 1, 3, 5]))
        """
        return position_in(self.shape, self.strides, self.offset, index, span(self))

    def __getitem__(self, key: Any) -> Layout:
        return Layout(*basic_index(self.shape, self.strides, self.offset, key))

    def broadcast_to(self, shape: ShapeLike, *, axes: AxesLike = None) -> Layout:
        """Stride 0 on new and stretched axes. `axes` is as in `broadax.broadcast_to`."""
        shape = as_shape(shape)
        strides = placed_strides(
            self.shape, self.strides, len(shape), place(self.shape, shape, axes)
        )
        return Layout(shape, strides, self.offset)

    def transpose(self, axes: AxesLike = None) -> Layout:
        """The axes in the order `axes`, or reversed."""
        rank = len(self.shape)
        order = range(rank)[::-1] if axes is None else as_axes(axes, rank, "axes")
        if len(order) != rank:
            raise ValueError(f"axes={axes} must name each axis of shape {self.shape} once")
        return Layout([self.shape[i] for i in order], [self.strides[i] for i in order], self.offset)

    def flip(self, axis: AxesLike = None) -> Layout:
        """The elements in reverse order along `axis`, or along every axis."""
        axes = as_axes(axis, len(self.shape))
        offset = self.offset + sum(
            (self.shape[i] - 1) * self.strides[i] for i in axes if self.shape[i] != 0
        )
        strides = [-s if i in axes else s for i, s in enumerate(self.strides)]
        return Layout(self.shape, strides, offset)

    def reshape(self, shape: ShapeLike) -> Layout:
        """The same elements in row-major order, in `shape`. One size may be -1.

        Raises:
            ValueError: If the sizes differ, or no strides can express the result.
        """
        shape = resolve_reshape(self.shape, shape)
        layout = reshaped(self, shape)
        if layout is None:
            raise ValueError(f"no strides can read {self} as shape {shape}: it needs a copy")
        return layout

    def sliding_window(
        self,
        window_shape: ShapeLike,
        axis: AxesLike = None,
        *,
        step: ShapeLike = 1,
        dilation: ShapeLike = 1,
    ) -> Layout:
        """Windows, as `sliding_window_view` makes them."""
        windows = as_shape(window_shape, "window_shape")
        axes = as_axes(axis, len(self.shape), repeats=True)
        if len(axes) != len(windows):
            raise ValueError(
                f"window_shape {windows} needs one size for each of the axes {axes}; "
                "choose which axes get windows with `axis`"
            )
        hops, gaps = _spacing(step, len(axes), "step"), _spacing(dilation, len(axes), "dilation")
        check_rank(len(self.shape) + len(axes), "the result")
        shape, strides = list(self.shape), list(self.strides)
        for i, window, hop, gap in zip(axes, windows, hops, gaps, strict=True):
            extent = (window - 1) * gap + 1 if window != 0 else 0
            if extent > shape[i]:
                dilated = f", which dilation {gap} spreads over {extent}," * (extent != window)
                raise ValueError(
                    f"a window of {window}{dilated} does not fit axis {i}, of size {shape[i]}"
                )
            shape.append(window)
            strides.append(strides[i] * gap)
            shape[i], strides[i] = (shape[i] - extent) // hop + 1, strides[i] * hop
        return Layout(shape, strides, self.offset)


def _spacing(value: ShapeLike, axes: int, what: str) -> Shape:
    sizes = as_integers(value, what)
    if len(sizes) not in (1, axes) or any(size < 1 for size in sizes):
        raise ValueError(f"{what}={value} must be one positive int, or one per window axis")
    return sizes * axes if len(sizes) == 1 else sizes


def span(layout: Layout) -> tuple[Size, Size]:
    """The first position that is read, and one past the last."""
    if 0 in layout.shape:
        return 0, 0
    start = stop = layout.offset
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if stride < 0:
            start += (size - 1) * stride
        else:
            stop += (size - 1) * stride
    return start, stop + 1


def check_bounds(layout: Layout, stored: Size) -> None:
    start, stop = span(layout)
    if start < 0 or stop > stored:
        raise ValueError(
            f"{layout} reads positions {start} to {stop - 1}, outside an array of {stored} "
            "elements. Strides and offsets count elements, not bytes."
        )


def collapsed(layout: Layout) -> Layout:
    """`layout` with each stride-0 axis cut to one element."""
    axes = zip(layout.shape, layout.strides, strict=True)
    return Layout([1 if s == 0 and n != 0 else n for n, s in axes], layout.strides, layout.offset)


def has_gaps(layout: Layout) -> bool:
    """Whether some position within the span may go unread."""
    reach = 1
    for stride, size in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if stride > reach:
            return True
        reach += (size - 1) * stride
    return False


def resolve_reshape(old: Shape, new: ShapeLike) -> Shape:
    """`new` with a -1 filled in, checked to hold as many elements as `old`."""
    sizes = as_integers(new, "shape")
    known = prod(size for size in sizes if size != -1)
    free = sizes.count(-1)
    fits = known == prod(old) if free == 0 else free == 1 and known != 0 and prod(old) % known == 0
    if not fits:
        raise ValueError(f"cannot reshape {old}, of {prod(old)} elements, to {sizes}")
    return as_shape([prod(old) // known if size == -1 else size for size in sizes])


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """`layout` read as `shape`, if strides can express that."""
    if 0 in shape:
        return Layout(shape, contiguous_strides(shape), layout.offset)
    old = [(n, s) for n, s in zip(layout.shape, layout.strides, strict=True) if n != 1]
    strides = []
    left, stride = 1, 0  # what is left of the run of old axes being split, and its stride
    for size in reversed(shape):
        while left % size != 0:
            next_size, next_stride = old.pop()
            if left == 1:
                stride = next_stride
            elif next_stride != left * stride:
                return None
            left *= next_size
        strides.append(stride)
        left, stride = left // size, stride * size
    return Layout(shape, strides[::-1], layout.offset)
