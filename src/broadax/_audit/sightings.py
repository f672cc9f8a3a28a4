"""`Sighting`: one operation that broadcasts, as the rules are shown it."""

from collections.abc import Sequence
from itertools import combinations, product
from typing import NamedTuple

from jax import lax

from .._integers.arguments import Shape
from .._jaxpr.graph import Op
from . import trails
from .marks import FOR_THE_USER, Mark
from .notes import Advice, Note
from .origins import Operand
from .pairs import Pairs
from .trails import Trail

Alarm = tuple[Op, Note]
"""What a rule finds, and the operation at which it knows."""

_LIBRARYS = {*FOR_THE_USER, Mark.PROMOTED}


class Sighting(NamedTuple):
    op: Op
    operation: str
    operand_shapes: tuple[Shape, ...]
    shape: Shape
    operands: Sequence[Operand]
    """What is broadcast against each other; none for a broadcast that stands alone."""
    trails: Sequence[Trail]
    """For each of `operand_shapes`."""

    def given(self) -> list[Operand]:
        """The operands that the caller has passed, but for scalars."""
        return [x for x in self.operands if x.passage.given and x.passage.aligned]

    def mapped(self) -> int:
        """How many first axes may be mapped. A `vmap` adds none if it maps no operand."""
        if self.op.primitive is lax.concatenate_p:  # its rule under `vmap` looks like a promotion
            return self.op.context.vmaps
        known = (x.passage.mapped for x in self.operands if x.passage.mapped is not None)
        return min([self.op.context.vmaps, *known])

    def has_a_whole_operand(self) -> bool:
        return any(x.passage.aligned == self.op.results[0].shape for x in self.operands)

    def shapes(self) -> str:
        return " and ".join(str(shape) for shape in self.operand_shapes if shape)

    def alarm(self, problem: str = "", advice: Advice = Advice()) -> Alarm:  # noqa: B008
        op, callback = self.op, trails.called_back(self.trails, self.op.user_frame)
        origins = tuple(trail.given for trail in self.trails)
        entry = self.operation, self.operand_shapes, self.shape, op.backward, tuple(op.frames())
        note = Note(*entry, origins, callback.line if callback else None)
        return op, note._replace(problem=problem, advice=advice)


def stretched_axes(shape: Shape, by: Shape, mapped: int) -> list[int]:
    """The size-1 axes of `shape` that `by` stretches, leaving out the first `mapped` axes."""
    return [i for i in range(mapped, len(by)) if shape[i] == 1 and by[i] not in (0, 1)]


def pairs_made_by(seen: Sighting) -> Pairs | None:
    """The `Pairs` that start here, if two different arrays stretch each other to one length.

    Pairs that JAX or a library makes of its own accord, as for a kernel, are its own business.
    """
    op = seen.op
    if op.backward or op.primitive is lax.dot_general_p or seen.has_a_whole_operand():
        return None
    for a, b in combinations(seen.given(), 2):
        if a.lineage.made_of and a.lineage.made_of == b.lineage.made_of:
            continue
        left, right, mapped = a.passage.aligned, b.passage.aligned, seen.mapped()
        for i, j in product(
            stretched_axes(left, right, mapped), stretched_axes(right, left, mapped)
        ):
            marks = {a.marks[i], b.marks[j]}
            is_theirs = Mark.OWN in marks or (a.passage.in_library and marks <= _LIBRARYS)
            if right[i] == left[j] and not is_theirs:
                problem = (
                    f"{seen.shapes()} make all {right[i]} x {right[i]} pairs, and then both "
                    "axes are summed or averaged away."
                )
                return Pairs(frozenset({i, j}), right[i], seen.alarm(problem)[1])
    return None
