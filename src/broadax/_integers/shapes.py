"""The rules of broadcasting, on shapes and strides alone."""

from collections.abc import Sequence
from functools import lru_cache

from .arguments import (
    AxesLike,
    Placement,
    Shape,
    ShapeLike,
    as_placement,
    as_shape,
    as_strides,
    positions_of,
)
from .errors import BroadcastError, mismatch_to, mismatch_with, stretches_to


def common_shape(shapes: Sequence[Shape]) -> Shape | None:
    """What checked shapes broadcast to together, or `None`."""
    common = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(common) - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size != common[axis] and size != 1:
                return None
    return tuple(common)


def place(
    shape: Shape, target: Shape, axes: AxesLike = None, *, summing: bool = False
) -> tuple[int, ...]:
    """The position in `target` of each axis of `shape`. Raises unless every size fits there."""
    return _place(shape, target, as_placement(axes), summing)


@lru_cache(maxsize=4096)
def _place(shape: Shape, target: Shape, axes: Placement, summing: bool) -> tuple[int, ...]:
    positions = None
    if len(shape) <= len(target):
        positions = positions_of(axes, len(shape), len(target))
        if all(stretches_to(size, target[i]) for size, i in zip(shape, positions, strict=True)):
            return positions
    raise BroadcastError(mismatch_to(shape, target, positions, summing=summing).text())


def stretched_axes(shape: Shape, target: Shape, positions: Sequence[int]) -> tuple[int, ...]:
    """The axes of `target` that a broadcast fills and its transpose sums."""
    kept = {i for size, i in zip(shape, positions, strict=True) if size == target[i]}
    return tuple(axis for axis in range(len(target)) if axis not in kept)


def placed_strides(shape: Shape, strides: Shape, rank: int, positions: Sequence[int]) -> Shape:
    """`strides` moved to `positions` among `rank` axes, with 0 on new and size-1 axes."""
    kept = {i: s for size, s, i in zip(shape, strides, positions, strict=True) if size != 1}
    return tuple(kept.get(axis, 0) for axis in range(rank))


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The common shape of any number of shapes.

    Raises:
        BroadcastError: If there is none.

    Examples:
        >>> bx.broadcast_shapes((8, 1, 3), (4, 1), ())
        (8, 4, 3)
        >>> bx.broadcast_shapes((0, 5), (1, 5))
        (0, 5)
    """
    checked = [as_shape(shape) for shape in shapes]
    common = common_shape(checked)
    if common is None:
        raise BroadcastError(mismatch_with(checked).text())
    return common if common in checked else as_shape(common, "the common shape")


def can_broadcast(*shapes: ShapeLike) -> bool:
    """Whether `broadcast_shapes` would succeed. What is not a shape still raises.

    Examples:
        >>> bx.can_broadcast((3, 1), (4,)), bx.can_broadcast((3,), (4,))
        (True, False)
    """
    common = common_shape([as_shape(shape) for shape in shapes])
    if common is not None:
        as_shape(common, "the common shape")
    return common is not None


def can_broadcast_to(shape: ShapeLike, target: ShapeLike) -> bool:
    """Whether `shape` reaches `target` by gaining leading axes and stretching size-1 axes.

    Examples:
        >>> bx.can_broadcast_to((3, 1), (3, 4)), bx.can_broadcast_to((3, 4), (3, 1))
        (True, False)
    """
    target = as_shape(target, "target")
    return common_shape([as_shape(shape), target]) == target


def align_shapes(*shapes: ShapeLike) -> tuple[Shape, ...]:
    """Each shape padded on the left with 1s to the common rank. Sizes are not compared.

    Examples:
        >>> bx.align_shapes((3,), (2, 4, 1))
        ((1, 1, 3), (2, 4, 1))
    """
    checked = [as_shape(shape) for shape in shapes]
    rank = max(map(len, checked), default=0)
    return tuple((1,) * (rank - len(shape)) + shape for shape in checked)


def broadcast_axes(shape: ShapeLike, target: ShapeLike) -> tuple[int, ...]:
    """The axes of `target` that are new or stretched: those that a gradient sums over.

    Examples:
        >>> bx.broadcast_axes((3, 1), (2, 3, 4))
        (0, 2)
    """
    shape, target = as_shape(shape), as_shape(target, "target")
    return stretched_axes(shape, target, place(shape, target))


def contiguous_strides(shape: ShapeLike) -> Shape:
    """Row-major strides, in elements: each is the product of the sizes after it.

    Examples:
        >>> bx.contiguous_strides((2, 3, 4))
        (12, 4, 1)
    """
    strides, stride = [], 1
    for size in reversed(as_shape(shape)):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


def broadcast_strides(
    shape: ShapeLike, target: ShapeLike, *, strides: ShapeLike | None = None
) -> Shape:
    """Strides that read `shape` as `target`: 0 on new and size-1 axes.

    Args:
        shape: The shape that is stored.
        target: The shape to read it as.
        strides: The stored strides, contiguous by default. Negative ones are kept.

    Examples:
        >>> bx.broadcast_strides((3, 1), (2, 3, 4))
        (0, 1, 0)
    """
    shape, target = as_shape(shape), as_shape(target, "target")
    strides = contiguous_strides(shape) if strides is None else as_strides(strides, shape)
    return placed_strides(shape, strides, len(target), place(shape, target))
