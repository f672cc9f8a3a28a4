"""XLA:CPU. `_cpu/tiles.py` has the reasons for its sizes, and the code that reduces its tiles."""

from statistics import geometric_mean

from ..._compat import LIBRARY_FUSES_WRONGLY, unfused
from ..._cpu import tiles as cpu
from ..._cpu.sum_plan import MIN_RUN
from .target import Bounds, Prices, Target

_XEON = {
    "fresh memory": 0.45, "fused arithmetic": 0.15, "fused matmul": 0.34,
    "library multiply-add": 0.015, "ranking": 5.2, "stock argmin": 3, "stock arithmetic": 0.11,
    "stock broadcast": 0.28, "stock copy": 1.1, "stock exp": 0.19, "stock function": 0.48,
    "stock matmul": 0.37, "stock reduction across rows": 0.13, "stock reduction along rows": 0.21,
    "stock row of a reduction across rows": 2.7, "stock row of a reduction along rows": 3.5,
    "stock row of arithmetic": 0.11, "sweep argmin": 0.2, "sweep arithmetic": 0.016,
    "sweep copy": 15, "sweep division": 0.064, "sweep exp": 0.54, "sweep function": 0.93,
    "sweep lane": 0.44, "sweep nest": 99000, "sweep operand": 1.4, "sweep reduction": 0.044,
    "sweep result": 0.63, "sweep shared": 0.5, "sweep transpose": 0.56, "tile argmin": 0.84,
    "tile arithmetic": 0.013, "tile arithmetic in long rows": 0.062, "tile copy": 1,
    "tile division": 0.1, "tile division in long rows": 0.12, "tile exp": 0.75,
    "tile exp in long rows": 0.37, "tile function": 1.2, "tile isolated": 0.29,
    "tile isolated in long rows": 0.13, "tile matmul": 0.42, "tile memory": 0.089,
    "tile nest": 110000, "tile operand": 1.5, "tile operand in long rows": 0.75,
    "tile reduction": 0.15, "tile reduction in long rows": 0.089, "tile result": 0.85,
    "tile row": 3.8,
}  # fmt: skip
_EPYC = {
    "fresh memory": 0.49, "fused arithmetic": 0.085, "fused matmul": 0.3,
    "library multiply-add": 0.016, "ranking": 2.6, "stock argmin": 0.49, "stock arithmetic": 0.074,
    "stock broadcast": 0.29, "stock copy": 1.1, "stock exp": 0.3, "stock function": 0.64,
    "stock matmul": 0.19, "stock reduction across rows": 0.1, "stock reduction along rows": 0.054,
    "stock row of a reduction across rows": 1.8, "stock row of a reduction along rows": 3.7,
    "stock row of arithmetic": 0.074, "sweep argmin": 0.089, "sweep arithmetic": 0.0058,
    "sweep copy": 4.3, "sweep division": 0.048, "sweep exp": 0.37, "sweep function": 0.98,
    "sweep lane": 0.7, "sweep nest": 120000, "sweep operand": 1.1, "sweep reduction": 0.031,
    "sweep result": 0.3, "sweep shared": 0.44, "sweep transpose": 0.29, "tile argmin": 0.56,
    "tile arithmetic": 0.01, "tile arithmetic in long rows": 0.033, "tile copy": 0.38,
    "tile division": 0.076, "tile division in long rows": 0.11, "tile exp": 0.46,
    "tile exp in long rows": 0.25, "tile function": 1.1, "tile isolated": 0.12,
    "tile isolated in long rows": 0.066, "tile matmul": 0.26, "tile memory": 0.079,
    "tile nest": 150000, "tile operand": 1.3, "tile operand in long rows": 0.29,
    "tile reduction": 0.11, "tile reduction in long rows": 0.061, "tile result": 0.4, "tile row": 2,
}  # fmt: skip
_MACHINES = _XEON, _EPYC
"""From `python -m benchmarks.prices --fit` with jax 0.12.2, on two cores of an Intel Xeon with
AVX-512, and of an AMD EPYC without.

Only the ratios matter. Kinds that go together, such as a reduction and the arithmetic before it,
may have traded some of their price."""

_PRICES = Prices(
    {kind: geometric_mean(each[kind] for each in _MACHINES) for kind in _XEON},
    # Estimates, in bytes. A row that is cut short costs two cache lines.
    tie_break={"byte": 1, "row": 128, "step": 2**16, "multiply-add": 1 / 8},
    # Between close tiles the fit is no guide: its choices take 0.55 to 1.19 of the others' time.
    resolution=1.5,
    # Estimates, which need only tell one second from two.
    compiling={"sweep nest": 1e8, "operation": 4e5, "total": 2.5e7, "operand part": 1e7},
    # Chosen with the fit. The more memory stock JAX takes, the more it is worth to save that.
    # With an old library, to be left alone is no safe choice either, since its sums are guarded.
    margins=(1.15, 1, 0.85) if LIBRARY_FUSES_WRONGLY else (1.75, 1.15, 0.85),
    machines=_MACHINES,
)

CPU = Target(
    Bounds(
        least=cpu.MIN_BYTES,
        least_product=cpu.MIN_PRODUCT_BYTES,
        repeated=(cpu.FRESH_BYTES, cpu.LARGE_BYTES - 1),
        tile=cpu.TILE_BYTES,
        product_tile=cpu.PRODUCT_TILE_BYTES,
        room=cpu.ROOM_BYTES,
        kept=2**30,
        layer=cpu.LARGE_BYTES,
        bulk=2**30,
        taller=((256, cpu.ROOM_BYTES // 2),),
        together=2**30,
        lowest=cpu.MIN_BYTES,
        tiles_shrink=False,
    ),
    _PRICES,
    barrier=unfused,
    has_kernel_library=True,
    sorts_whole_rows=True,
    scatters_in_order=True,
    least_one_hot=128,
    has_sweeps=True,
    has_lanes=True,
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
