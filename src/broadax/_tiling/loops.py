"""Carrying out a pass: one loop over tiles.

All tiles have one size. If that does not divide the axis, the first tile overlaps the second, so
nothing is padded. The shared rows are left out of the first tile's totals, and written twice.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from .._arrays.rounding import cast
from .._jaxpr.equations import in_place_of, traced_flat
from .._jaxpr.graph import Value, flood
from . import bits
from .blocks import Block, Style, block_of, plain_reduce
from .operations import Cut, Operation
from .schedule import Job, Pass, Schedule, Slab
from .signatures import combine_of
from .totals import Total

Blocks = dict[Slab, Block]
Nested = Callable[[core.ClosedJaxpr, Sequence[Any]], Sequence[Any]]


def even_rows(length: int, most: int) -> int:
    """A tile's rows: a near divisor of `length` if there is one, and whole vectors if many."""
    unit = 16 if most >= 32 else 1
    counts = range(most // unit * unit, most // 2, -unit)
    return next((rows for rows in counts if length % rows == 0), counts[0])


def _in_order(jobs: Iterable[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: (job.op.number, -1 if job.label is None else job.label))


class Loop:
    """One pass as a `fori_loop`. `read` gives the array of a stored value."""

    def __init__(
        self, step: Pass, schedule: Schedule, style: Style, read: Callable[[Value], Any]
    ) -> None:
        self.step, self.schedule, self.style, self.read = step, schedule, style, read
        self.rows = even_rows(step.length, step.rows)
        self.count = -(-step.length // self.rows)
        self.zero: Any = bits.hidden_zero() if schedule.rounded else None
        self.makers = {slab: job for job in step.jobs for slab in schedule.makes(job)}
        self.too_large = step.row_bytes > step.tile
        """Whether even one row is over the bound, so that a tile is a program to tile again."""

    def run(self, nested: Nested) -> dict[Value, Any]:
        """The sinks' results. `nested` runs a tile that is too large."""
        jobs = _in_order(self.step.jobs)
        read = dict.fromkeys(slab for job in jobs for slab in self.schedule.reads(job))
        whole = (slab for slab in read if slab.axis is None and slab not in self.makers)
        shared = {slab: block_of(self.read(slab.value), self.style) for slab in whole}
        shared = self._computed(
            [job for job in jobs if job.label is None], shared, Cut(), self.style
        )
        slabs = [slab for job in self.step.sinks for slab in self.schedule.makes(job)]
        cut_jobs = [job for job in jobs if job.label is not None]
        # A tile that is tiled again needs ordinary reduces, which the next schedule can recognise.
        style = self.style._replace(reduce=plain_reduce) if self.too_large else self.style

        def tile(number: jax.Array) -> list[Any]:
            cut = self._cut(number)
            blocks = self._computed(cut_jobs, shared, cut, style)
            return [
                blocks[s] if s.axis is None else blocks[s].whole(cut.shape(s.value.shape, s.axis))
                for s in slabs
            ]

        zero = np.zeros((), jax.dtypes.canonicalize_dtype(int))
        closed, structured = traced_flat(tile, zero)

        def advance(number: jax.Array, states: list[Any]) -> list[Any]:
            flat = nested(closed, [number]) if self.too_large else core.jaxpr_as_fun(closed)(number)
            pieces = zip(slabs, states, structured(flat), strict=True)
            return [self._taken_in(*piece, self._cut(number)) for piece in pieces]

        first = list(map(self._empty, slabs, structured(closed.out_avals)))
        # XLA would unroll a loop of one step, and fuse into it what computes its operands.
        count = np.full_like(zero, self.count)
        last = lax.fori_loop(zero, count if count > 1 else bits.hidden(count), advance, first)
        return {slab.value: _result(slab, x) for slab, x in zip(slabs, last, strict=True)}

    def _cut(self, number: jax.Array) -> Cut:
        overlap = self.count * self.rows - self.step.length
        start = jnp.maximum(number * self.rows - overlap, 0)
        fresh = self.rows - overlap * (number == 0).astype(number.dtype) if overlap else None
        return Cut(self.step.length, self.rows, start, fresh)

    def _computed(
        self, jobs: Sequence[Job], given: Blocks, cut: Cut, style: Style, alone: Job | None = None
    ) -> Blocks:
        """`given`, and what `jobs` make of one tile. `alone` is a job that is already isolated."""
        blocks = dict(given)
        for job in jobs:
            reads, made = self.schedule.reads(job), self.schedule.makes(job)
            if job != alone and any(slab.value in self.schedule.isolated for slab in made):
                results = self._isolated(job, blocks, cut)
            else:
                blocks |= {slab: self._sliced(slab, cut) for slab in reads if slab not in blocks}
                operation = Operation(job, self.schedule.signatures[job.op], style, cut)
                with in_place_of(job.op.eqn):
                    results = operation.run([blocks[slab] for slab in reads])
                    if made[0].value in self.schedule.rounded:
                        results = [block.map(self._rounded) for block in results]
            blocks.update(zip(made, results, strict=True))
        return blocks

    def _rounded(self, product: jax.Array) -> jax.Array:
        return product + cast(self.zero, dtype=product.dtype)

    def _sliced(self, slab: Slab, cut: Cut) -> Block:
        x, axis = self.read(slab.value), slab.axis
        assert axis is not None
        start, size = cut.offset(x.shape[axis]), cut.shape(x.shape, axis)[axis]
        x = lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
        return block_of(x, self.style, axis)

    def _isolated(self, job: Job, blocks: Blocks, cut: Cut) -> list[Block]:
        """The results of `job`, with the same bits in each pass.

        For that it keeps the usual style in a tile that is too large.
        """
        isolated = self.schedule.isolated
        given = {s: b for s, b in blocks.items() if s.axis is None or s.value in isolated}

        def before(job: Job) -> Iterable[Job]:
            slabs = self.schedule.reads(job)
            return (self.makers[s] for s in slabs if s in self.makers and s not in given)

        def compute() -> list[Block]:
            blocks = self._computed(_in_order(flood([job], before)), given, cut, self.style, job)
            return [blocks[slab] for slab in self.schedule.makes(job)]

        closed, structured = traced_flat(compute)
        return structured(bits.isolated(closed, cut.start))

    def _total(self, slab: Slab) -> Total:
        return Total(combine_of(self.makers[slab].op), self.count)

    def _empty(self, slab: Slab, piece: Any) -> Any:
        if slab.axis is None:
            return piece.map(self._total(slab).empty)
        return ad.zeros_like_aval(piece.update(shape=slab.value.shape))

    def _taken_in(self, slab: Slab, state: Any, piece: Any, cut: Cut) -> Any:
        """`state` with one tile's `piece`: joined to a running total, or written into its rows."""
        if slab.axis is None:
            join = self._total(slab).joined
            return replace(
                state, parts={at: join(x, piece.parts[at]) for at, x in state.parts.items()}
            )
        start = cut.offset(state.shape[slab.axis])
        return lax.dynamic_update_slice_in_dim(
            state, piece, start, slab.axis, allow_negative_indices=False
        )


def _result(slab: Slab, state: Any) -> jax.Array:
    if slab.axis is not None:
        return state
    return cast(state.map(lambda pair: pair[-1]).whole(slab.value.shape), dtype=slab.value.dtype)
