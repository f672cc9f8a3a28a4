"""Tables and paragraphs, as text and as HTML."""

import re
from collections.abc import Sequence
from html import escape

# Colours are translucent and text inherits its own, so both light and dark themes stay legible.
CELL_STYLE = "padding:2px 10px;border:none;vertical-align:top;text-align:left"
TABLE_STYLE = "border-collapse:collapse;font-family:monospace;color:inherit;margin:6px 0"
FAULT_STYLE = "background:rgba(230,60,60,.35);font-weight:bold"
STRETCH_STYLE = "background:rgba(60,140,240,.3)"


class Html(str):
    """Markup of our own, which holds no text of the user's."""


def _escaped(text: str) -> str:
    return text if isinstance(text, Html) else escape(text)


def html_row(cells: Sequence[str], styles: Sequence[str] = (), tag: str = "td") -> str:
    """One table row. All text on its way into HTML is escaped here or in `html_text`."""
    body = "".join(
        f'<{tag} style="{CELL_STYLE};{style}">{_escaped(cell)}</{tag}>'
        for cell, style in zip(cells, styles or [""] * len(cells), strict=True)
    )
    return f'<tr style="background:none">{body}</tr>'


def html_table(rows: Sequence[str]) -> str:
    return f'<table style="{TABLE_STYLE}">{"".join(rows)}</table>'


def html_text(text: str, style: str = "") -> str:
    return f'<div style="margin:4px 0;white-space:pre-wrap;{style}">{escape(text)}</div>'


def html_prose(text: str, style: str = "") -> str:
    """A paragraph, in which backticks mark code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html_text(text, style))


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
