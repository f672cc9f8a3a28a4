"""Running one loop several times, so that a local tie has one place. See NOTE [Ties].

Take `(d == d.max(0)).sum(1)`, in tiles of rows. A first loop for the maximum and a second for the
comparison would each compute `d` in their own way. So there is one loop, and it runs twice. The
maximum is *lagged*: the second round reads what the first has found. Where `anchors.py` allows it,
an accelerator runs each round as a loop of its own after all.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from ..._jaxpr.graph import Value, flood
from ..analysis.rules import depth_of, is_deep
from ..analysis.signatures import SCATTERS
from ..ir.jobs import Dim, Job, Tensor, makers_in
from ..ir.loops import Branches, Rounds


def lagged_in(jobs: Sequence[Job], cut: Collection[Dim]) -> list[Job]:
    """Those that need all tiles along the `cut` dims, and whose results another reads."""
    read = {x for job in jobs for x in job.operands}
    reducing = (job for job in jobs if any(dim in cut for dim in job.reduced))
    return [job for job in reducing if not read.isdisjoint(job.results)]


def rounds_of(
    jobs: Sequence[Job], sinks: Iterable[Job], cut: Collection[Dim], isolated: Collection[Value]
) -> tuple[Rounds, Branches]:
    """The rounds share the `isolated` values. Other work is cheaper repeated than passed on."""
    lagged, ready = dict.fromkeys(lagged_in(jobs, cut)), Counter[Tensor]()
    makers = makers_in(jobs)
    first = {}
    for job in jobs:
        first[job] = max((ready[x] for x in job.operands), default=0)
        ready.update(dict.fromkeys(job.results, first[job] + (job in lagged)))
    count = max(first[job] for job in lagged) + 1
    ends = [tuple(job for job in lagged if first[job] == number) for number in range(count)]

    def before(job: Job) -> Iterable[Job]:
        return (makers[x] for x in job.operands if x in makers and makers[x] not in lagged)

    goals = *ends, set(sinks).difference(lagged)
    uses = Counter(job for each in goals for job in flood(each, before))
    twice = (job for job, count in uses.items() if count > 1)
    passed = {job for job in twice if any(x.value in isolated for x in job.results)}
    shared = flood(passed, before)
    passed.update(job for job in shared if is_deep(depth_of(job.op)))
    own = (flood(each, lambda job: () if job in passed else before(job)) for each in goals)
    branches = Branches(frozenset(shared), tuple(frozenset(each - passed) for each in own))
    return Rounds(tuple(ends), tuple(_copies_in(jobs, cut).items())), branches


def apart(
    jobs: Sequence[Job], sinks: Sequence[Job], cut: Collection[Dim]
) -> tuple[Rounds, Branches]:
    """Rounds that share no job. A total goes into the first that makes its operands anyway."""
    (rounds, branches), makers = rounds_of(jobs, sinks, cut, ()), makers_in(jobs)
    lagged, own = [list(each) for each in rounds.lagged], list(branches.own)
    late = [job for job in sinks if not any(job in each for each in lagged)]
    for job in [job for job in late if any(dim in cut for dim in job.reduced)]:
        needs = {makers[x] for x in job.operands if x in makers}
        if early := [i for i, each in enumerate(lagged) if needs <= own[i].difference(each)]:
            lagged[early[0]].append(job)
            own[early[0]] |= {job}
            late.remove(job)
    ends = {job for each in lagged for job in each}
    last = flood(late, lambda job: {makers[x] for x in job.operands if x in makers} - ends)
    branches = Branches(frozenset(), (*own[:-1], frozenset(last)))
    return rounds._replace(lagged=tuple(map(tuple, lagged))), branches


def _copies_in(jobs: Sequence[Job], cut: Collection[Dim]) -> dict[Job, Job]:
    """The totals that repeat a lagged one, under other names for the axes of a small table."""

    def key(job: Job) -> Hashable:
        is_table = job.op.primitive in SCATTERS and job.whole.issuperset(job.results[0].dims)
        return (job.op, job.operands[1:]) if is_table else job

    first = {key(job): job for job in lagged_in(jobs, cut)}
    return {job: first[key(job)] for job in jobs if first.get(key(job), job) is not job}


def with_forms(
    jobs: Sequence[Job], sinks: Sequence[Job], forms: Mapping[Job, Job]
) -> tuple[tuple[Job, ...], tuple[Job, ...]]:
    """The jobs and the sinks, with some in other `forms`, and without what only those needed."""
    jobs, sinks = ([forms.get(job, job) for job in each] for each in (jobs, sinks))
    makers = makers_in(jobs)
    needed = flood(sinks, lambda job: (makers[x] for x in job.operands if x in makers))
    return tuple(job for job in jobs if job in needed), tuple(sinks)
