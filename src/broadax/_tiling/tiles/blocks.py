"""`Block`: a tensor's share of one tile, laid out as the platform computes fastest."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.exponents import product
from ..._compat import unfused
from ..analysis.repeatable import SHORT_SUM
from ..analysis.signatures import JOINS
from ..ir.jobs import Dim
from ..ir.loops import Sweep
from ..targets.target import Target

Extents: TypeAlias = Mapping[Dim, int]
"""How much of each dim a block has, in the order that the program has them."""
Make: TypeAlias = Callable[[dict[Dim, int]], Any]

MAX_TURNED = 1
"""Short rows are turned into long ones, unless more jobs than this would turn them back."""


class Style(NamedTuple):
    """How the tiles of one nest are laid out and reduced."""

    target: Target
    has_long_rows: bool
    on_mesh: bool = False
    """Whether the tiles are of a device's shard, whose types say nothing of the program's mesh."""
    sweep: Sweep | None = None
    """If set, it says which dims are split and how the others are ordered."""
    in_order: int = 0
    """How many jobs, such as slices and loops, take and give tiles in the program's order."""

    @property
    def max_split(self) -> int:
        return 1 if self.has_long_rows else self.target.max_split

    def reduce(self, name: str, x: jax.Array, axes: tuple[int, ...], steps: int) -> jax.Array:
        """`name` is that of a reducer, such as "sum" or "argmin". `steps` is as in `Block`."""
        if self.target.reduce_floats and name != "prod" and jnp.issubdtype(x.dtype, jnp.floating):
            return self.target.reduce_floats(name, x, axes, steps, self.has_long_rows)
        if name in JOINS:
            return getattr(lax, f"reduce_{name}")(x, axes)
        return getattr(lax, name)(x, *axes, jax.dtypes.canonicalize_dtype(int))

    def splits(self, dims: Sequence[Dim], looped: Collection[Dim]) -> list[Dim]:
        if self.sweep:
            return [dim for dim in dims if dim in self.sweep.unrolled.difference(self.sweep.lanes)]
        return [dim for dim in dims[-1:] if dim.size <= self.max_split and dim not in looped]

    def order(self, dims: Collection[Dim], extents: Extents) -> tuple[Dim, ...]:
        if self.sweep:
            return tuple(dim for dim in self.sweep.lanes if dim in dims)
        dims = [dim for dim in extents if dim in dims]
        least = 2 * self.target.max_split if self.in_order > MAX_TURNED else self.target.min_run
        short = dims and extents[dims[-1]] < least
        return tuple(sorted(dims, key=extents.__getitem__) if short else dims)


@dataclass(frozen=True)
class Block:
    """A tile of `(80, 6000, 3)` may be held as three parts of `(80, 6000)`: the last is `split`.

    It is constant along the dims that it names in neither `split` nor `dims`.
    """

    split: tuple[Dim, ...]
    dims: tuple[Dim, ...]
    """Those of each part, in the order that it has them."""
    parts: Mapping[tuple[int, ...], Any]
    """An array for each position along the dims in `split`."""
    steps: int = 0
    """About how many elementwise operations compute a part from stored arrays."""
    styled: bool = True
    """Whether it is laid out for elementwise work, and not as it was stored or multiplied."""

    def map(self, fn: Callable[[Any], Any]) -> Block:
        return replace(self, parts={key: fn(part) for key, part in self.parts.items()})

    def part(self, at: Mapping[Dim, int], dims: Sequence[Dim], extents: Extents) -> jax.Array:
        """The array with `dims` that lies at the positions `at` along the other dims."""
        x, held = self.parts[tuple(at[dim] for dim in self.split)], list(self.dims)
        for dim in self.dims:
            if dim not in dims:
                x = lax.index_in_dim(x, at.get(dim, 0), held.index(dim), keepdims=False)
                held.remove(dim)
        wanted = [dim for dim in dims if dim in held]
        x = lax.transpose(x, [held.index(dim) for dim in wanted])
        return lax.broadcast_in_dim(x, [extents[d] for d in dims], [dims.index(d) for d in wanted])

    def array(self, extents: Extents) -> jax.Array:
        """As one array, with an axis for each of `extents`."""

        def stacked(at: dict[Dim, int], split: Sequence[Dim]) -> jax.Array:
            dims = [dim for dim in extents if dim not in at]
            if not split:
                return self.part(at, dims, extents)
            pieces = [stacked(at | {split[0]: i}, split[1:]) for i in range(extents[split[0]])]
            return jnp.stack(pieces, dims.index(split[0]))

        return stacked({}, self.split)


