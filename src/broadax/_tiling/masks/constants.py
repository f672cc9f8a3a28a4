"""Computing, when planning, the small arrays that follow from `arange`s and numbers alone."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from jax import lax

from ..._jaxpr.graph import Op, Value
from ..._jaxpr.inlining import constant_p
from ..analysis.signatures import ELEMENTWISE, RESHAPES, order_of
from .intervals import bounds_of, exactly, is_float

MAX_SIZE = 2**24
"""Of an array, without the axes along which it only repeats."""
MAX_DEPTH = 64


def constant_of(x: Value, found: dict[Value, Any], depth: int = MAX_DEPTH) -> np.ndarray | None:
    """It may have one element along an axis where `x` repeats. `None` if `x` is data."""
    if x.is_literal:
        return np.asarray(x.var.val, x.dtype)
    if x not in found and depth:
        found[x] = _computed(x, lambda each: constant_of(each, found, depth - 1))
    return found.get(x)


def _computed(x: Value, constant: Callable[[Value], np.ndarray | None]) -> np.ndarray | None:
    op = x.maker
    if not isinstance(op, Op) or x.dtype.kind == "c":
        return None
    if op.primitive is constant_p:
        value = op.eqn.params["constant"].value
        return value if isinstance(value, np.ndarray) and x.size <= MAX_SIZE else None
    if op.primitive not in ELEMENTWISE and op.primitive not in _MOVES:
        return None
    operands = []
    for each in op.operands:
        if (known := constant(each)) is None:
            return None
        operands.append(known)
    if op.primitive in ELEMENTWISE:
        size = prod(np.broadcast_shapes(*(each.shape for each in operands)))
    else:
        size = max(x.shape, default=1) if op.primitive in _KEEP_REPEATS else x.size
    if size > MAX_SIZE:
        return None
    if op.primitive in _MOVES:
        return np.asarray(_MOVES[op.primitive](op, *operands, **op.eqn.params))
    found = bounds_of(op, list(map(exactly, operands)))
    is_rounded = is_float(x.dtype) and x.size > 1 and np.any(np.trunc(found.low) != found.low)
    if not found.is_exact or is_rounded:  # XLA may round in another way
        return None
    return np.asarray(found.low).reshape(np.shape(found.low) or [1] * len(x.shape))


def _whole(x: np.ndarray, value: Value) -> np.ndarray:
    return np.broadcast_to(x, value.shape)


def _iota(op: Op, *, dimension: int, shape: Any, **_: Any) -> np.ndarray:
    counts = np.arange(shape[dimension]).astype(op.results[0].dtype)
    return counts.reshape([-1 if axis == dimension else 1 for axis in range(len(shape))])


def _broadcast(op: Op, x: np.ndarray, *, broadcast_dimensions: Any, shape: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])


def _reshape(op: Op, x: np.ndarray, **_: Any) -> np.ndarray:
    return _whole(x, op.operands[0]).transpose(order_of(op)).reshape(op.results[0].shape)


def _slice(op: Op, x: np.ndarray, **params: Any) -> np.ndarray:
    ends = params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim
    return _whole(x, op.operands[0])[tuple(map(slice, *ends))]


_KEEP_REPEATS = lax.iota_p, lax.broadcast_in_dim_p, lax.transpose_p
_MOVES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    lax.broadcast_in_dim_p: _broadcast,
    lax.concatenate_p: lambda op, *xs, dimension: np.concatenate(
        list(map(_whole, xs, op.operands)), dimension
    ),
    lax.iota_p: _iota,
    lax.rev_p: lambda _, x, dimensions: np.flip(x, dimensions),
    lax.slice_p: _slice,
    lax.transpose_p: lambda _, x, permutation: x.transpose(permutation),
}
