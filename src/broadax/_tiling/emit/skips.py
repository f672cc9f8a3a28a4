"""Running a loop whose tiles take only their live columns. See NOTE [Dead blocks]."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.sharding import vary_like
from ..._hlo import STEPS
from ..ir.jobs import Dim, Tensor
from ..ir.loops import Loop, Skips
from ..ir.shards import Substitution
from ..masks.gates import Grid, hull
from ..masks.intervals import Interval, exactly, module_for
from ..reducers.reducer import Arrays
from ..schedule.skips import with_columns
from ..tiles.blocks import Block
from ..tiles.spans import index_type, span_at
from ..tiles.tile import Tile

Carry: TypeAlias = tuple[list[Arrays], Arrays]
"""The states of a loop's totals, and the results that it writes tile by tile."""
Advance: TypeAlias = Callable[[Any, Carry, Substitution], Carry]
"""Runs the loop's body on a tile, with other dims."""


class Columns(NamedTuple):
    """Those of one tile: a `block` from each of `starts`, and then the last so many as `rest`."""

    starts: jax.Array
    block: int
    rest: int

    def taken(self, x: jax.Array, axis: int) -> jax.Array:
        stretch = partial(lax.dynamic_slice_in_dim, x, slice_size=self.block, axis=axis)
        if not self.starts.ndim:
            return stretch(self.starts)
        blocks = lax.collapse(jax.vmap(stretch, out_axes=axis)(self.starts), axis, axis + 2)
        rest = lax.slice_in_dim(x, x.shape[axis] - self.rest, None, axis=axis)
        return lax.concatenate([blocks, rest], axis) if self.rest else blocks

    def put(self, x: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        if not self.starts.ndim:
            return lax.dynamic_update_slice_in_dim(x, part, self.starts, axis)
        blocks, rest = jnp.split(part, [len(self.starts) * self.block], axis)
        blocks = blocks.reshape(*x.shape[:axis], -1, self.block, *x.shape[axis + 1 :])
        windows = tuple(i for i in range(blocks.ndim) if i != axis)
        numbers = lax.ScatterDimensionNumbers(windows, (), (axis,))
        x = lax.scatter(x, self.starts[:, None], blocks, numbers, mode="promise_in_bounds")
        return lax.dynamic_update_slice_in_dim(x, rest, x.shape[axis] - self.rest, axis)


class Skipping:
    """Runs `loop` inside `tile`. Its states are those of these `totals`."""

    def __init__(self, tile: Tile, loop: Loop, totals: Sequence[Tensor], advance: Advance) -> None:
        assert loop.skips
        self._tile, self._loop, self._totals, self._advance = tile, loop, totals, advance
        self._skips: Skips = loop.skips
        self._grid = Grid(self._skips.jobs, loop.sinks, loop.dim, self._skips.columns)
        self._index = index_type(max(loop.dim.size, self._skips.columns.size))

    @jax.numpy_dtype_promotion("standard")
    def run(self, first: Carry) -> Carry:
        skips, live = self._skips, self._live()
        self._varying = [x for x in map(jax.typeof, jax.tree.leaves(first)) if x.mat.varying]
        xp = module_for(live)
        needs = skips.needs(live)
        if not skips.widths:
            order = xp.argsort(~live, axis=1, stable=True)
            return self._repeated(
                np.ones(len(live), bool), 0, partial(self._listed, order, needs), first
            )
        self._hulls = {
            x: hull(self._array(self._tile, x))
            for job in (skips.jobs if skips.is_guarded else ())
            for x in job.operands
            if x not in self._grid.makers
            and skips.columns in x.dims
            and self._loop.dim not in x.dims
        }
        failed = vary_like(jnp.zeros(len(live), bool), *self._varying)
        kinds, planned = (
            sum(x > width for width in skips.widths) for x in (needs, skips.needs(skips.live))
        )
        state = first, failed
        step: Callable[..., Any]
        for kind, width in enumerate(skips.widths):
            step, own = self._whole, kinds == kind
            if skips.size_of(width) < skips.columns.size:
                step = partial(self._narrow, self._starts(live, width), width)
            elif skips.is_guarded:
                own = state[1] | own
            state = self._repeated(own, int(np.sum(planned == kind)), step, state)
        return state[0]

    def _array(self, tile: Tile, x: Tensor) -> jax.Array:
        return self._grid.aligned(tile.array(x), x.dims)  # type: ignore[no-any-return]

    def _live(self) -> Any:
        skips, grid, whole = self._skips, self._grid, self._tile.child()
        if not skips.reads_data:
            return skips.live
        for job in (job for job in grid.cone(skips.gates) if grid.is_leaf(job.results[0])):
            whole.keep(job.results, whole.made(job))

        def leaf(x: Tensor) -> Any:
            """XLA would take many seconds to fold the bounds of a large constant."""
            return lax.optimization_barrier(self._array(whole, x))

        return grid.live(skips.gates, (self._loop.block, skips.block), leaf) & skips.live

    def _starts(self, live: Any, width: int) -> Any:
        """For each tile, those of its `Columns`."""
        skips, xp = self._skips, module_for(live)
        if skips.is_one_stretch:
            return xp.minimum(
                live.argmax(1) * skips.block, skips.columns.size - skips.size_of(width)
            )
        whole = live[:, : skips.columns.size // skips.block]
        return xp.sort(xp.argsort(~whole, axis=1, stable=True)[:, :width], axis=1) * skips.block

    def _repeated(self, own: Any, planned: int, step: Callable[..., Any], first: Any) -> Any:
        """A `step` for each tile that is its `own`. Unless data rules some out, so many are."""
        xp = module_for(own)
        numbers = jnp.asarray(xp.argsort(~own, stable=True), self._index)

        def body(turn: jax.Array, state: Any) -> Any:
            span = span_at(numbers[turn], self._loop.dim, self._loop.block)
            tile = replace(self._tile.child({self._loop.dim: span}), varying=self._varying)
            return step(numbers[turn], tile, state)

        with nullcontext() if xp is np else jax.named_scope(STEPS.format(planned)):
            return lax.fori_loop(self._index.type(0), own.sum(dtype=self._index), body, first)

    def _listed(
        self, order: Any, counts: Any, number: jax.Array, tile: Tile, carry: Carry
    ) -> Carry:
        own = (jnp.asarray(x, self._index)[number] for x in (order, counts))
        tile.live = {self._skips.columns: (*own, self._skips.live.sum(1).mean())}
        return self._advance(tile, carry, Substitution({}))

    def _whole(self, _: jax.Array, tile: Tile, state: tuple[Carry, jax.Array]) -> Any:
        return self._advance(tile, state[0], Substitution({})), state[1]

    def _narrow(
        self, starts: Any, width: int, number: jax.Array, tile: Tile, state: tuple[Carry, jax.Array]
    ) -> tuple[Carry, jax.Array]:
        skips, ((states, written), failed) = self._skips, state
        dim, size = skips.columns, skips.size_of(width)
        block = size if skips.is_one_stretch else skips.block
        columns = Columns(jnp.asarray(starts, self._index)[number], block, size % block)
        narrow = Substitution({dim: Dim(size)})

        def gathered(whole: Block) -> Block:
            if dim not in whole.dims:
                return whole
            taken = whole.map(partial(columns.taken, axis=whole.dims.index(dim)))
            return replace(taken, dims=narrow(whole.dims))

        for x in with_columns(self._loop):
            for is_styled in (False, True)[: 1 + ((x, True) in self._tile.blocks)]:
                tile.blocks[narrow(x), is_styled] = gathered(tile.block(x, is_styled))

        def each(fn: Callable[..., jax.Array], *sides: list[Arrays]) -> list[Arrays]:
            """`fn` on the arrays of the totals that have the columns. The others are the last's."""
            return [
                [
                    fn(*ys, x.dims.index(dim)) if dim in x.dims else ys[-1]
                    for ys in zip(*own, strict=True)
                ]
                for x, *own in zip(self._totals, *sides, strict=True)
            ]

        old = each(columns.taken, states)
        new, written = self._advance(tile, (old, written), narrow)
        if skips.is_guarded:
            holds = self._holds(tile, narrow)
            new = jax.tree.map(partial(jnp.where, holds), new, old)
            failed = failed.at[number].set(~holds)
        return (each(columns.put, states, new), written), failed

    def _holds(self, tile: Tile, narrow: Substitution) -> Any:
        """Whether the columns that this tile has left out would have added nothing."""

        def given(x: Tensor) -> Interval:
            if not x.dims and (known := self._grid.constant(x)) is not None:
                return exactly(known.reshape(()))
            if self._skips.columns not in x.dims:
                return exactly(self._array(tile, narrow(x)))
            return self._hulls.get(x) or hull(self._array(tile, x))

        return reduce(jnp.logical_and, (self._grid.guard(x, given) for x in self._skips.gates))
