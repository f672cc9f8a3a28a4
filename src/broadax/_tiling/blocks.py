"""`Block`: a value's share of one tile, laid out as the platform computes fastest."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Sizes = Mapping[int, int]
"""The size of each axis, by its label."""
Reduce = Callable[[str, jax.Array, tuple[int, ...], int], jax.Array]
"""From a name such as "sum" or "argmin", an array, axes and `Block.steps`, to the result."""
SHORT_SUM = 4
"""Up to so many terms are added one by one, so that their order does not depend on the layout."""


class Style(NamedTuple):
    """How a platform wants its tiles."""

    max_split: int
    """A last axis of up to this size is held as separate arrays."""
    min_run: int
    """If the last axis is shorter than this, the longest takes its place."""
    reduce: Reduce

    def order(self, axes: Iterable[int], sizes: Sizes) -> tuple[int, ...]:
        axes = sorted(axes)
        short = axes and sizes[axes[-1]] < self.min_run
        return tuple(sorted(axes, key=sizes.__getitem__) if short else axes)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["parts"], meta_fields=["split", "axes", "steps"]
)
@dataclass(frozen=True)
class Block:
    """A tile of `(80, 6000, 3)` may be held as three parts of `(80, 6000)`: axis 2 is `split`.

    The value is constant along the axes that it names in neither `split` nor `axes`.
    """

    split: tuple[int, ...]
    axes: tuple[int, ...]
    """Those of each part, in the order that it has them."""
    parts: Mapping[tuple[int, ...], Any]
    """An array for each position along the axes in `split`."""
    steps: int = 0
    """About how many elementwise operations compute a part from stored arrays."""

    def renamed(self, labels: Any) -> Block:
        """With `labels[axis]` for each axis."""
        split, axes = (tuple(labels[axis] for axis in group) for group in (self.split, self.axes))
        return replace(self, split=split, axes=axes)

    def map(self, fn: Callable[[Any], Any]) -> Block:
        return replace(self, parts={key: fn(part) for key, part in self.parts.items()})

    def part(self, at: Mapping[int, int], axes: Sequence[int], sizes: Sizes) -> jax.Array:
        """The array with `axes` that lies at the positions `at` along the other axes."""
        x, held = self.parts[tuple(at[axis] for axis in self.split)], list(self.axes)
        for axis in self.axes:
            if axis in at:
                x = lax.index_in_dim(x, at[axis], held.index(axis), keepdims=False)
                held.remove(axis)
        wanted = [axis for axis in axes if axis in held]
        x = lax.transpose(x, [held.index(axis) for axis in wanted])
        return lax.broadcast_in_dim(x, [sizes[a] for a in axes], [axes.index(a) for a in wanted])

    def whole(self, shape: Sequence[int]) -> jax.Array:
        """As one array, given that the labels are the numbers of its axes."""
        sizes = dict(enumerate(shape))

        def stacked(at: dict[int, int], split: Sequence[int]) -> jax.Array:
            axes = [axis for axis in sizes if axis not in at]
            if not split:
                return self.part(at, axes, sizes)
            pieces = [stacked(at | {split[0]: i}, split[1:]) for i in range(sizes[split[0]])]
            return jnp.stack(pieces, axes.index(split[0]))

        return stacked({}, self.split)


def positions(split: Sequence[int], sizes: Sizes) -> Iterable[dict[int, int]]:
    for key in itertools.product(*(range(sizes[axis]) for axis in split)):
        yield dict(zip(split, key, strict=True))


def _built(
    split: Sequence[int], axes: Sequence[int], sizes: Sizes, make: Callable[[dict[int, int]], Any]
) -> Block:
    parts = {tuple(at.values()): make(at) for at in positions(split, sizes)}
    return Block(tuple(split), tuple(axes), parts)


def block_of(x: jax.Array, style: Style, cut: int | None = None) -> Block:
    """`x`, with its axes labelled by their numbers. The axis `cut` is never split."""
    sizes = {axis: n for axis, n in enumerate(x.shape) if n != 1}
    plain = Block((), tuple(sizes), {(): lax.reshape(x, tuple(sizes.values()))})
    split = [axis for axis in list(sizes)[-1:] if sizes[axis] <= style.max_split and axis != cut]
    axes = style.order(sizes.keys() - split, sizes)
    return _built(split, axes, sizes, lambda at: plain.part(at, axes, sizes))


def elementwise(
    fn: Callable[..., Any], blocks: Sequence[Block], sizes: Sizes, style: Style
) -> Block:
    split = sorted({axis for block in blocks for axis in block.split})
    wanted = {axis for block in blocks for axis in block.axes}.difference(split)
    complete = (block.axes for block in blocks if set(block.axes) == wanted)
    axes = next(complete, style.order(wanted, sizes))
    result = _built(split, axes, sizes, lambda at: fn(*(b.part(at, axes, sizes) for b in blocks)))
    return replace(result, steps=1 + sum(block.steps for block in blocks))


JOINS: dict[str, Callable[[Any, Any], jax.Array]] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}


def reduced(name: str, block: Block, over: Sequence[int], sizes: Sizes, style: Style) -> Block:
    """`block` without the axes `over`. `name` is in `JOINS`, or is "argmin" or "argmax"."""
    over = [axis for axis in over if sizes[axis] != 1]
    if name not in JOINS and not set(over).isdisjoint(block.split):
        return _first_extreme(name, block, over[0], sizes, style)
    short = name == "sum" and prod(sizes[axis] for axis in over) <= SHORT_SUM
    joined = [axis for axis in over if short or axis in block.split]
    split = [axis for axis in block.split if axis not in over]
    held = [axis for axis in over if axis not in (*block.split, *block.axes)] + list(block.axes)
    held = [axis for axis in held if axis not in joined]
    axes = [axis for axis in held if axis not in over]
    steps = block.steps * prod(sizes[axis] for axis in joined)
    inner = tuple(i for i, axis in enumerate(held) if axis in over)

    def make(at: dict[int, int]) -> jax.Array:
        x, *rest = (block.part(at | more, held, sizes) for more in positions(joined, sizes))
        x = functools.reduce(JOINS[name], rest, x) if rest else x
        return style.reduce(name, x, inner, steps).reshape([sizes[a] for a in axes]) if inner else x

    return replace(_built(split, axes, sizes, make), steps=0 if inner else steps)


def _first_extreme(name: str, block: Block, over: int, sizes: Sizes, style: Style) -> Block:
    """An `argmin` or `argmax` over an axis that is split into parts."""

    def make(at: dict[int, int]) -> jax.Array:
        parts = [block.part(at | {over: i}, block.axes, sizes) for i in range(sizes[over])]
        return style.reduce(name, jnp.stack(parts), (0,), block.steps).reshape(parts[0].shape)

    return _built([axis for axis in block.split if axis != over], block.axes, sizes, make)


def plain_reduce(name: str, x: jax.Array, axes: tuple[int, ...], _: int) -> jax.Array:
    if name in JOINS:
        return getattr(lax, f"reduce_{name}")(x, axes)
    return getattr(lax, name)(x, *axes, jax.dtypes.canonicalize_dtype(int))
