"""XLA:CPU. `_cpu/tiles.py` has the reasons for its sizes, and the code that reduces its tiles."""

from ..._compat import unfused
from ..._cpu import tiles as cpu
from ..._cpu.sum_plan import MIN_RUN
from .target import Bounds, Target

CPU = Target(
    Bounds(
        least=cpu.MIN_BYTES,
        least_product=cpu.MIN_PRODUCT_BYTES,
        repeated=(cpu.FRESH_BYTES, cpu.LARGE_BYTES - 1),
        tile=cpu.TILE_BYTES,
        product_tile=cpu.PRODUCT_TILE_BYTES,
        room=cpu.ROOM_BYTES,
        kept=2**30,
        layer=2**30,
        taller=((256, cpu.ROOM_BYTES // 2),),
        together=2**30,
        lowest=cpu.MIN_BYTES,
        tiles_shrink=False,
    ),
    cpu.MULTIPLY_ADD,
    barrier=unfused,
    has_kernel_library=True,
    sorts_whole_rows=True,
    scatters_in_order=True,
    has_sweeps=True,
    has_cheap_branches=True,
    adds_in_place=False,
    slow_blocks=cpu.UNSHARED,
    charges_for_totals=False,
    needs_layouts=True,
    max_split=cpu.MAX_SPLIT,
    min_run=MIN_RUN,
    reduce_floats=cpu.reduce_floats,
    once_ready=cpu.once_ready,
)
