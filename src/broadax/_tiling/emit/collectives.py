"""Merging the devices' shares of a result, when a dim that it reduces is split over a mesh.

Each collective is one that the whole arrays would need too, and has the same type.
"""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.rounding import cast
from ..dims import Dim, MeshAxes, mesh_axes_of
from ..jobs import Job, Tensor
from ..signatures import reducer_name
from .blocks import Block, block_of
from .reducers import Arrays, Reducer, filler_of, rescaled
from .windows import Windows, extents_of

Peaks: TypeAlias = dict[tuple[Tensor, frozenset[Dim]], Block]
"""The largest scores along some dims."""


def has_collective(job: Job) -> bool:
    """JAX has none for a product, for the bits of integers, or for the order of complex numbers."""
    name, dtype = reducer_name(job.op), job.op.operands[0].dtype
    if name in ("and", "or"):
        return job.op.results[0].dtype == jnp.bool_
    return name in ("sum", "pick") or not (name == "prod" or dtype.kind == "c")


class Collectives:
    """Those of a nest that runs `jobs`. A result that no job reads is merged after the loops."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._read = {x for job in jobs for x in job.operands}
        self._scores = {job.softmax.scores for job in jobs if job.softmax}
        self._late: set[Tensor] = set()

    def finished(
        self, job: Job, reducer: Reducer, state: Arrays, windows: Windows, peaks: Peaks
    ) -> Arrays:
        """The results of `job`, from this device's `state`. The jobs of one tile share `peaks`."""
        if not mesh_axes_of(job.reduced):
            return reducer.finish(state)
        if reducer.across:
            return reducer.finish(reducer.across(state))
        if job.op.primitive is lax.reduce_max_p and job.operands[0] in self._scores:
            return [_peak(job, job.operands[0], state[0], windows, peaks)]
        if job.softmax:
            state = _with_one_shift(job, state, windows, peaks)
        (x,), (share,) = job.results, reducer.finish(state)
        share = cast(share, dtype=x.value.dtype)
        if x in self._read:
            return [_merged(job, share)]
        self._late.add(x)
        return [share]

    def after_loops(self, sink: Job, array: jax.Array) -> jax.Array:
        return _merged(sink, array) if sink.results[0] in self._late else array


def _merged(job: Job, x: jax.Array) -> jax.Array:
    name, axes = reducer_name(job.op), mesh_axes_of(job.reduced)
    if name == "sum":
        return lax.psum(x, axes)
    if name == "pick":
        return _picked(x, filler_of(job), axes)
    extreme = lax.pmax if name in ("max", "or") else lax.pmin
    return extreme(x.astype(np.uint8), axes) > 0 if x.dtype == jnp.bool_ else extreme(x, axes)


def _picked(x: jax.Array, filler: np.ndarray, axes: MeshAxes) -> jax.Array:
    """All devices but one have the filler, which may be a NaN. So this adds how the bits differ."""
    words = np.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}")
    blank = filler[None].view(words)
    return (lax.psum(x[..., None].view(words) ^ blank, axes) ^ blank).view(x.dtype)[..., 0]


def _by_row(job: Job, scores: Tensor, array: jax.Array, windows: Windows) -> Block:
    """`array` has the dims of the result of `job`, and varies only along those of `scores`."""
    dims = job.results[0].dims
    row = array[tuple(slice(None) if dim in scores.dims else 0 for dim in dims)]
    return block_of(row, extents_of((dim for dim in dims if dim in scores.dims), windows))


def _peak(job: Job, scores: Tensor, own: jax.Array, windows: Windows, peaks: Peaks) -> jax.Array:
    key, axes = (scores, frozenset(job.reduced)), mesh_axes_of(job.reduced)
    if key not in peaks:
        rows = _by_row(job, scores, cast(own, dtype=scores.value.dtype), windows)
        peaks[key] = rows.map(lambda x: lax.pmax(x, axes))
    return cast(peaks[key].array(extents_of(job.results[0].dims, windows)), dtype=own.dtype)


def _with_one_shift(job: Job, state: Arrays, windows: Windows, peaks: Peaks) -> Arrays:
    """An online softmax's state, such that the devices' results add up."""
    assert job.softmax
    scores, axes = job.softmax.scores, mesh_axes_of(job.reduced)
    state = rescaled(state, _peak(job, scores, state[0], windows, peaks))
    if job.softmax.total:
        weight = len(state) // 2
        rows = _by_row(job, scores, state[weight], windows).map(lambda x: lax.psum(x, axes))
        state[weight] = rows.array(extents_of(job.results[0].dims, windows))
    return state
