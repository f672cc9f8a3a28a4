"""The kinds of operations, and which of their results XLA stores in a program as it is."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import lax

from ..._jaxpr.graph import Node, Op, Value, flood
from ..._jaxpr.primitives import primitives
from ..markers import pin_p
from .random_bits import hash_p
from .rules import depth_of
from .signatures import ELEMENTWISE, PLACEMENTS, REDUCERS, RESHAPES, is_move, is_one_per_row

_KINDS = {
    **dict.fromkeys(ELEMENTWISE, "function"),
    **dict.fromkeys(REDUCERS, "reduction"),
    **dict.fromkeys(
        PLACEMENTS
        | {pin_p}
        | primitives(
            "abs add add_any and ceil clamp convert_element_type copy eq floor ge gt integer_pow "
            "is_finite le lt max min mul name ne neg not or pvary round select_n sign square "
            "stop_gradient sub xor"
        ),
        "arithmetic",
    ),
    **dict.fromkeys(primitives("div rem sqrt rsqrt"), "division"),
    **dict.fromkeys(primitives("exp exp2 log tanh logistic erf"), "exp"),
    **dict.fromkeys(primitives("argmin argmax"), "argmin"),
    **dict.fromkeys(primitives("top_k sort"), "ranking"),
    lax.gather_p: "copy",
    hash_p: "function",
}
FUSED = (
    ELEMENTWISE
    | RESHAPES
    | REDUCERS.keys() - {lax.dot_general_p, lax.top_k_p}
    | primitives(
        "bitcast_convert_type broadcast_in_dim concatenate dynamic_slice dynamic_update_slice pad "
        "reduce reduce_window reduce_window_max reduce_window_min reduce_window_sum reduce_xor rev "
        "slice split stack threefry2x32 tile transpose unstack"
    )
)
"""XLA can compute the operands of these as it goes, and need not store them."""


def kind_of(op: Op) -> str:
    return _KINDS.get(op.primitive, "copy")


def kind_for_fusion(op: Op) -> str:
    """Before XLA decides what to store, it turns a division by a number into a product."""
    is_product = op.primitive is lax.div_p and op.operands[1].is_literal
    return "arithmetic" if is_product else kind_of(op)


def readers_past_moves(value: Value) -> set[Op]:
    each = (readers_past_moves(op.results[0]) if is_move(op) else {op} for op in value.reader_ops)
    return set().union(*each)


def ends_of(value: Value) -> set[Node]:
    """What reads it past all elementwise operations. Each of these may compute it for itself."""

    def fused(x: Value) -> Iterator[Value]:
        return (op.results[0] for op in x.reader_ops if op.primitive in ELEMENTWISE or is_move(op))

    values = flood([value], fused)
    return {node for x in values for node in x.readers if values.isdisjoint(node.results)}


def is_stored(value: Value) -> bool:
    """Whether XLA writes it out: it has several readers, or one that it cannot be fused with."""
    readers = readers_past_moves(value)
    fuses = (op.primitive in ELEMENTWISE or kind_of(op) == "reduction" for op in readers)
    return len(readers) > 1 or not all(fuses) or any(map(depth_of, readers))


def may_be_fused_away(value: Value) -> bool:
    """Whether stock JAX may never store it."""
    return all(node.primitive in FUSED for node in value.readers)


def is_fusible(op: Op, selects: bool) -> bool:
    """Whether a GPU runs it inside another kernel. `selects` is for `is_one_per_row`."""
    is_selection = selects and is_one_per_row(op)
    return op.primitive in FUSED or op.primitive is lax.gather_p or is_selection or is_move(op)


def is_written(value: Value, after_matmul: bool, selects: bool) -> bool:
    """Whether a GPU's compiler writes it out, as far as we can tell.

    It repeats cheap work for each reader, and after a matmul also functions, since the matmul's
    result is in memory anyway and often narrower. It does not repeat a reduction.
    """
    op, readers = value.op, readers_past_moves(value)
    if is_move(op):
        return False
    kinds = () if after_matmul else (kind_for_fusion(x.op) for x in flood([value], _fused_into))
    is_costly = any(kind in ("division", "exp", "function") for kind in kinds)
    is_costly |= value.dtype == bool and _is_drawn(value)
    is_costly |= any(map(_takes_every_other, readers))
    is_kept = op.primitive in REDUCERS or (is_costly and len(readers) > 1)
    return is_kept or not all(is_fusible(x, selects) for x in (op, *readers))


def _fused_into(value: Value) -> list[Value]:
    """The operands that only `value` needs, which are computed again wherever it is."""
    operands = value.made_from if value.made_by in ELEMENTWISE else ()
    alike = (x for x in operands if x.size == value.size and x.made_by in ELEMENTWISE)
    return [x for x in alike if len(readers_past_moves(x)) == 1]


def is_shared_comparison(value: Value) -> bool:
    """Whether it compares floats for several kernels. A GPU stores that, as it takes one byte."""
    floats = (jnp.issubdtype(x.dtype, jnp.floating) for x in value.made_from)
    return value.dtype == bool and any(floats) and len(ends_of(value)) > 1


def _takes_every_other(op: Op) -> bool:
    """An `associative_scan` does so at each level. Fused, all would repeat the levels below."""
    return op.primitive is lax.slice_p and max(op.eqn.params["strides"] or [1]) > 1


def _is_drawn(value: Value, reach: int = 10) -> bool:
    """Whether it follows from random bits alone, in a few steps."""
    arrays = [x for x in value.made_from if x.size == value.size]
    return value.made_by is hash_p or bool(reach and arrays and _is_drawn(arrays[0], reach - 1))
