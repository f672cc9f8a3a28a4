"""Where a tile lies.

All tiles of a loop have one size. If that does not divide the dim, the last tile overlaps the one
before, so nothing is padded. What they share is *stale* in the last: it counts in no result there.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..dims import Dim
from .blocks import Extents


class Window(NamedTuple):
    start: jax.Array
    size: int
    stale: jax.Array | None
    """How many of its first elements an earlier tile has, if tiles overlap."""

    def part(self, offset: int, size: int) -> "Window":
        return Window(
            self.start + offset, size, None if self.stale is None else self.stale - offset
        )

    def fresh(self) -> jax.Array:
        assert self.stale is not None
        return lax.iota(self.stale.dtype, self.size) >= self.stale


Windows: TypeAlias = Mapping[Dim, Window]


def window_at(number: jax.Array, dim: Dim, block: int) -> Window:
    if dim.size % block == 0:
        return Window(number * block, block, None)
    start = lax.min(number * block, np.array(dim.size - block, number.dtype))
    return Window(start, block, number * block - start)


def index_type(size: int) -> np.dtype:
    return np.dtype(np.int32 if size < 2**31 else jax.dtypes.canonicalize_dtype(int))


def extents_of(dims: Iterable[Dim], windows: Windows) -> Extents:
    return {dim: windows[dim].size if dim in windows else dim.size for dim in dims}


def sliced(x: jax.Array, dims: Sequence[Dim], windows: Windows) -> jax.Array:
    """The part in `windows` of an array that has these `dims`."""
    if windows.keys().isdisjoint(dims):
        return x
    sizes = [
        windows[dim].size if dim in windows else n for dim, n in zip(dims, x.shape, strict=True)
    ]
    return lax.dynamic_slice(x, _starts(dims, windows), sizes, allow_negative_indices=False)


def updated(x: jax.Array, part: jax.Array, dims: Sequence[Dim], windows: Windows) -> jax.Array:
    """`x`, with the fresh elements of `part` in `windows`."""
    if windows.keys().isdisjoint(dims):
        return part
    for axis, dim in enumerate(dims):
        if dim in windows and windows[dim].stale is not None:
            fresh = lax.broadcast_in_dim(windows[dim].fresh(), part.shape, [axis])
            part = jnp.where(fresh, part, sliced(x, dims, windows))
    return lax.dynamic_update_slice(x, part, _starts(dims, windows), allow_negative_indices=False)


def _starts(dims: Sequence[Dim], windows: Windows) -> list[Any]:
    zero = np.zeros((), next(iter(windows.values())).start.dtype)
    return [windows[dim].start if dim in windows else zero for dim in dims]


def is_cut(dims: Iterable[Dim], windows: Windows) -> bool:
    """Whether a tile has only a part of one of `dims`, be it a window or a device's shard."""
    return any(dim in windows or dim.mesh_axes for dim in dims)


def start_of(dim: Dim, windows: Windows, dtype: np.dtype) -> Any:
    """Where a tile starts along `dim`, counted over all devices."""
    start = windows[dim].start.astype(dtype) if dim in windows else 0
    return (
        start + lax.axis_index(dim.mesh_axes).astype(dtype) * dim.size if dim.mesh_axes else start
    )


def in_array(place: jax.Array, factors: Sequence[Dim], windows: Windows) -> jax.Array:
    """From a place on an axis of a tile, to that on the whole axis, which has these `factors`."""
    if not is_cut(factors, windows):
        return place
    total, stride = jnp.zeros_like(place), 1
    for dim, size in reversed(list(extents_of(factors, windows).items())):
        digit = place
        if dim is not factors[0]:
            place, digit = jnp.divmod(place, size)
        total += (digit + start_of(dim, windows, digit.dtype)) * stride
        stride *= dim.full_size
    return total


def in_tile(
    place: jax.Array, factors: Sequence[Dim], windows: Windows, only_fresh: bool
) -> tuple[jax.Array, jax.Array]:
    """The inverse of `in_array`, and whether `place` lies in the tile at all."""
    total, inside, stride = jnp.zeros_like(place), jnp.ones_like(place, bool), 1
    for dim, size in reversed(list(extents_of(factors, windows).items())):
        digit, first = place, 0
        if dim is not factors[0]:
            place, digit = jnp.divmod(place, dim.full_size)
        digit -= start_of(dim, windows, digit.dtype)
        if only_fresh and (window := windows.get(dim)) and window.stale is not None:
            first = window.stale.astype(digit.dtype)  # type: ignore[assignment]
        inside &= (digit >= first) & (digit < size)
        total += digit * stride
        stride *= size
    return total, inside
