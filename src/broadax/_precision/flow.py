"""What each operation does to a sum that passes through it, and which values are gradients."""

from collections.abc import Iterable
from math import prod

import jax.numpy as jnp
from jax import lax

from .._arrays.operands import is_narrow
from .._arrays.primitives import sum_p
from .._arrays.rounding import round_p
from .._arrays.scatter import scatter_sum_p
from .._jaxpr.graph import Link, Node, Op, Program, Value, flood
from .._jaxpr.primitives import primitives

ADDITIONS = primitives("add add_any sub")
COLLECTIVES = primitives(
    "psum psum_invariant reduce_scatter unreduced_psum unreduced_reduce_scatter"
)
MATMULS = primitives("dot_general ragged_dot_general conv_general_dilated")

_SCALINGS = primitives("mul div neg select_n")
_RESHAPES = primitives("reshape squeeze transpose rev copy name stop_gradient")
_PLACEMENTS = primitives("sharding_constraint reshard pvary vary_unreduced_cast reduced_vary_cast")
_PIECES = primitives("slice split concatenate pad stack unstack")
_SUMS = frozenset({lax.reduce_sum_p, sum_p})
_PAIRWISE = primitives("optimization_barrier device_put")
"""Each result is the operand in the same place."""
_KEEP_GRADIENTS = frozenset({round_p, scatter_sum_p}).union(
    *(ADDITIONS, COLLECTIVES, _SCALINGS, _RESHAPES, _PLACEMENTS, _PIECES, _SUMS),
    primitives("convert_element_type reduce_precision clamp min max"),
    primitives("dynamic_slice dynamic_update_slice gather scatter-add"),
    primitives("cumsum all_gather ppermute new_ref get freeze"),
)


def narrow(value: Value) -> bool:
    return value.dtype is not None and is_narrow(value.dtype)


def _same_size(a: Value, b: Value) -> bool:
    return bool(prod(a.shape) == prod(b.shape))


def _keeps_dtype(op: Op) -> bool:
    return all(v.dtype == op.results[0].dtype for v in op.operands if v.dtype != bool)


def only_moves(node: Node) -> bool:
    """Whether its result is all of an operand and no more, in another shape or place."""
    if isinstance(node, Link):
        return node.retypes and not node.stacks
    if node.primitive in _SUMS or node.primitive in (
        lax.broadcast_in_dim_p,
        lax.convert_element_type_p,
    ):
        return _same_size(node.operands[0], node.results[0]) and _keeps_dtype(node)
    return node.primitive in _RESHAPES or node.primitive in _PLACEMENTS


def rearranges(node: Node) -> bool:
    """Whether it computes nothing. A loop's carry is left out: its rounding is part of the loop."""
    if isinstance(node, Link):
        return node.retypes and not (node.carries and node.op and node.op.wiring.steps != 1)
    return node.primitive in _PIECES or only_moves(node)


def scales_or_adds(node: Node) -> bool:
    arithmetic = node.primitive in ADDITIONS or node.primitive in _SCALINGS
    return isinstance(node, Op) and arithmetic and _keeps_dtype(node)


def casts_up(node: Node) -> bool:
    """Whether it casts a narrow float to float32 or wider."""
    return (
        node.primitive is lax.convert_element_type_p
        and narrow(node.operands[0])
        and jnp.issubdtype(node.results[0].dtype, jnp.floating)
        and not narrow(node.results[0])
    )


def passed_on(value: Value, node: Node) -> Iterable[Value]:
    """The results of `node`, a reader of `value`, that are gradients if `value` is one."""
    kind, operands, results = node.primitive, node.operands, node.results
    if isinstance(node, Link):
        return results
    if kind in _PAIRWISE:
        return [result for x, result in zip(operands, results, strict=True) if x is value]
    if kind in primitives("addupdate swap"):
        return operands[0].sources()
    if kind is lax.broadcast_in_dim_p or kind in ADDITIONS or kind in _SCALINGS:
        square = kind is lax.mul_p and operands[0] is operands[1]
        divisor = kind is lax.div_p and value is not operands[0]
        return results if _same_size(value, results[0]) and not (square or divisor) else ()
    return results if kind in _KEEP_GRADIENTS else ()


def _computes_backward(op: Op) -> bool:
    return op.backward and not op.bodies and op.primitive not in _PAIRWISE


def gradients(program: Program) -> set[Value]:
    """What backward passes compute, and what that becomes by scaling, casts, reshapes and sums."""
    made = (value for op in program.ops if _computes_backward(op) for value in op.results)
    return flood(made, lambda value: (r for n in value.readers for r in passed_on(value, n)))


def passed_back(program: Program) -> set[Value]:
    """The gradients that a backward pass goes on to compute with: those of activations."""

    def earlier(value: Value) -> list[Value]:
        node = value.maker
        if node is None or (isinstance(node, Op) and not node.backward):
            return []
        return [x for x in node.operands if value in passed_on(x, node)]

    def finishes(op: Op) -> bool:
        """Whether a weight's gradient could pass through it on its way out."""
        spreads = op.primitive in (lax.scatter_add_p, lax.gather_p, lax.cumsum_p)
        return not spreads and any(passed_on(x, op) for x in op.operands)

    users = (op for op in program.ops if _computes_backward(op) and not finishes(op))
    return flood((value for op in users for value in op.operands), earlier)
