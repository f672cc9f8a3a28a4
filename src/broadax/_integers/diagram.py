"""Shapes drawn one above the other, as text and as HTML. Errors and `explain` share this."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from .arguments import Shape, Size

# Colours are translucent and text inherits its own, so both light and dark themes stay legible.
CELL_STYLE = "padding:2px 10px;border:none;vertical-align:top;text-align:left"
TABLE_STYLE = "border-collapse:collapse;font-family:monospace;color:inherit;margin:6px 0"
FAULT_STYLE = "background:rgba(230,60,60,.35);font-weight:bold"
STRETCH_STYLE = "background:rgba(60,140,240,.3)"


def html_row(cells: Sequence[str], styles: Sequence[str] = (), tag: str = "td") -> str:
    """One table row. All text on its way into HTML is escaped here or in `html_text`."""
    body = "".join(
        f'<{tag} style="{CELL_STYLE};{style}">{escape(cell)}</{tag}>'
        for cell, style in zip(cells, styles or [""] * len(cells), strict=True)
    )
    return f'<tr style="background:none">{body}</tr>'


def html_table(rows: Sequence[str]) -> str:
    return f'<table style="{TABLE_STYLE}">{"".join(rows)}</table>'


def html_text(text: str, style: str = "") -> str:
    return f'<div style="margin:4px 0;white-space:pre-wrap;{style}">{escape(text)}</div>'


def text_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Rows in aligned columns; those listed in `right` are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(width) if i in right else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)


@dataclass(frozen=True)
class Row:
    """One shape in a diagram, its axes at `positions` (on the right unless given)."""

    label: str
    shape: Shape
    positions: tuple[int, ...] | None = None
    stretched: tuple[int, ...] = ()
    note: str = ""

    def sizes(self, rank: int) -> list[Size | None]:
        positions = self.positions or range(rank - len(self.shape), rank)
        placed = dict(zip(positions, self.shape, strict=True))
        return [placed.get(axis) for axis in range(rank)]


@dataclass(frozen=True)
class Diagram:
    """A headline, aligned shapes with the axes at fault marked, and remarks."""

    headline: str
    rows: tuple[Row, ...]
    faults: tuple[int, ...] = ()
    remarks: tuple[str, ...] = ()

    @property
    def _rank(self) -> int:
        return max((len(row.shape) for row in self.rows), default=0)

    def _cells(self, row: Row) -> list[str]:
        sizes = [
            ("." if size is None else str(size)) + ("*" if axis in row.stretched else "")
            for axis, size in enumerate(row.sizes(self._rank))
        ]
        return [row.label, str(row.shape), *sizes, row.note]

    def _header(self) -> list[str]:
        return ["", "axis", *map(str, range(self._rank)), ""]

    def text(self) -> str:
        rows = [self._header(), *map(self._cells, self.rows)]
        if self.faults:
            rows.append(["", "", *("^" * (axis in self.faults) for axis in range(self._rank)), ""])
        table = text_table(rows, right=range(1, self._rank + 2))
        return "\n".join([self.headline, "", table, "", *self.remarks]).rstrip()

    def html(self) -> str:
        rows = [html_row(self._header(), ["opacity:.7;text-align:right"] * (self._rank + 3), "th")]
        for row in self.rows:
            marks = [
                FAULT_STYLE if axis in self.faults else STRETCH_STYLE * (axis in row.stretched)
                for axis in range(self._rank)
            ]
            styles = ["", *(f"text-align:right;{mark}" for mark in ["", *marks]), ""]
            rows.append(html_row(self._cells(row), styles))
        parts = [html_text(self.headline, "font-weight:bold"), html_table(rows)]
        return f"<div>{''.join([*parts, *map(html_text, self.remarks)])}</div>"
