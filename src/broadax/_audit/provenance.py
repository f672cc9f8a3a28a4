"""The origin of an operation's result, from those of its operands."""

from collections.abc import Sequence
from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from .._integers.arguments import Shape
from .._integers.shapes import common_shape
from .._internals import is_vmaps_broadcast
from .._jaxpr.graph import Op, Value
from . import axes, lineage, marking, pairs, trails
from .origins import Given, Operand, Origin, Passage, lines_up
from .trails import Handling, Trail


def _aligned(op: Op, out: Shape, operands: Sequence[Operand], elementwise: bool) -> Shape:
    shapes = [x.passage.aligned for x in operands]
    if lines_up(op, operands):
        return tuple(shapes[0][each[0][1]] if each else 1 for each in axes.sources(op, out))
    return (common_shape(shapes) or out) if elementwise else out


def _mapped(op: Op, passages: Sequence[Passage], elementwise: bool) -> int | None:
    """`Passage.mapped`. Rank promotion shows it, by adding its axis behind the mapped ones."""
    known = min((p.mapped for p in passages if p.mapped is not None), default=None)
    if op.primitive is not lax.broadcast_in_dim_p or not op.context.vmaps:
        return known if elementwise else None
    positions = op.eqn.params["broadcast_dimensions"]
    if known is not None:
        return int(positions[known])
    return 0 if positions and positions[0] and not is_vmaps_broadcast(op.eqn) else None


def _is_key(value: Value) -> bool:
    return value.dtype is not None and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _passage(
    op: Op, out: Shape, operands: Sequence[Operand], elementwise: bool, in_library: bool
) -> Passage:
    passages = [x.passage for x in operands]
    aligned, given, squeezed = _aligned(op, out, operands, elementwise), None, False
    if elementwise or lines_up(op, operands) or op.primitive is lax.squeeze_p:
        carriers = [p for p in passages if p.given and p.given.shape]
        if carriers and all(p.given == carriers[0].given for p in carriers):
            given = carriers[0].given
            squeezed = op.primitive is lax.squeeze_p or any(p.squeezed for p in carriers)
        elif carriers:
            given = Given(aligned, ())
    reduced = (
        op.primitive in axes.REDUCTIONS
        or op.primitive is lax.sort_p
        or any(p.reduced for p in passages)
    )
    drawn = any(map(_is_key, op.operands)) or any(p.drawn for p in passages)
    entered = frozenset().union(*(p.entered for p in passages))
    history = given, entered, squeezed, reduced, drawn, _mapped(op, passages, elementwise)
    return Passage(op.call_site, in_library, aligned, *history)


def _trail(
    op: Op, out: Shape, operands: Sequence[Operand], passage: Passage, handling: Handling | None
) -> Trail:
    alike = [x for x, value in zip(operands, op.operands, strict=True) if value.shape == out != ()]
    first = min(alike, key=lambda x: (x.constant, x.marks), default=None)
    shaped = first.trail.shaped if first else op.user_frame or trails.CALLING_LINE
    forms = (x.trail.given for x in operands if x.passage.given == passage.given)
    given = next(forms, shaped) if passage.given else shaped
    callback = trails.called_back((x.trail for x in operands), op.user_frame)
    return Trail(shaped, given, callback or handling)


def of_result(
    op: Op,
    out: Shape,
    operands: Sequence[Operand],
    elementwise: bool,
    in_library: bool,
    handling: Handling | None,
) -> Origin:
    """The origin of the result of `op` that has the shape `out`."""
    passage = _passage(op, out, operands, elementwise, in_library)
    constant = (elementwise or op.primitive in (lax.broadcast_in_dim_p, lax.reshape_p)) and all(
        x.constant for x in operands
    )
    aligned = [x.passage.aligned for x in operands]
    sizes = list(map(prod, aligned)) if elementwise else None
    was_sorted = bool(operands) and operands[0].passage.reduced
    ancestry = lineage.of_result(op, out, [x.lineage for x in operands], sizes, was_sorted)
    if ancestry.made_of or not constant:  # a literal has none, even if it is repeated
        ancestry = lineage.with_tokens(ancestry, out)
    return Origin(
        marking.of_result(op, out, operands, passage, elementwise),
        constant,
        ancestry,
        passage,
        pairs=pairs.of_result(op, out, [x.pairs for x in operands], aligned, elementwise),
        trail=_trail(op, out, operands, passage, handling),
    )
