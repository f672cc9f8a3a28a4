"""The reducer for the sums of `logsumexp` and of a softmax, and how those are recognised.

Such a sum can run along with the maximum: each tile shifts by its own, and is rescaled when it is
merged. That is the online softmax of Milakov and Gimelshein (2018), on which flash attention rests.

A tile that is all masked gives each of its terms a weight of 1, where the whole row gives it none.
So a sum is taken this way only if that cannot overflow: the sum of the exponentials themselves, or
a mean of one other array.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.exponents import decomposed, power_of_two
from ..._arrays.operands import accumulator
from ..._arrays.reductions import extreme_and_count, peak_and_weight
from ..._arrays.rounding import cast
from ..analysis.signatures import IDENTITIES, REDUCERS, neutral
from ..ir.jobs import Dim, Job, Tensor, makers_in, total_type
from ..tiles.blocks import Block, block_of, reduced
from ..tiles.spans import Spans
from ..tiles.tile import Tile
from .reducer import MAX_PLAIN_STEPS, Arrays, Collective, Collectives, Reducer, added, zeros

LOGSUMEXP, SOFTMAX = "online logsumexp", "online softmax"
"""Its two names. In a `logsumexp`, the shift is 0 where the largest score is not finite."""

_KEEP = IDENTITIES | {lax.convert_element_type_p}
_MAX_CHAIN = 8


class OnlineSoftmax(Reducer):
    """For a job that stands for `sum(exp(scores - shift))`, or `sum(exp(...) / total * values)`.

    The state has the largest score so far, the *peak*, and the sum of the exponentials relative to
    it, the *weight*. For a mean it also has the weighted sum, times `_unit_for` the weight. That is
    about as large as the mean, so it overflows and underflows no sooner, and a power of two rounds
    nothing. A share has the tile's peak and weight, and for a mean, its divisor and its result.
    """

    size = 3

    def __init__(self, job: Job, shares: int) -> None:
        super().__init__(job, shares)
        self._scores = job.operands[0]
        others = {x for part in job.fused[2:] for x in part.operands} - makers_in(job.fused).keys()
        self._total = next(iter(others.difference(job.operands)), None)
        self._zeros = zeros(total_type(job), shares > MAX_PLAIN_STEPS)
        self._weight = len(self._zeros)
        """Its place in the state, after what a compensated sum has lost."""

    def start(self) -> Sequence[np.ndarray]:
        dtype = np.dtype(accumulator(self._scores.value.dtype, total_type(self.job)))
        return [neutral("max", dtype), *self._zeros * (2 if self._total else 1)]

    def share(self, tile: Tile) -> list[Block]:
        """The job's own chain, with the tile's peak as the shift, and its weight as the total."""
        (sub, exp, *rest, last), job, weights = self.job.fused, self.job, []
        is_weighed = (self._scores, frozenset(job.reduced)) in tile.weighed
        if is_weighed and not self._total:
            return weighed_in(tile, job, self._scores)
        inner, peak = tile.child(), peak_in(tile, job, self._scores)
        inner.keep(sub.operands, [_fresh(tile, job, self._scores), peak.map(_as_shift)])
        for each in sub, exp:
            inner.keep(each.results, inner.made(each))
        if self._total:
            dtype, powers = self._total.value.dtype, inner.block(exp.results[0], True)
            powers = powers.map(lambda x: cast(x, dtype=accumulator(x.dtype, dtype)))
            if is_weighed:
                weight = weighed_in(tile, job, self._scores)[1]
            else:
                weight = reduced("sum", powers, job.reduced, tile.extents(job.dims), tile.style)
            # With weights that add up to under 1 after rounding, the tile's mean cannot overflow.
            most = float(jnp.finfo(dtype).max)
            divisor = weight.map(lambda x: cast(jnp.clip(x * (1 + 2**-6), 1, most), dtype=dtype))
            inner.keep([self._total], [divisor])
            weights = [weight, divisor]
        for each in rest:
            inner.keep(each.results, inner.made(each))
        return [peak, *weights, *inner.operation(last).run()]

    def update(self, state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        dtype, at = total_type(self.job), self._weight
        peak = lax.max(state[0], own := share[0].astype(state[0].dtype))
        new = jnp.exp(own - _as_shift(peak)).astype(dtype)
        weight = added(_rescaled(state[: at + 1], peak)[1:], share[1].astype(dtype) * new)
        if not self._total:
            return peak, *weight
        unit, old = _unit_for(weight[-1]), jnp.exp(state[0] - _as_shift(peak)).astype(dtype)
        sums = [x * (old * unit / _unit_for(state[at])) for x in state[at + 1 :]]
        return peak, *weight, *added(sums, share[3] * (share[2].astype(dtype) * new * unit))

    def finish(self, state: Arrays) -> Arrays:
        result, weight = state[-1], state[self._weight]
        result = result / (weight * _unit_for(weight)) if self._total else result
        is_guarded = self.job.reducer == LOGSUMEXP
        return [result if is_guarded else jnp.where(jnp.isfinite(state[0]), result, np.nan)]

    def collective(self) -> Collective:
        return lax.psum

    def statistics(self) -> Collection[tuple[Collective, Tensor]]:
        return [(lax.pmax, self._scores), *([(lax.psum, self._scores)] if self._total else [])]

    def merge(self, state: Arrays, tile: Tile, mesh: Collectives) -> Arrays:
        """With the peak and the weight of all devices, their shares of a mean add up to it."""
        peak, at = peak_over(mesh, self._scores, state[0], self.job, tile), self._weight
        *lost, own = _rescaled(state[: at + 1], peak)
        if (lax.psum, self._scores) not in mesh.statistics:
            return super().merge([*lost, own], tile, mesh)
        weight = cast(mesh.once(lax.psum, self._scores, own, self.job, tile), dtype=own.dtype)
        if not self._total:
            return self.finish([*lost, weight])
        scale = jnp.exp(state[0] - _as_shift(peak)).astype(weight.dtype)
        scale *= _unit_for(weight) / _unit_for(state[at])
        return super().merge([*lost, weight, *(x * scale for x in state[at + 1 :])], tile, mesh)


def _fresh(tile: Tile, job: Job, scores: Tensor, name: str = "max") -> Block:
    nothing = neutral(name, scores.value.dtype)
    return tile.operation(job).only_fresh(tile.block(scores, True), nothing)


def peak_in(tile: Tile, job: Job, scores: Tensor) -> Block:
    """The largest of a tile's `scores`, along the dims that `job` reduces. Jobs share it."""
    key = scores, frozenset(job.reduced)
    if key in tile.weighed:
        return weighed_in(tile, job, scores)[0].map(partial(cast, dtype=scores.value.dtype))
    if key not in tile.statistics:
        block, extents = _fresh(tile, job, scores), tile.extents(job.dims)
        tile.statistics[key] = reduced("max", block, job.reduced, extents, tile.style)
    return tile.statistics[key]


