"""Ordering a program, or the inside of a tile, as plain steps and passes.

A *pass* runs once along a dim, and serves each sink whose operands are stored by then or are made
in the same tile. The other sinks wait for a later pass, which computes the virtual values again.
Passes are numbered, and one walk gives each value the first number at which it can be had.

The element of a local tie is never read from storage: each pass that needs it *pulls in* the jobs
that make it, also those that reduce the pass's own dim. See NOTE [Ties].
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from ..._jaxpr.graph import Op, Value, flood
from ..analysis.regions import Region
from ..analysis.ties import Ties
from ..ir.jobs import Dim, Job, Sizes, Tensor, extent, flat
from ..ir.loops import Pass


class Rules(NamedTuple):
    """What holds for the passes of one region."""

    order: Sequence[Dim]
    """A sink is cut along the first of these that it can be."""
    may_hold: Callable[[Tensor], bool]
    """Whether a computed tensor may be made whole, for a pass along a dim that it lacks."""
    strict: Collection[Value]
    """A pass computes these only from what was stored before it, so all passes get equal bits."""
    online: Mapping[Job, Job]
    """For each sum of a softmax, a job that does not wait for the maximum."""
    unrolled: frozenset[Dim] | None = None
    """If set, the passes are sweeps, which cut none of these. A sink is cut where it reduces."""
    ties: Ties | None = None
    """The region's ties, if they are local."""
    isolated: Collection[Value] = ()
    """The values that a tile writes out once, for all their readers."""
    merges: bool = False
    """Whether a pass pulls in whatever it would otherwise wait for, and not only what it must."""
    fused_totals: float = inf
    """A sweep with more totals stores what they share. So that this is stored once, all such sinks
    are cut along the first dim, whichever they reduce."""

    @property
    def local(self) -> Collection[tuple[Op, Value]]:
        """Each of these operations needs this operand from its own pass."""
        return self.ties.local if self.ties else ()


class _Reach(NamedTuple):
    """What is known of a computed tensor and all the computed tensors behind it."""

    settled: float
    """From this pass on, all that they read is stored."""
    dims: frozenset[Dim]
    may_hold: bool


