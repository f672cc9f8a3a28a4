"""From which size on a broadcast is tiled, and how large the tiles are."""

from math import inf
from typing import NamedTuple

from ..._cpu import tiles as cpu

MAX_PASSES = 8
"""A value that more passes need, as in an iteration, is faster stored than computed in each."""
MINOR = 16
"""A value that is this many times under a bound is simply stored."""
MATMUL_ROWS = 128
"""With fewer rows in a tile, a matmul spends its time on reading its other operand."""
_ACCELERATOR_MULTIPLY_ADD = 1 / 100
"""An H100's data sheet gives over 100 multiply-adds in bfloat16 for each byte from its memory."""
_ACCELERATOR_ROWS = (2048, 2**32), (512, 2**32)
"""Only with many rows does updating a weight's gradient cost little beside computing it."""


class Bounds(NamedTuple):
    """The sizes are in bytes."""

    least: int
    """A broadcast that is no larger is not tiled."""
    least_product: int
    """In place of `least`, for the result of a deep matmul."""
    repeated: tuple[int, int]
    """Over these, a backward pass computes an array of few rows, or a deep matmul, again."""
    tile: int
    """The most that a tile's intermediates should take."""
    product_tile: int
    """In place of `tile`, for the result of a deep matmul."""
    room: int
    """The most that they may take, if that keeps `MATMUL_ROWS` whole rows in a tile."""
    kept: int
    """The largest value that is stored where that is faster."""
    layer: int
    """In place of `kept`, for the result of a layer."""
    together: float
    """The most that the values under those bounds may take at one time. See `crowding.py`."""
    taller: tuple[tuple[int, int], ...]
    """More rows to try in the tile of a matmul, each with the bytes that they may take."""
    multiply_add: float
    """How many bytes are moved in the time of one multiply-add of a matmul."""
    adds_in_place: bool
    """Whether a matmul can add its result to a total without storing it first."""
    on_cpu: bool
    steps: int = 1
    """How many copies of a residual the `scan`s around it would stack."""

    def lowered_to(self, most: int) -> "Bounds":
        """With no array of over `most` bytes left alone, but for layers. A tile is no larger."""
        few_rows, product = (min(x, most) for x in self.repeated)
        new = self._replace(
            least=min(self.least, most),
            least_product=min(self.least_product, most),
            repeated=(few_rows, product),
            kept=min(self.kept, most),
        )
        if self.on_cpu:  # whose tiles are small anyway
            return new
        return new._replace(tile=most, product_tile=most, room=4 * most, taller=())


def bounds_for(max_bytes: int | None, on_cpu: bool) -> Bounds:
    matmuls = (
        (cpu.MULTIPLY_ADD, False, True) if on_cpu else (_ACCELERATOR_MULTIPLY_ADD, True, False)
    )
    if max_bytes is None and on_cpu:
        least = cpu.MIN_BYTES, cpu.MIN_PRODUCT_BYTES, (cpu.FRESH_BYTES, cpu.LARGE_BYTES - 1)
        tiles = cpu.TILE_BYTES, cpu.PRODUCT_TILE_BYTES, cpu.ROOM_BYTES
        return Bounds(*least, *tiles, 2**30, 2**30, 2**30, ((256, cpu.ROOM_BYTES // 2),), *matmuls)
    bound, rows = (2**30, _ACCELERATOR_ROWS) if max_bytes is None else (max_bytes, ())
    kept = bound, bound, 4 * bound if max_bytes is None else inf
    return Bounds(bound, bound, (bound, bound), bound, bound, 4 * bound, *kept, rows, *matmuls)
