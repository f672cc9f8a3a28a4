"""Which dims of a nest are split over which mesh axes, and whether its shards are tiled at all.

The shardings are those that the program has without `fast`. On an automatic mesh they come one
nest at a time, and yet all nests that compute one array must agree. So they form a *group*, and
each is shown the shardings of the same few virtual values, its *probes*.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

from ..._arrays.operands import is_narrow
from ..._jaxpr.graph import flood
from ..analysis.rules import GROWTH
from ..ir import verifier
from ..ir.jobs import Dim, Job, MeshAxes, Tensor, extent, flat, mesh_axes_of
from ..ir.loops import Nest, Pass
from ..ir.shards import MeshSizes, Sharder, shards_of
from ..reducers.table import reducer_for
from ..report.decisions import Decision, at, named, tiled
from ..schedule.candidates import Candidate, Tiler

Spec: TypeAlias = tuple[MeshAxes, ...]
"""For each axis of an array, the mesh axes that it is split over."""
Specs: TypeAlias = Mapping[Tensor, Spec | None]
"""`None` stands for a sharding that no `Spec` describes."""

UNEVEN = "is split unevenly over the mesh"
SMALL_SHARDS = "is too small on each device for tiles to pay"


class Sharded(NamedTuple):
    """A nest as each device runs it."""

    nest: Nest
    shards: Mapping[Tensor, Tensor]
    """What it has of each stored operand and each result."""

    def spec(self, x: Tensor) -> Spec:
        return tuple(map(mesh_axes_of, self.shards[x].axes))


def results_of(each: Pass) -> list[Tensor]:
    return [x for job in each.sinks for x in job.results]


def operands_of(each: Pass) -> list[Tensor]:
    """The stored arrays that it reads. One that is read with two sets of dims is there twice."""
    made = {x for job in each.jobs for x in job.results}
    read = (x for job in each.jobs for x in job.operands)
    return list(dict.fromkeys(x for x in read if x not in made and not x.value.is_literal))


def _virtual_in(each: Pass) -> list[Tensor]:
    """Its virtual tensors, largest first, without masks of `arange`s: XLA shards each use anew."""
    fed = {x for x in operands_of(each) if x.dims}
    jobs = [part for job in each.jobs for part in job.parts]
    for job in jobs:
        fed.update(() if fed.isdisjoint(job.operands) else job.results)
    virtual = [x for job in jobs for x in job.results if x.value in job.region.values]
    # One that only repeats a stored array, as the result of `jnp.repeat` does, has no job.
    seen = (pair for job in each.sinks for pair in zip(job.op.operands, job.seen, strict=True))
    repeats = [Tensor(x, axes, flat(axes)) for x, axes in seen if x in jobs[0].region.values]
    best = [x for x in virtual if x in fed] or virtual or repeats
    return sorted(best, key=lambda x: -x.nbytes({}))


def _probes(passes: Sequence[Pass], at_once: bool) -> dict[Pass, list[Tensor]]:
    """For each pass, a few tensors that have all dims of the passes so far, or `at_once` of all."""
    probes: list[Tensor] = []
    shown: set[Any] = set()
    found = {}
    for each in passes:
        for x in _virtual_in(each):
            spec = x.value.var.aval.sharding.spec
            if new := {*x.dims, *([(x.dims, spec)] if any(spec) else [])} - shown:
                probes.append(x)
                shown |= new
        found[each] = probes if at_once else list(probes)
    return found


def groups_of(tiler: Tiler, chosen: Candidate, at_once: bool) -> dict[Pass, "Group"]:
    """The group of each pass. Layers that only share a mask are in different groups.

    With `at_once`, all shardings are known from the start.
    """
    keys, members = {}, defaultdict(list)
    for each in chosen.nests:
        virtual = _virtual_in(each)
        keys[each] = {x.value for x in virtual if GROWTH * x.nbytes({}) > virtual[0].nbytes({})}
        keys[each] |= tiler.tied.intersection(x.value for job in each.jobs for x in job.results)
        for value in keys[each]:
            members[value].append(each)
    groups: dict[Pass, Group] = {}
    for each in chosen.nests:
        if each not in groups:
            kin = flood([each], lambda x: (other for key in keys[x] for other in members[key]))
            probes = _probes([x for x in chosen.nests if x in kin], at_once)
            groups |= dict.fromkeys(probes, Group(tiler, chosen, probes))
    return groups


class Group:
    """The `passes` of a region that compute the same large arrays, and the `probes` of each."""

    def __init__(
        self, tiler: Tiler, chosen: Candidate, probes: Mapping[Pass, list[Tensor]]
    ) -> None:
        self.passes, self.probes = list(probes), probes
        self._tiler, self._chosen = tiler, chosen
        ends = (x for each in self.passes for x in (*operands_of(each), *results_of(each)))
        self._axes = {axis for x in ends for axis in x.axes if len(axis) > 1}
        self._jobs = list(dict.fromkeys(job for each in self.passes for job in each.jobs))

    def shown(self, each: Pass) -> list[Tensor]:
        """The arrays whose shardings `each` must know besides those of its operands and results."""
        first = self.passes[0]
        return list(dict.fromkeys((*self.probes[first], *operands_of(first), *self.probes[each])))

    def arrays(self, each: Pass) -> list[Tensor]:
        return [*self.shown(each), *operands_of(each), *results_of(each)]

    def sharded(
        self, each: Pass, specs: Specs, sizes: MeshSizes
    ) -> tuple[Decision, Sharded | None]:
        """The nest that a device runs for `each`, given the `specs` of its `arrays`, if any.

        The shardings that the first pass is shown decide on the tiles, so all passes get the same.
        """
        first = self.probes[self.passes[0]]
        settled, obstacles = self._extended({}, first, specs, sizes)
        if obstacles:
            return self.left_alone(obstacles[0]), None
        sharder = Sharder(settled, sizes)
        candidate = self._tiler.for_shards(self._chosen, self.passes, sharder)
        main, nests = sharder(first[0]), list(candidate.nests.values())
        gathered = self._gathered(settled, specs, sizes)
        if drawback := self._drawback(candidate, main, sharder, gathered):
            return self.left_alone(drawback), None
        over = settled
        for count in dict.fromkeys(map(len, self.probes.values())):
            over, _ = self._extended(over, self.probes[each][:count], specs, sizes)
        ends = *results_of(each), *sorted(operands_of(each), key=lambda x: -x.nbytes({}))
        over, _ = self._extended(over, ends, specs, sizes)
        rest = Sharder({dim: over[dim] for dim in over.keys() - settled.keys()}, sizes)
        nest, shards = rest(nests[self.passes.index(each)]), {x: rest(sharder(x)) for x in ends}
        verifier.check_nest(nest)
        return tiled(main.value, main.axes, nests), Sharded(nest, shards)

    def left_alone(self, reason: str) -> Decision:
        main = self.probes[self.passes[0]][0]
        return Decision(main.value, [job.op for job in self._jobs], reason)

    def _extended(
        self,
        given: Mapping[Dim, MeshAxes],
        tensors: Sequence[Tensor],
        specs: Specs,
        sizes: MeshSizes,
    ) -> tuple[dict[Dim, MeshAxes], list[str]]:
        """`given` with the other dims of `tensors`, and why any of these has to stay whole.

        A dim is split as in the first tensor that splits it, over axes that its jobs leave free.
        """
        over = {dim: () for x in tensors for dim in x.dims} | dict(given)
        wishes = [_by_dim(x, specs[x], sizes) for x in tensors]
        obstacles = [UNEVEN] * (None in wishes)
        for dim, wish in (item for each in wishes for item in (each or {}).items()):
            if wish and not (dim in given or over[dim]):
                jobs = [job for job in self._jobs if dim in job.dims]
                taken = {name for job in jobs for other in job.dims for name in over.get(other, ())}
                names = tuple(takewhile((set(wish) - taken).__contains__, wish))
                # A shard of an axis is one stretch of it.
                major = (x for axis in self._axes if dim in axis for x in axis[: axis.index(dim)])
                if any(x.size > shards_of(over.get(x, ()), sizes) for x in major):
                    obstacles.append(UNEVEN)
                elif obstacle := _obstacle(dim, shards_of(names, sizes), jobs):
                    obstacles.append(obstacle)
                else:
                    over[dim] = names
        return over, obstacles

    def _gathered(
        self, settled: Mapping[Dim, MeshAxes], specs: Specs, sizes: MeshSizes
    ) -> Iterator[Tensor]:
        """The first pass's operands of which a device needs more than it has."""
        operands = operands_of(self.passes[0])
        sharder = Sharder(self._extended(settled, operands, specs, sizes)[0], sizes)
        for x, shard in zip(operands, map(sharder, operands), strict=True):
            had = tuple(name for names in specs[x] or () for name in names)
            if shards_of(had, sizes) > shards_of(mesh_axes_of(shard.dims), sizes):
                yield shard

    def _drawback(
        self, candidate: Candidate, main: Tensor, sharder: Sharder, gathered: Iterable[Tensor]
    ) -> str | None:
        """Why these shards are better left alone."""
        region, nbytes = self._tiler.region, main.nbytes({})
        share = nbytes / region.largest.footprint
        if not region.is_large(self._tiler.target.bounds, share):
            return SMALL_SHARDS
        for x in gathered:  # XLA may rather move the large array
            if extent(x.dims, {}) > extent(main.dims, {}):
                return f"is smaller on each device than {named(x.value)}, which tiles would gather"
        for job in map(sharder, (job for each in self.passes for job in each.sinks)):
            x = job.results[0]  # whose total is in float32
            if mesh_axes_of(job.reduced) and is_narrow(x.value.dtype) and x.nbytes({}) > nbytes:
                return f"is smaller on each device than its total, {named(x.value)}"
        reasons = self._tiler.why_alone(candidate, share), *candidate.to_store.values()
        return next(filter(None, reasons), None)


def _by_dim(x: Tensor, spec: Spec | None, sizes: MeshSizes) -> dict[Dim, MeshAxes] | None:
    """The mesh axes of each axis go to its factors in turn, if they divide them."""
    if spec is None:
        return None
    over: dict[Dim, MeshAxes] = {}
    for axis, names in zip(x.axes, map(list, spec), strict=True):
        for dim in axis:
            over[dim] = ()
            while names and shards_of(over[dim], sizes) < dim.size:
                over[dim] += (names.pop(0),)
            if dim.size % shards_of(over[dim], sizes):
                return None
    return {dim: over[dim] for dim in x.dims}


def _obstacle(dim: Dim, shards: int, jobs: Iterable[Job]) -> str | None:
    """Why `jobs` cannot run on so many `shards` of `dim`."""
    for job in jobs if shards > 1 else ():
        merges = dim in job.reduced
        if dim in job.whole or (merges and not reducer_for(job).may_merge(dim.size // shards)):
            return f"is sharded along an axis that {at(job.op.eqn)} needs whole"
        if merges and job.results[0].computed:
            return f"is sharded along an axis that {at(job.op.eqn)} would reduce in each pass"
    return None
