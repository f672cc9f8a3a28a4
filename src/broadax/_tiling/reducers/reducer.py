"""Merging the devices' shares of a result, when a dim that it reduces is split over a mesh.

Each collective is one that the whole arrays would need too, and has the same type.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.rounding import cast
from ..analysis.signatures import reducer_name
from ..ir.dims import Dim, MeshAxes, mesh_axes_of
from ..ir.jobs import Job, Tensor
from ..tiles.blocks import Block, block_of
from ..tiles.spans import Spans, extents_of
from .table import Arrays, Reducer, as_shift, filler_of, rescaled, unit_for

Shared: TypeAlias = dict[tuple[Any, Tensor, frozenset[Dim]], Block]
"""The largest scores along some dims, and the sums of their exponentials, over all devices."""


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
        means = (job.softmax for job in jobs if job.softmax and job.softmax.total)
        self._weights = {softmax.scores for softmax in means}
        self._late: set[Tensor] = set()

    def finished(
        self, job: Job, reducer: Reducer, state: Arrays, spans: Spans, shared: Shared
    ) -> Arrays:
        """The results of `job`, from this device's `state`. Each tile has its own `shared`."""
        if not mesh_axes_of(job.reduced):
            return reducer.finish(state)
        if reducer.across:
            return reducer.finish(reducer.across(state))
        if job.op.primitive is lax.reduce_max_p and job.operands[0] in self._scores:
            return [_peak(job, job.operands[0], state[0], spans, shared)]
        if job.softmax:
            scores = job.softmax.scores
            peak = _peak(job, scores, state[0], spans, shared)
            if job.softmax.total:
                state = _with_whole_weight(job, state, peak, spans, shared)
            else:
                state = rescaled(state, peak)
                if scores in self._weights:
                    return reducer.finish([*state[:-1], _total(job, state[-1], spans, shared)])
        (x,), (share,) = job.results, reducer.finish(state)
        share = cast(share, dtype=x.value.dtype)
        if x in self._read:
            return [_merged(job, share)]
        self._late.add(x)
        return [share]

    def after_loops(self, sink: Job, array: jax.Array) -> jax.Array:
        return _merged(sink, array) if sink.results[0] in self._late else array


def _with_whole_weight(
    job: Job, state: Arrays, peak: jax.Array, spans: Spans, shared: Shared
) -> Arrays:
    """The state of a mean with the weight of all devices, so that their shares add up to it."""
    middle = len(state) // 2
    own = rescaled(state[: middle + 1], peak)
    weight = _total(job, own[-1], spans, shared)
    scale = jnp.exp(state[0] - as_shift(peak)).astype(weight.dtype)
    scale *= unit_for(weight) / unit_for(state[middle])
    return [*own[:-1], weight, *(x * scale for x in state[middle + 1 :])]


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
    bits = x[..., None].view(words)
    blank = jnp.broadcast_to(filler[None].view(words), bits.shape)
    return (lax.psum(bits ^ blank, axes) ^ blank).view(x.dtype)[..., 0]


def _peak(job: Job, scores: Tensor, own: jax.Array, spans: Spans, shared: Shared) -> jax.Array:
    narrow = cast(own, dtype=scores.value.dtype)
    return cast(_once(lax.pmax, job, scores, narrow, spans, shared), dtype=own.dtype)


def _total(job: Job, own: jax.Array, spans: Spans, shared: Shared) -> jax.Array:
    assert job.softmax
    total = _once(lax.psum, job, job.softmax.scores, own, spans, shared)
    return cast(total, dtype=own.dtype)


def _once(
    collective: Any, job: Job, scores: Tensor, own: jax.Array, spans: Spans, shared: Shared
) -> jax.Array:
    """`own` has the dims of the result of `job`, and varies only along those of `scores`."""
    dims, key = job.results[0].dims, (collective, scores, frozenset(job.reduced))
    if key not in shared:
        rows = own[tuple(slice(None) if dim in scores.dims else 0 for dim in dims)]
        extents = extents_of((dim for dim in dims if dim in scores.dims), spans)
        shared[key] = block_of(collective(rows, mesh_axes_of(job.reduced)), extents)
    return shared[key].array(extents_of(dims, spans))
