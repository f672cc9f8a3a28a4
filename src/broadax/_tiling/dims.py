"""Giving the axes of a region global names.

In `exp(x[:, None] - y).sum(1)`, the first axes of the difference, the exponential and the sum are
one `Dim`. An axis that a reshape takes apart anywhere in the region is a product of several.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from .._jaxpr.graph import Op, Value
from .regions import Region
from .signatures import RESHAPES, Signature, order_of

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


@dataclass(eq=False)
class _Axis:
    """An entry of a union-find forest. It is merged with one other, or split in two."""

    dim: Dim
    owners: set[Hashable]
    """The values and operations that have it. No two axes of one owner are merged."""
    stands_for: list[_Axis] = field(default_factory=list)

    def factors(self) -> list[_Axis]:
        return [x for axis in self.stands_for for x in axis.factors()] or [self]

    def split(self, major: int) -> None:
        sizes = major, self.dim.size // major
        self.stands_for = [_Axis(Dim(size), set(self.owners)) for size in sizes]


def _unify(left: Sequence[_Axis], right: Sequence[_Axis]) -> None:
    """Merges the axes of two shapes of one size, as far as their sizes divide each other."""
    stacks, passed = (list(left[::-1]), list(right[::-1])), [1, 1]
    while all(stacks):
        for stack in stacks:
            stack += reversed(stack.pop().factors())
        small, large = sorted((stack[-1] for stack in stacks), key=lambda axis: axis.dim.size)
        if passed[0] != passed[1] or large.dim.size % small.dim.size:
            behind = passed.index(min(passed))
            passed[behind] *= stacks[behind].pop().dim.size
        elif large.dim.size != small.dim.size:
            large.split(small.dim.size)
        else:
            young, old = sorted((stack.pop() for stack in stacks), key=lambda x: len(x.owners))
            if young.owners.isdisjoint(old.owners):
                young.stands_for = [old]
                old.owners |= young.owners


class Names:
    """The usual dims of each label and axis in a region.

    They are only a preference: in `k * k.T`, one of the two readings needs `k` with others.
    """

    def __init__(self, region: Region, signatures: Mapping[Op, Signature]) -> None:
        self._axes: dict[Hashable, _Axis] = {}
        for op in region.ops:
            signature = signatures[op]
            # A stored array links no two of its readers: `x[:, None] - x` has two dims.
            owners = [x if x in region.values else (op, i) for i, x in enumerate(op.operands)]
            arrays = [
                [self._axis(owner, i, n) for i, n in enumerate(value.shape)]
                for owner, value in zip(
                    [*owners, *op.results], [*op.operands, *op.results], strict=True
                )
            ]
            if op.primitive in RESHAPES:
                sides = [arrays[0][i] for i in order_of(op)], arrays[1]
                before, after = ([x for x in axes if x.dim.size > 1] for axes in sides)
                _unify(before, after)
            for axes, labels in zip(arrays, (*signature.operands, *signature.results), strict=True):
                for axis, label in zip(axes, labels, strict=True):
                    if label is not None:
                        _unify([self._axis(op, label, axis.dim.size)], [axis])

    def _axis(self, owner: Hashable, place: int, size: int) -> _Axis:
        if (owner, place) not in self._axes:
            self._axes[owner, place] = _Axis(Dim(size), {owner})
        return self._axes[owner, place]

    def dims(self, owner: Op | Value, place: int, size: int) -> tuple[Dim, ...]:
        """Of an operation's label, or of a value's axis."""
        factors = self._axis(owner, place, size).factors()
        return tuple(axis.dim for axis in factors if size > 1)
