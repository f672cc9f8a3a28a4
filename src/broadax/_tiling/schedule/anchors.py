"""Finding out whether the rounds of a loop can run apart. `emit/anchors.py` says how they then do.

One loop that runs in rounds has to skip jobs by a branch, or else run all of them each time. On an
accelerator either is slow.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import prod

import jax.numpy as jnp
from jax import lax

from ..analysis.signatures import IDENTITIES
from ..analysis.ties import Ties
from ..ir.jobs import Dim, Job, Sizes, Tensor, behind, makers_in
from ..ir.loops import Anchor, Rounds
from .rounds import lagged_in


def anchors_for(
    jobs: Sequence[Job], rounds: Rounds, cut: Collection[Dim], ties: Ties | None
) -> tuple[Anchor, ...] | None:
    """They are `None` unless all that a tie needs from an earlier round is an extreme, the count
    of the elements that equal it, or the sum of a softmax."""
    if rounds.copies or not ties:
        return None if rounds.copies else ()
    lagged, local = lagged_in(jobs, cut), {value for _, value in ties.local}
    for _, picks in ties.pairs:
        if any(0 < len(picks & {job.op for job in own}) < len(picks) for own in rounds.lagged):
            return None
    makers = makers_in(jobs)
    small = {x: job for x, job in makers.items() if not x.computed and job not in lagged}
    meetings = defaultdict[tuple[Job, bool], list[Job]](list)
    for job in (job for job in jobs if job.op in ties.meetings):
        elements = [x for x in job.operands if (job.op, x.value) in ties.local]
        sources = {makers.get(x) for x in behind(elements, small)}
        for pick in (x for x in lagged if x in sources and not _is_sum(x)):
            if not _may_anchor(job, pick, makers):
                return None
            meetings[pick, job.op.primitive is lax.eq_p].append(job)
    anchors = tuple(
        Anchor(*key, tuple(own), tuple(_weights(own, jobs))) for key, own in meetings.items()
    )
    for anchor in (x for x in anchors if x.compares):
        if not all(job in anchor.weights for job in _readers(anchor.meetings, jobs)):
            return None
    tied = (job for job in lagged if any(x.value in local for x in job.results))
    return anchors if all(any(_holds(x, job, makers) for x in anchors) for job in tied) else None


def _is_sum(job: Job) -> bool:
    return bool(job.fused) or job.reducer == "sum"


def _may_anchor(meeting: Job, pick: Job, makers: Mapping[Tensor, Job]) -> bool:
    """Whether it is `d - anything` for a maximum of `d`, or `d == extreme`."""
    scores, kind = pick.operands[0], meeting.op.primitive
    others = [x for x in meeting.operands if x is not scores]
    if len(others) != 1 or not jnp.issubdtype(scores.value.dtype, jnp.floating):
        return False
    if kind is lax.sub_p:
        return meeting.operands[0] is scores and pick.op.primitive is lax.reduce_max_p
    is_extreme = pick.op.primitive in (lax.reduce_max_p, lax.reduce_min_p)
    return kind is lax.eq_p and is_extreme and _source(others[0], makers, IDENTITIES) is pick


def _source(x: Tensor, makers: Mapping[Tensor, Job], through: Collection[object]) -> Job | None:
    while (job := makers.get(x)) and job.op.primitive in through:
        x = job.operands[0]
    return job


def _readers(of: Collection[Job], jobs: Sequence[Job]) -> list[Job]:
    made = makers_in(of)
    return [job for job in jobs if any(x in made for x in job.operands)]


def _weights(meetings: Collection[Job], jobs: Sequence[Job]) -> Iterator[Job]:
    """Also the exponential of a further difference, as of a `log_softmax`."""
    for job in _readers(meetings, jobs):
        kind, made = job.op.primitive, makers_in(meetings)
        is_compared = job.op.operands[0].dtype == bool
        if kind is lax.exp_p or (is_compared and kind is lax.convert_element_type_p):
            yield from [job] if jnp.issubdtype(job.results[0].value.dtype, jnp.floating) else ()
        elif kind is lax.sub_p and job.operands[0] in made and not job.operands[1].computed:
            yield from _weights([job], jobs)


def _holds(anchor: Anchor, lagged: Job, makers: Mapping[Tensor, Job]) -> bool:
    """Whether a lagged result is that anchor's extreme, or the sum of its weights."""
    pick, terms = anchor.pick, lagged.operands[0]
    if lagged is pick or not (_is_sum(lagged) and {*lagged.reduced} == {*pick.reduced}):
        return lagged is pick
    if lagged.fused:
        return not anchor.compares and lagged.operands == pick.operands
    widened = _source(terms, makers, {lax.convert_element_type_p, *IDENTITIES})
    return len(lagged.operands) == 1 and not {makers.get(terms), widened}.isdisjoint(anchor.weights)


def anchor_bytes(anchor: Anchor, cut: Sizes, around: Sizes) -> int:
    """Two numbers for each tile, and each element of the extreme."""
    tiles = prod(dim.tiles(block) for dim, block in cut.items() if dim in anchor.pick.reduced)
    return 2 * tiles * anchor.pick.results[0].nbytes(around)
