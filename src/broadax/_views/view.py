"""`View`: an array paired with a layout. Pickles name this module and the slots, so both stay."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from .._arrays.operands import Operand, as_array
from .._integers.arguments import AxesLike, Shape, ShapeLike, Size, as_axes
from .._integers.layout import Layout, check_bounds, reshaped, resolve_reshape
from .._integers.shapes import broadcast_shapes
from . import host, stored
from .reading import read


def _apply(operation: Callable[..., Any], *operands: Operand) -> View:
    """An elementwise operation on stored elements."""
    if operation is operator.pow and (whole := _whole_number(operands[1])) is not None:
        operation, operands = stored.Power(whole), operands[:1]
    return View(*stored.apply(operation, [(v.base, v.layout) for v in map(view, operands)]))


def _whole_number(x: Operand) -> int | None:
    """`x` as an int, if it is one whose value is known while tracing."""
    try:
        return operator.index(x.materialize() if isinstance(x, View) and not x.shape else x)
    except TypeError:
        return None


def _operator(operation: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: View, *others: Any) -> View:
        for x in others:
            # Left to itself, Python would answer `view == [1, 2]` with one `False`.
            if type(x) in (list, tuple, set, dict):
                raise TypeError(
                    f"unsupported operand types: View and {type(x).__name__}; "
                    "make it an array first"
                )
            if not (isinstance(x, _OPERANDS) or hasattr(x, "__jax_array__")):
                return NotImplemented
        arrays = [x if isinstance(x, _OPERANDS) else x.__jax_array__() for x in others]
        return _apply(operation, *([*arrays, self] if reflected else [self, *arrays]))

    return method


def _operators(operation: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(operation), _operator(operation, reflected=True)


@jax.tree_util.register_pytree_with_keys_class
class View:
    """A strided view of a JAX array, which costs the same whatever its logical size.

    Make one with `view`. It has the moves of `Layout`, and basic indexing; none touches data.
    Elementwise operators mean what an array's do, work on stored elements only, and return views.
    `jnp` functions accept a view and materialize it; `np.asarray` gives a read-only strided view.

    A view is a pytree of one array, so it crosses `jit` and `grad`. Mapping over it with `vmap` or
    `scan` would map its base, and raises.

    Args:
        base: The array that holds the elements.
        layout: Where they lie among the row-major elements of `base`.

    Examples:
        >>> v = bx.view(jnp.arange(4.0)).broadcast_to((2**40, 4))
        >>> v + v
        View(float32[1099511627776, 4], strides=(0, 1), offset=0, base=float32[1, 4])
        >>> (v + v)[12345, ::-1].materialize()
        Array([6., 4., 2., 0.], dtype=float32)
    """

    __slots__ = ("_base", "_base_shape", "_layout")
    __array_priority__ = 1000  # NumPy's operators defer to ours

    def __init__(self, base: Operand, layout: Layout) -> None:
        if not isinstance(layout, Layout):
            raise TypeError(f"layout must be a Layout, but got {layout!r}")
        self._base, self._layout = as_array(base), layout
        self._base_shape = self._base.shape
        check_bounds(layout, self._base.size)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        if isinstance(self._base, jax.core.Tracer) and 0 < self._base.ndim < len(self._base_shape):
            self._check_base()  # or `vmap` could hand back the base with its axes reordered
        return [(jax.tree_util.GetAttrKey("base"), self._base)], (self._layout, self._base_shape)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> View:
        # JAX passes placeholders as leaves, so the base is checked when it is used.
        self = object.__new__(cls)
        (self._layout, self._base_shape), (self._base,) = static, leaves
        return self

    def _check_base(self) -> None:
        found = getattr(self._base, "shape", None)
        if found != self._base_shape:
            raise ValueError(
                f"this View was made for a base of shape {self._base_shape}, which now has shape "
                f"{found}. vmap, scan and shard_map map over a View's base, not over its axes. "
                "Call materialize() before mapping or before returning a View, or close over the "
                "View, or map over an array and make the View inside."
            )

    @property
    def base(self) -> jax.Array:
        """The array that holds the elements."""
        return self._base

    @property
    def layout(self) -> Layout:
        """Where the elements lie in `base`."""
        self._check_base()
        return self._layout

    @property
    def shape(self) -> Shape:
        """The logical shape."""
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        """The strides, in elements."""
        return self.layout.strides

    @property
    def offset(self) -> Size:
        """The position in `base` of the first element."""
        return self.layout.offset

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The logical number of elements."""
        return prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `base`."""
        return self._base.dtype

    def _moved(self, layout: Layout) -> View:
        """Skips the bounds check: a move stays in bounds, but symbolic sizes may not prove it."""
        return self.tree_unflatten((layout, self._base_shape), [self._base])

    def broadcast_to(self, shape: ShapeLike, *, axes: AxesLike = None) -> View:
        """As `Layout.broadcast_to`."""
        return self._moved(self.layout.broadcast_to(shape, axes=axes))

    def transpose(self, axes: AxesLike = None) -> View:
        """As `Layout.transpose`."""
        return self._moved(self.layout.transpose(axes))

    def flip(self, axis: AxesLike = None) -> View:
        """As `Layout.flip`."""
        return self._moved(self.layout.flip(axis))

    def reshape(self, shape: ShapeLike) -> View:
        """As `Layout.reshape`, but where strides cannot express the result, this copies."""
        shape = resolve_reshape(self.shape, shape)
        layout = reshaped(self.layout, shape)
        if layout is None:
            return View(self.materialize(), Layout.contiguous(shape))
        return self._moved(layout)

    def sliding_window(
        self,
        window_shape: ShapeLike,
        axis: AxesLike = None,
        *,
        step: ShapeLike = 1,
        dilation: ShapeLike = 1,
    ) -> View:
        """As `Layout.sliding_window`."""
        layout = self.layout.sliding_window(window_shape, axis, step=step, dilation=dilation)
        return self._moved(layout)

    def __getitem__(self, key: Any) -> View:
        return self._moved(self.layout[key])

    def materialize(self) -> jax.Array:
        """The view as an array. In its gradient, overlapping reads are summed in float32."""
        return read(self._base, self.layout)

    def sum(
        self,
        axis: AxesLike = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = None,
    ) -> jax.Array:
        """The sum as an array, with the arguments of `np.sum`, which calls this.

        It is accumulated, and its dtype chosen, as in `sum_to_shape`.
        """
        if out is not None:
            raise TypeError("a View's sum cannot write into `out`: use the array that it returns")
        if where is not None:
            self = _apply(stored.masked, self, view(where).broadcast_to(self.shape))
        axes, dtype = as_axes(axis, self.ndim), None if dtype is None else np.dtype(dtype)
        total = stored.total(self._base, self.layout, axes, dtype, initial)
        return jax.lax.expand_dims(total, axes) if keepdims else total

    def __jax_array__(self) -> jax.Array:
        return self.materialize()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(host.look_at(self._base, self.layout), dtype, copy=copy)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a View of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[View]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"the truth value of a View of shape {self.shape} is ambiguous")
        return bool(self.materialize())

    def __repr__(self) -> str:
        layout, dtype = self._layout, getattr(self._base, "dtype", None)
        base = repr(self._base) if dtype is None else f"{dtype}{list(self._base.shape)}"
        return (
            f"View({dtype}{list(layout.shape)}, strides={layout.strides}, "
            f"offset={layout.offset}, base={base})"
        )

    def __divmod__(self, other: Operand) -> tuple[View, View]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[View, View]:
        return other // self, other % self

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __invert__ = _operator(operator.invert)
    __neg__ = _operator(operator.neg)
    __pos__ = _operator(operator.pos)
    __abs__ = _operator(operator.abs)
    __eq__, __ne__ = map(_operator, (operator.eq, operator.ne))
    __lt__, __le__ = map(_operator, (operator.lt, operator.le))
    __gt__, __ge__ = map(_operator, (operator.gt, operator.ge))


_OPERANDS = (View, jax.Array, np.ndarray, np.generic, int, float, complex)


def view(x: Operand) -> View:
    """A `View` of all of `x`.

    A JAX array becomes the base, uncopied. Of a strided NumPy array or CPU torch tensor, only what
    is stored is copied, once: its elements or the span that they cover, whichever is smaller.
    Later writes to the source do not show.

    Examples:
        >>> bx.view(np.broadcast_to(np.arange(3), (10**12, 3))).base.size
        3
    """
    if isinstance(x, View):
        return x
    strided = host.as_strided_numpy(x)
    if strided is not None:
        return View(*host.copy_in(strided))
    x = as_array(x)
    return View(x, Layout.contiguous(x.shape))


def broadcast_views(*xs: Operand) -> tuple[View, ...]:
    """Views of all of `xs` at their common shape. Nothing is expanded.

    Examples:
        >>> [v.strides for v in bx.broadcast_views(jnp.ones((4, 1)), jnp.ones(3))]
        [(1, 0), (0, 1)]
    """
    views = [view(x) for x in xs]
    shape = broadcast_shapes(*(v.shape for v in views))
    return tuple(v.broadcast_to(shape) for v in views)
