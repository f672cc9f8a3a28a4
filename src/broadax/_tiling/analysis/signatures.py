"""The table of operations that can run on a tile, and how each carries its axes along.

A signature is written as for `einsum`: axes with one label are one axis. An operation can be cut
along a label of its results, and along any other if `REDUCERS` says how to merge the pieces.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.primitives import broadcast_p, sum_p
from ..._arrays.rounding import round_p
from ..._jaxpr.graph import Op, Value
from ..._jaxpr.primitives import piece_p, primitive, primitives
from ..._views.patches import strides_of
from ..._views.primitives import add_p, read_p
from ..markers import pin_p, stored_p
from .random_bits import hash_p

Labels: TypeAlias = tuple[int | None, ...]
"""One for each axis. `None` marks an axis that cannot be cut, or that has one element."""

_ELEMENTWISE = """
abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt
lt_to max min mul mulhi name ne neg nextafter not one_minus_square or polygamma polynomial
population_count pow pvary real reduce_precision regularized_incomplete_beta rem round rsqrt
select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
stop_gradient sub tan tanh tanpi xor zeta
"""
PLACEMENTS = primitives("sharding_constraint reshard")
"""These only say where on a mesh an array lies."""
IDENTITIES = primitives("stop_gradient copy pvary name") | PLACEMENTS
"""Each element of their result is that of their operand."""
ELEMENTWISE = primitives(_ELEMENTWISE) | PLACEMENTS | {round_p, pin_p}
REDUCERS = {
    **dict.fromkeys((lax.reduce_sum_p, sum_p, lax.dot_general_p), "sum"),
    **{primitive(f"reduce_{name}"): name for name in ("max", "min", "prod", "and", "or", "xor")},
    lax.argmax_p: "argmax",
    lax.argmin_p: "argmin",
    lax.top_k_p: "top_k",
    lax.gather_p: "pick",
}
JOINS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}
"""For the reducers that are one operation, that operation."""
SCATTERS = {
    lax.scatter_sub_p: "sum",
    lax.scatter_add_p: "sum",
    lax.scatter_mul_p: "prod",
    lax.scatter_max_p: "max",
    lax.scatter_min_p: "min",
}
"""These reduce their updates, as in a histogram."""
ACCUMULATIONS = SCATTERS | {add_p: "sum"}
"""A tile of these can take a running total for the array that it adds to."""
INDEXINGS = primitives("gather scatter").union(SCATTERS)
MAX_PLACES = 2**22
"""Each tile of a table looks at all the indices into it, so these should be no more than a tile."""
POOLINGS = primitives(
    "reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add "
    "select_and_scatter_add"
)
FACTORISATIONS = primitives(
    "cholesky eig eigh hessenberg householder_product lu lu_pivots_to_permutation qr schur svd "
    "tridiagonal tridiagonal_solve"
)
BULK = POOLINGS | FACTORISATIONS | {lax.conv_general_dilated_p, piece_p}
"""These are not in the table, and are cut only if they are very large. See `bulk.py`."""
RESHAPES = primitives("reshape squeeze")
"""These label no axis. Which axes match follows from their sizes."""


_ALL_REDUCERS = REDUCERS | ACCUMULATIONS | {lax.conv_general_dilated_p: "sum"}


def reduces(op: Op) -> bool:
    return op.primitive in _ALL_REDUCERS


def reducer_name(op: Op) -> str:
    """The name of its reducer. A sum of booleans, as in their matmul, is an "or"."""
    name = _ALL_REDUCERS[op.primitive]
    return {"sum": "or", "prod": "and"}.get(name, name) if op.results[0].dtype == bool else name


def neutral(name: str, dtype: np.dtype) -> np.ndarray:
    """The value that changes nothing in a reduction."""
    if name in ("sum", "or", "xor", "prod"):
        return np.array(name == "prod", dtype)
    if name == "and":
        return ~np.zeros((), dtype)
    if dtype == np.bool_:
        return np.array(name == "min")
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(getattr(jnp.iinfo(dtype), "min" if name == "max" else "max"), dtype)
    most = np.inf if np.isinf(np.array(np.inf).astype(dtype)) else float(jnp.finfo(dtype).max)
    end = -most if name == "max" else most
    return np.array(complex(end, end) if jnp.issubdtype(dtype, jnp.complexfloating) else end, dtype)


class Signature(NamedTuple):
    operands: Sequence[Labels]
    results: Sequence[Labels]
    moves: bool = False
    """Whether the result only repeats or rearranges its operand."""


def _labelled(value: Value, labels: Iterable[int | None]) -> Labels:
    return tuple(None if n == 1 else label for n, label in zip(value.shape, labels, strict=True))


def _own(value: Value) -> Labels:
    return _by_place(value.shape)


@lru_cache(maxsize=4096)
def _by_place(shape: tuple[int, ...]) -> Labels:
    return tuple(None if n == 1 else place for place, n in enumerate(shape))


def _from_result(op: Op, labels: Iterable[int | None], moves: bool = True) -> Signature:
    """The result's axes are labelled by their places, and the one operand's by `labels`."""
    return Signature([_labelled(op.operands[0], labels)], [_own(op.results[0])], moves)


def _elementwise(op: Op) -> Signature:
    return Signature(list(map(_own, op.operands)), [_own(op.results[0])])


def _except(op: Op, axes: Iterable[int]) -> Signature:
    """All its arrays have the same axes, and it needs `axes` whole."""
    whole = set(axes)

    def labels(value: Value) -> Labels:
        return tuple(None if label in whole else label for label in _own(value))

    return Signature(list(map(labels, op.operands)), list(map(labels, op.results)))


def _resized(op: Op) -> list[int]:
    pairs = zip(op.operands[0].shape, op.results[0].shape, strict=True)
    return [axis for axis, (before, after) in enumerate(pairs) if before != after]


def order_of(reshape: Op) -> Sequence[int]:
    """The order in which it reads its operand's axes. The derivative of `prod` has another."""
    order = reshape.eqn.params["dimensions"] if reshape.primitive is lax.reshape_p else None
    return order or range(len(reshape.operands[0].shape))


