"""The strided functions that return arrays."""

import jax

from .._arrays.operands import Operand
from .._integers.arguments import AxesLike, ShapeLike
from .._integers.layout import Layout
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
    x: Operand, window_shape: ShapeLike, axis: AxesLike = None, *, step: ShapeLike = 1
) -> jax.Array:
    """The windows of `x`, as NumPy's function gives them, with a hop. Window axes come last.

    Args:
        x: The array to read.
        window_shape: The window's size along each axis in `axis`.
        axis: The axes to slide along; by default all.
        step: The hop between windows: one int, or one per window axis.

    Examples:
        >>> bx.sliding_window_view(jnp.arange(8), 4, step=3)
        Array([[0, 1, 2, 3],
               [3, 4, 5, 6]], dtype=int32)
    """
    return view(x).sliding_window(window_shape, axis, step=step).materialize()
