"""One step of a sweep on a GPU: all its sinks as one reduction, which writes no tile out.

XLA fuses a costly chain into a reduction only if that has one operand. With several it stores what
they share. So up to four totals travel as one *pack*, and are taken apart only to be joined.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays.rounding import cast
from ..._cpu.packs import PACK_BYTES, Packing
from ..ir.jobs import Dim, Job
from ..reducers.reducer import Arrays
from ..tiles.tile import Tile, on_the_line_of
from .lanes import Lanes, State


def reduced_together(tile: Tile, sinks: Sequence[Job], dim: Dim) -> dict[Job, Arrays]:
    """This tile's share of each of `sinks`, all of which reduce `dim`."""
    groups, shares = defaultdict(list), dict[Job, Arrays]()
    for job in sinks:
        lanes = Lanes(job, 1, tile.extents(job.dims), tile.style)
        with on_the_line_of(job):
            groups[lanes.dims].append((lanes, lanes.terms([tile.operation(job)])))
    for dims, group in groups.items():
        all_lanes, terms = zip(*group, strict=True)
        with on_the_line_of(all_lanes[0].job):
            states = _reduced(all_lanes, terms, dims.index(dim)) if dim in dims else terms
        for job, state in zip((x.job for x in all_lanes), states, strict=True):
            ends = Lanes(job, 1, {**tile.extents(job.dims), dim: 1}, tile.style)
            with on_the_line_of(job):
                extents = tile.extents(job.results[0].dims)
                shares[job] = [block.array(extents) for block in ends.total(state, None)]
    return shares


def _reduced(sinks: Sequence[Lanes], terms: Sequence[State], axis: int) -> Sequence[State]:
    starts = [[list(x.reducer.start())] * len(own) for x, own in zip(sinks, terms, strict=True)]
    first, nesting = jax.tree.flatten(starts)
    pairs = zip(jax.tree.leaves(terms), first, strict=True)
    arrays = [cast(x, dtype=number.dtype) for x, number in pairs]
    is_packed = sum(map(len, terms)) > 1 and sum(x.itemsize for x in first) <= PACK_BYTES
    packing = Packing(arrays, fills_vectors=True)
    pack, unpack = (packing.packed, packing.unpacked) if is_packed else (list, list)

    def joined(*sides: Arrays) -> Arrays:
        left, right = (jax.tree.unflatten(nesting, unpack(side)) for side in sides)
        new = [
            [x.reducer.update(a, b, {}) for a, b in zip(*states, strict=True)]
            for x, *states in zip(sinks, left, right, strict=True)
        ]
        return pack(jax.tree.leaves(new))

    with jax.enable_x64() if is_packed else nullcontext():
        totals = lax.reduce(pack(arrays), pack(list(map(jnp.asarray, first))), joined, [axis])
    return jax.tree.unflatten(nesting, unpack(totals))
