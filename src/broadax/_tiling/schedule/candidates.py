"""The ways to tile one region, and what each of them costs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from math import inf, prod
from typing import NamedTuple

from ..._arrays.operands import is_narrow
from ..._cpu.tiles import LARGE_BYTES
from ..._jaxpr.graph import Op, Value, flood
from ..analysis.growth import Growth, is_table
from ..analysis.ties import Pair
from ..analysis.values import bytes_of, made_from
from ..ir.dims import Dim, Sizes, flat
from ..ir.jobs import Job, Tensor, extent
from ..ir.loops import Nest, Pass, Step, jobs_in, loops_in, placed, places_in
from ..ir.naming import Graph
from ..ir.shards import Sharder
from ..reducers.softmax import online_forms
from ..report.decisions import LAYER
from ..targets.target import MATMUL_ROWS, MAX_PASSES, MINOR, Target
from .costs import cost_of, peak_of
from .ordering import Rules
from .sizing import Sizing, as_loops
from .stock import is_one_kernel, is_stored_for_a_sum, is_streamed, work_left_alone
from .sweeps import as_sweep, unrolled_in
from .work import seconds_of, seconds_to_compile, work_in

MAX_ORDERS = 4
"""So many dims are tried as the outermost."""
SQUARE_FROM = 16
"""With fewer rows in a tile, it may be faster to cut the columns too."""

MARGIN, MARGIN_IF_FRESH, MARGIN_IF_LARGE = 1.75, 1.15, 0.85
"""A region that could be stored is left alone unless tiles should be so many times faster, for the
cost model is rough. The more memory stock JAX would take, the more it is worth to save that."""
MAX_OPERATIONS = 500
"""The sweeps of a region get as many folds as give XLA about so many operations to compile."""
MAX_COMPILING = 1.35
"""Sweeps that should take more seconds than this to compile are not used."""

NO_AXIS = "has no axis that all its steps can be cut along"
TIED = "meets one of its own elements, and no single loop over tiles can hold both"
UNORDERED = "meets one of its own elements, and comes from a scatter that adds in no fixed order"
FEEDER = "is needed whole by each tile of a larger array"
ITERATED = f"is needed in over {MAX_PASSES} passes, and is faster stored"


class Choice(NamedTuple):
    outermost: int = 0
    """Which of the region's dims is tried first."""
    local: bool = False
    """Whether ties are local even if they are repeatable, which may spare a pass."""
    merges: bool = False
    """As in `Rules`."""
    sweeps: bool = False


class Candidate(NamedTuple):
    """The lesser `rank` is the better."""

    rank: tuple[int, float, float]
    """Whether it needs values stored, the bytes by which a tile is too large, and the cost."""
    nests: dict[Pass, Nest]
    to_store: dict[Value, str]
    """The values that must be stored after all, and why."""
    choice: Choice

    @property
    def has_rounds(self) -> bool:
        return any(loop.rounds for x in self.nests.values() for loop in loops_in(x.steps))

    def seconds(self) -> float:
        """On the CPU."""
        return sum(seconds_of(work_in(x.steps, x.isolated)) for x in self.nests.values())


class Ties(NamedTuple):
    """What a region's ties need. See NOTE [Ties]."""

    values: Collection[Value]
    local: Collection[tuple[Op, Value]]
    """As in `Rules`."""
    meetings: Collection[Op]
    pairs: Collection[Pair]
    compared: Collection[Value]
    """These are cheaper to compute once for each tile than in every reader."""
    unrepeatable: Collection[Value]
    unordered: Collection[Value]
    repeat_in_sweeps: bool
    rounded: Collection[Value]


