"""From a plan for whole arrays to the same plan for one device's shards."""

from collections.abc import Hashable, Mapping
from dataclasses import fields, replace
from math import prod
from typing import Any, TypeAlias, TypeVar

from .jobs import Dim, Job, MeshAxes, Tensor
from .loops import Loop

MeshSizes: TypeAlias = Mapping[Hashable, int]
Part = TypeVar("Part")


def shards_of(names: MeshAxes, sizes: MeshSizes) -> int:
    return prod(sizes[name] for name in names)


class Sharder:
    """Splits each dim in `over` over its mesh axes, with padding if they do not divide it."""

    def __init__(self, over: Mapping[Dim, MeshAxes], sizes: MeshSizes) -> None:
        counts = {dim: shards_of(names, sizes) for dim, names in over.items() if names}
        self._new: dict[Any, Any] = {
            x: Dim(x.tiles(n), over[x], n, -x.size % n) for x, n in counts.items()
        }

    def __call__(self, part: Part) -> Part:
        """Any part of the IR, or a container of such parts, with those dims replaced."""
        x: Any = part
        if isinstance(x, Tensor | Job) and x not in self._new:
            self._new[x] = replace(x, **{f.name: self(getattr(x, f.name)) for f in fields(x)})
        if isinstance(x, Dim | Tensor | Job):
            x = self._new.get(x, x)
        elif isinstance(x, tuple | list | frozenset | dict):
            items = map(self, x.items() if isinstance(x, dict) else x)
            x = getattr(x, "_make", type(x))(items)
        if isinstance(x, Loop) and x.block > x.dim.size:
            sweep = x.sweep._replace(folds=1) if x.sweep and x.dim.size % x.sweep.folds else x.sweep
            x = x._replace(block=x.dim.size, sweep=sweep)
        return x
