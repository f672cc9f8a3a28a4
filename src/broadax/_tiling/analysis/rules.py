"""The rules of growth, on sizes alone. The precheck and the full analysis both apply these."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

from jax import lax

from ..._arrays.primitives import broadcast_p
from ..._cpu.tiles import MAX_SPLIT
from ..._jaxpr.graph import Op, top_of
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import primitives
from ..._jaxpr.wiring import bodies_of
from ..targets.target import Bounds
from .signatures import ELEMENTWISE, FACTORISATIONS

GROWTH = 2
"""How many times larger than its sources a value has grown."""
LAYER_WIDTH = 16
"""A *layer* is a matmul as in a feed-forward block: it sums over so many features or more, and
makes at most so many times as many. It is too costly for what it saves to be computed twice."""
SELECTIONS = primitives(
    "reduce_max reduce_min cummax cummin top_k approx_top_k sort scatter-max scatter-min "
    "reduce_window_max reduce_window_min"
)
RANKINGS = SELECTIONS | {lax.argmax_p, lax.argmin_p}
BROADCASTS = frozenset({lax.broadcast_in_dim_p, broadcast_p, lax.iota_p})
KEEP_VIEWS = ELEMENTWISE | {lax.transpose_p, lax.squeeze_p}
JOINS_ARRAYS = primitives("concatenate stack")
"""Their result has grown only as far as all their operands together have."""


def has_grown(size: int, source: int) -> bool:
    return size >= GROWTH * source


def source_of(kind: object, sources: Sequence[int]) -> int:
    """What the result of a primitive grows from, given the stored arrays behind its operands."""
    return sum(sources) if kind in JOINS_ARRAYS else max(sources, default=1)


def may_be_view(kind: object, arrays: int) -> bool:
    """Whether a primitive that reads so many arrays can do no more than repeat one."""
    return kind in BROADCASTS or (kind in KEEP_VIEWS and arrays == 1)


def may_be_scores(kind: object, size: int, sources: Sequence[int]) -> bool:
    """A few queries times many keys have grown from the queries, if not from the keys."""
    return kind is lax.dot_general_p and has_grown(size, min(sources, default=1))


def may_rank(kind: object) -> bool:
    """Whether it may look for an extreme. An exponential may be that of a softmax."""
    return kind in RANKINGS or kind is lax.exp_p


def is_layer(depth: int, size: int, source: int) -> bool:
    return depth >= LAYER_WIDTH and size <= LAYER_WIDTH * source


def is_deep(depth: int) -> bool:
    """Whether a matmul sums over more features than are best multiplied out one by one."""
    return depth > MAX_SPLIT


def least_for(depth: int, bounds: Bounds) -> int:
    """Up to so many bytes a result is not tiled. `depth` is as from `depth_of`."""
    return bounds.least_product if is_deep(depth) else bounds.least


def depth_of(op: Op | Eqn) -> int:
    """How many products each element of a matmul adds. It is 0 for other operations."""
    if op.primitive is not lax.dot_general_p:
        return 0
    eqn: Any = op.eqn if isinstance(op, Op) else op
    (summed, _), _ = eqn.params["dimension_numbers"]
    return prod(eqn.invars[0].aval.shape[axis] for axis in summed)


def products_in(op: Op) -> int:
    """The multiply-adds of a matmul or a convolution."""
    if op.primitive is not lax.conv_general_dilated_p:
        return depth_of(op) * op.results[0].size if op.results else 0
    kernel, made = op.operands[1], op.eqn.params["dimension_numbers"].rhs_spec[0]
    return op.results[0].size * kernel.size // max(kernel.shape[made], 1)


def is_costly(op: Op) -> bool:
    """Whether it is a bulk operation whose result counts as a layer's."""
    inner = (x for body in bodies_of(op.eqn) for x in top_of(body.jaxpr).ops)
    is_own = op.primitive in FACTORISATIONS or op.primitive is lax.conv_general_dilated_p
    is_solver = op.primitive in (lax.while_p, lax.linear_solve_p)
    return is_own or is_solver or any(is_costly(x) or depth_of(x) >= LAYER_WIDTH for x in inner)


def held_in(op: Op, kinds: Collection[object]) -> list[Op]:
    """Itself and those inside it, as in a function with a custom derivative, of these `kinds`."""
    inner = (x for body in bodies_of(op.eqn) for x in top_of(body.jaxpr).ops)
    return [op] if op.primitive in kinds else [y for x in inner for y in held_in(x, kinds)]
