"""Loops over tiles, and walking through them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._jaxpr.graph import Value
from ..analysis.regions import Region
from .jobs import Dim, Job, Sizes, Tensor


class Pass(NamedTuple):
    """The jobs that one run along `dim` serves. It becomes a loop when it is given a block."""

    dim: Dim
    jobs: tuple[Job, ...]
    sinks: tuple[Job, ...]
    """The jobs whose results are needed after it."""


class Sweep(NamedTuple):
    """How a loop adds to running totals without storing a tile. See `schedule/sweeps.py`."""

    folds: int
    """Into how many equal parts a block is taken."""
    lanes: tuple[Dim, ...]
    """The dims of each array, the one that is vectorised last."""
    unrolled: frozenset[Dim]
    """The short dims, whose sums are written out. Unless in `lanes`, they are separate arrays."""
    shared: tuple[Job, ...]
    """These run once for the whole block, and their results are stored for all folds."""


class Anchor(NamedTuple):
    """What lets a tie with a lagged extreme span two loops. See `emit/anchors.py`."""

    pick: Job
    """The maximum or the minimum."""
    compares: bool
    """Whether its meetings are `d == extreme`. If not, they subtract something from `d`."""
    meetings: tuple[Job, ...]
    weights: tuple[Job, ...]
    """The jobs that make floats of the comparisons, or exponentials of the differences."""


class Rounds(NamedTuple):
    """How a whole loop runs several times, for a tie. See `schedule/rounds.py`."""

    lagged: tuple[tuple[Job, ...], ...]
    """For each round but the last, the jobs whose results it leaves for the later ones."""
    copies: tuple[tuple[Job, Job], ...]
    """Sinks that do not run, each with the lagged job whose result it takes."""
    anchors: tuple[Anchor, ...] | None = None
    """If given, the rounds are *apart*: each is a loop of its own, with only its own jobs."""


class Branches(NamedTuple):
    """How the innermost body of such a loop skips the jobs that a round does not need."""

    shared: frozenset[Job]
    """The jobs that make the tied values, in one place for all rounds."""
    own: tuple[frozenset[Job], ...]
    """For each round, the jobs that it runs after the shared ones."""


class Gate(NamedTuple):
    """Where `mask` has the value `closed`, nothing counts. See NOTE [Dead blocks]."""

    mask: Tensor
    closed: bool


@dataclass(frozen=True, eq=False)
class Skips:
    """How each tile of a loop leaves out its dead blocks of `columns`.

    A compiled body has one width. So the tiles are sorted into a few `widths`, each with a loop of
    its own, and a tile fills its width up with dead blocks.
    """

    columns: Dim
    block: int
    jobs: tuple[Job, ...]
    """All those of the pass."""
    gates: tuple[Gate, ...]
    live: np.ndarray
    """For each tile and block, whether it may count, as far as that is known when planning."""
    widths: tuple[int, ...]
    """In blocks, the narrowest first. With none, a loop over the columns takes the live ones."""
    is_one_stretch: bool
    """Whether a tile takes its first live block and those after it, and so has to gather none."""
    reads_data: bool
    """Whether the live blocks are found again when the program runs."""
    is_guarded: bool

    def size_of(self, width: int) -> int:
        """The columns in so many blocks. Those after the last whole one are always gathered."""
        rest = 0 if self.is_one_stretch else self.columns.size % self.block
        return min(width * self.block + rest, self.columns.size)

    def needs(self, live: Any) -> Any:
        """The width that each tile needs."""
        if self.is_one_stretch:
            return (live.shape[1] - live[:, ::-1].argmax(1) - live.argmax(1)) * live.any(1)
        return live[:, : self.columns.size // self.block if self.widths else None].sum(1)

    @property
    def share(self) -> float:
        """Of the columns that are computed, as far as that is known when planning."""
        if not self.widths:
            return float(self.live.mean())
        sizes = np.array(list(map(self.size_of, self.widths)))
        return sizes[np.searchsorted(self.widths, self.needs(self.live))].mean() / self.columns.size


class Loop(NamedTuple):
    """Runs `body` for each `block` elements of `dim`. The results of `sinks` outlast it."""

    dim: Dim
    block: int
    body: tuple[Step, ...]
    sinks: tuple[Job, ...]
    sweep: Sweep | None = None
    rounds: Rounds | None = None
    branches: Branches | None = None
    skips: Skips | None = None

    @property
    def trips(self) -> int:
        return self.dim.tiles(self.block)

    @property
    def lagged(self) -> tuple[tuple[Job, ...], ...]:
        return self.rounds.lagged if self.rounds else ()

    @property
    def jobs(self) -> list[Job]:
        """Those of its own body, without the loops there."""
        return [step for step in self.body if isinstance(step, Job)]

    @property
    def is_swept(self) -> bool:
        """Whether it is a sweep whose sinks reduce a long dim. That is mostly its own."""
        return self.sweep is not None and not self.sweep.unrolled.issuperset(self.sinks[0].reduced)

    def apart(self) -> list[Loop]:
        """For each of its rounds, a plain loop with only that round's jobs."""
        (branches,) = (loop.branches for loop in loops_in([self]) if loop.branches)
        late = set(self.sinks).difference(*self.lagged)

        def only(step: Step, jobs: Collection[Job], sinks: Collection[Job]) -> Any:
            if isinstance(step, Job):
                return step if step in jobs else None
            body = tuple(filter(None, (only(x, jobs, sinks) for x in step.body)))
            own = tuple(job for job in step.sinks if job in sinks)
            return body and Loop(step.dim, step.block, body, own)

        return [only(self, *pair) for pair in zip(branches.own, (*self.lagged, late), strict=True)]

    def shares(self) -> list[float]:
        """How often each step of its body runs for a tile, on average over the rounds."""
        if not self.branches:
            return [1] * len(self.body)
        shared, own = self.branches
        rounds = Counter(job for jobs in own for job in jobs)
        return [(job in shared) + rounds[job] / len(own) for job in map(job_of, self.body)]


