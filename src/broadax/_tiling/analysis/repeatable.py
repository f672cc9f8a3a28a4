"""Making a value *repeatable*, so that it has the same bits wherever it is computed.

How XLA rounds depends on what it fuses, and so on who reads each step, and on a tile's shape. But
IEEE 754 leaves no choice for most arithmetic, once each product is rounded before anything is added
to it, and a short sum is added in order. That costs almost nothing. Any other value in a tie is
*isolated*: written out once in each tile, for all its readers. See NOTE [Ties].
"""

from collections.abc import Collection, Iterable
from math import prod

import jax.numpy as jnp
from jax import lax

from ..._arrays.operands import is_narrow
from ..._arrays.rounding import round_p
from ..._cpu.tiles import MAX_FEATURES
from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.primitives import primitives
from ..._views.primitives import read_p
from ..markers import pin_p
from .rules import SELECTIONS, depth_of
from .signatures import ACCUMULATIONS, ELEMENTWISE, PLACEMENTS, REDUCERS, is_move

SHORT_SUM = 4
"""Up to so many terms are added one by one, so that their order does not depend on the layout."""
_PRODUCTS = primitives("mul div square integer_pow")
"""XLA turns a division by a constant into a product."""
_ROUNDED_ONE_WAY = (
    _PRODUCTS
    | PLACEMENTS
    | {round_p, pin_p}
    | primitives(
        "abs add add_any ceil clamp convert_element_type copy floor max min name neg pvary "
        "reduce_precision round select_n sign stop_gradient sub"
    )
)
_MOVING = primitives(
    "bitcast_convert_type concatenate dynamic_slice dynamic_update_slice gather pad rev scatter "
    "slice split stack tile unstack"
)
_COPYING = _MOVING | SELECTIONS | {read_p}
"""These only move or pick elements. Any other operation may round."""


def _is_wide_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating) and not is_narrow(value.dtype)


def products_behind(values: Iterable[Value], computed: Collection[Value]) -> set[Value]:
    """The products among the `computed` values that lead to `values`."""
    behind = flood(values, lambda value: [x for x in value.made_from if x in computed])
    thin = {x for x in behind if 0 < depth_of(x.op) <= MAX_FEATURES}
    roots = {x for x in behind if x.op.primitive is lax.sqrt_p}  # `a / sqrt(b)` is a product
    products = (x for x in behind if x.op.primitive in _PRODUCTS or x in thin or x in roots)
    return set(filter(_is_wide_float, products))


def _is_repeatable(op: Op, in_sweeps: bool) -> bool:
    """Whether equal operands give equal bits. For a 16-bit float, XLA may or may not round."""
    result = op.results[0]
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return True
    if in_sweeps and op.primitive is lax.sqrt_p:  # which the CPU rounds correctly
        return _is_wide_float(result)
    if op.primitive in ELEMENTWISE:
        return op.primitive in _ROUNDED_ONE_WAY and _is_wide_float(result)
    if in_sweeps and REDUCERS.get(op.primitive) == "sum":  # which add all their terms in order
        return _is_wide_float(result)
    if REDUCERS.get(op.primitive) == "sum" and op.primitive is not lax.dot_general_p:
        terms = prod(op.operands[0].shape) // prod(result.shape)
        return terms <= SHORT_SUM and _is_wide_float(result)
    return op.primitive in _COPYING or is_move(op)


def unrepeatable_behind(
    values: Iterable[Value], virtual: Collection[Value], in_sweeps: bool = False
) -> set[Value]:
    """On each path to `values`, the last `virtual` value whose bits could vary."""

    def before(value: Value) -> list[Value]:
        return [x for x in value.made_from if x in virtual and _is_repeatable(value.op, in_sweeps)]

    return {x for x in flood(values, before) if not _is_repeatable(x.op, in_sweeps)}


def unordered_behind(values: Iterable[Value], virtual: Collection[Value]) -> set[Value]:
    """The scatters that lead to `values`. A GPU adds their updates in a new order on each run."""
    behind = flood(values, lambda value: [x for x in value.made_from if x in virtual])
    return {
        x
        for x in behind
        if ACCUMULATIONS.get(x.op.primitive) in ("sum", "prod")
        if jnp.issubdtype(x.dtype, jnp.inexact) and not x.op.eqn.params.get("unique_indices")
    }
