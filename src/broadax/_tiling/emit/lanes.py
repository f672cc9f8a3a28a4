"""The running totals of a sweep: one for each lane, and each position along the unrolled dims."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax

from ..dims import Dim
from ..jobs import Job
from ..signatures import reducer_name
from .blocks import JOINS, Block, Extents, Style, positions, reduced
from .reducers import Arrays, Reducer, reducer_for

State: TypeAlias = list[Arrays]


class Lanes:
    """Those of the sink `job`, over so many `steps`. `extents` has the dims of one fold."""

    def __init__(self, job: Job, steps: int, extents: Extents, style: Style) -> None:
        assert style.sweep
        self._job, self._extents, self._style = job, extents, style
        self._name = reducer_name(job.op)
        self.reducer: Reducer = reducer_for(job, steps)
        self.dims = tuple(dim for dim in style.sweep.lanes if extents.get(dim, 1) != 1)
        self.shape = tuple(extents[dim] for dim in self.dims)
        self._split = tuple(dim for dim in job.results[0].dims if dim in style.sweep.unrolled)
        self._short = [dim for dim in job.reduced if dim in style.sweep.unrolled]
        self.positions = list(positions(self._split, extents))

    def added(self, state: State, folds: Sequence[Block]) -> State:
        """`state`, with the terms of each fold."""

        def share(at: dict[Dim, int]) -> jax.Array:
            each = [at | more for more in positions(self._short, self._extents)]
            terms = (block.part(x, self.dims, self._extents) for block in folds for x in each)
            return functools.reduce(JOINS[self._name], terms)

        pairs = zip(state, self.positions, strict=True)
        return [list(self.reducer.merge(old, [share(at)], {})) for old, at in pairs]

    def total(self, state: State) -> Block:
        parts = {tuple(at.values()): x[-1] for at, x in zip(self.positions, state, strict=True)}
        over = [dim for dim in self._job.reduced if dim in self.dims]
        return reduced(
            self._name, Block(self._split, self.dims, parts), over, self._extents, self._style
        )