def _reshape(op: Op) -> Signature:
    return _except(op, range(max(len(x.shape) for x in (*op.operands, *op.results))))


def _bitcast(op: Op) -> Signature | None:
    return _elementwise(op) if op.operands[0].shape == op.results[0].shape else None


def _top_k(op: Op) -> Signature:
    return Signature([_own(op.operands[0])], _except(op, [op.eqn.params["axis"]]).results)


def _tile(op: Op) -> Signature:
    long = [i for i in _resized(op) if op.operands[0].shape[i] != 1]
    return _except(op, long)._replace(moves=not long)


def _stacking(op: Op) -> Signature:
    axis = op.eqn.params["axis"]
    pieces = op.operands if op.primitive is lax.stack_p else op.results
    piece = _own(pieces[0])
    sides = [piece] * len(pieces), [(*piece[:axis], None, *piece[axis:])]
    return Signature(*(sides if op.primitive is lax.stack_p else sides[::-1]))


def _reduce(op: Op) -> Signature | None:
    if op.primitive is lax.reduce_prod_p and op.results[0].dtype.kind == "c":
        return None  # in another order it could overflow, and it has no one exponent to keep apart
    labels, params = _own(op.operands[0]), op.eqn.params
    kept = [i for i in range(len(labels)) if i not in params.get("axes", ())]
    return Signature([labels], [_labelled(op.results[0], params.get("positions", kept))])


def _dot(op: Op) -> Signature:
    (summed, summed_right), (batch, batch_right) = op.eqn.params["dimension_numbers"]
    left, right = op.operands
    shared = dict(zip((*summed_right, *batch_right), (*summed, *batch), strict=True))
    rights = [shared.get(i, len(left.shape) + i) for i in range(len(right.shape))]
    rows = [i for i in range(len(left.shape)) if i not in shared.values()]
    columns = [label for label in rights if label >= len(left.shape)]
    result = _labelled(op.results[0], (*batch, *rows, *columns))
    return Signature([_own(left), _labelled(right, rights)], [result])


class Indexing(NamedTuple):
    """How a gather or a scatter relates its table, its indices, and what is picked or put."""

    indexed: Sequence[int]
    """The table's axes that the indices address."""
    batches: dict[int, int]
    """For each batch axis of the table, that of the indices."""
    windows: dict[int, int]
    """For each axis of the table that is taken by the slice, that of what is picked."""
    places: Sequence[int]
    """For each axis of the indices but the last, that of what is picked."""


def indexing_of(op: Op) -> Indexing:
    numbers, (table, _, *updates) = op.eqn.params["dimension_numbers"], op.operands
    windows, dropped, indexed, batches, index_batches = numbers
    sliced = [i for i in range(len(table.shape)) if i not in (*dropped, *batches)]
    return Indexing(
        indexed,
        dict(zip(batches, index_batches, strict=True)),
        dict(zip(sliced, windows, strict=True)),
        [i for i in range(len((updates or op.results)[0].shape)) if i not in windows],
    )


