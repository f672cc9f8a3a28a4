"""What each operation does to a sum that passes through it, and which values are gradients."""

from collections.abc import Iterable
from math import prod

import jax.numpy as jnp

from .._arrays.operands import is_narrow
from .._jaxpr.graph import Link, Node, Op, Program, Value, flood

ADDITIONS = frozenset({"add", "add_any", "sub"})
COLLECTIVES = frozenset(
    {"psum", "psum_invariant", "reduce_scatter", "unreduced_psum", "unreduced_reduce_scatter"}
)
MATMULS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated"})

_SCALINGS = frozenset({"mul", "div", "neg", "select_n"})
_RESHAPES = frozenset({"reshape", "squeeze", "transpose", "rev", "copy", "name", "stop_gradient"})
_PLACEMENTS = frozenset(
    {"sharding_constraint", "reshard", "pvary", "vary_unreduced_cast", "reduced_vary_cast"}
)
_PIECES = frozenset({"slice", "split", "concatenate", "pad", "stack", "unstack"})
_SUMS = frozenset({"reduce_sum", "broadax_sum"})
_PAIRWISE = frozenset({"optimization_barrier", "device_put"})
"""Each result is the operand in the same place."""
_KEEP_GRADIENTS = frozenset().union(
    *(ADDITIONS, COLLECTIVES, _SCALINGS, _RESHAPES, _PLACEMENTS, _PIECES, _SUMS),
    {"convert_element_type", "broadax_round", "reduce_precision", "clamp", "min", "max"},
    {"dynamic_slice", "dynamic_update_slice", "gather", "scatter-add", "broadax_scatter_sum"},
    {"cumsum", "all_gather", "ppermute", "new_ref", "get", "freeze"},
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
    if node.name in _SUMS or node.name in ("broadcast_in_dim", "convert_element_type"):
        return _same_size(node.operands[0], node.results[0]) and _keeps_dtype(node)
    return node.name in _RESHAPES or node.name in _PLACEMENTS


def rearranges(node: Node) -> bool:
    """Whether it computes nothing. A loop's carry is left out: its rounding is part of the loop."""
    if isinstance(node, Link):
        return node.retypes and not (node.carries and node.op and node.op.wiring.steps != 1)
    return node.name in _PIECES or only_moves(node)


def scales_or_adds(node: Node) -> bool:
    arithmetic = node.name in ADDITIONS or node.name in _SCALINGS
    return isinstance(node, Op) and arithmetic and _keeps_dtype(node)


def casts_up(node: Node) -> bool:
    """Whether it casts a narrow float to float32 or wider."""
    return (
        node.name == "convert_element_type"
        and narrow(node.operands[0])
        and jnp.issubdtype(node.results[0].dtype, jnp.floating)
        and not narrow(node.results[0])
    )


def passed_on(value: Value, node: Node) -> Iterable[Value]:
    """The results of `node`, a reader of `value`, that are gradients if `value` is one."""
    name, operands, results = node.name, node.operands, node.results
    if isinstance(node, Link):
        return results
    if name in _PAIRWISE:
        return [result for x, result in zip(operands, results, strict=True) if x is value]
    if name in ("addupdate", "swap"):
        return operands[0].sources()
    if name == "broadcast_in_dim" or name in ADDITIONS or name in _SCALINGS:
        square = name == "mul" and operands[0] is operands[1]
        divisor = name == "div" and value is not operands[0]
        return results if _same_size(value, results[0]) and not (square or divisor) else ()
    return results if name in _KEEP_GRADIENTS else ()


def _computes_backward(op: Op) -> bool:
    return op.backward and not op.bodies and op.name not in _PAIRWISE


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
        spreads = op.name in ("scatter-add", "gather", "cumsum")
        return not spreads and any(passed_on(x, op) for x in op.operands)

    users = (op for op in program.ops if _computes_backward(op) and not finishes(op))
    return flood((value for op in users for value in op.operands), earlier)
