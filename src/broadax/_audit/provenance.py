"""What is known of how each value came about, worked out one operation at a time.

The unit of meaning is the *call into JAX*, such as `a - b` or `jnp.polyfit(x, y, 2)`: all of its
equations have one call site. Only what the caller has passed in can meet by accident there.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from .._arrays.primitives import broadcast_p
from .._integers.arguments import Shape
from .._integers.shapes import common_shape
from .._internals import is_vmaps_broadcast
from .._jaxpr import locations
from .._jaxpr.graph import Op, Value
from .._jaxpr.primitives import primitives
from . import axes, lineage, marks, pairs, trails
from .lineage import Lineage
from .marks import Mark, Marks
from .pairs import Pairs
from .trails import Handling, Trail

_ADDS_AXES = primitives("reshape stack iota") | {broadcast_p}
_TAKES_A_SHAPE = frozenset({"zeros", "ones", "full", "empty"})
_COMPUTES_WITH_WEIGHTS = primitives("dot_general conv_general_dilated gather")
_NEEDS_COLUMNS = primitives("dot_general triangular_solve")
_UNRAVELS = ravel_pytree.__code__.co_filename
"""What reshapes in this file gives flattened parameters their old shapes back."""


class Given(NamedTuple):
    """An array as the caller passed it."""

    shape: Shape
    marks: Marks


class Passage(NamedTuple):
    """What has happened to a value inside the call that made it."""

    site: locations.Frame | None
    in_library: bool
    """Whether the site is."""
    aligned: Shape
    """Its shape, with a 1 for each axis that this call has stretched."""
    given: Given | None = None
    """What it is a form of, element by element."""
    entered: frozenset[Given] = frozenset()
    """The arguments that it is computed from in any way, if they have a size-1 axis."""
    squeezed: bool = False
    """Whether it has lost a size-1 axis of that, as the batch axes of a matmul do."""
    reduced: bool = False
    """Whether the call has reduced or sorted on the way, so that a new axis is a `keepdims`."""
    drawn: bool = False
    mapped: int | None = None
    """How many of its first axes `vmap` maps, if a promotion has shown that."""


class Origin(NamedTuple):
    marks: Marks = ()
    constant: bool = False
    """Whether it is one number, repeated."""
    lineage: Lineage = Lineage()
    passage: Passage | None = None
    unstretched: Shape | None = None
    """Its shape before a library broadcast it. The user has not asked for that broadcast, so to the
    library's next operations it still has this shape, which `marks` is for."""
    pairs: Pairs | None = None
    trail: Trail = Trail()


LITERAL = Origin(constant=True)


class Operand(NamedTuple):
    """An `Origin`, as an operation sees it."""

    marks: Marks
    """One for each axis."""
    constant: bool
    lineage: Lineage
    passage: Passage
    pairs: Pairs | None
    trail: Trail


def of_input(shape: Shape) -> Origin:
    return Origin(marks.of_input(shape))


def founded(origin: Origin, shape: Shape) -> Origin:
    if origin.constant and not shape:
        return origin
    return origin._replace(lineage=lineage.founded(origin.lineage, shape))


def _unstretched(passage: Passage, shape: Shape) -> Shape | None:
    """Only two equal axes can hide an accident. Noise takes the shape of what it is added to."""
    if not (passage.in_library and lineage.has_equal_axes(shape)):
        return None
    if passage.drawn:
        return (1,) * len(shape)
    return passage.aligned if passage.given and passage.aligned != shape else None


def returned(origin: Origin, shape: Shape) -> Origin:
    """`origin`, outside the call that made the value."""
    passage, ancestry, own = origin.passage, origin.lineage, origin.marks
    if passage is None:
        return origin
    if passage.aligned != shape:
        ancestry = ancestry._replace(statistic=None)
    if unstretched := _unstretched(passage, shape):
        each = zip(marks.for_each_axis(own, len(shape)), passage.aligned, shape, strict=True)
        own = tuple(
            Mark.LIBRARYS_PROMOTED if size != 1 and (old != 1 or mark > Mark.ASKED) else mark
            for mark, old, size in each
        )
        shape = unstretched
    before = [given.marks for given in passage.entered if given.shape == shape]
    kept = marks.returned(own, shape, passage.drawn, passage.in_library, before)
    return origin._replace(marks=kept, lineage=ancestry, passage=None, unstretched=unstretched)


