"""GPUs and TPUs. Their compilers choose layouts and fusions, so a tile is plain `lax` code."""

from jax import lax

from .target import Prices, Target, bounds_at

_BYTE = 1 / 3350
"""An H100's data sheet gives 3.35 TB/s, and over 100 multiply-adds in bfloat16 for each byte."""
_ESTIMATES = {"byte": _BYTE, "multiply-add": _BYTE / 100, "row": 128 * _BYTE, "step": 2**16 * _BYTE}
"""A row and a step cost as many bytes as on the CPU. None of this has been measured on a card."""

ACCELERATOR = Target(
    # Only with many rows does updating a weight's gradient cost little beside computing it.
    bounds_at(2**30)._replace(taller=((2048, 2**32), (512, 2**32)), together=2**32, lowest=2**24),
    Prices(_ESTIMATES, traffic=_ESTIMATES),
    barrier=lax.optimization_barrier,
)
