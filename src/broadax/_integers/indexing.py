"""What an index means for a shape, its strides and an offset."""

import operator
from math import prod
from typing import Any

import jax
import numpy as np
from jax.core import max_dim, min_dim

from .arguments import Shape, Size, as_integer


def _checked(index: Any, size: Size, where: str) -> Any:
    """An int or a NumPy array of them, counted from the front."""
    extremes = (index.min(), index.max()) if np.ndim(index) and index.size else ()
    for value in extremes if np.ndim(index) else (index,):
        if not -size <= value < size:
            raise IndexError(f"index {value} is out of range for {where}, of size {size}")
    return index + size * (index < 0)


def _picked(size: Size, item: slice) -> tuple[Size, Size, Size]:
    """The first index, the count and the step of a slice. The size and bounds may be symbolic."""
    start, stop, step = (
        n if n is None or jax.export.is_symbolic_dim(n) else operator.index(n)
        for n in (item.start, item.stop, item.step)
    )
    step = 1 if step is None else step
    if step == 0:
        raise ValueError("slice step cannot be zero")
    sign = 1 if step > 0 else -1
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        return min_dim(bound, high) if bound >= 0 else max_dim(bound + size, low)

    first, end = map(clamped, (start, stop), (low, high)[::sign])
    return first, (max_dim(sign * (end - first), 0) + sign * step - 1) // (sign * step), step


def basic_index(shape: Shape, strides: Shape, offset: Size, key: Any) -> tuple[Shape, Shape, Size]:
    """The shape, strides and offset after indexing with ints, slices, `None` and `...`."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
    spare = len(shape) - sum(item is not None for item in items) + len(ellipses)
    if len(ellipses) > 1 or spare < 0:
        raise IndexError(f"too many indices for shape {shape}: {key!r}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare

    axes = iter(enumerate(zip(shape, strides, strict=True)))
    kept = []
    for item in items:
        if item is None:
            kept.append((1, 0))
            continue
        axis, (size, stride) = next(axes)
        if not isinstance(item, slice):
            if isinstance(item, list | jax.core.Tracer) or np.ndim(item):
                raise TypeError(
                    "a view is indexed by static ints, slices, None and ..., but got "
                    f"{item!r}; call materialize() first"
                )
            offset += stride * _checked(as_integer(item, "an index"), size, f"axis {axis}")
        elif item == slice(None):
            kept.append((size, stride))
        else:
            start, count, step = _picked(size, item)
            offset += stride * start if count != 0 else 0
            kept.append((count, stride * step))
    return tuple(n for n, _ in kept), tuple(s for _, s in kept), offset


def _as_index(index: Any, size: Size, where: str) -> Any:
    """An index in the widest integers of its kind, and in range unless it is traced."""
    if not isinstance(index, np.ndarray | jax.Array | list):
        return _checked(as_integer(index, "an index"), size, where)
    index = np.array(index) if isinstance(index, list) else index
    if not np.issubdtype(index.dtype, np.integer):
        raise TypeError(f"an index must be made of integers, but got dtype {index.dtype}")
    if isinstance(index, jax.core.Tracer):
        return index.astype(int)
    _checked(np.asarray(index).astype(np.int64), size, where)
    return index.astype(int)


def _divmod(index: Any, size: Size) -> tuple[Any, Any]:
    """Floor division, by a size that may be too large for the index's dtype."""
    if hasattr(index, "dtype") and type(size) is int and size > np.iinfo(index.dtype).max:
        return -(index < 0).astype(index.dtype), index
    return divmod(index, size)


def position_in(
    shape: Shape, strides: Shape, offset: Size, index: Any, span: tuple[Size, Size]
) -> Any:
    """Where the element at `index` lies. `span` bounds the answer."""
    if not isinstance(index, tuple):
        given = [_as_index(index, prod(shape), f"shape {shape}")]
    elif len(index) == len(shape):
        given = [_as_index(i, shape[axis], f"axis {axis}") for axis, i in enumerate(index)]
    else:
        raise IndexError(f"shape {shape} needs {len(shape)} indices, but got {len(index)}")
    for dtype in {i.dtype for i in given if hasattr(i, "dtype")}:
        if any(type(n) is int and abs(n) > np.iinfo(dtype).max for n in (*span, span[1] - span[0])):
            raise ValueError(
                f"positions from {span[0]} to {span[1] - 1} do not fit the indices' {dtype}; "
                "use Python ints, or set jax_enable_x64"
            )
    position = offset + sum(0 * i for i in given)
    rest = given[0] if given else 0
    for axis in reversed(range(len(shape)) if 0 not in shape else ()):
        rest, digit = _divmod(given[axis] if isinstance(index, tuple) else rest, shape[axis])
        position = position + digit * strides[axis]
    return position
