"""How each platform wants its tiles."""

import jax
import jax.numpy as jnp

from ..._cpu import tiles as cpu
from ..._cpu.sum_plan import MIN_RUN
from ..analysis.regions import Region
from .blocks import Reduce, Style, plain_reduce


def _for_floats(tuned: Reduce) -> Reduce:
    def reduce(name: str, x: jax.Array, axes: tuple[int, ...], steps: int) -> jax.Array:
        suits = jnp.issubdtype(x.dtype, jnp.floating) and name != "prod"
        return (tuned if suits else plain_reduce)(name, x, axes, steps)

    return reduce


_CPU = Style(cpu.MAX_SPLIT, MIN_RUN, _for_floats(cpu.reduce_floats), True)
_CPU_LONG_ROWS = Style(1, MIN_RUN, _for_floats(cpu.reduce_long_rows), True)
_ACCELERATOR = Style(1, 1, plain_reduce, False)
"""GPU and TPU compilers choose layouts themselves, so their tiles keep the program's axis order."""


def style_for(region: Region, on_cpu: bool) -> Style:
    return (_CPU_LONG_ROWS if region.has_long_rows else _CPU) if on_cpu else _ACCELERATOR