jax.tree_util.register_dataclass(Block, ["parts"], ["split", "dims", "steps", "styled"])


def laid_out(block: Block) -> Block:
    """`block`, in memory as it is laid out.

    XLA would fuse a change of layout into the loop on its other side, which would not vectorise.
    It chooses the layout of what it stores, too, unless that is flat.
    """
    flat = unfused(block.map(jnp.ravel))
    parts = {key: x.reshape(block.parts[key].shape) for key, x in flat.parts.items()}
    return replace(block, steps=0, parts=parts)


def as_array(block: Block, extents: Extents, style: Style) -> jax.Array:
    """`block.array`, for a block of about a tile's size."""
    in_order = tuple(dim for dim in extents if dim in block.dims)
    is_rearranged = style.sweep or block.split or block.dims != in_order
    if style.target.needs_layouts and block.styled and is_rearranged:
        block = laid_out(unfused(block))
    return block.array(extents)


def positions(split: Sequence[Dim], extents: Extents) -> Iterable[dict[Dim, int]]:
    for key in itertools.product(*(range(extents[dim]) for dim in split)):
        yield dict(zip(split, key, strict=True))


def _built(split: Sequence[Dim], dims: Sequence[Dim], extents: Extents, make: Make) -> Block:
    parts = {tuple(at.values()): make(at) for at in positions(split, extents)}
    return Block(tuple(split), tuple(dims), parts)


def block_of(x: jax.Array, extents: Extents) -> Block:
    """`x`, whose elements are in the order of `extents`."""
    long = {dim: n for dim, n in extents.items() if n != 1}
    return Block((), tuple(long), {(): lax.reshape(x, tuple(long.values()))}, styled=False)


def styled(block: Block, extents: Extents, style: Style, looped: Collection[Dim]) -> Block:
    """`block` as `style` wants it. A dim that is `looped` over is never split."""
    if block.styled:
        return block
    dims = [dim for dim in extents if dim in block.dims and extents[dim] != 1]
    split = style.splits(dims, looped)
    rest = style.order(set(dims).difference(split), extents)
    return _built(split, rest, extents, lambda at: block.part(at, rest, extents))


def elementwise(
    fn: Callable[..., Any], blocks: Sequence[Block], extents: Extents, style: Style
) -> Block:
    split = [dim for dim in extents if any(dim in block.split for block in blocks)]
    wanted = {dim for block in blocks for dim in block.dims if extents[dim] != 1}.difference(split)
    complete = (block.dims for block in blocks if set(block.dims) == wanted)
    dims = next(complete, style.order(wanted, extents))
    if style.target.needs_layouts:
        blocks = [_turned(block, dims, extents) for block in blocks]
    made = _built(split, dims, extents, lambda at: fn(*(b.part(at, dims, extents) for b in blocks)))
    return replace(made, steps=1 + sum(block.steps for block in blocks))


def _turned(block: Block, dims: Sequence[Dim], extents: Extents) -> Block:
    """`block`, transposed and stored if a loop over `dims` would otherwise read it by strides."""
    own = tuple(dim for dim in dims if dim in block.dims)
    if len(own) == len(dims) or not dims or dims[-1] not in block.dims[:-1]:
        return block
    block = unfused(block)
    return laid_out(_built(block.split, own, extents, lambda at: block.part(at, own, extents)))