def is_sparse(op: Op) -> bool:
    """Whether a gather or a scatter addresses few of the elements of its table."""
    table, indices, *updates = op.operands
    batches = prod(table.shape[axis] for axis in indexing_of(op).batches)
    is_smaller = 2 * prod((updates or op.results)[0].shape) <= prod(table.shape)
    return is_smaller and prod(indices.shape[:-1]) <= batches * MAX_PLACES


def is_one_per_row(op: Op) -> bool:
    """Whether it is a scatter that adds one number to each row, as in the gradient of a label's
    logit. That is `table + where(columns == index, number, 0)`, which XLA can fuse."""
    if op.primitive is not lax.scatter_add_p or not is_sparse(op):
        return False
    (table, _, updates), (indexed, batches, windows, places) = op.operands, indexing_of(op)
    shared = {places[axis] for axis in batches.values()}.union(
        at for axis, at in windows.items() if axis not in indexed
    )
    is_in_rows = all(n == 1 or axis in shared for axis, n in enumerate(updates.shape))
    return is_in_rows and [updates.size * table.shape[axis] for axis in indexed] == [table.size]


def starts_neutral(scatter: Op, name: str) -> bool:
    """Whether its table is filled with the number that changes nothing in the reduction `name`."""
    value = scatter.operands[0]
    while value.made_by in _KEEP_A_NUMBER:
        value = value.made_from[0]
    return value.is_number(neutral(name, scatter.results[0].dtype))


def keeps_its_order(op: Op) -> bool:
    """Whether it is a scatter that multiplies floats. In another order it could overflow.

    So its tiles are stretches of the first axis of its updates, which go straight into the table.
    """
    return op.primitive is lax.scatter_mul_p and jnp.issubdtype(op.results[0].dtype, jnp.inexact)


def may_reduce(scatter: Op) -> bool:
    """Whether its table allows its updates to be cut. `scatters.py` sees to that."""
    is_stored = scatter.operands[0].made_by is stored_p
    return is_stored if keeps_its_order(scatter) else starts_neutral(scatter, reducer_name(scatter))


_KEEP_A_NUMBER = PLACEMENTS | primitives("broadcast_in_dim copy pvary")


def _indexing(op: Op) -> Signature | None:
    """A sparse gather or scatter is cut along its table: each tile serves the indices in it.

    Otherwise the table's indexed axes stay whole, and a scatter adds its updates tile by tile.
    """
    (table, indices, *updates), (indexed, batches, windows, places) = op.operands, indexing_of(op)
    if op.primitive is lax.scatter_p and getattr(op.eqn.params["update_jaxpr"], "eqns", None):
        return None  # `.at[].apply`
    picked, sparse = (updates or op.results)[0], is_sparse(op)
    single = all(picked.shape[windows[axis]] == 1 for axis in indexed if axis in windows)
    labels = {axis: places[batch] for axis, batch in batches.items()}
    labels |= {axis: at for axis, at in windows.items() if picked.shape[at] == table.shape[axis]}
    labels = {axis: label for axis, label in labels.items() if axis not in indexed}
    labels |= {axis: len(picked.shape) + axis for axis in indexed if single and sparse}
    reduces = op.primitive in SCATTERS and not sparse and may_reduce(op)
    cut = places[:1] if keeps_its_order(op) else places
    shared = set(labels.values()).union(cut if reduces or not updates else ())
    first = _labelled(table, map(labels.get, range(len(table.shape))))
    second = _labelled(indices, [*(at if at in shared else None for at in places), None])
    last = _labelled(picked, (at if at in shared else None for at in range(len(picked.shape))))
    operands, result = ([first, second, last], first) if updates else ([first, second], last)
    return Signature(operands, [result])


def _strided(op: Op) -> Signature:
    """The base stays whole, but for the axes that are only passed through."""
    lengths, _, steps = strides_of(op.eqn.params["layout"], op.eqn.params["base"])
    reads = op.primitive is read_p
    base, strided = (*op.operands, *op.results)[:: 1 if reads else -1]
    passed = {
        (prod(lengths[:group]), lengths[group]): axis
        for axis, (group, stride) in steps.items()
        if stride == 1 and strided.shape[axis] == lengths[group]
    }
    labels = (passed.get((prod(base.shape[:i]), n)) for i, n in enumerate(base.shape))
    sides = [_labelled(base, labels)], [_own(strided)]
    return Signature(*(sides if reads else sides[::-1]))


