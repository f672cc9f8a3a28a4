"""Holding up to four running totals in one complex array, so that one loop updates them all.

XLA:CPU gives each result a loop of its own, in which it computes their common terms again. A pack's
elements are only taken apart and put together, bit for bit. No arithmetic sees them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PACK_BYTES = 16
"""So much of each lane's totals is updated by one loop."""
FILL_VECTORS = frozenset({lax.exp_p, lax.log_p, lax.logistic_p, lax.rsqrt_p, lax.tanh_p})
"""In a loop that calls one of these, LLVM fills its vectors with the narrowest type."""


class Packing:
    """How to pack arrays like these. `fills_vectors` is whether their loop has such a function."""

    def __init__(self, arrays: Sequence[jax.Array], fills_vectors: bool) -> None:
        self._dtypes, self._fills_vectors = [x.dtype for x in arrays], fills_vectors
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for i, x in enumerate(arrays):
            fits = x.dtype.kind in "fiu" and x.dtype.itemsize >= 4
            kind = jax.typeof(x).update(dtype=np.dtype(bool), weak_type=False), x.dtype.itemsize
            alike[kind if fits else i].append(i)
        self._groups = [
            group
            for places in alike.values()
            for group in _batched(places, PACK_BYTES // self._dtypes[places[0]].itemsize)
        ]

    def packed(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        with jax.enable_x64():
            return [self._pack([arrays[i] for i in group]) for group in self._groups]

    def unpacked(self, packs: Sequence[jax.Array]) -> list[jax.Array]:
        arrays: dict[int, jax.Array] = {}
        with jax.enable_x64():
            for group, pack in zip(self._groups, packs, strict=True):
                parts = [lax.real(pack), lax.imag(pack)] if len(group) > 1 else [pack]
                parts = [x for part in parts for x in _halves(part)] if len(group) > 2 else parts
                arrays |= {i: _as(x, self._dtypes[i]) for i, x in zip(group, parts, strict=False)}
        return [arrays[i] for i in range(len(arrays))]

    def _pack(self, arrays: Sequence[jax.Array]) -> jax.Array:
        first, *rest = arrays
        if len(arrays) > 2:
            first = first if self._fills_vectors else _through_a_function(first)
            return lax.complex(_joined(first, rest[0]), _joined(*rest[1:]))
        dtype = np.dtype(f"float{8 * first.dtype.itemsize}") if rest else None
        return lax.complex(*(_as(x, dtype) for x in arrays)) if dtype else first


def _batched(places: Sequence[int], size: int) -> Iterator[list[int]]:
    left = iter(places)
    return iter(lambda: list(islice(left, size)), [])


def _as(x: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def _joined(low: jax.Array, high: jax.Array | None = None) -> jax.Array:
    bits = _as(low, np.uint32).astype(np.uint64)
    if high is not None:
        bits |= _as(high, np.uint32).astype(np.uint64) << 32
    return _as(bits, np.float64)


def _halves(x: jax.Array) -> list[jax.Array]:
    bits = _as(x, np.uint64)
    return [bits.astype(np.uint32), (bits >> 32).astype(np.uint32)]


def _through_a_function(x: jax.Array) -> jax.Array:
    """`x` itself. Without the call, LLVM sizes its vectors for the pack's 64-bit parts."""
    return jnp.where(lax.rsqrt(_as(x, np.float32)) == -1, jnp.zeros_like(x), x)
