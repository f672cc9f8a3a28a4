"""Arithmetic and sums on what a view stores, at a cost that no stride-0 axis adds to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays.broadcast import broadcast_like, broadcast_to, elementwise
from .._arrays.operands import Operand, accumulator, is_narrow
from .._arrays.rounding import rounded
from .._arrays.sums import sum_dtype, sum_to_shape
from .._integers.layout import Layout, collapsed, has_gaps, span
from .._integers.shapes import broadcast_shapes
from .reading import read

Stored = tuple[jax.Array, Layout]


@dataclass(frozen=True)
class Power:
    """`x ** exponent`, with the exponent static. JAX then multiplies, which is exact where a
    logarithm is not, and has finite derivatives at 0."""

    exponent: int

    def __call__(self, x: jax.Array) -> jax.Array:
        return x**self.exponent


def masked(x: jax.Array, keep: jax.Array) -> jax.Array:
    return jnp.where(keep, x, jnp.zeros_like(x))


def apply(operation: Callable[..., jax.Array], operands: Sequence[Stored]) -> Stored:
    """The base and layout of an elementwise operation's result."""
    shape = broadcast_shapes(*(layout.shape for _, layout in operands))
    bases = tuple(base for base, _ in operands)
    layouts = [collapsed(layout.broadcast_to(shape)) for _, layout in operands]
    shared = _shared_overlap(layouts)
    if shared is None:
        result = _compute(operation, tuple(layouts), bases)
        return result, Layout.contiguous(result.shape).broadcast_to(shape)
    # Windows: work on the span that they cover, which is smaller than they are.
    spans = tuple(Layout(stop - start, 1, start) for start, stop in map(span, layouts))
    layout = Layout(shared.shape, shared.strides, shared.offset - span(shared)[0])
    return _compute(operation, spans, bases), layout.broadcast_to(shape)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _compute(
    operation: Callable[..., jax.Array], layouts: Sequence[Layout], bases: Sequence[jax.Array]
) -> jax.Array:
    # Promote before stretching, or each term of a narrow operand's gradient would be rounded.
    inexact = [x for x in bases if jnp.issubdtype(x.dtype, jnp.inexact)]
    bases = [x.astype(jnp.result_type(*inexact)) if is_narrow(x.dtype) else x for x in bases]
    return elementwise(operation)(*map(read, bases, layouts))


def _shared_overlap(layouts: Sequence[Layout]) -> Layout | None:
    """The layout of every operand but the scalars, if it overlaps and reads all of its span.

    An element in a gap must not be computed on: its NaN would reach the gradient.
    """
    moving = [layout for layout in layouts if any(layout.strides)]
    if len({(layout.shape, layout.strides) for layout in moving}) != 1:
        return None
    start, stop = span(moving[0])
    spare = prod(moving[0].shape) - (stop - start)
    return moving[0] if type(spare) is int and spare > 0 and not has_gaps(moving[0]) else None


@partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def total(
    base: jax.Array, layout: Layout, axes: tuple[int, ...], dtype: np.dtype | None, initial: Operand
) -> jax.Array:
    """The sum over `axes`: of each stored element once, times how often it repeats."""
    stored = read(base, collapsed(layout))
    dtype = sum_dtype(base.dtype) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    kept = tuple(i for i in range(stored.ndim) if i not in axes)
    once = sum_to_shape(
        stored, [stored.shape[i] for i in kept], axes=kept, dtype=accumulator(dtype)
    )
    repeats = prod(layout.shape[i] for i in axes if stored.shape[i] == 1)
    result = _times(once, repeats)
    if initial is not None:
        result += broadcast_like(jnp.asarray(initial, result.dtype).reshape(()), result)
    return broadcast_to(rounded(result, dtype), [layout.shape[i] for i in kept])


def _times(x: jax.Array, count: int) -> jax.Array:
    if jnp.iscomplexobj(x):  # part by part, so that an infinity in one is no NaN in the other
        return lax.complex(_times(x.real, count), _times(x.imag, count))
    # Integers wrap around, as a sum would.
    factor = np.array(count) if type(count) is int else jnp.asarray(count)
    return x * factor.astype(x.dtype)
