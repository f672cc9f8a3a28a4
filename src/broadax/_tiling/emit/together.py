"""One step of a sweep on a GPU: its sinks as one reduction, which writes no tile out.

XLA fuses a costly chain into a reduction only if that has one operand. With several it stores what
they share. So up to four totals travel as one *pack*, and are taken apart only to be joined. No
reduction gets more: across rows, a wider one needs more shared memory than a GPU has.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays.rounding import cast
from ..._cpu.packs import PACK_BYTES, Packing
from ..ir.jobs import Job
from ..reducers.reducer import Arrays
from ..tiles.tile import Tile, on_the_line_of
from .lanes import Lanes, State


class _Terms(NamedTuple):
    """What a tile adds to one total of a sink."""

    lanes: Lanes
    arrays: Arrays


def reduced_together(tile: Tile, sinks: Sequence[Job]) -> dict[Job, Arrays]:
    """This tile's share of each of `sinks`."""
    packs = defaultdict[Any, list[list[_Terms]]](lambda: [[]])
    states, ends = defaultdict[Job, State](list), dict[Job, Lanes]()
    for job in sinks:
        lanes = Lanes(job, 1, extents := tile.extents(job.dims), tile.style)
        along = tuple(i for i, dim in enumerate(lanes.dims) if dim in job.reduced)[-1:]
        ends[job] = Lanes(job, 1, {**extents, **{lanes.dims[i]: 1 for i in along}}, tile.style)
        with on_the_line_of(job):
            terms = [_Terms(lanes, arrays) for arrays in lanes.terms([tile.operation(job)])]
        for each in terms:
            own = packs[lanes.dims, along]
            if own[-1] and _nbytes([*own[-1], each]) > PACK_BYTES:
                own.append([])
            own[-1].append(each)
    for (_, along), pack in ((key, pack) for key, own in packs.items() for pack in own):
        with on_the_line_of(pack[0].lanes.job):
            for each, state in zip(pack, _reduced(pack, along), strict=True):
                states[each.lanes.job].append(state)
    shares = dict[Job, Arrays]()
    for job, lanes in ends.items():
        with on_the_line_of(job):
            extents = tile.extents(job.results[0].dims)
            shares[job] = [block.array(extents) for block in lanes.total(states[job], None)]
    return shares


def _nbytes(pack: Sequence[_Terms]) -> int:
    return sum(max(x.itemsize, 4) for each in pack for x in each.lanes.reducer.start())


def _reduced(pack: Sequence[_Terms], axes: Sequence[int]) -> Sequence[Arrays]:
    reducers = [each.lanes.reducer for each in pack]
    first, nesting = jax.tree.flatten([list(reducer.start()) for reducer in reducers])
    pairs = zip((x for each in pack for x in each.arrays), first, strict=True)
    arrays = [cast(x, dtype=number.dtype) for x, number in pairs]
    packing, is_packed = Packing(arrays, fills_vectors=True), len(pack) > 1
    packed, unpacked = (packing.packed, packing.unpacked) if is_packed else (list, list)

    def joined(*sides: Arrays) -> Arrays:
        states = (jax.tree.unflatten(nesting, unpacked(side)) for side in sides)
        new = [reducer.update(a, b, {}) for reducer, a, b in zip(reducers, *states, strict=True)]
        return packed(jax.tree.leaves(new))

    with jax.enable_x64() if is_packed else nullcontext():
        totals = lax.reduce(packed(arrays), packed(list(map(jnp.asarray, first))), joined, axes)
    return jax.tree.unflatten(nesting, unpacked(totals))
