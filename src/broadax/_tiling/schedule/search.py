"""From a straight-line program to its schedule: plain operations, and loops over tiles.

All of it is done on shapes. `docs/contributing.md` follows one example through.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jax import lax
from jax.extend import core

from ..._jaxpr.graph import Op, Scope, Value, top_of
from ..analysis.crowding import uncrowded
from ..analysis.fusion import may_be_fused_away
from ..analysis.growth import Growth
from ..analysis.regions import Region, needed_whole, regions_of
from ..analysis.repeatable import products_behind, unordered_behind, unrepeatable_behind
from ..analysis.signatures import Signature, signature_of
from ..analysis.ties import local_reads, pairs_of, possibly_tied, ties_of
from ..analysis.values import bytes_of
from ..ir.jobs import Job
from ..ir.loops import Nest, Pass
from ..ir.naming import Graph
from ..options import Setting
from ..report.decisions import FASTER, LAYER, Decision, tiled
from ..targets.target import MINOR, Target
from .candidates import ITERATED, Candidate, Choice, Ties, Tiler
from .ordering import Ordering
from .stock import is_sure_to_be_stored

MAX_TRIES = 4
"""After so many tries to store only what is in the way, a region is left alone. If that is minor
beside the region, it gets so many times more."""
NEARBY = 64
"""A tile may compute what follows from its sinks within so many operations."""

SMALL = "is the result of a matmul, and at this size is faster stored"


class Schedule(NamedTuple):
    scope: Scope
    steps: tuple[Op | Nest, ...]
    decisions: tuple[Decision, ...]
    """One for each region, and for each value that had to be stored."""
    tilings: Mapping[Region, tuple[Tiler, Candidate]]
    """How the nests of each region came about. On a mesh they are sized again, for a shard."""
    target: Target
    """With the bounds that it keeps to."""


def scheduled(flat: core.Jaxpr, setting: Setting, fusible: Collection[int] = ()) -> Schedule:
    """Each try plans all regions, and stores the values that turn out to be in the way."""
    scope, target, devices = top_of(flat), setting.target, setting.devices
    unstored = {scope.inputs[i] for i in fusible}
    signatures = {op: signature for op in scope.ops if (signature := signature_of(op))}
    whole = needed_whole(scope.ops, signatures.__contains__)
    bounds = uncrowded(target.bounds, scope.ops, signatures.__contains__, whole, (), devices or 1)
    target = target._replace(bounds=bounds)
    stored: dict[Value, str] = {}
    dropped: set[Value] = set()
    decisions: list[Decision] = []

    def is_stored(value: Value) -> bool:
        return value in whole or value in stored or value in dropped

    def drop(region: Region, cause: str | Value) -> None:
        dropped.update(region.values)
        decisions.append(Decision(region.largest, region.ops, cause))

    for number in itertools.count(1):
        found = Growth(scope.ops, signatures.__contains__, bounds, is_stored, unstored)
        if devices:  # which the types need not show
            found.lazy.clear()
        regions, kept = [], set(found.kept)
        for region in regions_of(found, bounds.least):
            if cause := _obstacle(region, target, kept, stored):
                drop(region, cause)
            else:
                regions.append(region)
        plan = _Try(scope, signatures, found, regions, target, bool(devices))
        before = len(stored), len(dropped)
        for region, candidate in plan.chosen.items():
            is_minor = MINOR * sum(map(bytes_of, candidate.to_store)) <= bytes_of(region.largest)
            if candidate.to_store and number >= MAX_TRIES * (MAX_TRIES if is_minor else 1):
                drop(region, next(iter(candidate.to_store.values())))
            elif candidate.to_store:
                # Once its layers are stored, the rest of a region may be free of all trouble.
                stored |= dict.fromkeys(found.layers & region.values, LAYER) or candidate.to_store
            elif plan.tilers[region].is_slower(candidate):
                drop(region, FASTER)
        if before == (len(stored), len(dropped)):
            break
    blamed = {x for each in decisions for op in each.ops for x in op.results}
    for value in dict.fromkeys((*stored, *(x for x in found.kept if x in whole))):
        if bytes_of(value) > bounds.least and value not in blamed:
            decisions.append(Decision(value, (), stored.get(value, value)))
    return plan.schedule(scope, decisions, target)


def _obstacle(
    region: Region, target: Target, kept: Collection[Value], stored: Mapping[Value, str]
) -> str | Value | None:
    """Why a region is left alone, whatever its tiles: a reason, or a value that is stored."""
    bounds = target.bounds
    results = (x for op in region.ops if op in region.sinks for x in op.results)
    added = (x for x in results if x in kept and bytes_of(x) > bounds.tile and may_be_fused_away(x))
    if is_sure_to_be_stored(region, target):  # beside which a minor array does not count
        added = (x for x in added if MINOR * bytes_of(x) > bytes_of(region.largest))
    value = region.rival or next((x for x in added if stored.get(x) != ITERATED), None)
    if value is not None:
        return stored.get(value, value)
    return None if region.is_large(bounds) else SMALL


def _nearby(ops: Sequence[Op], regions: Sequence[Region]) -> dict[Value, dict[Region, int]]:
    """For each value, how far it is from a sink of each region. A tile repeats no matmul."""
    starts = {op: {region: 0} for region in regions for op in region.sinks}
    virtual = {x for region in regions for x in region.values}
    distances: dict[Value, dict[Region, int]] = {}
    for op in ops:
        near = starts.get(op, {})
        if not near and op.primitive is not lax.dot_general_p and virtual.isdisjoint(op.results):
            for region, far in (item for x in op.operands for item in distances.get(x, {}).items()):
                if far < near.get(region, NEARBY):
                    near[region] = far + 1
        distances.update(dict.fromkeys(op.results if near else (), near))
    return distances


class _Try:
    """Chooses a candidate for each of `regions`.

    Passes are numbered over the whole program, so each choice is tried on all regions at once.
    """

    def __init__(
        self,
        scope: Scope,
        signatures: Mapping[Op, Signature],
        found: Growth,
        regions: Sequence[Region],
        target: Target,
        on_mesh: bool,
    ) -> None:
        self.steps: Sequence[Op | Job | Pass] = scope.ops
        self.chosen: dict[Region, Candidate] = {}
        self._outputs, self.tilers, self._rounded = (
            scope.outputs,
            dict[Region, Tiler](),
            set[Value](),
        )
        if not regions:
            return
        virtual = {x for region in regions for x in region.values}
        computed = virtual | found.views | found.lazy
        ties = ties_of(scope.ops, virtual, signatures.__contains__)
        pairs = list(pairs_of(scope.ops, virtual))
        tied = {x.value for x in ties} | {x.value for x in pairs}
        self._rounded = products_behind(tied | possibly_tied(scope.ops, virtual), computed)
        sinks = {op for region in regions for op in region.sinks}
        nearby = _nearby(scope.ops, regions)
        for region in regions:

            def is_nearby(value: Value, region: Region = region) -> bool:
                return region in nearby.get(value, ())

            own, values = [tie for tie in ties if tie.value in region.values], tied & region.values
            needs = Ties(
                values,
                {x for tie in own for x in local_reads(tie, virtual, signatures.__contains__)},
                {op for tie in own for op in tie.meetings},
                [pair for pair in pairs if pair.value in values],
                {tie.value for tie in own if tie.compares},
                unrepeatable_behind(values, computed),
                unordered_behind(values, computed),
                not unrepeatable_behind(values, computed, in_sweeps=True),
                self._rounded,
            )
            local = {x for _, x in needs.local if needs.unrepeatable}
            graph = Graph(region, signatures, computed, is_nearby, sinks, local)
            self.tilers[region] = Tiler(graph, found, target, needs)
        graphs = [tiler.graph for tiler in self.tilers.values()]
        plain = (op for op in scope.ops if op not in sinks and virtual.isdisjoint(op.results))
        self._program: list[Op | Job] = [*plain, *(job for graph in graphs for job in graph.jobs)]
        self._program.sort(key=lambda step: (step if isinstance(step, Op) else step.op).number)
        self._sinks = {job for graph in graphs for job in graph.sinks}
        self._delayed: set[Value] = set()
        self._choose(on_mesh)

    def _choose(self, on_mesh: bool) -> None:
        tried: dict[Choice, tuple[list[Op | Job | Pass], dict[Region, Candidate]]] = {}
        orders = range(max(max(tiler.orders for tiler in self.tilers.values()), 1))
        for local in False, True:
            for choice in (Choice(i, local) for i in orders if self._delayed or not local):
                tried[choice] = self._tried(dict.fromkeys(self.tilers, choice))
        for choice, (_, candidates) in list(tried.items()):
            if not any(x.has_rounds for x in candidates.values()):
                continue
            if on_mesh and choice.local:  # each round repeats the collectives, and these need none
                del tried[choice]
            else:  # the rounds may serve other passes too
                merged = choice._replace(merges=True)
                tried[merged] = self._tried(dict.fromkeys(self.tilers, merged))
        best = {x: min(tried, key=lambda choice: tried[choice][1][x].rank) for x in self.tilers}
        if able := [region for region, tiler in self.tilers.items() if tiler.may_sweep]:
            sweeps = Choice(sweeps=True)
            tried[sweeps] = self._tried(dict.fromkeys(self.tilers, sweeps))
            for region in able:
                tiles, sweep = (tried[choice][1][region] for choice in (best[region], sweeps))
                if (*sweep.rank[:2], sweep.seconds()) < (*tiles.rank[:2], tiles.seconds()):
                    best[region] = sweeps
        (first, *others) = set(best.values())
        self.steps, self.chosen = self._tried(best) if others else tried[first]

    def _tried(
        self, choices: Mapping[Region, Choice]
    ) -> tuple[list[Op | Job | Pass], dict[Region, Candidate]]:
        rules = {region: self.tilers[region].rules(choice) for region, choice in choices.items()}
        ordering = Ordering(self._program, self._sinks, lambda x: x.computed, rules, {})
        self._delayed |= ordering.delayed
        steps, passes = ordering.steps(self._outputs), defaultdict(list)
        for step in steps:
            if isinstance(step, Pass):
                passes[step.sinks[0].region].append(step)
        return steps, {
            x: self.tilers[x].best(choice, passes[x], ordering.blockers[x])
            for x, choice in choices.items()
        }

    def schedule(self, scope: Scope, decisions: Sequence[Decision], target: Target) -> Schedule:
        nests = {each: nest for x in self.chosen.values() for each, nest in x.nests.items()}
        steps = tuple(nests[x] if isinstance(x, Pass) else x for x in self.steps)
        tilings = {x: (self.tilers[x], each) for x, each in self.chosen.items() if each.nests}
        made = [
            tiled(x.largest, tiler.graph.usual_axes(x.largest), candidate.nests.values())
            for x, (tiler, candidate) in tilings.items()
        ]
        return Schedule(scope, steps, (*made, *decisions), tilings, target)  # type: ignore[arg-type]
