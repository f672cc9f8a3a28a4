"""Ordering a straight-line program as plain operations, and passes over tiles.

A pass is one loop. It serves every sink that can be cut along its axis, and whose operands are
stored, or made earlier in the same tile. The other sinks wait for a pass that computes them again.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from math import gcd
from typing import NamedTuple

from jax import lax

from .._jaxpr.graph import Op, Scope, Value, flood
from .bits import products_behind, unrepeatable_behind
from .bounds import MAX_PASSES, Bounds
from .regions import (
    Region,
    bytes_of,
    growth,
    needed_whole,
    regions_of,
    with_their_makings,
)
from .signatures import COMBINES, Labels, Signature, axis_of, signature_of
from .ties import possibly_tied, ties_of

PATIENCE = 32
"""After this many sinks in a row that cannot join a pass, the later ones are not asked."""
STEP_COST = 2**16
"""What a step of a loop costs by itself, as bytes read."""


class Job(NamedTuple):
    """An operation that is cut along the axis with this `label` in its signature, or run whole."""

    op: Op
    label: int | None


class Slab(NamedTuple):
    """A value that is cut along `axis`, or whole."""

    value: Value
    axis: int | None


@dataclass(eq=False)
class Pass:
    """One loop over tiles: its `sinks`, and all `jobs` that a tile runs for them."""

    length: int
    """How many rows there are. Each axis that is cut has a multiple of so many elements."""
    region: Region
    tile: int
    """The most bytes that a tile's intermediates should take."""
    rows: int = 0
    """How many rows one tile takes."""
    row_bytes: int = 0
    """The intermediates that one row has at a time."""
    jobs: set[Job] = field(default_factory=set)
    sinks: list[Job] = field(default_factory=list)


