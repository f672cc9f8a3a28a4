"""GPUs and TPUs. Their compilers choose layouts and fusions, so a tile is plain `lax` code."""

from jax import lax

from .target import Target, bounds_at

ACCELERATOR = Target(
    # Only with many rows does updating a weight's gradient cost little beside computing it.
    bounds_at(2**30)._replace(taller=((2048, 2**32), (512, 2**32)), together=2**32, lowest=2**24),
    1 / 100,
    barrier=lax.optimization_barrier,
)