class Tiler:
    """Makes the candidates for the region of `graph`."""

    def __init__(self, graph: Graph, found: Growth, target: Target, ties: Ties) -> None:
        self.graph, self.region = graph, graph.region
        self.target, self._bounds, self._found, self._ties = target, target.bounds, found, ties
        self._tile = self.region.tile_bytes(target.bounds)
        self._isolated = graph.behind({*ties.compared, *ties.unrepeatable})
        self.tied = graph.behind(ties.values) | self._isolated
        self._online = online_forms(graph.jobs, graph.sinks)
        self._dims = self._ranked_dims()
        self._unrolled = unrolled_in(graph) if target.has_sweeps else None
        self.may_sweep = self._unrolled is not None and ties.repeat_in_sweeps
        self.orders = min(len(self._dims), MAX_ORDERS)

    def _ranked_dims(self) -> list[Dim]:
        """Those of the largest value come first, and of these the ones that fewest jobs reduce."""
        jobs, largest = self.graph.jobs, flat(self.graph.usual_axes(self.region.largest))
        lost = Counter(dim for job in jobs for dim in (*job.reduced, *job.whole))
        dims = dict.fromkeys(dim for job in self.graph.sinks for dim in job.dims)
        in_order = dict.fromkeys((*(dim for dim in largest if dim in dims), *dims))
        return sorted(in_order, key=lambda dim: (dim not in largest, lost[dim]))

    def rules(self, choice: Choice) -> Rules:
        if choice.sweeps and self.may_sweep:
            order = sorted(self._dims, key=lambda dim: -dim.size)
            return Rules(order, self._may_hold, self.tied, {}, self._unrolled)
        first = self._dims[choice.outermost :][:1]
        order = list(dict.fromkeys((*first, *self._dims)))
        if not self._is_local(choice):
            return Rules(order, self._may_hold, self.tied, self._online, isolated=self._isolated)
        needs = self._ties.local, self._isolated | self._tile_inputs, choice.merges
        return Rules(order, self._may_hold, (), self._online, None, *needs)

    def _is_local(self, choice: Choice) -> bool:
        return choice.local or bool(self._ties.unrepeatable)

    def _may_hold(self, x: Tensor) -> bool:
        return x.value not in self.region.values or x.nbytes({}) <= self._tile

    def best(
        self, choice: Choice, passes: Sequence[Pass], blockers: Mapping[Value, bool]
    ) -> Candidate:
        """Of the ways to size `passes`. `blockers` is as in `Ordering`."""
        if blockers:
            reasons = {x: TIED if is_tied else NO_AXIS for x, is_tied in blockers.items()}
            to_store = dict.fromkeys(self._feeders(), FEEDER) or reasons
            return Candidate((2, 0, 0), {}, to_store, choice)
        best = self._sized(passes, self.rules(choice), choice)
        _, excess, _ = best.rank
        feeders = dict.fromkeys(self._feeders(), FEEDER) if excess else {}
        # For want of these, the tiles may be cut only along some short axis that all values have.
        if not best.to_store and 0 < MINOR * sum(map(bytes_of, feeders)) < excess < inf:
            return best._replace(to_store=feeders)
        return best

    def for_shards(self, chosen: Candidate, passes: Sequence[Pass], sharder: Sharder) -> Candidate:
        """Some `passes` of `chosen`, sized for what one device has of them."""
        return self._sized(sharder(passes), sharder(self.rules(chosen.choice)), chosen.choice)

    def _sized(self, passes: Sequence[Pass], rules: Rules, choice: Choice) -> Candidate:
        if rules.unrolled is not None:
            budget = MAX_OPERATIONS // max(len(passes), 2)
            loops = {each: as_sweep(each, rules.unrolled, self._tile, budget) for each in passes}
            to_store = dict.fromkeys(self._iterated(loops), ITERATED)
            to_store |= dict.fromkeys(self._found.layers & self.region.values, LAYER)
            excess = inf if sum(map(seconds_to_compile, loops.values())) > MAX_COMPILING else 0
            return Candidate((bool(to_store), excess, 0), self._nests(loops, ()), to_store, choice)
        candidates: list[Candidate] = []
        for sizing in self._sizings():
            if sizing.matmul_rows > 1 or min(x.rank[:2] for x in candidates) > (0, 0):
                room = sizing.room if sizing.matmul_rows > MATMUL_ROWS else self._bounds.room
                candidates.append(self._judged(as_loops(passes, rules, sizing, {}), choice, room))
        return min(candidates, key=lambda candidate: candidate.rank)

    def is_slower(self, candidate: Candidate, share: float = 1) -> bool:
        """Than leaving the region alone, on a device that has this `share` of it."""
        if self._bounds.least == self._bounds.kept:  # the user's bound, or an accelerator's
            return False
        held = 0 if is_streamed(self.region) else share * bytes_of(self.region.largest)
        if held > (self._bounds.room if is_stored_for_a_sum(self.region) else self._bounds.kept):
            return False
        work = work_left_alone(self.region)
        is_large = held >= LARGE_BYTES and not is_one_kernel(self.region)
        margin = MARGIN_IF_LARGE if is_large else MARGIN_IF_FRESH
        margin = margin if "fresh memory" in work else MARGIN
        return margin * candidate.seconds() > share * seconds_of(work)

    def _feeders(self) -> Iterator[Value]:
        """The large virtual values that are paired with the many rows of another array."""
        for job in self.graph.jobs:
            yield from (x.value for x in job.results if is_table(x.value) and not self._may_hold(x))
            for x in job.operands:
                lacks = extent(set(job.results[0].dims).difference(x.dims), {})
                if not (job.whole or self._may_hold(x)) and lacks**2 > extent(x.dims, {}):
                    yield x.value

    def _sizings(self) -> Iterator[Sizing]:
        tile, target = self._tile, self.target
        costly = self.region.has_costly_matmul
        yield Sizing(tile, self._bounds.room if costly else tile, MATMUL_ROWS, 1, target)
        for rows, room in self._bounds.taller if costly else ():
            yield Sizing(tile, room, rows, 1, target)
        yield Sizing(tile, tile, MATMUL_ROWS, SQUARE_FROM, target)
        yield Sizing(tile, tile, 1, 1, target)  # only for a bound too tight for the others

    def _judged(self, loops: dict[Pass, tuple[Step, ...]], choice: Choice, room: int) -> Candidate:
        places: defaultdict[Value, list[tuple[Job, Sizes]]] = defaultdict(list)
        repeats = defaultdict[Value, float](float)
        """How often each element of a value is computed."""
        for steps in loops.values():
            for job, sizes in placed(steps):
                for x in job.results:
                    places[x.value].append((job, sizes))
            for each, sizes, times, _ in places_in(steps):
                for step in each.parts if isinstance(each, Job) else ():
                    tiles = prod(dim.tiles(sizes[dim]) for dim in step.dims if dim in sizes)
                    repeats[step.results[0].value] += times / tiles
        isolated = self.rules(choice).isolated
        to_store = self._broken_ties(loops) if self._is_local(choice) else {}
        to_store |= {x: LAYER for x in self._found.layers & places.keys() if repeats[x] > 1.5}
        to_store |= dict.fromkeys(self._iterated(loops), ITERATED)
        peak = max((peak_of(steps, {}) for steps in loops.values()), default=0)
        cost = sum(cost_of(steps, self.target, {}) for steps in loops.values())
        excess = max(peak - room, 0)
        if self.target.charges_for_totals:
            excess += _shortfall(places, self.region.largest)
        return Candidate(
            (bool(to_store), excess, cost), self._nests(loops, isolated), to_store, choice
        )

    def _nests(
        self, loops: dict[Pass, tuple[Step, ...]], isolated: Collection[Value]
    ) -> dict[Pass, Nest]:
        return {
            each: Nest(self.region, x, isolated, self._ties.rounded) for each, x in loops.items()
        }

    @cached_property
    def _tile_inputs(self) -> set[Value]:
        """The small values behind the tied ones. A tile may compute these too, as a row's mean."""
        makers = {x: job for job in self.graph.jobs for x in job.results if x.computed}
        tied = (x for x in makers if x.value in self.tied)
        behind = flood(tied, lambda x: makers[x].operands if x in makers else ())
        return {x.value for x in behind if not x.computed}

    @cached_property
    def _named_twice(self) -> list[Value]:
        """The values that a meeting and its pick need in different tiles, as `d` in `d == m[i]`."""
        makers = {x: job for job in self.graph.jobs for x in job.results}

        def behind(tensors: Iterable[Tensor]) -> set[Tensor]:
            found = flood(tensors, lambda x: makers[x].operands if x in makers else ())
            return {x for x in found if x.value in self._ties.unrepeatable}

        values: list[Value] = []
        for job in (job for job in self.graph.jobs if job.op in self._ties.meetings):
            elements = {x for x in job.operands if (job.op, x.value) in self._ties.local}
            picked, met = behind(elements), behind(set(job.operands) - elements)
            values += {x.value for x in picked - met} & {x.value for x in met - picked}
        return values

    def _broken_ties(self, loops: dict[Pass, tuple[Step, ...]]) -> dict[Value, str]:
        """The values whose local ties these `loops` cannot hold, each with the reason."""
        every = [x for steps in loops.values() for x in loops_in(steps)]
        bodies = [{job.op for job in loop.body if isinstance(job, Job)} for loop in every]
        broken = {
            value: TIED
            for value, picks in self._ties.pairs
            if picks <= set().union(*bodies) and not any(picks <= body for body in bodies)
        }
        broken |= dict.fromkeys(self._named_twice, TIED)
        for loop in () if self.target.scatters_in_order else every:
            repeated = (job.results[0].value for job in jobs_in([loop]) if loop.lagged)
            broken |= {x: UNORDERED for x in repeated if x in self._ties.unordered}
        return broken

    def _iterated(self, passes: Collection[Pass]) -> list[Value]:
        """A kernel matrix that an unrolled solver reads in each step is faster stored.

        A mask that all layers of a model share is not.
        """
        uses = Counter(op for each in passes for op in {job.op for job in each.jobs})
        often = {op for op, count in uses.items() if count > MAX_PASSES}
        made = (x for job in self.graph.jobs if job.op in often for x in job.results)
        full = (x.value for x in made if x.dims == flat(x.axes) and x.value in self.region.values)
        small = [x for x in full if x.dtype != bool and bytes_of(x) <= self._bounds.kept]
        read = [x for x in small if not often.issuperset(x.readers)]
        # Once the matrix is stored, what it is made of is not needed so often any more.
        sources = (y for x in read for y in made_from(x))
        behind = flood(sources, lambda x: self.region.values.intersection(made_from(x)))
        return [x for x in read if x not in behind]


def _shortfall(places: Mapping[Value, Sequence[tuple[Job, Sizes]]], largest: Value) -> int:
    """By how many bytes the tiles fail to save memory.

    They spare the rest of the `largest` array, but each 16-bit sum across tiles needs a float32
    total. That of a wide layer's gradient can be larger than a small batch's logits.
    """
    totals = sum(
        4 * extent(job.results[0].dims, {})
        for x, ((job, sizes), *_) in places.items()
        if is_narrow(x.dtype) and not sizes.keys().isdisjoint(job.reduced)
    )
    made = ((job.results[0], sizes) for job, sizes in places.get(largest, ()))
    return max([0, *(max(totals, 1) - x.nbytes({}) + x.nbytes(sizes) for x, sizes in made)])
