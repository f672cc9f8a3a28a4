"""Choosing what runs in float32: the sites, and the way from each to a cast or to another sum."""

from collections.abc import Sequence
from typing import NamedTuple

from .._jaxpr.graph import Node, Program, Value, flood
from .flow import casts_up, narrow, rearranges, scales_or_adds
from .site import Site


class Choice(NamedTuple):
    nodes: set[Node]
    """Those whose narrow operands and results become float32."""
    unrounded: set[Value]
    """The results that pass from one such node to the next in float32. The rest are rounded."""


def choose(program: Program, sites: Sequence[Site]) -> Choice:
    """Only what lies between a sum and a reader that wants its float32 result is widened.

    In `(x.sum(0) / n).astype(float32)`, that is the division. Arithmetic is widened only if nothing
    else reads its result, which would then be stored in both dtypes.
    """
    fixed = {node for site in sites if site.narrow for node in site.nodes}
    own_sums = {site.op for site in sites if not site.narrow}
    casts = {op for op in program.ops if casts_up(op)}
    takers = (fixed | own_sums) - {site.op for site in sites if site.kind == "matmul"}

    def passes(node: Node) -> bool:
        private = all(len(value.readers) == 1 for value in node.results)
        return rearranges(node) or (scales_or_adds(node) and private)

    def rearranged_from(value: Value) -> list[Value]:
        return value.maker.operands if value.maker and rearranges(value.maker) else []

    def private_operands(node: Node) -> list[Value]:
        return [value for value in node.operands if len(value.readers) == 1]

    wanted = flood((op.operands[0] for op in casts), rearranged_from)
    wanted = flood(
        wanted.union(*map(private_operands, takers)),
        lambda value: private_operands(value.maker) if value.maker and passes(value.maker) else [],
    )
    wanted = {value for value in wanted if narrow(value)}.union(*(site.partials for site in sites))

    def onward(node: Node) -> list[Node]:
        readers = (reader for value in node.results if value in wanted for reader in value.readers)
        return [
            reader
            for reader in readers
            if reader in casts
            or reader in own_sums
            or (passes(reader) and not wanted.isdisjoint(reader.results))
        ]

    starts = fixed | {op for op in own_sums if op.results[0] in wanted}
    nodes = flood(starts, onward)
    unrounded = {value for value in wanted if value.maker in nodes}
    return Choice(nodes, unrounded.union(*(site.partials for site in sites)))
