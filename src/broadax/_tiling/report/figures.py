"""Asking the compiler what a program takes: its memory, and the work of its matmuls."""

from typing import Any, NamedTuple

import jax

from ..._cpu.library import largest_hidden
from ..._cpu.tiles import TILE_BYTES
from ..._hlo import flops_in, parsed
from ..targets import target_for
from ..targets.target import MINOR

_ESTIMATED = "runs in a kernel library whose buffers XLA does not count, so they are estimated"


class Figures(NamedTuple):
    """For each device. They are as in `Plan`."""

    scratch: int | None = None
    peak: int | None = None
    flops: int | None = None
    why: str = ""
    """Why there are no figures for the memory, or why they are only estimates."""
    device: Any = None
    """One of those that the program was compiled for."""


def figures_of(lowered: jax.stages.Lowered) -> Figures:
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:  # as for a TPU that the program does not fit
        return Figures(why=f"does not compile ({str(error).strip().splitlines()[0].rstrip('.')})")
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    device = next((device for sharding in shardings for device in sharding.device_set), None)
    text, memory = compiled.as_text() or "", compiled.memory_analysis()
    flops = flops_in(parsed(text)) if text else None
    if memory is None:
        return Figures(None, None, flops, "has no memory analysis from this compiler", device)
    scratch, why = memory.temp_size_in_bytes, ""
    has_library = target_for((device or jax.devices()[0]).platform).has_kernel_library
    hidden = largest_hidden(text) if has_library else 0
    if hidden > max(TILE_BYTES, MINOR * scratch):  # it may hold that, and what that is made from
        scratch, why = scratch + 2 * hidden, _ESTIMATED
    ends = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Figures(scratch, scratch + ends, flops, why, device)