def _triangular_solve(op: Op) -> Signature:
    rank = len(op.results[0].shape)
    _, right = _except(op, [rank - 2 if op.eqn.params["left_side"] else rank - 1]).operands
    return Signature([(*right[:-2], None, None), right], [right])


def _along(key: str) -> Callable[[Op], Signature]:
    return lambda op: _except(op, [op.eqn.params[key] % len(op.operands[0].shape)])


def _split(op: Op) -> Signature:
    """`jacfwd` and `jacrev` split their results into one piece."""
    if len(op.results) == 1:
        return _from_result(op, range(len(op.results[0].shape)))
    return _along("axis")(op)


def _update(op: Op) -> Signature:
    pairs = enumerate(zip(op.operands[0].shape, op.operands[1].shape, strict=True))
    return _except(op, (axis for axis, (whole, part) in pairs if whole != part))


def _fft(op: Op) -> Signature:
    rank = len(op.operands[0].shape)
    return _except(op, range(rank - len(op.eqn.params["fft_lengths"]), rank))


def _pad(op: Op) -> Signature:
    return _except(op, (i for i, edges in enumerate(op.eqn.params["padding_config"]) if any(edges)))


def _transpose(op: Op) -> Signature:
    permutation = list(op.eqn.params["permutation"])
    return _from_result(op, map(permutation.index, range(len(permutation))))


SIGNATURES: dict[Any, Callable[[Op], Signature | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCERS, _reduce),
    **dict.fromkeys(primitives("cumsum cumprod cummax cummin cumlogsumexp"), _along("axis")),
    **dict.fromkeys(primitives("concatenate sort"), _along("dimension")),
    **dict.fromkeys(primitives("slice dynamic_slice"), lambda op: _except(op, _resized(op))),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(primitives("stack unstack"), _stacking),
    **dict.fromkeys(INDEXINGS, _indexing),
    **dict.fromkeys((read_p, add_p), _strided),
    lax.dynamic_update_slice_p: _update,
    lax.approx_top_k_p: _along("reduction_dimension"),
    lax.bitcast_convert_type_p: _bitcast,
    lax.broadcast_in_dim_p: lambda op: _from_result(op, op.eqn.params["broadcast_dimensions"]),
    broadcast_p: lambda op: _from_result(op, op.eqn.params["positions"]),
    lax.dot_general_p: _dot,
    lax.fft_p: _fft,
    lax.iota_p: _elementwise,
    hash_p: lambda op: _except(op, ()),
    lax.pad_p: _pad,
    lax.rev_p: lambda op: _except(op, op.eqn.params["dimensions"]),
    lax.split_p: _split,
    primitive("tile"): _tile,
    lax.top_k_p: _top_k,
    lax.transpose_p: _transpose,
    lax.linalg.triangular_solve_p: _triangular_solve,
}


def holds_numbers(value: Value) -> bool:
    dtype: Any = value.dtype
    numeric = dtype is not None and (dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.number))
    return numeric and all(type(n) is int and n > 0 for n in value.shape)


_FOUND: WeakKeyDictionary[Op, Signature | None] = WeakKeyDictionary()


def signature_of(op: Op) -> Signature | None:
    """`None` if `op` can only run on whole arrays."""
    return _FOUND[op] if op in _FOUND else _FOUND.setdefault(op, _signature(op))


def _signature(op: Op) -> Signature | None:
    ordered = op.eqn.params.get("reduction_order") is not None
    if op.primitive not in SIGNATURES or ordered or op.eqn.effects:
        return None
    is_numeric = all(map(holds_numbers, (*op.operands, *op.results)))
    return SIGNATURES[op.primitive](op) if is_numeric else None


def is_move(op: Op) -> bool:
    """Whether it only repeats or rearranges its operand, or counts."""
    signature = None if op.primitive in ELEMENTWISE else signature_of(op)
    return bool(signature and (signature.moves or op.primitive in (lax.iota_p, *RESHAPES)))


def unstretched(value: Value) -> tuple[Value, list[int]]:
    """The array that `value` repeats, and where in `value` its long axes lie."""
    places: Sequence[int] = range(len(value.shape))
    if value.made_by is lax.broadcast_in_dim_p:
        value, places = value.made_from[0], value.op.eqn.params["broadcast_dimensions"]
    return value, [place for place, n in zip(places, value.shape, strict=True) if n != 1]
