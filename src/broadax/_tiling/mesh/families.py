"""Which dims of a nest are split over which mesh axes, and whether its shards are tiled at all.

The shardings are those that the program has without `fast`. On an automatic mesh they come one
nest at a time, and yet all nests that compute one array must agree. So they form a *family*, and
each is shown the shardings of the same few virtual values, its *witnesses*.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from math import prod
from typing import NamedTuple, TypeAlias

from jax import lax

from ..._arrays.operands import is_narrow
from ..._jaxpr.graph import Value, flood
from ..bounds import Bounds
from ..candidates import Candidate, Tiler
from ..costs import cost_left_alone
from ..decisions import Decision, at, named, tiled
from ..dims import Dim, MeshAxes, mesh_axes_of
from ..emit.collectives import has_collective
from ..growth import GROWTH, bytes_of
from ..jobs import Job, Tensor
from ..loops import parts_of
from ..passes import Pass
from ..planner import FASTER, Nest
from ..splits import Split

Spec: TypeAlias = tuple[MeshAxes, ...]
"""For each dim of a tensor, the mesh axes that it is split over."""
Specs: TypeAlias = Mapping[Tensor, Spec | None]
"""`None` stands for a sharding that no `Spec` describes."""
MeshSizes: TypeAlias = Mapping[Hashable, int]

UNEVEN = "is split unevenly over the mesh"
SMALL_SHARDS = "is too small on each device for tiles to pay"


class Sharded(NamedTuple):
    """A nest as each device runs it."""

    nest: Nest
    isolated: Mapping[Value, int]
    shards: Mapping[Tensor, Tensor]
    """What it has of each stored operand and each result."""

    def spec(self, x: Tensor) -> Spec:
        return tuple(dim.mesh_axes for dim in self.shards[x].dims)


def results_of(each: Pass) -> list[Tensor]:
    return [x for job in each.sinks for x in job.results]


def operands_of(each: Pass) -> list[Tensor]:
    """The stored arrays that it reads. One that is read with two sets of dims is there twice."""
    made = {x for job in each.jobs for x in job.results}
    read = (x for job in each.jobs for x in job.operands)
    return list(dict.fromkeys(x for x in read if x not in made and not x.value.is_literal))


def _virtual_in(each: Pass) -> list[Tensor]:
    """Its largest first. A mask of `arange`s is left out, since XLA shards each use of it anew."""
    fed = {x for x in operands_of(each) if x.dims}
    jobs = [part for job in each.jobs for part in parts_of(job)]
    for job in jobs:
        fed.update(() if fed.isdisjoint(job.operands) else job.results)
    virtual = [x for job in jobs for x in job.results if x.value in job.region.values]
    return sorted([x for x in virtual if x in fed] or virtual, key=lambda x: -x.nbytes({}))


def families_of(tiler: Tiler, chosen: Candidate, bounds: Bounds) -> dict[Pass, "Family"]:
    """The layers of a model are not one family for sharing a mask."""
    keys, members = {}, defaultdict(list)
    for each in chosen.loops:
        virtual = _virtual_in(each)
        keys[each] = {x.value for x in virtual if GROWTH * x.nbytes({}) > virtual[0].nbytes({})}
        keys[each] |= tiler.strict.intersection(x.value for job in each.jobs for x in job.results)
        for value in keys[each]:
            members[value].append(each)
    families: dict[Pass, Family] = {}
    for each in chosen.loops:
        if each not in families:
            kin = flood([each], lambda x: (other for key in keys[x] for other in members[key]))
            passes = [x for x in chosen.loops if x in kin]
            families |= dict.fromkeys(passes, Family(tiler, chosen, passes, bounds))
    return families


class Family:
    """The `passes` of a region that compute the same large arrays, in order."""

    def __init__(
        self, tiler: Tiler, chosen: Candidate, passes: Sequence[Pass], bounds: Bounds
    ) -> None:
        self.passes, self._tiler, self._chosen, self._bounds = passes, tiler, chosen, bounds
        self._jobs = list(dict.fromkeys(job for each in passes for job in each.jobs))
        self.witnesses: dict[Pass, list[Tensor]] = {}
        """For each pass, values that have all dims of the virtual values up to there."""
        witnesses: list[Tensor] = []
        for each in passes:
            for x in _virtual_in(each):
                if not {dim for known in witnesses for dim in known.dims}.issuperset(x.dims):
                    witnesses.append(x)
            self.witnesses[each] = list(witnesses)

    def sharded(
        self, each: Pass, specs: Specs, sizes: MeshSizes
    ) -> tuple[Decision, Sharded | None]:
        """`specs` has the witnesses, operands and results of `each`.

        The first witnesses alone decide on the tiles, which are so the same in all passes.
        """
        first = self.witnesses[self.passes[0]]
        over: dict[Dim, MeshAxes] = {}
        obstacle = next(self._assign(over, first, specs, sizes), None)
        split = Split(over, sizes)
        main = split.tensor(first[0])
        candidate = None if obstacle else self._tiler.for_shards(self._chosen, self.passes, split)
        if not candidate or (obstacle := self._drawback(candidate, main, split)):
            return self.left_alone(obstacle), None
        settled = set(over)
        ends = results_of(each), sorted(operands_of(each), key=lambda x: -x.nbytes({}))
        list(self._assign(over, self.witnesses[each], specs, sizes))
        for x in (*ends[0], *ends[1]):
            wishes = dict(over)
            list(self._assign(wishes, [x], specs, sizes))
            over |= {dim: names for dim, names in wishes.items() if names}
        rest = Split({dim: over[dim] for dim in over.keys() - settled}, sizes)
        nests = list(candidate.loops.values())
        nest = Nest(self._tiler.region, tuple(map(rest.step, nests[self.passes.index(each)])))
        shards = {x: rest.tensor(split.tensor(x)) for x in (*ends[0], *ends[1])}
        return tiled(main.value, main.axes, nests), Sharded(nest, candidate.isolated, shards)

    def left_alone(self, reason: str | None) -> Decision:
        main = self.witnesses[self.passes[0]][0]
        return Decision(main.value, [job.op for job in self._jobs], reason)

    def _assign(
        self, over: dict[Dim, MeshAxes], tensors: Iterable[Tensor], specs: Specs, sizes: MeshSizes
    ) -> Iterator[str]:
        """Adds to `over` the dims of `tensors` that it lacks. Says why any has to stay whole."""
        for x in tensors:
            if (spec := specs[x]) is None:
                yield UNEVEN
            for dim, names in zip(x.dims, spec or [()] * len(x.dims), strict=True):
                if dim not in over:
                    jobs = [job for job in self._jobs if dim in job.dims] if names else []
                    taken = {name for job in jobs for d in job.dims for name in over.get(d, ())}
                    names = tuple(takewhile(lambda name: name not in taken, names))  # noqa: B023
                    obstacle = _obstacle(dim, prod(map(sizes.__getitem__, names)), jobs)
                    over[dim] = () if obstacle else names
                    yield from filter(None, [obstacle])

    def _drawback(self, candidate: Candidate, main: Tensor, split: Split) -> str | None:
        """Why these shards are better left alone."""
        region, nbytes = self._tiler.region, main.nbytes({})
        share = nbytes / bytes_of(region.largest)
        if not region.is_large(self._bounds, share):
            return SMALL_SHARDS
        for job in map(split.job, (job for each in self.passes for job in each.sinks)):
            x = job.results[0]  # whose total is in float32
            if mesh_axes_of(job.reduced) and is_narrow(x.value.dtype) and x.nbytes({}) > nbytes:
                return f"is smaller on each device than its total, {named(x.value)}"
        if candidate.rank[-1] > cost_left_alone(region, self._bounds, share):
            return FASTER
        return next(iter(candidate.to_store.values()), None)


def _obstacle(dim: Dim, shards: int, jobs: Iterable[Job]) -> str | None:
    """Why `jobs` cannot run on so many `shards` of `dim`."""
    if dim.size % shards:
        return UNEVEN
    for job in jobs if shards > 1 else ():
        few = job.op.primitive is lax.top_k_p and dim.size < shards * job.op.eqn.params["k"]
        merges = dim in job.reduced
        if dim in job.whole or (merges and (few or not has_collective(job))):
            return f"is sharded along an axis that {at(job.op.eqn)} needs whole"
        if merges and job.results[0].computed:
            return f"is sharded along an axis that {at(job.op.eqn)} sums in each pass"
    return None
