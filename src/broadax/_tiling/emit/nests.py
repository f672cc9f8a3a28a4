"""Running the steps of a nest: each loop as a `fori_loop`, each job on the tile that it is in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from ..._arrays.operands import accumulator
from ..._arrays.rounding import cast
from ..._compat import unfused
from ..._cpu import tiles as cpu
from ..._jaxpr.equations import in_place_of
from ..._jaxpr.graph import flood
from ..analysis.signatures import keeps_its_order, neutral
from ..ir.dims import Dim, Sizes, mesh_axes_of
from ..ir.jobs import Job, Tensor
from ..ir.loops import Loop, Nest, Step, counted, job_of, placed
from ..reducers.reducer import Collectives, Shared
from ..reducers.table import Arrays, Reducer, as_shift, reducer_for
from ..schedule.search import Schedule
from ..tiles.barriers import hidden, hidden_zero, isolated
from ..tiles.blocks import Block, Style, as_array, block_of, laid_out, reduced, styled
from ..tiles.operations import Operation
from ..tiles.spans import Spans, extents_of, index_type, sliced, span_at, updated
from .lanes import Lanes, State, without_overflow
from .packs import FILL_VECTORS, Packing
from .unfusing import worth_storing


def run_nest(
    nest: Nest, schedule: Schedule, read: Callable[[Tensor], Any], on_mesh: bool = False
) -> dict[Tensor, jax.Array]:
    """The results of its sinks, with an axis for each dim. `read` gives a stored array."""
    places = list(placed(nest.steps, {}))
    looped = {dim for _, sizes in places for dim in sizes}
    has_products = any(x.value in schedule.rounded for job, _ in places for x in job.results)
    zero = hidden_zero() if has_products else None
    dtype = index_type(max(dim.size for dim in looped))
    style = Style(schedule.target, nest.region.has_long_rows, on_mesh, nest.sweep)
    collectives = Collectives([job for job, _ in places])
    stored = (
        worth_storing([job for job, _ in places])
        if style.target.needs_layouts and not style.sweep
        else set()
    )
    setting = _Setting(schedule, style, read, looped, zero, dtype, collectives, stored)
    tile = _Tile(setting, {})
    tile.run(nest.steps, {})
    results = ((job, x) for job in nest.sinks for x in job.results)
    return {x: collectives.after_loops(job, tile.array(x)) for job, x in results}


class _Setting(NamedTuple):
    """What all tiles of a nest share."""

    schedule: Schedule
    style: Style
    read: Callable[[Tensor], Any]
    looped: set[Dim]
    zero: Any
    index_type: np.dtype
    collectives: Collectives
    unfused: set[Tensor]


class _Total(NamedTuple):
    """A result that is being merged. The loops inside the one that began it update it in place."""

    reducer: Reducer
    outer: frozenset[Dim]
    """The dims that were already cut when it began."""
    state: Arrays


Totals = dict[Tensor, _Total]


@dataclass
class _Tile:
    setting: _Setting
    spans: Spans
    parent: _Tile | None = None
    blocks: dict[tuple[Tensor, bool], Block] = field(default_factory=dict)
    """Of each tensor as it was made, and styled. A tile never adds to its parent's."""
    peaks: dict[tuple[Tensor, frozenset[Dim]], Block] = field(default_factory=dict)
    shared: Shared = field(default_factory=dict)
    round: Any = None
    """Inside a loop that runs in rounds, the number of this one."""

    def block(self, x: Tensor, is_styled: bool) -> Block:
        if (x, is_styled) not in self.blocks:
            self.blocks[x, is_styled] = self.fetched(x, is_styled)
        return self.blocks[x, is_styled]

    def fetched(self, x: Tensor, is_styled: bool) -> Block:
        owner = self.parent if (x, False) not in self.blocks else None
        while owner and (x, False) not in owner.blocks:
            owner = owner.parent
        inner = {k: v for k, v in self.spans.items() if not owner or k not in owner.spans}
        if is_styled and owner and (x, True) in owner.blocks and inner.keys().isdisjoint(x.dims):
            return owner.blocks[x, True]
        if is_styled:
            extents, plain = extents_of(x.dims, self.spans), self.block(x, False)
            block = styled(plain, extents, self.setting.style, self.setting.looped)
            return laid_out(block) if block.dims != plain.dims and not x.computed else block
        if owner:
            whole = owner.blocks[x, False]
        else:
            whole = block_of(self._stored(x), extents_of(x.dims, {}))
        return whole.map(lambda part: sliced(part, whole.dims, inner))

    def _stored(self, x: Tensor) -> jax.Array:
        value = x.value
        return (
            jnp.asarray(np.array(value.var.val, value.dtype))
            if value.is_literal
            else self.setting.read(x)
        )

    def array(self, x: Tensor) -> jax.Array:
        return as_array(self.block(x, False), extents_of(x.dims, self.spans), self.setting.style)

    def keep(self, tensors: Sequence[Tensor], blocks: Iterable[Block]) -> None:
        for x, block in zip(tensors, blocks, strict=True):
            self.blocks[x, False] = block
            self.blocks.pop((x, True), None)

    def child(self, spans: Spans | None = None) -> _Tile:
        return _Tile(self.setting, {**self.spans, **(spans or {})}, self, round=self.round)

    def run(self, steps: Iterable[Step], totals: Totals) -> None:
        """Adds to `totals` this tile's share of each."""
        for step in steps:
            if isinstance(step, Loop) and step.sweep and step.dim in step.sinks[0].reduced:
                self._sweep(step, totals)
            elif isinstance(step, Loop) and step.lagged:
                self._rounds(step, totals)
            elif isinstance(step, Loop):
                self.loop(step, totals)
            elif (total := totals.get(x := step.results[0])) and total.reducer.in_place:
                with _in_place_of(step):
                    totals[x] = self._changed(
                        total, x, partial(map, self.operation(step).scattered)
                    )
            elif x in totals or mesh_axes_of(step.reduced):
                with _in_place_of(step):
                    share = self._share(step)
                self._take(step, share, totals)
            else:
                blocks = self.made(step)
                if any(x.value in self.setting.schedule.isolated for x in step.results):
                    blocks = isolated(blocks, self.setting.style.target)
                elif x in self.setting.unfused:
                    blocks = unfused(blocks)
                self.keep(step.results, blocks)

    def _take(self, job: Job, share: Arrays, totals: Totals) -> None:
        """Adds `share` to a running total, or else makes the result of it."""
        if (x := job.results[0]) in totals:
            with _in_place_of(job):
                merge = totals[x].reducer.merge
                totals[x] = self._changed(totals[x], x, lambda old: merge(old, share, self.spans))
            return
        reducer = reducer_for(job, 1)
        start = list(map(jnp.asarray, reducer.start))
        self.finish(job, reducer, reducer.merge(start, share, self.spans), self.shared)

    def operation(self, job: Job) -> Operation:
        zero = self.setting.zero if job.results[0].value in self.setting.schedule.rounded else None
        return Operation(job, self.block, self.spans, self.setting.style, zero)

    def made(self, job: Job) -> list[Block]:
        with _in_place_of(job):
            return self.operation(job).run()

    def _share(self, job: Job) -> Arrays:
        extents = extents_of(job.results[0].dims, self.spans)
        if job.softmax:
            blocks = self._softmax_share(job)
        elif job.op.primitive is lax.reduce_max_p:
            blocks = [self._peak(job, job.operands[0])]
        else:
            blocks = self.operation(job).run()
        return [block.array(extents) for block in blocks]

    def _peak(self, job: Job, scores: Tensor) -> Block:
        """The largest of the fresh `scores` along the dims that `job` reduces. Jobs share it."""
        key = scores, frozenset(job.reduced)
        if key not in self.peaks:
            operation = self.operation(job)
            block = operation.only_fresh(self.block(scores, True), _lowest(scores))
            self.peaks[key] = reduced("max", block, job.reduced, operation.extents, operation.style)
        return self.peaks[key]

    def _softmax_share(self, job: Job) -> list[Block]:
        """The job's own chain, with the tile's largest score as the shift, and its own total."""
        assert job.softmax
        scores, shift, _, total, (sub, exp, *rest, last) = job.softmax
        operation, tile = self.operation(job), self.child()
        peak = self._peak(job, scores)
        fresh = operation.only_fresh(self.block(scores, True), _lowest(scores))
        tile.keep([scores, shift], [fresh, peak.map(as_shift)])
        for each in sub, exp:
            tile.keep(each.results, tile.made(each))
        weights = []
        if total:
            dtype = total.value.dtype
            powers = tile.block(exp.results[0], True)
            powers = powers.map(lambda x: cast(x, dtype=accumulator(x.dtype, dtype)))
            weight = reduced("sum", powers, job.reduced, operation.extents, operation.style)
            # With weights that add up to under 1 after rounding, the tile's mean cannot overflow.
            most = float(jnp.finfo(dtype).max)
            divisor = weight.map(lambda x: cast(jnp.clip(x * (1 + 2**-6), 1, most), dtype=dtype))
            tile.keep([total], [divisor])
            weights = [weight, divisor]
        for each in rest:
            tile.keep(each.results, tile.made(each))
        return [peak, *weights, *tile.operation(last).run()]

    def _changed(self, total: _Total, x: Tensor, change: Callable[[Arrays], Any]) -> _Total:
        """`total`, with a `change` to this tile's part of its state."""
        inner = {dim: span for dim, span in self.spans.items() if dim not in total.outer}
        old = [sliced(array, x.dims, inner) for array in total.state]
        new = zip(total.state, change(old), strict=True)
        return total._replace(state=[updated(array, part, x.dims, inner) for array, part in new])

    def _filled(self, x: Tensor, number: np.ndarray, shape: Any = None, *, loop: Loop) -> jax.Array:
        """The first state of the result `x`, by default in its own shape."""
        shape = tuple(extents_of(x.dims, self.spans).values()) if shape is None else shape
        aval = jax.core.ShapedArray(shape, number.dtype)
        if not self.setting.style.on_mesh:  # in a `shard_map` it varies as the program's value does
            own = x.value.var.aval
            sharding = own.sharding.update(spec=jax.sharding.PartitionSpec())
            aval = own.update(shape=shape, dtype=number.dtype, weak_type=False, sharding=sharding)
        fill: Any = number
        is_large = self.setting.style.sweep or x.nbytes({}) > cpu.MIN_BYTES
        if (once_ready := self.setting.style.target.once_ready) and not self.spans and is_large:
            fill = once_ready(number, map(self._stored, _stored_behind(x, loop)))
        return jnp.full_like(ad.zeros_like_aval(aval), fill)

    def _begun(self, job: Job, loop: Loop) -> _Total:
        sizes = next(sizes for each, sizes in placed([loop], {}) if each.results == job.results)
        reducer = reducer_for(job, _count(job.reduced, sizes))
        if keeps_its_order(job.op):
            table = cast(self.array(job.operands[0]), dtype=reducer.start[0].dtype)
            return _Total(reducer._replace(in_place=True), frozenset(self.spans), [table])
        state = [self._filled(job.results[0], number, loop=loop) for number in reducer.start]
        return _Total(reducer, frozenset(self.spans), state)

    def loop(self, loop: Loop, totals: Totals) -> None:
        """A sink that reduces the loop's dim has a total. The others are written tile by tile."""
        passed = {x: totals[x] for job in loop.sinks if (x := job.results[0]) in totals}
        own = [job for job in loop.sinks if job.results[0] not in passed]
        merged = [job for job in own if loop.dim in job.reduced]
        running = passed | {job.results[0]: self._begun(job, loop) for job in merged}
        written = [x for job in own if job not in merged for x in job.results]
        self._style_invariants(loop)

        def advanced(tile: _Tile, steps: Sequence[Step], span: Spans, carry: Any) -> Any:
            states = zip(running.items(), carry[0], strict=True)
            inner = {x: total._replace(state=state) for (x, total), state in states}
            tile.run(steps, inner)
            made = {x for job, _ in placed(steps, {}) for x in job.results}
            arrays = [
                updated(array, tile.array(x), x.dims, span) if x in made else array
                for array, x in zip(carry[1], written, strict=True)
            ]
            return [list(total.state) for total in inner.values()], arrays

        def step(span: Spans, carry: tuple[list[Arrays], Arrays]) -> Any:
            tile = self.child(span)
            if not loop.only:
                return advanced(tile, loop.body, span, carry)
            shared, *own = (
                [x for x in loop.body if job_of(x) in jobs] for jobs in (loop.shared, *loop.only)
            )
            carry = advanced(tile, shared, span, carry)
            branches = [partial(advanced, tile.child(), steps, span) for steps in own]
            return lax.switch(self.round, branches, carry)

        first = [self._filled(x, np.zeros((), x.value.dtype), loop=loop) for x in written]
        states, arrays = self._repeated(
            loop, step, ([list(x.state) for x in running.values()], first)
        )
        last = dict(zip(running, states, strict=True))
        totals.update({x: total._replace(state=last[x]) for x, total in passed.items()})
        ends = {job: (running[job.results[0]].reducer, last[job.results[0]]) for job in merged}
        only = next((x.only for x, _, _ in counted([loop]) if isinstance(x, Loop) and x.only), ())
        if self.round is not None and only and any(mesh_axes_of(job.reduced) for job in merged):
            self._finish_in_their_rounds(ends, only, loop)
        else:
            shared: Shared = {}  # only between jobs that have seen the same tiles
            for job, (reducer, state) in ends.items():
                self.finish(job, reducer, state, shared)
        self.keep_arrays(written, arrays)

    def _finish_in_their_rounds(
        self, ends: Mapping[Job, tuple[Reducer, Arrays]], only: Sequence[frozenset[Job]], loop: Loop
    ) -> None:
        """So that a total is sent over the mesh once, and not in each round."""
        tensors = [x for job in ends for x in job.results]
        zeros = {x: self._filled(x, np.zeros((), x.value.dtype), loop=loop) for x in tensors}

        def finished(jobs: frozenset[Job]) -> Arrays:
            tile, own = self.child(), [job for job in ends if job in jobs]
            for job in own:
                tile.finish(job, *ends[job], tile.shared)
            made = {x: tile.array(x) for job in own for x in job.results}
            return list((zeros | made).values())

        self.keep_arrays(tensors, lax.switch(self.round, [partial(finished, x) for x in only]))

    def _rounds(self, loop: Loop, totals: Totals) -> None:
        """A lagged result is kept from its own round. All others are those of the last."""
        passed = {x: totals[x] for job in loop.sinks if (x := job.results[0]) in totals}
        own = [x for job in loop.sinks if job.results[0] not in passed for x in job.results]
        lagged = {x: i for i, jobs in enumerate(loop.lagged) for job in jobs for x in job.results}
        copies = dict(loop.copies)
        twins = {copy.results[0]: twin.results[0] for copy, twin in loop.copies}
        skips = any(isinstance(x, Loop) and x.only for x, _, _ in counted([loop]))

        def step(number: jax.Array, carry: tuple[list[Arrays], Arrays]) -> Any:
            states, before = carry[0], dict(zip(own, carry[1], strict=True))
            earlier = self.child()
            earlier.keep_arrays(list(lagged), [before[x] for x in lagged])
            tile, inner = earlier.child(), zip(passed.items(), states, strict=True)
            tile.round, now = number, {x: total._replace(state=old) for (x, total), old in inner}
            tile.loop(loop._replace(sinks=tuple(x for x in loop.sinks if x not in copies)), now)
            new = [list(total.state) for total in now.values()]
            if not skips:
                new = jax.tree.map(partial(jnp.where, number == len(loop.lagged)), new, states)
            arrays = {x: tile.array(x) for x in own if x not in twins}
            for x in (x for x in lagged if x not in twins):
                arrays[x] = jnp.where(number == lagged[x], arrays[x], before[x])
            return new, [arrays[twins.get(x, x)].reshape(before[x].shape) for x in own]

        first = [self._filled(x, np.zeros((), x.value.dtype), loop=loop) for x in own]
        start = [list(total.state) for total in passed.values()], first
        count = np.int32(len(loop.lagged) + 1)
        states, arrays = lax.fori_loop(np.int32(0), count, step, start)
        for (x, total), state in zip(passed.items(), states, strict=True):
            totals[x] = total._replace(state=state)
        self.keep_arrays(own, arrays)

    def finish(self, job: Job, reducer: Reducer, state: Arrays, shared: Shared) -> None:
        with _in_place_of(job):
            arrays = self.setting.collectives.finished(job, reducer, state, self.spans, shared)
        self.keep_arrays(job.results, arrays)

    def keep_arrays(self, tensors: Sequence[Tensor], arrays: Arrays) -> None:
        for x, array in zip(tensors, arrays, strict=True):
            block = block_of(cast(array, dtype=x.value.dtype), extents_of(x.dims, self.spans))
            self.keep([x], [block])

    def _sweep(self, loop: Loop, totals: Totals) -> None:
        assert loop.sweep
        size, shared, style = loop.block // loop.sweep.folds, loop.sweep.shared, self.setting.style
        sinks = [
            Lanes(job, loop.count, {**extents_of(job.dims, self.spans), loop.dim: size}, style)
            for job in loop.sinks
        ]
        first, nesting = jax.tree.flatten(
            [x.start(partial(self._filled, x.job.results[0], loop=loop)) for x in sinks]
        )
        jobs = [job for job in loop.body if isinstance(job, Job) and job not in loop.sinks]
        packing = Packing(
            first, any(job.op.primitive in FILL_VECTORS for job in jobs if job not in shared)
        )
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
                fold.run((job for job in jobs if job not in shared), {})
            for lanes, state in states(packs):
                with _in_place_of(lanes.job):
                    new.append(lanes.added(state, [x.operation(lanes.job) for x in folds], unit))
            return packing.packed(jax.tree.leaves(new))

        def shares(unit: Any) -> list[Arrays]:
            found: list[Arrays] = []
            packs = self._repeated(loop, partial(step, unit), packing.packed(first))
            for lanes, state in states(packs):
                with _in_place_of(lanes.job):
                    extents = extents_of(lanes.job.results[0].dims, self.spans)
                    found.append([block.array(extents) for block in lanes.total(state, unit)])
            return found

        for lanes, share in zip(sinks, without_overflow(sinks, shares), strict=True):
            self._take(lanes.job, share, totals)

    def fold(self, dim: Dim, offset: int, size: int) -> _Fold:
        spans = {**self.spans, dim: self.spans[dim].part(offset, size)}
        return _Fold(self.setting, spans, self, dim=dim, offset=offset)

    def _repeated(self, loop: Loop, step: Callable[[Spans, Any], Any], first: Any) -> Any:
        def body(number: jax.Array, carry: Any) -> Any:
            return step(
                {loop.dim: span_at(cast(number, dtype=zero.dtype), loop.dim, loop.block)}, carry
            )

        zero, count = (np.array(n, self.setting.index_type) for n in (0, loop.count))
        # XLA would unroll a loop of one step, and fuse into it what computes its operands.
        return lax.fori_loop(zero, count if count > 1 else hidden(count), body, first)

    def _style_invariants(self, loop: Loop) -> None:
        """What each tile reads whole is laid out once. If none reads it so, XLA drops that."""
        places = list(placed([loop], {}))
        made = {x for job, _ in places for x in job.results}
        for job, sizes in places:
            for x in job.operands:
                if x not in made and sizes.keys().isdisjoint(x.dims):
                    self.block(x, True)


@dataclass(kw_only=True)
class _Fold(_Tile):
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


@contextmanager
def _in_place_of(job: Job) -> Iterator[None]:
    """A tile keeps the mesh that it is traced under, which for a shard is not the program's."""
    mesh = jax.sharding.get_abstract_mesh()
    with in_place_of(job.op.eqn), jax.sharding.use_abstract_mesh(mesh):
        yield


def _stored_behind(x: Tensor, loop: Loop) -> list[Tensor]:
    """The stored arrays that `loop` computes `x` from."""
    jobs = [job for job, _ in placed([loop], {})]
    makers = {made: job for job in jobs for made in job.results}
    behind = flood([x], lambda each: makers[each].operands if each in makers else ())
    read = (each for job in jobs for each in job.operands if each in behind and each not in makers)
    return list({each.value: each for each in read if each.dims and not each.computed}.values())


def _lowest(x: Tensor) -> np.ndarray:
    return neutral("max", x.value.dtype)


def _count(dims: Iterable[Dim], sizes: Sizes) -> int:
    return prod(dim.tiles(sizes.get(dim, dim.size)) for dim in dims)