def reduced(name: str, block: Block, over: Sequence[Dim], extents: Extents, style: Style) -> Block:
    """`block` without the dims `over`. `name` is in `JOINS`."""
    over = [dim for dim in over if extents[dim] != 1]
    short = name == "sum" and prod(extents[dim] for dim in over) <= SHORT_SUM
    unrolled = style.sweep.unrolled if style.sweep else ()
    joined = [dim for dim in over if short or dim in block.split or dim in unrolled]
    split = [dim for dim in block.split if dim not in over]
    held = [dim for dim in over if dim not in (*block.split, *block.dims)] + list(block.dims)
    held = [dim for dim in held if dim not in joined and extents[dim] != 1]
    dims = [dim for dim in held if dim not in over]
    steps = block.steps * prod(extents[dim] for dim in joined)
    inner = tuple(i for i, dim in enumerate(held) if dim in over)

    def make(at: dict[Dim, int]) -> jax.Array:
        x, *rest = (block.part(at | more, held, extents) for more in positions(joined, extents))
        x = functools.reduce(JOINS[name], rest, x) if rest else x
        shape = [extents[dim] for dim in dims]
        return style.reduce(name, x, inner, steps).reshape(shape) if inner else x

    return replace(_built(split, dims, extents, make), steps=0 if inner else steps)


def product_of(
    block: Block, over: Sequence[Dim], extents: Extents, style: Style, powers: Block | None = None
) -> list[Block]:
    """The mantissas and exponents of the product along `over`, which no order can overflow."""
    own = *block.split, *block.dims
    kept = {dim: n for dim, n in extents.items() if dim not in over and dim in own}
    ordered = {dim: extents[dim] for dim in over} | kept
    mantissas = as_array(block, ordered, style).reshape(-1, *kept.values())
    bits = powers.array(ordered) if powers else jnp.zeros_like(mantissas, np.int32)
    return [block_of(x, kept) for x in product(mantissas, bits.reshape(mantissas.shape))]


def beats(name: str, new: jax.Array, old: jax.Array) -> jax.Array:
    """For "argmin" or "argmax", where a NaN is the extreme."""
    return ~(new >= old if name == "argmin" else new <= old) & (old == old)


def first_of(name: str, candidates: Sequence[Sequence[jax.Array]]) -> Sequence[jax.Array]:
    """The extreme and its place, from values with their places, which come in order."""
    best, *rest = candidates
    for new in rest:
        better = beats(name, new[0], best[0])
        best = [lax.select(better, *pair) for pair in zip(new, best, strict=True)]
    return best


def first_extreme(
    name: str, block: Block, over: Sequence[Dim], extents: Extents, style: Style
) -> Block:
    """The "argmin" or "argmax" of `block`, along the one axis that has the factors `over`."""
    over = [dim for dim in over if extents[dim] != 1]
    dims = [dim for dim in block.dims if dim not in over and extents[dim] != 1]
    split = [dim for dim in block.split if dim not in over]
    shape = [extents[dim] for dim in dims]
    axis = block.dims.index(over[0]) if over and over[0] in block.dims else 0
    axis = sum(dim in dims for dim in block.dims[:axis])

    def make(at: dict[Dim, int]) -> jax.Array:
        if set(over).issubset(block.split):
            values = (block.part(at | more, dims, extents) for more in positions(over, extents))
            pairs = [(x, jnp.full_like(x, i, np.int32)) for i, x in enumerate(values)]
            return first_of(name, pairs)[1]
        own = {key: x for key, x in block.parts.items() if _lies_at(key, block.split, at)}
        kept = [i for i, dim in enumerate(block.split) if dim in over]
        parts = {tuple(key[i] for i in kept): x for key, x in own.items()}
        inner = replace(block, split=tuple(block.split[i] for i in kept), parts=parts)
        x = inner.array({dim: extents[dim] for dim in (*dims[:axis], *over, *dims[axis:])})
        x = x.reshape(*shape[:axis], -1, *shape[axis:])
        return style.reduce(name, x, (axis,), block.steps).reshape(shape)

    return _built(split, dims, extents, make)


def _lies_at(key: Sequence[int], split: Sequence[Dim], at: Mapping[Dim, int]) -> bool:
    return all(at.get(dim, i) == i for dim, i in zip(split, key, strict=True))
