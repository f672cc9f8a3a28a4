"""The ways to tile one region, and what each of them costs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from math import inf, prod
from typing import Any, NamedTuple, TypeAlias

from ..._arrays.operands import is_narrow
from ..._cpu.tiles import LARGE_BYTES
from ..._jaxpr.graph import Value, flood
from ..._jaxpr.primitives import piece_p
from ..analysis.growth import Growth, is_table
from ..analysis.regions import is_deep_product
from ..analysis.ties import Ties
from ..ir import printer
from ..ir.jobs import Dim, Job, Tensor, behind, extent, flat, makers_in
from ..ir.loops import Nest, Pass, Place, Step, jobs_in, loops_in, places_in
from ..ir.naming import Graph
from ..ir.shards import Sharder
from ..reducers.matches import counting_forms
from ..reducers.softmax import online_forms
from ..report import log
from ..report.decisions import FASTER, LAYER, named, why_uncut
from ..targets.target import MATMUL_ROWS, MAX_PASSES, MINOR, Prices, Target
from . import skips
from .costs import peak_of, work_in
from .kernels import kernels_left_alone
from .ordering import Rules
from .sizing import Sizing, as_loops
from .stock import is_one_kernel, is_stored_for_a_sum, is_streamed, most_alive, work_left_alone
from .sweeps import FUSED_TOTALS, as_reduction, as_sweep, unrolled_in
from .work import Work, priced

MAX_ORDERS = 4
"""So many dims are tried as the outermost."""
MAX_APART = 16
"""With more meetings of local ties, as in an unrolled solver, the passes are always merged. Apart,
each would pull in all before it."""
MANY_FEATURES = 8
"""From so many features on, tiles are also sized by what is stored. Sized by all that they compute,
they would be so small that launches take most of the time."""
SQUARE_FROM = 16
"""With fewer rows in a tile, it may be faster to cut the columns too."""

LAYER_MARGIN = 0.95
"""A layer's tiles do stock JAX's work and gain only memory, so they may take a little longer."""
MAX_SLOWDOWN, HUGE = 1.4, 4
"""Over `Bounds.kept`, so many times as long. Only `HUGE` times that size is worth any time."""

MAX_OPERATIONS = 500
"""The sweeps of a region get as many folds as give XLA about so many operations to compile."""
MAX_COMPILING = 1.35
"""Sweeps that should take more seconds than this to compile are not used."""
SHORTEST = 1e-3
"""Prices are for programs that take more seconds than this. Shorter times all count as close."""

TIED = "meets one of its own elements, and no single loop over tiles can hold both"
UNORDERED = "meets one of its own elements, and comes from a scatter that adds in no fixed order"
SAVES_LITTLE = "would save less than the float32 total of its gradient takes; pass `max_bytes`"
FEEDER = "is needed whole by each tile of a larger array"
ITERATED = f"is needed in over {MAX_PASSES} passes, and is faster stored"


Loops: TypeAlias = dict[Pass, tuple[Step, ...]]


class Choice(NamedTuple):
    outermost: int = 0
    """Which of the region's dims is tried first."""
    local: bool = False
    """Whether ties are local even if they are repeatable, which may spare a pass."""
    merges: bool = False
    """As in `Rules`. In sweeps, whether a count of matches runs along with their extreme."""
    sweeps: bool = False


class Flaws(NamedTuple):
    """Of two candidates, the one with the lesser flaws is the better, whatever their prices."""

    is_blocked: bool = False
    """Whether it has no loops at all."""
    stores: bool = False
    """Whether it needs some virtual values to be stored first."""
    excess: float = 0
    """By how many bytes it is over its bounds."""


