"""From which size on a broadcast is tiled, and how large the tiles are."""

from typing import NamedTuple

from .._cpu import tiles as cpu

MAX_PASSES = 8
"""A value that more passes need, as in an iteration, is faster stored than computed in each."""


class Bounds(NamedTuple):
    """All in bytes."""

    least: int
    """A broadcast that is no larger is not tiled."""
    least_long: int
    """In place of `least`, for an array of few rows."""
    least_product: int
    """In place of `least`, for the result of a deep matmul."""
    tile: int
    """The most that a tile's intermediates should take."""
    product_tile: int
    """In place of `tile`, for the result of a deep matmul."""
    kept: int = 2**30
    """The largest value that is stored because over `MAX_PASSES` passes need it."""


def bounds_for(max_bytes: int | None, on_cpu: bool) -> Bounds:
    if max_bytes is None and on_cpu:
        least = cpu.MIN_BYTES, cpu.MIN_LONG_BYTES, cpu.MIN_PRODUCT_BYTES
        return Bounds(*least, cpu.TILE_BYTES, cpu.PRODUCT_TILE_BYTES)
    return Bounds(*[max_bytes or 2**30] * len(Bounds._fields))
