"""The strided functions that return arrays."""

import jax

from .._arrays.operands import Operand, as_array
from .._integers.arguments import AxesLike, ShapeLike, as_axes, as_shape
from .._integers.layout import Layout
from .reading import add_back
from .view import View, view


def as_strided(x: Operand, shape: ShapeLike, strides: ShapeLike, offset: int = 0) -> jax.Array:
    """An array read from the row-major elements of `x`. Differentiable for every layout.

    Args:
        x: The array to read.
        shape: The result's shape.
        strides: The step along each axis, in elements. It may be 0 or negative.
        offset: The position of the first element.

    Raises:
        ValueError: If the layout reaches outside `x`.

    Examples:
        >>> bx.as_strided(jnp.array([10, 20, 30, 40]), (2, 3), (1, 1))
        Array([[10, 20, 30],
               [20, 30, 40]], dtype=int32)
    """
    return View(x, Layout(shape, strides, offset)).materialize()


def sliding_window_view(
    x: Operand,
    window_shape: ShapeLike,
    axis: AxesLike = None,
    *,
    step: ShapeLike = 1,
    dilation: ShapeLike = 1,
) -> jax.Array:
    """The windows of `x`, as NumPy's function gives them, with a hop. Window axes come last.

    Args:
        x: The array to read.
        window_shape: The window's size along each axis in `axis`.
        axis: The axes to slide along; by default all.
        step: The hop between windows: one int, or one per window axis.
        dilation: The spacing of a window's elements: one int, or one per window axis.

    Examples:
        >>> bx.sliding_window_view(jnp.arange(8), 4, step=3)
        Array([[0, 1, 2, 3],
               [3, 4, 5, 6]], dtype=int32)
        >>> bx.sliding_window_view(jnp.arange(6), 3, dilation=2)
        Array([[0, 2, 4],
               [1, 3, 5]], dtype=int32)
    """
    return view(x).sliding_window(window_shape, axis, step=step, dilation=dilation).materialize()


def fold(
    windows: Operand,
    shape: ShapeLike,
    axis: AxesLike = None,
    *,
    step: ShapeLike = 1,
    dilation: ShapeLike = 1,
) -> jax.Array:
    """`windows` added back into an array of `shape`: the transpose of `sliding_window_view`.

    An element that no window covers is 0. The sums are accumulated, and their dtype chosen, as in
    `sum_to_shape`: narrow floats are added in float32 and rounded once.

    Args:
        windows: The windows. The axes after the first `len(shape)` give the window's shape.
        shape: The result's shape.
        axis: The axes that the windows slide along; by default all.
        step: The hop between windows: one int, or one per window axis.
        dilation: The spacing of a window's elements: one int, or one per window axis.

    Raises:
        ValueError: If an array of `shape` does not give these windows.

    Examples:
        >>> bx.fold(jnp.ones((2, 4)), 7, step=2)
        Array([1., 1., 2., 2., 1., 1., 0.], dtype=float32)
    """
    windows, shape = as_array(windows), as_shape(shape)
    axes = as_axes(axis, len(shape), repeats=True)
    if windows.ndim != len(shape) + len(axes):
        raise ValueError(
            f"windows along the axes {axes} of shape {shape} have {len(shape) + len(axes)} axes, "
            f"but these have shape {windows.shape}; choose which axes have windows with `axis`"
        )
    window = windows.shape[len(shape) :]
    layout = Layout.contiguous(shape).sliding_window(window, axes, step=step, dilation=dilation)
    if layout.shape != windows.shape:
        raise ValueError(
            f"with step={step} and dilation={dilation}, an array of shape {shape} gives windows of "
            f"shape {layout.shape}, but these have shape {windows.shape}"
        )
    return add_back(windows, layout, shape)
