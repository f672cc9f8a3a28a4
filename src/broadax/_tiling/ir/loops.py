"""Loops over tiles, and walking through them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from ..analysis.regions import Region
from .dims import Dim, Sizes
from .jobs import Job, parts_of


class Pass(NamedTuple):
    dim: Dim
    jobs: tuple[Job, ...]
    sinks: tuple[Job, ...]
    """The jobs whose results are needed after it."""


class Sweep(NamedTuple):
    """How a loop accumulates. See `sweeps.py`."""

    folds: int
    """Into how many equal parts a block is taken."""
    lanes: tuple[Dim, ...]
    """The dims of each array, the one that is vectorised last."""
    unrolled: frozenset[Dim]
    """The dims that are held as separate arrays."""
    shared: tuple[Job, ...]
    """These run once for the whole block, and their results are stored for all folds."""


class Loop(NamedTuple):
    """Runs `body` for each `block` elements of `dim`. The results of `sinks` outlast it."""

    dim: Dim
    block: int
    body: tuple[Step, ...]
    sinks: tuple[Job, ...]
    sweep: Sweep | None = None
    lagged: tuple[tuple[Job, ...], ...] = ()
    """If set, the whole loop runs in rounds, one more than this has entries. See `Rounds`."""
    shared: frozenset[Job] = frozenset()
    only: tuple[frozenset[Job], ...] = ()
    """If set, each round of this loop, or of one around it, skips all other jobs of the body."""

    copies: tuple[tuple[Job, Job], ...] = ()
    """Sinks that do not run, each with the lagged job whose result it takes."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.dim.tiles(self.block)

    def share_of(self, step: Step) -> float:
        """How often a step of its body runs for each tile, on average over the rounds."""
        if not self.only:
            return 1
        job = job_of(step)
        return (job in self.shared) + sum(job in jobs for jobs in self.only) / len(self.only)


Step: TypeAlias = Job | Loop


class Nest(NamedTuple):
    """A loop over the tiles of a region, after the jobs that are the same in all of them."""

    region: Region
    steps: tuple[Step, ...]

    @property
    def sinks(self) -> tuple[Job, ...]:
        loop = self.steps[-1]
        assert isinstance(loop, Loop)
        return loop.sinks

    @property
    def sweep(self) -> Sweep | None:
        step: Any = self.steps[-1]
        while isinstance(step, Loop) and not step.sweep:
            step = step.body[-1]
        return step.sweep if isinstance(step, Loop) else None


def placed(
    steps: Iterable[Step], around: Sizes, by_folds: bool = False
) -> Iterator[tuple[Job, Sizes]]:
    """Each job in `steps`, with the blocks of the loops around it, the outermost first.

    `by_folds` gives one fold of a sweep in place of its block.
    """
    for step in steps:
        if isinstance(step, Loop):
            block = step.block // (step.sweep.folds if by_folds and step.sweep else 1)
            yield from placed(step.body, {**around, step.dim: block}, by_folds)
        else:
            yield step, around


def job_of(step: Step) -> Job:
    """Itself, or the job that a loop runs in pieces."""
    return step.sinks[0] if isinstance(step, Loop) else step


def counted(
    steps: Iterable[Step], sizes: Sizes = MappingProxyType({}), times: float = 1
) -> Iterator[tuple[Step, Sizes, float]]:
    """Each job and each loop, with the blocks that it runs on, and how often it runs."""
    for step in steps:
        if isinstance(step, Loop):
            inner, runs = (
                {**sizes, step.dim: step.block},
                times * step.count * (len(step.lagged) + 1),
            )
            yield step, inner, runs
            for each in step.body:
                yield from counted([each], inner, runs * step.share_of(each))
        else:
            yield from ((part, sizes, times) for part in parts_of(step))
