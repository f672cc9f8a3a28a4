"""Writing `argsort(d)[:, :k]`, `sort(d)[:, -k:]` and `approx_min_k` as `top_k`.

A CPU or a GPU would sort each row in full for them, and a sorted row cannot be cut.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..analysis.signatures import signature_of
from ..options import Setting
from .driver import Changes, Site, large, rewrite

FEW = 8
"""`top_k` is the faster for up to one element in so many."""


def _sorts_whole_rows(setting: Setting) -> bool:
    return setting.target.sorts_whole_rows


@rewrite(large(lax.sort_p, lax.approx_top_k_p, at=0, on=_sorts_whole_rows))
def rankings_as_top_k(op: Op, _: Site) -> Changes:
    dtype = op.operands[0].dtype
    if not (signature_of(op) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1):
        return {}
    return _for_a_sort(op) if op.primitive is lax.sort_p else _for_an_approximation(op)


def _extremes(x: jax.Array, k: int, axis: int, largest: bool) -> jax.Array:
    """Their places, in the order of `sort`: a NaN is the largest, and the two zeros are equal."""
    nan = np.array(np.nan if largest else -np.nan, x.dtype)
    keys = jnp.where(x != x, nan, jnp.where(x == 0, 0, x if largest else -x))
    return lax.top_k(keys, k, axis=axis)[1]


def _taken(x: jax.Array, places: jax.Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(x, places, axis, mode="promise_in_bounds")


def _for_an_approximation(op: Op) -> Changes:
    """Only a TPU approximates. Elsewhere the result is exact, and so is `top_k`."""
    params, (x,) = op.eqn.params, op.operands
    k, axis = params["k"], params["reduction_dimension"] % len(x.shape)

    def exact(x: jax.Array) -> Sequence[jax.Array]:
        if params["is_max_k"]:
            return lax.top_k(x, k, axis=axis)
        values, places = lax.top_k(-x, k, axis=axis)
        return -values, places

    return {op: traced_as(op.eqn, exact, [x.var])} if op.results[0].shape[axis] == k else {}


def _is_flip(op: Any, axis: int) -> bool:
    return bool(op) and op.primitive is lax.rev_p and tuple(op.eqn.params["dimensions"]) == (axis,)


def _readers(value: Value, axis: int, flipped: bool = False) -> Iterator[tuple[Any, bool]]:
    """Its readers past any flips, each with whether it sees `value` flipped."""
    for node in value.readers:
        if _is_flip(node, axis):
            yield from _readers(node.results[0], axis, not flipped)
        else:
            yield node, flipped


def _unflipped(value: Value, axis: int) -> tuple[Value, bool]:
    if not _is_flip(value.maker, axis):
        return value, False
    assert value.maker
    source, flipped = _unflipped(value.maker.operands[0], axis)
    return source, not flipped


def _for_a_sort(sort: Op) -> Changes:
    """If only slices near one end of its results are read, they become slices of shorter ones."""
    axis, (key, *_) = sort.eqn.params["dimension"], sort.operands
    reads = [(i, *each) for i, x in enumerate(sort.results) for each in _readers(x, axis)]
    if sort.eqn.params["num_keys"] != 1 or any(
        op.primitive is not lax.slice_p for _, op, _ in reads
    ):
        return {}
    size, reach = key.shape[axis], {False: 1, True: 1}
    """How far the slices reach from the least element, and from the largest."""
    for _, op, flipped in reads:
        start, end = (op.eqn.params[name][axis] for name in ("start_indices", "limit_indices"))
        reach[flipped] = max(reach[flipped], end)
        reach[not flipped] = max(reach[not flipped], size - start)
    largest = min(reach, key=reach.__getitem__)
    if FEW * (k := reach[largest]) > size:
        return {}
    sources = [_unflipped(x, axis) for x in sort.operands]

    def ends(*arrays: jax.Array) -> list[jax.Array]:
        """From the extreme inwards. Of equal elements, the one that `sort` puts last is larger."""
        keys = jnp.flip(arrays[0], axis) if sources[0][1] != largest else arrays[0]
        found = _extremes(keys, k, axis, largest)
        places = (found if flipped == largest else size - 1 - found for _, flipped in sources)
        return [
            at.astype(array.dtype) if _counts(x, axis) else _taken(array, at, axis)
            for (x, _), array, at in zip(sources, arrays, places, strict=True)
        ]

    shape = (*key.shape[:axis], k, *key.shape[axis + 1 :])
    short = [core.Var(x.var.aval.update(shape=shape)) for x in sort.results]
    changed = {sort: traced_as(sort.eqn.replace(outvars=short), ends, [x.var for x, _ in sources])}
    for i, op, flipped in reads:
        changed[op] = _sliced(op, short[i], axis, flipped != largest)
    flips = flood(
        [sort], lambda op: (y for x in op.results for y in x.reader_ops if _is_flip(y, axis))
    )
    return {op: [] for op in flips} | changed


def _counts(value: Value, axis: int) -> bool:
    op = value.maker
    return isinstance(op, Op) and op.primitive is lax.iota_p and op.eqn.params["dimension"] == axis


def _sliced(op: Op, short: Any, axis: int, at_the_end: bool) -> list[Eqn]:
    """The slice `op`, of an array whose first elements are `short`, or whose last, backwards."""
    params = op.eqn.params
    skipped = op.operands[0].shape[axis] - short.aval.shape[axis] if at_the_end else 0
    start, end = (
        [n - skipped * (i == axis) for i, n in enumerate(params[name])]
        for name in ("start_indices", "limit_indices")
    )

    def fn(x: jax.Array) -> jax.Array:
        return lax.slice(jnp.flip(x, axis) if at_the_end else x, start, end, params["strides"])

    return traced_as(op.eqn, fn, [short])
