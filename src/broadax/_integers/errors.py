"""`BroadcastError`, and working out what went wrong and what was probably meant."""

from collections import Counter
from collections.abc import Sequence

from .arguments import Shape, Size
from .diagram import Diagram, Row


class BroadcastError(ValueError):
    """Shapes that do not broadcast, or an accidental broadcast caught by `strict`.

    The message aligns the shapes, marks the axis at fault and offers the likely fix.
    """

    __module__ = "broadax"


def stretches_to(size: Size, target: Size) -> bool:
    """The one broadcasting rule. For symbolic sizes `==` means provably equal."""
    return bool(size == target or size == 1)


def _fitting_axes(shape: Shape, target: Shape) -> int | tuple[int, ...] | None:
    """An `axes` value under which `shape` would broadcast to `target`."""
    for first in range(len(target) - len(shape) + 1):
        if all(map(stretches_to, shape, target[first:])):
            return first
    free = iter(enumerate(target))
    axes = [next((i for i, t in free if stretches_to(size, t)), -1) for size in shape]
    return None if -1 in axes else tuple(axes)


def _likely_fix(shape: Shape, target: Shape, call: str) -> list[str]:
    axes = _fitting_axes(shape, target)
    if axes is not None:
        return [
            f"Shapes align on the right. {shape} fits {target} with axes={axes}: pass that "
            f"to {call}."
        ]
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
