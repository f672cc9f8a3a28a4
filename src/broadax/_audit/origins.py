"""`Origin`: what is known of how a value came about, and what stays of that from call to call.

The unit of meaning is the *call into JAX*, such as `a - b` or `jnp.polyfit(x, y, 2)`: all of its
equations have one call site. Only what the caller has passed in can meet by accident there.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from jax import lax

from .._integers.arguments import Shape
from .._jaxpr import locations
from .._jaxpr.graph import Op, Value
from . import lineage, marks
from .lineage import Lineage
from .marks import Mark, Marks
from .pairs import Pairs
from .trails import Trail


class Given(NamedTuple):
    """An array as the caller passed it."""

    shape: Shape
    marks: Marks


class Passage(NamedTuple):
    """What has happened to a value inside the call into JAX that made it.

    Take `jnp.where(mask, v, 0)`, for a `mask` of `(4, 3)` and a `v` of `(3,)`. It broadcasts `v` to
    `(4, 3)`. That value is `aligned` as `(1, 3)`, and was `given` as `(3,)`.
    """

    site: locations.Frame | None
    """The call."""
    in_library: bool
    """Whether an installed library made the call, and not the user."""
    aligned: Shape
    """Its shape, with a 1 for each axis that this call has stretched."""
    given: Given | None = None
    """The argument of the call that it is computed from, element by element."""
    entered: frozenset[Given] = frozenset()
    """The arguments that it is computed from in any way, if they have a size-1 axis."""
    squeezed: bool = False
    """Whether it has lost a size-1 axis of `given`, as the batch axes of a matmul do."""
    reduced: bool = False
    """Whether the call has reduced or sorted on the way, so that a new axis is a `keepdims`."""
    drawn: bool = False
    """Whether it is computed from a random key."""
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
    """An `Origin`, as an operation sees it: with a `Passage` for that operation's call into JAX."""

    marks: Marks
    """One for each axis."""
    constant: bool
    lineage: Lineage
    passage: Passage
    pairs: Pairs | None
    trail: Trail


def of_input(shape: Shape) -> Origin:
    return Origin(marks.of_input(shape))


def with_tokens(origin: Origin, shape: Shape) -> Origin:
    if origin.constant and not shape:
        return origin
    return origin._replace(lineage=lineage.with_tokens(origin.lineage, shape))


def _unstretched(passage: Passage, shape: Shape) -> Shape | None:
    """`Origin.unstretched`. It is kept only for two equal axes, which alone can hide an accident.

    A library's random draw counts as all ones: its shape is copied from what it will be added to.
    """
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
    return with_tokens(Origin(marks.fitted(map(min, columns), shape), trail=first.trail), shape)


def lines_up(op: Op, operands: Sequence[Operand]) -> bool:
    """Whether it may only be getting an operand into place.

    `vmap` moves its axis to the front, and `take_along_axis` adds one to its stretched indices.
    """
    if op.primitive is lax.reshape_p:
        old, new = ([n for n in x.shape if n != 1] for x in (op.operands[0], op.results[0]))
        return old == new and operands[0].passage.aligned != op.operands[0].shape
    moves = op.primitive is lax.transpose_p and op.context.vmaps > 0
    return moves or op.primitive is lax.broadcast_in_dim_p
