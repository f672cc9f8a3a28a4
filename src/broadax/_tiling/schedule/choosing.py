"""Choosing a candidate for each region.

Passes are numbered over the whole program, so each `Choice` is tried on all regions at once.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

from ..._jaxpr.graph import Op, Scope, Value
from ..ir.jobs import Job
from ..ir.loops import Pass, loops_in
from .candidates import Candidate, Choice, Tiler, cheapest
from .ordering import Ordering

Chosen: TypeAlias = tuple[Sequence[Op | Job | Pass], dict[Tiler, Candidate]]
"""The plain operations and the passes in order, and the candidate that runs each region's."""


def choose(scope: Scope, tilers: Sequence[Tiler], on_mesh: bool) -> Chosen:
    if not tilers:
        return scope.ops, {}
    tiled = {op for tiler in tilers for op in tiler.region.ops}
    program: list[Op | Job] = [op for op in scope.ops if op not in tiled]
    program += (job for tiler in tilers for job in tiler.graph.jobs)
    program.sort(key=lambda step: (step if isinstance(step, Op) else step.op).number)
    sinks, delayed = {job for tiler in tilers for job in tiler.graph.sinks}, set[Value]()

    @cache
    def tried(*choices: Choice) -> Chosen:
        """With one choice for each tiler."""
        pairs = list(zip(tilers, choices, strict=True))
        rules = {tiler.region: tiler.rules(choice) for tiler, choice in pairs}
        ordering = Ordering(program, sinks, lambda x: x.computed, rules, {})
        delayed.update(ordering.delayed)
        steps, passes = ordering.steps(scope.outputs), defaultdict(list)
        for step in (step for step in steps if isinstance(step, Pass)):
            passes[step.sinks[0].region].append(step)
        blockers = ordering.blockers
        return steps, {x: x.best(how, passes[x.region], blockers[x.region]) for x, how in pairs}

    def for_all(choice: Choice) -> dict[Tiler, Candidate]:
        return tried(*[choice] * len(tilers))[1]

    orders = range(max(1, *(tiler.orders for tiler in tilers)))
    tiles = {choice: for_all(choice) for choice in map(Choice, orders)}
    if delayed:  # a repeatable tie has cost a pass, which a local one may spare
        tiles |= {choice: for_all(choice) for choice in (Choice(i, local=True) for i in orders)}
    for choice, candidates in list(tiles.items()):
        nests = (nest for x in candidates.values() for nest in x.nests.values())
        if not any(loop.rounds for nest in nests for loop in loops_in(nest.steps)):
            continue
        if on_mesh and choice.local:  # each round repeats the collectives, and these need none
            del tiles[choice]
        else:  # the rounds may serve other passes too
            tiles[choice._replace(merges=True)] = for_all(choice._replace(merges=True))
    best = [cheapest([x[tiler] for x in tiles.values()], tiler.target.prices) for tiler in tilers]
    for i, tiler in enumerate(tilers):
        if tiler.may_sweep:
            merges = not (tiler.target.has_lanes or on_mesh)  # where it would send one more array
            best[i] = faster_of(best[i], for_all(Choice(merges=merges, sweeps=True))[tiler])
    return tried(*(candidate.choice for candidate in best))


def faster_of(tiles: Candidate, sweeps: Candidate) -> Candidate:
    """By time alone: a sweep stores no tile, so the tie-break says nothing."""
    return min(tiles, sweeps, key=lambda x: (x.flaws, x.seconds))
