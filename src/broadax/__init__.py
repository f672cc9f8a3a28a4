"""Broadcasting for JAX: exact gradients, sum-to-shape, strided views and a broadcast audit."""

from ._arrays.broadcast import (
    broadcast_arrays,
    broadcast_left,
    broadcast_like,
    broadcast_to,
    elementwise,
    expand,
)
from ._arrays.sums import sum_like, sum_to_shape
from ._integers.errors import BroadcastError
from ._integers.shapes import (
    align_shapes,
    broadcast_axes,
    broadcast_shapes,
    broadcast_strides,
    can_broadcast,
    can_broadcast_to,
    contiguous_strides,
)

__all__ = [
    "BroadcastError",
    "align_shapes",
    "broadcast_arrays",
    "broadcast_axes",
    "broadcast_left",
    "broadcast_like",
    "broadcast_shapes",
    "broadcast_strides",
    "broadcast_to",
    "can_broadcast",
    "can_broadcast_to",
    "contiguous_strides",
    "elementwise",
    "expand",
    "sum_like",
    "sum_to_shape",
]
