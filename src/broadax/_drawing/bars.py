"""HTML pictures: bars for errors on a log scale and shares on a linear one, and cells."""

import math
from collections.abc import Sequence

import numpy as np

from .markup import Html

DECADES = range(-5, 1)
"""The scale runs from 0.001% to 100%, and half a decade on for all that is larger."""
WIDTH, CELLS = 264, 32
ORANGE, BLUE, RED = "rgb(230,140,20)", "rgb(60,140,240)", "rgb(230,60,60)"

_SPAN = DECADES[-1] - DECADES[0] + 0.5
_STEP = WIDTH / _SPAN
_BOX = f"width:{WIDTH}px;margin-left:16px"
_GRID = (
    "background:repeating-linear-gradient(to right,rgba(128,128,128,.45) 0 1px,"
    f"transparent 1px {_STEP:.0f}px)"
)


def _bar(error: float, colour: str) -> str:
    decades = math.log10(error) - DECADES[0] if error > 0 else 0
    width = max(min(decades, _SPAN) * _STEP, 2 * (error > 0))
    colour = RED if error == math.inf else colour
    return f'<div style="height:6px;margin:1px 0;width:{width:.0f}px;background:{colour}"></div>'


def bars(errors: Sequence[float], colours: Sequence[str]) -> Html:
    """One bar above the other."""
    stack = "".join(map(_bar, errors, colours))
    return Html(f'<div style="{_BOX};padding:1px 0;{_GRID}">{stack}</div>')


def share(fraction: float, colour: str) -> Html:
    width = max(fraction * WIDTH, 2 * (fraction > 0))
    bar = f'<div style="height:12px;width:{width:.0f}px;background:{colour}"></div>'
    return Html(f'<div style="width:{WIDTH}px">{bar}</div>')


def cells(marked: np.ndarray, colour: str) -> Html:
    """A table of booleans as a small square. A cell is marked if any that it stands for is."""
    for axis, size in enumerate(marked.shape):
        starts = np.unique(np.arange(CELLS) * size // CELLS)
        marked = np.logical_or.reduceat(marked, starts, axis)
    path = "".join(f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(marked))
    box = f'viewBox="0 0 {marked.shape[1]} {len(marked)}" preserveAspectRatio="none"'
    style = "background:rgba(128,128,128,.2);vertical-align:top"
    size = f'width="{2 * CELLS}" height="{2 * CELLS}" shape-rendering="crispEdges"'
    return Html(f'<svg {size} {box} style="{style}"><path d="{path}" fill="{colour}"/></svg>')


def scale() -> Html:
    labels = "".join(
        f'<span style="position:absolute;left:{i * _STEP:.0f}px;transform:translateX(-50%)">'
        f"{10.0 ** (decade + 2):g}%</span>"
        for i, decade in enumerate(DECADES)
    )
    style = f"{_BOX};position:relative;height:1.4em;font-size:.8em;font-weight:normal"
    return Html(f'<div style="{style}">{labels}</div>')


def underlined(colour: str) -> str:
    """The style of a heading that is the key to its bars."""
    return f"border-bottom:3px solid {colour}"
