"""Moving strided data between the host and JAX without expanding it."""

import sys
from math import gcd
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._integers.layout import Layout, span


def as_strided_numpy(x: Any) -> np.ndarray | None:
    """A NumPy array or torch tensor as a NumPy array with the same strides; else `None`."""
    if isinstance(x, np.ndarray):
        return None if isinstance(x, np.ma.MaskedArray) else np.asarray(x)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return None
    stored = x.detach()[_first_of_repeats(x.stride())].resolve_conj().resolve_neg()
    dtype = jnp.dtype(str(x.dtype).removeprefix("torch."))
    if dtype.itemsize < 4:  # by its bits, since torch does not hand over bfloat16 or float8
        stored = stored.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    return np.broadcast_to(stored.numpy().view(dtype), x.shape)


def _first_of_repeats(strides: tuple[int, ...]) -> tuple[Any, ...]:
    return (*(slice(1) if stride == 0 else slice(None) for stride in strides), ...)


def copy_in(x: np.ndarray) -> tuple[jax.Array, Layout]:
    """A copy of the elements of `x` or of the span that they cover, whichever is smaller."""
    stored = x[_first_of_repeats(x.strides)]
    layout = Layout.contiguous(stored.shape)
    if stored.size > 1 and not stored.flags.c_contiguous:
        in_bytes = Layout(stored.shape, stored.strides)
        unit = gcd(*in_bytes.strides)
        strided = Layout(stored.shape, [stride // unit for stride in in_bytes.strides])
        start, stop = span(strided)
        if unit >= x.itemsize and stop - start <= stored.size:
            lowest = np.flip(stored, tuple(i for i, s in enumerate(stored.strides) if s < 0))
            stored = np.lib.stride_tricks.as_strided(lowest, (stop - start,), (unit,))
            layout = Layout(strided.shape, strided.strides, -start)
    # `device_put` may keep using the memory that it is given, so it gets a copy of its own.
    dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
    return jax.device_put(np.array(stored, dtype, order="C")), layout.broadcast_to(x.shape)


def look_at(base: jax.Array, layout: Layout) -> np.ndarray:
    """A read-only NumPy view of `base`, which on the CPU shares its memory."""
    flat = np.asarray(base).reshape(-1)
    if 0 in layout.shape:
        result = np.empty(layout.shape, flat.dtype)
    else:
        size = flat.itemsize
        strides = [stride * size for stride in layout.strides]
        result = np.ndarray(
            layout.shape, flat.dtype, flat.view(np.uint8), layout.offset * size, strides
        )
    result.flags.writeable = False
    return result
