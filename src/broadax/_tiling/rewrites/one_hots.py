"""Looking rows up where the program multiplies by a one-hot array.

`one_hot(i) @ table` is a gather, and `one_hot(i).T @ x` a scatter. The array may be a product of
several one-hot ones and of weights, as where tokens are sent to the slots of experts.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays.operands import accumulator
from ..._jaxpr.graph import Op, Value
from ..._jaxpr.inlining import traced_as
from ..analysis.signatures import IDENTITIES, Signature, signature_of
from .driver import Changes, Site, large, rewrite

Axes: TypeAlias = tuple[Any, ...]
"""For each axis of an array, its label in the matmul, or `None` if it has one element."""


class _Factor(NamedTuple):
    value: Value
    axes: Axes
    hot: int | None = None
    """If given, `value` is an index, and the factor is 1 at that place along this label."""


def _operands(x: Value, axes: Axes) -> list[tuple[Value, Axes]]:
    """Those of its maker. What that sums over gets labels of its own."""
    signature: Any = signature_of(x.op)
    labels = dict(zip(signature.results[0], axes, strict=True)) | {None: None}
    return [
        (y, tuple(labels.get(label, (x, label)) for label in own))
        for y, own in zip(x.made_from, signature.operands, strict=True)
    ]


def _source(x: Value, axes: Axes, converts: bool = False) -> tuple[Value, Axes]:
    """What it only moves. With `converts`, also what it is a boolean's copy of."""
    while x.made_by in (lax.broadcast_in_dim_p, lax.transpose_p, *IDENTITIES) or (
        converts and x.made_by is lax.convert_element_type_p and _is_boolean(x)
    ):
        ((x, axes),) = _operands(x, axes)
    return x, axes


def _is_boolean(x: Value) -> bool:
    while x.made_by in (lax.broadcast_in_dim_p, lax.convert_element_type_p):
        x = x.made_from[0]
    return x.dtype == bool


def _factors(x: Value, axes: Axes) -> list[_Factor]:
    x, axes = _source(x, axes, converts=True)
    if x.made_by is lax.mul_p or (x.made_by is lax.and_p and x.dtype == bool):
        return [factor for each in _operands(x, axes) for factor in _factors(*each)]
    sides = [_source(*each) for each in _operands(x, axes)] if x.made_by is lax.eq_p else []
    for (counts, along), (index, own) in zip(sides, sides[::-1], strict=True):
        if counts.made_by is lax.iota_p and jnp.issubdtype(index.dtype, jnp.signedinteger):
            hot = along[axis := counts.op.eqn.params["dimension"]]
            if hot is not None and counts.shape[axis] <= jnp.iinfo(index.dtype).max:
                return [_Factor(index, own, hot)]
    return [_Factor(x, axes)]


def _reads_a_large_array(eqn: Any, setting: Any) -> bool:
    """Not on a mesh, where people write the matmul because XLA shards a gather badly."""
    kinds = () if setting.devices else (lax.dot_general_p, lax.reduce_sum_p)
    return any(large(*kinds, at=i)(eqn, setting) for i in range(2))


def _readings(op: Op, signature: Signature) -> Iterator[tuple[list[_Factor], _Factor]]:
    """The ways to see `op` as a sum of a product: some factors, and a *table*."""
    sides = list(map(_Factor, op.operands, signature.operands))
    if op.primitive is lax.dot_general_p:
        yield from ((_factors(a.value, a.axes), b) for a, b in (sides, sides[::-1]))
        return
    # The gradient of a weight is such a sum, with a matmul among its factors.
    factors = _factors(sides[0].value, sides[0].axes)
    products = (x for x in factors if x.hot is None and x.value.made_by is lax.dot_general_p)
    for product in (x for x in products if _only_for(op, x.value)):
        inner = [_Factor(*each) for each in _operands(product.value, product.axes)]
        others = [x for x in factors if x is not product]
        yield from (([*others, a], b) for a, b in (inner, inner[::-1]))


