"""Dims, tensors and jobs: the axes, values and operations of a region, with global names.

In `exp(x[:, None] - y).sum(1)`, the first axes of the difference, the exponential and the sum are
one `Dim`. An axis that a reshape takes apart anywhere in the region is a product of several.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.operands import accumulator
from ..._jaxpr.graph import Op, Value, flood
from ..._views.primitives import add_p, read_p
from ..analysis.regions import Region
from ..analysis.signatures import INDEXINGS, is_sparse

MeshAxes: TypeAlias = tuple[Hashable, ...]


@dataclass(frozen=True, eq=False)
class Dim:
    """On a mesh, `size` is that of one device's shard."""

    size: int
    mesh_axes: MeshAxes = ()
    """Those that it is split over, the major one first."""
    shards: int = 1
    padding: int = 0
    """How many elements the last shards have that the whole dim lacks."""

    @property
    def full_size(self) -> int:
        return self.size * self.shards - self.padding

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


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value with names for its axes."""

    value: Value
    axes: Axes
    dims: tuple[Dim, ...]
    """Those that it varies along."""
    computed: bool = False
    """Whether each pass that needs it computes it, because it is never stored."""

    def nbytes(self, sizes: Sizes) -> int:
        """In a tile. Narrower elements are computed in four bytes."""
        return extent(self.dims, sizes) * self._width

    @cached_property
    def _width(self) -> int:
        return max(self.value.dtype.itemsize, 4)


def extent(dims: Iterable[Dim], sizes: Sizes) -> int:
    return prod([sizes.get(dim, dim.size) for dim in dims])


@dataclass(frozen=True, eq=False)
class Job:
    """An operation with names for its axes."""

    op: Op
    region: Region
    operands: tuple[Tensor, ...]
    seen: tuple[Axes, ...]
    """The axes that it sees each operand with, after any broadcasts, transposes and reshapes."""
    results: tuple[Tensor, ...]
    dims: tuple[Dim, ...]
    whole: frozenset[Dim] = frozenset()
    """The dims that it cannot be cut along."""
    moves: bool = False
    reducer: str | None = None
    """If it reduces, the name of the reducer that merges the shares of its tiles."""
    fused: tuple[Job, ...] = ()
    """If it stands for a chain of jobs, which its reducer runs in its own way, those."""

    @property
    def parts(self) -> tuple[Job, ...]:
        return self.fused or (self,)

    @cached_property
    def reduced(self) -> tuple[Dim, ...]:
        return tuple(x for x in self.dims if x not in self.results[0].dims and x not in self.whole)


def makers_in(jobs: Iterable[Job]) -> dict[Tensor, Job]:
    return {x: job for job in jobs for x in job.results}


def behind(tensors: Iterable[Tensor], makers: Mapping[Tensor, Job]) -> set[Tensor]:
    """`tensors`, and all that `makers` compute them from."""
    return flood(tensors, lambda x: makers[x].operands if x in makers else ())


def picked_by(job: Job) -> Tensor | None:
    """The elements that a strided read, a gather or a scatter moves, if it is not sparse."""
    kind = job.op.primitive
    if kind not in (read_p, add_p) and (kind not in INDEXINGS or is_sparse(job.op)):
        return None
    reads = kind in (read_p, lax.gather_p)
    return job.results[0] if reads else replace(job.operands[-1], dims=flat(job.seen[-1]))


def is_thin(matmul: Job, long: set[Dim]) -> bool:
    """Whether it may run as `(a * b).sum()`, since one of its arrays has all `long` dims."""
    op = matmul.op
    return (
        all(jnp.issubdtype(x.dtype, jnp.floating) for x in (*op.operands, *op.results))
        and not isinstance(op.eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and any(long.issubset(flat(x)) for x in (*matmul.seen, matmul.results[0].axes))
    )


def has_exponents(product: Job) -> bool:
    """Whether it is held as a mantissa and an exponent. In another order it could overflow."""
    return jnp.issubdtype(product.op.results[0].dtype, jnp.floating)


def total_type(job: Job) -> np.dtype:
    first, result = job.op.operands[0].dtype, job.op.results[0].dtype
    is_matmul = job.op.primitive is lax.dot_general_p
    return np.dtype(accumulator(result if is_matmul else first, result))
