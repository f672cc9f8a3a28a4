"""Running the steps of a nest: each loop as a `fori_loop`, each job on the tile that it is in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from ..._arrays.operands import accumulator
from ..._arrays.rounding import cast, hidden_zero, rounded_as_stored
from ..._compat import unfused
from ..._cpu.packs import FILL_VECTORS, Packing
from ..._cpu.tiles import MIN_BYTES
from ..._hlo import EACH_IN_TURN, STEPS
from ..analysis.signatures import keeps_its_order
from ..ir.jobs import Dim, Job, Tensor, behind, makers_in, mesh_axes_of
from ..ir.loops import Anchor, Loop, Nest, Rounds, Step, job_of, jobs_in, loops_in, placed
from ..ir.shards import Substitution
from ..reducers.reducer import Arrays, Collectives, Reducer
from ..reducers.table import reducer_for
from ..targets.target import Target
from ..tiles.blocks import Block, Style
from ..tiles.spans import Spans, index_type, sliced, span_at, updated
from ..tiles.tile import Tile, on_the_line_of
from .anchors import Kept
from .lanes import Lanes, State, without_overflow
from .skips import Skipping
from .together import reduced_together
from .unfusing import worth_storing


def run_nest(
    nest: Nest, target: Target, read: Callable[[Tensor], Any], on_mesh: bool = False
) -> dict[Tensor, jax.Array]:
    """The results of its sinks, with an axis for each dim. `read` gives a stored array."""
    jobs, looped = jobs_in(nest.steps), {loop.dim for loop in loops_in(nest.steps)}
    whole = sum(bool(job.whole) and job.results[0].computed for job in jobs)
    style = Style(target, nest.region.has_long_rows, on_mesh, nest.sweep, whole)
    has_products = any(x.value in nest.rounded for job in jobs for x in job.results)
    zero = hidden_zero() if has_products else None
    mesh = Collectives(jobs, (reducer_for(job) for job in jobs if job.reducer))
    stores = worth_storing(jobs) if target.needs_layouts and not style.sweep else set()
    tile = _Runner(nest, style, read, looped, zero, mesh=mesh, stores=stores)
    tile.run(nest.steps, {})
    return {x: mesh.after_loops(job, tile.array(x)) for job in nest.sinks for x in job.results}


class _Total(NamedTuple):
    """A result that is being merged. The loops inside the one that began it update it in place."""

    reducer: Any
    """A `Reducer`, or for an anchor, a `Kept`."""
    outer: frozenset[Dim]
    """The dims that were already cut when it began."""
    state: Arrays


Totals = dict[Any, _Total]
"""By the result, or by the anchor."""


def _states(totals: Totals) -> list[Arrays]:
    """The arrays that a loop carries for `totals`."""
    return [list(total.state) for total in totals.values()]


def _with_states(totals: Totals, states: Sequence[Arrays]) -> Totals:
    return {x: totals[x]._replace(state=state) for x, state in zip(totals, states, strict=True)}


@dataclass(kw_only=True)
class _Runner(Tile):
    """A tile that runs steps."""

    mesh: Collectives
    stores: Collection[Tensor]
    """What it keeps XLA from fusing. See `unfusing.py`."""
    round_number: Any = None
    anchored: Mapping[Job, tuple[Kept, Arrays]] = field(default_factory=dict)
    """The meetings and weights whose anchors an earlier round has kept."""

    def run(self, steps: Sequence[Step], totals: Totals) -> None:
        """Adds to `totals` this tile's share of each."""
        if self.style.target.spares_traffic:
            jobs = [step for step in steps if isinstance(step, Job)]
            self.weighed = {(job.operands[0], frozenset(job.reduced)) for job in jobs if job.fused}
            plain = (job for job in jobs if job not in self.anchored)
            self.makers = makers_in(
                x for x in plain if x.results[0].value not in self.nest.isolated
            )
        for step in steps:
            if isinstance(step, Job):
                self._job(step, totals)
            elif step.is_swept and self.style.target.has_lanes:
                self._sweep(step, totals)
            elif step.rounds and step.rounds.anchors is not None:
                self._rounds_apart(step, step.rounds.anchors, totals)
            elif step.rounds:
                self._rounds(step, step.rounds, totals)
            else:
                self.loop(step, totals)

    def _job(self, job: Job, totals: Totals) -> None:
        for key, notes in totals.items():
            if isinstance(key, Anchor) and key.pick is job:
                with on_the_line_of(job):
                    totals[key] = notes._replace(state=notes.reducer.noted(notes.state, self))
        if (total := totals.get(x := job.results[0])) and total.reducer.is_in_place():
            with on_the_line_of(job):
                totals[x] = self._changed(total, x, partial(map, self.operation(job).scattered))
        elif total or mesh_axes_of(job.reduced) or job.fused or self._is_weighed(job):
            with on_the_line_of(job):
                share = [each.array(self.extents(x.dims)) for each in reducer_for(job).share(self)]
            self.take(job, share, totals)
        else:
            kept, arrays = self.anchored.get(job, (None, ()))
            with on_the_line_of(job) if kept else nullcontext():
                blocks = [kept.result_of(job, arrays, self)] if kept else self.made(job)
            if any(x.value in self.nest.isolated for x in job.results):
                blocks = self.style.target.barrier(jax.tree.map(rounded_as_stored, blocks))
            elif x in self.stores:
                blocks = unfused(blocks)
            self.keep(job.results, blocks)

    def _is_weighed(self, job: Job) -> bool:
        return job.reducer == "max" and (job.operands[0], frozenset(job.reduced)) in self.weighed

    def take(self, job: Job, share: Arrays, totals: Totals) -> None:
        """Adds `share` to a running total, or else makes the result of it."""
        if total := totals.get(x := job.results[0]):
            with on_the_line_of(job):
                update = partial(total.reducer.update, share=share, spans=self.spans)
                totals[x] = self._changed(total, x, update)
        else:
            reducer = reducer_for(job)
            start = list(map(jnp.asarray, reducer.start()))
            self.finish(reducer, reducer.update(start, share, self.spans), self)

    def finish(self, reducer: Reducer, state: Arrays, alike: Tile) -> None:
        """Keeps a reducer's results. The reducers of one loop share statistics, in `alike`."""
        with on_the_line_of(job := reducer.job):
            is_sharded = mesh_axes_of(job.reduced)
            arrays = reducer.merge(state, alike, self.mesh) if is_sharded else reducer.finish(state)
        self.keep_arrays(job.results, arrays)

    def _changed(self, total: _Total, x: Tensor, change: Callable[[Arrays], Any]) -> _Total:
        """`total`, with a `change` to this tile's part of its state."""
        inner = {dim: span for dim, span in self.spans.items() if dim not in total.outer}
        old = [sliced(array, x.dims, inner) for array in total.state]
        new = zip(total.state, change(old), strict=True)
        return total._replace(state=[updated(array, part, x.dims, inner) for array, part in new])

    def _filled(self, loop: Loop, x: Tensor, number: Any = None, shape: Any = None) -> jax.Array:
        """The first state of the result `x`: by default zeros, in its own shape and dtype."""
        number = np.zeros((), x.value.dtype) if number is None else number
        shape = tuple(self.extents(x.dims).values()) if shape is None else shape
        aval = jax.core.ShapedArray(shape, number.dtype)
        if not self.style.on_mesh:  # in a `shard_map` it varies as the program's value does
            own = x.value.var.aval
            sharding = own.sharding.update(spec=jax.sharding.PartitionSpec())
            aval = own.update(shape=shape, dtype=number.dtype, weak_type=False, sharding=sharding)
        is_large = self.style.sweep or x.nbytes({}) > MIN_BYTES
        if (once_ready := self.style.target.once_ready) and not self.spans and is_large:
            number = once_ready(number, map(self.stored, _stored_behind(x, loop)))
        return jnp.full_like(ad.zeros_like_aval(aval), number)

    def _begun(self, job: Job, loop: Loop) -> _Total:
        sizes = next(sizes for each, sizes in placed([loop]) if each.results == job.results)
        reducer = reducer_for(job, prod(dim.tiles(sizes.get(dim, dim.size)) for dim in job.reduced))
        if keeps_its_order(job.op):
            state = [cast(self.array(job.operands[0]), dtype=reducer.start()[0].dtype)]
        else:
            state = [self._filled(loop, job.results[0], number) for number in reducer.start()]
        return _Total(reducer, frozenset(self.spans), state)

    def loop(self, loop: Loop, totals: Totals) -> None:
        """A sink that reduces the loop's dim has a total. The others are written tile by tile."""
        ends = makers_in(loop.sinks)
        passed = {x: total for x, total in totals.items() if x in ends or isinstance(x, Anchor)}
        own = [job for job in loop.sinks if job.results[0] not in passed]
        begun = {job.results[0]: self._begun(job, loop) for job in own if loop.dim in job.reduced}
        written = [x for job in own if job.results[0] not in begun for x in job.results]
        self._style_invariants(loop)

        def advanced(
            tile: _Runner,
            steps: Sequence[Step],
            span: Spans,
            carry: Any,
            named: Totals | None = None,
        ) -> Any:
            inner, made = _with_states(named or passed | begun, carry[0]), makers_in(jobs_in(steps))
            if loop.is_swept:
                tile.run([step for step in steps if step not in loop.sinks], inner)
                for job, share in reduced_together(tile, loop.sinks).items():
                    tile.take(job, share, inner)
            else:
                tile.run(steps, inner)
            arrays = [
                updated(array, tile.array(x), x.dims, span) if x in made else array
                for array, x in zip(carry[1], written, strict=True)
            ]
            return _states(inner), arrays

        def step(span: Spans, carry: tuple[list[Arrays], Arrays]) -> Any:
            tile = self.child(span)
            if not loop.branches:
                return advanced(tile, loop.body, span, carry)
            groups = loop.branches.shared, *loop.branches.own
            shared, *rest = ([x for x in loop.body if job_of(x) in jobs] for jobs in groups)
            carry = advanced(tile, shared, span, carry)
            branches = [partial(advanced, tile.child(), steps, span) for steps in rest]
            with jax.named_scope(EACH_IN_TURN):
                return lax.switch(self.round_number, branches, carry)

        def narrowed(tile: _Runner, carry: Any, narrow: Substitution) -> Any:
            tile.looped, tile.stores, sweep = narrow((tile.looped, tile.stores, tile.style.sweep))
            tile.style = tile.style._replace(sweep=sweep)
            span, named = {loop.dim: tile.spans[loop.dim]}, passed | begun
            named = dict(zip(narrow(list(named)), named.values(), strict=True))
            return advanced(tile, narrow(loop.body), span, carry, named)

        first = _states(passed | begun), [self._filled(loop, x) for x in written]
        if loop.skips:
            states, arrays = Skipping(self, loop, list(passed | begun), narrowed).run(first)
        else:
            states, arrays = self._repeated(loop, step, first)
        totals |= _with_states(passed, states[: len(passed)])
        self._finish_all(_with_states(begun, states[len(passed) :]).values(), loop)
        self.keep_arrays(written, arrays)

    def _finish_all(self, totals: Collection[_Total], loop: Loop) -> None:
        """In a loop with branches, a total is sent over the mesh in its own round, and no other."""
        jobs = [total.reducer.job for total in totals]

        def finished(tile: _Runner, wanted: Collection[Job]) -> _Runner:
            alike = self.child()
            for total in (x for x in totals if x.reducer.job in wanted):
                tile.finish(total.reducer, total.state, alike)
            return tile

        branches = next((x.branches for x in loops_in([loop]) if x.branches), None)
        is_sent = any(mesh_axes_of(job.reduced) for job in jobs)
        if self.round_number is None or not (branches and is_sent):
            finished(self, jobs)
            return
        zeros = {x: self._filled(loop, x) for job in jobs for x in job.results}

        def in_round(own: frozenset[Job]) -> Arrays:
            tile, made = finished(self.child(), own), makers_in(x for x in jobs if x in own)
            return [tile.array(x) if x in made else zero for x, zero in zeros.items()]

        rounds = [partial(in_round, own) for own in branches.own]
        self.keep_arrays(list(zeros), lax.switch(self.round_number, rounds))

    def _rounds(self, loop: Loop, rounds: Rounds, totals: Totals) -> None:
        """Runs `loop` in each round. A lagged result is its round's, and any other the last's."""
        passed = {x: totals[x] for job in loop.sinks if (x := job.results[0]) in totals}
        own = [x for job in loop.sinks if job.results[0] not in passed for x in job.results]
        lagged = {x: i for i, jobs in enumerate(rounds.lagged) for x in makers_in(jobs)}
        twins = {copy.results[0]: twin.results[0] for copy, twin in rounds.copies}
        once = loop._replace(sinks=tuple(x for x in loop.sinks if x.results[0] not in twins))

        def step(number: jax.Array, carry: tuple[list[Arrays], Arrays]) -> Any:
            states, before = carry[0], dict(zip(own, carry[1], strict=True))
            earlier = self.child()
            earlier.keep_arrays(list(lagged), [before[x] for x in lagged])
            tile, now = replace(earlier.child(), round_number=number), _with_states(passed, states)
            tile.loop(once, now)
            new = _states(now)
            if not any(x.branches for x in loops_in([loop])):
                new = jax.tree.map(partial(jnp.where, number == len(rounds.lagged)), new, states)
            arrays = {x: tile.array(x) for x in own if x not in twins}
            for x in (x for x in lagged if x not in twins):
                arrays[x] = jnp.where(number == lagged[x], arrays[x], before[x])
            return new, [arrays[twins.get(x, x)].reshape(before[x].shape) for x in own]

        first = _states(passed), [self._filled(loop, x) for x in own]
        states, arrays = lax.fori_loop(np.int32(0), np.int32(len(rounds.lagged) + 1), step, first)
        totals |= _with_states(passed, states)
        self.keep_arrays(own, arrays)

    def _rounds_apart(self, loop: Loop, anchors: Sequence[Anchor], totals: Totals) -> None:
        """Runs a loop of its own for each round."""
        sizes, tile = dict(placed([loop])), self.child()
        for own in loop.apart():
            notes, jobs = Totals(), jobs_in([own])
            for anchor in (x for x in anchors if x.pick in jobs):
                pick, x = anchor.pick, anchor.pick.results[0]
                tiles = {dim: dim.tiles(n) for dim, n in sizes[pick].items() if dim in pick.reduced}
                kept = Kept(anchor, tiles, frozenset(self.spans))
                zero = np.zeros((), accumulator(x.value.dtype))
                first = self._filled(own, x, zero, kept.shape(self))
                notes[anchor] = _Total(kept, kept.outer, [first, first])
            tile.loop(own, both := totals | notes)
            totals |= {x: both[x] for x in totals}
            for anchor, (kept, _, state) in ((x, both[x]) for x in notes):
                later = dict.fromkeys((*anchor.meetings, *anchor.weights), (kept, state))
                tile.anchored = {**tile.anchored, **later}
        made = [x for x in makers_in(loop.sinks) if (x, False) in tile.blocks]
        self.keep(made, [tile.block(x, False) for x in made])

    def _sweep(self, loop: Loop, totals: Totals) -> None:
        assert loop.sweep
        size, shared = loop.block // loop.sweep.folds, loop.sweep.shared
        fold_extents = ((job, {**self.extents(job.dims), loop.dim: size}) for job in loop.sinks)
        sinks = [Lanes(job, loop.trips, extents, self.style) for job, extents in fold_extents]
        starts = [x.start(partial(self._filled, loop, x.job.results[0])) for x in sinks]
        first, nesting = jax.tree.flatten(starts)
        jobs = [job for job in loop.jobs if job not in loop.sinks]
        folded = [job for job in jobs if job not in shared]
        packing = Packing(first, any(job.op.primitive in FILL_VECTORS for job in folded))
        self._style_invariants(loop)

        def states(packs: Arrays) -> Iterable[tuple[Lanes, State]]:
            return zip(sinks, jax.tree.unflatten(nesting, packing.unpacked(packs)), strict=True)

        def step(unit: Any, span: Spans, packs: Arrays) -> Arrays:
            block, new = self.child(span), []
            block.run(jobs if shared else (), {})
            for x in (job.results[0] for job in shared):
                block.blocks[x, True] = unfused(block.block(x, True))
            folds = [block.fold(loop.dim, offset, size) for offset in range(0, loop.block, size)]
            for fold in folds:
                fold.run(folded, {})
            for lanes, state in states(packs):
                with on_the_line_of(lanes.job):
                    new.append(lanes.added(state, [x.operation(lanes.job) for x in folds], unit))
            return packing.packed(jax.tree.leaves(new))

        def shares(unit: Any) -> list[Arrays]:
            found: list[Arrays] = []
            packs = self._repeated(loop, partial(step, unit), packing.packed(first))
            for lanes, state in states(packs):
                with on_the_line_of(lanes.job):
                    extents = self.extents(lanes.job.results[0].dims)
                    found.append([block.array(extents) for block in lanes.total(state, unit)])
            return found

        for lanes, share in zip(sinks, without_overflow(sinks, shares), strict=True):
            self.take(lanes.job, share, totals)

    def fold(self, dim: Dim, offset: int, size: int) -> _Fold:
        child = self.child({dim: self.spans[dim].part(offset, size)})
        return _Fold(**vars(child), dim=dim, offset=offset)

    def _repeated(self, loop: Loop, step: Callable[[Spans, Any], Any], first: Any) -> Any:
        dtype = index_type(max(dim.size for dim in self.looped))

        def body(number: jax.Array, carry: Any) -> Any:
            return step({loop.dim: span_at(cast(number, dtype=dtype), loop.dim, loop.block)}, carry)

        zero, trips = (np.array(n, dtype) for n in (0, loop.trips))
        if loop.dim in self.live:
            numbers, count, mean = self.live[loop.dim]
            with jax.named_scope(STEPS.format(f"{mean:f}")):
                return lax.fori_loop(zero, count, lambda turn, x: body(numbers[turn], x), first)
        # XLA would unroll a loop of one step, and fuse into it what computes its operands.
        if trips == 1 and self.style.target.has_cheap_branches:
            with jax.named_scope(STEPS.format(1)):
                return lax.fori_loop(zero, lax.optimization_barrier(trips), body, first)
        if trips == 1:
            operands = _stored_operands(loop)
            self.keep(operands, self.style.target.barrier([self.block(x, False) for x in operands]))
        return lax.fori_loop(zero, trips, body, first)

    def _style_invariants(self, loop: Loop) -> None:
        """What each tile reads whole is laid out once. If none reads it so, XLA drops that."""
        made = makers_in(jobs_in([loop]))
        for job, sizes in placed([loop]):
            for x in job.operands:
                if x not in made and sizes.keys().isdisjoint(x.dims):
                    self.block(x, True)


