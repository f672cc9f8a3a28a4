"""Lowering the bounds for a program in which many arrays are alive together.

One matrix of 250 MiB is faster stored than tiled. But the gradient of 50 steps of Sinkhorn's
iteration keeps a hundred of them, and would take 25 GiB where a larger problem takes 40 MiB.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate
from math import inf

from ..._jaxpr.graph import Node, Op, Value
from ..targets.target import Bounds
from .growth import Growth
from .regions import Region, regions_of
from .signatures import is_move


def uncrowded(
    bounds: Bounds,
    ops: Sequence[Op],
    known: Callable[[Op], bool],
    whole: Collection[Value],
    lasting: Collection[Node] = (),
    devices: int = 1,
    stored_in: Callable[[Region], Collection[Value]] = lambda region: region.stored,
) -> Bounds:
    """The highest bounds under which the arrays that are left alone take at most `together`.

    What a `lasting` node reads stays until a backward pass, once for each step of the loops around.
    Each array is taken to be split over all `devices`.
    """
    lowest, room = bounds.lowest, bounds.together * devices
    if bounds.steps * sum(x.footprint for op in ops for x in op.results) <= room:
        return bounds
    found = Growth(ops, known, bounds.lowered_to(lowest), whole.__contains__, with_layers=False)
    regions = [region for region in regions_of(found, lowest) if not region.rival]
    stored = {x: x in stored_in(region) for region in regions for x in region.values}
    spans = _spans(stored, lasting, stacks=bounds.steps > 1)

    def peak(most: int) -> int:
        changes: list[tuple[float, int]] = []
        for x, end in (span for span in spans if span[0].footprint <= most * devices):
            nbytes = x.nbytes * (bounds.steps if end == inf else 1)
            changes += (x.op.number, nbytes), (end, -nbytes)
        return max(accumulate(change for _, change in sorted(changes)), default=0)

    most = bounds.kept
    while most > lowest and peak(most) > room:
        most //= 2
    return bounds if most == bounds.kept else bounds.lowered_to(most)


def _spans(
    stored: Mapping[Value, bool], lasting: Collection[Node], stacks: bool
) -> list[tuple[Value, float]]:
    """The values that stock JAX stores, each with the number of the last operation that needs it.

    A value that is fused into its reader is computed only then, and so keeps its operands alive.
    """
    spans: list[tuple[Value, float]] = []
    fused: dict[Node, float] = {}
    for x in sorted(stored, key=lambda x: -x.op.number):
        ends = (inf if y in lasting else fused.get(y, getattr(y, "number", inf)) for y in x.readers)
        op, end = x.op, max(ends, default=x.op.number + 1)
        is_stacked = stacks and end == inf and not all(node in fused for node in x.readers)
        if is_move(op) or not (stored[x] or is_stacked):
            fused[op] = end
        elif op not in lasting:
            spans.append((x, end))
    return spans