def weighed_in(tile: Tile, job: Job, scores: Tensor, counts: bool = False) -> list[Block]:
    """That peak and its weight, from one reduction, in float32 or wider.

    If it `counts`, they are the extreme that `job` looks for, and how many elements equal it.
    """
    name = "min" if job.reducer == "min" else "max"
    keys = [(i, name, counts, scores, frozenset(job.reduced)) for i in range(2)]
    if keys[0] not in tile.statistics:
        extents, block = tile.extents(scores.dims), _fresh(tile, job, scores, name)
        x = cast(block.array(extents), dtype=accumulator(scores.value.dtype))
        axes = [i for i, dim in enumerate(extents) if dim in job.reduced]
        both = extreme_and_count(x, axes, name == "max") if counts else peak_and_weight(x, axes)
        kept = {dim: n for dim, n in extents.items() if dim not in job.reduced}
        tile.statistics |= zip(keys, (block_of(each, kept) for each in both), strict=True)
    return [tile.statistics[key] for key in keys]


def peak_over(mesh: Collectives, scores: Tensor, own: jax.Array, job: Job, tile: Tile) -> jax.Array:
    """The largest of all devices' peaks. It is sent in the dtype of the scores."""
    narrow = cast(own, dtype=scores.value.dtype)
    return cast(mesh.once(lax.pmax, scores, narrow, job, tile), dtype=own.dtype)


