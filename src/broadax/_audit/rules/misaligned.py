"""`"misaligned"`: a reduction of an array meets that array with its axes on the wrong ones."""

from itertools import permutations

from ..marks import Mark
from ..provenance import Operand
from ..survey import Sighting
from .rule import Rule, at_each_broadcast


def alignment(small: Operand, large: Operand) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """If `small` is a statistic of `large`: the axes that it belongs on, and is on."""
    statistic, shape = small.lineage.statistic, small.passage.aligned
    if not statistic or not statistic.of & large.lineage.family:
        return None
    axes = tuple(i - len(shape) for i, size in enumerate(shape) if size != 1)
    return (statistic.axes, axes) if len(axes) == len(statistic.axes) else None


def _scales_both_sides(small: Operand, large: Operand) -> bool:
    """A graph's degrees scale rows and columns alike, most often by their square roots."""
    statistic = small.lineage.statistic
    assert statistic
    half = statistic.rooted and not statistic.of_squares
    return half or bool(statistic.name & large.lineage.family)


def _problem(seen: Sighting) -> str | None:
    for small, large in permutations(seen.operands, 2):
        if Mark.PROMOTED not in small.marks or not small.passage.given:
            continue
        found = alignment(small, large)
        if found and found[0] != found[1] and not _scales_both_sides(small, large):
            rank = len(large.passage.aligned)
            right, wrong = (", ".join(str(rank + axis) for axis in axes) for axes in found)
            return (
                f"{small.passage.given.shape} is a reduction of the {large.passage.aligned} that "
                f"it meets. It belongs on axis {right}, but broadcasting puts it on axis {wrong}."
            )
    return None


RULE = Rule(
    at_each_broadcast(_problem),
    "Reduce with `keepdims=True`. If it is meant, add the axis yourself: `a / a.sum(1)[None]`.",
    "Reduce what you pass it with `keepdims=True`. If it is meant, end your line with "
    "`# broadax: ignore[misaligned]`.",
)
