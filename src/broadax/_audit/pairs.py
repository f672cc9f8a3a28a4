"""Following an outer product of two equal lengths, to see whether both axes are summed away.

Code that means all pairs mostly treats the two axes differently: it takes a minimum or a softmax
along one, picks entries, or weights them by a matrix. Each of these ends the search.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax import lax

from .._integers.arguments import Shape, Size
from .._jaxpr.graph import Op
from .._jaxpr.primitives import primitives
from . import axes
from .notes import Note

_LINEAR = primitives("add sub mul div neg convert_element_type select_n copy")
"""What may lie between the sum over one axis and that over the other."""
_KEEPS_AXES = axes.REDUCTIONS | primitives(
    "broadcast_in_dim transpose reshape squeeze dot_general gather"
)


class Pairs(NamedTuple):
    """Says of a value that it has an entry for each pair of two arrays' rows."""

    axes: frozenset[int]
    """Which of its axes run over the pairs: two at first, and fewer as they are summed."""
    length: Size
    """The size of each of the two."""
    note: Note
    """What to report if both are summed. It is placed at the outer product."""


def _summed(op: Op, number: int) -> Sequence[int]:
    if op.primitive is lax.dot_general_p:
        return op.eqn.params["dimension_numbers"][0][number]
    return axes.reduced_axes(op) if op.primitive is lax.reduce_sum_p else ()


def _moved(op: Op, out: Shape, number: int, old: frozenset[int]) -> frozenset[int] | None:
    """Where the axes of an operand are in the result, or `None` if one is lost but to a sum."""
    shape, left = op.operands[number].shape, old.difference(_summed(op, number))
    if op.primitive is lax.reshape_p and len(out) == 1:
        return frozenset([0])
    sources = enumerate(axes.sources(op, out))
    new = {a: i for i, each in sources for k, a in each if k == number and shape[a] == out[i]}
    return frozenset(map(new.__getitem__, left)) if left <= new.keys() else None


def of_result(
    op: Op, out: Shape, pairs: Sequence[Pairs | None], aligned: Sequence[Shape], elementwise: bool
) -> Pairs | None:
    """The `Pairs` of a result, from each operand's, and its shape before the call stretched it."""
    for number, old in enumerate(pairs):
        if old is None or op.backward:
            continue
        if not elementwise:
            new = _moved(op, out, number, old.axes) if op.primitive in _KEEPS_AXES else None
            return None if new is None else old._replace(axes=new)
        if len(old.axes) == 1:
            is_flat = out[min(old.axes)] != old.length
            return old if is_flat or op.primitive in _LINEAR else None
        others = (shape for shape, each in zip(aligned, pairs, strict=True) if shape and not each)
        return None if any(all(shape[i] != 1 for i in old.axes) for shape in others) else old
    return None
