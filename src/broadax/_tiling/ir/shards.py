"""The same plan with other dims: for one device's shards, or for the live columns of a tile."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields, replace
from math import prod
from typing import Any, TypeAlias, TypeVar

from .jobs import Dim, Job, MeshAxes, Tensor, mesh_axes_of
from .loops import Loop, Skips

MeshSizes: TypeAlias = Mapping[Hashable, int]
Part = TypeVar("Part")


def shards_of(names: MeshAxes, sizes: MeshSizes) -> int:
    return prod(sizes[name] for name in names)


class Substitution:
    """Puts other dims in the place of some. A tensor or a job that has none of them stays."""

    def __init__(self, dims: Mapping[Dim, Dim]) -> None:
        self._new: dict[Any, Any] = {**dims}

    def __call__(self, part: Part) -> Part:
        """Any part of the IR, or a container of such parts, with those dims replaced."""
        x: Any = part
        if isinstance(x, Tensor | Job | Skips) and x not in self._new:
            old = {f.name: getattr(x, f.name) for f in fields(x)}
            new = self(old)
            is_same = all(new[key] is old[key] or new[key] == old[key] for key in old)
            self._new[x] = x if is_same else replace(x, **new)
        if isinstance(x, Dim | Tensor | Job | Skips):
            x = self._new.get(x, x)
        elif isinstance(x, tuple | list | frozenset | set | dict):
            items = map(self, x.items() if isinstance(x, dict) else x)
            x = getattr(x, "_make", type(x))(items)
        if isinstance(x, Loop) and x.block > x.dim.size:
            sweep = x.sweep._replace(folds=1) if x.sweep and x.dim.size % x.sweep.folds else x.sweep
            x = x._replace(block=x.dim.size, sweep=sweep)
        if isinstance(x, Loop) and x.skips and sends_midway(x.skips.jobs):
            x = x._replace(skips=None)
        return x


def sends_midway(jobs: Sequence[Job]) -> bool:
    """Whether a job needs a collective first. All devices then have to take the same steps."""
    read = {x for job in jobs for x in job.operands}
    return any(mesh_axes_of(job.reduced) and job.results[0] in read for job in jobs)


class Sharder(Substitution):
    """Splits each dim in `over` over its mesh axes, with padding if they do not divide it."""

    def __init__(self, over: Mapping[Dim, MeshAxes], sizes: MeshSizes) -> None:
        counts = {dim: shards_of(names, sizes) for dim, names in over.items() if names}
        super().__init__({x: Dim(x.tiles(n), over[x], n, -x.size % n) for x, n in counts.items()})