Step: TypeAlias = Job | Loop


class Nest(NamedTuple):
    """A loop over the tiles of a region, after the jobs that are the same in all of them."""

    region: Region
    steps: tuple[Step, ...]
    isolated: Collection[Value]
    """The values that a tile writes out once, for all their readers. See NOTE [Ties]."""
    rounded: Collection[Value]
    """The products that are rounded before anything is added to them, for the same reason."""

    @property
    def sinks(self) -> tuple[Job, ...]:
        loop = self.steps[-1]
        assert isinstance(loop, Loop)
        return loop.sinks

    @property
    def skips(self) -> Skips | None:
        return next((loop.skips for loop in loops_in(self.steps) if loop.skips), None)

    @property
    def share(self) -> float:
        return self.skips.share if self.skips else 1

    @property
    def sweep(self) -> Sweep | None:
        return next((loop.sweep for loop in loops_in(self.steps) if loop.sweep), None)


class Place(NamedTuple):
    """Where a job runs. For a loop, it says where its body runs."""

    step: Any
    sizes: Sizes
    """The blocks of the loops around it, the outermost first."""
    runs: float
    """How often it runs in all."""
    loop: Loop | None
    """The loop whose body `step` is in."""


def places_in(steps: Iterable[Step], around: Place | None = None) -> Iterator[Place]:
    """That of each job and each loop, in order."""
    loop, sizes, runs, _ = around or (None, {}, 1.0, None)
    for step, share in zip(steps, loop.shares() if loop else repeat(1), strict=False):
        own = runs * share
        if isinstance(step, Job):
            yield Place(step, sizes, own, loop)
        else:
            inner = {**sizes, step.dim: step.block}
            yield (place := Place(step, inner, own * step.trips * (len(step.lagged) + 1), loop))
            yield from places_in(step.body, place)


def placed(steps: Iterable[Step]) -> list[tuple[Job, Sizes]]:
    """Each job, with the blocks of the loops around it."""
    return [(x.step, x.sizes) for x in places_in(steps) if isinstance(x.step, Job)]


def jobs_in(steps: Iterable[Step]) -> list[Job]:
    return [x for step in steps for x in (jobs_in(step.body) if isinstance(step, Loop) else [step])]


def loops_in(steps: Iterable[Step]) -> list[Loop]:
    return [x for step in steps if isinstance(step, Loop) for x in (step, *loops_in(step.body))]


def job_of(step: Step) -> Job:
    """`step` itself, or if it is a loop that runs one job in pieces, that job."""
    return step.sinks[0] if isinstance(step, Loop) else step
