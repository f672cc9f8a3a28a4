"""Holding a tie across two loops, which may each round the tied array in their own way.

Take the softmax of the columns of `d = x @ y.T`, in tiles of rows. The first loop finds each
column's maximum and sum. It also keeps an *anchor* for each tile and column: the tile's maximum,
and its *weight*, the sum of its exponentials relative to that. The second loop computes `d` again,
and takes the same two numbers from what it has got. Then:

- `d - maximum` is `(d - own maximum) + (kept maximum - maximum)`. Each bracket holds numbers from
  one loop only. So the result is never positive, and is 0 for a column's largest element.
- Its exponentials are multiplied by `kept weight / own weight`. So each tile has just the share of
  the sum that the first loop gave it, and the softmax adds up to 1.

`d == maximum` is treated alike, with the number of matches for the weight. Where both loops get
the same bits, as they mostly do, none of this changes more than the last bit. See NOTE [Ties].
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays.rounding import cast
from ..ir.jobs import Dim, Job
from ..ir.loops import Anchor
from ..reducers.reducer import Arrays
from ..reducers.softmax import weighed_in
from ..tiles.blocks import Block, block_of, elementwise
from ..tiles.spans import Span, Spans, sliced, updated
from ..tiles.tile import Tile


class Kept(NamedTuple):
    """The two numbers of an anchor. They have an axis for each dim in `tiles`, which counts the
    tiles along it, and then the dims of the extreme."""

    anchor: Anchor
    tiles: Mapping[Dim, int]
    outer: frozenset[Dim]
    """The dims that were already cut when the rounds began."""

    def shape(self, tile: Tile) -> tuple[int, ...]:
        return *self.tiles.values(), *tile.extents(self.anchor.pick.results[0].dims).values()

    def _where(self, tile: Tile) -> tuple[tuple[Dim, ...], Spans]:
        inner = {dim: span for dim, span in tile.spans.items() if dim not in self.outer}
        numbers = {dim: Span(inner[dim].number, 1, None) for dim in self.tiles}
        return (*self.tiles, *self.anchor.pick.results[0].dims), inner | numbers

    def _own(self, tile: Tile) -> list[Block]:
        pick = self.anchor.pick
        return weighed_in(tile, pick, pick.operands[0], self.anchor.compares)

    def noted(self, arrays: Arrays, tile: Tile) -> Arrays:
        """`arrays`, with the numbers of this tile."""
        extents = {**dict.fromkeys(self.tiles, 1), **tile.extents(self.anchor.pick.results[0].dims)}
        pairs = zip(arrays, self._own(tile), strict=True)
        return [updated(array, own.array(extents), *self._where(tile)) for array, own in pairs]

    def result_of(self, job: Job, arrays: Arrays, tile: Tile) -> Block:
        """Of a meeting or a weight in a later round."""
        pick, extents = self.anchor.pick, tile.extents(job.dims)
        rows = tile.extents(pick.results[0].dims)
        extreme, weight = (block_of(sliced(x, *self._where(tile)), rows) for x in arrays)
        own_extreme, own_weight = self._own(tile)

        def each(fn: Callable[..., jax.Array], *blocks: Block) -> Block:
            return elementwise(fn, blocks, extents, tile.style)

        if job in self.anchor.weights:
            return each(_scaled, *tile.made(job), each(_ratio, weight, own_weight))
        operands = sorted(job.operands, key=lambda x: x is not pick.operands[0])
        wide = partial(cast, dtype=arrays[0].dtype)
        d, other = (tile.block(x, True).map(wide) for x in operands)
        if self.anchor.compares:
            return each(lax.bitwise_and, each(lax.eq, d, own_extreme), each(lax.eq, extreme, other))
        shift, offset = (each(fn, own_extreme, extreme, other) for fn in (_shift, _offset))
        return each(
            lambda d, a, b: cast(d - a + b, dtype=job.op.results[0].dtype), d, shift, offset
        )


def _are_finite(*arrays: jax.Array) -> jax.Array:
    return reduce(lax.bitwise_and, map(lax.is_finite, arrays))


def _shift(own: jax.Array, kept: jax.Array, other: jax.Array) -> jax.Array:
    """With an infinity or a NaN among them, the difference is the program's own."""
    return lax.select(_are_finite(own, kept, other), own, other)


def _offset(own: jax.Array, kept: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(_are_finite(own, kept, other), kept - other, 0)


def _ratio(kept: jax.Array, own: jax.Array) -> jax.Array:
    return jnp.where(_are_finite(kept, own) & (own > 0) & (kept != own), kept / own, 1)


def _scaled(x: jax.Array, ratio: jax.Array) -> jax.Array:
    return cast(cast(x, dtype=ratio.dtype) * ratio, dtype=x.dtype)
