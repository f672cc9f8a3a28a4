"""Giving the axes of a region global names.

In `exp(x[:, None] - y).sum(1)`, the first axes of the difference, the exponential and the sum are
one `Dim`. An axis that a reshape takes apart anywhere in the region is a product of several.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

MeshAxes: TypeAlias = tuple[Hashable, ...]


@dataclass(frozen=True, eq=False)
class Dim:
    """On a mesh, `size` is that of one device's shard."""

    size: int
    mesh_axes: MeshAxes = ()
    """Those that it is split over, the major one first."""
    shards: int = 1

    @property
    def full_size(self) -> int:
        return self.size * self.shards

    def tiles(self, block: int) -> int:
        return -(-self.size // block)


Axes: TypeAlias = tuple[tuple[Dim, ...], ...]
"""For each axis of an array, its factors, the major one first. An axis of one element has none."""
Sizes: TypeAlias = Mapping[Dim, int]
"""How much of each `Dim` a tile takes. It takes all of one that is not named."""


def flat(axes: Iterable[Iterable[Dim]]) -> tuple[Dim, ...]:
    return tuple(dim for axis in axes for dim in axis)


def mesh_axes_of(dims: Iterable[Dim]) -> MeshAxes:
    return tuple(name for dim in dims for name in dim.mesh_axes)
