"""Shapes drawn one above the other, as text and as HTML. Errors and `explain` share this."""

from dataclasses import dataclass
from typing import Any

from .markup import FAULT_STYLE, STRETCH_STYLE, html_row, html_table, html_text, text_table


@dataclass(frozen=True)
class Row:
    """One shape in a diagram, its axes at `positions` (on the right unless given)."""

    label: str
    shape: tuple[object, ...]
    positions: tuple[int, ...] | None = None
    stretched: tuple[int, ...] = ()
    note: str = ""

    def sizes(self, rank: int) -> list[Any]:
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