def _as_it_is(origin: Origin, shape: Shape) -> Origin:
    """Outside any call, and without the shape that it had before a library stretched it."""
    origin = returned(origin, shape)
    return origin._replace(marks=marks.fitted(origin.marks, shape), unstretched=None)


def as_operand(
    origin: Origin, shape: Shape, site: locations.Frame | None, in_library: bool
) -> Operand:
    passage, trail = origin.passage, origin.trail
    if passage is None or passage.site != site:
        origin = returned(origin, shape)
        if not in_library and origin.marks:
            origin = origin._replace(marks=marks.for_the_user(origin.marks, shape))
        given = Given((in_library and origin.unstretched) or shape, origin.marks)
        entered = frozenset([given] if 1 in given.shape and not origin.constant else ())
        passage = Passage(site, in_library, given.shape, given, entered)
        trail = trail._replace(given=trail.shaped)
    own = marks.for_each_axis(origin.marks, len(shape))
    constant = origin.constant or prod(shape) == 1
    return Operand(own, constant, origin.lineage, passage, origin.pairs, trail)


def passed(origins: Sequence[Origin], sources: Sequence[Value], value: Value) -> Origin:
    """The origin of `value`, which control flow has made of one of `sources`."""
    shape = value.shape
    if all(o == origins[0] and s.shape == shape for o, s in zip(origins, sources, strict=True)):
        return origins[0]
    outside = [_as_it_is(o, s.shape) for o, s in zip(origins, sources, strict=True)]
    deciding = [origin for origin in outside if not origin.constant] or outside
    columns = zip(*(marks.for_each_axis(o.marks, len(shape)) for o in deciding), strict=True)
    first = min(deciding, key=lambda origin: origin.marks)
    return founded(Origin(marks.fitted(map(min, columns), shape), trail=first.trail), shape)


def _lines_up(op: Op, operands: Sequence[Operand]) -> bool:
    """Whether it may only be getting an operand into place.

    `vmap` moves its axis to the front, and `take_along_axis` adds one to its stretched indices.
    """
    if op.primitive is lax.reshape_p:
        old, new = ([n for n in x.shape if n != 1] for x in (op.operands[0], op.results[0]))
        return old == new and operands[0].passage.aligned != op.operands[0].shape
    moves = op.primitive is lax.transpose_p and op.context.vmaps > 0
    return moves or op.primitive is lax.broadcast_in_dim_p


def _aligned(op: Op, out: Shape, operands: Sequence[Operand], elementwise: bool) -> Shape:
    shapes = [x.passage.aligned for x in operands]
    if _lines_up(op, operands):
        return tuple(shapes[0][each[0][1]] if each else 1 for each in axes.sources(op, out))
    return (common_shape(shapes) or out) if elementwise else out


def _mapped(op: Op, passages: Sequence[Passage], elementwise: bool) -> int | None:
    """An axis that rank promotion puts first is behind all that are mapped, wherever it goes."""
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
    if elementwise or _lines_up(op, operands) or op.primitive is lax.squeeze_p:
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


