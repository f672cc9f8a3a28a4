"""Carrying out a pass: one loop over tiles.

All tiles have one size. If that does not divide the axis, the first tile overlaps the second, so
nothing is padded. The shared rows are left out of the first tile's totals, and written twice.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from .._arrays.rounding import cast
from .._jaxpr.graph import Value, flood
from .blocks import JOINS, Block, Style, block_of
from .operations import Operation, neutral
from .schedule import Job, Pass, Schedule, Slab
from .signatures import COMBINES

MAX_PLAIN_STEPS = 256
"""With more tiles than this, a running sum also keeps what its roundings have lost."""


def even_rows(length: int, most: int) -> int:
    """A tile's rows: a near divisor of `length` if there is one, and whole vectors if many."""
    unit = 16 if most >= 32 else 1
    counts = range(most // unit * unit, most // 2, -unit)
    return next((rows for rows in counts if length % rows == 0), counts[0])


def _in_order(jobs: Iterable[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: (job.op.number, -1 if job.label is None else job.label))


class Loop:
    def __init__(
        self, step: Pass, schedule: Schedule, style: Style, read: Callable[[Value], Any]
    ) -> None:
        self.step, self.schedule, self.style, self.read = step, schedule, style, read
        self.rows = even_rows(step.length, step.rows)
        self.count = -(-step.length // self.rows)
        self.overlap = self.count * self.rows - step.length
        self.makers = {
            slab: job for job in step.jobs - set(self._totals()) for slab in schedule.makes(job)
        }

    def _totals(self) -> list[Job]:
        return [job for job in self.step.sinks if self.schedule.makes(job)[0].axis is None]

    def run(
        self, nested: Callable[[core.ClosedJaxpr, Sequence[Any]], Sequence[Any]]
    ) -> dict[Value, Any]:
        """The sinks' results. `nested` runs a tile that is still over the bound."""
        jobs = _in_order(self.step.jobs)
        uncut = {slab for job in jobs for slab in self.schedule.reads(job) if slab.axis is None}
        shared = {
            s: block_of(self.read(s.value), self.style)
            for job in jobs
            for s in self.schedule.reads(job)
            if s in uncut and s not in self.makers
        }
        self._compute([job for job in jobs if job.label is None], shared, None)
        slabs = [slab for job in self.step.sinks for slab in self.schedule.makes(job)]
        blocks: dict[Slab, Block] = {}

        def tile(number: jax.Array) -> list[Any]:
            blocks.update(shared)
            self._compute([job for job in jobs if job.label is not None], blocks, number)
            return [
                list(blocks[slab].parts.values())
                if slab.axis is None
                else blocks[slab].whole(self._shape(slab))
                for slab in slabs
            ]

        index = jax.dtypes.canonicalize_dtype(int)
        closed, types = jax.make_jaxpr(tile, return_shape=True)(np.zeros((), index))
        tree: Any = jax.tree.structure(types)
        too_large = self.step.row_bytes > self.schedule.bounds.tile

        def advance(number: jax.Array, states: list[Any]) -> list[Any]:
            flat = nested(closed, [number]) if too_large else core.jaxpr_as_fun(closed)(number)
            pieces = zip(slabs, states, tree.unflatten(flat), strict=True)
            return [self._taken_in(*piece, number) for piece in pieces]

        first = list(map(self._empty, slabs, tree.unflatten(closed.out_avals)))
        last = lax.fori_loop(index.type(0), index.type(self.count), advance, first)
        return {
            slab.value: self._result(slab, blocks[slab], x)
            for slab, x in zip(slabs, last, strict=True)
        }

    def _shape(self, slab: Slab) -> tuple[int, ...]:
        return tuple(self.rows if i == slab.axis else n for i, n in enumerate(slab.value.shape))

    def _start(self, number: jax.Array) -> jax.Array:
        return jnp.maximum(number * self.rows - self.overlap, 0)

    def _compute(
        self, jobs: Sequence[Job], blocks: dict[Slab, Block], number: Any, alone: Job | None = None
    ) -> None:
        start: Any = None
        fresh = None
        if number is not None:
            start = self._start(number)
            if self.overlap:
                fresh = (number > 0) | (lax.iota(np.int32, self.rows) < self.rows - self.overlap)
        for job in jobs:
            made = self.schedule.makes(job)
            if job != alone and any(slab.value in self.schedule.tied for slab in made):
                blocks.update(self._isolated(job, blocks, number))
                continue
            for slab in self.schedule.reads(job):
                if slab not in blocks and slab.axis is not None:
                    x = lax.dynamic_slice_in_dim(
                        self.read(slab.value),
                        start,
                        self.rows,
                        slab.axis,
                        allow_negative_indices=False,
                    )
                    blocks[slab] = block_of(x, self.style, slab.axis)
            operation = Operation(
                job, self.schedule.signatures[job.op], self.style, start, self.rows, fresh
            )
            results = operation.run([blocks[slab] for slab in self.schedule.reads(job)])
            blocks.update(zip(made, results, strict=True))

    def _isolated(self, job: Job, blocks: Mapping[Slab, Block], number: Any) -> dict[Slab, Block]:
        """A tied value, with the same bits in each pass.

        How XLA rounds depends on what it fuses, and so on who reads each step. A branch that is
        always taken is compiled by itself, and so alike wherever it stands.
        """

        def before(job: Job) -> Iterable[Job]:
            slabs = (s for s in self.schedule.reads(job) if s.value not in self.schedule.tied)
            return (self.makers[s] for s in slabs if s in self.makers and s.axis is not None)

        made = self.schedule.makes(job)
        own = {s: b for s, b in blocks.items() if s.axis is None or s.value in self.schedule.tied}

        def compute() -> list[Any]:
            self._compute(_in_order(flood([job], before)), own, number, alone=job)
            return [own[slab].parts for slab in made]

        closed, types = jax.make_jaxpr(compute, return_shape=True)()
        flat = lax.cond(
            lax.optimization_barrier(number) >= 0,
            core.jaxpr_as_fun(closed),
            lambda: list(map(ad.zeros_like_aval, closed.out_avals)),
        )
        parts = jax.tree.unflatten(jax.tree.structure(types), flat)
        return {slab: own[slab]._replace(parts=x) for slab, x in zip(made, parts, strict=True)}

    def _empty(self, slab: Slab, piece: Any) -> Any:
        if slab.axis is not None:
            return ad.zeros_like_aval(piece.update(shape=slab.value.shape))
        name = _combine(slab)
        totals = [jnp.full_like(ad.zeros_like_aval(x), neutral(name, x.dtype)) for x in piece]
        return [(x, x if self._compensates(name, x) else None) for x in totals]

    def _compensates(self, name: str, x: jax.Array) -> bool:
        return (
            name == "sum" and self.count > MAX_PLAIN_STEPS and jnp.issubdtype(x.dtype, jnp.inexact)
        )

    def _taken_in(self, slab: Slab, state: Any, piece: Any, number: jax.Array) -> Any:
        if slab.axis is not None:
            return lax.dynamic_update_slice_in_dim(
                state, piece, self._start(number), slab.axis, allow_negative_indices=False
            )
        return [
            (JOINS[_combine(slab)](total, x), None) if lost is None else _kahan(total, lost, x)
            for (total, lost), x in zip(state, piece, strict=True)
        ]

    def _result(self, slab: Slab, block: Block, state: Any) -> jax.Array:
        if slab.axis is not None:
            return state
        totals = dict(zip(block.parts, (total for total, _ in state), strict=True))
        return cast(block._replace(parts=totals).whole(slab.value.shape), dtype=slab.value.dtype)


def _combine(total: Slab) -> str:
    assert total.value.maker is not None
    return COMBINES[total.value.maker.name]


def _kahan(total: jax.Array, lost: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x + lost
    new = total + x
    return new, jnp.where(jnp.isfinite(new), x - (new - total), jnp.zeros_like(x))