class Candidate(NamedTuple):
    """One way to run a region. Without a `choice`, it is left as stock JAX has it."""

    choice: Choice | None
    nests: Mapping[Pass, Nest]
    flaws: Flaws
    to_store: Mapping[Value, str]
    """The values that must be stored after all, and why."""
    seconds: float = inf
    tie_break: float = inf
    saves_little: bool = False
    """Whether its float32 totals take more memory than its tiles save."""
    on_each: Sequence[float] = ()
    """Its seconds on each of the machines that the prices come from."""

    def __repr__(self) -> str:
        if self.flaws.is_blocked:
            return "no loops"
        loops = " and ".join(printer.outline(nest.steps) for nest in self.nests.values())
        words = [f"{loops or 'as stock JAX'}: {self.seconds:.3g} s, then {self.tie_break:.3g}"]
        words += [f"{self.flaws.excess:.3g} bytes over its bounds"] if self.flaws.excess else []
        return ", ".join([*words, *(f"stores {named(x)}" for x in self.to_store)])


def cheapest(candidates: Sequence[Candidate], prices: Prices) -> Candidate:
    """Of those with the least flaws and about the least time, the first by the tie-break.

    But one that loses the tie-break by under 2%, and is over a tenth faster, is taken after all.
    """
    flaws, seconds = min((x.flaws, x.seconds) for x in candidates)
    most = prices.resolution * max(seconds, SHORTEST)
    close = [x for x in candidates if x.flaws == flaws and x.seconds <= most]
    best = min(close, key=lambda x: x.tie_break)
    other = min((x for x in close if x.tie_break <= 1.02 * best.tie_break), key=lambda x: x.seconds)
    return other if 1.1 * max(other.seconds, SHORTEST) < best.seconds else best


