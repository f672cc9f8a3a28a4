"""Which dims of a nest are split over which mesh axes, and whether its shards are tiled at all.

The shardings are those that the program has without `fast`. All nests that compute one array must
agree, so they form a *group*, which follows the shardings of a few virtual values, its *probes*.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from jax import lax

from ..._arrays.operands import is_narrow
from ..._jaxpr.graph import flood
from ..._views.primitives import add_p, read_p
from ..analysis.rules import GROWTH
from ..ir import verifier
from ..ir.jobs import Dim, Job, MeshAxes, Tensor, extent, flat, mesh_axes_of
from ..ir.loops import Nest, Pass
from ..ir.shards import MeshSizes, Sharder, shards_of
from ..reducers.table import reducer_for
from ..report.decisions import Decision, at, named, tiled
from ..schedule.candidates import Candidate, Tiler
from ..targets.target import MINOR
from .shardings import Shardings, Spec

MISFIT = "is split over the mesh in a way that does not fit its reshapes"
SMALL_SHARDS = "is too small on each device for tiles to pay"


class Sharded(NamedTuple):
    """A nest as each device runs it."""

    nest: Nest
    operands: Sequence[Tensor]
    results: Sequence[Tensor]


def _results_of(each: Pass) -> list[Tensor]:
    return [x for job in each.sinks for x in job.results]


def _operands_of(each: Pass) -> list[Tensor]:
    """The stored arrays that it reads. One that is read with two sets of dims is there twice."""
    made = {x for job in each.jobs for x in job.results}
    read = (x for job in each.jobs for x in job.operands)
    return list(dict.fromkeys(x for x in read if x not in made and not x.value.is_literal))


def _virtual_in(each: Pass) -> list[Tensor]:
    """Its virtual tensors, largest first, without masks of `arange`s: XLA shards each use anew."""
    fed = {x for x in _operands_of(each) if x.dims}
    jobs = [part for job in each.jobs for part in job.parts]
    for job in jobs:
        fed.update(() if fed.isdisjoint(job.operands) else job.results)
    virtual = [x for job in jobs for x in job.results if x.value in job.region.values]
    # One that only repeats a stored array, as the result of `jnp.repeat` does, has no job.
    seen = (pair for job in each.sinks for pair in zip(job.op.operands, job.seen, strict=True))
    repeats = [Tensor(x, axes, flat(axes)) for x, axes in seen if x in jobs[0].region.values]
    best = [x for x in virtual if x in fed] or virtual or repeats
    return sorted(best, key=lambda x: -x.nbytes({}))


def _probes(passes: Sequence[Pass]) -> list[Tensor]:
    """A few tensors that have all their dims."""
    probes: list[Tensor] = []
    shown: set[Any] = set()
    for x in (x for each in passes for x in _virtual_in(each)):
        spec = x.value.var.aval.sharding.spec
        if new := {*x.dims, *([(x.dims, spec)] if any(spec) else [])} - shown:
            probes.append(x)
            shown |= new
    return probes


def groups_of(tiler: Tiler, chosen: Candidate) -> Iterator["Group"]:
    """Layers that only share a mask are in different groups."""
    keys, members = {}, defaultdict(list)
    for each in chosen.nests:
        virtual = _virtual_in(each)
        keys[each] = {x.value for x in virtual if GROWTH * x.nbytes({}) > virtual[0].nbytes({})}
        keys[each] |= tiler.tied.intersection(x.value for job in each.jobs for x in job.results)
        for value in keys[each]:
            members[value].append(each)
    seen: set[Pass] = set()
    for each in (each for each in chosen.nests if each not in seen):
        kin = flood([each], lambda x: (other for key in keys[x] for other in members[key]))
        seen |= kin
        yield Group(tiler, chosen, [x for x in chosen.nests if x in kin])


class Group:
    """The passes of a region that compute the same large arrays."""

    def __init__(self, tiler: Tiler, chosen: Candidate, passes: Sequence[Pass]) -> None:
        self._passes, self._probes = passes, _probes(passes)
        self._tiler, self._chosen = tiler, chosen
        self._jobs = list(dict.fromkeys(job for each in passes for job in each.jobs))

    def sharded(self, shardings: Shardings) -> tuple[Decision, dict[Pass, Sharded]]:
        """The nest that a device runs for each pass, unless they are left alone."""
        sizes = shardings.mesh.shape
        settled, obstacles = self._extended({}, self._probes, shardings)
        if obstacles:
            return self.left_alone(obstacles[0]), {}
        sharder = Sharder(settled, sizes)
        candidate = self._tiler.for_shards(self._chosen, self._passes, sharder)
        if drawback := self._drawback(candidate, settled, sharder, shardings):
            return self.left_alone(drawback), {}
        main, found = sharder(self._probes[0]), {}
        for each, nest in zip(self._passes, candidate.nests.values(), strict=True):
            operands, results = _operands_of(each), _results_of(each)
            ends = *results, *sorted(operands, key=lambda x: -x.nbytes({}))
            over, _ = self._extended(settled, ends, shardings)
            rest = Sharder({dim: x for dim, x in over.items() if dim not in settled}, sizes)
            found[each] = rest(Sharded(nest, sharder(operands), sharder(results)))
            verifier.check_nest(found[each].nest)
        return tiled(main.value, main.axes, candidate.nests.values()), found

    def left_alone(self, reason: str) -> Decision:
        return Decision(self._probes[0].value, [job.op for job in self._jobs], reason)

    def _extended(
        self, given: Mapping[Dim, MeshAxes], tensors: Sequence[Tensor], shardings: Shardings
    ) -> tuple[dict[Dim, MeshAxes], list[str]]:
        """`given` with the other dims of `tensors`, and why any of these has to stay whole.

        A dim is split as in the first tensor that splits it, over axes that its jobs leave free.
        """
        over, sizes = (
            {dim: () for x in tensors for dim in x.dims} | dict(given),
            shardings.mesh.shape,
        )
        wishes = [_by_dim(x, shardings.spec_of(x.value), sizes) for x in tensors]
        obstacles = [MISFIT] * (None in wishes)
        for dim, wish in (item for each in wishes for item in (each or {}).items()):
            if wish and not (dim in given or over[dim]):
                jobs = [job for job in self._jobs if dim in job.dims]
                taken = {name for job in jobs for other in job.dims for name in over.get(other, ())}
                names = tuple(takewhile((set(wish) - taken).__contains__, wish))
                if obstacle := _obstacle(dim, shards_of(names, sizes), jobs):
                    obstacles.append(obstacle)
                else:
                    over[dim] = names
        return over, obstacles

    def _gathered(self, settled: Mapping[Dim, MeshAxes], shardings: Shardings) -> Iterator[Tensor]:
        """The first pass's operands of which a device needs more than it has."""
        operands, sizes = _operands_of(self._passes[0]), shardings.mesh.shape
        sharder = Sharder(self._extended(settled, operands, shardings)[0], sizes)
        for x, shard in zip(operands, map(sharder, operands), strict=True):
            if shardings.shards(x.value) > shards_of(mesh_axes_of(shard.dims), sizes):
                yield shard

    def _drawback(
        self,
        candidate: Candidate,
        settled: Mapping[Dim, MeshAxes],
        sharder: Sharder,
        shardings: Shardings,
    ) -> str | None:
        """Why these shards are better left alone."""
        region, main = self._tiler.region, sharder(self._probes[0])
        # Stock JAX may gather the array on its way, as it does to flatten two sharded axes.
        virtual = (x.value for each in self._passes for x in _virtual_in(each))
        nbytes, most = main.nbytes({}), max(x.footprint / shardings.shards(x) for x in virtual)
        share = max(nbytes, most) / region.largest.footprint
        if not region.is_large(self._tiler.target.bounds, share):
            return SMALL_SHARDS
        for x in self._gathered(settled, shardings):  # XLA may rather move the large array
            if extent(x.dims, {}) > extent(main.dims, {}):
                return f"is smaller on each device than {named(x.value)}, which tiles would gather"
        for job in map(sharder, (job for each in self._passes for job in each.sinks)):
            x = job.results[0]  # whose total is in float32
            if mesh_axes_of(job.reduced) and is_narrow(x.value.dtype) and x.nbytes({}) > nbytes:
                return f"is smaller on each device than its total, {named(x.value)}"
        reasons = self._tiler.why_alone(candidate, share), *candidate.to_store.values()
        return next(filter(None, reasons), None)


def _by_dim(x: Tensor, spec: Spec | None, sizes: MeshSizes) -> dict[Dim, MeshAxes] | None:
    """The mesh axes of each axis go to its factors in turn, unless that takes much padding."""
    if spec is None:
        return None
    over: dict[Dim, MeshAxes] = {}
    for axis, names in zip(x.axes, map(list, spec), strict=True):
        for dim in axis:
            over[dim] = ()
            while names and shards_of(over[dim], sizes) < dim.size:
                over[dim] += (names.pop(0),)
            if axis[1:] and MINOR * (-dim.size % shards_of(over[dim], sizes)) > dim.size:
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
        if dim.size % shards and job.op.primitive in (read_p, add_p, *[lax.top_k_p] * merges):
            return f"is split unevenly along an axis that {at(job.op.eqn)} cannot have padded"
    return None
