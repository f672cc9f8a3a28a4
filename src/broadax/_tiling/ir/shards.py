"""`Sharder`: from a plan for whole arrays to the same plan for one device's shards."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from math import prod
from typing import TypeAlias

from .dims import Axes, Dim, MeshAxes
from .jobs import Job, Softmax, Tensor
from .loops import Loop, Pass, Step, Sweep

MeshSizes: TypeAlias = Mapping[Hashable, int]


def shards_of(names: MeshAxes, sizes: MeshSizes) -> int:
    return prod(sizes[name] for name in names)


class Sharder:
    """Splits each dim in `over` over its mesh axes, whose `sizes` divide it."""

    def __init__(self, over: Mapping[Dim, MeshAxes], sizes: MeshSizes) -> None:
        counts = {dim: shards_of(names, sizes) for dim, names in over.items() if names}
        self._dims = {dim: Dim(dim.size // n, over[dim], n) for dim, n in counts.items()}
        self._tensors: dict[Tensor, Tensor] = {}
        self._jobs: dict[Job, Job] = {}

    def dims(self, dims: Iterable[Dim]) -> tuple[Dim, ...]:
        return tuple(self._dims.get(dim, dim) for dim in dims)

    def axes(self, axes: Axes) -> Axes:
        return tuple(map(self.dims, axes))

    def tensor(self, x: Tensor) -> Tensor:
        if x not in self._tensors:
            self._tensors[x] = replace(x, axes=self.axes(x.axes), dims=self.dims(x.dims))
        return self._tensors[x]

    def job(self, job: Job) -> Job:
        if job not in self._jobs:
            self._jobs[job] = replace(
                job,
                operands=tuple(map(self.tensor, job.operands)),
                seen=tuple(map(self.axes, job.seen)),
                results=tuple(map(self.tensor, job.results)),
                dims=self.dims(job.dims),
                softmax=job.softmax and self._softmax(job.softmax),
            )
        return self._jobs[job]

    def _softmax(self, softmax: Softmax) -> Softmax:
        scores, shift, guarded, total, chain = softmax
        total, chain = total and self.tensor(total), self._all(chain)
        return Softmax(self.tensor(scores), self.tensor(shift), guarded, total, chain)

    def _all(self, jobs: Iterable[Job]) -> tuple[Job, ...]:
        return tuple(map(self.job, jobs))

    def of_pass(self, each: Pass) -> Pass:
        return Pass(self.dims([each.dim])[0], self._all(each.jobs), self._all(each.sinks))

    def step(self, step: Step) -> Step:
        if isinstance(step, Job):
            return self.job(step)
        (dim,), body = self.dims([step.dim]), tuple(map(self.step, step.body))
        block, sweep = min(step.block, dim.size), step.sweep
        if sweep:
            folds = sweep.folds if block % sweep.folds == 0 else 1
            unrolled = frozenset(self.dims(sweep.unrolled))
            sweep = Sweep(folds, self.dims(sweep.lanes), unrolled, self._all(sweep.shared))
        lagged = tuple(map(self._all, step.lagged))
        copies = tuple((self.job(copy), self.job(twin)) for copy, twin in step.copies)
        shared, *only = (frozenset(self._all(jobs)) for jobs in (step.shared, *step.only))
        return Loop(
            dim, block, body, self._all(step.sinks), sweep, lagged, shared, tuple(only), copies
        )
