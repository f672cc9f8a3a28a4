"""Where a tile lies.

All tiles of a loop have one size. If that does not divide the dim, the last tile overlaps the one
before, so nothing is padded. What they share is *stale* in the last: it counts in no result there.
Nor does the *padding* of a dim that the devices do not divide, which may hold anything.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir.jobs import Dim
from .blocks import Extents


class Span(NamedTuple):
    start: jax.Array
    size: int
    stale: jax.Array | None
    """How many of its first elements an earlier tile has, if tiles overlap."""

    @property
    def number(self) -> jax.Array:
        """How many tiles come before it."""
        start = self.start if self.stale is None else self.start + self.stale
        return lax.div(start, np.array(self.size, start.dtype))

    def part(self, offset: int, size: int) -> "Span":
        return Span(self.start + offset, size, None if self.stale is None else self.stale - offset)

    def fresh(self) -> jax.Array:
        assert self.stale is not None
        return lax.iota(self.stale.dtype, self.size) >= self.stale


Spans: TypeAlias = Mapping[Dim, Span]


def span_at(number: jax.Array, dim: Dim, block: int) -> Span:
    if dim.size % block == 0:
        return Span(number * block, block, None)
    start = lax.min(number * block, np.array(dim.size - block, number.dtype))
    return Span(start, block, number * block - start)


def index_type(size: int) -> np.dtype:
    return np.dtype(np.int32 if size < 2**31 else jax.dtypes.canonicalize_dtype(int))


def extents_of(dims: Iterable[Dim], spans: Spans) -> Extents:
    return {dim: spans[dim].size if dim in spans else dim.size for dim in dims}


def sliced(x: jax.Array, dims: Sequence[Dim], spans: Spans) -> jax.Array:
    """The part in `spans` of an array that has these `dims`."""
    if spans.keys().isdisjoint(dims):
        return x
    sizes = [spans[dim].size if dim in spans else n for dim, n in zip(dims, x.shape, strict=True)]
    return lax.dynamic_slice(x, _starts(dims, spans), sizes, allow_negative_indices=False)


def updated(x: jax.Array, part: jax.Array, dims: Sequence[Dim], spans: Spans) -> jax.Array:
    """`x`, with the fresh elements of `part` in `spans`."""
    if spans.keys().isdisjoint(dims):
        return part
    for axis, dim in enumerate(dims):
        if dim in spans and spans[dim].stale is not None:
            fresh = lax.broadcast_in_dim(spans[dim].fresh(), part.shape, [axis])
            part = jnp.where(fresh, part, sliced(x, dims, spans))
    return lax.dynamic_update_slice(x, part, _starts(dims, spans), allow_negative_indices=False)


def _starts(dims: Sequence[Dim], spans: Spans) -> list[Any]:
    zero = np.zeros((), next(iter(spans.values())).start.dtype)
    return [spans[dim].start if dim in spans else zero for dim in dims]


def is_cut(dims: Iterable[Dim], spans: Spans) -> bool:
    """Whether a tile has only a part of one of `dims`, be it a span or a device's shard."""
    return any(dim in spans or dim.mesh_axes for dim in dims)


def start_of(dim: Dim, spans: Spans, dtype: np.dtype) -> Any:
    """Where a tile starts along `dim`, counted over all devices."""
    start = spans[dim].start.astype(dtype) if dim in spans else 0
    names = dim.mesh_axes
    return start + lax.axis_index(names).astype(dtype) * dim.size if names else start


def counted(dim: Dim, spans: Spans) -> jax.Array | None:
    """Which elements of a tile along `dim` are neither stale nor padding, unless all are."""
    span = spans.get(dim)
    fresh = span.fresh() if span and span.stale is not None else None
    if not dim.padding:
        return fresh
    places = lax.iota(index_type(dim.size * dim.shards), span.size if span else dim.size)
    inside = places + start_of(dim, spans, places.dtype) < dim.full_size
    return inside if fresh is None else inside & fresh


def in_array(place: jax.Array, factors: Sequence[Dim], spans: Spans) -> jax.Array:
    """From a place on an axis of a tile, to that on the whole axis, which has these `factors`."""
    if not is_cut(factors, spans):
        return place
    total, stride = jnp.zeros_like(place), 1
    for dim, size in reversed(list(extents_of(factors, spans).items())):
        digit = place
        if dim is not factors[0]:
            place, digit = jnp.divmod(place, size)
        total += (digit + start_of(dim, spans, digit.dtype)) * stride
        stride *= dim.full_size
    return total


def in_tile(
    place: jax.Array, factors: Sequence[Dim], spans: Spans, only_fresh: bool
) -> tuple[jax.Array, jax.Array]:
    """The inverse of `in_array`, and whether `place` lies in the tile at all."""
    total, inside, stride = jnp.zeros_like(place), jnp.ones_like(place, bool), 1
    for dim, size in reversed(list(extents_of(factors, spans).items())):
        digit, first = place, 0
        if dim is not factors[0]:
            place, digit = jnp.divmod(place, dim.full_size)
        digit -= start_of(dim, spans, digit.dtype)
        if only_fresh and (span := spans.get(dim)) and span.stale is not None:
            first = span.stale.astype(digit.dtype)  # type: ignore[assignment]
        inside &= (digit >= first) & (digit < size)
        total += digit * stride
        stride *= size
    return total, inside
