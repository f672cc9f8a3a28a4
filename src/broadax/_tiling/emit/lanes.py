"""The running totals of a sweep: one for each lane, and each position along the unrolled dims."""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from ..._arrays.exponents import decomposed, multiplied
from ..._arrays.rounding import cast
from ..._jaxpr.equations import traced_flat
from ..._jaxpr.graph import Op, Value
from ..._jaxpr.primitives import primitives
from ..analysis.signatures import JOINS, is_move, reducer_name
from ..ir.jobs import Dim, Job, total_type
from ..reducers.reducer import Arrays
from ..reducers.table import reducer_for
from ..tiles.blocks import (
    Block,
    Extents,
    Style,
    block_of,
    elementwise,
    first_of,
    positions,
    product_of,
    reduced,
)
from ..tiles.operations import Operation
from .attempts import attempts, scale

State: TypeAlias = list[Arrays]

_NEVER_NEGATIVE = primitives("abs exp logistic rsqrt sqrt square")


class Lanes:
    """Those of the sink `job`, over so many `steps`. `extents` has the dims of one fold."""

    def __init__(self, job: Job, steps: int, extents: Extents, style: Style) -> None:
        assert style.sweep
        self.job, self._extents, self._style = job, extents, style
        self._name, self.reducer = reducer_name(job.op), reducer_for(job, steps)
        is_sum = self._name == "sum" and jnp.issubdtype(total_type(job), jnp.floating)
        is_sum &= style.target.has_lanes
        self.may_overflow = is_sum and not all(map(_is_never_negative, job.op.operands))
        """Whether a lane may, where the whole sum does not."""
        self._split = tuple(style.splits(job.results[0].dims, ()))
        self._short = [dim for dim in job.reduced if dim in style.sweep.unrolled]
        long = (dim for dim in style.sweep.lanes if extents.get(dim, 1) != 1)
        self.dims = tuple(dim for dim in long if dim not in self._short)
        self._positions = list(positions(self._split, extents))

    def start(self, filled: Callable[[np.ndarray, Any], jax.Array]) -> State:
        """`filled` makes an array from a number and a shape."""
        shape = tuple(self._extents[dim] for dim in self.dims)
        return [[filled(x, shape) for x in self.reducer.start()]] * len(self._positions)

    def terms(self, folds: Sequence[Operation]) -> State:
        """What these folds add to each lane."""
        if self.job.fused:  # each fresh element is an extreme so far, and counts once
            (fold,) = folds
            ones = fold.only_fresh(
                block_of(jnp.ones((), total_type(self.job)), {}), np.zeros((), total_type(self.job))
            )
            pair = fold.read(self.job.operands[0], True), ones
            return [[x.part(at, self.dims, self._extents) for x in pair] for at in self._positions]
        finds = self._name not in JOINS
        blocks = [[x.terms(), x.places(self.job.reduced)] if finds else [x.terms()] for x in folds]

        def share(at: dict[Dim, int]) -> Arrays:
            terms = [
                [block.part(at | more, self.dims, self._extents) for block in fold]
                for fold in blocks
                for more in positions(self._short, self._extents)
            ]
            if finds:
                return first_of(self._name, terms)
            if self._name == "prod" and len(self.reducer.start()) > 1:
                return functools.reduce(multiplied, (decomposed(term) for (term,) in terms))
            return [functools.reduce(JOINS[self._name], (term for (term,) in terms))]

        return list(map(share, self._positions))

    def added(self, state: State, folds: Sequence[Operation], unit: Any) -> State:
        """`state`, with the terms of each fold. Those that `may_overflow` are scaled by `unit`."""
        shares = self.terms(folds)
        if self.may_overflow:
            shares = [[x * cast(unit, dtype=x.dtype)] for (x,) in shares]
        return [list(self.reducer.update(*pair, {})) for pair in zip(state, shares, strict=True)]

    def total(self, state: State, unit: Any) -> list[Block]:
        """The share that the job's reducer takes."""
        over = [dim for dim in self.job.reduced if dim in self.dims]

        def block(i: int) -> Block:
            pairs = zip(self._positions, state, strict=True)
            return Block(self._split, self.dims, {tuple(at.values()): x[i] for at, x in pairs})

        def joined(name: str, lanes: Block) -> Block:
            return reduced(name, lanes, over, self._extents, self._style)

        def place_of_best(x: jax.Array, best: jax.Array, place: jax.Array) -> jax.Array:
            return jnp.where((x == best) | (x != x), place, self.reducer.start()[1])

        if self.job.fused:
            return [block(0), block(1)]
        if self._name == "prod" and len(state[0]) > 1:
            return product_of(block(0), over, self._extents, self._style, block(1))
        if self.may_overflow:
            return [joined("sum", block(-1)).map(lambda x: x / cast(unit, dtype=x.dtype))]
        if self._name in JOINS:
            return [joined(self._name, block(-1))]
        best = joined(self._name.removeprefix("arg"), block(0))
        places = elementwise(place_of_best, [block(0), best, block(1)], self._extents, self._style)
        return [best, joined("min", places)]


def _is_never_negative(value: Value) -> bool:
    if not isinstance(op := value.maker, Op):
        return False
    if is_move(op) or op.primitive is lax.reduce_sum_p:
        return all(map(_is_never_negative, op.operands))
    is_square = op.primitive is lax.integer_pow_p and op.eqn.params["y"] % 2 == 0
    return is_square or op.primitive in _NEVER_NEGATIVE


def without_overflow(sinks: Sequence[Lanes], shares: Callable[[Any], list[Arrays]]) -> list[Arrays]:
    """The shares of a sweep's `sinks`, for a unit of 1 if they are finite so. See `attempts.py`."""
    if not (sums := [i for i, lanes in enumerate(sinks) if lanes.may_overflow]):
        return shares(None)
    terms = max(prod(dim.size for dim in lanes.job.reduced) for lanes in sinks)
    closed, structured = traced_flat(
        lambda is_first: shares(scale(is_first, (0, -terms.bit_length()), np.float32)), np.True_
    )
    first, last = attempts(
        lambda is_first: structured(core.jaxpr_as_fun(closed)(is_first)),
        structured(list(map(ad.zeros_like_aval, closed.out_avals))),
        lambda each: [each[i][0] for i in sums],
    )
    for i in sums:
        first[i] = [lax.select(lax.is_finite(first[i][0]), first[i][0], last[i][0])]
    return first
