"""What lies between a region's sinks and its later operations.

In the gradient of `(gelu(x @ up) @ down).sum()`, the second matmul is a sink. The loss and its
derivative follow from that sink row by row, and lead back into the region. Such values are a
*bridge*. A tile that computes them too runs the backward pass along with the forward one.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import combinations

from ..._jaxpr.graph import Value, flood
from .growth import Growth
from .regions import Region, region_of
from .rules import products_in
from .signatures import BULK

NEARBY = 256
"""A tile may compute what follows from its sinks within so many operations."""
NEGLIGIBLE = 64
"""It may repeat a matmul with so many times less work than its region's, such as a router's."""


def nearby_in(found: Growth, regions: Collection[Region]) -> dict[Region, set[Value]]:
    """For each region, the values within `NEARBY` of its sinks."""
    starts = {op: {region: 0} for region in regions for op in region.sinks}
    virtual = {x for region in regions for x in region.values}
    work = {x: sum(products_in(y.op) for y in x.values) for x in regions}
    distances: dict[Value, dict[Region, int]] = {}
    nearby = defaultdict[Region, set[Value]](set)
    for op in found.ops if regions else ():
        near = starts.get(op, {})
        if not (near or op.primitive in BULK) and virtual.isdisjoint(op.results):
            for region, far in (item for x in op.operands for item in distances.get(x, {}).items()):
                if far < near.get(region, NEARBY) and NEGLIGIBLE * products_in(op) <= work[region]:
                    near[region] = far + 1
        distances.update(dict.fromkeys(op.results if near else (), near))
        for region in near:
            nearby[region].update(op.results)
    return nearby


def bridge_of(region: Region, nearby: Collection[Value]) -> set[Value]:
    """Those of the `nearby` values that lead to `region`."""
    ends = (x for op in region.ops for x in op.operands if x in nearby)
    return flood(ends, lambda x: (y for y in x.made_from if y in nearby))


def joined(found: Growth, regions: Sequence[Region]) -> list[Region]:
    """With layers in one region if each needs the other's sinks, as for a joint norm."""
    layers = [x for x in regions if not x.rival and found.layers & x.values]
    nearby, links = nearby_in(found, layers if layers[1:] else ()), defaultdict(list)
    operands = {x: {y for op in x.ops for y in op.operands} for x in nearby}
    for a, b in combinations(nearby, 2):
        if nearby[a] & operands[b] and nearby[b] & operands[a]:
            links[a].append(b)
            links[b].append(a)
    groups = dict.fromkeys(frozenset(flood([x], links.__getitem__)) for x in regions)
    return [
        region_of({y for x in group for y in x.values}, found)
        if len(group) > 1
        else next(iter(group))
        for group in groups
    ]
