"""Reducers: how the tiles' shares of a result are merged, when a dim that it reduces is cut.

A state and a share are each a few arrays with the dims of the result.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.operands import accumulator
from ..._cpu.tiles import MAX_SPLIT
from ..analysis.signatures import ACCUMULATIONS, JOINS, SCATTERS, neutral, reducer_name
from ..analysis.values import depth_of, size_of
from ..exponents import decomposed, joined, multiplied, normalised, power_of_two
from ..ir.dims import flat, mesh_axes_of
from ..ir.jobs import Job, has_exponents, total_type
from ..targets.target import MINOR
from ..tiles.blocks import beats
from ..tiles.spans import Spans, index_type, start_of

MAX_PLAIN_STEPS = 256
"""With more shares than this, a running sum also keeps what its roundings have lost."""

Arrays: TypeAlias = Sequence[jax.Array]


class Reducer(NamedTuple):
    start: Sequence[np.ndarray]
    """For each array of the state, the number that it is filled with."""
    merge: Callable[[Arrays, Arrays, Spans], Arrays]
    """From a state, the share of a tile and where that lies, to the next state."""
    finish: Callable[[Arrays], Arrays] = lambda state: state[-1:]
    across: Callable[[Arrays], Arrays] | None = None
    """From each device's state to that of all, if no collective merges the results themselves."""
    in_place: bool = False
    """Whether a scatter has no share, and takes the state for its table."""


def reducer_for(job: Job, shares: int) -> Reducer:
    """For a job whose result is merged from so many `shares`."""
    name, op = reducer_name(job.op), job.op
    if job.softmax:
        return _online_softmax(job, _sum(total_type(job), shares > MAX_PLAIN_STEPS))
    # In place, a count in float32 would stop at 2**24. But a large table costs too much as a share.
    is_large = MINOR * shares * size_of(op.results[0]) > size_of(op.operands[-1])
    if op.primitive in ACCUMULATIONS and shares > 1 and is_large:
        return reducer_for(job, 1)._replace(in_place=True)
    if name == "sum" and op.primitive in SCATTERS:
        # Given a plain sum, XLA would scatter into the total after all.
        return _sum(total_type(job), compensated=shares > 1)
    if name == "sum":
        # A deep matmul's total is often as large as a weight matrix, and is not doubled.
        rows = depth_of(op) and min(prod(x.shape) for x in op.operands) > MAX_SPLIT * depth_of(op)
        return _sum(total_type(job), shares > MAX_PLAIN_STEPS * (MAX_PLAIN_STEPS if rows else 1))
    if op.primitive is lax.reduce_prod_p and has_exponents(job):
        return Reducer(
            [np.ones((), total_type(job)), np.zeros((), np.int32)],
            lambda old, new, _: normalised(*multiplied(old, new)),
            lambda state: [joined(*state)],
        )
    if name in JOINS:
        dtype = total_type(job) if name == "prod" else op.results[0].dtype
        return Reducer([neutral(name, dtype)], lambda old, new, _: [JOINS[name](*old, *new)])
    return {"top_k": _top_k, "pick": _pick}.get(name, _first_extreme)(job)


def _sum(dtype: np.dtype, compensated: bool) -> Reducer:
    zero = np.zeros((), dtype)
    if not (compensated and jnp.issubdtype(dtype, jnp.inexact)):
        return Reducer([zero], lambda old, new, _: [old[0] + new[0].astype(dtype)])

    def merge(state: Arrays, share: Arrays, _: Spans) -> Arrays:
        lost, total = state
        term = share[0].astype(dtype) + lost
        new = total + term
        return jnp.where(jnp.isfinite(new), term - (new - total), zero), new

    return Reducer([zero, zero], merge)


def _first_extreme(job: Job) -> Reducer:
    """As in one array, the first extreme wins, and a NaN is one."""
    finder = reducer_name(job.op)

    def merge(state: Arrays, share: Arrays, _: Spans) -> Arrays:
        (old, was), (new, place) = state, share
        better = beats(finder, new, old) | (~beats(finder, old, new) & (place < was))
        return jnp.where(better, new, old), jnp.where(better, place, was)

    def across(state: Arrays) -> Arrays:
        values, places = (lax.all_gather(x, mesh_axes_of(job.reduced)) for x in state)
        best = jnp.take_along_axis(values, getattr(jnp, finder)(values, 0)[None], 0)
        return best[0], jnp.where((values == best) | (values != values), places, last).min(0)

    last = neutral("min", index_type(prod(dim.full_size for dim in job.reduced)))
    return Reducer(
        [neutral(finder.removeprefix("arg"), job.op.operands[0].dtype), last], merge, across=across
    )


