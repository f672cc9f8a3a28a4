"""`BroadcastError`, and working out what went wrong and what was probably meant."""

import functools
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from .._drawing.diagram import Diagram, Row
from .arguments import Shape, Size

MAX_OFFERS = 12
"""How many values of `axes` an error lists."""


class BroadcastError(ValueError):
    """Shapes that do not broadcast, or an accidental broadcast caught by `strict` or `watch`.

    The message aligns the shapes, marks the axis at fault and offers the likely fix.
    """

    __module__ = "broadax"


class BroadcastWarning(UserWarning):
    """What `watch("warn")` issues for a finding, at the user's line."""

    __module__ = "broadax"


def stretches_to(size: Size, target: Size) -> bool:
    """The one broadcasting rule. For symbolic sizes `==` means provably equal."""
    return bool(size == target or size == 1)


def placements(shape: Shape, target: Shape) -> list[tuple[int, ...]]:
    """Positions at which `shape` fits `target`, leftmost first, and just over `MAX_OFFERS` at most.

    A size-1 axis fits anywhere with the same result, so it takes the first free position.
    """

    @functools.cache
    def from_here(axis: int, first: int) -> list[tuple[int, ...]]:
        if axis == len(shape):
            return [()]
        fits = [i for i in range(first, len(target)) if stretches_to(shape[axis], target[i])]
        tried = fits[:1] if shape[axis] == 1 else fits
        found = ((i, *rest) for i in tried for rest in from_here(axis + 1, i + 1))
        return list(islice(found, MAX_OFFERS + 1))

    return from_here(0, 0)


def _as_argument(shape: Shape, target: Shape, positions: tuple[int, ...]) -> int | tuple[int, ...]:
    """`positions` as an `axes` argument: an int, if one has the same effect."""
    firsts = {i - axis for axis, i in enumerate(positions) if shape[axis] != 1}
    if len(firsts) == 1 and (first := firsts.pop()) <= len(target) - len(shape):
        return first
    return positions


def _likely_fix(shape: Shape, target: Shape, call: str) -> list[str]:
    offers = [f"axes={_as_argument(shape, target, p)}" for p in placements(shape, target)]
    fits = f"Shapes align on the right. {shape} fits {target} with"
    if len(offers) == 1:
        return [f"{fits} {offers[0]}: pass that to {call}."]
    if offers:
        *others, last = offers[:MAX_OFFERS]
        more = ", among others" * (len(offers) > MAX_OFFERS)
        return [f"{fits} {', '.join(others)} or {last}{more}: pass the one you mean to {call}."]
    if shape != target and Counter(shape) == Counter(target):
        return [f"{shape} looks like {target} transposed."]
    return []


def _clash(axis: int, a: Size, b: Size, rule: str) -> str:
    if type(a) is not int or type(b) is not int:
        rule += " Symbolic sizes must be provably equal: use one symbol for both."
    return f"Axis {axis}: {a} against {b}. {rule}"


def mismatch_with(shapes: Sequence[Shape]) -> Diagram:
    """Why `shapes` do not broadcast with each other."""
    rows = tuple(Row(f"shape {i}", shape) for i, shape in enumerate(shapes))
    rank = max(map(len, shapes))
    clashes = {}
    for axis, column in enumerate(zip(*(row.sizes(rank) for row in rows), strict=True)):
        real = [(n, s) for n, s in zip(column, shapes, strict=True) if n is not None and n != 1]
        if rivals := [entry for entry in real if entry[0] != real[0][0]]:
            clashes[axis] = real[0], rivals[0]
    axis = max(clashes)
    (a, first), (b, second) = clashes[axis]
    small, large = sorted((first, second), key=len)
    remarks = [
        _clash(axis, a, b, "Sizes must be equal, or one of them 1."),
        *_likely_fix(small, large, "broadcast_to or broadcast_like"),
    ]
    headline = f"cannot broadcast {' and '.join(map(str, shapes))} with each other"
    return Diagram(headline, rows, tuple(clashes), tuple(remarks))


def mismatch_to(
    shape: Shape, target: Shape, positions: tuple[int, ...] | None, *, summing: bool
) -> Diagram:
    """Why `shape`, at `positions` (`None`: it has too many axes), does not reach `target`."""
    if summing:
        headline = f"cannot sum {target} to {shape}, since {shape} does not broadcast to {target}"
        rows = Row("from", target), Row("to", shape, positions)
        call, opposite = "sum_to_shape or sum_like", "to make an array larger, use broadcast_to"
    else:
        headline = f"cannot broadcast {shape} to {target}"
        rows = Row("from", shape, positions), Row("to", target)
        call, opposite = "broadcast_to", "to make an array smaller, use sum_to_shape"
    if positions is None:
        faults = tuple(range(len(shape) - len(target)))
        remarks = [f"{shape} has more axes than {target}, and broadcasting never removes an axis."]
        if not summing and all(shape[axis] == 1 for axis in faults):
            remarks.append("Remove the leading size-1 axes first, with jnp.squeeze.")
    else:
        sizes = dict(zip(positions, shape, strict=True))
        faults = tuple(i for i, size in sizes.items() if not stretches_to(size, target[i]))
        axis = faults[-1]
        remarks = [_clash(axis, sizes[axis], target[axis], "Only a size of 1 can be stretched.")]
        remarks += _likely_fix(shape, target, call)
    pairs = list(zip(shape[::-1], target[::-1], strict=False))
    if len(shape) >= len(target) and all(stretches_to(t, s) for s, t in pairs):
        remarks.append(f"It works the other way round: {opposite}.")
    if any(t == 1 != s for s, t in pairs) and all(t == 1 or stretches_to(s, t) for s, t in pairs):
        remarks.append(
            "The shapes do broadcast with each other (see broadcast_arrays), but broadcasting "
            "to a shape never changes that shape."
        )
    return Diagram(headline, rows, faults, tuple(remarks))