def _as_shift(peak: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(peak), peak, jnp.zeros_like(peak))


def _rescaled(state: Arrays, peak: jax.Array) -> list[jax.Array]:
    """A peak and its weight, relative to another `peak` that is no lower."""
    scale = jnp.exp(state[0] - _as_shift(peak)).astype(state[-1].dtype)
    return [peak, *(jnp.where(x == 0, x, x * scale) for x in state[1:])]


def _unit_for(weight: jax.Array) -> jax.Array:
    """The power of two that brings `weight` to between a half and 1."""
    return power_of_two(-1 - decomposed(weight)[1], weight.dtype)


def _is_float(tensor: Tensor) -> bool:
    dtype = tensor.value.dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def online_forms(jobs: Sequence[Job], sinks: Sequence[Job]) -> dict[Job, Job]:
    """For each sink that is such a sum, a job with the same result that does without the shift."""
    makers = makers_in(jobs)

    def source(x: Tensor, through: frozenset[object]) -> Tensor:
        while (job := makers.get(x)) and job.op.primitive in through and _is_float(x):
            x = job.operands[0]
        return x

    def maximum(x: Tensor, guarded: bool = False) -> tuple[Job, bool] | None:
        """The `max` that gives `x`, and whether `x` is 0 where that is not finite."""
        if not (job := makers.get(source(x, IDENTITIES))):
            return None
        match job.op.primitive, job.operands:
            case lax.reduce_max_p, _:
                return job, guarded
            case lax.max_p, (a, b) if a.value.is_number(-np.inf) or b.value.is_number(-np.inf):
                return maximum(a if b.value.is_number(-np.inf) else b, guarded)
            case lax.select_n_p, (test, zero, rest) if zero.value.is_number(0) and test in makers:
                check = makers[test]
                if check.op.primitive is lax.is_finite_p and check.operands == (rest,):
                    return maximum(rest, True)
        return None

    def adds_up(x: Tensor, powers: Tensor, over: set[Dim]) -> bool:
        job = makers.get(source(x, _KEEP))
        if not job or job.op.primitive is lax.dot_general_p or set(job.reduced) != over:
            return False
        return REDUCERS.get(job.op.primitive) == "sum" and source(job.operands[0], _KEEP) is powers

    def chains(job: Job, later: tuple[Job, ...]) -> Iterator[tuple[Job, ...]]:
        """The ways from an exponential to `job` along which the result is linear in it."""
        kind, chain = job.op.primitive, (job, *later)
        if kind is lax.exp_p:
            yield chain
        elif len(chain) < _MAX_CHAIN and (not later or kind in _KEEP | {lax.mul_p, lax.div_p}):
            for x in job.operands[: 1 if kind is lax.div_p else 2]:
                if x.computed and x in makers and _is_float(x) and job.operands.count(x) == 1:
                    yield from chains(makers[x], chain)

    def online(chain: tuple[Job, ...]) -> Job | None:
        exp, *_, sink = chain
        sub, over = makers.get(exp.operands[0]), set(sink.reduced)
        if not sub or sub.op.primitive is not lax.sub_p or not over <= set(sub.operands[0].dims):
            return None
        scores, shift = sub.operands
        found = maximum(shift)
        if not found or found[0].operands != (scores,) or set(found[0].reduced) != over:
            return None
        divisors = (job.operands[1] for job in chain if job.op.primitive is lax.div_p)
        total = next((x for x in divisors if adds_up(x, exp.results[0], over)), None)
        others = [x for job in chain[1:] for x in job.operands]
        for x in (*(job.results[0] for job in chain[:-1]), *([total] if total else [])):
            others.remove(x)
        own = {shift, total, *(job.results[0] for job in (sub, *chain))}
        if not own.isdisjoint(others) or len(others) != (total is not None):
            return None
        name = LOGSUMEXP if found[1] else SOFTMAX
        return replace(sink, operands=(scores, *others), reducer=name, fused=(sub, *chain))

    sums = (x for x in sinks if REDUCERS.get(x.op.primitive) == "sum" and _is_float(x.results[0]))
    forms = ((sink, online(chain)) for sink in sums for chain in chains(sink, ()))
    return {sink: form for sink, form in forms if form}