class Ordering:
    """Orders `steps`, which are in program order, inside a tile of these `sizes` or outside any.

    Attributes:
        blockers: For each sink or virtual value that no dim suits, a value that stands in the way,
            and whether that is for a local tie.
        delayed: The strict values that could be had sooner if they were not strict.
    """

    def __init__(
        self,
        steps: Sequence[Op | Job],
        sinks: Collection[Job],
        is_computed: Callable[[Tensor], bool],
        rules: Mapping[Region, Rules],
        sizes: Sizes,
    ) -> None:
        self._is_computed, self._rules, self._sizes = is_computed, rules, sizes
        self._sinks = sinks
        self.blockers: defaultdict[Region, dict[Value, bool]] = defaultdict(dict)
        self.delayed: set[Value] = set()
        self._stored: defaultdict[Value, float] = defaultdict(int)
        """From which pass on a value is stored."""
        self._inside: dict[Tensor, dict[Dim, float]] = {}
        """From which pass on a tile along each dim can make a tensor."""
        self._reach: dict[Tensor, _Reach] = {}
        self._makers: dict[Tensor, Job] = {}
        self._pullable = {x: job for job in steps if isinstance(job, Job) for x in job.results}
        self._pulled: dict[tuple[Tensor, Dim], float] = {}
        """From which pass on a pass along a dim can pull a tensor in."""
        self._places = {x: place for place, x in enumerate(self._pullable)}
        self._plain: defaultdict[float, list[Op | Job]] = defaultdict(list)
        self._passes: defaultdict[float, dict[tuple[Dim, bool], list[Job]]] = defaultdict(dict)
        for step in steps:
            if isinstance(step, Op):
                self._add_plain(step)
            elif step in sinks:
                self._add_sink(step)
            else:
                self._add_inner(step)
                if sizes and not is_computed(step.results[0]):
                    self._add_plain(step)

    def _when(self, x: Tensor, dim: Dim) -> float:
        inside = self._inside.get(x, {}).get(dim, inf)
        if not self._is_computed(x):
            return min(inside, self._stored[x.value])
        reach = self._reach[x]
        return reach.settled if reach.may_hold and dim not in reach.dims else inside

    def _local(self, job: Job) -> set[Tensor]:
        """The operands that it has to pull in."""
        if not (reads := self._rules[job.region].local):
            return set()
        parts = ((part.op, x) for part in job.parts for x in part.operands)
        return {x for op, x in parts if (op, x.value) in reads and not self._is_computed(x)}

    def _ready(self, job: Job, dim: Dim, pulls: bool = True) -> float:
        if dim in job.whole or dim in self._sizes:
            return inf
        local = self._local(job) if pulls else ()

        def when(x: Tensor) -> float:
            if x in local:
                return self._when_pulled(x, dim)
            may_pull = pulls and self._rules[job.region].merges and not self._is_computed(x)
            return min(self._when(x, dim), self._when_pulled(x, dim) if may_pull else inf)

        return max(map(when, job.operands), default=0)

    def _when_pulled(self, x: Tensor, dim: Dim) -> float:
        if (x, dim) not in self._pulled:
            job = self._pullable.get(x)
            self._pulled[x, dim] = self._ready(self._form(job, dim), dim) if job else inf
        return self._pulled[x, dim]

    def _form(self, job: Job, dim: Dim) -> Job:
        """A sum's online form, if that spares it a pass or a round."""
        rules = self._rules[job.region]
        online = rules.online.get(job)
        if not (online and dim in job.reduced and self._sizes.keys().isdisjoint(job.reduced)):
            return job
        return online if rules.local else min(job, online, key=lambda x: self._ready(x, dim))

    def _register(self, job: Job, inside: dict[Dim, float]) -> None:
        for x in job.results:
            self._makers[x], self._inside[x] = job, inside

    def _add_plain(self, step: Op | Job) -> None:
        number = max((self._stored[x] for x in _values(step.operands)), default=0)
        self._plain[number].append(step)
        for value in _values(step.results):
            self._stored[value] = max(self._stored[value], number)

    def _add_inner(self, job: Job) -> None:
        rules, result = self._rules[job.region], job.results[0]
        inside = {dim: self._ready(job, dim, self._is_computed(result)) for dim in result.dims}
        if self._is_computed(result):
            behind = [self._reach[x] for x in job.operands if self._is_computed(x)]
            stored = (self._stored[x.value] for x in job.operands if not self._is_computed(x))
            reach = _Reach(
                max((0, *stored, *(x.settled for x in behind))),
                frozenset(job.dims).union(*(x.dims for x in behind)),
                all(map(rules.may_hold, job.results))
                and all(x.may_hold for x in behind)
                and not self._local(job),
            )
            self._reach |= dict.fromkeys(job.results, reach)
            if not reach.may_hold and min(inside.values(), default=inf) == inf:
                self._block(job)
                inside = dict.fromkeys(inside, reach.settled)  # to go on, and find the others too
            strict = [x.value for x in job.results if x.value in rules.strict]
            if strict and min(inside.values(), default=inf) < reach.settled:
                self.delayed.update(strict)
                inside = {dim: max(number, reach.settled) for dim, number in inside.items()}
        self._register(job, inside)

    def _add_sink(self, job: Job) -> None:
        rules = self._rules[job.region]
        large = _large_dims(job, self._is_computed)
        is_swept = False
        if rules.unrolled is not None:
            large -= rules.unrolled
            is_swept = not large.isdisjoint(job.reduced)
            totals = extent(rules.unrolled.intersection(job.results[0].dims), {})
            large = (
                large.intersection(job.reduced)
                if is_swept and totals <= rules.fused_totals
                else large
            )
        dim = next((x for x in rules.order if x in large and self._ready(job, x) < inf), None)
        if dim is None:
            self._block(job)
            return
        job = self._form(job, dim)
        number = self._ready(job, dim)
        self._passes[number].setdefault((dim, is_swept), []).append(job)
        self._register(job, {} if is_swept or dim in job.reduced else {dim: number})
        for x in job.results:
            self._stored[x.value] = max(self._stored[x.value], number + 1)

    def _block(self, job: Job) -> None:
        virtual = [x for x in job.op.operands if x in job.region.values] or job.op.results
        smallest = min(virtual, key=lambda x: x.var.aval.size)
        self.blockers[job.region][smallest] = bool(self._local(job))

    def steps(self, outputs: Iterable[Value]) -> list[Op | Job | Pass]:
        """Those that `outputs` need, in order."""
        wanted, steps = set(outputs), list[Op | Job | Pass]()
        for number in sorted(self._plain.keys() | self._passes.keys(), reverse=True):
            for (dim, _), sinks in reversed(self._passes[number].items()):
                if sinks := [job for job in sinks if not wanted.isdisjoint(_values(job.results))]:
                    steps.append(self._pass(dim, number, sinks, wanted))
            for step in reversed(self._plain[number]):
                if not wanted.isdisjoint(_values(step.results)):
                    wanted.update(_values(step.operands))
                    steps.append(step)
        return steps[::-1]

    def _pass(self, dim: Dim, number: float, sinks: list[Job], wanted: set[Value]) -> Pass:
        """The pass that serves `sinks`. The stored values that it reads are added to `wanted`."""

        def makers(step: tuple[Job, bool]) -> Iterable[tuple[Job, bool]]:
            """The jobs that make its operands, each with whether that pulls its own in."""
            job, pulls = step
            local = self._local(job) if pulls else ()
            for x in job.operands:
                if x in self._pullable and (x in local or self._when(x, dim) > number):
                    yield self._form(self._pullable[x], dim), True
                elif self._is_computed(x) or self._stored[x.value] > number:
                    yield self._makers[x], self._is_computed(x) or self._makers[x] in self._sinks
                else:
                    wanted.add(x.value)

        found = {job for job, _ in flood(((job, True) for job in sinks), makers)}
        jobs = sorted(found, key=lambda job: self._places[job.results[0]])
        return Pass(dim, tuple(jobs), tuple(sinks))


def _values(arrays: Iterable[Value | Tensor]) -> list[Value]:
    return [x.value if isinstance(x, Tensor) else x for x in arrays]


def _large_dims(job: Job, is_computed: Callable[[Tensor], bool]) -> set[Dim]:
    """The dims of its virtual operands, along which cutting it saves memory."""
    seen = zip(job.op.operands, job.seen, strict=True)
    dims = {dim for x, axes in seen if x in job.region.values for dim in flat(axes)}
    return dims.union(*(x.dims for x in job.operands if is_computed(x))).intersection(job.dims)
