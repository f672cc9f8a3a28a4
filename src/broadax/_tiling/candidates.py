"""The ways to tile one region, and what each of them costs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import inf, prod
from typing import NamedTuple

from .._arrays.operands import is_narrow
from .._cpu.tiles import LARGE_BYTES
from .._jaxpr.graph import Value
from .bounds import MATMUL_ROWS, MAX_PASSES, Bounds
from .costs import cost_of, peak_of
from .decisions import LAYER
from .dims import Dim, Sizes, flat
from .growth import Growth, bytes_of, is_table
from .jobs import Graph, Job, Tensor, extent
from .loops import Sizing, Step, as_loops, placed
from .passes import Pass, Rules
from .softmax import online_forms
from .splits import Split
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
TIED = "is compared with its own elements along two axes, and tiles would round it in two ways"
FEEDER = "is needed whole by each tile of a larger array"
ITERATED = f"is needed in over {MAX_PASSES} passes, and is faster stored"


class Choice(NamedTuple):
    outermost: int = 0
    """Which of the region's dims is tried first."""
    strict: bool = True
    """Whether a tied value waits until all that it is computed from is stored."""
    sweeps: bool = False


class Candidate(NamedTuple):
    """The lesser `rank` is the better."""

    rank: tuple[int, float, float]
    """Whether it needs values stored, the bytes by which a tile is too large, and the cost."""
    loops: dict[Pass, tuple[Step, ...]]
    isolated: dict[Value, int]
    """In how many places each is computed."""
    to_store: dict[Value, str]
    """The values that must be stored after all, and why."""
    choice: Choice
    single: Collection[Value] = ()
    """The tied values that may be computed in one place only."""

    def seconds(self) -> float:
        """On the CPU."""
        return sum(seconds_of(work_in(steps, self.isolated)) for steps in self.loops.values())