class Tiler:
    """Makes the candidates for the region of `graph`."""

    def __init__(self, graph: Graph, found: Growth, target: Target, ties: Ties) -> None:
        self.graph, self.region = graph, graph.region
        self.target, self._bounds, self._found, self._ties = target, target.bounds, found, ties
        self._tile = self.region.tile_bytes(target.bounds)
        compared = () if target.spares_traffic else ties.compared
        self._isolated = graph.behind({*compared, *ties.unrepeatable})
        self.tied = graph.behind(ties.values) | self._isolated
        self._written: Collection[Value] | None = None
        if not target.has_kernel_library:
            self._written = self.region.written(target.spares_traffic) | self._isolated
        self._online = online_forms(graph.jobs, graph.sinks)
        self._masked = cache(partial(skips.masked, meetings=ties.meetings, target=target))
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
            forms = dict(counting_forms(self.graph.jobs, self.graph.sinks) if choice.merges else ())
            rules = Rules(order, self._may_hold, self.tied, forms, self._unrolled)
            return rules if self.target.has_lanes else rules._replace(fused_totals=FUSED_TOTALS)
        first = self._dims[choice.outermost :][:1]
        order = list(dict.fromkeys((*first, *self._dims)))
        if not self._is_local(choice):
            return Rules(order, self._may_hold, self.tied, self._online, isolated=self._isolated)
        merges = choice.merges or len(self._ties.meetings) > MAX_APART
        needs = self._ties, self._isolated | self._tile_inputs, merges
        return Rules(order, self._may_hold, (), self._online, None, *needs)

    def _is_local(self, choice: Choice) -> bool:
        return choice.local or bool(self._ties.unrepeatable)

    def _may_hold(self, x: Tensor) -> bool:
        return x.value not in self.region.values or x.nbytes({}) <= self._tile

    def best(
        self, choice: Choice, passes: Sequence[Pass], blockers: Mapping[Value, bool]
    ) -> Candidate:
        """The best candidate for these `passes`. `blockers` is as in `Ordering`."""
        if blockers:
            reasons = {x: TIED if is_tied else why_uncut(x) for x, is_tied in blockers.items()}
            to_store = dict.fromkeys(self._feeders(), FEEDER) or reasons
            return self._told(Candidate(choice, {}, Flaws(is_blocked=True), to_store))
        best = self._sized(passes, self.rules(choice), choice)
        feeders = dict.fromkeys(self._feeders(), FEEDER) if best.flaws.excess else {}
        # Unless these are stored, tiles can be cut only along a short axis that all values have.
        is_worth_it = 0 < MINOR * sum(x.footprint for x in feeders) < best.flaws.excess < inf
        return best._replace(to_store=feeders) if is_worth_it and not best.to_store else best

    def for_shards(self, chosen: Candidate, passes: Sequence[Pass], sharder: Sharder) -> Candidate:
        """Some `passes` of `chosen`, sized for what one device has of them."""
        assert chosen.choice
        return self._sized(sharder(passes), sharder(self.rules(chosen.choice)), chosen.choice)

    def _sized(self, passes: Sequence[Pass], rules: Rules, choice: Choice) -> Candidate:
        if rules.unrolled is not None:
            swept = partial(as_sweep, operations=MAX_OPERATIONS // max(len(passes), 2))
            sized: Any = swept if self.target.has_lanes else as_reduction
            sized = partial(sized, unrolled=rules.unrolled, tile=self._tile)
            loops = {each: sized(each, {}) for each in passes}
            to_store = dict.fromkeys(self._iterated(loops), ITERATED)
            if self._bounds.are_defaults:
                to_store |= dict.fromkeys(self._found.layers & self.region.values, LAYER)
            price = partial(self._priced, choice, rules=rules, to_store=to_store, excess=0)
            ways = partial(skips.in_sweeps, swept=sized, target=self.target)
            return self._skipping(price(loops), ways, price)
        candidates: dict[Hashable, Candidate] = {}
        for sizing in self._sizings():
            if sizing.matmul_rows > 1 or all(any(x.flaws) for x in candidates.values()):
                loops = as_loops(passes, rules, sizing, {})
                if (key := tuple(loops.values())) not in candidates or any(candidates[key].flaws):
                    candidates[key] = self._judged(choice, loops, rules, sizing)
        best, sizing = (
            cheapest(list(candidates.values()), self.target.prices),
            next(self._sizings()),
        )
        if self._bounds.taller and self._written is not None:
            sizing = sizing._replace(written=self._written)
        price = partial(self._judged, choice, rules=rules, sizing=sizing)
        return self._skipping(best, partial(skips.in_tiles, sizing=sizing), price)

    def _skipping(
        self, plain: Candidate, ways: Callable[..., Any], price: Callable[[Loops], Candidate]
    ) -> Candidate:
        """`plain`, but where it is faster, with loops that leave out what a mask hides."""
        nests, is_swept = {**plain.nests}, bool(plain.choice and plain.choice.sweeps)
        for each, nest in plain.nests.items():
            if found := self._masked(each, is_swept=is_swept):
                alone = price({each: nest.steps})
                widths = min(2 + int(alone.seconds / SHORTEST), skips.MAX_WIDTHS)
                every = [alone, *(price({each: x}) for x in ways(found, widths=widths))]
                nests[each] = min(every, key=lambda x: (x.flaws.excess, x.seconds)).nests[each]
        if all(nests[each].steps is nest.steps for each, nest in plain.nests.items()):
            return plain
        new = price({each: nest.steps for each, nest in nests.items()})
        return min(plain, new, key=lambda x: (x.flaws, x.seconds))

    def _priced(
        self, choice: Choice, loops: Loops, rules: Rules, to_store: dict[Value, str], excess: float
    ) -> Candidate:
        rounded, prices = self._ties.rounded, self.target.prices
        nests = {each: Nest(self.region, x, rules.isolated, rounded) for each, x in loops.items()}
        work = Work(float)
        for nest in nests.values():
            own = work_in(nest._replace(steps=skips.narrowed(nest.steps)), self.target)
            for kind, amount in (*own.items(), *skips.gathering(nest.steps).items()):
                work[kind] += amount
        if self._written is not None and rules.unrolled is None:
            work["held byte"] = _peak(loops, self._written)
        excess = inf if 1e-9 * priced(work, prices.compiling) > MAX_COMPILING else excess
        flaws = Flaws(False, bool(to_store), excess)
        return self._told(Candidate(choice, nests, flaws, to_store), work)

    def _told(self, candidate: Candidate, work: Work | None = None, share: float = 1) -> Candidate:
        """Logs `candidate`, and gives it the price of this `share` of its `work`."""
        if work is not None:
            prices = self.target.prices
            running, second = (share * priced(work, x) for x in prices[:2])
            each = [1e-9 * share * priced(work, x) for x in prices.machines or [prices.running]]
            candidate = candidate._replace(seconds=1e-9 * running, tie_break=second, on_each=each)
        log.logger.debug("candidate for %s: %s", named(self.region.largest), candidate)
        return candidate

    def why_alone(self, candidate: Candidate, share: float = 1) -> str | None:
        """Why stock JAX is the better candidate, on a device with this `share` of the region."""
        bounds, region, target = self._bounds, self.region, self.target
        held, most = share * region.largest.footprint, bounds.kept
        if target.has_kernel_library:
            work = work_left_alone(region)
            if bounds.least < bounds.kept:  # else all over the bounds is tiled, whatever XLA does
                held = 0 if is_streamed(region) else held
                most = bounds.room if is_stored_for_a_sum(region) else most
        else:
            work = kernels_left_alone(self.graph, target)
            if bounds.are_defaults and region.written():
                together = most_alive(region.written(), lambda x: x.nbytes)
                held = share * max(together, *(x.footprint for x in region.written()))
            is_kept = is_deep_product(region.largest) and region.largest.nbytes <= bounds.residuals
            if is_kept and min((x.share for x in candidate.nests.values()), default=1) > 1 / 2:
                # Tiles would cost another matmul, which only the memory can justify.
                least = round(share * bounds.residuals)  # stock JAX holds a little more
                return FASTER if least < bounds.together < inf else None
        stock = self._told(Candidate(None, {}, Flaws(excess=max(held - most, 0)), {}), work, share)
        cached, fresh, large = target.prices.margins
        margin = large if held >= LARGE_BYTES and not is_one_kernel(region) else fresh
        margin = margin if "fresh memory" in work else cached
        is_due = any(stock.flaws)
        if bounds.are_defaults and not self._found.layers.isdisjoint(region.values):
            is_dear = held <= HUGE * most and candidate.seconds > MAX_SLOWDOWN * stock.seconds
            if any(x.nbytes >= region.largest.nbytes for x in self._stored_beside()):
                is_due = False
            elif not target.has_kernel_library:
                is_due, margin = is_due and not is_dear, LAYER_MARGIN
        if candidate.saves_little:
            return SAVES_LITTLE
        times = zip(candidate.on_each or [inf], stock.on_each, strict=False)
        return None if is_due or all(margin * own <= its for own, its in times) else FASTER

    def _stored_beside(self) -> Iterator[Value]:
        """What its tiles read from memory. XLA might have stored less, and fused the rest."""
        return (x.value for job in self.graph.jobs for x in job.operands if not x.computed)

    def _feeders(self) -> Iterator[Value]:
        """The large virtual values that each tile needs whole, as `f(y)` in `x[:, None] - f(y)`."""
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
            yield Sizing(tile, room, rows, 1, target, self._written)
        sizes = [x.size for x in self._written or ()] if self._bounds.taller else []
        is_lean = sizes and (costly or MANY_FEATURES * min(sizes) <= self.region.largest.size)
        is_lean = is_lean or (sizes and any(op.primitive is piece_p for op in self.region.ops))
        for most in (tile, 2 * tile) if is_lean else ():
            yield Sizing(most, most, MATMUL_ROWS, 1, target, self._written)
        yield Sizing(tile, tile, MATMUL_ROWS, SQUARE_FROM, target)
        yield Sizing(tile, tile, 1, 1, target)  # only for a bound too tight for the others

    def _judged(self, choice: Choice, loops: Loops, rules: Rules, sizing: Sizing) -> Candidate:
        to_store = self._broken_ties(loops) if self._is_local(choice) else {}
        places = [x for each in loops.values() for x in places_in(each) if isinstance(x.step, Job)]
        layers = defaultdict[Value, float](float)
        """How often each element of a layer's result is computed."""
        for job, sizes, runs, _ in places:
            if (x := job.results[0].value) in self._found.layers:
                layers[x] += runs / prod(dim.tiles(sizes[dim]) for dim in job.dims if dim in sizes)
        if self._bounds.are_defaults:
            to_store |= {x: LAYER for x, times in layers.items() if times > 1.5}
        to_store |= dict.fromkeys(self._iterated(loops), ITERATED)
        bounds, largest = self._bounds, self.region.largest
        room = sizing.room if sizing.matmul_rows > MATMUL_ROWS else bounds.room
        excess = max(_peak(loops, sizing.written) - room, 0)
        shortfall = _shortfall(places, largest) if self.target.charges_for_totals else 0
        if shortfall and bounds.are_defaults and not bounds.residuals and _totals(places):
            return self._priced(choice, loops, rules, to_store, excess)._replace(saves_little=True)
        if layers and self.target.charges_for_totals and not bounds.are_defaults:
            excess += _held_beside(loops, places, largest)
        return self._priced(choice, loops, rules, to_store, excess + shortfall)

    @cached_property
    def _tile_inputs(self) -> set[Value]:
        """The small values behind the tied ones. A tile may compute these too, as a row's mean."""
        makers = makers_in(job for job in self.graph.jobs if job.results[0].computed)
        tied = (x for x in makers if x.value in self.tied)
        return {x.value for x in behind(tied, makers) if not x.computed}

    @cached_property
    def _named_twice(self) -> list[Value]:
        """The values that a meeting and its pick need in different tiles, as `d` in `d == m[i]`."""
        makers, values = makers_in(self.graph.jobs), list[Value]()
        for job in (job for job in self.graph.jobs if job.op in self._ties.meetings):
            elements = {x for x in job.operands if (job.op, x.value) in self._ties.local}
            picked, met = (behind(xs, makers) for xs in (elements, set(job.operands) - elements))
            values += {x.value for x in picked - met} & {x.value for x in met - picked}
        return [x for x in values if x in self._ties.unrepeatable]

    def _broken_ties(self, loops: Loops) -> dict[Value, str]:
        """The values whose local ties these `loops` cannot hold, each with the reason."""
        every = [x for steps in loops.values() for x in loops_in(steps)]
        bodies = [{job.op for job in loop.jobs} for loop in every]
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
        small = [x for x in full if x.dtype != bool and x.footprint <= self._bounds.kept]
        read = [x for x in small if not often.issuperset(x.readers)]
        # Once the matrix is stored, what it is made of is not needed so often any more.
        sources = (y for x in read for y in x.made_from)
        before = flood(sources, lambda x: self.region.values.intersection(x.made_from))
        return [x for x in read if x not in before]


def _peak(loops: Loops, written: Collection[Value] | None) -> int:
    widest = (skips.narrowed(steps, widest=True) for steps in loops.values())
    return max((peak_of(steps, {}, written) for steps in widest), default=0)


def _totals(places: Sequence[Place]) -> int:
    """The bytes of the float32 totals that stand for 16-bit results."""
    first = {x.value: (job, sizes) for job, sizes, *_ in reversed(places) for x in job.results}
    return sum(
        4 * extent(job.results[0].dims, {})
        for x, (job, sizes) in first.items()
        if is_narrow(x.dtype) and not sizes.keys().isdisjoint(job.reduced)
    )


def _held_beside(passes: Collection[Pass], places: Sequence[Place], largest: Value) -> int:
    """The totals, and the results that several passes store, in whole quarters of `largest`.

    For a layer these can be most of what its tiles save. Less is not worth a slower candidate.
    """
    results = (x for each in passes for job in each.sinks for x in job.results)
    held = _totals(places) + (len(passes) > 1) * sum(x.value.nbytes for x in results)
    return held - held % max(largest.nbytes // 4, 1)


def _shortfall(places: Sequence[Place], largest: Value) -> int:
    """By how many bytes the tiles fail to save memory.

    They spare the rest of the `largest` array, but each 16-bit sum across tiles needs a float32
    total. That of a wide layer's gradient can be larger than a small batch's logits.
    """
    totals = _totals(places)
    made = ((x, sizes) for job, sizes, *_ in places for x in job.results if x.value is largest)
    return max([0, *(max(totals, 1) - x.nbytes({}) + x.nbytes(sizes) for x, sizes in made)])