def _only_for(total: Op, x: Value) -> bool:
    """Whether nothing else needs it. Logits are read by their `logsumexp` too."""
    while len(x.readers) == len(x.reader_ops) == 1 and x.reader_ops[0] is not total:
        x = x.reader_ops[0].results[0]
    return x.readers == [total]


@rewrite(_reads_a_large_array)
def one_hots_as_indices(op: Op, site: Site) -> Changes:
    signature, result = signature_of(op), op.results[0]
    if not signature:
        return {}
    for factors, table in _readings(op, signature):
        every = *map(_Factor, op.operands, signature.operands), *factors, table
        sizes = {
            x: n
            for each in every
            for x, n in zip(each.axes, each.value.shape, strict=True)
            if x is not None
        }
        hot, other, kept = (
            [x.hot for x in factors if x.hot is not None],
            table.axes,
            signature.results[0],
        )
        indexing = {label for x in factors if x.hot is not None for label in x.axes}
        rows = [x for x in sizes if x not in hot and (x in indexing or x not in other)]
        features = [x for x in sizes if x not in (*hot, *rows)]
        is_clean = len(set(hot)) == len(hot) and not any({*hot} & {*x.axes} for x in factors)
        is_gather = all(x in other and x not in kept for x in hot)
        is_scatter = not any(x in other for x in hot) and all(x in other for x in rows)
        is_scatter &= {*hot, *features} <= {*kept}
        pays = prod(map(sizes.__getitem__, hot)) >= site.setting.target.least_one_hot
        if is_clean and pays and features and (is_gather or is_scatter):
            fn = partial(_product, factors, _Labels(sizes, rows, features, other, kept), result)
            return {op: traced_as(op.eqn, fn, [x.value.var for x in (table, *factors)])}
    return {}


class _Labels(NamedTuple):
    sizes: dict[Any, int]
    rows: Sequence[int]
    """Those of the indices, and any other that the table lacks."""
    features: Sequence[int]
    """The table's others that are not hot."""
    other: Axes
    kept: Axes

    def arranged(self, x: jax.Array, own: Sequence[Any], wanted: Sequence[Any]) -> jax.Array:
        """`x` with the `wanted` labels. It has one element along those that are not its `own`."""
        long = [label for label in own if label is not None]
        x = x.reshape([self.sizes[label] for label in long])
        x = x.transpose([long.index(label) for label in wanted if label in long])
        return x.reshape([self.sizes[label] if label in long else 1 for label in wanted])


def _product(
    factors: Sequence[_Factor], labels: _Labels, result: Value, table: jax.Array, *arrays: jax.Array
) -> jax.Array:
    sizes, rows, features, other, kept = labels
    total, each = accumulator(result.dtype), [*rows, *features]
    shape = [sizes[label] for label in rows]
    places = {label: lax.broadcasted_iota("int32", shape, i) for i, label in enumerate(rows)}
    weights = []
    for (_, axes, hot), x in zip(factors, arrays, strict=True):
        if hot is None:
            weights.append(labels.arranged(x, axes, each).astype(total))
        else:  # one that is out of range matches nothing
            inside = jnp.where(x < 0, sizes[hot], jnp.minimum(x, sizes[hot])).astype("int32")
            places[hot] = jnp.broadcast_to(labels.arranged(inside, axes, rows), shape)

    def weighted(x: jax.Array) -> jax.Array:
        return prod(weights, start=x.astype(total))  # type: ignore[no-any-return]

    if all(label in other for label in places if label not in rows):
        indexed = [label for label in places if label in other]
        table = labels.arranged(table, other, [*indexed, *features])
        picked = weighted(table.at[tuple(map(places.get, indexed))].get(mode="fill", fill_value=0))
        made = picked.sum([i for i, label in enumerate(each) if label not in kept])
        indexed = list(rows)
    else:
        indexed = [label for label in places if label in kept]
        zeros = jnp.zeros([sizes[label] for label in (*indexed, *features)], total)
        terms = weighted(labels.arranged(table, other, each))
        made = zeros.at[tuple(map(places.get, indexed))].add(terms, mode="drop")
    return labels.arranged(made, [x for x in (*indexed, *features) if x in kept], kept).astype(
        result.dtype
    )
