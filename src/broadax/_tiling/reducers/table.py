"""The reducers of single operations, and the table of all reducers."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.exponents import joined, multiplied, normalised
from ..._cpu.tiles import MAX_SPLIT
from ..analysis.rules import depth_of
from ..analysis.signatures import JOINS, SCATTERS, neutral, reducer_name
from ..ir.jobs import Job, MeshAxes, flat, has_exponents, mesh_axes_of, total_type
from ..tiles.blocks import Block, beats
from ..tiles.spans import Spans, index_type, start_of
from ..tiles.tile import Tile
from .matches import MATCHES, MatchCount
from .reducer import MAX_PLAIN_STEPS, Arrays, Collective, Collectives, Reducer, added, zeros
from .softmax import LOGSUMEXP, SOFTMAX, OnlineSoftmax, peak_in, peak_over


class Join(Reducer):
    """Any of `JOINS`: one operation joins two shares."""

    def start(self) -> Sequence[np.ndarray]:
        dtype = total_type(self.job) if self.job.reducer == "prod" else self.op.results[0].dtype
        return [neutral(reducer_name(self.op), dtype)]

    def update(self, state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        return [JOINS[reducer_name(self.op)](*state, *share)]

    def collective(self) -> Collective | None:
        """JAX has none for a product, for the bits of integers, or to order complex numbers."""
        name, dtype = reducer_name(self.op), self.op.results[0].dtype
        name = {"or": "max", "and": "min"}.get(name, name) if dtype.kind == "b" else name
        if name == "xor":  # which XLA cannot do across devices
            return lambda x, on: lax.reduce_xor(lax.all_gather(x, on), (0,))
        if name not in ("max", "min") or dtype.kind == "c":
            return None
        extreme = lax.pmax if name == "max" else lax.pmin
        return (lambda x, on: extreme(x.astype(np.uint8), on) > 0) if dtype.kind == "b" else extreme


class Max(Join):
    """An online softmax of the same scores needs their maximum too, so they share it."""

    def share(self, tile: Tile) -> list[Block]:
        if self.op.primitive is not lax.reduce_max_p:
            return super().share(tile)
        return [peak_in(tile, self.job, self.job.operands[0])]

    def merge(self, state: Arrays, tile: Tile, mesh: Collectives) -> Arrays:
        scores = self.job.operands[0]
        if self.op.primitive is lax.reduce_max_p and (lax.pmax, scores) in mesh.statistics:
            return [peak_over(mesh, scores, state[0], self.job, tile)]
        return super().merge(state, tile, mesh)


class Sum(Reducer):
    def start(self) -> Sequence[np.ndarray]:
        most, depth = MAX_PLAIN_STEPS, depth_of(self.op)
        if self.op.primitive in SCATTERS:  # given a plain sum, XLA would scatter into it after all
            most = 1
        elif depth and min(x.size for x in self.op.operands) > MAX_SPLIT * depth:
            most **= 2  # this total is often as large as a weight matrix, and is not doubled
        return zeros(total_type(self.job), self.shares > most and not self.is_in_place())

    def update(self, state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        return added(state, share[0])

    def collective(self) -> Collective:
        return lax.psum


class Product(Reducer):
    """Of floats. With the exponent kept apart, no order of the tiles can overflow."""

    def start(self) -> Sequence[np.ndarray]:
        return [np.ones((), total_type(self.job)), np.zeros((), np.int32)]

    def update(self, state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        return normalised(*multiplied(state, share))

    def finish(self, state: Arrays) -> Arrays:
        return [joined(*state)]


class FirstExtreme(Reducer):
    """The extreme so far, and its place. As in one array, the first wins, and a NaN is one."""

    def start(self) -> Sequence[np.ndarray]:
        last = neutral("min", index_type(prod(dim.full_size for dim in self.job.reduced)))
        return [neutral(reducer_name(self.op).removeprefix("arg"), self.op.operands[0].dtype), last]

    def update(self, state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        (old, was), (new, place), name = state, share, reducer_name(self.op)
        better = beats(name, new, old) | (~beats(name, old, new) & (place < was))
        return jnp.where(better, new, old), jnp.where(better, place, was)

    def merge(self, state: Arrays, tile: Tile, mesh: Collectives) -> Arrays:
        values, places = (lax.all_gather(x, mesh_axes_of(self.job.reduced)) for x in state)
        best = jnp.take_along_axis(values, getattr(jnp, reducer_name(self.op))(values, 0)[None], 0)
        return [jnp.where((values == best) | (values != values), places, self.start()[1]).min(0)]

    def may_merge(self, shard: int) -> bool:
        return self.op.operands[0].dtype.kind != "c"


class TopK(Reducer):
    """Tiles and devices come in order, and of equal elements `top_k` takes the first."""

    def start(self) -> Sequence[np.ndarray]:
        return [np.zeros((), x.dtype) for x in self.op.results]

    def update(self, state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        (major,), axis = self.job.reduced, self._axis()
        if not (span := spans.get(major)):
            return share
        old, was, new, places = map(self._in_one_axis, (*state, *share))
        if span.stale is not None:  # what the state has seen ties with its last, and so loses
            stride = self.op.operands[0].shape[self.op.eqn.params["axis"]] // major.full_size
            fresh = start_of(major, spans, places.dtype) + span.stale.astype(places.dtype)
            new = jnp.where(places < fresh * stride, lax.index_in_dim(old, -1, axis), new)
        both = (jnp.concatenate(pair, axis) for pair in ([old, new], [was, places]))
        merged = zip(share, self._best_of(both, share[0].shape), strict=True)
        return [jnp.where(span.start == 0, first, x) for first, x in merged]

    def finish(self, state: Arrays) -> Arrays:
        return state

    def merge(self, state: Arrays, tile: Tile, mesh: Collectives) -> Arrays:
        names, axis = mesh_axes_of(self.job.reduced), self._axis()
        each = (lax.all_gather(self._in_one_axis(x), names, axis=axis, tiled=True) for x in state)
        return self._best_of(each, state[0].shape)

    def may_merge(self, shard: int) -> bool:
        return shard >= self.least_block() and self.op.operands[0].dtype.kind != "c"

    def least_block(self) -> int:
        return self.op.eqn.params["k"]

    def _axis(self, offset: int = 0) -> int:
        """Among the dims of the result, where its ranked axis starts."""
        return len(flat(self.job.results[0].axes[: self.op.eqn.params["axis"] + offset]))

    def _in_one_axis(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[: self._axis()], -1, *x.shape[self._axis(1) :])

    def _best_of(self, candidates: Iterable[jax.Array], shape: Sequence[int]) -> Arrays:
        (values, places), axis = candidates, self._axis()
        best, order = lax.top_k(values, self.least_block(), axis=axis)
        return best.reshape(shape), jnp.take_along_axis(places, order, axis).reshape(shape)


class Pick(Reducer):
    """Each element of a gather comes from one tile. A share also says which are its own."""

    def start(self) -> Sequence[np.ndarray]:
        fill: Any = self.op.eqn.params["fill_value"]
        return [np.array(0 if fill is None else fill, self.op.results[0].dtype)]

    def update(self, state: Arrays, share: Arrays, spans: Spans) -> Arrays:
        return [jnp.where(share[1], share[0], state[0])]

    def collective(self) -> Collective:
        def picked(x: jax.Array, axes: MeshAxes) -> jax.Array:
            """All devices but one have the filler, perhaps a NaN. So add up how the bits differ."""
            words = np.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}")
            bits = x[..., None].view(words)
            blank = jnp.broadcast_to(self.start()[0][None].view(words), bits.shape)
            return (lax.psum(bits ^ blank, axes) ^ blank).view(x.dtype)[..., 0]

        return picked


BY_NAME: dict[str | None, type[Reducer]] = {
    **dict.fromkeys(JOINS, Join),
    **dict.fromkeys(("argmax", "argmin"), FirstExtreme),
    **dict.fromkeys((LOGSUMEXP, SOFTMAX), OnlineSoftmax),
    **dict.fromkeys(MATCHES, MatchCount),
    "max": Max,
    "sum": Sum,
    "top_k": TopK,
    "pick": Pick,
}


def reducer_for(job: Job, shares: int = 1) -> Reducer:
    is_product = job.op.primitive is lax.reduce_prod_p and has_exponents(job)
    return (Product if is_product else BY_NAME[job.reducer])(job, shares)
