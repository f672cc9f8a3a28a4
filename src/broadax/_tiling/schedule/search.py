"""Finding out which virtual values have to be stored after all, and which regions to leave alone.

Each try plans all regions. A value that turns out to be in the way is stored, which changes the
regions, so the next try starts over.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..._jaxpr.graph import Op, Scope, Value
from ..analysis.bridges import joined
from ..analysis.bulk import bulk_signature
from ..analysis.crowding import uncrowded
from ..analysis.fusion import may_be_fused_away
from ..analysis.growth import Growth
from ..analysis.regions import Region, needed_whole, regions_of
from ..analysis.rules import depth_of, is_costly
from ..analysis.signatures import signature_of
from ..ir import printer
from ..ir.loops import Nest
from ..options import Setting
from ..report.decisions import LAYER, Decision, beside, tiled
from ..targets.target import MINOR, Target
from .candidates import ITERATED, Candidate, Tiler
from .stock import is_fused_away, is_sure_to_be_stored, stored_in

MAX_TRIES = 4
"""After so many tries to store only what is in the way, a region is left alone. If that is minor
beside the region, it gets so many times more."""
SMALL = "is the result of a matmul, and at this size is faster stored"
FUSED_AWAY = "is never stored, since XLA fuses it into its reduction"


class Schedule(NamedTuple):
    """A straight-line program as it is run: plain operations, and nests of loops over tiles."""

    scope: Scope
    steps: Sequence[Op | Nest]
    decisions: Sequence[Decision]
    """One for each region, and for each value that had to be stored."""
    tilings: Mapping[Tiler, Candidate]
    """How the nests of each region came about. On a mesh they are sized again, for a shard."""
    target: Target
    """With the bounds that it keeps to."""

    def __repr__(self) -> str:
        return printer.text_of(self.steps)


class Search:
    """The state of the tries. `fusible` numbers the inputs that may not lie in memory."""

    def __init__(self, scope: Scope, setting: Setting, fusible: Collection[int]) -> None:
        self.scope, self._devices, self._tries = scope, setting.devices, 0
        found = (
            (op, signature_of(op) or bulk_signature(op, setting.target.bounds)) for op in scope.ops
        )
        self.signatures = {op: signature for op, signature in found if signature}
        self._known = self.signatures.__contains__
        self._fusible = {scope.inputs[i] for i in fusible}
        self._whole = needed_whole(scope.ops, self._known)
        bounds = setting.target.bounds._replace(residuals=setting.options.residuals)
        devices, stored = setting.devices or 1, partial(stored_in, target=setting.target)
        self._bounds = uncrowded(bounds, scope.ops, self._known, self._whole, (), devices, stored)
        self.target = setting.target._replace(bounds=self._bounds)
        self._stored: dict[Value, str] = {}
        self._dropped: dict[Region, str | Value] = {}

    def regions(self) -> tuple[Growth, list[Region]]:
        """What is virtual now, and the regions that this try is to plan."""
        stored = self._whole.union(self._stored, *(region.values for region in self._dropped))
        is_stored = stored.__contains__
        found = Growth(self.scope.ops, self._known, self._bounds, is_stored, self._fusible)
        if self._devices:  # `Growth` sees only an explicit mesh, in the types
            found.lazy.clear()
        regions, kept = joined(found, regions_of(found, self._bounds.least)), set(found.kept)
        for region in regions:
            if cause := self._obstacle(region, kept):
                self._dropped[region] = cause
        return found, [region for region in regions if region not in self._dropped]

    def _obstacle(self, region: Region, kept: Collection[Value]) -> str | Value | None:
        """Why a region is left alone, whatever its tiles: a reason, or a value that is stored."""
        results = (x for op in region.ops if op in region.sinks for x in op.results if x in kept)
        added = (x for x in results if x.footprint > self._bounds.tile and may_be_fused_away(x))
        if is_sure_to_be_stored(region, self.target):  # beside which a minor array does not count
            added = (x for x in added if MINOR * x.footprint > region.largest.footprint)
        value = region.rival or next((x for x in added if self._stored.get(x) != ITERATED), None)
        if value in self._stored:
            is_own = value.maker in region.ops and value.dtype == region.largest.dtype
            is_own = is_own and not (depth_of(value.op) or is_costly(value.op))
            return self._stored[value] if is_own else beside(value, self._stored[value])
        if value is not None:
            return value
        if self._bounds.are_defaults and is_fused_away(region, self.target):
            return FUSED_AWAY
        return None if region.is_large(self._bounds) else SMALL

    def accepts(self, found: Growth, chosen: Mapping[Tiler, Candidate]) -> bool:
        """Whether these candidates stand. If not, it notes what the next try has to store."""
        self._tries += 1
        before = len(self._stored), len(self._dropped)
        for tiler, candidate in chosen.items():
            region, to_store = tiler.region, candidate.to_store
            is_minor = MINOR * sum(x.footprint for x in to_store) <= region.largest.footprint
            if to_store and self._tries >= MAX_TRIES * (MAX_TRIES if is_minor else 1):
                self._dropped[region] = next(iter(to_store.values()))
            elif to_store:
                # Once its layers are stored, the rest of a region may be free of all trouble.
                layers = found.layers & region.values if self._bounds.are_defaults else ()
                self._stored |= dict.fromkeys(layers, LAYER) or to_store
            elif reason := tiler.why_alone(candidate):
                self._dropped[region] = reason
        return before == (len(self._stored), len(self._dropped))

    def schedule(
        self, found: Growth, steps: Iterable[Any], chosen: Mapping[Tiler, Candidate]
    ) -> Schedule:
        """From the operations and passes in order, and the candidates that it has accepted."""
        tilings = {tiler: candidate for tiler, candidate in chosen.items() if candidate.nests}
        decisions = [
            tiled(x.region.largest, x.graph.usual_axes(x.region.largest), candidate.nests.values())
            for x, candidate in tilings.items()
        ]
        decisions += (Decision(x.largest, x.ops, cause) for x, cause in self._dropped.items())
        blamed = {x for region in self._dropped for op in region.ops for x in op.results}
        for x in dict.fromkeys((*self._stored, *(x for x in found.kept if x in self._whole))):
            if x.footprint > self._bounds.least and x not in blamed:
                decisions.append(Decision(x, (), self._stored.get(x, x)))
        nests = {each: nest for x in tilings.values() for each, nest in x.nests.items()}
        sized = [nests.get(x, x) for x in steps]
        return Schedule(self.scope, sized, decisions, tilings, self.target)
