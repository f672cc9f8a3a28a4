"""Asking the compiler how much scratch a program needs."""

from typing import Any, NamedTuple

import jax

from ..._cpu.library import largest_hidden
from ..._cpu.tiles import TILE_BYTES
from ..targets import target_for
from ..targets.target import MINOR


class Scratch(NamedTuple):
    nbytes: int | None
    why: str = ""
    """Why there is no figure, or why it is only an estimate."""
    device: Any = None
    """One of those that the program was compiled for."""


def scratch_of(lowered: jax.stages.Lowered) -> Scratch:
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:  # as for a TPU that the program does not fit
        return Scratch(None, f"does not compile ({str(error).strip().splitlines()[0].rstrip('.')})")
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    device = next((device for sharding in shardings for device in sharding.device_set), None)
    if (analysis := compiled.memory_analysis()) is None:
        return Scratch(None, "has no memory analysis from this compiler", device)
    nbytes = analysis.temp_size_in_bytes
    has_library = target_for((device or jax.devices()[0]).platform).has_kernel_library
    hidden = largest_hidden(compiled.as_text() or "") if has_library else 0
    if hidden > max(TILE_BYTES, MINOR * nbytes):  # it may hold that, and what that is made from
        why = "runs in a kernel library whose buffers XLA does not count, so they are estimated"
        return Scratch(nbytes + 2 * hidden, why, device)
    return Scratch(nbytes, "", device)
