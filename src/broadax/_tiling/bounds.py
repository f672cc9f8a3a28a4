"""From which size on a broadcast is tiled, and how large the tiles are."""

from typing import NamedTuple

from .._cpu import tiles as cpu

MAX_PASSES = 8
"""A value that more passes need, as in an iteration, is faster stored than computed in each."""


class Bounds(NamedTuple):
    """All in bytes."""

    least: int
    """A broadcast that is no larger is not tiled."""
    tile: int
    """The most that a tile's intermediates should take."""
    least_product: int
    """In place of `least`, where the large array is the result of a deep matmul."""
    product_tile: int
    """In place of `tile`, for such an array."""
    kept: int = 2**30
    """The largest value that is stored because over `MAX_PASSES` passes need it."""


def bounds_for(max_bytes: int | None, on_cpu: bool) -> Bounds:
    if max_bytes is None and on_cpu:
        return Bounds(cpu.MIN_BYTES, cpu.MAX_BYTES, cpu.MIN_PRODUCT_BYTES, cpu.MAX_PRODUCT_BYTES)
    return Bounds(*[max_bytes or 2**30] * len(Bounds._fields))
