"""GPUs and TPUs. Their compilers choose layouts and fusions, so a tile is plain `lax` code."""

from functools import partial

import jax
from jax import lax

from .target import Prices, Target, bounds_at

_GIB = 2**30

_OPERATION = 1 / 30_000
_ESTIMATES = {
    # An H100's data sheet gives 3.35 TB/s, and 495,000 multiply-adds a nanosecond in bfloat16.
    "byte": 1 / 3000,
    "narrow multiply-add": 1 / 400_000,
    "multiply-add": 1 / 200_000,
    # 132 cores, each with 128 units for arithmetic and 16 for functions, at about 1.75 GHz.
    **dict.fromkeys(("arithmetic", "reduction", "copy"), _OPERATION),
    **dict.fromkeys(("division", "exp", "argmin"), 8 * _OPERATION),
    # Guesses.
    "function": 24 * _OPERATION,
    "ranking": 60 * _OPERATION,
    "launch": 2000,
}
"""For the kinds of work in `schedule/kernels.py`. None of this has been measured on a card."""

_BOUNDS = bounds_at(_GIB)._replace(
    kept=4 * _GIB,
    together=4 * _GIB,
    lowest=2**24,
    # From about 1,100 rows on, adding to a weight's gradient takes less time than computing it.
    taller=((512, 4 * _GIB), (1024, 9 * _GIB // 4), (2048, 9 * _GIB // 4), (4096, 5 * _GIB // 4)),
)

TPU = Target(
    _BOUNDS,
    # Of the tiles that are within 1% of the fastest, the smallest are taken.
    Prices(_ESTIMATES, tie_break={"held byte": 1}, resolution=1.01, margins=(1.03,) * 3),
    # One for each array: on a mesh, jaxlib 0.10 aborts at one that takes both results of a `top_k`.
    barrier=partial(jax.tree.map, lax.optimization_barrier),
)
"""It has a GPU's prices for want of its own, but nothing that is tuned for a GPU's compiler."""

GPU = TPU._replace(
    sorts_whole_rows=True,
    least_one_hot=1024,
    has_sweeps=True,
    spares_traffic=True,
    most_unrolled=32,
)