class Schedule:
    """The `steps` that run a scope: plain operations and passes, in order.

    Raises `Untileable` for virtual values that turn out to be needed whole. No isolated value is
    cut along the axis that `avoided` has for it.
    """

    def __init__(
        self, scope: Scope, bounds: Bounds, stored: Collection[Value], avoided: Collection[Slab]
    ) -> None:
        self.scope, self.bounds, self._avoided = scope, bounds, avoided
        self.signatures: dict[Op, Signature] = {
            op: signature for op in scope.ops if (signature := signature_of(op))
        }
        known = self.signatures.__contains__
        whole = with_their_makings(needed_whole(scope.ops, known).union(stored))
        found = growth(scope.ops, known, bounds.least, whole)
        self.candidates = regions_of(found, bounds.least)
        self.regions = [region for region in self.candidates if region.is_worth_tiling(bounds)]
        self.views = found.views
        self.virtual = {value for region in self.regions for value in region.values}
        ties = ties_of(scope.ops, self.virtual, known)
        tied = {tie.value for tie in ties}
        suspects = tied | possibly_tied(scope.ops, self.virtual)
        self.rounded = products_behind(suspects, self.virtual | self.views)
        # One that is compared is cheaper to compute once for each tile than in every reader.
        self.isolated = unrepeatable_behind(tied, self.virtual)
        self.isolated |= {tie.value for tie in ties if tie.compares}
        self._from_stored = tied | self.isolated
        """What these are computed from has the same bits in each pass only once it is stored."""
        self._region_of = {sink: region for region in self.regions for sink in region.sinks}
        self._fixed_cuts: dict[Value, tuple[int | None, int]] = {}
        """For an isolated value, the axis and length of its first pass, which later ones share."""
        self._blockers: list[Value] = []
        """The values that have kept a sink from joining a pass."""
        self._missing = {value for op in scope.ops for value in op.results}
        """The values that no step so far has stored."""
        self.steps = list(self._in_order())
        self._refuse_iterations()
        self._size_tiles()

    def reads(self, job: Job) -> list[Slab]:
        return _slabs(job.op.operands, self.signatures[job.op].operands, job.label)

    def makes(self, job: Job) -> list[Slab]:
        return _slabs(job.op.results, self.signatures[job.op].results, job.label)

    def job_for(self, slab: Slab) -> Job | None:
        """What computes `slab`, if its maker can be cut that way."""
        op = slab.value.maker
        if not isinstance(op, Op) or op not in self.signatures:
            return None
        if slab.axis is None:
            return Job(op, None)
        label = self.signatures[op].results[op.results.index(slab.value)][slab.axis]
        return None if label is None else Job(op, label)

    def leaves(self, op: Op) -> set[Value]:
        """The stored values that `op` needs, itself or through virtual ones."""
        reached = flood(
            op.operands, lambda v: v.maker.operands if v.maker and v in self.virtual else ()
        )
        return reached - self.virtual

    def _in_order(self) -> Iterator[Op | Pass]:
        """Plain operations run as early as they can, so that each pass finds most stored."""
        ops = [op for op in self.scope.ops if self.virtual.isdisjoint(op.results)]
        lacks = {op: self.leaves(op) & self._missing for op in ops}
        waiting = defaultdict(list)
        for op in ops:
            for value in lacks[op]:
                waiting[value].append(op)
        ready: list[tuple[bool, int, Op]] = []

        def offer(ops: Iterable[Op]) -> None:
            for op in ops:
                if not lacks[op]:
                    heapq.heappush(ready, (op in self._region_of, op.number, op))

        offer(ops)
        done: set[Op] = set()
        while ready:
            is_sink, _, op = heapq.heappop(ready)
            if op in done:
                continue
            step = self._best_pass(op, done) if is_sink else op
            yield step
            finished = [job.op for job in step.sinks] if isinstance(step, Pass) else [op]
            done.update(finished)
            for value in (value for op in finished for value in op.results):
                self._missing.discard(value)
                for reader in waiting.pop(value, ()):
                    lacks[reader].discard(value)
                    offer([reader])

    def _cuts(self, sink: Op) -> dict[Job, int]:
        """The ways to cut `sink` so that its virtual operands are cut too, with their lengths."""
        signature = self.signatures[sink]
        return {
            Job(sink, label): length
            for value, labels in zip(sink.operands, signature.operands, strict=True)
            if value in self.virtual
            for label, length in zip(labels, value.shape, strict=True)
            if label is not None
            and (sink.primitive in COMBINES or all(label in result for result in signature.results))
        }

    def _best_pass(self, first: Op, done: set[Op]) -> Pass:
        """Tries each way to cut the sink `first`, with all other sinks that can then join it."""
        region = self._region_of[first]
        others = [sink for sink in region.sinks if sink is not first and sink not in done]
        passes, self._blockers = [], []
        for job, length in self._cuts(first).items():
            if self._join(new := Pass(length, region, region.tile_bytes(self.bounds)), job):
                refusals = 0
                for sink in others:
                    cuts = (job for job, n in self._cuts(sink).items() if n % new.length == 0)
                    joined = any(self._join(new, job) for job in cuts)
                    if (refusals := 0 if joined else refusals + 1) > PATIENCE:
                        break
                self._measure(new)
                passes.append(new)
        if not passes:
            values = (
                value for value in (*self._blockers, *first.operands) if value in self.virtual
            )
            fixed = [
                Slab(x, self._fixed_cuts[x][0]) for x in self._blockers if x in self._fixed_cuts
            ]
            reason = "has no axis that all its steps can be cut along"
            raise Untileable([min(values, key=bytes_of)], reason, fixed)
        best = min(passes, key=self._cost)
        self._fixed_cuts |= {x: (axis, best.length) for x, axis in self._isolated_in(best.jobs)}
        return best

    def _isolated_in(self, jobs: Iterable[Job]) -> list[Slab]:
        return [slab for job in jobs for slab in self.makes(job) if slab.value in self.isolated]

    def _join(self, to: Pass, sink: Job) -> bool:
        """Adds `sink` and all that it needs, if that is possible and shares work with the rest."""
        new, waiting, shares, length = {sink}, [sink], not to.sinks, to.length
        while waiting:
            for slab in self.reads(waiting.pop()):
                (value, axis), job = slab, self.job_for(slab)
                length = length if axis is None else gcd(length, value.shape[axis])
                stored = value not in self._missing
                if length == 1 or not (stored or (job and self._may_run(job, slab, to))):
                    self._blockers.append(value)
                    return False
                if job and (value in self.views or not stored):
                    shares |= job in to.jobs and value in to.region.values
                    if job not in to.jobs and job not in new:
                        new.add(job)
                        waiting.append(job)
        cuts = self._fixed_cuts | {x: (axis, length) for x, axis in self._isolated_in(to.jobs)}
        for job in new:
            for value, axis in self.makes(job):
                cut = axis, length
                if (
                    Slab(value, axis) in self._avoided
                    or (value in self.isolated and cuts.setdefault(value, cut) != cut)
                    or (value in self._from_stored and self.leaves(job.op) & self._missing)
                ):
                    self._blockers.append(value)
                    return False
        if not shares or (to.sinks and length != to.length):
            return False
        to.length = length
        to.jobs |= new
        to.sinks.append(sink)
        return True

    def _may_run(self, job: Job, slab: Slab, within: Pass) -> bool:
        """Whether a value that is not stored can be had inside a pass."""
        if slab.value in self.virtual:
            small = bytes_of(slab.value) <= within.tile and slab.value not in self.isolated
            return job.label is not None or small
        if job.label is None:
            return False
        return (
            job in within.sinks
            if job.op in self._region_of
            else job.op.primitive is not lax.dot_general_p
        )

    def _measure(self, step: Pass) -> None:
        """Sets the most bytes that a row has alive, in program order, and the rows that fit."""
        alive: dict[Slab, int] = {}
        total = 0
        for job in sorted(step.jobs, key=lambda job: (-job.op.number, job.label or 0)):
            for slab in self.reads(job):
                if slab.axis is not None and slab.value not in self.views and slab not in alive:
                    alive[slab] = bytes_of(slab.value) // step.length
                    total += alive[slab]
            step.row_bytes = max(step.row_bytes, total)
            total -= sum(alive.pop(slab, 0) for slab in self.makes(job))
        step.rows = min(max(step.tile // max(step.row_bytes, 1), 1), step.length)

    def _cost(self, step: Pass) -> float:
        """The bytes that it touches for each sink. What is not cut is touched in each step."""
        slabs = {slab for job in step.jobs for slab in self.reads(job)}
        slabs.update(slab for job in step.sinks for slab in self.makes(job))
        sizes = [(axis, bytes_of(value)) for value, axis in slabs if value not in self.views]
        again = STEP_COST + sum(size for axis, size in sizes if axis is None)
        once = sum(size for axis, size in sizes if axis is not None)
        cost = (once + again * step.length / step.rows) / len(step.sinks) ** 2
        return 2 * cost if step.row_bytes > step.tile else cost

    def _refuse_iterations(self) -> None:
        """A kernel matrix that an unrolled solver reads in each step is faster stored."""
        passes = (step for step in self.steps if isinstance(step, Pass))
        uses = Counter(op for step in passes for op in {job.op for job in step.jobs})
        often = {op for op, count in uses.items() if count > MAX_PASSES}
        last = [
            value
            for op in sorted(often, key=lambda op: op.number)
            for value in self.virtual.intersection(op.results)
            if not often.issuperset(value.readers) and bytes_of(value) <= self.bounds.kept
        ]
        if last:
            raise Untileable(last, f"is needed in over {MAX_PASSES} passes, and is faster stored")

    def _size_tiles(self) -> None:
        """Passes that compute the same isolated value do so in the same tiles."""
        passes = [step for step in self.steps if isinstance(step, Pass)]
        users = defaultdict(list)
        for step in passes:
            for slab in self._isolated_in(step.jobs):
                users[slab].append(step)

        def sharing(step: Pass) -> Iterable[Pass]:
            return (other for slab in self._isolated_in(step.jobs) for other in users[slab])

        for step in passes:
            step.rows = min(other.rows for other in flood([step], sharing))


def _slabs(values: Iterable[Value], labelled: Iterable[Labels], label: int | None) -> list[Slab]:
    return [
        Slab(value, axis_of(label, labels)) for value, labels in zip(values, labelled, strict=True)
    ]


@dataclass
class Untileable(Exception):
    values: list[Value]
    reason: str
    fixed: list[Slab] = field(default_factory=list)
    """The cuts of earlier passes that stood in the way."""