class Tiler:
    """Makes the candidates for the region of `graph`. See `ties.py` for `tied` and `isolated`."""

    def __init__(
        self,
        graph: Graph,
        found: Growth,
        bounds: Bounds,
        tied: Collection[Value],
        isolated: Collection[Value],
        unrepeatable: bool,
    ) -> None:
        self.graph, self.region = graph, graph.region
        self._found, self._bounds = found, bounds
        self._tile = self.region.tile_bytes(bounds)
        self._isolated = graph.behind(isolated)
        self.strict = graph.behind(tied) | self._isolated
        self._online = online_forms(graph.jobs, graph.sinks)
        self._dims = self._ranked_dims()
        self._unrolled = unrolled_in(graph) if bounds.on_cpu else None
        self.may_sweep = self._unrolled is not None and not unrepeatable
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
            return Rules(order, self._may_hold, self.strict, {}, self._unrolled)
        first = self._dims[choice.outermost :][:1]
        order = list(dict.fromkeys((*first, *self._dims)))
        return Rules(order, self._may_hold, self.strict if choice.strict else (), self._online)

    def _may_hold(self, x: Tensor) -> bool:
        return x.value not in self.region.values or x.nbytes({}) <= self._tile

    def best(
        self, choice: Choice, passes: Sequence[Pass], blockers: Sequence[Value], delayed: set[Value]
    ) -> Candidate:
        """Of the ways to size `passes`. `delayed` has the values that a strict choice delays."""
        if blockers:
            to_store = dict.fromkeys(self._feeders(), FEEDER) or dict.fromkeys(blockers, NO_AXIS)
            return Candidate((2, 0, 0), {}, {}, to_store, choice)
        single = set() if choice.strict else delayed & self.strict
        return self._sized(passes, self.rules(choice), choice, single)

    def for_shards(self, chosen: Candidate, passes: Sequence[Pass], split: Split) -> Candidate:
        """Some `passes` of `chosen`, sized for what one device has of them."""
        order, may_hold, _, online, unrolled = self.rules(chosen.choice)
        online = {split.job(job): split.job(form) for job, form in online.items()}
        rules = Rules(
            split.dims(order), may_hold, (), online, unrolled and frozenset(split.dims(unrolled))
        )
        return self._sized(list(map(split.of_pass, passes)), rules, chosen.choice, chosen.single)

    def _sized(
        self, passes: Sequence[Pass], rules: Rules, choice: Choice, single: Collection[Value]
    ) -> Candidate:
        if rules.unrolled is not None:
            budget = MAX_OPERATIONS // max(len(passes), 2)
            loops = {each: as_sweep(each, rules.unrolled, self._tile, budget) for each in passes}
            to_store = dict.fromkeys(self._iterated(loops), ITERATED)
            to_store |= dict.fromkeys(self._found.layers & self.region.values, LAYER)
            excess = inf if sum(map(seconds_to_compile, loops.values())) > MAX_COMPILING else 0
            return Candidate((bool(to_store), excess, 0), loops, {}, to_store, choice)
        rules = rules._replace(strict=self.strict)
        candidates: list[Candidate] = []
        for sizing in self._sizings():
            if sizing.matmul_rows > 1 or min(x.rank[:2] for x in candidates) > (0, 0):
                candidates.append(self._judged(as_loops(passes, rules, sizing, {}), choice, single))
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
        tile, platform = self._tile, (self._bounds.adds_in_place, self._bounds.on_cpu)
        costly = self.region.has_costly_matmul
        yield Sizing(tile, self._bounds.room if costly else tile, MATMUL_ROWS, 1, *platform)
        for rows, room in self._bounds.taller if costly else ():
            yield Sizing(tile, room, rows, 1, *platform)
        yield Sizing(tile, tile, MATMUL_ROWS, SQUARE_FROM, *platform)
        yield Sizing(tile, tile, 1, 1, *platform)  # only for a bound too tight for the others

    def _judged(
        self, loops: dict[Pass, tuple[Step, ...]], choice: Choice, single: Collection[Value]
    ) -> Candidate:
        places: defaultdict[Value, list[tuple[Job, Sizes]]] = defaultdict(list)
        for steps in loops.values():
            for job, sizes in placed(steps, {}):
                for x in job.results:
                    places[x.value].append((job, sizes))
        isolated = {x: len(places[x]) for x in self._isolated.union(single) if x in places}
        to_store = {x: TIED for x in isolated if not _is_alike(places[x], x in single)}
        layers = self._found.layers & places.keys()
        to_store |= {x: LAYER for x in layers if sum(map(_repeats, places[x])) > 1}
        to_store |= dict.fromkeys(self._iterated(loops), ITERATED)
        peak = max((peak_of(steps, {}) for steps in loops.values()), default=0)
        cost = sum(cost_of(steps, self._bounds, {}) for steps in loops.values())
        excess = max(peak - self._bounds.room, 0)
        if not self._bounds.on_cpu:  # where nothing else weighs tiles against leaving it alone
            excess += _shortfall(places, self.region.largest)
        return Candidate((bool(to_store), excess, cost), loops, isolated, to_store, choice, single)

    def _iterated(self, passes: Collection[Pass]) -> list[Value]:
        """A kernel matrix that an unrolled solver reads in each step is faster stored.

        A mask that all layers of a model share is not.
        """
        uses = Counter(op for each in passes for op in {job.op for job in each.jobs})
        often = {op for op, count in uses.items() if count > MAX_PASSES}
        made = (x for job in self.graph.jobs if job.op in often for x in job.results)
        full = (x.value for x in made if x.dims == flat(x.axes) and x.value in self.region.values)
        return [
            x
            for x in full
            if x.dtype != bool and bytes_of(x) <= self._bounds.kept
            if not often.issuperset(x.readers)
        ]


def _repeats(place: tuple[Job, Sizes]) -> int:
    """How often each element of a job's result is computed there."""
    job, sizes = place
    return prod(dim.tiles(block) for dim, block in sizes.items() if dim not in job.dims)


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


def _is_alike(places: Sequence[tuple[Job, Sizes]], once: bool) -> bool:
    """Whether a value is computed in one place, or else in the same tiles wherever it is."""
    tiles = {
        tuple(tuple(sizes.get(dim) for dim in axis) for axis in job.results[0].axes)
        for job, sizes in places
    }
    merged = any(not sizes.keys().isdisjoint(job.reduced) for job, sizes in places)
    return len(places) == 1 or not (once or merged or len(tiles) > 1)
