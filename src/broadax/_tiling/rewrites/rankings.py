"""Writing `argsort(d)[:, :k]`, `sort(d)[:, -k:]` and `approx_min_k` as `top_k`, for the CPU.

It would sort each row in full for them, and a sorted row cannot be cut.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from ..._jaxpr.equations import with_equations
from ..._jaxpr.graph import Op, Value, top_of
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..analysis.signatures import signature_of
from ..analysis.values import bytes_of, readers_of

FEW = 8
"""`top_k` is the faster for up to one element in so many."""


def with_top_k(flat: core.Jaxpr, least: int) -> core.Jaxpr:
    """`flat`, changed where it ranks an array of floats that takes over `least` bytes."""
    rules = {lax.sort_p: _for_a_sort, lax.approx_top_k_p: _for_an_approximation}
    if not any(eqn.primitive in rules for eqn in flat.eqns):
        return flat
    ops, changed = top_of(flat).ops, dict[Op, list[Eqn]]()
    for op in ops:
        if op.primitive in rules and signature_of(op) and bytes_of(key := op.operands[0]) > least:
            is_float = jnp.issubdtype(key.dtype, jnp.floating) and key.dtype.itemsize > 1
            changed |= rules[op.primitive](op) if is_float else {}
    new = with_equations(flat, [eqn for op in ops for eqn in changed.get(op, [op.eqn])])
    return partial_eval.dce_jaxpr(new, [True] * len(flat.outvars), instantiate=True)[0]


def _extremes(x: jax.Array, k: int, axis: int, largest: bool) -> jax.Array:
    """Their places, in the order of `sort`: a NaN is the largest, and the two zeros are equal."""
    nan = np.array(np.nan if largest else -np.nan, x.dtype)
    keys = jnp.where(x != x, nan, jnp.where(x == 0, 0, x if largest else -x))
    return lax.top_k(keys, k, axis=axis)[1]


def _taken(x: jax.Array, places: jax.Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(x, places, axis, mode="promise_in_bounds")


def _for_an_approximation(op: Op) -> dict[Op, list[Eqn]]:
    """Only a TPU approximates."""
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
    """Past any flips, each with whether it sees `value` flipped."""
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


def _for_a_sort(sort: Op) -> dict[Op, list[Eqn]]:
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
    flips = (op for x in sort.results for op in _flips_after(x, axis))
    return changed | {op: [] for op in flips}


def _flips_after(value: Value, axis: int) -> Iterator[Op]:
    for op in readers_of(value):
        if _is_flip(op, axis):
            yield from (op, *_flips_after(op.results[0], axis))


def _counts(value: Value, axis: int) -> bool:
    op = value.maker
    return isinstance(op, Op) and op.primitive is lax.iota_p and op.eqn.params["dimension"] == axis


def _sliced(op: Op, short: Any, axis: int, at_the_end: bool) -> list[Eqn]:
    """The slice `op`, of an array whose first elements are `short`, or whose last, backwards."""
    params, skipped = (
        op.eqn.params,
        at_the_end * (op.operands[0].shape[axis] - short.aval.shape[axis]),
    )
    start, end = (
        [n - skipped * (i == axis) for i, n in enumerate(params[name])]
        for name in ("start_indices", "limit_indices")
    )

    def fn(x: jax.Array) -> jax.Array:
        return lax.slice(jnp.flip(x, axis) if at_the_end else x, start, end, params["strides"])

    return traced_as(op.eqn, fn, [short])