def _top_k(job: Job) -> Reducer:
    """Tiles and devices come in order, and of equal elements `top_k` takes the first."""
    params, (major,), axes = job.op.eqn.params, job.reduced, job.results[0].axes
    stride = job.op.operands[0].shape[params["axis"]] // major.full_size
    axis = len(flat(axes[: params["axis"]]))
    end = axis + len(axes[params["axis"]])

    def in_one_axis(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:axis], -1, *x.shape[end:])

    def best_of(candidates: Iterable[jax.Array], shape: Sequence[int]) -> Arrays:
        values, places = candidates
        best, order = lax.top_k(values, params["k"], axis=axis)
        return best.reshape(shape), jnp.take_along_axis(places, order, axis).reshape(shape)

    def merge(state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        if not (span := spans.get(major)):
            return share
        old, was, new, places = map(in_one_axis, (*state, *share))
        if span.stale is not None:  # what the state has seen ties with its last, and so loses
            fresh = start_of(major, spans, places.dtype) + span.stale.astype(places.dtype)
            new = jnp.where(places < fresh * stride, lax.index_in_dim(old, -1, axis), new)
        both = (jnp.concatenate(pair, axis) for pair in ([old, new], [was, places]))
        merged = zip(share, best_of(both, share[0].shape), strict=True)
        return [jnp.where(span.start == 0, first, x) for first, x in merged]

    def across(state: Arrays) -> Arrays:
        each = (
            lax.all_gather(in_one_axis(x), major.mesh_axes, axis=axis, tiled=True) for x in state
        )
        return best_of(each, state[0].shape)

    start = [np.zeros((), x.dtype) for x in job.op.results]
    return Reducer(start, merge, lambda state: state, across)


def _pick(job: Job) -> Reducer:
    """Each element of a gather comes from the one tile that holds it."""
    return Reducer([filler_of(job)], lambda old, new, _: [jnp.where(new[1], new[0], old[0])])


def filler_of(gather: Job) -> np.ndarray:
    fill: Any = gather.op.eqn.params["fill_value"]
    return np.array(0 if fill is None else fill, gather.op.results[0].dtype)


def as_shift(peak: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(peak), peak, jnp.zeros_like(peak))


def rescaled(state: Arrays, peak: jax.Array) -> list[jax.Array]:
    """The state of an online total, relative to a `peak` that is no lower than its own."""
    scale = jnp.exp(state[0] - as_shift(peak)).astype(state[-1].dtype)
    return [peak, *(jnp.where(x == 0, x, x * scale) for x in state[1:])]


def unit_for(weight: jax.Array) -> jax.Array:
    """The power of two that brings `weight` to between a half and 1."""
    return power_of_two(-1 - decomposed(weight)[1], weight.dtype)


def _online_softmax(job: Job, total: Reducer) -> Reducer:
    """The state has the largest score so far, and the sum of the exponentials relative to it.

    A share has the tile's largest score and its own such sum, its weight. For a weighted mean it
    also has what the tile has divided by, which is about its weight, and the result. The state then
    has the weighted sum too, times `unit_for` the weight. That is about as large as the mean, so
    it overflows and underflows no sooner, and a power of two rounds nothing.
    """
    assert job.softmax
    guarded, is_mean, parts = job.softmax.guarded, job.softmax.total is not None, len(total.start)
    dtype = total_type(job)

    def merge(state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        peak = lax.max(state[0], own := share[0].astype(state[0].dtype))
        new = jnp.exp(own - as_shift(peak)).astype(dtype)
        _, *weights = rescaled(state[: 1 + parts], peak)
        merged = total.merge(weights, [share[1].astype(dtype) * new], spans)
        if not is_mean:
            return peak, *merged
        unit, old = unit_for(merged[-1]), jnp.exp(state[0] - as_shift(peak)).astype(dtype)
        sums = [x * (old * unit / unit_for(state[parts])) for x in state[1 + parts :]]
        term = share[3] * (share[2].astype(dtype) * new * unit)
        return peak, *merged, *total.merge(sums, [term], spans)

    def finish(state: Arrays) -> Arrays:
        result = state[-1] / (state[parts] * unit_for(state[parts])) if is_mean else state[-1]
        return [result if guarded else jnp.where(jnp.isfinite(state[0]), result, np.nan)]

    lowest = neutral("max", np.dtype(accumulator(job.softmax.scores.value.dtype, dtype)))
    return Reducer([lowest, *total.start, *total.start[: parts * is_mean]], merge, finish)
