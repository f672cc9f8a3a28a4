"""Small questions about the values and operations of a graph."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

from jax import lax

from ..._jaxpr.graph import Op, Value, top_of
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.wiring import bodies_of


def size_of(value: Value) -> int:
    return prod(value.shape) if all(type(n) is int for n in value.shape) else 0


def stored_bytes(value: Value) -> int:
    return size_of(value) * getattr(value.dtype, "itemsize", 0)


def bytes_of(value: Value) -> int:
    """Narrower elements are computed in four bytes."""
    return max(stored_bytes(value), 4 * size_of(value))


def readers_of(value: Value) -> list[Op]:
    return [node for node in value.readers if isinstance(node, Op)]


def made_from(value: Value) -> list[Value]:
    return value.maker.operands if isinstance(value.maker, Op) else []


def maker_of(value: Value) -> Op:
    assert isinstance(value.maker, Op)
    return value.maker


def depth_of(op: Op | Eqn) -> int:
    """How many products each element of a matmul adds. It is 0 for other operations."""
    if op.primitive is not lax.dot_general_p:
        return 0
    eqn: Any = op.eqn if isinstance(op, Op) else op
    (summed, _), _ = eqn.params["dimension_numbers"]
    return prod(eqn.invars[0].aval.shape[axis] for axis in summed)


def unstretched(value: Value) -> tuple[Value, list[int]]:
    """The array that `value` repeats, and where in `value` its long axes lie."""
    places: Sequence[int] = range(len(value.shape))
    if isinstance(op := value.maker, Op) and op.primitive is lax.broadcast_in_dim_p:
        value, places = op.operands[0], op.eqn.params["broadcast_dimensions"]
    return value, [place for place, n in zip(places, value.shape, strict=True) if n != 1]


def is_or_holds(op: Op, kinds: Collection[object]) -> bool:
    """Until a run is lowered, a function with a custom derivative is one operation."""
    inner = (x for body in bodies_of(op.eqn) for x in top_of(body.jaxpr).ops)
    return op.primitive in kinds or any(is_or_holds(x, kinds) for x in inner)
