"""The table of operations that can run on a tile, and how each carries its axes along.

A signature is written as for `einsum`: axes with one label are one axis. An operation can be cut
along a label of its results, and along any other if `COMBINES` says how to join the pieces.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax

from .._arrays.primitives import broadcast_p, sum_p
from .._arrays.rounding import round_p
from .._jaxpr.graph import Op, Value
from .._jaxpr.primitives import primitive, primitives

Labels: TypeAlias = tuple[int | None, ...]
"""One for each axis. `None` marks an axis that cannot be cut, or that has one element."""

MAX_DEPTH = 128
"""A matmul is small if one of its three sizes is at most this. Larger ones need large blocks."""

_ELEMENTWISE = """
abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt
lt_to max min mul name ne neg nextafter not one_minus_square or polygamma polynomial
population_count pow pvary real reduce_precision regularized_incomplete_beta rem round rsqrt
select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
stop_gradient sub tan tanh tanpi xor zeta
"""
ELEMENTWISE = primitives(_ELEMENTWISE) | {round_p}
COMBINES = {
    **dict.fromkeys((lax.reduce_sum_p, sum_p, lax.dot_general_p), "sum"),
    **{primitive(f"reduce_{name}"): name for name in ("max", "min", "prod", "and", "or")},
    lax.argmax_p: "argmax",
    lax.argmin_p: "argmin",
}


def combine_of(op: Op) -> str:
    """A matmul of booleans adds by "or"."""
    name = COMBINES[op.primitive]
    return "or" if name == "sum" and op.results[0].dtype == jnp.bool_ else name


class Signature(NamedTuple):
    operands: Sequence[Labels]
    results: Sequence[Labels]
    moves: bool = False
    """Whether the result only repeats or rearranges its operand."""


def axis_of(label: int | None, labels: Labels) -> int | None:
    return labels.index(label) if label is not None and label in labels else None


def _labelled(value: Value, labels: Iterable[int | None]) -> Labels:
    return tuple(None if n == 1 else label for n, label in zip(value.shape, labels, strict=True))


def _own(value: Value) -> Labels:
    return _labelled(value, range(len(value.shape)))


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


def _reshape(op: Op) -> Signature | None:
    """Axes that start at the same place match: a cut of `(n, m)` along n is one of `(n * m,)`."""
    if op.eqn.params.get("dimensions") is not None and op.primitive is lax.reshape_p:
        return None
    old, new = (
        [prod(v.shape[:i]) if n > 1 else None for i, n in enumerate(v.shape)]
        for v in (op.operands[0], op.results[0])
    )
    operand = tuple(new.index(x) if x and x in new else None for x in old)
    result = tuple(i if i in operand else None for i in range(len(new)))
    return Signature([operand], [result], set(filter(None, old)) == set(filter(None, new)))


def _tile(op: Op) -> Signature:
    long = [i for i in _resized(op) if op.operands[0].shape[i] != 1]
    return _except(op, long)._replace(moves=not long)


def _stacking(op: Op) -> Signature:
    axis = op.eqn.params["axis"]
    stack, *pieces = (
        (*op.results, *op.operands) if op.primitive is lax.stack_p else (*op.operands, *op.results)
    )
    piece = _own(pieces[0])
    sides = [piece] * len(pieces), [(*piece[:axis], None, *piece[axis:])]
    return Signature(*(sides if stack in op.results else sides[::-1]))


def _reduce(op: Op) -> Signature:
    labels, params = _own(op.operands[0]), op.eqn.params
    kept = params.get(
        "positions", [i for i in range(len(labels)) if i not in params.get("axes", ())]
    )
    return Signature([labels], [_labelled(op.results[0], kept)])


def _dot(op: Op) -> Signature | None:
    (summed, summed_right), (batch, batch_right) = op.eqn.params["dimension_numbers"]
    left, right = op.operands
    shared = dict(zip((*summed_right, *batch_right), (*summed, *batch), strict=True))
    rights = [shared.get(i, len(left.shape) + i) for i in range(len(right.shape))]
    rows = [i for i in range(len(left.shape)) if i not in shared.values()]
    columns = [label for label in rights if label >= len(left.shape)]
    sizes = left.shape + right.shape
    if min(prod(sizes[i] for i in group) for group in (summed, rows, columns)) > MAX_DEPTH:
        return None
    result = _labelled(op.results[0], (*batch, *rows, *columns))
    return Signature([_own(left), _labelled(right, rights)], [result])


def _indexing(op: Op) -> Signature:
    """A gather or a scatter can be cut along its batch axes, as those of `take_along_axis`."""
    numbers, (table, indices, *updates) = op.eqn.params["dimension_numbers"], op.operands
    if updates:
        windows, batch = numbers.update_window_dims, numbers.scatter_indices_batching_dims
    else:
        windows, batch = numbers.offset_dims, numbers.start_indices_batching_dims
    picked = (updates or op.results)[0]
    places = [i for i in range(len(picked.shape)) if i not in windows]

    def labels(value: Value, axes: Sequence[int]) -> Labels:
        return _labelled(
            value, (axes.index(i) if i in axes else None for i in range(len(value.shape)))
        )

    first, last = (
        labels(table, numbers.operand_batching_dims),
        labels(picked, [places[i] for i in batch]),
    )
    if updates:
        return Signature([first, labels(indices, batch), last], [first])
    return Signature([first, labels(indices, batch)], [last])


def _triangular_solve(op: Op) -> Signature:
    rank = len(op.results[0].shape)
    _, right = _except(op, [rank - 2 if op.eqn.params["left_side"] else rank - 1]).operands
    return Signature([(*right[:-2], None, None), right], [right])


def _along(key: str) -> Callable[[Op], Signature]:
    return lambda op: _except(op, [op.eqn.params[key]])


def _pad(op: Op) -> Signature:
    return _except(op, (i for i, edges in enumerate(op.eqn.params["padding_config"]) if any(edges)))


def _transpose(op: Op) -> Signature:
    permutation = list(op.eqn.params["permutation"])
    return _from_result(op, map(permutation.index, range(len(permutation))))


SIGNATURES: dict[Any, Callable[[Op], Signature | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(COMBINES, _reduce),
    **dict.fromkeys(primitives("cumsum cumprod cummax cummin cumlogsumexp"), _along("axis")),
    **dict.fromkeys(primitives("split top_k"), _along("axis")),
    **dict.fromkeys(primitives("concatenate sort"), _along("dimension")),
    **dict.fromkeys(primitives("slice dynamic_slice"), lambda op: _except(op, _resized(op))),
    **dict.fromkeys(primitives("reshape squeeze"), _reshape),
    **dict.fromkeys(primitives("stack unstack"), _stacking),
    **dict.fromkeys(primitives("gather scatter-add scatter"), _indexing),
    lax.broadcast_in_dim_p: lambda op: _from_result(op, op.eqn.params["broadcast_dimensions"]),
    broadcast_p: lambda op: _from_result(op, op.eqn.params["positions"]),
    lax.dot_general_p: _dot,
    lax.iota_p: _elementwise,
    lax.pad_p: _pad,
    lax.rev_p: lambda op: _except(op, op.eqn.params["dimensions"]),
    primitive("tile"): _tile,
    lax.transpose_p: _transpose,
    lax.linalg.triangular_solve_p: _triangular_solve,
}


def _holds_numbers(value: Value) -> bool:
    dtype: Any = value.dtype
    numeric = dtype is not None and (dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.number))
    return numeric and all(type(n) is int and n > 0 for n in value.shape)


def signature_of(op: Op) -> Signature | None:
    """`None` if `op` can only run on whole arrays."""
    ordered = op.eqn.params.get("reduction_order") is not None
    if op.primitive not in SIGNATURES or ordered or op.eqn.effects:
        return None
    return (
        SIGNATURES[op.primitive](op)
        if all(map(_holds_numbers, (*op.operands, *op.results)))
        else None
    )