def _new_mark(op: Op, out: Shape, axis: int, passage: Passage, is_literal: bool) -> Mark:
    """The mark of a size-1 axis that `op` makes."""
    if op.primitive is lax.gather_p:
        return Mark.PLAIN
    inside = locations.inside_jax(op.eqn.source_info.traceback)
    restores = any(code.co_filename == _UNRAVELS for code in inside)
    if passage.reduced or passage.drawn or restores:
        return Mark.OWN
    asked, reshapes = marks.asked(passage.in_library), op.primitive is lax.reshape_p
    function = inside[-1].co_name if inside else ""
    leads = prod(out[op.context.vmaps : axis]) == 1 and axis < len(out) - 1
    # A library that writes `v[None]` knows its ranks. These two serve for any rank.
    if passage.in_library and leads and (reshapes or function == "expand_dims"):
        return Mark.LIBRARYS_PROMOTED
    if op.primitive in _ADDS_AXES:
        return min(asked, Mark.RESHAPED) if reshapes and axis == len(out) - 1 else asked
    if not any(x.shape for x in op.operands):  # `zeros_like` does not read what it is like
        is_copied = is_literal and out[axis] == 1 and function not in _TAKES_A_SHAPE
        return Mark.PROMOTED if is_copied else Mark.OWN
    if op.primitive is not lax.broadcast_in_dim_p:
        return Mark.OWN
    positions = op.eqn.params["broadcast_dimensions"]
    # Promotion adds axes in front, but behind those that `vmap` maps.
    in_front = axis < positions[-1] and not any(op.context.vmaps <= p < axis for p in positions)
    return Mark.PROMOTED if in_front else asked


def _weighs(x: Operand, column: Mark) -> bool:
    """Whether `x` is the weight of a model with one feature, which a column was made for."""
    if prod(x.passage.aligned) != 1:
        return False
    if x.marks and x.passage.given and x.passage.given.shape:
        return x.marks[-1] <= Mark.LIKELY
    return column is Mark.RESHAPED and bool(x.lineage.sources)


def _carried(
    op: Op, operands: Sequence[Operand], number: int, axis: int, elementwise: bool
) -> Mark:
    """What `op` leaves of the mark on an operand's axis.

    A column that was made for a matmul or for a model's weights has served its purpose there.
    """
    x = operands[number]
    mark, is_last = x.marks[axis], axis == len(x.marks) - 1
    if is_last and mark in marks.ADDED:
        if number == 1 and op.primitive in _NEEDS_COLUMNS:
            return Mark.LIKELY
        if elementwise and any(_weighs(other, mark) for other in operands if other is not x):
            return Mark.LIKELY
    if mark is Mark.LIKELY and op.primitive in _COMPUTES_WITH_WEIGHTS:
        return Mark.PLAIN
    if mark is Mark.PROMOTED and not (elementwise or _lines_up(op, operands)):
        return marks.asked(x.passage.in_library)
    return mark


def _marks(
    op: Op, out: Shape, operands: Sequence[Operand], passage: Passage, elementwise: bool
) -> Marks:
    aligned = passage.aligned
    if 1 not in aligned:
        return ()
    is_literal = not any(x.lineage.sources for x in operands)

    def say(x: Operand, axis: int) -> int:
        """Most for an array of the result's shape. Then for one of the caller's whose axis lies
        behind a longer one, as that of a column of labels which `one_hot` compares with classes."""
        if elementwise and not x.constant and x.passage.aligned == aligned:
            return 0
        is_data = not x.constant and (x.passage.given or not elementwise)
        return 1 if is_data and prod(x.passage.aligned[:axis]) != 1 else 2

    def mark(axis: int, sources: list[tuple[int, int]]) -> Mark:
        ranks: list[list[Mark]] = [[], [], []]
        for number, source in sources:
            if (x := operands[number]).passage.aligned[source] == 1:
                ranks[say(x, source)].append(_carried(op, operands, number, source, elementwise))
        return marks.agreed(ranks) if any(ranks) else _new_mark(op, out, axis, passage, is_literal)

    return marks.fitted(map(mark, range(len(out)), axes.sources(op, out)), aligned)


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
    ranked = bool(operands) and operands[0].passage.reduced
    ancestry = lineage.of_result(op, out, [x.lineage for x in operands], sizes, ranked)
    if ancestry.sources or not constant:  # a literal has none, even if it is repeated
        ancestry = lineage.founded(ancestry, out)
    return Origin(
        _marks(op, out, operands, passage, elementwise),
        constant,
        ancestry,
        passage,
        pairs=pairs.of_result(op, out, [x.pairs for x in operands], aligned, elementwise),
        trail=_trail(op, out, operands, passage, handling),
    )