@dataclass(kw_only=True)
class _Fold(_Runner):
    """The part of its parent from `offset` on along `dim`. The parent lays the operands out."""

    dim: Dim
    offset: int

    def fetched(self, x: Tensor, is_styled: bool) -> Block:
        assert self.parent
        if (x, False) in self.blocks:
            return super().fetched(x, is_styled)
        whole, end = self.parent.block(x, True), self.offset + self.spans[self.dim].size
        if self.dim not in whole.dims:
            return whole
        axis = whole.dims.index(self.dim)
        return whole.map(lambda part: lax.slice_in_dim(part, self.offset, end, axis=axis))


def _stored_operands(loop: Loop) -> list[Tensor]:
    """What it reads and does not make, but for numbers."""
    made = makers_in(jobs := jobs_in([loop]))
    read = (x for job in jobs for x in job.operands if x not in made and not x.value.is_literal)
    return list(dict.fromkeys(read))


def _stored_behind(x: Tensor, loop: Loop) -> list[Tensor]:
    """The stored arrays that `loop` computes `x` from."""
    makers = makers_in(jobs := jobs_in([loop]))
    sources = behind([x], makers) - makers.keys()
    read = (each for job in jobs for each in job.operands if each in sources)
    return list({each.value: each for each in read if each.dims and not each.computed}.values())
