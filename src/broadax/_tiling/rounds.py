"""Running one loop several times, so that a local tie has one place. See NOTE [Ties].

Take `(d == d.max(0)).sum(1)`, in tiles of rows. A first loop for the maximum and a second for the
comparison would each compute `d` in their own way. So there is one loop, and it runs twice. The
maximum is *lagged*: the second round reads what the first has found.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from .._jaxpr.graph import flood
from .dims import Dim
from .jobs import Job, Tensor


class Rounds(NamedTuple):
    lagged: tuple[tuple[Job, ...], ...]
    """For each round but the last, the jobs whose results it leaves for the later ones."""
    only: tuple[frozenset[Job], ...]
    """For each round, the jobs that no other needs."""


def lagged_in(jobs: Sequence[Job], cut: Collection[Dim]) -> list[Job]:
    """Those that need all tiles along the `cut` dims, and whose results another reads."""
    read = {x for job in jobs for x in job.operands}
    reducing = (job for job in jobs if any(dim in cut for dim in job.reduced))
    return [job for job in reducing if not read.isdisjoint(job.results)]


def rounds_of(jobs: Sequence[Job], sinks: Iterable[Job], cut: Collection[Dim]) -> Rounds:
    lagged, ready, makers = lagged_in(jobs, cut), Counter[Tensor](), _makers(jobs)
    first = {}
    for job in jobs:
        first[job] = max((ready[x] for x in job.operands), default=0)
        ready.update(dict.fromkeys(job.results, first[job] + (job in lagged)))
    count = max(first[job] for job in lagged) + 1
    ends = [tuple(job for job in lagged if first[job] == number) for number in range(count)]

    def before(job: Job) -> Iterable[Job]:
        return (makers[x] for x in job.operands if x in makers and makers[x] not in lagged)

    needed = [flood(each, before) for each in (*ends, set(sinks).difference(lagged))]
    uses = Counter(job for each in needed for job in each)
    only = (frozenset(job for job in each if uses[job] == 1) for each in needed)
    return Rounds(tuple(ends), tuple(only))


def with_forms(
    jobs: Sequence[Job], sinks: Sequence[Job], forms: Mapping[Job, Job]
) -> tuple[tuple[Job, ...], tuple[Job, ...]]:
    """The jobs and the sinks, with some in other `forms`, and without what only those needed."""
    jobs, sinks = ([forms.get(job, job) for job in each] for each in (jobs, sinks))
    makers = _makers(jobs)
    needed = flood(sinks, lambda job: (makers[x] for x in job.operands if x in makers))
    return tuple(job for job in jobs if job in needed), tuple(sinks)


def _makers(jobs: Iterable[Job]) -> dict[Tensor, Job]:
    return {x: job for job in jobs for x in job.results}
